"""The setting `train.init_from`, which starts a run from the final weights of another run, its parent."""

from pathlib import Path
from typing import Any

from attnres_jax.base.errors import UserError
from attnres_jax.base.paths import locate
from attnres_jax.base.settings import Mark, Settings, dump_without, validate
from attnres_jax.config import ModelConfig, RunConfig
from attnres_jax.records.finished import FinishedRun
from attnres_jax.records.study import RUNS, StudyManifest


def find_parent(config: RunConfig) -> FinishedRun | None:
    """Returns the run that `config` starts from, or None if it starts from random weights."""
    if config.train.init_from is None:
        return None
    try:
        return FinishedRun.open(_parent_folder(config, locate(config.train.init_from)))
    except UserError as error:
        raise UserError(f"train.init_from: {error}") from None


def check_parent(config: RunConfig, tokenizer: str) -> None:
    """Refuses a parent whose weights are gone, or would mean something else in this run.

    Args:
        config: The settings of the new run.
        tokenizer: The fingerprint of the new run's tokenizer.
    """
    parent = find_parent(config)
    if parent is None:
        return
    try:
        parent.check_weights()
        _check_compatible(config, tokenizer, parent)
    except UserError as error:
        raise UserError(f"train.init_from: {error}") from None


def _parent_folder(config: RunConfig, folder: Path) -> Path:
    """In a study's folder, the parent is the run of the same size, variant and seed."""
    study = StudyManifest.read(folder)
    if study is None:
        return folder
    for run in study.runs:
        if run.folder and (run.size, run.variant, run.seed) == (config.size_name, config.variant, config.seed):
            return folder / RUNS / run.folder
    raise UserError(f"{folder} has no run of size {config.size_name}, variant {config.variant}, seed {config.seed}.")


def _check_compatible(config: RunConfig, tokenizer: str, parent: FinishedRun) -> None:
    # The parent's settings are read section by section, since a whole `RunConfig` would run its plugins.
    stored = parent.result.config
    their_residual = dict(stored["residual"])
    their_scheme = their_residual.pop("scheme", stored["variant"])

    ours = _must_match(config.model) | {"tokenizer": tokenizer, "scheme": config.scheme}
    theirs = _must_match(validate(ModelConfig, stored["model"]))
    theirs |= {"tokenizer": parent.result.fingerprints["tokenizer"], "scheme": their_scheme}
    if their_scheme == config.scheme:
        ours |= _must_match(config.scheme_settings)
        theirs |= _must_match(validate(type(config.scheme_settings), their_residual))

    for key, value in ours.items():
        if value != theirs[key]:
            raise UserError(f"{key} is {value} here, but {theirs[key]} in {parent.folder}.")


def _must_match(settings: Settings) -> dict[str, Any]:
    return dump_without(settings, Mark.OUTSIDE_IDENTITY, Mark.MAY_DIFFER_FROM_PARENT)
