"""What a tiny model with a run's settings computes, by which an edit of the code is told from a change in rounding.

    losses     the validation loss, token by token, of a model of two blocks
    depth      the scheme alone at the run's own depth, on tokens of very different sizes
    step       how one training step moves each weight
    schedule   the learning rates of a short run
    batches    the tokens that the loader gives it, for training and for validation

Every weight is moved off its initial value, since a query or a gate at zero would hide the code behind it. Stored runs
are compared with these numbers (`records/code.py`), so the recipe must never change. Add a part instead.
"""

import contextlib
import itertools
import json
import zlib
from pathlib import Path
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Float, Int

from attnres_jax.base.errors import UserError
from attnres_jax.base.settings import Mark, dump_without, validate
from attnres_jax.config import RunConfig
from attnres_jax.data import batches
from attnres_jax.data.store import TokenStore
from attnres_jax.model.accounting import account
from attnres_jax.model.decoder import Decoder
from attnres_jax.nn.params import Weights, bind, initial_value, parameters
from attnres_jax.nn.stats import Stats
from attnres_jax.parallel.mesh import make_mesh
from attnres_jax.records.code import FORWARD_PARTS, CodeRecord, Fingerprint, source_hash
from attnres_jax.residuals import registry
from attnres_jax.residuals.dispatch import run_depth
from attnres_jax.residuals.scheme import Hidden, SublayerInput, three_inputs
from attnres_jax.training.optimizer import learning_rate
from attnres_jax.training.program import Program, TrainState

# The settings of the optimizer that choose its code. The others are left out, so that trials share a fingerprint.
CHOICES_OF_OPTIMIZER = ("name", "schedule", "queries.name", "base_width", "qk_clip")

_VOCAB_SIZE = 17
_BATCH = 2
_CONTEXT = 12
_STEPS = 20
_WINDOWS = 23  # The short run goes on into a second epoch.
_NOISE = 0.2
# A scheme may rule out a tiny width, depth or context. The last resort is the run's own.
_WIDTHS = (16, 64)
_TOKEN_SIZES = (1e-3, 0.1, 1.0, 30.0)

type Numbers = dict[str, list[float]]


class Probe(NamedTuple):
    """All that a fingerprint depends on, beside the code. Sizes of one depth usually share it."""

    settings: str
    """Those of the tiny model, as JSON."""

    blocks: int
    """The depth of the run."""


def probe_of(config: RunConfig) -> Probe:
    """Shrinks a run to the smallest model that its scheme accepts. It needs no device."""
    blocks = config.model.blocks
    whole_pattern = max(2, len(config.model.mixers or ()), len(config.model.feed_forwards or ()))
    shapes = itertools.product((whole_pattern, blocks), (*_WIDTHS, config.model.width), (_CONTEXT, config.data.context))
    for shape in shapes:
        settings = _tiny_settings(config, *shape)
        with contextlib.suppress(UserError):
            account(validate(RunConfig, settings), _VOCAB_SIZE)
            break
    return Probe(json.dumps(settings, sort_keys=True), blocks)


def take_fingerprints(probes: list[Probe]) -> list[Fingerprint]:
    """Computes on this host's CPU, so that no accelerator's arithmetic counts as an edit."""
    source = source_hash()
    try:
        cpu, *_ = jax.local_devices(backend="cpu")
    except RuntimeError:
        raise UserError("Checking a run's code needs the CPU. Add `,cpu` to JAX_PLATFORMS.") from None
    mesh = make_mesh({}, [cpu])
    of_model: dict[str, Numbers] = {}
    fingerprints = []
    for probe in probes:
        config = validate(RunConfig, json.loads(probe.settings))
        numbers = {}
        # A plugin may have a kernel that only its accelerator can run. The hashes of the files then decide alone.
        tolerated = (Exception,) if config.active_plugins else ()
        with contextlib.suppress(*tolerated), jax.set_mesh(mesh), jax.default_device(cpu), jax.enable_x64(False):
            if probe.settings not in of_model:
                program = Program(config, _VOCAB_SIZE, mesh, separator=0)
                of_model[probe.settings] = _train_and_evaluate(program) | _load_batches(program)
            numbers = of_model[probe.settings] | _run_scheme_alone(config, probe.blocks)
        plugins = [registry.loaded(path) for path in config.active_plugins]
        helpers = {str(path): str(sha256) for plugin in plugins for path, sha256 in plugin.helpers.items()}
        fingerprints.append(Fingerprint(source=source, helpers=helpers, numbers=numbers))
    return fingerprints


