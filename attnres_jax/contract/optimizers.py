"""The contract of an optimizer: a state that a checkpoint can hold, and updates that go downhill at a rate of 1."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from attnres_jax.config import RunConfig
from attnres_jax.contract.report import Finding, SourceLine, failure, warning
from attnres_jax.model.decoder import Decoder
from attnres_jax.nn.params import parameters

_VOCAB_SIZE = 32
_LONGEST_SIDE = 16
_STEPS = 5
# With gradients of about 1, an optimizer at a rate of 1 moves a weight by far more than this.
_LEAST_UPDATE = 0.02


class OptimizerChecks:
    """A run's optimizer, on a small array for each kind of parameter that it trains. Each public method is a check."""

    def __init__(self, config: RunConfig) -> None:
        assert config.own_optimizer is not None
        self._config = config
        self._recipe, self._settings = config.own_optimizer

    def state(self) -> Iterator[Finding]:
        if not self._weights:
            roles = ", ".join(sorted(self._recipe.roles))
            yield failure(self._place(), f"This model has no parameter with its roles ({roles}).")
            return
        before = jax.eval_shape(self._optimizer.init, self._weights)
        _, after = jax.eval_shape(self._optimizer.update, self._weights, before, self._weights)
        if _form(before) != _form(after):
            yield failure(self._place(), "An update changes the structure, the shapes or the dtypes of its state.")
        elif any(
            jnp.issubdtype(array.dtype, jax.dtypes.prng_key) or not array.size for array in jax.tree.leaves(after)
        ):
            yield failure(self._place(), "Its state has a typed random key or an empty array, which cannot be saved.")

    def descent(self) -> Iterator[Finding]:
        """The gradient is the same in each step, so the steps together must go against it."""
        if not self._weights:
            return
        grads = {
            path: np.sign(weight) * np.random.default_rng(1).uniform(0.5, 1.5, weight.shape)
            for path, weight in self._weights.items()
        }
        moved = self._sum_of_updates(grads, self._weights)
        if not all(np.isfinite(update).all() for update in moved.values()):
            yield failure(self._place(), "Its updates are not finite.")
        elif optax.tree.vdot(moved, grads) >= 0:
            advice = "Return a whole optimizer, such as optax.lion(1.0), and not optax.scale_by_lion()."
            yield failure(self._place(), f"Its updates do not go downhill. {advice}")
        elif max(np.abs(update).max() for update in moved.values()) < _LEAST_UPDATE * _STEPS:
            yield warning(self._place(), "Its updates are small. Build it with a rate of 1, as optimizer.lr scales it.")

    def decay(self) -> Iterator[Finding]:
        moved = self._sum_of_updates(optax.tree.zeros_like(self._weights), self._weights)
        if any(np.abs(update).max() > 0 for update in moved.values()):
            advice = "Set its own weight decay to 0, as optimizer.weight_decay comes on top."
            yield warning(self._place(), f"It moves weights that have no gradient. {advice}")

    @functools.cached_property
    def _optimizer(self) -> optax.GradientTransformation:
        return self._recipe.build(self._settings)

    @functools.cached_property
    def _weights(self) -> dict[str, np.ndarray]:
        params = parameters(Decoder(self._config, _VOCAB_SIZE))
        by_kind = {(one.role, len(one.shape)): path for path, one in params.items() if one.role in self._recipe.roles}
        random = np.random.default_rng(0)
        shapes = {path: np.minimum(params[path].shape, _LONGEST_SIDE).astype(int) for path in by_kind.values()}
        return {path: random.standard_normal(tuple(shape), np.float32) for path, shape in shapes.items()}

    def _sum_of_updates(self, grads: Any, weights: Any) -> dict[str, np.ndarray]:
        update = jax.jit(self._optimizer.update)
        state = self._optimizer.init(weights)
        total = optax.tree.zeros_like(weights)
        for _ in range(_STEPS):
            updates, state = update(grads, state, weights)
            total = optax.tree.add(total, updates)
        return jax.device_get(total)

    def _place(self) -> SourceLine:
        code = getattr(self._recipe.build, "__code__", None)
        file = code.co_filename if code else next(iter(self._config.plugins), "")
        return SourceLine(member=code.co_name if code else "build", file=file, line=code.co_firstlineno if code else 1)


def _form(state: Any) -> Any:
    return jax.tree.structure(state), [(array.shape, array.dtype) for array in jax.tree.leaves(state)]
