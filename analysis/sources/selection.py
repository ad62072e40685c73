"""From the rows of a source to the runs that may be fitted, and that can be compared fairly."""

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import pandas as pd

from analysis.sources import names
from analysis.sources.differences import Difference, find_differences, known_values
from analysis.sources.names import listing
from analysis.sources.rows import cells, repeats, steps, trials, values
from analysis.sources.rows.cells import SAME_BUDGET
from analysis.sources.rows.values import Instability, find_instability, with_collapses
from analysis.sources.run_table import Runs
from analysis.sources.tables.table_options import Filter, apply_filters
from attnres_jax.base.errors import UserError
from attnres_jax.records.status import Status
from attnres_jax.records.study import SHARED_BY_ALL, SHARED_BY_SIZE, Mismatch

FLOPS = "flops"
BLOCKS = "blocks"


@dataclasses.dataclass
class Selection:
    """A source's rows, sorted by what they are."""

    runs: pd.DataFrame
    """The finished runs of each cell's best trial, from the smallest cell to the largest.

    Besides the source's columns it always has `variant`, `size`, `cell`, `seed`, `flops` and `run`. Rows have the
    same `run` only if they are checkpoints of one training run. Of a study's several horizons it holds one.
    """

    lost: pd.DataFrame
    """The runs that collapsed, diverged, failed, are missing or have an unknown status."""

    trials: pd.DataFrame
    """A study's trials. For anyone's table, those of the learning rate."""

    warnings: list[str]
    """What selecting had to assume or to leave out."""

    convention: str
    """How the FLOPs were counted, in words."""

    settings: tuple[str, ...] = ()
    """The columns in which two variants might differ besides their scheme."""

    swept: tuple[str, ...] = ()
    """The settings whose values were chosen from trials."""

    branches: pd.DataFrame = dataclasses.field(default_factory=pd.DataFrame)
    """For a study with several horizons, the finished runs of them all. The branches of a trunk have one `run`."""

    horizon: float | None = None
    """The one of those horizons that `runs` has, in tokens per parameter."""

    axis: str = FLOPS
    """The column along which the sizes lie. In a study of depth it is `BLOCKS`, and a deeper cell counts as larger."""

    unstable: dict[str, Instability] = dataclasses.field(default_factory=dict)
    """The variants of which some of the `lost` runs collapsed or diverged, at any horizon."""

    @property
    def all_runs(self) -> pd.DataFrame:
        """The finished runs at every horizon."""
        return self.runs if self.horizon is None else self.branches

    @property
    def horizons(self) -> list[float]:
        """The horizons that have finished runs, from the shortest, if there are several."""
        return [] if self.horizon is None else sorted(self.branches.horizon.dropna().unique().tolist())

    def at_horizon(self, horizon: float) -> "Selection":
        """Returns the selection of one of `horizons`, with only the runs that were lost at it."""
        runs = cells.at_horizon(self.branches, horizon)
        return dataclasses.replace(self, runs=runs, lost=cells.at_horizon(self.lost, horizon), horizon=horizon)

    @property
    def has_compute(self) -> bool:
        """Whether the FLOPs are known. Without them losses can be compared, but no law can be fitted."""
        return bool(self.runs.flops.notna().any())

    @property
    def has_checkpoints(self) -> bool:
        """Whether some rows are checkpoints of one run, and so are not independent."""
        return bool(self.runs.run.duplicated().any())

    def differences(self, baseline: str, variant: str) -> list[Difference]:
        """Returns every setting besides the scheme in which two variants differ."""
        baseline_runs = self.runs[self.runs.variant == baseline]
        variant_runs = self.runs[self.runs.variant == variant]
        # A variant that sets a tuned key itself differs in it by design.
        pinned = [*trials.keys_in(baseline_runs, "not_tuned"), *trials.keys_in(variant_runs, "not_tuned")]
        tuned = [setting for setting in self.swept if setting not in pinned]
        return find_differences(baseline_runs, variant_runs, self.settings, tuned)

    def values_of(self, column: str) -> list[str]:
        """Returns the distinct values that the fitted runs have in a column, or nothing if they are not known."""
        return known_values(self.runs[column]) if column in self.runs else []


