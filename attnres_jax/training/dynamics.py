"""Magnitudes by sublayer, as side results of the programs that training compiles anyway."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from attnres_jax.nn.norm import widen
from attnres_jax.nn.params import Weights
from attnres_jax.nn.stats import Stats
from attnres_jax.residuals.attnres import BlockAttnRes
from attnres_jax.residuals.scheme import Scheme
from attnres_jax.residuals.stack import Site

FORWARD = ("hidden_rms", "output_rms", "depth_entropy")
GRADIENT = "sublayer_grad_norm"


def observe(scheme: Scheme, index: int, site: Site) -> Stats:
    """The hidden state is the carry after the sublayer: for AttnRes, its block's sum so far."""
    states = [leaf for leaf in jax.tree.leaves(site.after) if leaf.shape == site.output.shape]
    found = {"hidden_rms": _rms(states or [site.output]), "output_rms": _rms([site.output])}
    if isinstance(scheme, BlockAttnRes):
        shares = site.memo / site.memo.sum(axis=0)  # Sigmoid weights do not sum to 1.
        found["depth_entropy"] = jax.scipy.special.entr(shares).sum(axis=0).mean()
    return found


def by_sublayer(stats: list[Stats]) -> dict[str, Float[Array, " sublayers"]]:
    return {key: jnp.stack([own[key] for own in stats]) for key in FORWARD if key in stats[0]}


def gradient_norms(grads: Weights, sublayers: int) -> Float[Array, " sublayers"]:
    """Of each sublayer's own weights, before clipping."""
    own = ([grad for path, grad in grads.items() if path.startswith(f"sublayers.{i}.")] for i in range(sublayers))
    return jnp.stack([optax.tree.norm(group) for group in own])


def _rms(arrays: list[Array]) -> Float[Array, ""]:
    return jnp.sqrt(sum(jnp.mean(jnp.square(widen(array))) for array in arrays) / len(arrays))
