"""Any residual scheme around a user's own Flax sublayers."""

from collections.abc import Sequence
from typing import Any

from flax import nnx

from attnres_jax.base.errors import UserError
from attnres_jax.base.settings import validate
from attnres_jax.nn.params import initialize
from attnres_jax.nn.stats import Stats
from attnres_jax.residuals import extras, registry
from attnres_jax.residuals.clock import clocks_of
from attnres_jax.residuals.dispatch import run_depth
from attnres_jax.residuals.scheme import AttentionInputs, Hidden, Scheme, StackShape, SublayerInput


class ResidualStack(nnx.Module):
    """A Flax NNX module that joins your sublayers by a residual scheme.

    It applies all norms, the final one too, so a sublayer should have no norm and no skip of its own. It does not
    touch your weights: under `deepnorm`, scale their initial values yourself. Under a scheme that returns
    `AttentionInputs`, such as `muddformer`, an even sublayer is called with the query's, key's and value's inputs.

    The training loop is yours too. So for the scheme no pass is a training pass, and one that adds a loss, has a
    `Clock` or overrides `after_update` is refused.

    Args:
        sublayers: Modules from `[batch, time, width]` to the same shape, two for each transformer block.
        width: The number of channels.
        scheme: The name of a built-in scheme, or one given to `register_scheme`.
        seed: The seed of the scheme's own random weights, if it has any.
        eps: What every RMSNorm adds to the mean square.
        **settings: The scheme's settings, such as `sublayers_per_block=4`.

    Raises:
        UserError: There are no sublayers, or the scheme or one of the settings is unknown or invalid.

    Examples:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> from attnres_jax import ResidualStack
        >>> sublayers = [nnx.Linear(8, 8, rngs=nnx.Rngs(seed)) for seed in range(4)]
        >>> stack = ResidualStack(sublayers, width=8, scheme="block", sublayers_per_block=2)
        >>> stack(jnp.ones((2, 5, 8))).shape
        (2, 5, 8)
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
        scheme_class = registry.find(scheme)
        shape = StackShape(width, len(self.sublayers), eps)
        declared = scheme_class(shape, validate(scheme_class.settings_class, settings))
        if clocks_of(declared) or scheme_class.after_update is not Scheme.after_update:
            raise UserError(f"ResidualStack cannot run '{scheme}', whose state only our training step would update.")
        self.residual = initialize(declared, seed)

    def __call__(self, x: Hidden, *args: Any, **kwargs: Any) -> Hidden:
        """Runs all sublayers.

        Args:
            x: The embedded tokens, `[batch, time, width]`.
            *args: Further arguments, such as a mask, which go to every sublayer.
            **kwargs: Keyword arguments, which also go to every sublayer.

        Returns:
            The final hidden state, with the shape of `x`. It is already normed, and ready for a head.
        """
        width = self.residual.shape.width
        if x.ndim != 3 or x.shape[-1] != width:
            raise UserError(f"ResidualStack expects [batch, time, {width}], got {x.shape}.")

        def branch(index: int, x: SublayerInput) -> tuple[Hidden, Stats]:
            inputs = tuple(x) if isinstance(x, AttentionInputs) else (x,)
            output = self.sublayers[index](*inputs, *args, **kwargs)
            return output.astype(inputs[0].dtype), {}

        # The direct loop needs no mesh of ours, and under `jax.vmap` or another sharding it behaves as any JAX code.
        with extras.in_users_model():
            hidden, _ = run_depth(self.residual, branch, x, backend="direct")
        return hidden
