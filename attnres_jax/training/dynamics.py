"""The magnitudes by sublayer that a run logs, as side results of the two steps that it compiles anyway."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from attnres_jax.nn.norm import widen
from attnres_jax.nn.params import Weights
from attnres_jax.nn.stats import Stats
from attnres_jax.records.metrics import MAGNITUDES
from attnres_jax.residuals.scheme import Scheme
from attnres_jax.residuals.stack import Site

# The training step gives this one of `MAGNITUDES`, and the evaluation step the others.
GRADIENT = "sublayer_grad_norm"


def observe(scheme: Scheme, index: int, site: Site) -> Stats:
    """Measures one sublayer. Its hidden state is what the scheme calls so of the carry after it, or else its output."""
    states = list(scheme.report_state(site.after))
    magnitudes = {"hidden_rms": _rms(states or [site.output]), "output_rms": _rms([site.output])}
    reported = scheme.report_weights(index, site.memo)
    if reported is not None:
        depth_weights = reported.weights
        shares = depth_weights / depth_weights.sum(axis=0)  # Sigmoid weights do not sum to 1.
        magnitudes["depth_entropy"] = jax.scipy.special.entr(shares).sum(axis=0).mean()
    return magnitudes


def by_sublayer(stats: list[Stats]) -> dict[str, Float[Array, " sublayers"]]:
    """Picks what `observe` measured out of the sublayers' stats, as one array for each magnitude."""
    measured = [name for name in MAGNITUDES if all(name in sublayer_stats for sublayer_stats in stats)]
    return {name: jnp.stack([sublayer_stats[name] for sublayer_stats in stats]) for name in measured}


def over_devices(magnitudes: Stats, mesh_axes: tuple[str, ...]) -> Stats:
    """Inside a `shard_map`, joins what `by_sublayer` found on each device's rows."""
    return {
        name: jnp.sqrt(jax.lax.pmean(own**2, mesh_axes)) if name.endswith("_rms") else jax.lax.pmean(own, mesh_axes)
        for name, own in magnitudes.items()
    }


def gradient_norms(grads: Weights, sublayers: int) -> Float[Array, " sublayers"]:
    """Returns the norm of the gradient of each sublayer's own weights, before clipping."""
    norms = []
    for index in range(sublayers):
        own_grads = [grad for path, grad in grads.items() if path.startswith(f"sublayers.{index}.")]
        norms.append(optax.tree.norm(own_grads))
    return jnp.stack(norms)


def _rms(arrays: list[Array]) -> Float[Array, ""]:
    """Returns the root mean square over several arrays of one shape."""
    mean_squares = [jnp.mean(jnp.square(widen(array))) for array in arrays]
    return jnp.sqrt(sum(mean_squares) / len(arrays))
