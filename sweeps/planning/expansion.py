"""Expanding a study's settings to one planned run for each size and variant.

A run's settings are five layers, of which later ones win: `base`, the size, the variant, the cell and `--set`. The
section `residual` is special, since each scheme has settings of its own: one that all variants share goes only to the
schemes that have it.
"""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from attnres_jax.base.errors import UserError, suggest
from attnres_jax.base.messages import warn
from attnres_jax.base.settings import validate
from attnres_jax.config import BUDGET_KEYS, RunConfig
from attnres_jax.records.study import RATE
from attnres_jax.residuals import registry
from sweeps.planning.horizons import branch_name, with_horizon
from sweeps.planning.layering import Tree, flatten, merge, run_layer
from sweeps.planning.runs import Run, plan_run, vary
from sweeps.planning.study_config import StudyConfig

# The names of a size and of a variant. The runs of a cell differ only in their seed, and trials in what is tuned.
type Cell = tuple[str, str]

# The study decides these run settings, so no layer may. Each is mapped to the study key that decides it.
AXES = {"variant": "variants", "size": "sizes", "seed": "seeds"}
_SENSIBLE_TOKENS_PER_PARAM = (1, 1000)
_SIZES_FOR_A_PARABOLA = 3
# It is long enough for any warm-up. A model's FLOPs per token do not depend on it.
_ANY_LENGTH = {"train": {"steps": 10**6}}


def expand(config: StudyConfig, folder: Path, overrides: Tree, need_corpus: bool) -> dict[Cell, Run]:
    """Plans the run of each cell, at the first seed and before any tuning.

    Args:
        config: The study's settings.
        folder: Where its relative paths start.
        overrides: The run settings that `--set` gave.
        need_corpus: Whether a corpus that does not exist yet is an error.
    """
    base = run_layer(config.base, folder)
    variant_layers = {variant: run_layer(settings, folder) for variant, settings in config.variants.items()}

    def plan_cell(size: str, variant: str, shared: Tree, horizon: float | None) -> Run:
        cell = run_layer(config.cells.get(size, {}).get(variant, {}), folder)
        own = merge(variant_layers[variant], cell)
        try:
            _check_left_to_tuning(config, own, overrides)
            values = _run_values(merge(shared, own, overrides), _residual_keys(own), variant)
            values |= {"size": size, "variant": variant, "seed": config.seeds[0]}
            if horizon is not None:
                values = with_horizon(values, horizon, has_length=_sets_length(cell))
            return dataclasses.replace(plan_run(validate(RunConfig, values), need_corpus), horizon=horizon)
        except UserError as error:
            is_no_scheme = bool(own) and f"unknown residual scheme {variant!r}" in str(error)
            advice = " If it is only a label, give the variant a residual.scheme, such as prenorm." * is_no_scheme
            raise UserError(f"size {size}, variant {variant}: {error}{advice}") from None

    def plan_model(name: str, layer: Tree) -> Run:
        return plan_cell(name, config.baseline_name, merge(base, layer, _ANY_LENGTH), None)

    cells: dict[Cell, Run] = {}
    for size, (size_layer, horizon) in _size_layers(config, folder, plan_model).items():
        shared = merge(base, size_layer)
        unused_keys = _residual_keys(shared) | _residual_keys(overrides)
        for variant in config.variants:
            cells[size, variant] = plan_cell(size, variant, shared, horizon)
            unused_keys -= cells[size, variant].config.residual.keys()
        _check_unused(unused_keys, overrides, cells.values())
        for variant, own in variant_layers.items():
            if "tokens" not in config.allow_mismatch and not _sets_length(own):
                cells[size, variant] = _on_equal_tokens(cells[size, variant], cells[size, config.baseline_name])
    return cells


def warn_of_absurd_cells(config: StudyConfig, cells: Mapping[Cell, Run]) -> None:
    """Names the cells of an isoFLOP grid that lie far from any budget's best size."""
    if not config.budgets or config.tokens_per_param_range:
        return
    least, most = _SENSIBLE_TOKENS_PER_PARAM
    ratios = {size: run.account.tokens / run.account.params for (size, _), run in cells.items()}
    absurd = [f"{size} ({ratio:.2g})" for size, ratio in ratios.items() if not least <= ratio <= most]
    if absurd:
        warn(
            f"These cells have under {least} or over {most:,} tokens per parameter, and would only bend their "
            f"budget's parabola: {', '.join(absurd)}. Leave them out, as with `tokens_per_param_range: [2, 200]`."
        )


def _sets_length(layer: Tree) -> bool:
    return any(f"train.{key}" in flatten(layer) for key in BUDGET_KEYS)


