"""Turning a Hugging Face model, or one of our exports, into a run that has finished after no steps.

Only JSON and safetensors are read. None of the source's code is run, and no pickle is opened.
"""

import dataclasses
import datetime
import hashlib
import importlib.metadata
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
import yaml

from attnres_jax.base.errors import UserError, import_extra
from attnres_jax.base.messages import note, warn
from attnres_jax.base.paths import delete_tree, is_remote, write_text
from attnres_jax.base.settings import Mark, dump_without, validate
from attnres_jax.config import STDLIB, RunConfig
from attnres_jax.data.corpus import open_validation_set
from attnres_jax.data.tokenizers import (
    BYTES,
    TOKENIZER_FILE,
    ByteTokenizer,
    HuggingFaceTokenizer,
    unknown_vocabulary,
)
from attnres_jax.inference import hugging_face
from attnres_jax.inference.export import WEIGHTS_FILE, ExportedConfig, byte_tokenizer_definition
from attnres_jax.inference.hugging_face import Place
from attnres_jax.model.accounting import account
from attnres_jax.model.decoder import Decoder
from attnres_jax.nn.params import parameters
from attnres_jax.records.checkpoints import CHECKPOINTS
from attnres_jax.records.files import contents_of_writable_folder
from attnres_jax.records.run import ModelShape, Result
from attnres_jax.records.status import Status
from attnres_jax.records.store import Vocabulary
from attnres_jax.training.checkpoints import CheckpointWriter, SavedProgress
from attnres_jax.training.program import TrainState
from attnres_jax.training.stopwatch import NO_TIME

RUN_FILE = "continue.yaml"
DEFAULT_CONTEXT = 2048
# It lies in the folder until the import is whole, and so tells an interrupted one from somebody's files.
_UNDER_WAY = "import.unfinished"
_FLOATS = ("F16", "BF16", "F32")
_EVAL_TOKENS = 32_768

# Returns the local path of one of the source's files, or None if it has none of that name.
type Fetch = Callable[[str], Path | None]


def import_model(
    source: str, out: Path, *, context: int | None = None, corpus: str = STDLIB, separator: str | None = None
) -> Result:
    """Writes a run's folder from a model, and returns its record.

    Args:
        source: A folder, or a name on the Hugging Face hub.
        out: The run's folder.
        context: The longest sequence. By default it is the model's own, and for Hugging Face at most `DEFAULT_CONTEXT`.
        corpus: The held-out text on which `evaluate` and `inspect` measure it.
        separator: The token between documents, by default the one that `attnres prepare` would take.

    Raises:
        UserError: The model has a feature that we do not compute, a file is missing or damaged, or `out` is in use.
    """
    _check_free(out)
    try:
        fetch = _fetcher(source)
        stored = _read_json(fetch, ExportedConfig.FILE)
        model = (
            _from_our_export(stored, source) if "residual" in stored else _from_hugging_face(stored, fetch, separator)
        )
        context = context or model.context
        data = {"context": context, "corpus": corpus, "eval_tokens": max(_EVAL_TOKENS, context)}
        settings = {**model.settings, "size": Path(source).name[:100], "data": data, "train": {"batch": 1, "steps": 1}}
        config = validate(RunConfig, settings | {"variant": model.settings["residual"]["scheme"]})
        if model.vocabulary.size > (config.model.vocab_size or 0):
            raise UserError(
                f"its tokenizer has {model.vocabulary.size} tokens, and its model {config.model.vocab_size}."
            )
        if corpus != STDLIB:
            open_validation_set(corpus, model.vocabulary)
        decoder = Decoder(config, config.model.vocab_size or 0)
        weights = _read_weights(fetch, decoder, model.places(decoder))
    except UserError as error:
        raise UserError(f"Cannot import {source}: {error}") from None
    return _write_run(out, source, config, model, weights)


@dataclasses.dataclass(frozen=True)
class _Description:
    """What a source's config says."""

    settings: dict[str, Any]
    context: int
    vocabulary: Vocabulary
    places: Callable[[Decoder], dict[str, Place]]

    tokenizer: str | None = None
    """The text of its `tokenizer.json`, which the run keeps."""


def _from_our_export(stored: dict[str, Any], source: str) -> _Description:
    exported = ExportedConfig.from_stored_json(stored, ExportedConfig.FILE)
    if exported.plugins:
        raise UserError("its model is defined by plugins, and an import runs none of its source's code.")

    def as_they_are(model: Decoder) -> dict[str, Place]:
        return {path: Place(path) for path in parameters(model)}

    # An earlier release's export lacks the settings that it did not have, whose defaults may have changed since.
    stored_run = {"model": exported.model, "residual": exported.residual, "train": {"steps": 1}}
    settings = {"model": exported.model, "residual": RunConfig.from_record(stored_run).residual}
    return _Description(settings, exported.context, exported.vocabulary, as_they_are)


