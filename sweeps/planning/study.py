"""The study file, and its expansion to runs: sizes x variants x seeds."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from attnres_jax.base.errors import UserError, suggest
from attnres_jax.base.settings import validate
from attnres_jax.config import RunConfig
from attnres_jax.residuals import registry
from sweeps.planning.layering import Document, Tree, flatten, merge, parse_overrides, run_layer
from sweeps.planning.runs import Run, plan_run
from sweeps.planning.study_config import StudyConfig, as_named_layers

# The study decides these for each run, so no layer may.
_AXES = {"variant": "variants", "size": "sizes", "seed": "seeds"}


@dataclasses.dataclass(frozen=True)
class Study:
    config: StudyConfig
    cells: dict[tuple[str, str], Run]  # By size and variant, at the first seed and before any tuning.

    @property
    def sizes(self) -> list[str]:
        return list(dict.fromkeys(size for size, _ in self.cells))

    def run(self, size: str, variant: str, seed: int, lr: float | None = None) -> Run:
        cell = self.cells[size, variant]
        optimizer = cell.config.optimizer.model_copy(update={} if lr is None else {"lr": lr})
        return dataclasses.replace(cell, config=cell.config.model_copy(update={"seed": seed, "optimizer": optimizer}))

    def reported_runs(self) -> list[Run]:
        """Arms of one size and seed stand together, so a sweep that is cut short leaves whole pairs."""
        seeds, variants = self.config.seeds, self.config.variants
        return [self.run(size, variant, seed) for seed in seeds for size in self.sizes for variant in variants]


def load_study(document: Document, assignments: Sequence[str], need_corpus: bool = True) -> Study:
    overrides = parse_overrides(assignments)
    for_runs = {key: overrides.pop(key) for key in list(overrides) if key in RunConfig.model_fields}
    try:
        if "model" in document.values and not document.is_study:
            raise UserError("this is a single run. Use `attnres train`.")
        for key in document.values.keys() & RunConfig.model_fields.keys() - _AXES.keys():
            raise UserError(f"'{key}' is a run's setting. Put it under `base`, a size or a variant.")
        for key in overrides.keys() - StudyConfig.model_fields.keys():
            known = [*StudyConfig.model_fields, *RunConfig.model_fields]
            raise UserError(f"--set: unknown key '{key}'. {suggest(key, known)}")
        config = validate(StudyConfig, _override(document.values, overrides))
        study = Study(config, _expand(config, document.folder, run_layer(for_runs, Path.cwd()), need_corpus))
        _check_fairness(study)
    except UserError as error:
        raise UserError(f"{document.source}: {error}") from None
    return study


def _override(values: Tree, overrides: Tree) -> Tree:
    """`--set sizes=[a,b]` or `variants=[a,b]` picks entries, which keep their settings."""
    values, overrides = dict(values), dict(overrides)
    for key in ("sizes", "variants"):
        values[key] = known = as_named_layers(values.get(key, {}))
        if isinstance(overrides.get(key), list) and isinstance(known, dict):
            names = [str(name) for name in overrides.pop(key)]
            for name in names if key == "sizes" else []:
                if name not in known:
                    raise UserError(f"--set sizes: the study has no '{name}'. {suggest(name, known)}")
            values[key] = {name: known.get(name, {}) for name in names}
    return merge(values, overrides)


def _expand(config: StudyConfig, folder: Path, overrides: Tree, need_corpus: bool) -> dict[tuple[str, str], Run]:
    sizes = {name: run_layer(layer, folder) for name, layer in config.sizes.items()}
    if config.budgets:
        sizes = {
            f"{name}@{budget:g}": merge(layer, {"train": {"flops": budget}})
            for budget in config.budgets
            for name, layer in sizes.items()
        }
    cells = {}
    for size, size_layer in sizes.items():
        shared = merge(run_layer(config.base, folder), size_layer)
        unused = _residual_keys(shared) | _residual_keys(overrides)
        for variant, variant_layer in config.variants.items():
            own = run_layer(variant_layer, folder)
            try:
                if config.tuning and "optimizer.lr" in flatten(merge(own, overrides)):
                    raise UserError("tuning chooses optimizer.lr. To set it yourself, add --set tuning=null.")
                values = _run_values(merge(shared, own, overrides), _residual_keys(own), size, variant)
                values["seed"] = config.seeds[0]
                cells[size, variant] = plan_run(validate(RunConfig, values), need_corpus)
            except UserError as error:
                raise UserError(f"size {size}, variant {variant}: {error}") from None
            unused -= cells[size, variant].config.residual.keys()
        for key in unused:
            known = {key for run in cells.values() for key in type(run.config.scheme_settings).model_fields}
            if not any(key in scheme.settings_class.model_fields for scheme in registry.BUILT_IN.values()):
                raise UserError(f"unknown key 'residual.{key}'. {suggest(key, known)}")
            if key in _residual_keys(overrides):
                raise UserError(f"--set residual.{key}: no variant of this study has that setting.")
    return cells


def _residual_keys(layer: Tree) -> set[str]:
    return set(layer["residual"]) if isinstance(layer.get("residual"), dict) else set()


def _run_values(values: Tree, own_residual_keys: set[str], size: str, variant: str) -> Tree:
    """A `residual` setting that all variants share goes only to the schemes that have it."""
    for key in values.keys() & _AXES.keys():
        raise UserError(f"a study sets '{key}' through its '{_AXES[key]}'.")
    if "scheme" in _residual_keys(values) - own_residual_keys:
        raise UserError("residual.scheme belongs under a variant; here it would make all variants alike.")
    if _residual_keys(values):
        for plugin in values["plugins"] if isinstance(values.get("plugins"), list) else []:
            registry.load_plugin(Path(str(plugin)))
        scheme = registry.find(values["residual"].get("scheme", variant))
        kept = own_residual_keys | scheme.settings_class.model_fields.keys()
        values["residual"] = {key: value for key, value in values["residual"].items() if key in kept}
    return {**values, "size": size, "variant": variant}


def _check_fairness(study: Study) -> None:
    """Analysis refuses these comparisons too, but only after the compute is spent."""
    baseline = study.config.baseline_name
    first = study.cells[study.sizes[0], baseline]
    for (size, _), run in study.cells.items():
        facts, partner = run.describe(), study.cells[size, baseline]
        differences = [(key, first) for key, value in run.fingerprints.items() if first.fingerprints.get(key) != value]
        differences += [
            (key, partner) for key in ("tokens", "schedule", "warmup") if facts[key] != partner.describe()[key]
        ]
        for key, other in differences:
            if key not in study.config.allow_mismatch:
                raise UserError(
                    f"{size} {run.config.variant} and {other.config.size_name} {baseline} differ in {key}, so "
                    f"their losses are not comparable. To compare them anyway, add {key} to allow_mismatch."
                )
