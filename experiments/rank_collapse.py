"""The experiment of Dong, Cordonnier and Loukas, "Attention is not all you need" (ICML 2021), in float64.

Random networks without a causal mask, a draw per seed. Arrays hold all seeds along their first axis.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from attnres_jax import records
from attnres_jax.diagnostics import collapse
from attnres_jax.diagnostics.trace import trace_depth
from attnres_jax.nn.params import bind, initial_value, parameters
from attnres_jax.residuals import registry
from attnres_jax.residuals.scheme import StackShape

MODES = ("san", "mlp", "norm", "skip", "full")
SCHEMES = ("prenorm", "postnorm", "block", "full", "mhc_lite")
SCORE_GAIN = 1.6
MLP_SHARE = 0.35

type State = Float[np.ndarray, "seeds time d"]
type Layer = dict[str, Float[np.ndarray, "seeds inputs outputs"]]


@dataclasses.dataclass(frozen=True)
class Network:
    tokens: State
    layers: list[Layer]
    heads: int

    @classmethod
    def draw(cls, seeds: int, layers: int, time: int = 24, width: int = 64, heads: int = 8) -> "Network":
        generators = [np.random.default_rng(seed) for seed in range(seeds)]

        def normal(rows: int, columns: int, std: float) -> np.ndarray:
            return np.stack([std * generator.normal(size=(rows, columns)) for generator in generators])

        def layer() -> Layer:
            gains = {"query": SCORE_GAIN, "key": SCORE_GAIN, "value": 1.0, "output": 1.0}
            square = {name: normal(width, width, gain * width**-0.5) for name, gain in gains.items()}
            return square | {
                "up": normal(width, 4 * width, width**-0.5),
                "down": normal(4 * width, width, (4 * width) ** -0.5),
            }

        return cls(normal(time, width, 1.0), [layer() for _ in range(layers)], heads)

    def maps(self, layer: Layer, x: Any) -> Float[np.ndarray, "seeds heads time time"]:
        query, key = self._split(x @ layer["query"]), self._split(x @ layer["key"])
        scores = query @ key.mT / query.shape[-1] ** 0.5
        weights = x.__array_namespace__().exp(scores - scores.max(axis=-1, keepdims=True))
        return weights / weights.sum(axis=-1, keepdims=True)

    def attend(self, layer: Layer, x: Any, maps: Any = None) -> State:
        """With `maps` given, it is linear in x."""
        mixed = (self.maps(layer, x) if maps is None else maps) @ self._split(x @ layer["value"])
        return mixed.swapaxes(1, 2).reshape(x.shape) @ layer["output"]

    def states(self, mode: str) -> Float[np.ndarray, "depth seeds time d"]:
        states = [self.tokens]
        for layer in self.layers:
            x = self.attend(layer, states[-1]) + (states[-1] if mode in ("skip", "full") else 0)
            x = _layer_norm(x) if mode in ("norm", "full") else x
            if mode in ("mlp", "full"):
                change = np.maximum(x @ layer["up"], 0) @ layer["down"]
                x = x + change if mode == "mlp" else _layer_norm(x + MLP_SHARE * change)
            states.append(x)
        return np.stack(states)

    def by_path_length(self) -> Float[np.ndarray, "length seeds time d"]:
        """The `skip` network's output as a sum over paths, which take the skip or one head in each layer.

        Term k sums the paths through k heads. There are (heads + 1)^layers paths, so they are summed as they go.
        """
        terms = [self.tokens]
        for layer, state in zip(self.layers, self.states("skip"), strict=False):
            maps, nothing = self.maps(layer, state), np.zeros_like(state)
            longer = [self.attend(layer, term, maps) for term in terms]
            terms = [skipped + taken for skipped, taken in zip([*terms, nothing], [nothing, *longer], strict=True)]
        return np.stack(terms)

    def scheme_states(self, name: str, query_std: float = 0.0) -> Float[np.ndarray, "depth seeds time d"]:
        """What each layer and the head would see, with the project's real scheme around attention alone."""
        kind, shape = registry.find(name), StackShape(self.tokens.shape[-1], len(self.layers), 1e-12)
        scheme, random = kind(shape, kind.settings_class()), np.random.default_rng(0)
        weights = {
            path: np.asarray(initial_value(path, param, 0), np.float64)
            + (param.role == "query") * query_std * random.normal(size=param.shape)
            for path, param in parameters(scheme).items()
        }
        scale = kind.branch_init_scale(shape) ** 2  # On the value and on the output weights.

        def inputs(weights: Any, layers: list[Layer], tokens: Any) -> jax.Array:
            return jnp.stack(
                trace_depth(
                    bind(scheme, weights), lambda i, x: (scale * jnp.asarray(self.attend(layers[i], x)), {}), tokens
                ).inputs
            )

        with jax.enable_x64(True):
            return np.asarray(jax.jit(inputs)(weights, self.layers, self.tokens))

    def _split(self, x: Any) -> Float[np.ndarray, "seeds heads time size"]:
        return x.reshape(*x.shape[:2], self.heads, -1).swapaxes(1, 2)


def run(seeds: int, layers: int, schemes: Sequence[str]) -> records.Record:
    """Medians over seeds. The cosine maps are those of the first seed."""
    for name in schemes:
        registry.find(name)
    network = Network.draw(seeds, layers)
    states = {mode: network.states(mode) for mode in MODES}
    measured = {mode: collapse.measures(states[mode]) for mode in MODES}
    shown = sorted({0, min(2, layers), min(4, layers), layers})
    terms, output = network.by_path_length(), states["skip"][-1]
    real = {name: network.scheme_states(name) for name in schemes}
    # Zero queries make AttnRes the same as PreNorm. Scores of deviation 1 stand in for what training does.
    width = network.tokens.shape[-1]
    real |= {
        f"{name}, random queries": network.scheme_states(name, width**-0.5)
        for name in schemes
        if name in ("block", "full")
    }
    return {
        "seeds": seeds,
        **{key: {mode: measured[mode][key] for mode in MODES} for key in measured["san"]},
        "cosine_maps": {
            mode: {str(at): collapse.cosine_map(states[mode][at, 0]).round(4).tolist() for at in shown}
            for mode in MODES
        },
        "paths": {
            "relative_residual": np.median(collapse.relative_residual(terms), axis=1).tolist(),
            "norm": np.median(
                np.linalg.norm(terms, axis=(2, 3)) / np.linalg.norm(output, axis=(1, 2)), axis=1
            ).tolist(),
            "sum_error": float(np.abs(terms.sum(axis=0) - output).max() / np.abs(output).max()),
        },
        "schemes": {name: collapse.measures(found) for name, found in real.items()},
    }


def _layer_norm(x: State) -> State:
    return (x - x.mean(axis=-1, keepdims=True)) / x.std(axis=-1, keepdims=True)
