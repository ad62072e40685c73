"""What is tuned for each size and variant besides the rate: which keys, and the run at any of their values.

The keys are those of `tuning.settings` that it has, and those that its scheme declares unless the study fixes them.
A value is allowed only if the run stays comparable, both with the other trials and with the other variants.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from attnres_jax.base.errors import UserError
from attnres_jax.base.messages import warn
from attnres_jax.base.settings import all_keys
from attnres_jax.config import RunConfig
from attnres_jax.config.model import USED_BY
from attnres_jax.model.decoder import Decoder
from attnres_jax.nn.params import parameters
from attnres_jax.records.study import SHARED_BY_SIZE, SettingValue
from attnres_jax.residuals import registry
from sweeps.planning.expansion import Cell
from sweeps.planning.fairness import differing_size_fields
from sweeps.planning.grids import middle_of
from sweeps.planning.layering import Tree, flatten, nest
from sweeps.planning.runs import Run, vary
from sweeps.planning.study_config import StudyConfig, check_tuned_settings

BATCH = "train.batch"
# The keys under these belong to a scheme, a sublayer or an optimizer, which only some variants have.
_OF_OWN_PARTS = ("residual.", "model.settings.", "optimizer.settings.")
# How far a length may move so that every listed batch divides it, and so that larger batches do too.
_MOST_ROUNDING = 0.1
_MOST_ROUNDING_FOR_GROWTH = 0.02
_BATCH_GROWTH = (8, 4, 2)


class Space:
    """The settings that are tuned for one size and variant, apart from the learning rate."""

    def __init__(self, run: Run, listed: Mapping[str, Sequence[SettingValue]], may_differ: Collection[str]) -> None:
        """Checks every listed value.

        Args:
            run: The cell's run before any tuning.
            listed: The values of each key that is tuned for it.
            may_differ: The fields of `SHARED_BY_SIZE` that tuning may change.
        """
        self._run = run
        self._may_differ = may_differ
        self._runs: dict[tuple[Any, ...], Run | UserError] = {(): run}

        own = _values_by_key(run.config) if listed else {}
        # The search starts from the run's own value if that is listed.
        self.start = {key: middle_of(values) for key, values in listed.items()}
        self.start |= {key: own[key] for key, values in listed.items() if key in own and own[key] in values}
        self.values = {key: self._checked(key, values) for key, values in listed.items()}
        # From here on every value is as the run reads it.
        self.start = {key: self.values[key][listed[key].index(value)] for key, value in self.start.items()}

    def adopt(self, values: Mapping[str, Any]) -> Tree:
        """Returns a value for each key of this space: that in `values` if there is one, and else the starting value."""
        return {key: values.get(key, start) for key, start in self.start.items()}

    def allows(self, values: Mapping[str, Any]) -> bool:
        """Tells whether the run at `adopt(values)` is valid and comparable."""
        return isinstance(self._run_or_error(self.adopt(values)), Run)

    def run_at(self, settings: Mapping[str, Any]) -> Run:
        """Returns the cell's run with these settings, or raises a `UserError` that says why they are not allowed."""
        found = self._run_or_error(settings)
        if isinstance(found, UserError):
            raise found
        return found

    def _run_or_error(self, settings: Mapping[str, Any]) -> Run | UserError:
        # The type is part of the key because 1 equals 1.0 and True.
        key = tuple((name, type(value), value) for name, value in settings.items())
        if key not in self._runs:
            try:
                run = vary(self._run, dict(settings))
                self._check_comparable(run)
                self._runs[key] = run
            except UserError as error:
                self._runs[key] = error
        return self._runs[key]

    def _checked(self, key: str, values: Sequence[SettingValue]) -> list[SettingValue]:
        """Returns the values as the run reads them. So a factor's grid 1, 2, 4 grows to 0.5, and a count's not."""
        runs = []
        for value in values:
            settings = self.adopt({key: value})
            try:
                runs.append(self.run_at(settings))
            except UserError as error:
                raise UserError(f"tuning.settings {self._culprit(settings)}: {error}") from None
        if len({run.identity for run in runs}) < len(runs):
            raise UserError(f"tuning.settings: some values of {key} give one and the same result. Leave them out.")
        return [_values_by_key(run.config)[key] for run in runs]

    def _culprit(self, settings: Tree) -> str:
        """Names the one setting that is refused by itself, or else the whole combination."""
        refused = [key for key, value in settings.items() if not isinstance(self._run_or_error({key: value}), Run)]
        return ", ".join(f"{key} = {settings[key]}" for key in refused[:1] or settings)

    def _check_comparable(self, run: Run) -> None:
        before = self._run.describe()
        after = run.describe()
        # A scheme's own parameters may change. They are what the study is about, and its FLOPs count them.
        for part in ("backbone", "embedding", "head"):
            if after.params_by_part[part] != before.params_by_part[part]:
                raise UserError("it changes the model's size, so the larger would win. Put it under `sizes` instead.")
        if after.tokens != before.tokens:
            raise UserError(
                f"it changes the training tokens from {before.tokens:,} to {after.tokens:,}, so the longer run would "
                "win. Give the length as train.tokens or train.tokens_per_param."
            )
        for field in differing_size_fields(before, after):
            if field not in self._may_differ:
                raise UserError(
                    f"the variants could come to differ in {field}, so their losses would not be comparable. Use "
                    f"`protocol: baseline`, which gives all the same value, or add {field} to allow_mismatch."
                )


