"""Writing a run's weights as safetensors, with a config: in our own layout, or in that of Hugging Face.

docs/reference/formats.md names our weights.
"""

import importlib.resources
import json
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import safetensors.numpy

from attnres_jax.base.errors import UserError
from attnres_jax.base.paths import PARTIAL_SUFFIX, is_remote, write_bytes
from attnres_jax.base.settings import Mark, dump_without
from attnres_jax.config.model import ROTARY
from attnres_jax.data.tokenizers import BYTES, TOKENIZER_FILE, HuggingFaceTokenizer, tokenizer_of
from attnres_jax.inference import hugging_face
from attnres_jax.inference.trained import TrainedRun
from attnres_jax.records.files import StoredRecord, list_writable_folder
from attnres_jax.records.plugins import plugins_of
from attnres_jax.records.store import Vocabulary

WEIGHTS_FILE = "model.safetensors"
_BYTE_SEPARATOR = "<|endoftext|>"


class ExportedConfig(StoredRecord):
    """All that is needed, beside the weights, to compute an exported model's logits."""

    FILE: ClassVar[str] = "config.json"

    identity: str
    """The identity of the run that the weights are from."""

    step: int
    """The number of updates that they have had."""

    model: dict[str, Any]
    """The settings under `model`, with the defaults of the sizes resolved."""

    residual: dict[str, Any]
    """`scheme`, and all of that scheme's settings."""

    context: int
    """The tokens in a sequence of its training."""

    vocabulary: Vocabulary
    """The tokenizer's name, size and separator."""

    plugins: list[str]
    """The copies of the plugin files that define its parts, relative to this file."""


def export(run: TrainedRun, out: Path) -> ExportedConfig:
    """Writes a run's weights, its config and its plugin files into `out`, and returns the config.

    Raises:
        UserError: `out` is neither new, nor empty, nor an earlier export of the same weights.
    """
    _claim(out, run)
    weights = {path: np.asarray(weight, order="C") for path, weight in run.weights.items()}
    # The weights are all that is left of an optimizer.
    needs_plugins = run.config.has_patches or any(kind != "optimizer" for kind, _ in run.config.own_parts)
    plugins = (plugins_of(run.folder, run.header) or []) if needs_plugins else []
    copies = [plugin.copy_in(Path()) for plugin in plugins]
    config = ExportedConfig(
        identity=run.header.identity,
        step=run.step,
        model=_model_settings(run),
        residual=_scheme_settings(run),
        context=run.config.data.context,
        vocabulary=run.vocabulary,
        plugins=[copy.as_posix() for copy in copies],
    )

    # The config comes first, so that an interrupted export is recognised and can be repeated.
    _write_once(out / ExportedConfig.FILE, config.to_text().encode())
    for source, copy in zip(run.config.plugins if needs_plugins else [], config.plugins, strict=True):
        (out / copy).parent.mkdir(parents=True, exist_ok=True)
        _write_once(out / copy, Path(source).read_bytes())
    _write_weights(out / WEIGHTS_FILE, weights)
    return config


def export_for_transformers(run: TrainedRun, out: Path) -> None:
    """Writes a folder that transformers loads, with the tokenizer, and for AttnRes with its modelling file.

    Raises:
        UserError: The layout cannot hold the model, or `out` holds something other than this export.
    """
    model = run.program.model
    config = hugging_face.config_from(run.config, model, run.vocabulary.separator)
    config["exported_from"] = {"identity": run.header.identity, "step": run.step}
    files = {ExportedConfig.FILE: json.dumps(config, indent=2) + "\n", **_tokenizer_files(run.vocabulary)}
    if "auto_map" in config:
        stock = config["model_type"].removeprefix(hugging_face.ATTNRES)
        code = importlib.resources.files(__package__).joinpath(f"{hugging_face.MODELING_FILE}.txt").read_text("utf-8")
        files[hugging_face.MODELING_FILE] = code.replace("Llama", hugging_face.ARCHITECTURES[stock]).replace(
            "llama", stock
        )

    names = sorted(name for name in list_writable_folder(out) if not name.endswith(PARTIAL_SUFFIX))
    if names and ExportedConfig.FILE not in names:
        raise UserError(f"{out} holds something else ({', '.join(names[:3])}). Choose a new or empty folder.")
    weights = {path: np.asarray(weight) for path, weight in run.weights.items()}
    if model.config.tie_embeddings:
        # Their embedding has no factor. So the table takes it, and the final norm takes it out for the head.
        final_gain = f"residual.norms.{model.config.sublayers}.gain"
        weights["embedding"] = weights["embedding"] * model.embedding_factor
        weights[final_gain] = weights[final_gain] / model.embedding_factor
    theirs = {name: np.asarray(place.take(weights), order="C") for name, place in hugging_face.places(model).items()}
    for name, text in files.items():
        _write_once(out / name, text.encode())
    _write_weights(out / WEIGHTS_FILE, theirs)


