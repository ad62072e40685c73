"""The interface that every residual scheme implements.

A scheme is a fixed-shape *carry* and an append-only *history* of earlier carries. `ResidualStack` owns
the history. For sublayer `index` it does this:

    if scheme.seals(index):
        history += (scheme.seal(index, carry),)
    sources = [history[i] for i in scheme.reads(index, len(history))]
    x, memo = scheme.read(index, carry, sources)
    carry = scheme.write(index, carry, sublayer(x), memo)

The read-out counts as one more site, at index `shape.sublayers`, with `read_out` in place of `read`.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

from flax import nnx
from jaxtyping import Array, Float, PyTree

from attnres_jax.base.settings import Settings
from attnres_jax.nn.norm import RMSNorm

type Hidden = Float[Array, "batch time width"]
type Carry = PyTree[Array]
type Entry = PyTree[Array]


@dataclasses.dataclass(frozen=True)
class StackShape:
    width: int
    sublayers: int
    eps: float

    def norms(self, count: int) -> nnx.List[RMSNorm]:
        return nnx.List(RMSNorm(self.width, self.eps) for _ in range(count))


class Scheme(nnx.Module):
    """Subclasses implement `read` and `write`; the defaults suit a single state with no history."""

    settings_class: ClassVar[type[Settings]] = Settings

    def __init__(self, shape: StackShape, settings: Any) -> None:
        self.shape = shape
        self.settings = settings

    @classmethod
    def branch_init_scale(cls, shape: StackShape) -> float:
        """A factor on the initial value, output and feed-forward weights."""
        return 1.0

    def mixing_flops(self) -> float:
        """Forward FLOPs per token beyond a plain residual sum, at two per multiply-add."""
        return 0.0

    def start(self, embedding: Hidden) -> Carry:
        return embedding

    def seals(self, index: int) -> bool:
        """Whether the carry that arrives at this site joins the history."""
        return False

    def seal(self, index: int, carry: Carry) -> Entry:
        """The history's entry for `carry`. Work that later sites would repeat belongs here."""
        return carry

    def reads(self, index: int, history_length: int) -> Sequence[int]:
        """The positions in the history that this site reads."""
        return range(history_length)

    def read(self, index: int, carry: Carry, sources: Sequence[Entry]) -> tuple[Hidden, Any]:
        """The sublayer's input, and a memo that `write` gets back."""
        raise NotImplementedError

    def write(self, index: int, carry: Carry, output: Hidden, memo: Any) -> Carry:
        raise NotImplementedError

    def read_out(self, carry: Carry, sources: Sequence[Entry]) -> Hidden:
        """The head's input."""
        return self.read(self.shape.sublayers, carry, sources)[0]