def select(source: Runs, filters: Sequence[Filter], convention: str, allowed: Collection[str]) -> Selection:
    """Works out what each row is, and keeps those that are evidence about the variants.

    Args:
        source: What was read.
        filters: Comparisons on roles that every row must pass.
        convention: `full` takes the source's FLOPs, and `6nd` counts 6 x params x tokens.
        allowed: Fields in which compared runs may differ, beyond those that the study itself allows.

    Raises:
        UserError: A value cannot be used, the rows can be read in two ways, or the comparison would be unfair.
    """
    warnings: list[str] = []
    # A filter may be there to remove a faulty row, so it applies as soon as its column exists.
    early_filters = [test for test in filters if names.fold(test.column) in source.frame]
    late_filters = [test for test in filters if test not in early_filters]
    frame = apply_filters(source.frame, early_filters, source.source)
    frame = values.with_status(frame)
    values.check_values(source, frame)
    frame = values.with_scale(source, frame, convention, warnings)
    frame = apply_filters(frame, late_filters, source.source)
    values.check_variant_count(source, frame)

    frame = cells.with_cells(source, frame)
    frame = repeats.once_across_sources(source, frame, warnings)
    frame = steps.without_earlier_steps(source, frame, warnings)
    hyperparameters = [column for column in ("lr", *source.settings) if column in frame]
    sign = -1 if source.higher_is_better else 1
    tuning = trials.keep_best_trials(frame.assign(loss=sign * frame.loss), hyperparameters, warnings)
    frame = steps.with_runs(source, tuning.kept.assign(loss=sign * tuning.kept.loss), warnings)
    frame = with_collapses(source, frame)

    is_finished = values.is_finished(frame)
    finished = repeats.without_copies(source, frame[is_finished], warnings)
    lost = frame[~is_finished]
    _refuse_unscored(source, lost)
    _warn_of_lost_runs(source, lost, warnings)
    allowed_by_study = source.design.allow_mismatch if source.design else ()
    mismatches = check_fairness(source, finished, {*allowed, *allowed_by_study}, warnings)

    tuned_by_study = trials.tuned_by_study(frame, source.trials, hyperparameters)
    axis = _axis(source, finished)
    selection = Selection(
        runs=_smallest_first(finished, axis),
        lost=lost,
        trials=tuning.trials if source.trials.empty else source.trials,
        warnings=warnings,
        convention=values.describe_convention(source, convention),
        settings=(*mismatches, *hyperparameters, *source.possible_settings),
        swept=tuple(dict.fromkeys([*tuning.swept, *tuned_by_study])),
        axis=axis,
        unstable=find_instability(frame),
    )
    if not cells.has_branches(finished):
        return selection
    all_branches = cells.as_branches(selection.runs)
    horizon = cells.main_horizon(all_branches)
    runs = cells.at_horizon(all_branches, horizon)
    return dataclasses.replace(selection, runs=runs, branches=all_branches, horizon=horizon)


def _refuse_unscored(source: Runs, lost: pd.DataFrame) -> None:
    """The runs that happen to have a score are no fair sample of the study."""
    unscored = lost[lost.status == Status.NO_LOSS]
    if source.validation_set and len(unscored):
        places = listing((source.place(run) for _, run in unscored.iterrows()), 5)
        raise UserError(
            f"{source.source}: {len(unscored)} finished run(s) have no score on {source.validation_set}: {places}. "
            "Score them with `attnres evaluate`, or leave them out with --where."
        )


def _warn_of_lost_runs(source: Runs, lost: pd.DataFrame, warnings: list[str]) -> None:
    if lost.empty:
        return
    described = [f"{source.place(run)} ({run.status})" for _, run in lost.iterrows()]
    warnings.append(f"{len(lost)} run(s) have no usable loss and are not fitted: {names.listing(described, 20)}.")


def _axis(source: Runs, runs: pd.DataFrame) -> str:
    if source.design is None or source.design.report != "depth":
        return FLOPS
    if BLOCKS not in runs or not (runs[BLOCKS] >= 1).all():
        raise UserError(f"{source.source} is a study of depth, so each run needs a number in the column '{BLOCKS}'.")
    return BLOCKS


def _smallest_first(runs: pd.DataFrame, axis: str) -> pd.DataFrame:
    if runs[axis].notna().any():
        return runs.sort_values([axis, "cell"], kind="stable")
    # Sizes that have only names stay in the table's order.
    return runs.sort_values([column for column in ("params", "tokens") if column in runs], kind="stable")


class _Mismatch(NamedTuple):
    field: str
    runs: str
    values: pd.Series

    def __str__(self) -> str:
        shown = known_values(self.values)
        return f"{self.runs} differ in {self.field} ({listing(shown, 4)})"


def check_fairness(source: Runs, frame: pd.DataFrame, allowed: Collection[str], warnings: list[str]) -> list[str]:
    """Returns the fields in which the runs differ, and raises a `UserError` if one of them is not `allowed`."""
    mismatches = list(_mismatches(source, frame))
    for mismatch in mismatches:
        if mismatch.field not in allowed:
            raise UserError(
                f"{source.source}: {mismatch}, so their losses are not comparable. "
                f"Select runs with --where, or compare them anyway with --allow-mismatch {mismatch.field}."
            )
        warnings.append(f"Compared on request although {mismatch}.")
    return [mismatch.field for mismatch in mismatches]


def _mismatches(source: Runs, frame: pd.DataFrame) -> Iterator[_Mismatch]:
    # Tokens that merely follow from C = 6ND differ whenever a scheme costs more, so only given fields count.
    field: Mismatch
    for field in SHARED_BY_ALL:
        if field in source.frame and _differ(_known(frame, field)[field]):
            yield _Mismatch(field, "the runs", _known(frame, field)[field])
    if frame.variant.nunique() < 2:
        return
    for field in SHARED_BY_SIZE:
        if field not in source.frame:
            continue
        for cell, runs in _known(frame, field).groupby("cell", sort=False):
            if _differ(runs[field]) and not (field == "warmup" and _warm_up_for_equal_steps(runs)):
                yield _Mismatch(field, f"the runs of size {cell}", runs[field])
                break


def _warm_up_for_equal_steps(runs: pd.DataFrame) -> bool:
    """Runs with other batches take other numbers of steps, of which the same warm-up is another share."""
    return "warmup_steps" in runs and runs.warmup_steps.notna().all() and runs.warmup_steps.nunique() == 1


def _known(frame: pd.DataFrame, field: str) -> pd.DataFrame:
    return frame[frame[field].notna() & ~frame[field].isin([""])]


def _differ(values: pd.Series) -> bool:
    if values.name == "tokens":
        return bool(values.max() > values.min() * (1 + SAME_BUDGET))
    return values.nunique() > 1
