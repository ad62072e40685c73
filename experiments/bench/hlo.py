"""Reading the text of a compiled program, which XLA calls HLO."""

import math
import re
from typing import NamedTuple

# A computation, as in `ENTRY %main (x: f32[8]) -> f32[] {`, with its instructions up to the closing brace.
_COMPUTATION = re.compile(r"^(?P<entry>ENTRY )?%(?P<name>\S+) [^\n]*\{\n(?P<body>.*?)^\}$", re.DOTALL | re.MULTILINE)
_START_OF_INSTRUCTION = re.compile(r"^  (?:ROOT )?(?=%)", re.MULTILINE)
# An instruction, as in `%sum = f32[8]{0} add(%x, %y), metadata=...`.
_INSTRUCTION = re.compile(
    r"%(?P<name>\S+) = (?P<result>.*?) (?P<opcode>[a-z][\w-]*)\((?P<operands>.*?)\)(?P<attributes>.*)", re.DOTALL
)
_OPERAND = re.compile(r"%([\w.-]+)")
# An array's type, as in `bf16[8,128]{1,0:T(8,128)}`.
_ARRAY = re.compile(r"\b(?P<dtype>[a-z]+?(?P<bits>\d*)(?:e\w+)?)\[(?P<sizes>[\d,]*)\](?P<layout>\{[^}]*\})?")


class ArrayType(NamedTuple):
    dtype: str
    bits: int
    shape: tuple[int, ...]
    layout: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.size * self.bits // 8


class Instruction(NamedTuple):
    name: str
    results: list[ArrayType]
    """The arrays of its result, which may be a tuple."""

    opcode: str
    operands: list[str]
    attributes: str

    number: int | None
    """Which of its computation's parameters it is, if any."""

    @property
    def bytes(self) -> int:
        return sum(result.bytes for result in self.results)

    def find(self, pattern: str) -> str | None:
        """Returns the first group of `pattern` in its attributes."""
        match = re.search(pattern, self.attributes)
        return match[1] if match else None

    def callee(self, key: str) -> str:
        """Returns the name of the computation under an attribute such as `body`."""
        name = self.find(rf"\b{key}=%([\w.-]+)")
        assert name is not None, self
        return name


# The instructions by name, in the order in which they run. The last gives the result.
type Computation = dict[str, Instruction]


class Module(NamedTuple):
    computations: dict[str, Computation]
    entry: str


def parse(text: str) -> Module:
    """Reads what `Compiled.as_text` returns."""
    computations = {}
    entry = ""
    for match in _COMPUTATION.finditer(text):
        instructions = [_instruction(line) for line in _START_OF_INSTRUCTION.split(match["body"])[1:]]
        computations[match["name"]] = {instruction.name: instruction for instruction in instructions}
        if match["entry"]:
            entry = match["name"]
    return Module(computations, entry)


def _instruction(line: str) -> Instruction:
    parts = _INSTRUCTION.match(line)
    assert parts, line
    results = [_array_type(match) for match in _ARRAY.finditer(parts["result"])]
    number = int(parts["operands"]) if parts["opcode"] == "parameter" else None
    operands = _OPERAND.findall(parts["operands"])
    return Instruction(parts["name"], results, parts["opcode"], operands, parts["attributes"], number)


def _array_type(match: re.Match[str]) -> ArrayType:
    bits = int(match["bits"] or 8)  # A `pred` names no width, and takes a byte.
    shape = tuple(int(size) for size in match["sizes"].split(",") if size)
    return ArrayType(match["dtype"], bits, shape, match["layout"] or "")
