"""The interface that every residual scheme implements.

A scheme decides what each sublayer reads, and what becomes of its output. Five words describe how:

- A *site* is a place where the model reads. Sites 0 to `sublayers - 1` feed the sublayers. Site `sublayers` is the
  *read-out*, which feeds the head.
- The *carry* passes from one site to the next, and keeps its shape. For PreNorm it is the residual stream.
- The *history* is a list that only grows. To *seal* a carry is to append it to that list.
- A site's *sources* are the entries of the history that it reads.
- A *memo* is whatever `read` wants to hand to `write` at the same site, so that it is not computed twice.

The depth loop in stack.py owns the history. For the sublayer at `index` it does this:

    if scheme.seals(index):
        history.append(scheme.seal(index, carry))
    sources = [history[i] for i in scheme.reads(index, len(history))]
    x, memo = scheme.read(index, carry, sources)
    carry = scheme.write(index, carry, sublayer(x), memo)

The read-out seals and picks its sources in the same way, and then calls `read_out`.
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
type Entry = PyTree[Array]  # One item of the history.


@dataclasses.dataclass(frozen=True)
class StackShape:
    """What a scheme knows of the model around it."""

    width: int
    """The number of channels in a hidden state."""

    sublayers: int
    """The number of sublayers, two for each transformer block. It is also the index of the read-out."""

    eps: float
    """What every RMSNorm adds to the mean square."""

    def norms(self, count: int) -> nnx.List[RMSNorm]:
        """Returns `count` new RMSNorms of this width. Most schemes want one for each site, `sublayers + 1`."""
        return nnx.List(RMSNorm(self.width, self.eps) for _ in range(count))


class Scheme(nnx.Module):
    """The base of every residual scheme.

    A subclass declares its parameters in `__init__` and implements `read` and `write`. The other defaults suit a
    scheme that has one hidden state and no history. The scheme owns every norm between the sublayers, the final one
    too. It must treat each token on its own, as decoding shows it one token at a time.

    The `index` of a site is always a Python integer, so a method may branch on it.

    Args:
        shape: The width and the depth of the model. It is kept as `self.shape`.
        settings: An instance of `settings_class`. It is kept as `self.settings`.
    """

    settings_class: ClassVar[type[Settings]] = Settings
    """The settings that the scheme takes under `residual` in a study. By default there are none."""

    def __init__(self, shape: StackShape, settings: Any) -> None:
        self.shape = shape
        self.settings = settings

    @classmethod
    def branch_init_scale(cls, shape: StackShape) -> float:
        """Returns the factor on the sublayers' initial value, output and feed-forward weights.

        Args:
            shape: The width and the depth of the model.
        """
        return 1.0

    def mixing_flops(self) -> float:
        """Returns the forward FLOPs per token beyond those of a plain residual sum, at two per multiply-add.

        They count towards a run's compute, so leaving this at zero flatters the scheme.
        """
        return 0.0

    def start(self, embedding: Hidden) -> Carry:
        """Returns the carry that arrives at site 0.

        Args:
            embedding: The embedded tokens.
        """
        return embedding

    def seals(self, index: int) -> bool:
        """Tells whether the carry that arrives at a site joins the history, before that site reads.

        Args:
            index: The site, which may be the read-out.
        """
        return False

    def seal(self, index: int, carry: Carry) -> Entry:
        """Returns the history's entry for a carry. Work that later sites would repeat belongs here.

        Args:
            index: A site for which `seals` is true.
            carry: The carry that arrives there.
        """
        return carry

    def reads(self, index: int, history_length: int) -> Sequence[int]:
        """Returns the positions in the history that a site reads. By default it reads them all.

        Args:
            index: The site, which may be the read-out.
            history_length: The number of entries so far, including one that this site has just sealed.
        """
        return range(history_length)

    def read(self, index: int, carry: Carry, sources: Sequence[Entry]) -> tuple[Hidden, Any]:
        """Computes what a sublayer sees.

        Args:
            index: The site. Unless `read_out` is overridden, it may be the read-out.
            carry: The carry that arrives there.
            sources: The entries that `reads` picked, in its order.

        Returns:
            The sublayer's input, with any norm applied, and a memo that `write` gets back.
        """
        raise NotImplementedError

    def write(self, index: int, carry: Carry, output: Hidden, memo: Any) -> Carry:
        """Takes in a sublayer's output.

        Args:
            index: The sublayer's site.
            carry: The carry that `read` was given.
            output: What the sublayer computed.
            memo: The second result of `read`.

        Returns:
            The carry for the next site, with the same shapes and dtypes as `carry`.
        """
        raise NotImplementedError

    def read_out(self, carry: Carry, sources: Sequence[Entry]) -> Hidden:
        """Returns the head's input. By default that is what `read` gives at the site after the last sublayer.

        Args:
            carry: The carry after the last sublayer.
            sources: The entries that `reads` picked for the read-out.
        """
        hidden, _ = self.read(self.shape.sublayers, carry, sources)
        return hidden