def make_spaces(config: StudyConfig, cells: Mapping[Cell, Run], has_all_variants: bool) -> dict[Cell, Space]:
    """Returns the space of each cell. It is empty for a study without `tuning`.

    Args:
        config: The study's settings.
        cells: Its runs before any tuning.
        has_all_variants: False if `--set variants=` may have left out those that have a key.
    """
    listed = config.tuning.settings if config.tuning else {}
    # A variant that sets a key itself keeps its value, which makes it a control for what tuning is worth.
    own_keys = {variant: flatten(nest(layer)).keys() & listed.keys() for variant, layer in config.variants.items()}
    keys = {
        cell: [key for key in listed if key not in own_keys[run.config.variant] and _has_key(run, key)]
        for cell, run in cells.items()
    }
    for key in listed:
        if not any(key in cell_keys for cell_keys in keys.values()):
            _refuse_unused(key, cells.values(), has_all_variants)

    all_choose_alike = len(set(config.lenders.values())) == 1 and not any(own_keys.values())
    may_differ = SHARED_BY_SIZE if all_choose_alike else config.allow_mismatch
    spaces = {}
    for (size, variant), run in cells.items():
        values = {key: listed[key] for key in keys[size, variant]}
        declared = {key: grid for key, grid in _declared(run).items() if key not in listed} if config.tuning else {}
        try:
            spaces[size, variant] = Space(run, values | check_tuned_settings(declared), may_differ)
        except (UserError, ValueError) as error:
            named = [key for key in declared if key in str(error)]
            remedy = f" Its scheme declares that grid. Give {named[0]} a value, or another grid." if named else ""
            raise UserError(f"size {size}, variant {variant}: {error}{remedy}") from None
    return spaces


def _declared(run: Run) -> dict[str, list[SettingValue]]:
    """Returns the grids that the run's scheme declares `tunable`, less those of the settings that the run states."""
    tunable = registry.find(run.config.scheme, run.config.plugins).tunable
    stated = flatten(run.config.model_dump(exclude_unset=True))
    keys = [key for key in sorted(tunable) if key not in stated and _has_key(run, key)]
    if run.config.train.init_from is not None:
        # The parent's weights fix the scheme's own settings.
        keys = [key for key in keys if not key.startswith("residual.")]
    return {key: list(tunable[key]) for key in keys}


