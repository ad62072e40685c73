"""Any residual scheme around a user's own Flax sublayers."""

import inspect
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
        sublayers: Modules from `[batch, time, width]` to the same shape, two for each transformer block. One may
            also return a pair, of its output and anything else.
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

    def __call__(self, x: Hidden, *args: Any, **kwargs: Any) -> Hidden | tuple[Hidden, list[Any]]:
        """Runs all sublayers.

        Args:
            x: The embedded tokens, `[batch, time, width]`.
            *args: Further arguments, such as a mask, which go to the sublayers that take any by position.
            **kwargs: Keyword arguments, each of which goes to the sublayers that take it. An `nnx.Sequential` takes
                what its first layer does.

        Returns:
            The final hidden state, with the shape of `x`. It is already normed, and ready for a head. If any
            sublayer returns a pair, so does the stack: the state, and a list with each one's second result or None.

        Raises:
            UserError: No sublayer takes one of the arguments.
        """
        width = self.residual.shape.width
        if x.ndim != 3 or x.shape[-1] != width:
            raise UserError(f"ResidualStack expects [batch, time, {width}], got {x.shape}.")

        auxiliary = {}
        unused = {*kwargs, *(["a further positional argument"] if args else [])}

        def branch(index: int, x: SublayerInput) -> tuple[Hidden, Stats]:
            inputs = tuple(x) if isinstance(x, AttentionInputs) else (x,)
            sublayer = self.sublayers[index]
            own_args, own_kwargs = _arguments_for(sublayer, len(inputs), args, kwargs)
            unused.difference_update(own_kwargs, ["a further positional argument"] if own_args else [])
            output = sublayer(*inputs, *own_args, **own_kwargs)
            if isinstance(output, tuple):
                output, auxiliary[index] = output
            return output.astype(inputs[0].dtype), {}

        # The direct loop needs no mesh of ours, and under `jax.vmap` or another sharding it behaves as any JAX code.
        with extras.in_users_model():
            hidden, _ = run_depth(self.residual, branch, x, backend="direct")
        if unused:
            raise UserError(f"No sublayer of the ResidualStack takes {', '.join(sorted(unused))}.")
        return (hidden, [auxiliary.get(index) for index in range(len(self.sublayers))]) if auxiliary else hidden


def _arguments_for(
    sublayer: Any, inputs: int, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Returns those of the further arguments that a sublayer has parameters for, beyond its inputs."""
    if isinstance(sublayer, nnx.Sequential) and sublayer.layers:
        own_args, own_kwargs = _arguments_for(sublayer.layers[0], inputs, args, kwargs)
        return own_args, own_kwargs | {name: kwargs[name] for name in kwargs.keys() & {"rngs"}}
    parameters = inspect.signature(sublayer).parameters.values()
    kinds = [parameter.kind for parameter in parameters]
    # Flax's own layers take an `out_sharding` by position, which is no place for a mask.
    by_position = [one for one in parameters if one.kind <= one.POSITIONAL_OR_KEYWORD and one.name != "out_sharding"]
    takes_args = inspect.Parameter.VAR_POSITIONAL in kinds or len(by_position) > inputs
    names = kwargs.keys() if inspect.Parameter.VAR_KEYWORD in kinds else {parameter.name for parameter in parameters}
    return args if takes_args else (), {name: value for name, value in kwargs.items() if name in names}
