"""Any residual scheme around a user's own Flax sublayers."""

from collections.abc import Sequence
from typing import Any

from flax import nnx

from attnres_jax.base.errors import UserError
from attnres_jax.base.settings import validate
from attnres_jax.nn.params import initialize
from attnres_jax.nn.stats import Stats
from attnres_jax.residuals import registry
from attnres_jax.residuals.evaluation import run_depth
from attnres_jax.residuals.scheme import Hidden, StackShape


class ResidualStack(nnx.Module):
    """Joins `sublayers` by a scheme. It applies all norms, the final one too; sublayers have none and no skip.

    Args:
        sublayers: Modules from `[batch, time, width]` to the same shape; two per transformer block.
        scheme: A built-in or registered name.
        seed: For the scheme's own random weights, if it has any.
        **settings: The scheme's settings, such as `sublayers_per_block=4`.
    """

    def __init__(
        self,
        sublayers: Sequence[nnx.Module],
        width: int,
        scheme: str = "block",
        *,
        seed: int = 0,
        eps: float = 1e-6,
        **settings: Any,
    ) -> None:
        self.sublayers = nnx.List(sublayers)
        if not self.sublayers:
            raise UserError("ResidualStack needs at least one sublayer.")
        kind, shape = registry.find(scheme), StackShape(width, len(self.sublayers), eps)
        self.residual = initialize(kind(shape, validate(kind.settings_class, settings)), seed)

    def __call__(self, x: Hidden, *args: Any, **kwargs: Any) -> Hidden:
        """Further arguments, such as a mask, go to every sublayer."""
        if x.ndim != 3 or x.shape[-1] != self.residual.shape.width:
            raise UserError(f"ResidualStack expects [batch, time, {self.residual.shape.width}], got {x.shape}.")

        def branch(index: int, x: Hidden) -> tuple[Hidden, Stats]:
            return self.sublayers[index](x, *args, **kwargs).astype(x.dtype), {}

        # The direct loop needs no mesh of ours, and under `jax.vmap` or another sharding it behaves as any JAX code.
        return run_depth(self.residual, branch, x)[0]
