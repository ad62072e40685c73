"""From the pattern in a run's settings to its sublayers, and the refusal of a sublayer that does not suit the run."""

import inspect
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from attnres_jax.base.errors import UserError
from attnres_jax.base.settings import Settings
from attnres_jax.config import RunConfig
from attnres_jax.layers.attention import Attention
from attnres_jax.layers.kda import KDA
from attnres_jax.layers.mla import MLA
from attnres_jax.layers.mlp import SwiGLU
from attnres_jax.layers.moe import MoE
from attnres_jax.layers.sublayer import Sublayer, SublayerShape
from attnres_jax.nn.params import bind, parameters
from attnres_jax.residuals.faults import blaming, is_users
from attnres_jax.residuals.scheme import Scheme
from attnres_jax.residuals.tracing import FLOPS_PER_MULTIPLY_ADD, count_flops, on_some_mesh, split_sites

BUILT_IN: dict[str, type[Sublayer]] = {
    "attention": Attention,
    "window": Attention,
    "mla": MLA,
    "kda": KDA,
    "mlp": SwiGLU,
    "moe": MoE,
}


def build_sublayers(config: RunConfig, init_scale: float) -> list[Sublayer]:
    """Returns the backbone's sublayers in order. `init_scale` is the scheme's factor on their initial weights."""
    sublayers = []
    for site, kind in enumerate(config.model.kinds):
        sublayer_class, settings = (BUILT_IN[kind], Settings()) if kind in BUILT_IN else config.own_sublayer(kind)
        shape = SublayerShape(config.model, site, init_scale, config.optimizer.qk_clip, config.data.mask_documents)
        with blaming(sublayer_class, "sublayer"):
            sublayer = sublayer_class(shape, settings)
        if kind not in BUILT_IN:
            _check_own(sublayer, shape)
        sublayers.append(sublayer)
    return sublayers


def check_declared(module: nnx.Module, name: str) -> None:
    """Refuses a plain `nnx.Param`, as it has no role for the optimizer and no initializer."""
    for path, param in parameters(module).items():
        if not param.has_metadata("role"):
            raise UserError(f"The {name} must make '{path}' with attnres_jax.declare.")


def check_inputs(sublayers: Sequence[Sublayer], scheme: Scheme, context: int) -> None:
    """Refuses a mixer that takes one input, if the scheme would give it three."""
    for site in range(0, len(sublayers), 2):
        if not sublayers[site].takes_three_inputs and site in split_sites(scheme, context):
            raise UserError(
                f"The scheme gives each mixer three inputs, and the sublayer '{sublayers[site].shape.kind}' takes "
                "one. Let it take AttentionInputs, and set its takes_three_inputs."
            )


def check_can_decode(sublayers: Sequence[Sublayer]) -> None:
    """Refuses to generate with a sublayer that would forget the earlier tokens."""
    for sublayer in sublayers:
        if sublayer.mixes_tokens and type(sublayer).decode is Sublayer.decode:
            raise UserError(f"The sublayer '{sublayer.shape.kind}' cannot generate. Give it new_cache and decode.")


def takes_documents(sublayer: Sublayer) -> bool:
    """Tells whether a sublayer can keep inside a document."""
    return not sublayer.mixes_tokens or "documents" in inspect.signature(sublayer.__call__).parameters


def score_flops(sublayer: Sublayer, context: int) -> float:
    """Returns `Sublayer.score_flops`. A user's class that does not state them is charged for all that it multiplies."""
    sublayer_class = type(sublayer)
    with blaming(sublayer_class, "sublayer"), on_some_mesh():
        if not is_users(sublayer_class) or "score_flops" in vars(sublayer_class):
            return float(sublayer.score_flops(context))
        params = parameters(sublayer)
        weights = {path: param.get_value() for path, param in params.items()}
        x = jax.ShapeDtypeStruct((1, context, sublayer.shape.width), jnp.float32)
        program = jax.make_jaxpr(lambda weights, x: bind(sublayer, weights)(x))(weights, x)
    multiplied = [param for param in params.values() if param.role in ("matrix", "filter")]
    of_weights = FLOPS_PER_MULTIPLY_ADD * sum(param.active * math.prod(param.shape) for param in multiplied)
    return max(count_flops(program.jaxpr, elementwise=False) / context - of_weights, 0.0)


def _check_own(sublayer: Sublayer, shape: SublayerShape) -> None:
    name = f"sublayer '{shape.kind}'"
    check_declared(sublayer, name)
    if getattr(sublayer, "shape", None) is not shape:
        raise UserError(f"The {name} must begin its __init__ with super().__init__(shape, settings).")
    if shape.has_documents and not takes_documents(sublayer):
        raise UserError(f"data.mask_documents: the {name} mixes tokens, so its __call__ must take `documents`.")
