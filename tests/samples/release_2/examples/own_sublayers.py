"""Your own Flax sublayers, joined by Block AttnRes. Run it: python examples/own_sublayers.py"""

import jax
import optax
from flax import nnx

from attnres_jax import ResidualStack

WIDTH = 16
rngs = nnx.Rngs(0)

# A sublayer maps [batch, time, width] to the same shape, with no norm and no skip of its own.
sublayers: list[nnx.Module] = []
for _ in range(2):
    attention = nnx.MultiHeadAttention(num_heads=2, in_features=WIDTH, decode=False, rngs=rngs)
    mlp = nnx.Sequential(nnx.Linear(WIDTH, 64, rngs=rngs), nnx.gelu, nnx.Linear(64, WIDTH, rngs=rngs))
    sublayers += [attention, mlp]

stack = ResidualStack(sublayers, WIDTH, scheme="block", sublayers_per_block=2)
optimizer = nnx.Optimizer(stack, optax.adam(1e-2), wrt=nnx.Param)


@nnx.jit
def train_step(stack: ResidualStack, optimizer: nnx.Optimizer, x: jax.Array) -> jax.Array:
    """Makes one update on a toy task, which is to negate the input, and returns the loss."""

    def loss_of(stack: ResidualStack) -> jax.Array:
        return optax.squared_error(stack(x), -x).mean()

    loss, grads = nnx.value_and_grad(loss_of)(stack)
    optimizer.update(stack, grads)
    return loss


losses = [train_step(stack, optimizer, rngs.normal((8, 10, WIDTH))) for _ in range(100)]
print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
