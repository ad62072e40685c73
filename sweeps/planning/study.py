"""Loading a study: its file and `--set` become settings, the settings become runs, and the runs are checked."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from attnres_jax.base.errors import UserError, suggest
from attnres_jax.base.settings import validate
from attnres_jax.config import RunConfig
from sweeps.planning.expansion import AXES, Cell, expand
from sweeps.planning.fairness import check_fairness
from sweeps.planning.layering import Document, Tree, merge, parse_overrides, run_layer
from sweeps.planning.runs import Run
from sweeps.planning.study_config import StudyConfig, as_named_layers


@dataclasses.dataclass(frozen=True)
class Study:
    """A study's settings, and the runs that they call for."""

    config: StudyConfig
    """The settings, with those of `--set` applied."""

    cells: dict[Cell, Run]
    """The run of each size and variant, at the first seed and before any tuning."""

    @property
    def sizes(self) -> list[str]:
        """The names of the sizes in their order. With `budgets` they read `size@budget`."""
        return list(dict.fromkeys(size for size, _ in self.cells))

    def run(self, size: str, variant: str, seed: int, lr: float | None = None) -> Run:
        """Returns a cell's run at another seed and, if `lr` is given, at another learning rate."""
        first = self.cells[size, variant]
        optimizer = first.config.optimizer
        if lr is not None:
            optimizer = optimizer.model_copy(update={"lr": lr})
        config = first.config.model_copy(update={"seed": seed, "optimizer": optimizer})
        return dataclasses.replace(first, config=config)

    def reported_runs(self) -> list[Run]:
        """Returns the runs whose results the study reports, at their untuned rates, in the order of training.

        The variants of one size and seed stand together, so a sweep that is cut short leaves whole pairs.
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
        check_fairness(config, cells)
    except UserError as error:
        raise UserError(f"{document.source}: {error}") from None
    return Study(config, cells)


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
    return merge(values, overrides)


def _pick(key: str, names: Sequence[str], layers: Tree) -> Tree:
    # A variant that the file lacks is simply a scheme at its defaults. A size has no such meaning.
    if key == "sizes":
        for name in names:
            if name not in layers:
                raise UserError(f"--set sizes: the study has no '{name}'. {suggest(name, layers)}")
    return {name: layers.get(name, {}) for name in names}
