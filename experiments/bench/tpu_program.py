"""Figures that are read from the text of a program compiled for a TPU.

Like the compiler's own figures, they count the body of a loop once. HBM is the chip's main memory.
"""

import re
from collections.abc import Iterator

from experiments.bench import hlo
from experiments.bench.hlo import Instruction

_CALLED_COMPUTATION = re.compile(r"(?:calls|to_apply)=%([\w.-]+)")
_ON_CHIP = "S("  # A layout names every memory space but HBM.
_MOVES_NOTHING = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "while", "call"}


def hbm_bytes(text: str) -> int:
    """Counts every operand and result that lies in HBM, whole, and the copies to and from on-chip memory."""
    in_hbm = {}
    total = 0
    for instruction in _instructions(text):
        arrays = [array for array in instruction.results if array.layout and _ON_CHIP not in array.layout]
        in_hbm[instruction.name] = sum(array.bytes for array in arrays)
        if instruction.opcode.endswith("-done"):
            total += instruction.bytes
        elif _touches_its_arrays(instruction):
            total += sum(in_hbm[name] for name in (instruction.name, *instruction.operands))
    return total


def cycles_outside_kernels(text: str) -> int:
    """Sums the compiler's estimates of cycles. It cannot see into a kernel, so its guess there is left out."""
    outside = [instruction for instruction in _instructions(text) if not _is_kernel(instruction)]
    return sum(int(instruction.find(r'"estimated_cycles":"(\d+)"') or 0) for instruction in outside)


def _instructions(text: str) -> Iterator[Instruction]:
    """Yields the instructions that run by themselves, and not as a part of a fusion or a reduction."""
    called = set(_CALLED_COMPUTATION.findall(text))
    for name, computation in hlo.parse(text).computations.items():
        if name not in called:
            yield from computation.values()


def _is_kernel(instruction: Instruction) -> bool:
    return '"tpu_custom_call"' in instruction.attributes


def _touches_its_arrays(instruction: Instruction) -> bool:
    """Tells whether it reads its operands and writes its result. An asynchronous copy is counted where it is done."""
    opcode = instruction.opcode
    return _is_kernel(instruction) or not (opcode in (*_MOVES_NOTHING, "custom-call") or opcode.endswith("-start"))