def _from_hugging_face(stored: dict[str, Any], fetch: Fetch, separator: str | None) -> _Description:
    try:
        settings = hugging_face.settings_from(stored)
        context = min(stored.get("max_position_embeddings", DEFAULT_CONTEXT), DEFAULT_CONTEXT)
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(f"its config.json lacks an entry, or has one that we cannot read ({error}).") from None
    file = fetch(TOKENIZER_FILE)
    if file is None:
        warn(f"The model has no {TOKENIZER_FILE}, so its run will take token ids and no text.")
        return _Description(settings, context, unknown_vocabulary(stored["vocab_size"]), hugging_face.places)
    if file.read_bytes() == byte_tokenizer_definition().encode():
        return _Description(settings, context, ByteTokenizer.vocabulary, hugging_face.places)

    tokenizer = HuggingFaceTokenizer(str(file), separator)
    if stored.get("bos_token_id") not in (None, tokenizer.vocabulary.separator):
        note(
            f"Our texts begin with the separator, token {tokenizer.vocabulary.separator}, and this model's with token "
            f"{stored['bos_token_id']}. To use that one, name it with --separator."
        )
    return _Description(settings, context, tokenizer.vocabulary, hugging_face.places, tokenizer.definition)


def _fetcher(source: str) -> Fetch:
    folder = Path(source).expanduser()
    if folder.is_dir():
        return lambda name: folder / name if (folder / name).is_file() else None
    if is_remote(source) or folder.exists() or source.startswith((".", "/", "~")) or source.count("/") > 1:
        raise UserError("it is neither a local folder nor a name on the Hugging Face hub.")
    hub = import_extra("huggingface_hub", "data")

    def download(name: str) -> Path | None:
        try:
            return Path(hub.hf_hub_download(source, name))
        except hub.errors.RemoteEntryNotFoundError:
            return None
        except Exception as error:  # The hub's client raises errors of many kinds.
            reason = str(error).strip().partition("\n")[0]
            raise UserError(f"there is no such folder, and the hub does not give its {name} ({reason})") from None

    return download


def _read_json(fetch: Fetch, name: str) -> dict[str, Any]:
    file = fetch(name)
    if file is None:
        raise UserError(f"it has no {name}.")
    try:
        values = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"its {name} cannot be read: {error}.") from None
    if not isinstance(values, dict):
        raise UserError(f"its {name} holds no mapping.")
    return values


def _read_weights(fetch: Fetch, model: Decoder, places: dict[str, Place]) -> dict[str, np.ndarray]:
    """Every array of the source must have a place, and every place an array."""
    # The system gives these memory only as they are filled, so sizes that the files do not have cost nothing.
    weights = {path: np.empty(param.shape, np.float32) for path, param in parameters(model).items()}
    missing = set(places)
    spare_head = None
    for name, array in _arrays(fetch):
        if name == "lm_head.weight" and name not in places:
            spare_head = array
        elif name in places:
            target = places[name].take(weights)
            if array.shape != target.shape:
                raise UserError(f"'{name}' has the shape {array.shape}, but its config.json implies {target.shape}.")
            target[...] = array
            if not np.isfinite(target).all():
                raise UserError(f"'{name}' holds numbers that are not finite.")
            missing.discard(name)
        elif not name.endswith("rotary_emb.inv_freq"):  # Old files store that constant.
            raise UserError(f"it has the weight '{name}', which we do not compute with.")
    if missing:
        raise UserError(f"it lacks the weight '{min(missing)}'.")
    if spare_head is not None and not np.array_equal(spare_head.astype(np.float32), weights["embedding"]):
        raise UserError("its config.json ties the embeddings, but 'lm_head.weight' differs from them.")
    return weights


