"""From the rows of a source to the runs that may be fitted and compared."""

import dataclasses
from collections.abc import Collection, Sequence

import pandas as pd

from analysis.sources import names
from analysis.sources.differences import Difference, find_differences, known_values
from analysis.sources.rows import branches, cells, repeats, steps, trials, values
from analysis.sources.rows.mismatches import check_fairness
from analysis.sources.rows.stability import Instability, find_instability, with_collapses
from analysis.sources.run_table import Runs
from analysis.sources.tables.table_options import Filter, apply_filters
from attnres_jax.base.errors import UserError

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
        runs = branches.at_horizon(self.branches, horizon)
        return dataclasses.replace(self, runs=runs, lost=branches.at_horizon(self.lost, horizon), horizon=horizon)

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
    tuning = trials.keep_best_trials(frame, hyperparameters, warnings)
    frame = steps.with_runs(source, tuning.kept, warnings)
    frame = with_collapses(source, frame)

    is_finished = values.is_finished(frame)
    finished = repeats.without_copies(source, frame[is_finished], warnings)
    lost = frame[~is_finished]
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
    if not branches.has_branches(finished):
        return selection
    all_branches = branches.as_branches(selection.runs)
    horizon = branches.main_horizon(all_branches)
    runs = branches.at_horizon(all_branches, horizon)
    return dataclasses.replace(selection, runs=runs, branches=all_branches, horizon=horizon)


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
