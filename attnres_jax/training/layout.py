"""Laying a run out on its devices: the mesh, the gathering and the accumulation, where its settings leave them open.

The choice rests on an estimate of memory from shapes alone, so a plan and a worker come to the same one. It allows
every scheme as much as hyper-connections need, which gives all variants of a size one layout and keeps their times
comparable. No layout changes a run's result.
"""

import bisect
import dataclasses
import math

import jax.numpy as jnp

from attnres_jax.base.arithmetic import ceil_div
from attnres_jax.base.errors import UserError
from attnres_jax.config import MeshConfig, RunConfig
from attnres_jax.layers.head import tokens_per_chunk
from attnres_jax.model.accounting import Account
from attnres_jax.parallel.hardware import GPUS_PER_NODE
from attnres_jax.parallel.mesh import mesh_shape

MESH = "mesh"
ACCUMULATE = "train.accumulate"

# The share of a device's memory that the estimate may fill. The rest allows for its error.
_USABLE = 0.9
_TOKENS_FOR_FULL_SPEED = 8192
_FLOAT32 = 4
# The `Account.streams` that a layout allows for.
_STREAMS = 4


def open_settings(config: RunConfig) -> list[str]:
    """Returns those of `MESH` and `ACCUMULATE` that a run does not set."""
    is_set = {MESH: bool(config.mesh.model_fields_set), ACCUMULATE: "accumulate" in config.train.model_fields_set}
    return [key for key in is_set if not is_set[key]]


def lay_out(config: RunConfig, account: Account, devices: int, memory: float | None) -> RunConfig:
    """Returns a run's settings with its mesh, its gathering and its accumulation filled in.

    The weights are split and gathered so that they leave half of the memory free. A pass takes as many rows as fit.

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
    account = dataclasses.replace(account, streams=max(account.streams, _STREAMS))
    if MESH in keys:
        config = _with_mesh(config, fsdp=_fewest_shards(config, account, devices, usable))
    config = _with_mesh(config, data=mesh_shape(config, devices)["data"])
    if config.train.gather_once is None:
        config = _with_train(config, gather_once=_leaves_room(config, account, usable))
    if ACCUMULATE in keys and not account.needs_whole_batch:
        config = _with_train(config, accumulate=_fewest_parts(config, account, usable))

    padded = config.padded_batch(config.mesh.data or 1)
    if padded != config.train.batch and account.needs_whole_batch:
        raise UserError(
            f"train.batch ({config.train.batch}) would be padded to {padded} rows, which the scheme '{config.scheme}' "
            "would count in its loss, its state or its random draws. Choose a batch that the devices divide."
        )
    return config


def estimated_bytes(config: RunConfig, account: Account) -> float:
    """Estimates the peak memory of one device, for settings from `lay_out`."""
    return _peak_bytes(config, account, config.train.accumulate)


def is_likely_to_fit(config: RunConfig, account: Account, memory: float | None) -> bool:
    """Tells whether the estimate for settings from `lay_out` leaves its margin."""
    return memory is None or estimated_bytes(config, account) <= _USABLE * memory


def least_bytes(config: RunConfig, account: Account) -> int:
    """Returns what all of a run's devices together need in any layout, for the weights and the optimizer's state."""
    arrays = 1 if config.own_optimizer else _state_arrays(config)
    return arrays * _FLOAT32 * account.total_params


def memory_advice(config: RunConfig, account: Account) -> str:
    """Says what would lower the memory of settings from `lay_out`, by the estimate."""
    parts = config.train.accumulate
    more_parts = parts if account.needs_whole_batch else min(2 * parts, _rows_per_device(config))
    wider = _with_more_shards(config)
    options = {
        f"train.accumulate={more_parts}": _with_train(config, accumulate=more_parts),
        f"mesh.data={wider.mesh.data} and mesh.fsdp={wider.mesh.fsdp}": wider,
        "train.gather_once=false": _with_train(config, gather_once=False),
        "model.remat=true": config.model_copy(update={"model": config.model.model_copy(update={"remat": True})}),
    }
    now = estimated_bytes(config, account)
    changes = [change for change, changed in options.items() if estimated_bytes(changed, account) < now]
    if not changes:
        return "Give it more devices or larger ones, or split its sequences with mesh.tensor."
    # What a user leaves open is chosen anew, and would fill the memory that the change has freed.
    layout = f"mesh.data={config.mesh.data}, mesh.fsdp={config.mesh.fsdp}, train.accumulate={parts}"
    gathering = f"train.gather_once={str(config.train.gather_once).lower()}"
    return f"Set {'; or '.join(changes)}. Also set the rest of its layout, which was {layout}, {gathering}."


def _with_more_shards(config: RunConfig) -> RunConfig:
    """Moves the fewest devices from `mesh.data` to `mesh.fsdp` with which the width still splits evenly."""
    data = config.mesh.data or 1
    fsdp = config.mesh.fsdp
    possible = (factor for factor in range(2, data + 1) if data % factor == config.model.width % (fsdp * factor) == 0)
    factor = next(possible, 1)
    return _with_mesh(config, data=data // factor, fsdp=fsdp * factor)


def _with_mesh(config: RunConfig, **sizes: int) -> RunConfig:
    return config.model_copy(update={"mesh": MeshConfig(**config.mesh.model_dump() | sizes)})


def _with_train(config: RunConfig, **settings: object) -> RunConfig:
    return config.model_copy(update={"train": config.train.model_copy(update=settings)})


def _fewest_shards(config: RunConfig, account: Account, devices: int, usable: float) -> int:
    """Weights that must be split take a whole node, whose links are fast, and more only if that is too little."""
    if _leaves_room(config, account, usable):
        return 1
    most = math.gcd(devices, config.model.width)
    possible = [count for count in range(math.gcd(most, GPUS_PER_NODE), most + 1) if most % count == 0]
    config = _with_train(config, gather_once=bool(config.train.gather_once))
    return next((count for count in possible if _leaves_room(_with_mesh(config, fsdp=count), account, usable)), most)


def _leaves_room(config: RunConfig, account: Account, usable: float) -> bool:
    free = usable - _weight_bytes(config, account, in_parts=True)
    return free >= max(usable / 2, _pass_bytes(config, account, rows=1))


def _fewest_parts(config: RunConfig, account: Account, usable: float) -> int:
    """More parts than memory calls for are taken if that saves padding, and they still keep a device busy."""
    rows = _rows_per_device(config)
    if _peak_bytes(config, account, parts=1) <= usable:
        return 1
    too_few = bisect.bisect(range(2, rows), False, key=lambda parts: _peak_bytes(config, account, parts) <= usable)
    least = min(2 + too_few, rows)
    most = min(max(2 * least, rows * config.data.context // _TOKENS_FOR_FULL_SPEED), rows)
    return min(range(least, most + 1), key=lambda parts: parts * ceil_div(rows, parts))


def _rows_per_device(config: RunConfig) -> int:
    """Counts the rows that one device takes in a step, and a pipeline's microbatches as one."""
    mesh = config.mesh
    data = mesh.data or 1
    return config.padded_batch(data) // (data * mesh.fsdp * mesh.expert * config.microbatches)


