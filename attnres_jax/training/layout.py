"""Laying a run out on its devices: the mesh and the accumulation, where its settings leave them open.

The choice rests on an estimate of memory from shapes alone, so a plan and a worker come to the same one. The estimate
ignores the residual scheme but for a fixed allowance, which gives all variants of a size one layout and keeps their
times comparable. No layout changes a run's result.
"""

import math

import jax.numpy as jnp

from attnres_jax.base.arithmetic import ceil_div
from attnres_jax.base.errors import UserError
from attnres_jax.config import MeshConfig, ModelConfig, RunConfig
from attnres_jax.layers.head import VOCAB_CHUNK
from attnres_jax.layers.kernels.softmax_attention import QUERY_BLOCK
from attnres_jax.model.accounting import Account
from attnres_jax.parallel.mesh import mesh_shape

MESH = "mesh"
ACCUMULATE = "train.accumulate"

# The share of a device's memory that the estimate may fill. The rest allows for its error.
_USABLE = 0.85
_TOKENS_FOR_FULL_SPEED = 8192
_FLOAT32 = 4
# The arrays of the model's width that a scheme is allowed at each sublayer. Hyper-connections keep four.
_STREAMS = 4


def open_settings(config: RunConfig) -> list[str]:
    """Returns those of `MESH` and `ACCUMULATE` that a run does not set."""
    is_set = {MESH: bool(config.mesh.model_fields_set), ACCUMULATE: "accumulate" in config.train.model_fields_set}
    return [key for key in is_set if not is_set[key]]


def lay_out(config: RunConfig, account: Account, devices: int, memory: float | None) -> RunConfig:
    """Returns a run's settings with its mesh and its accumulation filled in.

    The weights are split over as few devices as leave half of the memory free, and a pass takes as many rows as fit.

    Args:
        config: The run's settings. What they set is kept.
        account: Its size.
        devices: The number of devices that it has.
        memory: The bytes that one of them offers, or None if there is no known limit, as on a CPU.

    Raises:
        UserError: The run's own mesh does not fit these devices, or its scheme cannot take a padded batch.
    """
    keys = open_settings(config) if memory is not None else []
    usable = _USABLE * (memory or math.inf)
    if MESH in keys:
        config = _with_mesh(config, fsdp=_fewest_shards(config, account, devices, usable))
    config = _with_mesh(config, data=mesh_shape(config, devices)["data"])
    if ACCUMULATE in keys and not account.needs_whole_batch:
        train = config.train.model_copy(update={"accumulate": _fewest_parts(config, account, usable)})
        config = config.model_copy(update={"train": train})

    padded = config.padded_batch(config.mesh.data or 1)
    if padded != config.train.batch and account.needs_whole_batch:
        raise UserError(
            f"train.batch ({config.train.batch}) would be padded to {padded} rows, which the scheme '{config.scheme}' "
            "would count in its loss, its state or its random draws. Choose a batch that the devices divide."
        )
    return config


def estimated_bytes(config: RunConfig, account: Account) -> float:
    """Estimates the peak memory of one device, for settings from `lay_out`."""
    rows_per_pass = _rows_per_device(config) // config.train.accumulate
    return _weight_bytes(config, account) + rows_per_pass * _row_bytes(config, account)


def is_likely_to_fit(config: RunConfig, account: Account, memory: float | None) -> bool:
    """Tells whether the estimate for settings from `lay_out` leaves its margin."""
    return memory is None or estimated_bytes(config, account) <= _USABLE * memory


def least_bytes(config: RunConfig, account: Account) -> int:
    """Returns what all of a run's devices together need in any layout, for the weights and the optimizer's state."""
    arrays = 2 if config.optimizer.name == "muon" else 3
    return arrays * _FLOAT32 * account.total_params


def _with_mesh(config: RunConfig, **sizes: int) -> RunConfig:
    return config.model_copy(update={"mesh": MeshConfig(**config.mesh.model_dump() | sizes)})


def _fewest_shards(config: RunConfig, account: Account, devices: int, usable: float) -> int:
    possible = [count for count in range(1, devices + 1) if devices % count == 0 and config.model.width % count == 0]
    for count in possible:
        split = _with_mesh(config, fsdp=count)
        free = usable - _weight_bytes(split, account)
        if free >= max(usable / 2, _row_bytes(split, account)):
            return count
    return possible[-1]


def _fewest_parts(config: RunConfig, account: Account, usable: float) -> int:
    """More parts than memory calls for are taken if that saves padding, and they still keep a device busy."""
    rows = _rows_per_device(config)
    rows_that_fit = max(int((usable - _weight_bytes(config, account)) // _row_bytes(config, account)), 1)
    least = ceil_div(rows, rows_that_fit)
    most = min(max(2 * least, rows * config.data.context // _TOKENS_FOR_FULL_SPEED), rows)
    return min(range(least, most + 1), key=lambda parts: parts * ceil_div(rows, parts))


def _rows_per_device(config: RunConfig) -> int:
    """Counts the rows that one device takes in a step, and a pipeline's microbatches as one."""
    mesh = config.mesh
    data = mesh.data or 1
    return config.padded_batch(data) // (data * mesh.fsdp * mesh.expert * config.microbatches)


def _weight_bytes(config: RunConfig, account: Account) -> float:
    """Counts the weights, the optimizer's state, two gradients, and a copy of the weights in the activations' type.

    `fsdp` does not split that copy, since the compiler gathers the weights of all layers ahead of time.
    """
    mesh = config.mesh
    params = account.total_params - account.params_by_part["residual"]
    float32_arrays = 4 if config.optimizer.name == "muon" else 5
    bytes_per_param = float32_arrays * _FLOAT32 / mesh.fsdp + _itemsize(config.model)
    return params * bytes_per_param / (mesh.expert * mesh.tensor * mesh.stage)


def _row_bytes(config: RunConfig, account: Account) -> float:
    """Counts the activations of one sequence that the backward pass needs at its peak."""
    model = config.model
    residual = model.sublayers * _STREAMS * model.width * _itemsize(model)
    one_block = _mixer_bytes(model, config.data.context) + _feed_forward_bytes(model)
    blocks = one_block if model.remat else model.blocks * one_block
    logits = 3 * min(account.vocab_size, VOCAB_CHUNK) * _FLOAT32
    return config.data.context * config.microbatches * (residual + blocks + logits) / config.mesh.tensor


def _mixer_bytes(model: ModelConfig, context: int) -> int:
    """Attention's scores are counted for one token, since a kernel may turn out not to serve the run."""
    channels = model.heads * model.head_size
    if model.backbone == "kimi_linear":
        return 56 * channels * _FLOAT32  # The delta rule has this many temporaries, all in float32.
    scores = 2 * model.heads * min(context, QUERY_BLOCK) * _FLOAT32
    return 8 * channels * _itemsize(model) + scores


def _feed_forward_bytes(model: ModelConfig) -> int:
    experts = 1 if model.backbone == "dense" else model.kimi.active_experts + 1
    return experts * (3 * model.width + 5 * model.hidden_width) * _itemsize(model)


def _itemsize(model: ModelConfig) -> int:
    return jnp.dtype(model.dtype).itemsize
