"""Which implementations a run really computes with, so that no fallback to a slower one goes unnoticed."""

from typing import NamedTuple

from attnres_jax.layers.sublayer import Choices
from attnres_jax.model.decoder import Decoder
from attnres_jax.residuals.dispatch import choose_backend

_TITLES = {"attention": "Attention", "depth": "AttnRes", "experts": "The experts' matmul", "delta_rule": "KDA"}


class Backends(NamedTuple):
    """The implementations of one run on one platform."""

    names: dict[str, str]
    """Those of `depth` mixing and, as far as the model has them, of `attention`, `experts` and `delta_rule`."""

    fallbacks: list[str]
    """A sentence for each place where a faster form cannot be used."""


def backends_of(model: Decoder, platform: str) -> Backends:
    """Returns what a training step of `model` takes on a platform such as `tpu`. If that is attached, it is tried."""
    found: list[Choices] = [sublayer.choose_kernels(platform, model.context) for sublayer in model.sublayers]
    found.append({"depth": choose_backend(model.residual, model.config.depth_backend, platform)})
    names: dict[str, str] = {}
    fallbacks = []
    for part, choice in dict.fromkeys(pair for choices in found for pair in choices.items()):
        names[part] = f"{names[part]}, {choice.name}" if names.get(part, choice.name) != choice.name else choice.name
        if choice.obstacle:
            fallbacks.append(f"{_TITLES[part]} takes a slower form ({choice.name}), as {choice.obstacle}.")
    return Backends(names, fallbacks)