def check_same_model(config: RunConfig, folder: Path) -> None:
    """Refuses a stored run whose weights the present code would turn into another function."""
    stored = CodeRecord.read_if_intact(folder)
    if stored is None or stored.fingerprint.has_files(source_hash()):
        return
    (present,) = take_fingerprints([probe_of(config)])
    if not stored.fingerprint.agrees_with(present, FORWARD_PARTS):
        files = " or ".join(["attnres_jax", *stored.fingerprint.helpers])
        raise UserError(
            f"{folder} was trained before an edit of {files} that changes its model. Undo the edit or, to run the "
            f"old weights with the new code, copy the folder and delete the copy's {CodeRecord.FILE}."
        )


def _model_settings(config: RunConfig) -> dict[str, Any]:
    settings = dump_without(config.model, Mark.OUTSIDE_IDENTITY, exclude_defaults=True)
    return {key: value for key, value in settings.items() if key not in ("dtype", "remat", "vocab_size")}


def _optimizer_settings(config: RunConfig) -> dict[str, Any]:
    """Keeps `CHOICES_OF_OPTIMIZER`, with numbers that take effect in a tiny model."""
    optimizer = config.optimizer
    return {
        "name": optimizer.name,
        "schedule": optimizer.schedule,
        "queries": {"name": optimizer.queries.name},
        "base_width": optimizer.base_width and 8,
        "qk_clip": optimizer.qk_clip and 1.0,
        **optimizer.model_dump(include={"settings"}, exclude_defaults=True),
    }


def _tiny_settings(config: RunConfig, blocks: int, width: int, context: int) -> dict[str, Any]:
    model: dict[str, Any] = _model_settings(config) | {"blocks": blocks, "width": width, "heads": 2}
    model |= {key: size for key, size in (("kv_heads", 1), ("head_dim", 8), ("mlp_width", 24)) if key in model}
    if config.model.backbone == "kimi_linear":
        model["head_dim"] = 8
    if config.model.has("moe"):
        model["kimi"] = model.get("kimi", {}) | {"experts": 4, "active_experts": 2}
    if config.model.has("kda"):
        model["kimi"] = model.get("kimi", {}) | {"chunk": 8}
    if config.model.sliding_window is not None:
        model["sliding_window"] = _CONTEXT // 3
    return {
        "plugins": config.active_plugins,
        "residual": config.residual | {"scheme": config.scheme},
        "model": model,
        "data": {"context": context} | config.data.model_dump(include={"mask_documents"}, exclude_defaults=True),
        "train": {"batch": _BATCH, "steps": _STEPS},
        "optimizer": _optimizer_settings(config),
    }


