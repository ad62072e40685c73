"""The optimiser and the learning-rate schedule."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import optax
from flax import nnx

from attnres_jax.config import OptimizerConfig
from attnres_jax.nn.params import Role

MUON_RMS = 0.2  # Moonlight's scale, at which Muon and AdamW can share a learning rate.


class Rule(NamedTuple):
    group: str  # Checkpoints store this name.
    optimizer: str | None
    weight_decay: float = 0.0
    lr_scale: float = 1.0


def rule(role: Role, config: OptimizerConfig) -> Rule:
    """How a parameter is trained, from the role that it was declared with and never from its shape."""
    if role == "state":
        return Rule("frozen", None)
    if role == "query":
        return Rule("queries", config.queries.name, config.queries.weight_decay, config.queries.lr_scale)
    if role == "matrix" and config.name == "muon":
        return Rule("muon", "muon", config.weight_decay)
    # Moonlight decays the gains of norms; the usual AdamW recipe does not.
    if role == "scalar" or (role == "gain" and config.name == "adamw"):
        return Rule("undecayed", "adamw")
    return Rule("adamw", "adamw", config.weight_decay)


def learning_rate(config: OptimizerConfig, step: int, steps: int) -> float:
    """The rate of update number `step`, from 1 to `steps`. It ends at `final_lr` times the peak."""
    warmup = round(config.warmup * steps)
    if step <= warmup:
        return config.lr * step / warmup
    if config.schedule == "cosine":
        remaining = (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
    else:
        cooldown = round(config.cooldown * steps)
        remaining = min((steps - step) / cooldown, 1.0) if cooldown else 1.0
    return config.lr * (config.final_lr + (1 - config.final_lr) * remaining)


def make_optimizer(config: OptimizerConfig, params: Mapping[str, nnx.Param]) -> optax.GradientTransformation:
    """Updates for a learning rate of 1.

    The step multiplies them by the scheduled rate. As that is an argument and not a constant, runs that
    differ only in rate or length share one compiled program.
    """
    rules = {path: rule(param.role, config) for path, param in params.items()}
    transforms = {rule.group: _transform(rule, config) for rule in rules.values()}
    groups = {path: rule.group for path, rule in rules.items()}
    return optax.chain(optax.clip_by_global_norm(config.clip), optax.partition(transforms, groups))


def _transform(rule: Rule, config: OptimizerConfig) -> optax.GradientTransformation:
    if rule.optimizer is None:
        return optax.set_to_zero()
    if rule.optimizer == "adamw":
        return optax.adamw(rule.lr_scale, config.b1, config.b2, config.eps, weight_decay=rule.weight_decay)
    # The last two axes are the matrix; stacked experts are orthogonalised one by one.
    axes = optax.contrib.MuonDimensionNumbers(reduction_axis=-2, output_axis=-1)
    return optax.chain(
        optax.contrib.scale_by_muon(weight_dimension_numbers=lambda tree: jax.tree.map(lambda _: axes, tree)),
        optax.stateless_with_tree_map(lambda update, _: update * MUON_RMS * math.sqrt(max(update.shape[-2:]))),
        optax.add_decayed_weights(rule.weight_decay),
        optax.scale(-rule.lr_scale),
    )
