"""The training step and random keys, for a scheme that wants them."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from attnres_jax.base.errors import UserError
from attnres_jax.nn.params import Shape, declare
from attnres_jax.residuals import extras

# Parameters are float32, which holds every whole number up to this one.
MAX_STEPS = 2**24


class Clock(nnx.Module):
    """Tells a scheme the training step, and gives it random keys. Make one in `__init__`: `self.clock = Clock()`.

    The step and the seed are parameters that the optimizer leaves alone. So they are saved with the weights: a resumed
    run draws what it would have drawn anyway, and a loaded model knows the step at which it was saved.

    Examples:
        A scheme whose outputs fade in over the first 100 steps:

        >>> import jax.numpy as jnp
        >>> from attnres_jax import Clock, PreNorm, Settings, StackShape
        >>> class FadeIn(PreNorm):
        ...     def __init__(self, shape, settings):
        ...         super().__init__(shape, settings)
        ...         self.clock = Clock()
        ...
        ...     def write(self, index, carry, output, memo):
        ...         share = jnp.minimum(self.clock.step / 100, 1.0)
        ...         return (carry + share * output).astype(carry.dtype)
        >>> scheme = FadeIn(StackShape(width=8, sublayers=4, eps=1e-6), Settings())
    """

    def __init__(self) -> None:
        self.updates = declare((), 0.0, "state", active=0.0)
        self.seed = declare((2,), _draw_seed, "state", active=0.0)

    @property
    def step(self) -> Int[Array, ""]:
        """The number of updates that the weights have had. It is a traced array, so branch on it with `jnp.where`."""
        return self.updates[...].astype(jnp.int32)

    def key(self, index: int) -> PRNGKeyArray:
        """Returns a random key that follows from the run's seed, the step and `index`. Split it for several draws.

        Args:
            index: Usually the site.

        Raises:
            UserError: The pass is not a training pass.
        """
        if not extras.is_training():
            raise UserError(
                "Clock.key is for training only, as a validation loss must not be random. "
                "Call it under `if self.is_training():`."
            )
        of_the_run = jax.random.wrap_key_data(self.seed[...].astype(jnp.uint32), impl="threefry2x32")
        of_the_step = jax.random.fold_in(of_the_run, self.step)
        return jax.random.fold_in(of_the_step, index)


def clocks_of(module: nnx.Module) -> list[Clock]:
    return [node for _, node in nnx.iter_modules(module) if isinstance(node, Clock)]


def _draw_seed(key: PRNGKeyArray, shape: Shape) -> Float[Array, " words"]:
    return jax.random.randint(key, shape, 0, MAX_STEPS).astype(jnp.float32)