def _arrays(fetch: Fetch) -> Iterator[tuple[str, np.ndarray]]:
    index = f"{WEIGHTS_FILE}.index.json"
    names = [WEIGHTS_FILE]
    if fetch(WEIGHTS_FILE) is None:
        if fetch(index) is None:
            raise UserError(f"it has no {WEIGHTS_FILE}. Only safetensors are read, as a pickle could run code.")
        names = sorted({Path(str(name)).name for name in _read_json(fetch, index).get("weight_map", {}).values()})
    for name in names:
        file = fetch(name)
        if file is None:
            raise UserError(f"it lacks {name}, which its index names.")
        try:
            with safetensors.safe_open(file, framework="numpy") as opened:
                for key in opened.offset_keys():
                    dtype = opened.get_slice(key).get_dtype()
                    if dtype not in _FLOATS:
                        raise UserError(f"'{key}' has the type {dtype}. We read {', '.join(_FLOATS)}.")
                    yield key, opened.get_tensor(key)
        except safetensors.SafetensorError as error:
            raise UserError(f"{name} is damaged, or is only a pointer to the file ({error}).") from None


def _check_free(out: Path) -> None:
    if is_remote(out):
        raise UserError(f"Import into a local folder, and then copy that to {out}.")
    names = contents_of_writable_folder(out)
    if names and _UNDER_WAY not in names:
        raise UserError(f"{out} is not empty ({', '.join(names[:3])}). Choose a new or empty folder.")


def _write_run(
    out: Path, source: str, config: RunConfig, model: _Description, weights: dict[str, np.ndarray]
) -> Result:
    write_text(out / _UNDER_WAY, "")
    if (out / CHECKPOINTS).exists():
        delete_tree(out / CHECKPOINTS)
    vocabulary = model.vocabulary
    if model.tokenizer is not None:
        write_text(out / TOKENIZER_FILE, model.tokenizer)
        vocabulary = vocabulary.model_copy(update={"name": str((out / TOKENIZER_FILE).absolute())})
    with CheckpointWriter(out, keep=1) as writer:
        writer.save(0, TrainState(jax.device_put(weights), optimizer=()), SavedProgress(clock=NO_TIME))
    write_text(out / RUN_FILE, _run_file(config, vocabulary))
    result = _result(source, config, vocabulary, _identity(config, vocabulary, weights))
    result.write(out)
    (out / _UNDER_WAY).unlink()
    return result


def _identity(config: RunConfig, vocabulary: Vocabulary, weights: dict[str, np.ndarray]) -> str:
    model = dump_without(config.model, Mark.OUTSIDE_IDENTITY, exclude_defaults=True)
    digest = hashlib.sha256(json.dumps([model, config.residual, vocabulary.fingerprint], sort_keys=True).encode())
    for path in sorted(weights):
        digest.update(weights[path].data)
    return digest.hexdigest()[:12]


def _result(source: str, config: RunConfig, vocabulary: Vocabulary, identity: str) -> Result:
    model = config.model
    counted = account(config, model.vocab_size or 0)
    shape = ModelShape(
        blocks=model.blocks, width=model.width, heads=model.heads, sublayers_per_block=counted.sublayers_per_block
    )
    untrained: dict[str, Any] = {"steps": 0, "tokens": 0, "flops": 0.0, "flops_by_part": {}, "resumed_from_step": 0}
    untrained |= {"lr": None, "epochs": None, "schedule": "none", "warmup": 0.0, "val_loss": None, "seconds": None}
    return Result(
        status=Status.FINISHED,
        imported_from=source,
        identity=identity,
        variant=config.variant,
        size=config.size_name,
        seed=config.seed,
        shape=shape,
        params=counted.params,
        total_params=counted.total_params,
        params_by_part=counted.params_by_part,
        vocabulary=vocabulary,
        fingerprints={"tokenizer": vocabulary.fingerprint[:16]},
        config=config.to_record(),
        mesh={},
        versions={"attnres-jax": importlib.metadata.version("attnres-jax")},
        ended=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        **untrained,
    )


def _run_file(config: RunConfig, vocabulary: Vocabulary) -> str:
    """Returns a run that goes on from the import, since its model's settings must be repeated."""
    settings = {
        "variant": config.scheme,
        "residual": config.scheme_settings.model_dump(mode="json", exclude_defaults=True),
        "model": config.model.model_dump(mode="json", exclude_defaults=True),
        "data": {"context": config.data.context},
        "train": {"init_from": ".", "batch": 8, "steps": 100},
        "optimizer": {"lr": 1e-4},
    }
    tokenizer = BYTES if vocabulary.name == BYTES else "THIS_FOLDER"
    return (
        f"# attnres prepare FILES... --out corpus --tokenizer {tokenizer}\n"
        f"# attnres train THIS_FOLDER/{RUN_FILE} --set data.corpus=corpus --out RUN_DIR\n"
        "# The length and the rate are only examples.\n"
        + "# With --set variant=block it goes on as Block AttnRes.\n" * (config.scheme == "prenorm")
        + yaml.safe_dump(settings, sort_keys=False)
    )
