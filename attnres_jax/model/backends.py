"""Which implementations a run really computes with, so that no fallback to a slower one goes unnoticed."""

from typing import NamedTuple

from attnres_jax.config import RunConfig
from attnres_jax.layers.kernels import flash
from attnres_jax.model.decoder import Decoder
from attnres_jax.residuals.dispatch import resolve_backend
from attnres_jax.residuals.two_phase import loop as two_phase


class Backends(NamedTuple):
    """The implementations of one run on one platform."""

    names: dict[str, str]
    """Those of `attention`, of `depth` mixing and, if it has any, of its `experts`."""

    fallbacks: list[str]
    """A sentence for each place where an accelerator has to do without its kernel."""


def backends_of(config: RunConfig, model: Decoder, platform: str) -> Backends:
    """Returns what a training step of `model` takes on a platform such as `tpu`."""
    attention = flash.choose(platform, attention_problem(config), in_pipeline=config.mesh.stage > 1)
    names = {
        "attention": attention.name,
        "depth": resolve_backend(model.residual, config.model.depth_backend, platform),
    }
    if config.model.backbone == "kimi_linear" and config.model.blocks > 1:
        names["experts"] = "ragged" if platform == "tpu" else "tiled"
    fallbacks = [f"Attention runs without its kernel, as {attention.obstacle}."] if attention.obstacle else []
    is_edited = two_phase.is_plain(model.residual) and not two_phase.applies_to(model.residual)
    if is_edited and config.model.depth_backend != "direct":
        fallbacks.append("AttnRes takes the slower direct loop, as its code has been edited.")
    return Backends(names, fallbacks)


def attention_problem(config: RunConfig) -> flash.Problem:
    """Returns the shapes of a run's softmax attention. In MLA a key has half as many shared channels again."""
    size = config.model.head_size
    key_size = size if config.model.backbone == "dense" else size + size // 2
    return flash.Problem(config.data.context, key_size, size, config.model.dtype)