def _train_and_evaluate(program: Program) -> Numbers:
    weights = _random_weights(program.model, program.initial_weights())
    batch = _random("batch").randint(_VOCAB_SIZE, size=(_BATCH, program.config.data.context + 1)).astype(np.int32)

    def with_history(keys: jax.tree_util.KeyPath, leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        # Adam's first step is the gradient's sign, which hides its size and flips with rounding.
        path = getattr(keys[-1], "key", None)
        moments = _random(f"moments {path}").uniform(0.002, 0.02, leaf.shape) if path in weights else 0
        return np.broadcast_to(moments, leaf.shape).astype(leaf.dtype)

    def compute(state: TrainState) -> tuple[Any, ...]:
        losses, _ = bind(program.model, state.weights).losses(batch)
        total, _ = program.eval_step(state.weights, jnp.asarray(batch), jnp.ones(_BATCH, bool))
        after, _ = program.train_step(state, jnp.asarray(batch), program.rates(1.0))
        return losses, total.sum() / losses.size, after.weights

    state = TrainState(weights, jax.tree.map_with_path(with_history, program.abstract_state.optimizer))
    losses, mean_loss, after = jax.device_get(jax.jit(compute)(state))
    rates = [learning_rate(program.config.optimizer, step, _STEPS) for step in range(1, _STEPS + 1)]
    return {
        "losses": _plain([*losses.ravel(), mean_loss]),
        "step": _plain([_project(path, after[path] - weights[path]) for path in sorted(weights)]),
        "schedule": _plain(rates),
    }


class _CountingCorpus:
    """Stands in for a token store. Each token is its own position, so a batch shows where it was read."""

    def __init__(self, tokens: int) -> None:
        self.lengths = {"train": tokens, "validation": tokens}

    def read(self, split: str, starts: Int[np.ndarray, " rows"], length: int) -> Int[np.ndarray, "rows length"]:
        return starts[:, None] + np.arange(length)


def _load_batches(program: Program) -> Numbers:
    data = program.config.data
    store = cast(TokenStore, _CountingCorpus(_WINDOWS * data.context + 1))
    training = batches.training_windows(store, data.context, _BATCH, seed=1)
    windows = [training[step] for step in range(_STEPS)]
    half_of_the_split = data.model_copy(update={"eval_tokens": _WINDOWS // 2 * data.context})
    windows += [padded[is_real] for padded, is_real in batches.validation_windows(store, half_of_the_split, _BATCH)]
    rows = batches.load(store, "train", np.concatenate(windows), data.context, program.batch_sharding)
    return {"batches": _plain([_project("row", row) for row in np.asarray(rows)])}


def _run_scheme_alone(config: RunConfig, blocks: int) -> Numbers:
    """An edit may show only at depth, as a window does. This runs without `jit`, which would take long to compile."""
    deep = config.model_copy(update={"model": config.model.model_copy(update={"blocks": blocks})})
    scheme = Decoder(deep, _VOCAB_SIZE).residual
    initial = {path: initial_value(path, param, seed=0) for path, param in parameters(scheme).items()}
    scheme = bind(scheme, jax.device_put(_random_weights(scheme, initial)))
    sizes = np.resize(_TOKEN_SIZES, (config.data.context, 1))
    shape = (_BATCH, config.data.context, config.model.width)

    def branch(index: int, x: SublayerInput) -> tuple[Hidden, Stats]:
        # It depends little on its input, so that rounding does not grow with the depth.
        query, key, value = (np.asarray(way) for way in three_inputs(x))
        output = _random(f"output {index}").normal(size=shape) + 0.1 * np.tanh(query + key / 2 + value / 4)
        return jnp.asarray(sizes * output, jnp.float32), {}

    embedding = jnp.asarray(sizes * _random("embedding").normal(size=shape), jnp.float32)
    hidden, _ = run_depth(scheme, branch, embedding)
    tokens = np.asarray(hidden).reshape(-1, config.model.width)
    return {"depth": _plain([_project("hidden", token) for token in tokens])}


def _random_weights(module: nnx.Module, initial: Weights) -> dict[str, Any]:
    weights = {}
    for path, param in parameters(module).items():
        noise = 0.0 if param.role == "state" else _NOISE * _random(path).normal(size=param.shape)
        weights[path] = np.asarray(np.asarray(initial[path]) + noise, np.float32)
    return weights


def _project(name: str, array: Float[np.ndarray, "..."]) -> float:
    """Sums an array up in one number, to which every entry contributes."""
    direction = _random(f"direction {name}").normal(size=array.shape)
    return float(np.sum(array * direction) / max(array.size, 1) ** 0.5)


def _random(name: str) -> np.random.RandomState:
    """NumPy promises never to change the numbers of this generator, unlike those of its newer ones."""
    return np.random.RandomState(zlib.crc32(name.encode()))


def _plain(numbers: list[Any]) -> list[float]:
    return np.nan_to_num(np.array(numbers, float), posinf=0.0, neginf=0.0).tolist()
