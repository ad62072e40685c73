"""Loading a study: its file and `--set` become settings, the settings become runs, and the runs are checked."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

from attnres_jax.base.errors import UserError, suggest
from attnres_jax.base.messages import warn
from attnres_jax.base.settings import validate
from attnres_jax.config import RunConfig
from attnres_jax.records.code import present_versions
from sweeps.planning.expansion import AXES, Cell, expand, warn_of_absurd_cells
from sweeps.planning.fairness import check_fairness
from sweeps.planning.horizons import branch_name, check_branches
from sweeps.planning.layering import Document, Tree, flatten, merge, parse_overrides, run_layer
from sweeps.planning.runs import Run
from sweeps.planning.spaces import Space, make_spaces, round_for_batches
from sweeps.planning.study_config import StudyConfig, as_named_layers


@dataclasses.dataclass(frozen=True)
class Study:
    """A study's settings, and the runs that they call for."""

    config: StudyConfig
    """The settings, with those of `--set` applied."""

    cells: dict[Cell, Run]
    """The run of each size and variant, at the first seed and before any tuning."""

    spaces: dict[Cell, Space]
    """What tuning may vary in each of them, besides the rate."""

    with_code: Callable[[Run], Run] = dataclasses.field(default=lambda run: run, repr=False, compare=False)
    """Gives each run the revision of its code. A command that trains sets it, for its folder."""

    _runs: dict[Hashable, Run] = dataclasses.field(default_factory=dict, repr=False, compare=False)
    """A sweep asks for the same runs after every result, and each `Run` works out its identity once."""

    @functools.cached_property
    def sizes(self) -> list[str]:
        """The names of the sizes in their order. They read `size@budget` or `size@horizon` if the study has those."""
        return list(dict.fromkeys(size for size, _ in self.cells))

    @functools.cached_property
    def branches(self) -> dict[str, list[str]]:
        """Maps each size at which trials can be trained to all horizons of its model, or else to itself alone."""
        if not self.config.horizons:
            return {size: [size] for size in self.sizes}
        horizons = sorted(self.config.horizons)
        return {self.trial_size(name): [branch_name(name, one) for one in horizons] for name in self.config.sizes}

    @functools.cached_property
    def tuned_keys(self) -> list[str]:
        """What is tuned besides the rate, in the order of the search: `tuning.settings`, then what schemes declare."""
        listed = self.config.tuning.settings if self.config.tuning else {}
        keys = {key for space in self.spaces.values() for key in space.values}
        return [*listed, *sorted(keys - listed.keys())]

    def trial_size(self, name: str) -> str:
        """Returns the size at which a size of the study file is tuned."""
        if not self.config.horizons:
            return name
        horizon = self.config.tuning.horizon if self.config.tuning else None
        return branch_name(name, horizon or min(self.config.horizons))

    def run(
        self, size: str, variant: str, seed: int, lr: float | None = None, settings: Mapping[str, Any] | None = None
    ) -> Run:
        """Returns a cell's run at another seed and, if they are given, at another rate and other tuned settings."""
        return self._run((size, variant), seed, lr, settings or {}, is_trial=False)

    def trial(self, size: str, variant: str, seed: int, lr: float, settings: Mapping[str, Any]) -> Run:
        """Returns a run as `run` does, but without a trunk: no longer run would start from it."""
        return self._run((size, variant), seed, lr, settings, is_trial=True)

    def _run(self, cell: Cell, seed: int, lr: float | None, settings: Mapping[str, Any], is_trial: bool) -> Run:
        key = (cell, seed, lr, tuple(settings.items()), is_trial)
        if key not in self._runs:
            first = self.spaces[cell].run_at(settings)
            changes: Tree = {"seed": seed}
            if lr is not None:
                changes["optimizer"] = first.config.optimizer.model_copy(update={"lr": lr})
            if is_trial and self.config.horizons:
                changes["checkpoint"] = first.config.checkpoint.model_copy(update={"share_trunk": False})
            config = first.config.model_copy(update=changes)
            self._runs[key] = self.with_code(dataclasses.replace(first, config=config, tuned=dict(settings)))
        return self._runs[key]

    def reported_runs(self) -> list[Run]:
        """Returns the runs whose results the study reports, at their untuned rates, in the study's order.

        The variants of one size and seed stand together, so a sweep with one job that is cut short leaves whole pairs.
        """
        runs = []
        for seed in self.config.seeds:
            for size in self.sizes:
                runs += [self.run(size, variant, seed) for variant in self.config.variants]
        return runs


