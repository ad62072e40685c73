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

While these methods run, a scheme may also `log` values and `add_loss`; extras.py says how those leave the loop.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PyTree

from attnres_jax.base.errors import UserError
from attnres_jax.base.settings import Settings
from attnres_jax.nn.norm import RMSNorm
from attnres_jax.residuals import extras

type Hidden = Float[Array, "batch time width"]
type Carry = PyTree[Array]
type Entry = PyTree[Array]  # One item of the history.


class AttentionInputs(NamedTuple):
    """What `Scheme.read` may return in place of one input, at a site that feeds attention. Those are the even sites.

    Examples:
        Queries and keys from the normed state, and values from the state as it is:

        >>> import jax.numpy as jnp
        >>> from attnres_jax import AttentionInputs
        >>> state, normed = jnp.full((1, 3, 8), 2.0), jnp.ones((1, 3, 8))
        >>> inputs = AttentionInputs(query=normed, key=normed, value=state)
        >>> inputs.value is state
        True
    """

    query: Hidden
    """The input of the queries, and of KDA's output gate."""

    key: Hidden
    """The input of the keys, and of KDA's decay and writing strength."""

    value: Hidden
    """The input of the values."""


type SublayerInput = Hidden | AttentionInputs


class SourceWeights(NamedTuple):
    """The weights that one site gives its sources, as `Scheme.report_weights` tells them.

    Examples:
        A site that reads the embedding and the third output in equal parts, for 2 rows of 5 tokens:

        >>> import jax.numpy as jnp
        >>> from attnres_jax import SourceWeights
        >>> reported = SourceWeights(jnp.full((2, 2, 5), 0.5), positions=[0, 3])
        >>> len(reported.weights) == len(reported.positions)
        True
    """

    weights: Float[Array, "sources batch time *heads"]
    """A weight for each source and token, and for each head if there are several."""

    positions: Sequence[int]
    """Each source's place in the depth, oldest first: 0 is the embedding, and n the n-th block or output."""


@dataclasses.dataclass(frozen=True)
class StackShape:
    """What a scheme knows of the model around it.

    Examples:
        >>> from attnres_jax import StackShape
        >>> shape = StackShape(width=8, sublayers=4, eps=1e-6)
        >>> len(shape.norms(shape.sublayers + 1))
        5
    """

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

    Examples:
        The plain residual sum, written out and put around two sublayers:

        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> from attnres_jax import ResidualStack, Scheme, register_scheme
        >>> class Sum(Scheme):
        ...     def __init__(self, shape, settings):
        ...         super().__init__(shape, settings)
        ...         self.norms = shape.norms(shape.sublayers + 1)
        ...
        ...     def read(self, index, carry, sources):
        ...         return self.norms[index](carry), None
        ...
        ...     def write(self, index, carry, output, memo):
        ...         return carry + output
        >>> register_scheme("sum", Sum)
        >>> sublayers = [nnx.Linear(8, 8, rngs=nnx.Rngs(seed)) for seed in range(2)]
        >>> x = jnp.ones((1, 3, 8))
        >>> print(jnp.allclose(ResidualStack(sublayers, 8, "sum")(x), ResidualStack(sublayers, 8, "prenorm")(x)))
        True
    """

    settings_class: ClassVar[type[Settings]] = Settings
    """The settings that the scheme takes under `residual` in a study. By default there are none."""

    tunable: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    """The settings worth tuning for this scheme, as values to try by dotted key, such as `residual.init`."""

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

        They count towards a run's compute. Unless your own class overrides this, they are counted from the scheme's
        traced program instead.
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

    def read(self, index: int, carry: Carry, sources: Sequence[Entry]) -> tuple[SublayerInput, Any]:
        """Computes what a sublayer sees.

        Args:
            index: The site. Unless `read_out` is overridden, it may be the read-out.
            carry: The carry that arrives there.
            sources: The entries that `reads` picked, in its order.

        Returns:
            The sublayer's input, with any norm applied, and a memo that `write` gets back. At an even site the input
            may be `AttentionInputs`.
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
        return one_input(hidden, "the read-out")

    def after_update(self, logged: Mapping[str, Array]) -> None:
        """Changes the scheme's state after each step of the optimizer. No other method may change the scheme.

        State is a parameter with the role "state", and is changed as in `self.mean[...] = new_mean`.

        Args:
            logged: What that step's pass logged, by name, averaged over its whole batch. The first axis has an entry
                for each call of `log`, in the order of depth.
        """

    def report_state(self, carry: Carry) -> Sequence[Hidden]:
        """Returns the arrays of a carry that are the hidden state, whose size is logged as `hidden_rms`.

        By default that is the carry's field or key `state`, or else its first array with the shape of a hidden state.

        Args:
            carry: The carry that leaves a site.
        """
        named = carry.get("state") if isinstance(carry, Mapping) else getattr(carry, "state", None)
        if named is not None:
            return _hidden_states(named, self.shape.width)
        return _hidden_states(carry, self.shape.width)[:1]

    def report_weights(self, index: int, memo: Any) -> SourceWeights | None:
        """Returns a site's depth weights, for the diagnostics and for `depth_weights`. By default there are none.

        Args:
            index: The site, which may be the read-out.
            memo: The second result of `read` there.
        """
        return None

    # A scheme calls the methods below and the library never does, so a scheme may use their names for something else.

    def is_training(self) -> bool:
        """Tells whether this pass will be trained on. Evaluation, generation and the diagnostics are not."""
        return extras.is_training()

    def log(self, name: str, value: ArrayLike, axis: int | Sequence[int] | None = None) -> None:
        """Logs the mean of an array, in a training pass. It goes to `metrics.jsonl` and to `after_update`.

        Args:
            name: Calls with one name form a list, in the order of depth.
            value: An array by token, or a mean over the tokens, or a value that does not depend on them.
            axis: The axes to average over, by default all. `(0, 1)` keeps the channels of a hidden state.
        """
        extras.log(name, value, axis)

    def add_loss(self, value: ArrayLike) -> None:
        """Adds the mean of an array to the loss that is trained on. No reported loss includes it.

        Args:
            value: As for `log`.
        """
        extras.add_loss(value)

    def sow(self, variable_type: Any, name: str, value: Any, *args: Any, **kwargs: Any) -> bool:
        """Does what `log` does. Only inside a `ResidualStack` is it Flax's own `sow`, whose values you can collect."""
        if extras.is_in_users_model():
            return super().sow(variable_type, name, value, *args, **kwargs)
        extras.log(name, value, axis=None)
        return extras.is_training()


def one_input(x: SublayerInput, reader: str) -> Hidden:
    """Returns `x`, and refuses three inputs for a `reader` that takes one."""
    if isinstance(x, AttentionInputs):
        raise UserError(
            f"read returns AttentionInputs for {reader}, which takes one input. Attention is at even sites."
        )
    return x


def three_inputs(x: SublayerInput) -> AttentionInputs:
    """Returns the inputs of attention's query, key and value, which are all `x` if that is one array."""
    return x if isinstance(x, AttentionInputs) else AttentionInputs(x, x, x)


def _hidden_states(tree: PyTree[Array], width: int) -> list[Hidden]:
    return [leaf for leaf in jax.tree.leaves(tree) if jnp.ndim(leaf) == 3 and leaf.shape[-1] == width]
