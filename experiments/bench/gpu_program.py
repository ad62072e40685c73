"""What each launch of a program compiled for a GPU computes, moves and sends, read from the program's text."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from experiments.bench import hlo
from experiments.bench.hlo import ArrayType, Computation, Instruction, Module

# What a program calls in place of cuDNN's attention and of its gradient, if it is compiled without cuDNN.
ATTENTION = "cudnn_attention"
ATTENTION_BACKWARD = "cudnn_attention_backward"

_LAUNCHES_NOTHING = {
    *("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "add-dependency", "after-all"),
    *("partition-id", "replica-id"),
}
_COLLECTIVES = {"all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute"}
_TAKES_A_PART = {"slice", "dynamic-slice", "gather"}
# The operand that these change is their first, and the number of their update follows.
_IN_PLACE = {"dynamic-update-slice": 1, "scatter": 2}


class Launch(NamedTuple):
    """One kernel or collective."""

    scope: str
    """The named scopes around the JAX operation that it came from."""

    times: int
    """How often it runs in one step."""

    flops: float = 0.0
    """Those of its matrix products."""

    is_float32: bool = False
    """Whether it is a library's matrix product of float32 operands."""

    traffic: float = 0.0
    """The bytes that it reads and writes."""

    sent: float = 0.0
    """For a collective, the bytes that each device sends, if the devices form a ring."""

    group: tuple[int, ...] = ()
    """For a collective, the devices that take part along with the first."""

    uncosted: str | None = None
    """What these figures leave out."""


def launches(text: str) -> list[Launch]:
    """Returns what one device launches. A loop counts by its trips, and a conditional by its heaviest branch."""
    module = hlo.parse(text)
    return list(_launches(module, module.entry, count=1, outer_scope=""))


def _launches(module: Module, name: str, count: int, outer_scope: str) -> Iterator[Launch]:
    computation = module.computations[name]
    scopes: dict[str, str] = {}
    for instruction in computation.values():
        opcode = instruction.opcode.removesuffix("-start")
        # What the compiler added, such as a copy, belongs to what it reads, or else to the loop around it.
        inner = module.computations[instruction.callee("calls")].values() if opcode == "fusion" else []
        own = [one.find(r'op_name="([^"]*/[^"]*)"') for one in (instruction, *reversed(list(inner)))]
        candidates = [*own, *(scopes[operand] for operand in instruction.operands), outer_scope]
        scope = scopes[instruction.name] = next(filter(None, candidates), "")
        launch = Launch(scope, count)
        if opcode in _LAUNCHES_NOTHING or opcode.endswith(("-done", "-update")):
            continue
        if opcode == "while":
            trips = instruction.find(r'"known_trip_count":\{"n":"(\d+)"')
            if trips is None:
                yield launch._replace(uncosted="further trips of a loop that depends on the data")
            yield from _launches(module, instruction.callee("body"), count * int(trips or 1), scope)
        elif opcode == "conditional":
            names = re.findall(r"%([\w.-]+)", instruction.attributes.partition("metadata=")[0])
            branches = [list(_launches(module, name, count, scope)) for name in names if name in module.computations]
            yield from max(branches, key=lambda branch: sum(one.times * one.traffic for one in branch))
        elif opcode in ("call", "async"):
            yield from _launches(module, instruction.callee("(?:calls|to_apply)"), count, scope)
        elif opcode in _COLLECTIVES:
            yield _collective(launch, opcode, instruction, computation)
        elif opcode == "fusion":
            yield _fusion(launch, module.computations[instruction.callee("calls")])
        elif opcode == "custom-call":
            yield _library_call(launch, instruction, computation)
        else:
            yield _fusion(launch, _on_its_own(instruction, computation))


def _on_its_own(instruction: Instruction, computation: Computation) -> Computation:
    """Returns an instruction as a fusion of one."""
    parameters = {name: computation[name]._replace(opcode="parameter", operands=[]) for name in instruction.operands}
    return parameters | {instruction.name: instruction}


def _fusion(launch: Launch, fused: Computation) -> Launch:
    """A slice or a gather reads only what it takes, and an update writes only what it changes."""
    *_, root = fused.values()
    outputs = [fused[name] for name in root.operands] if root.opcode == "tuple" else [root]
    updates = {update.name for output in outputs if (update := _update_behind(output, fused))}

    # From the result backwards, the share of each array that is needed.
    needed = {root.name: 1.0}
    for user in reversed(fused.values()):
        for position, name in enumerate(user.operands):
            share = needed.get(user.name, 0.0)
            size = max(fused[name].results[0].size, 1)
            if position == 0 and user.opcode in _TAKES_A_PART:
                share *= user.results[0].size / size
            elif position == 0 and user.name in updates:
                share = _update(user, fused).size / size if user.opcode == "scatter" else 0.0
            # The users in one fusion share one reading. Only a gather may take more than there is.
            needed[name] = max(min(needed.get(name, 0.0) + share, 1.0), needed.get(name, 0.0), share)

    read = sum(needed.get(one.name, 0.0) * one.bytes for one in fused.values() if one.opcode == "parameter")
    written = 0
    for output in outputs:
        update = _update_behind(output, fused)
        written += _update(update, fused).bytes if update else output.bytes
    products = [one for one in fused.values() if one.opcode == "dot"]
    flops = sum(_product_flops(one, fused, r"lhs_contracting_dims=\{([^}]*)\}") for one in products)
    # XLA also wraps a library's call in a fusion, with the slices that it reads and writes.
    calls = [_library_call(launch, one, fused) for one in fused.values() if one.opcode == "custom-call"]
    if calls:
        return calls[0]
    has_sort = any(one.opcode == "sort" for one in fused.values())
    return launch._replace(
        flops=flops, traffic=read + written, uncosted="further passes of a sort" if has_sort else None
    )


