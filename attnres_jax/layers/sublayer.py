"""What the decoder expects of a sublayer, which is one attention or feed-forward step of the backbone."""

import dataclasses
import math
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, PyTree

from attnres_jax.base.errors import UserError
from attnres_jax.base.settings import Settings
from attnres_jax.config import ModelConfig
from attnres_jax.config.model import FEED_FORWARDS, MIXERS
from attnres_jax.layers.kernels.visibility import Documents
from attnres_jax.nn.kernels import Choice
from attnres_jax.nn.params import parameters
from attnres_jax.nn.stats import Stats
from attnres_jax.residuals import registry

# What a sublayer keeps of earlier tokens during generation. Each kind of sublayer chooses its own structure.
type Cache = PyTree[Array]
# Which rows of a batch count. The others are copies of those, and only make it split evenly.
type RealRows = Bool[Array, " batch"]
# The form in which each heavy part of a sublayer is computed, by the name of that part.
type Choices = dict[str, Choice]


class Span(NamedTuple):
    """Where new tokens lie in a cache, which has one slot per token.

    Prompts are padded on the left to one length, so that all rows of a batch write to the same slots.
    """

    start: Int[Array, ""]
    """The slot of the first new token."""

    padding: Int[Array, " batch"]
    """For each row, the number of slots before its text begins."""

    def positions(self, count: int) -> Int[Array, "batch count"]:
        """Returns the positions of `count` new tokens in each row's own text. They are negative in its padding."""
        slots = self.start + jnp.arange(count)
        return slots - self.padding[:, None]


class Rows(NamedTuple):
    """What is known of a batch beside its hidden states."""

    is_real: RealRows | None = None
    """It is None if the batch has no padding."""

    documents: Documents | None = None
    """It is None unless the run masks its documents."""


@dataclasses.dataclass(frozen=True)
class SublayerShape:
    """What a sublayer knows of the model around it.

    Examples:
        >>> from attnres_jax import SublayerShape
        >>> from attnres_jax.config import ModelConfig
        >>> shape = SublayerShape(ModelConfig(blocks=2, width=8, heads=2), site=3)
        >>> shape.width, shape.kind, shape.model.head_size
        (8, 'mlp', 4)
    """

    model: ModelConfig
    """The settings under `model`. `model.head_size` and `model.hidden_width` have their defaults resolved."""

    site: int
    """The sublayer's index. Mixers have the even ones."""

    init_scale: float = 1.0
    """The residual scheme's factor on the initial value, output and feed-forward weights."""

    logit_limit: float | None = None
    """That of QK-Clip, if the run uses it."""

    has_documents: bool = False
    """Whether the run masks its documents."""

    @property
    def width(self) -> int:
        """The number of channels in a hidden state."""
        return self.model.width

    @property
    def kind(self) -> str:
        """The name under which the pattern lists the sublayer."""
        return self.model.kind_at(self.site)