def load_study(document: Document, assignments: Sequence[str], need_corpus: bool = True) -> Study:
    """Builds a study and checks every one of its runs, without training or compiling anything.

    Args:
        document: The study file or preset, from `read_document`.
        assignments: Texts of the form `KEY=VALUE`, as `--set` takes them. A key may be the study's or a run's.
        need_corpus: Whether a corpus that does not exist yet is an error. A plan can do without it.

    Raises:
        UserError: About the first fault, with the document's name in front.
    """
    overrides = parse_overrides(assignments)
    for_runs = {key: value for key, value in overrides.items() if key in RunConfig.model_fields}
    for_study = {key: value for key, value in overrides.items() if key not in for_runs}
    try:
        _check_top_level(document, for_study)
        config = validate(StudyConfig, _override(document.values, for_study))
        cells = expand(config, document.folder, run_layer(for_runs, Path.cwd()), need_corpus)
        if not {"sizes", "variants", "budgets", "horizons", "tokens_per_param_range"} & for_study.keys():
            _check_cells(config, cells)  # --set may leave some out.
        cells = round_for_batches(config, cells)
        check_fairness(config, cells)
        has_all_variants = not isinstance(for_study.get("variants"), list)
        study = Study(config, cells, make_spaces(config, cells, has_all_variants))
        _check_ladder(study)
    except UserError as error:
        raise UserError(f"{document.source}: {error}") from None
    return study


def warn_of_design(study: Study) -> None:
    """Says what a plan or a sweep should say before any compute is spent."""
    warn_of_absurd_cells(study.config, study.cells)
    published = study.config.published
    if published is None:
        return
    runs = [run for run in study.reported_runs() if run.store is not None]
    on_data = published.on_other_data([run.fingerprints for run in runs])
    others = [run for run in runs if run.identity not in published.identities]
    for sentence in on_data:
        warn(sentence)
    if others and not on_data:
        warn(f"{len(others)} of {len(runs)} runs are not among the published ones, such as {others[0].name}.")
    changed = [
        f"{name} {' or '.join(published.versions[name])} (here {version})"
        for name, version in present_versions().items()
        if version not in published.versions.get(name, [version])
    ]
    if changed:
        warn(f"The study was published with {', '.join(changed)}.")


def _check_cells(config: StudyConfig, cells: Mapping[Cell, Run]) -> None:
    for size, by_variant in config.cells.items():
        for variant in by_variant:
            if (size, variant) not in cells:
                raise UserError(f"cells: the study has no size '{size}' with a variant '{variant}'.")


def _check_ladder(study: Study) -> None:
    """Checks what depends on several sizes together."""
    for sizes in study.branches.values():
        check_branches([study.cells[size, study.config.baseline_name] for size in sizes])
    tuning = study.config.tuning
    if tuning is not None and tuning.sizes is not None and len(tuning.sizes) == 1:
        lacking = [run for run in study.cells.values() if run.config.optimizer.base_width is None]
        if lacking:
            raise UserError("tuning.sizes needs at least 2 sizes, unless every run has optimizer.base_width.")


def _check_top_level(document: Document, overrides: Tree) -> None:
    """Catches the mistakes for which there is better advice than that of `StudyConfig`'s validation."""
    if "model" in document.values and not document.is_study:
        raise UserError("this is a single run. Use `attnres train`.")
    for key in document.values:
        if key in RunConfig.model_fields and key not in AXES:
            raise UserError(f"'{key}' is a run's setting. Put it under `base`, a size or a variant.")
    for key in overrides:
        if key not in StudyConfig.model_fields:
            known = [*StudyConfig.model_fields, *RunConfig.model_fields]
            raise UserError(f"--set: unknown key '{key}'. {suggest(key, known)}")


def _override(values: Tree, overrides: Tree) -> Tree:
    """Applies `--set` to the study's keys. A list for `sizes` or `variants` picks entries, with their settings."""
    values = dict(values)
    overrides = dict(overrides)
    for key in ("sizes", "variants"):
        values[key] = as_named_layers(values.get(key, {}))
        if isinstance(overrides.get(key), list) and isinstance(values[key], dict):
            names = [str(name) for name in overrides.pop(key)]
            values[key] = _pick(key, names, values[key])
    merged = merge(values, overrides)
    tuning = merged.get("tuning")
    if isinstance(tuning, dict) and "settings" in tuning:
        merged["tuning"] = tuning | {"settings": _tuned_settings(tuning["settings"])}
    return merged


def _tuned_settings(settings: Any) -> Any:
    """Gives `tuning.settings` dotted keys, in the order in which they first appear.

    `--set` writes its keys nested, after the file's. So the later of two wins, and `null` takes a key out.
    """
    if settings is None:
        return {}
    if not isinstance(settings, dict):
        return settings
    return {key: values for key, values in flatten(settings).items() if values is not None}


def _pick(key: str, names: Sequence[str], layers: Tree) -> Tree:
    # A variant that the file lacks is simply a scheme at its defaults. A size has no such meaning.
    if key == "sizes":
        for name in names:
            if name not in layers:
                raise UserError(f"--set sizes: the study has no '{name}'. {suggest(name, layers)}")
    return {name: layers.get(name, {}) for name in names}