def byte_tokenizer_definition() -> str:
    """Returns our tokenizer of bytes as a `tokenizer.json`: a vocabulary without merges, which falls back on bytes."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {_BYTE_SEPARATOR: 256}
    definition = {
        "version": "1.0",
        "added_tokens": [{"id": 256, "content": _BYTE_SEPARATOR, "special": True, **flags}],
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
        "model": {"type": "BPE", "byte_fallback": True, "vocab": vocabulary, "merges": []},
    }
    return json.dumps(definition) + "\n"


def _tokenizer_files(vocabulary: Vocabulary) -> dict[str, str]:
    if vocabulary.separator is None:
        return {}
    definition, separator = byte_tokenizer_definition(), _BYTE_SEPARATOR
    if vocabulary.name != BYTES:
        tokenizer = tokenizer_of(vocabulary)
        assert isinstance(tokenizer, HuggingFaceTokenizer)
        definition, separator = tokenizer.definition, tokenizer.separator_text
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": separator, "eos_token": separator}
    return {TOKENIZER_FILE: definition, "tokenizer_config.json": json.dumps(settings, indent=2) + "\n"}


def _write_once(path: Path, content: bytes) -> None:
    """An export of the same weights has the same files, so one that differs is somebody's work."""
    if not path.exists():
        write_bytes(path, content)
    elif path.read_bytes() != content:
        raise UserError(f"{path} is not what this export would write, and is kept. Move it, or choose a new folder.")


def _write_weights(path: Path, weights: dict[str, np.ndarray]) -> None:
    """To a new file on a disk the arrays go straight, without a second copy of the model in memory."""
    if is_remote(path) or path.exists():
        _write_once(path, safetensors.numpy.save(weights))
        return
    partial = path.with_name(path.name + PARTIAL_SUFFIX)
    try:
        safetensors.numpy.save_file(weights, partial)
        partial.chmod((path.parent / ExportedConfig.FILE).stat().st_mode)  # The library leaves it private.
        partial.replace(path)
    except safetensors.SafetensorError as error:
        raise OSError(f"Cannot write {path}: {error}") from None
    finally:
        partial.unlink(missing_ok=True)


def _claim(out: Path, run: TrainedRun) -> None:
    names = sorted(name for name in list_writable_folder(out) if not name.endswith(PARTIAL_SUFFIX))
    if not names:
        return
    try:
        earlier = ExportedConfig.read(out)
    except UserError:
        earlier = None  # Many programs write a config.json.
    if earlier is None or (earlier.identity, earlier.step) != (run.header.identity, run.step):
        raise UserError(f"{out} holds something else ({', '.join(names[:3])}). Choose a new or empty folder.")


def _model_settings(run: TrainedRun) -> dict[str, Any]:
    model = run.config.model
    vocab_size, _ = run.program.model.embedding.shape
    settings = dump_without(model, Mark.OUTSIDE_IDENTITY)
    settings |= {"head_dim": model.head_size, "mlp_width": model.hidden_width, "vocab_size": vocab_size}
    if model.tie_embeddings:  # An export has no optimizer, on whose base width the table's factor depends.
        settings["embedding_scale"] = run.config.embedding_factor * model.width**-0.5
    if model.has(*ROTARY):
        settings["kv_heads"] = model.kv_heads or model.heads
    return settings


def _scheme_settings(run: TrainedRun) -> dict[str, Any]:
    settings = {"scheme": run.config.scheme, **run.config.scheme_settings.model_dump(mode="json")}
    if "sublayers_per_block" in settings and settings["sublayers_per_block"] is None:
        settings["sublayers_per_block"] = run.header.shape.sublayers_per_block
    return settings
