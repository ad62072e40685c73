"""Recognising the rows that are checkpoints of one training run. They share a seed, so they are not independent."""

import re

import pandas as pd

from analysis.sources.rows.cells import snap
from analysis.sources.rows.trials import varying_within
from analysis.sources.run_table import Runs
from attnres_jax.records.status import Status

# Runs whose last steps lie this close together ended together.
_SAME_STEP = 0.01
# The checkpoints of a run have the same FLOPs per token and per step, within this share.
_SAME_MODEL = 0.1


def without_earlier_steps(source: Runs, frame: pd.DataFrame, warnings: list[str]) -> pd.DataFrame:
    """Keeps only a run's last evaluation in each cell. A log may give the planned tokens on the row of every step."""
    if "step" not in frame:
        return frame
    frame = frame[~_is_between_evaluations(source, frame)]
    settings = [frame[column] for column in ("lr", *source.settings) if column in frame]
    run_in_cell = [frame.variant, frame.cell, frame.seed, _run_names(frame), *settings]
    last_step = frame.step.groupby(run_in_cell, dropna=False).transform("max")
    is_earlier = frame.step < last_step * (1 - _SAME_STEP)
    if is_earlier.any():
        warnings.append(
            f"Left out {is_earlier.sum()} row(s) as earlier checkpoints of a run, and kept each run's last step. "
            "If they are runs of their own, give --column step=none."
        )
    return frame[~is_earlier]


def with_runs(source: Runs, frame: pd.DataFrame, warnings: list[str]) -> pd.DataFrame:
    """Sets `run` to a label that rows share only if they are checkpoints of one training run."""
    own_labels = frame.variant + ", " + frame.cell + ", #" + frame.index.astype(str)
    models = _models(source, frame)
    if not _tells_runs_apart(frame, models):
        _note_the_other_reading(source, frame, warnings)
        return frame.assign(run=own_labels)

    labels = frame.variant + ", " + models + ", seed " + frame.seed + ", " + _run_names(frame)
    is_checkpoint = frame.cell.groupby(labels).transform("nunique") > 1
    if "step" in frame and "run" not in frame:
        # Rows that all stand at one step are separate runs, which may have had different batches.
        is_checkpoint &= frame.step.groupby(labels).transform("nunique") > 1
    if is_checkpoint.any():
        switches = " ".join(f"--column {role}=none" for role in ("step", "run") if role in frame)
        warnings.append(
            f"Read {is_checkpoint.sum()} rows as checkpoints of {labels[is_checkpoint].nunique()} run(s). "
            f"If each row was trained by itself, give {switches}."
        )
    return frame.assign(run=labels.where(is_checkpoint, own_labels))


def _is_between_evaluations(source: Runs, frame: pd.DataFrame) -> pd.Series:
    """Marks the rows of a log that have no loss because none was due. They are no lost runs."""
    is_between = pd.Series(False, frame.index)
    if frame.loss.notna().all():
        return is_between
    log = frame.assign(model=_models(source, frame), run=_run_names(frame))
    run = ["variant", "model", "seed", "run"]
    # A rate that merely follows its schedule tells no runs apart.
    run += varying_within(log, [*run, "step"], ("lr", *source.settings))
    for _, rows in log.groupby(run, dropna=False):
        evaluated = rows.step[rows.loss.notna()].drop_duplicates().sort_values()
        # pandas prints a blank as NaN, which passes for a divergence until a later evaluation shows otherwise.
        is_passed = rows.status.isin([Status.NO_LOSS, Status.DIVERGED]) & (rows.step <= evaluated.max())
        is_passed &= rows.loss.isna()
        if rows.step.nunique() > 1 and is_passed.any():
            next_due = evaluated.max() + evaluated.diff().iloc[-1]
            is_between[rows.index] = is_passed | ((rows.status == Status.NO_LOSS) & (rows.step < next_due))
    return is_between


def _tells_runs_apart(frame: pd.DataFrame, models: pd.Series) -> bool:
    if "step" in frame and frame.step.notna().any():
        return True
    if "run" not in frame:
        return False
    # A `run` of 1, 2 or 3 that stands beside several models numbers the repeats, and names no run.
    return bool((models.groupby(frame.run).nunique() == 1).all() and (frame.run != "").all())


def _run_names(frame: pd.DataFrame) -> pd.Series:
    """Returns the table's names of runs. A name such as `small-step500` is a checkpoint's, and loses its step."""
    if "run" not in frame:
        return pd.Series("", frame.index)
    if "step" not in frame:
        return frame.run
    pairs = zip(frame.run, frame.step, strict=True)
    return pd.Series([re.sub(rf"(?<!\d)0*{step:.0f}(?!\d)", "", name) for name, step in pairs], frame.index, str)


def _models(source: Runs, frame: pd.DataFrame) -> pd.Series:
    """Returns a label for each row's model. A size that is named after a row's budget changes as the model trains."""
    given = set(source.frame)
    if "size" in given or "params" in given:
        return frame["size"]
    if "params" in frame:
        # They follow from the FLOPs and the tokens, and carry the rounding of both.
        return snap(frame.params, _SAME_MODEL).map("{:.3g}".format)
    if "flops" in given and "step" in frame:
        return snap(frame.flops / frame.step, _SAME_MODEL).map("{:.3g}".format)
    return pd.Series("", frame.index)


def _note_the_other_reading(source: Runs, frame: pd.DataFrame, warnings: list[str]) -> None:
    is_comparison = frame.variant.nunique() > 1
    has_budgets = (frame.cell != frame["size"]).any()
    if is_comparison and has_budgets and not source.is_ours:
        warnings.append(
            "Rows of one model at several budgets were read as separate runs. If each model was trained once and "
            "measured along the way, name the column that shows its progress with --column step=HEADER."
        )
