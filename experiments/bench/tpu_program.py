"""Figures read from the text of a program compiled for a TPU. Like the compiler, they count a loop's body once."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_INSTRUCTION = re.compile(r"%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)", re.DOTALL)
_ARRAY = re.compile(r"\b[a-z]+?(\d*)(?:e\w+)?\[([\d,]*)\](\{[^}]*\})")
_ON_CHIP = "S("  # A layout names every memory space but HBM.
_MOVES_NOTHING = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "while", "call"}


class _Instruction(NamedTuple):
    name: str
    result: str
    opcode: str
    operands: list[str]
    attributes: str

    @property
    def is_kernel(self) -> bool:
        return '"tpu_custom_call"' in self.attributes


def hbm_bytes(text: str) -> int:
    """Every operand and result that lies in HBM, whole; and the copies to and from on-chip memory."""
    results, total = {}, 0
    for step in _instructions(text):
        results[step.name] = step.result
        if step.opcode.endswith("-done"):
            total += _bytes(step.result, on_chip_too=True)
        elif step.is_kernel or not (step.opcode in {*_MOVES_NOTHING, "custom-call"} or step.opcode.endswith("-start")):
            total += _bytes(step.result) + sum(_bytes(results[name]) for name in step.operands)
    return total


def cycles_outside_kernels(text: str) -> int:
    """The compiler cannot see into a kernel, so its guess there is left out."""
    found = (
        re.search(r'"estimated_cycles":"(\d+)"', step.attributes) for step in _instructions(text) if not step.is_kernel
    )
    return sum(int(match[1]) for match in found if match)


def _instructions(text: str) -> Iterator[_Instruction]:
    """Those that run by themselves, and not as part of a fusion or a reduction."""
    inner = set(re.findall(r"(?:calls|to_apply)=%([\w.-]+)", text))
    for name, body in re.findall(r"^(?:ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}$", text, re.DOTALL | re.MULTILINE):
        if name not in inner:
            for line in re.split(r"^  (?:ROOT )?(?=%)", body, flags=re.MULTILINE)[1:]:
                match = _INSTRUCTION.match(line)
                assert match, line
                yield _Instruction(match[1], match[2], match[3], re.findall(r"%([\w.-]+)", match[4]), match[5])


def _bytes(shapes: str, on_chip_too: bool = False) -> int:
    return sum(
        int(bits or 8) * math.prod(int(size) for size in sizes.split(",") if size) // 8
        for bits, sizes, layout in _ARRAY.findall(shapes)
        if on_chip_too or _ON_CHIP not in layout
    )