def _has_key(run: Run, key: str) -> bool:
    """Tells whether a setting exists for the run's scheme and backbone, and has something to act on."""
    config = run.config
    if key.startswith(_OF_OWN_PARTS):
        return key in _values_by_key(config)
    if key.startswith("optimizer.queries."):
        scheme = Decoder(config, run.account.vocab_size).residual
        return any(param.role == "query" for param in parameters(scheme).values())
    for setting, kinds in USED_BY.items():
        if key.startswith(f"model.{setting}"):
            return config.model.has(*kinds)
    # A key that does not exist counts too, so that the run's validation names it and suggests another.
    return True


def _refuse_unused(key: str, runs: Collection[Run], has_all_variants: bool) -> None:
    if any(_has_key(run, key) for run in runs):
        raise UserError(f"tuning.settings: every variant that has {key} sets it itself. Move it to `base`.")
    known = {".".join(path) for path in all_keys(RunConfig)}
    for scheme in registry.BUILT_IN.values():
        known.update(".".join(("residual", *path)) for path in all_keys(scheme.settings_class))
    if has_all_variants or key not in known:
        theirs = sorted({name for run in runs for name in _values_by_key(run.config) if name.startswith("residual.")})
        hint = f" Their schemes have: {', '.join(theirs)}." if theirs and key.startswith("residual.") else ""
        raise UserError(f"tuning.settings: no variant of this study has {key}. Leave it out.{hint}")


def _values_by_key(config: RunConfig) -> Tree:
    """Returns every setting of a run, with the defaults of its scheme and its plugins' parts filled in."""
    own = {key: settings.model_dump(mode="json") for key, settings in config.own_settings.items()}
    return flatten(config.model_dump(mode="json", exclude={"residual"})) | flatten(own)


def round_for_batches(config: StudyConfig, cells: Mapping[Cell, Run]) -> dict[Cell, Run]:
    """Where the batch is tuned, rounds each length to whole steps of every batch, so that all see the same tokens."""
    listed = config.tuning.settings.get(BATCH, []) if config.tuning else []
    batches = [int(value) for value in listed if isinstance(value, int | float) and value >= 1]
    if not batches:
        return dict(cells)
    rounded = {}
    for (size, variant), run in cells.items():
        if run.config.train.steps is not None:
            raise UserError(
                f"tuning.settings: {BATCH} cannot go with train.steps, as a larger batch would see more tokens. "
                "Give the length as train.tokens or train.tokens_per_param."
            )
        baseline_batch = cells[size, config.baseline_name].config.train.batch
        unit = math.lcm(baseline_batch, *batches) * run.config.data.context
        tokens = _nearest_multiple(run.account.tokens, unit) if unit < 2 * run.account.tokens else 0
        if abs(tokens - run.account.tokens) > _MOST_ROUNDING * run.account.tokens:
            raise UserError(
                f"tuning.settings: size {size} has {run.account.tokens:,} tokens, but only multiples of {unit:,} are "
                f"whole steps of every {BATCH}. List batches that divide one another, or train for longer."
            )
        rounded[size, variant] = vary(run, {"train.tokens": tokens})
    return rounded


def _nearest_multiple(tokens: int, unit: int) -> int:
    """Takes a coarser unit where that costs little, which leaves the grid room to grow."""
    for growth in _BATCH_GROWTH:
        if growth * unit / 2 <= _MOST_ROUNDING_FOR_GROWTH * tokens:
            return round(tokens / (growth * unit)) * growth * unit
    return round(tokens / unit) * unit


def warn_of_untuned(config: StudyConfig, runs: Collection[Run]) -> None:
    """Gives a study without `tuning` one warning about the declared settings that it leaves at their defaults."""
    if config.tuning is not None:
        return
    variants_by_key: dict[str, dict[str, None]] = {}
    for run in runs:
        for key in _declared(run):
            variants_by_key.setdefault(key, {})[run.config.variant] = None
    if variants_by_key:
        untuned = "; ".join(f"{key} for {', '.join(variants)}" for key, variants in variants_by_key.items())
        warn(
            f"These settings can decide the verdict, and are left at their defaults: {untuned}. Add a `tuning` block, "
            "which tunes them, or state their values in the study."
        )
