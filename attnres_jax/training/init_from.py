"""The setting `train.init_from`, which starts a run from the final weights of another run, its parent."""

import functools
import math
from collections.abc import Iterator, Mapping
from pathlib import Path

from attnres_jax.base.errors import UserError
from attnres_jax.base.paths import locate
from attnres_jax.base.settings import Mark, Settings, dump_without, validate, with_former_defaults
from attnres_jax.config import ModelConfig, OptimizerConfig, RunConfig
from attnres_jax.records.finished import FinishedRun
from attnres_jax.records.run import Result
from attnres_jax.records.study import RUNS, StudyManifest
from attnres_jax.residuals.attnres import BlockAttnRes, FullAttnRes


def find_parent(config: RunConfig) -> FinishedRun | None:
    """Returns the run that `config` starts from, or None if it starts from random weights."""
    if config.train.init_from is None:
        return None
    try:
        folder = _parent_folder(locate(config.train.init_from), config.size_name, config.variant, config.seed)
        return FinishedRun.open(folder)
    except UserError as error:
        raise UserError(f"train.init_from: {error}") from None


def with_parents_defaults(config: RunConfig) -> RunConfig:
    """Returns `config` with its parent's value for each unset setting of the scheme that has a `FormerDefault`.

    A run that goes on from stored weights thus keeps the form that they were trained in, and its identity.
    """
    settings_class = config.scheme_class.settings_class
    unset = with_former_defaults(settings_class, {}).keys() - config.residual.keys()
    parent = find_parent(config) if unset else None
    if parent is None:
        return config
    theirs = with_former_defaults(settings_class, parent.result.config["residual"])
    return config.model_copy(update={"residual": config.residual | {key: theirs[key] for key in sorted(unset)}})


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


def is_retrofit(config: RunConfig, parent: FinishedRun) -> bool:
    """Tells whether a run of Block or Full AttnRes starts from one of PreNorm."""
    stored = parent.result.config
    is_attnres = config.scheme_class in (BlockAttnRes, FullAttnRes)
    return is_attnres and stored["residual"].get("scheme", stored["variant"]) == "prenorm"


def windows_to_skip(config: RunConfig, fingerprints: Mapping[str, str]) -> int:
    """Returns how far a run's ancestors have read in its own order of batches. That is where it starts.

    Args:
        config: The run's settings.
        fingerprints: Those of its data. Without the corpus there are none, and nothing is skipped.
    """
    if not fingerprints:
        return 0
    return ancestors_windows(config).get(_order_key(fingerprints, config.seed), 0)


def ancestors_windows(config: RunConfig) -> dict[str, int]:
    """Returns how many windows the run's parent and that run's own ancestors have read, by order of batches."""
    parent = find_parent(config)
    return {} if parent is None else _windows_read(parent.result)


def _windows_read(result: Result) -> dict[str, int]:
    """Returns what a finished run and its ancestors have read together."""
    if result.imported_from:
        return {}
    key = _order_key(result.fingerprints, result.seed)
    own_windows = result.steps * result.config["train"]["batch"]
    if result.ancestors_windows is not None:
        return result.ancestors_windows | {key: result.ancestors_windows.get(key, 0) + own_windows}

    # A run that does not record its ancestors' reading started at the first batch, whatever they had read.
    read = {key: own_windows}
    for ancestor in _unrecorded_ancestors(result):
        ancestor_key = _order_key(ancestor.fingerprints, ancestor.seed)
        read[ancestor_key] = max(read.get(ancestor_key, 0), ancestor.steps * ancestor.config["train"]["batch"])
    return read


def _unrecorded_ancestors(result: Result) -> Iterator[Result]:
    """Follows `train.init_from` from run to run, as far as their results can still be found."""
    visited = {result.identity}
    while result.config["train"].get("init_from"):
        try:
            folder = _parent_folder(
                locate(result.config["train"]["init_from"]), result.size, result.variant, result.seed
            )
            result = FinishedRun.open(folder).result
        except UserError:
            return
        if result.identity in visited:
            return
        visited.add(result.identity)
        yield result


