"""Compiling a run's real train step for a TPU slice that is not attached, to see whether it fits."""

import math
import os
import re
from collections.abc import Sequence

import jax

from attnres_jax import records
from attnres_jax.base.errors import UserError, import_extra
from attnres_jax.parallel import hardware
from attnres_jax.parallel.mesh import make_mesh, mesh_shape
from attnres_jax.training.program import Program
from sweeps.planning.runs import Run

_SIZE_UNITS = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


def slice_devices(target: str) -> Sequence[jax.Device]:
    """Names of v4 and v5p slices count cores, two to a chip; those of v5e and v6e count chips."""
    match = re.fullmatch(r"(v4|v5e|v5p|v6e)-(\d+)", target.lower().replace("v5litepod", "v5e"))
    chips = match and int(match[2]) // (2 if match[1] in ("v4", "v5p") else 1)
    if not match or not chips or chips < 4 or chips.bit_count() != 1:
        raise UserError(f"--target '{target}': give v4, v5e, v5p or v6e, with 4, 8, 16, ... chips, as in v5e-256.")
    # Only the compiler is wanted: no chip, no metadata server, no telemetry.
    os.environ.update(TPU_SKIP_MDS_QUERY="1", NO_GCE_CHECK="true", ENABLE_RUNTIME_UPTIME_TELEMETRY="0")
    os.environ.update(ALLOW_MULTIPLE_LIBTPU_LOAD="1", TPU_ACCELERATOR_TYPE=target, TPU_WORKER_HOSTNAMES="localhost")
    jax.config.update("jax_platforms", "cpu")
    import_extra("libtpu", "tpu")
    from jax.experimental import topologies

    sides = [1, 1] if match[1] in ("v5e", "v6e") else [2, 2, 1]
    while math.prod(sides) < chips:
        sides[len(sides) - 1 - sides[::-1].index(min(sides))] *= 2
    # A v4 runs as one device per chip, but its description defaults to one per core.
    options = {"chip_config_name": "megacore"} if match[1] == "v4" else {}
    try:
        return topologies.get_topology_desc(f"{match[1]}:{'x'.join(map(str, sides))}", "tpu", **options).devices
    except RuntimeError as error:
        raise UserError(f"--target '{target}': the TPU compiler knows no such slice ({error}).") from None


def check_fit(run: Run, devices: Sequence[jax.Device], utilisation: float) -> records.Record:
    config, chip = run.config, hardware.chip(devices[0].device_kind)
    assert chip is not None
    shape = mesh_shape(config, len(devices))
    program = Program(config, run.account.vocab_size, make_mesh(shape, devices))
    found: records.Record = {
        "mesh": shape,
        "chip_bytes": chip.memory,
        "chip_hours": run.account.flops / (chip.peak_flops * utilisation) / 3600,
        "utilisation": utilisation,
        "pipeline": _pipeline(program, shape),
    }
    state = sum(
        math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(program.abstract_state)
    )
    found |= {"state_bytes": state, "bytes_per_chip": None, "kernels": None, "fits": False}
    if state < chip.memory:
        found |= _compile(program)
    return {**found, "advice": None if found["fits"] else _advice(run, shape, state, chip.memory)}


def _compile(program: Program) -> records.Record:
    try:
        compiled = program.compile(program.lower_train_step())
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        used = re.search(r"(?:Used|HLO temporaries \() ?([\d.]+)([KMGT])", str(error))
        return {"bytes_per_chip": used and float(used[1]) * _SIZE_UNITS[used[2]]}
    memory, text = compiled.memory_analysis(), compiled.as_text() or ""
    assert memory is not None
    calls = [line for line in text.splitlines() if "tpu_custom_call" in line]
    patterns = {"splash": "splash", "ragged": "ragged", "depth_attention": r"%depth_\S+ = "}
    kernels = {name: sum(bool(re.search(pattern, line)) for line in calls) for name, pattern in patterns.items()}
    return {"fits": True, "bytes_per_chip": memory.peak_memory_in_bytes, "kernels": kernels}


def _pipeline(program: Program, shape: dict[str, int]) -> records.Record | None:
    schedule, config = program.schedule, program.config
    if schedule is None:
        return None
    rows = config.train.rows_per_pass // (schedule.microbatches * shape["data"] * shape["fsdp"])
    hidden = jax.ShapeDtypeStruct((rows, config.data.context, config.model.width), config.model.dtype)
    carry = sum(
        x.size * x.dtype.itemsize for x in jax.tree.leaves(jax.eval_shape(program.model.residual.start, hidden))
    )
    sent = 2 * config.train.accumulate * schedule.ticks * (1 + schedule.window) * carry  # Forward and backward.
    return {"tensors_per_tick": 1 + schedule.window, "bytes_per_chip_and_step": sent, "bubble": schedule.bubble}


def _advice(run: Run, shape: dict[str, int], state_bytes: int, memory: float) -> str:
    config, changes = run.config, []
    if state_bytes > memory / 3:
        can_shard_more = shape["data"] > 1
        changes.append(
            "move devices from mesh.data to mesh.fsdp or mesh.expert" if can_shard_more else "take a larger slice"
        )
    if not config.model.remat:
        changes.append("set model.remat=true")
    if config.model.dtype == "float32":
        changes.append("set model.dtype=bfloat16")
    rows = config.train.rows_per_pass // (config.microbatches * shape["data"] * shape["fsdp"] * shape["expert"])
    if rows > 1:
        changes.append(f"raise train.accumulate, up to {rows * config.train.accumulate}")
    if shape["stage"] > 1:
        changes.append("add stages")
    return "; or ".join(changes or ["split each sequence with mesh.tensor, or take chips with more memory"])
