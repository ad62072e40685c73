"""Figures that are read from the text of a program compiled for a TPU.

Like the compiler's own figures, they count the body of a loop once. HBM is the chip's main memory.
"""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

# A computation, as in `ENTRY %main (x: f32[8]) -> f32[] {`, with its instructions up to the closing brace.
_COMPUTATION = re.compile(r"^(?:ENTRY )?%(?P<name>\S+) [^\n]*\{\n(?P<body>.*?)^\}$", re.DOTALL | re.MULTILINE)
_CALLED_COMPUTATION = re.compile(r"(?:calls|to_apply)=%([\w.-]+)")
_START_OF_INSTRUCTION = re.compile(r"^  (?:ROOT )?(?=%)", re.MULTILINE)
# An instruction, as in `%sum = f32[8]{0} add(%x, %y), metadata=...`.
_INSTRUCTION = re.compile(
    r"%(?P<name>\S+) = (?P<result>.*?) (?P<opcode>[a-z][\w-]*)\((?P<operands>.*?)\)(?P<attributes>.*)", re.DOTALL
)
_OPERAND = re.compile(r"%([\w.-]+)")
# An array's type, as in `bf16[8,128]{1,0:T(8,128)}`: the bits of an element, the sizes and the layout.
_ARRAY = re.compile(r"\b[a-z]+?(\d*)(?:e\w+)?\[([\d,]*)\](\{[^}]*\})")
_CYCLES = re.compile(r'"estimated_cycles":"(\d+)"')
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

    @property
    def touches_its_arrays(self) -> bool:
        """Whether it reads its operands and writes its result. An asynchronous copy is counted where it is done."""
        if self.is_kernel:
            return True
        return not (self.opcode in _MOVES_NOTHING or self.opcode == "custom-call" or self.opcode.endswith("-start"))


def hbm_bytes(text: str) -> int:
    """Counts every operand and result that lies in HBM, whole, and the copies to and from on-chip memory."""
    result_types = {}
    total = 0
    for instruction in _instructions(text):
        result_types[instruction.name] = instruction.result
        if instruction.opcode.endswith("-done"):
            total += _bytes(instruction.result, on_chip_too=True)
        elif instruction.touches_its_arrays:
            total += _bytes(instruction.result)
            total += sum(_bytes(result_types[operand]) for operand in instruction.operands)
    return total


def cycles_outside_kernels(text: str) -> int:
    """Sums the compiler's estimates of cycles. It cannot see into a kernel, so its guess there is left out."""
    total = 0
    for instruction in _instructions(text):
        cycles = _CYCLES.search(instruction.attributes)
        if cycles and not instruction.is_kernel:
            total += int(cycles[1])
    return total


def _instructions(text: str) -> Iterator[_Instruction]:
    """Yields the instructions that run by themselves, and not as a part of a fusion or a reduction."""
    called = set(_CALLED_COMPUTATION.findall(text))
    for computation in _COMPUTATION.finditer(text):
        if computation["name"] in called:
            continue
        for line in _START_OF_INSTRUCTION.split(computation["body"])[1:]:
            parts = _INSTRUCTION.match(line)
            assert parts, line
            operands = _OPERAND.findall(parts["operands"])
            yield _Instruction(parts["name"], parts["result"], parts["opcode"], operands, parts["attributes"])


def _bytes(types: str, on_chip_too: bool = False) -> int:
    """Returns the size of the arrays in a type, which may be a tuple."""
    total = 0
    for bits, sizes, layout in _ARRAY.findall(types):
        if on_chip_too or _ON_CHIP not in layout:
            elements = math.prod(int(size) for size in sizes.split(",") if size)
            bits_each = int(bits) if bits else 8  # A `pred` names no width, and takes a byte.
            total += elements * bits_each // 8
    return total