def _update_behind(output: Instruction, fused: Computation) -> Instruction | None:
    while output.opcode == "bitcast":
        output = fused[output.operands[0]]
    return output if output.opcode in _IN_PLACE else None


def _update(instruction: Instruction, fused: Computation) -> ArrayType:
    return fused[instruction.operands[_IN_PLACE[instruction.opcode]]].results[0]


def _product_flops(product: Instruction, computation: Computation, contracted_axes: str) -> float:
    left = computation[product.operands[0]].results[0]
    axes = re.findall(r"\d+", product.find(contracted_axes) or "")
    return 2.0 * product.results[0].size * math.prod(left.shape[int(axis)] for axis in axes)


def _library_call(launch: Launch, call: Instruction, computation: Computation) -> Launch:
    target = call.find(r'custom_call_target="([^"]*)"') or ""
    operands = [array for name in call.operands for array in computation[name].results]
    results = [array for array in call.results if array.bits > 8]  # A workspace is an array of bytes.
    launch = launch._replace(traffic=sum(array.bytes for array in operands + results))

    if target.startswith("__cublas$") and "gemm_backend_config" in call.attributes:
        flops = _product_flops(call, computation, r'"lhs_contracting_dimensions":\[([^\]]*)\]')
        return launch._replace(flops=flops, is_float32=operands[0].dtype == "f32")
    if target in (ATTENTION, ATTENTION_BACKWARD):
        return launch._replace(flops=_attention_flops(call, operands, is_backward=target == ATTENTION_BACKWARD))
    declared = call.find(r"flops\\22: \\22(\d+)")  # By `nn.kernels.gpu_kernel`, as JSON with escaped quotes.
    if declared is not None:
        return launch._replace(flops=float(declared))
    return launch._replace(uncosted=f"the arithmetic of {target}")


def _attention_flops(call: Instruction, operands: list[ArrayType], is_backward: bool) -> float:
    """Counts the visible pairs. The backward pass makes the logits again, and two gradients for each product."""
    query, _, value, *_ = operands
    batch, time, heads, key_size = query.shape
    value_size = value.shape[-1]
    window = min(int(call.find(r'"sliding_window_length": ?(\d+)') or 0) or time, time)
    pairs = window * (window + 1) / 2 + (time - window) * window
    channels = 3 * key_size + 2 * value_size if is_backward else key_size + value_size
    return 2.0 * batch * heads * pairs * channels


def _collective(launch: Launch, opcode: str, instruction: Instruction, computation: Computation) -> Launch:
    held = sum(computation[name].bytes for name in instruction.operands)
    if opcode == "collective-permute":
        pair = instruction.find(r"source_target_pairs=\{\{(\d+,\d+)\}") or "0,1"
        return launch._replace(sent=held, group=tuple(int(device) for device in pair.split(",")))
    group = _first_group(instruction)
    others = len(group) - 1
    times_held = {"all-gather": others, "all-reduce": 2 * others / len(group)}.get(opcode, others / len(group))
    return launch._replace(sent=times_held * held, group=group)


def _first_group(collective: Instruction) -> tuple[int, ...]:
    """XLA writes groups as lists, as the rows of a reordered range, or as axes of a mesh."""
    listed = collective.find(r"replica_groups=\{\{([\d,]+)\}")
    if listed:
        return _numbers(listed)
    rows = re.search(r"replica_groups=\[\d+,(\d+)\]<=(\S+?), ", collective.attributes)
    if rows:
        return tuple(_reordered_range(rows[2])[: int(rows[1])])

    mesh = re.search(r"replica_groups=mesh\[([^\]]*)\](?:, device_ids=\((\S+)\))? \{([^}]*)\}", collective.attributes)
    assert mesh, collective
    sizes = {name: int(size) for name, size in re.findall(r"'(\w+)'=(\d+)", mesh[1])}
    devices = _reordered_range(mesh[2] or f"[{math.prod(sizes.values())}]").reshape(*sizes.values())
    places: dict[str, list[int]] = {name: [0] for name in sizes}
    # A part of an axis is written with the size of the parts before it, as in 'x':(2)4.
    for name, before, size in re.findall(r"'(\w+)'(?::\((\d+)\)(\d+))?", mesh[3]):
        count = int(size or sizes[name])
        stride = sizes[name] // (int(before or 1) * count)
        places[name] = [place + stride * step for place in places[name] for step in range(count)]
    return tuple(devices[np.ix_(*places.values())].ravel())


def _reordered_range(text: str) -> np.ndarray:
    """Reads `[2,4]T(1,0)` as the numbers up to 8, shaped and transposed so. A plain list stands for itself."""
    if not text.startswith("["):
        return np.array(_numbers(text))
    shape, _, order = text.partition("T")
    sizes = _numbers(shape)
    grid = np.arange(math.prod(sizes)).reshape(sizes)
    return grid.transpose(_numbers(order) or range(len(sizes))).ravel()


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", text))
