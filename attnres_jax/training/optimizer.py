"""The optimizer and the learning-rate schedule, as `OptimizerConfig` sets them.

A parameter's declared role decides its `Rule`, and the parameters of one rule share an Optax transformation.
"""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, NamedTuple

import jax
import optax
from flax import nnx
from jaxtyping import Array, Float

from attnres_jax.base.errors import UserError
from attnres_jax.base.settings import Settings
from attnres_jax.config import OptimizerConfig, RunConfig
from attnres_jax.config.optimizer import OPTIMIZERS
from attnres_jax.nn.params import ROLES, Role
from attnres_jax.residuals import registry
from attnres_jax.training.mup import Scaling

# The RMS of Muon's update at which it can share a learning rate with AdamW (Moonlight, arXiv 2502.16982).
MUON_RMS = 0.2
# These equal Optax's defaults. They are spelled out so that a change there cannot change our results.
MUON_MOMENTUM = 0.95
MUON_EPS = 1e-8
NEWTON_SCHULZ_STEPS = 5
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
# The names of the groups that a plugin's optimizer trains start like this.
PLUGIN = "plugin_"


class Rule(NamedTuple):
    """How one group of parameters is trained."""

    group: str
    """The group's name. Checkpoints store it, so it must not change."""

    optimizer: Literal["adamw", "muon", "plugin"] | None
    """None leaves the parameters as they are."""

    weight_decay: float = 0.0
    lr_scale: float = 1.0


class Recipe(NamedTuple):
    """A plugin's optimizer, as `register_optimizer` describes it."""

    build: Callable[[Any], optax.GradientTransformation]
    roles: frozenset[str]
    settings_class: type[Settings]
    scales_like: str


def register_optimizer(
    name: str,
    build: Callable[[Any], optax.GradientTransformation],
    *,
    roles: Collection[str] = ("matrix",),
    settings_class: type[Settings] = Settings,
    scales_like: Literal["adamw", "muon"] = "adamw",
) -> None:
    """Makes an optimizer of your own available to studies. Call it in a file that they list under `plugins`.

    It gets gradients that are already clipped. Its updates are multiplied by the scheduled rate, and
    `optimizer.weight_decay` is added as it is for AdamW.

    Args:
        name: What `optimizer.name` calls it.
        build: Takes an instance of `settings_class`. Returns an Optax optimizer without weight decay. Its learning
            rate is a factor on `optimizer.lr`: 1, unless another gives its updates the size of AdamW's.
        roles: The roles, as `declare` explains them, of the parameters that it trains. The others keep their rules.
        settings_class: The settings that it takes under `optimizer.settings`.
        scales_like: Whose factors its rate takes under `optimizer.base_width`.

    Raises:
        UserError: The name is that of a built-in optimizer, or another argument is not of the kind described.

    Examples:
        >>> import optax
        >>> from attnres_jax import register_optimizer
        >>> register_optimizer("rmsprop", lambda settings: optax.rmsprop(1.0), roles=["matrix", "head"])
    """
    trainable = [role for role in ROLES if role != "state"]
    if not callable(build):
        raise UserError(
            f"The optimizer '{name}' needs a function that builds it, as in lambda settings: optax.sgd(1.0)."
        )
    if not roles or not set(roles) <= set(trainable):
        raise UserError(f"The optimizer '{name}' needs a list of roles among {', '.join(trainable)}; got {roles!r}.")
    if not (isinstance(settings_class, type) and issubclass(settings_class, Settings)):
        raise UserError(f"The settings_class of the optimizer '{name}' must be a subclass of attnres_jax.Settings.")
    if scales_like not in OPTIMIZERS:
        raise UserError(f"The optimizer '{name}' must scale like adamw or muon; got {scales_like!r}.")
    registry.register("optimizer", name, Recipe(build, frozenset(roles), settings_class, scales_like), OPTIMIZERS)


def rule_for(role: Role, config: RunConfig) -> Rule:
    """Returns how a parameter is trained. That follows from the role it was declared with, never from its shape."""
    rule = _built_in_rule(role, config.optimizer)
    if config.own_optimizer is not None and role in config.own_optimizer[0].roles:
        return rule._replace(group=f"{PLUGIN}{rule.group}", optimizer="plugin")
    return rule


def _built_in_rule(role: Role, config: OptimizerConfig) -> Rule:
    if role == "state":
        return Rule("frozen", None)
    if role == "query":
        return Rule("queries", config.queries.name, config.queries.weight_decay, config.queries.lr_scale)
    if role == "matrix" and config.name == "muon":
        return Rule("muon", "muon", config.weight_decay)
    # Moonlight decays the gains of norms; the usual AdamW recipe does not.
    if role == "scalar" or (role == "gain" and config.name != "muon"):
        return Rule("undecayed", "adamw")
    return Rule("adamw", "adamw", config.weight_decay)


