"""From the rows of a source to the runs that may be fitted and compared.

A *cell* is one size at one token budget. Fits and intervals treat cells, not runs, as independent.
"""

import dataclasses
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd

from analysis.sources import names
from analysis.sources.differences import Difference, find_differences, known_values
from analysis.sources.runs import Runs
from analysis.sources.tables.filters import Filter
from attnres_jax.records import UserError

SHARED_BY_ALL = ("corpus", "tokenizer", "packing", "eval_set")
SHARED_BY_SIZE = ("tokens", "schedule", "warmup")
MISMATCHES = (*SHARED_BY_ALL, *SHARED_BY_SIZE)
_SCALE = ("params", "tokens", "flops")
_SAME_TOKENS = 1e-3  # Relative. Logs often differ by a step.


@dataclasses.dataclass
class Selection:
    runs: pd.DataFrame  # Finished, with a `cell`, and at each cell's best learning rate.
    lost: pd.DataFrame  # Diverged, failed and missing.
    trials: pd.DataFrame
    warnings: list[str]
    convention: str
    swept: tuple[str, ...] = ()

    @property
    def has_compute(self) -> bool:
        return bool(self.runs.flops.notna().any())

    @property
    def has_checkpoints(self) -> bool:
        return bool(self.runs.run.duplicated().any())

    def differences(self, baseline: str, variant: str) -> list[Difference]:
        arms = [self.runs[self.runs.variant == name] for name in (baseline, variant)]
        return find_differences(arms[0], arms[1], ["lr"] if "lr" in self.runs else [], self.swept)

    def values_of(self, column: str) -> list[str]:
        return known_values(self.runs[column]) if column in self.runs else []


def select(source: Runs, filters: Sequence[Filter], convention: str, allowed: Collection[str]) -> Selection:
    warnings: list[str] = []
    frame = _filter(source, source.frame.copy(), filters, only_present=True)
    frame = _with_status(frame)
    _check_values(source, frame)
    tokens_given = "tokens" in frame
    frame, convention = _with_scale(source, frame, convention, warnings)
    frame = _filter(source, frame, [f for f in filters if names.fold(f.column) not in source.frame], False)
    frame = _with_cells(source, frame).assign(run=frame.index.astype(str))
    allowed = {*allowed, *(source.design.allow_mismatch if source.design else ())}
    frame, trials = _best_rates(frame, warnings) if source.study is None else (frame, pd.DataFrame())
    trials = source.trials if source.is_ours else trials
    finished = _without_repeats(source, frame[frame.status == "finished"], warnings)
    lost = frame[frame.status != "finished"]
    if len(lost):
        listed = [f"{source.place(run)} ({run.status})" for _, run in lost.iterrows()]
        warnings.append(f"{len(lost)} run(s) have no finite loss and are not fitted: {names.listing(listed, 20)}.")
    _check_fairness(source, finished, allowed, tokens_given, warnings)
    return Selection(finished.sort_values(["flops", "cell"], kind="stable"), lost, trials, warnings, convention)


def _filter(source: Runs, frame: pd.DataFrame, filters: Sequence[Filter], only_present: bool) -> pd.DataFrame:
    for test in filters:
        role = names.fold(test.column)
        if role in frame:
            frame = frame[np.array(test.matches(frame[role].tolist(), role), bool)]
        elif not only_present:
            raise UserError(f"--where: {source.source} has no '{test.column}'. It has: {names.listing(frame, 30)}.")
        if frame.empty:
            raise UserError(f'{source.source}: no run passes --where "{test}".')
    return frame


def _with_status(frame: pd.DataFrame) -> pd.DataFrame:
    status = frame["status"] if "status" in frame else pd.Series("finished", frame.index)
    return frame.assign(status=status.mask((status == "finished") & ~np.isfinite(frame.loss), "no loss"))


def _check_values(source: Runs, frame: pd.DataFrame) -> None:
    finished = frame[frame.status == "finished"]
    for role in (role for role in ("loss", *_SCALE) if role in frame):
        for _, run in finished[finished[role] <= 0].head(1).iterrows():
            raise UserError(f"{source.source}, {source.place(run)}: {role} must be positive, got {run[role]:g}.")
    for role in (role for role in ("variant", "size") if role in frame):
        for _, run in finished[finished[role] == ""].head(1).iterrows():
            raise UserError(f"{source.source}, {source.place(run)}: the {role} is blank. Fill it in on every row.")


def _with_scale(source: Runs, frame: pd.DataFrame, convention: str, warnings: list[str]) -> tuple[pd.DataFrame, str]:
    present = [role for role in _SCALE if role in frame]
    if convention == "6nd" and not {"params", "tokens"} <= set(present) and len(present) < 2:
        raise UserError(f"{source.source}: the convention 6nd needs params and tokens.")
    if "flops" not in present and len(present) < 2:
        raise UserError(
            f"{source.source} needs flops, or both params and tokens; it has {names.listing(present) or 'none'}. "
            "Name the columns with --column ROLE=HEADER."
        )
    if len(present) == 2:
        (missing,) = set(_SCALE) - set(present)
        (other,) = {"params", "tokens"} - {missing} if missing != "flops" else {""}
        frame[missing] = frame.flops / (6 * frame[other]) if other else 6 * frame.params * frame.tokens
        warnings.append(f"The table has no {missing}; they follow from C = 6ND.")
    elif len(present) == 3 and convention == "6nd":
        frame["flops"] = 6.0 * frame.params * frame.tokens
    elif len(present) == 3 and not 0.1 < (ratio := (frame.flops / (6.0 * frame.params * frame.tokens)).median()) < 30:
        warnings.append(f"The flops are {ratio:.3g} times 6ND. Check the units, and set them with --unit.")
    for role in (role for role in present if frame[role].max() < (1e6 if role == "flops" else 1e4)):
        if not source.is_ours:
            warnings.append(f"The largest {role} value is {frame[role].max():g}. If it has a unit, give --unit.")
    for role in present:
        for _, run in frame[(frame.status == "finished") & ~np.isfinite(frame[role])].head(1).iterrows():
            raise UserError(f"{source.source}, {source.place(run)}: the run has a loss but no {role}.")
    is_6nd = convention == "6nd" or "flops" not in present
    return frame, "6ND" if is_6nd else "full count" if source.is_ours else "as in the table"


