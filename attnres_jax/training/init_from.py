"""The setting `train.init_from`, which starts a run from the final weights of another run, its parent."""

from pathlib import Path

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

    _check_section(config.model, validate(ModelConfig, stored["model"]), parent)
    _check_equal("tokenizer", tokenizer, parent.result.fingerprints["tokenizer"], parent)
    _check_equal("scheme", config.scheme, their_scheme, parent)
    _check_section(config.scheme_settings, validate(type(config.scheme_settings), their_residual), parent)


def _check_section(ours: Settings, theirs: Settings, parent: FinishedRun) -> None:
    may_differ = (Mark.OUTSIDE_IDENTITY, Mark.MAY_DIFFER_FROM_PARENT)
    their_values = dump_without(theirs, *may_differ)
    for key, value in dump_without(ours, *may_differ).items():
        _check_equal(key, value, their_values[key], parent)


def _check_equal(key: str, ours: object, theirs: object, parent: FinishedRun) -> None:
    if ours != theirs:
        raise UserError(f"{key} is {ours} here, but {theirs} in {parent.folder}.")