def _order_key(fingerprints: Mapping[str, str], seed: int) -> str:
    """Names an order of batches. Another corpus, context or seed gives an unrelated one."""
    return f"{fingerprints['corpus']}-{fingerprints['packing']}-{seed}"


def _parent_folder(folder: Path, size: str, variant: str, seed: int) -> Path:
    """In a study's folder, the parent is the run of the same size, variant and seed.

    A horizon or a budget has a size such as `small@20`. If the study has none of that name, `small` stands for it.
    """
    try:
        stat = (folder / StudyManifest.FILE).stat()
    except (FileNotFoundError, NotADirectoryError):
        return folder
    run_folders = _run_folders(folder, version=(stat.st_mtime, stat.st_size))
    plain_size, _, _ = size.rpartition("@")
    for name in (size, plain_size):
        if (name, variant, seed) in run_folders:
            return run_folders[name, variant, seed]
    raise UserError(f"{folder} has no run of size {size}, variant {variant}, seed {seed}.")


@functools.lru_cache(maxsize=8)  # Every run of a study asks, and the manifest grows with their number.
def _run_folders(study_folder: Path, version: tuple[float, int]) -> dict[tuple[str, str, int], Path]:
    """Returns the folders of a study's runs. `version` only keeps the cache from answering for a changed manifest."""
    study = StudyManifest.read(study_folder)
    runs = study.runs if study else []
    return {(run.size, run.variant, run.seed): study_folder / RUNS / run.folder for run in runs if run.folder}


def _check_compatible(config: RunConfig, tokenizer: str, parent: FinishedRun) -> None:
    # The parent's settings are read section by section, since a whole `RunConfig` would run its plugins.
    stored = parent.result.config
    their_residual = dict(stored["residual"])
    their_scheme = their_residual.pop("scheme", stored["variant"])

    _check_section(config.model, _stored_section(ModelConfig, stored["model"]), parent)
    _check_equal("tokenizer", tokenizer, parent.result.fingerprints["tokenizer"], parent)
    _check_embedding_factor(config, parent)
    if is_retrofit(config, parent):
        _check_starts_as_prenorm(config)
        return
    _check_equal("scheme", config.scheme, their_scheme, parent)
    _check_section(config.scheme_settings, _stored_section(type(config.scheme_settings), their_residual), parent)


def _check_embedding_factor(config: RunConfig, parent: FinishedRun) -> None:
    """Under tied embeddings, two settings that otherwise only steer training are part of the model."""
    stored = parent.result.config
    sections: dict[str, type[Settings]] = {"model": ModelConfig, "optimizer": OptimizerConfig}
    theirs = config.model_copy(update={key: _stored_section(cls, stored[key]) for key, cls in sections.items()})
    if not math.isclose(config.embedding_factor, theirs.embedding_factor, rel_tol=1e-6):
        needed = config.model.embedding_scale * theirs.embedding_factor / config.embedding_factor
        raise UserError(f"the tied embedding of {parent.folder} needs model.embedding_scale: {needed:.8g} here.")


def _check_starts_as_prenorm(config: RunConfig) -> None:
    """With queries of zero every source has the same weight, and the norm takes that factor out again."""
    for key in ("window", "value_norm"):
        if getattr(config.scheme_settings, key):
            raise UserError(f"with residual.{key}, {config.scheme} would not begin as its PreNorm parent's function.")


def _stored_section(cls: type[Settings], stored: Mapping[str, object]) -> Settings:
    return validate(cls, with_former_defaults(cls, stored))


def _check_section(ours: Settings, theirs: Settings, parent: FinishedRun) -> None:
    may_differ = (Mark.OUTSIDE_IDENTITY, Mark.MAY_DIFFER_FROM_PARENT)
    their_values = dump_without(theirs, *may_differ)
    for key, value in dump_without(ours, *may_differ).items():
        _check_equal(key, value, their_values[key], parent)


def _check_equal(key: str, ours: object, theirs: object, parent: FinishedRun) -> None:
    if ours != theirs:
        raise UserError(f"{key} is {ours} here, but {theirs} in {parent.folder}.")