def _with_cells(source: Runs, frame: pd.DataFrame) -> pd.DataFrame:
    frame = frame.assign(variant=frame.get("variant", names.NO_VARIANT), seed=frame.get("seed", ""))
    frame["seed"] = frame.seed.astype(str)
    if "size" not in frame:
        frame["size"] = _distinct_labels(frame["params" if "params" in frame else "flops"])
    budget = frame["tokens" if "tokens" in source.frame else "flops"]
    by_arm = budget.groupby([frame.variant, frame["size"]])
    has_budgets = (by_arm.transform("max") > by_arm.transform("min") * (1 + _SAME_TOKENS)).groupby(frame["size"])
    with_budget = frame["size"] + " at " + _distinct_labels(budget)
    return frame.assign(cell=with_budget.where(has_budgets.transform("any"), frame["size"]))


def _distinct_labels(values: pd.Series) -> pd.Series:
    """Short labels, made longer only where two values would share one."""
    short = values.map(names.count_label)
    return short.where(values.groupby(short).transform("nunique") <= 1, values.map("{:.15g}".format))


def _best_rates(frame: pd.DataFrame, warnings: list[str]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Rows of one cell that differ in learning rate are trials. Only the best rate's rows count."""
    if "lr" not in frame:
        return frame, pd.DataFrame()
    cell = ["variant", "cell"]
    rates = frame.groupby(cell).lr.transform("nunique")
    trials = frame[rates > 1]
    if trials.empty:
        return frame, trials
    loss = trials.loss.where(trials.status == "finished")
    means = loss.groupby([trials.variant, trials.cell, trials.lr]).mean().fillna(np.inf).rename("mean").reset_index()
    best = means.loc[means.groupby(cell)["mean"].idxmin()].set_index(cell).lr
    grid = means.groupby(cell).lr
    has_middle = grid.size() >= 3
    on_edge = int((has_middle & ((best == grid.min()) | (best == grid.max()))).sum())
    message = f"Rows that differ in lr are trials, not seeds: kept the best rate in each of {len(best)} cells."
    warnings.append(f"{message} Picking the best of noisy runs flatters it.")
    if on_edge:
        warnings.append(
            f"The best LR lies on the edge of its grid in {on_edge} of {has_middle.sum()} cells. "
            "Those cells may be undertuned, which biases the exponents."
        )
    if not has_middle.all():
        warnings.append(f"{(~has_middle).sum()} cell(s) tried only two rates, which cannot bracket the best.")
    is_best = frame.lr.to_numpy() == best.reindex(pd.MultiIndex.from_frame(frame[cell])).to_numpy()
    return frame[(rates <= 1) | is_best], trials.assign(size=trials.cell)


def _without_repeats(source: Runs, frame: pd.DataFrame, warnings: list[str]) -> pd.DataFrame:
    key = ["variant", "cell", "seed"]
    copies = frame.duplicated([*key, "loss"])
    if copies.any():
        warnings.append(f"Dropped exact copies of earlier rows: {names.listing(frame.row[copies])}.")
    frame = frame[~copies]
    repeats = frame[frame.duplicated(key, keep=False)]
    if repeats.empty:
        return frame
    first = repeats.iloc[0]
    rows = names.listing(repeats.row[(repeats[key] == first[key]).all(axis=1)])
    advice = "If a column tells them apart, use --where, or give it a role with --column."
    if first.seed and not any(frame[field].nunique() > 1 for field in SHARED_BY_ALL if field in frame):
        raise UserError(f"{source.source}, rows {rows}: one variant, size and seed with several losses. {advice}")
    warnings.append(f"Rows such as {rows} have one variant and size, and are averaged as repeats. {advice}")
    return frame


def _check_fairness(
    source: Runs, frame: pd.DataFrame, allowed: Collection[str], tokens_given: bool, warnings: list[str]
) -> None:
    def mismatch(field: str, where: str, values: pd.Series) -> None:
        shown = names.listing((f"{v:.15g}" if isinstance(v, float) else repr(v) for v in values.unique()), 4)
        if field not in allowed:
            raise UserError(
                f"{source.source}: {where} differ in {field} ({shown}), so their losses are not comparable. "
                f"Select runs with --where, or compare them anyway with --allow-mismatch {field}."
            )
        warnings.append(f"Compared on request although {where} differ in {field} ({shown}).")

    for field in (field for field in SHARED_BY_ALL if field in frame):
        known = frame[field][frame[field] != ""]
        if known.nunique() > 1:
            mismatch(field, "the runs", known)
    if frame.variant.nunique() < 2:
        return
    for field in (field for field in SHARED_BY_SIZE if field in frame and (field != "tokens" or tokens_given)):
        known = frame[frame[field] != ""]
        cells = known.groupby("cell", sort=False)[field]
        differs = cells.max() > cells.min() * (1 + _SAME_TOKENS) if field == "tokens" else cells.nunique() > 1
        for cell in differs.index[differs][:1]:
            mismatch(field, f"the runs of size {cell}", cells.get_group(cell))