class Sublayer(nnx.Module):
    """A function from hidden states to hidden states. It has no input norm and no skip: the residual scheme does both.

    A subclass makes its parameters in `__init__`, with `Linear` or `declare`, and implements `__call__`. The other
    defaults suit a sublayer that treats each token on its own.

    Args:
        shape: The model around it. It is kept as `self.shape`.
        settings: An instance of `settings_class`. It is kept as `self.settings`.

    Examples:
        >>> import jax
        >>> from attnres_jax import Linear, Sublayer, register_sublayer
        >>> class Tanh(Sublayer):
        ...     def __init__(self, shape, settings):
        ...         super().__init__(shape, settings)
        ...         self.up = Linear(shape.width, shape.model.hidden_width)
        ...         self.down = Linear(shape.model.hidden_width, shape.width, axes=("hidden", "width"))
        ...
        ...     def __call__(self, x):
        ...         return self.down(jax.nn.tanh(self.up(x))), {}
        >>> register_sublayer("tanh", Tanh)
    """

    settings_class: ClassVar[type[Settings]] = Settings
    """The settings that it takes under `model.settings.NAME`. By default there are none."""

    mixes_tokens: ClassVar[bool] = False
    """Whether a token's output depends on earlier tokens. To generate, it then needs `new_cache` and `decode`. Under
    `data.mask_documents`, `__call__` must take `documents`: for each token, the number of its document in its row."""

    takes_three_inputs: ClassVar[bool] = False
    """Whether it can be given `AttentionInputs`, as some schemes give to every mixer."""

    def __init__(self, shape: SublayerShape, settings: Any) -> None:
        self.shape = shape
        self.settings = settings

    def __call__(self, x: Any) -> tuple[Float[Array, "batch time width"], Stats]:
        """Computes the output for whole sequences.

        Args:
            x: The normed input, `[batch, time, width]`.

        Returns:
            The output in the shape and dtype of `x`, and a dictionary of arrays for `after_update`. When a batch is
            taken in parts, one whose name starts with `max_` is joined by maximum, with `mean_` by mean, and any other
            by sum.
        """
        raise NotImplementedError

    def on_rows(self, x: Any, rows: Rows) -> tuple[Float[Array, "batch time width"], Stats]:
        """Is what the model calls. Override it if a stat is a sum, which must leave the batch's padding out.

        Args:
            x: As for `__call__`.
            rows: `rows.is_real` is None, or tells for each row whether it counts.
        """
        if rows.documents is None or not self.mixes_tokens:
            return self(x)
        return self(x, documents=rows.documents)  # type: ignore[call-arg]

    def new_cache(self, batch: int, slots: int, dtype: DTypeLike) -> Cache:
        """Returns an empty cache, which may be any tree of arrays.

        Args:
            batch: The number of rows.
            slots: The most tokens in a row.
            dtype: That of the activations.
        """
        return None

    def new_split_cache(self, batch: int, slots: int, dtype: DTypeLike) -> Cache:
        """Does the same for a sublayer that will be given `AttentionInputs`.

        Args:
            batch: As for `new_cache`.
            slots: Likewise.
            dtype: Likewise.
        """
        return self.new_cache(batch, slots, dtype)

    def decode(self, x: Any, cache: Cache, span: Span) -> tuple[Float[Array, "batch new width"], Cache]:
        """Continues sequences whose earlier tokens are in the cache.

        Args:
            x: The input for the new tokens. It is zero in the padding.
            cache: What `new_cache` or the last call returned.
            span: Where the new tokens lie in the cache.

        Returns:
            What `__call__` would give for the new tokens on the whole text, and the cache with them added.
        """
        output, _ = self(x)
        return output, cache

    def score_flops(self, context: int) -> float:
        """Returns the forward FLOPs per token beyond one multiply-add with each weight of a matrix or a filter.

        Unless your own class overrides this, they are counted from the matrix products of its traced program.

        Args:
            context: The tokens in a sequence.
        """
        return 0.0

    def split_flops(self) -> float:
        """Returns the forward FLOPs per token that `AttentionInputs` cost beyond one input."""
        return 0.0

    def activations(self, context: int) -> float:
        """Estimates how many numbers of the activations' dtype it holds for each token, up to its backward pass.

        Args:
            context: The tokens in a sequence.
        """
        matrices = [param for param in parameters(self).values() if param.role == "matrix" and len(param.shape) >= 2]
        return 2.0 * sum(param.active * math.prod(param.shape) / param.shape[-2] for param in matrices)

    def choose_kernels(self, platform: str, context: int) -> Choices:
        """Returns the forms that a training pass takes on a platform, for the run's record and its warnings.

        Args:
            platform: `cpu`, `gpu` or `tpu`.
            context: The tokens in a sequence.
        """
        return {}

    def after_update(self, stats: Stats, max_logit: float | None) -> None:
        """Changes the sublayer's weights in place after each optimizer step, by a rule other than the gradient.

        Args:
            stats: What `__call__` reported on that step's batch.
            max_logit: The largest attention logit that QK-Clip allows, or None if the run does not use QK-Clip.
        """


def register_sublayer(name: str, sublayer: type[Sublayer]) -> None:
    """Makes a sublayer of your own available to studies. Call it in a file that they list under `plugins`.

    Args:
        name: What `model.mixers` or `model.feed_forwards` calls it.
        sublayer: A subclass of `Sublayer`, and not an instance.

    Raises:
        UserError: The name is that of a built-in sublayer, or `sublayer` is not such a class.

    Examples:
        >>> from attnres_jax import Sublayer, register_sublayer
        >>> class Nothing(Sublayer):
        ...     def __call__(self, x):
        ...         return 0 * x, {}
        >>> register_sublayer("nothing", Nothing)
    """
    if not (isinstance(sublayer, type) and issubclass(sublayer, Sublayer)):
        raise UserError(f"The sublayer '{name}' must be a subclass of attnres_jax.Sublayer.")
    registry.register("sublayer", name, sublayer, built_in=MIXERS + FEED_FORWARDS)