def _on_equal_tokens(run: Run, baseline: Run) -> Run:
    """A length per parameter or in FLOPs is the baseline's, so that a variant with another backbone sees its tokens."""
    train = run.config.train
    if run.account.tokens == baseline.account.tokens or (train.tokens_per_param is None and train.flops is None):
        return run
    return vary(run, {"train.tokens": baseline.account.tokens})


class _Size(NamedTuple):
    """What a study counts as one size."""

    layer: Tree
    horizon: float | None = None


def _size_layers(config: StudyConfig, folder: Path, plan_model: Callable[[str, Tree], Run]) -> dict[str, _Size]:
    """Returns the settings of each size. Each size at each budget or horizon counts as a size of its own."""
    layers = {name: run_layer(settings, folder) for name, settings in config.sizes.items()}
    sizes = {}
    if config.budgets:
        models = {name: plan_model(name, layer) for name, layer in layers.items() if config.tokens_per_param_range}
        for budget in config.budgets:
            for name in _within_range(config, budget, models) if models else layers:
                sizes[f"{name}@{budget:g}"] = _Size(merge(layers[name], {"train": {"flops": budget}}))
    elif config.horizons:
        for name, horizon in itertools.product(layers, sorted(config.horizons)):
            sizes[branch_name(name, horizon)] = _Size(layers[name], horizon)
    else:
        sizes = {name: _Size(layer) for name, layer in layers.items()}
    return sizes


def _within_range(config: StudyConfig, budget: float, models: Mapping[str, Run]) -> list[str]:
    """Returns the sizes to which a budget gives tokens per parameter within the study's range."""
    assert config.tokens_per_param_range is not None
    least, most = config.tokens_per_param_range
    ratios = {
        name: budget * run.account.tokens / run.account.flops / run.account.params for name, run in models.items()
    }
    names = [name for name, ratio in ratios.items() if least <= ratio <= most]
    if len(names) < min(_SIZES_FOR_A_PARABOLA, len(models)):
        found = ", ".join(f"{name} {ratio:.2g}" for name, ratio in ratios.items())
        raise UserError(
            f"tokens_per_param_range leaves the budget {budget:g} only {len(names)} size(s), and its parabola needs "
            f"{_SIZES_FOR_A_PARABOLA}. Widen the range, or add sizes. The tokens per parameter are: {found}."
        )
    return names


def _check_left_to_tuning(config: StudyConfig, own: Tree, overrides: Tree) -> None:
    """Refuses a value that tuning would silently replace. A variant's own value of any other key is not tuned."""
    if config.tuning is None:
        return
    if RATE in flatten(merge(own, overrides)):
        raise UserError("tuning chooses optimizer.lr. To set it yourself, add --set tuning=null.")
    for key in flatten(overrides):
        if key in config.tuning.settings:
            raise UserError(f"tuning chooses {key}. To set it yourself, add --set tuning.settings.{key}=null.")


def _residual_keys(layer: Tree) -> set[str]:
    residual = layer.get("residual")
    return set(residual) if isinstance(residual, dict) else set()


def _run_values(merged: Tree, own_residual_keys: set[str], variant: str) -> Tree:
    """Returns the merged layers, less the shared `residual` settings that this variant's scheme does not have."""
    for key, study_key in AXES.items():
        if key in merged:
            raise UserError(f"a study sets '{key}' through its '{study_key}'.")
    residual_keys = _residual_keys(merged)
    if not residual_keys:
        return merged
    if "scheme" in residual_keys - own_residual_keys:
        raise UserError("residual.scheme belongs under a variant; here it would make all variants alike.")

    plugins = merged.get("plugins")
    paths = [str(plugin) for plugin in plugins] if isinstance(plugins, list) else []
    scheme = registry.find(merged["residual"].get("scheme", variant), paths)
    # A variant's own keys stay even if its scheme lacks them, so that validation refuses them.
    kept_keys = own_residual_keys | scheme.settings_class.model_fields.keys()
    residual = {key: value for key, value in merged["residual"].items() if key in kept_keys}
    return merged | {"residual": residual}


def _check_unused(unused_keys: set[str], overrides: Tree, runs: Collection[Run]) -> None:
    """Refuses a shared `residual` setting that reached no run, if it is misspelt or came from `--set`.

    A file may keep the setting of a scheme that is not among its variants, as `--set variants=` can leave any out.
    """
    for key in sorted(unused_keys):
        if not any(key in scheme.settings_class.model_fields for scheme in registry.BUILT_IN.values()):
            known: set[str] = set()
            for run in runs:
                known.update(type(run.config.scheme_settings).model_fields)
            raise UserError(f"unknown key 'residual.{key}'. {suggest(key, known)}")
        if key in _residual_keys(overrides):
            raise UserError(f"--set residual.{key}: no variant of this study has that setting.")
