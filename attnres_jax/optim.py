"""The optimiser and the learning-rate schedule."""

import math
from collections.abc import Mapping

import optax
from flax import nnx

from attnres_jax.config import OptimizerConfig

_DECAYED_ROLES = ("matrix", "embedding", "head", "filter")


def learning_rate(config: OptimizerConfig, step: int, steps: int) -> float:
    """The rate of update number `step`, from 1 to `steps`: linear warm-up, then a cosine to `final_lr`."""
    warmup = round(config.warmup * steps)
    if step <= warmup:
        return config.lr * step / warmup
    remaining = (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
    return config.lr * (config.final_lr + (1 - config.final_lr) * remaining)


def make_optimizer(config: OptimizerConfig, params: Mapping[str, nnx.Param]) -> optax.GradientTransformation:
    """Updates for a learning rate of 1.

    The step multiplies them by the scheduled rate. As that is an argument and not a constant, runs that
    differ only in rate or length share one compiled program.
    """
    decayed = {path: param.role in _DECAYED_ROLES for path, param in params.items()}
    adamw = optax.adamw(1.0, config.b1, config.b2, config.eps, weight_decay=config.weight_decay, mask=decayed)
    return optax.chain(optax.clip_by_global_norm(config.clip), adamw)