def learning_rate(config: OptimizerConfig, step: int, steps: int) -> float:
    """Returns the rate of update number `step`, which counts from 1 to `steps`.

    The rate rises linearly to `config.lr`, and ends at `config.final_lr` times that.
    """
    warmup_steps = config.steps_of_warmup(steps)
    if step <= warmup_steps:
        return config.lr * step / warmup_steps
    # `height` falls from 1 at the peak to 0 at the last step.
    if config.schedule == "cosine":
        height = (1 + math.cos(math.pi * (step - warmup_steps) / (steps - warmup_steps))) / 2
    else:
        cooldown_steps = config.steps_of_cooldown(steps)
        height = min((steps - step) / cooldown_steps, 1.0) if cooldown_steps else 1.0
    return config.lr * (config.final_lr + (1 - config.final_lr) * height)


def make_optimizer(
    config: RunConfig, params: Mapping[str, nnx.Param], scalings: Mapping[str, Scaling] | None = None
) -> optax.GradientTransformation:
    """Builds the transformation from gradients to updates, for a learning rate of 1.

    The training step multiplies the updates by their group's scheduled rate, which includes the rule's `lr_scale`.

    Args:
        config: The run's settings.
        params: The declared parameters by path.
        scalings: Their factors under `base_width`, from `width_scalings`. By default nothing is scaled.
    """
    rules = {path: rule_for(param.role, config) for path, param in params.items()}
    group_of_path = {path: rule.group for path, rule in rules.items()}
    transformations = {rule.group: _transformation(rule, config, scalings or {}) for rule in rules.values()}
    clipping = optax.clip_by_global_norm(config.optimizer.clip)
    return optax.chain(clipping, optax.partition(transformations, group_of_path))


def _transformation(rule: Rule, config: RunConfig, scalings: Mapping[str, Scaling]) -> optax.GradientTransformation:
    match rule.optimizer:
        case "adamw":
            direction = optax.scale_by_adam(config.optimizer.b1, config.optimizer.b2, config.optimizer.eps)
            factors = {path: scaling.adamw for path, scaling in scalings.items()}
        case "muon":
            direction = _muon_direction()
            factors = {path: scaling.muon for path, scaling in scalings.items()}
        case "plugin":
            assert config.own_optimizer is not None
            recipe, settings = config.own_optimizer
            # Its updates point downhill already. Turning them by a schedule also gives a stateless one a state to save.
            direction = optax.chain(recipe.build(settings), optax.scale_by_schedule(lambda _: -1.0))
            factors = {path: getattr(scaling, recipe.scales_like) for path, scaling in scalings.items()}
        case None:
            return optax.set_to_zero()
    # The decay comes after the factors, so that a weight shrinks by the same share in a step at every width.
    return optax.chain(
        direction,
        _scale_by_path(factors),
        optax.add_decayed_weights(rule.weight_decay),
        optax.scale(-1.0),
    )


def _scale_by_path(factors: Mapping[str, float]) -> optax.GradientTransformation:
    def scale(keys: jax.tree_util.KeyPath, update: Array) -> Array:
        factor = factors.get(keys[-1].key, 1.0)
        return update if factor == 1 else factor * update

    return optax.stateless(lambda updates, _: jax.tree.map_with_path(scale, updates))


def _muon_direction() -> optax.GradientTransformation:
    # The last two axes are the matrix, so stacked experts are orthogonalised one by one.
    matrix_axes = optax.contrib.MuonDimensionNumbers(reduction_axis=-2, output_axis=-1)
    orthogonalised_momentum = optax.contrib.scale_by_muon(
        ns_coeffs=NEWTON_SCHULZ_COEFFICIENTS,
        ns_steps=NEWTON_SCHULZ_STEPS,
        beta=MUON_MOMENTUM,
        eps=MUON_EPS,
        nesterov=True,
        weight_dimension_numbers=lambda tree: jax.tree.map(lambda _: matrix_axes, tree),
    )
    return optax.chain(orthogonalised_momentum, optax.stateless_with_tree_map(lambda update, _: _to_muon_rms(update)))


def _to_muon_rms(update: Float[Array, "*stack rows columns"]) -> Float[Array, "*stack rows columns"]:
    """Rescales an orthogonal matrix, whose RMS is one over the root of its longer side."""
    longer_side = max(update.shape[-2:])
    return update * MUON_RMS * math.sqrt(longer_side)