def _peak_bytes(config: RunConfig, account: Account, parts: int) -> float:
    rows_per_pass = ceil_div(_rows_per_device(config), parts)
    return _weight_bytes(config, account, in_parts=parts > 1) + _pass_bytes(config, account, rows_per_pass)


def _weight_bytes(config: RunConfig, account: Account, in_parts: bool) -> float:
    """Counts the weights and the optimizer's state, and what a step holds of gathered weights and of gradients."""
    mesh = config.mesh
    params = account.total_params - account.params_by_part["residual"]
    in_sublayers = sum(account.sublayer_params)
    whole_copy = _itemsize(config) + _FLOAT32  # A gathered weight, and its gradient.
    kept = _state_arrays(config) * _FLOAT32 * params / mesh.fsdp
    at_work = (params - in_sublayers + max(account.sublayer_params)) * whole_copy

    # What the other sublayers take meanwhile, for each parameter.
    if config.train.gather_once is False and mesh.tensor == mesh.stage == 1:
        waiting = _FLOAT32 / mesh.fsdp
    elif in_parts:
        waiting = whole_copy
    else:
        waiting = max(_itemsize(config), _FLOAT32 / mesh.fsdp)  # A gradient is reduced as its weight is let go.
    return (kept + at_work + in_sublayers * waiting) / (mesh.expert * mesh.tensor * mesh.stage)


def _pass_bytes(config: RunConfig, account: Account, rows: int) -> float:
    """Counts the activations that the backward pass of some sequences needs at its peak."""
    model = config.model
    tokens = rows * config.data.context * config.microbatches
    # Without remat, each sublayer's normed input is kept too.
    residual = model.sublayers * (account.streams + (not model.remat)) * model.width
    sublayers = max(account.activations) if model.remat else sum(account.activations)
    logits = min(tokens, tokens_per_chunk(account.vocab_size)) * account.vocab_size * (_FLOAT32 + _itemsize(config))
    return (tokens * (residual + sublayers) * _itemsize(config) + logits) / config.mesh.tensor


def _state_arrays(config: RunConfig) -> int:
    return 2 if config.optimizer.name == "muon" else 3


def _itemsize(config: RunConfig) -> int:
    return jnp.dtype(config.model.dtype).itemsize
