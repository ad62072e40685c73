"""The experiment of Dong, Cordonnier and Loukas, "Attention is not all you need" (ICML 2021), in float64.

Attention averages tokens, so a stack of pure attention drives them to one vector, and skip connections stop it. This
shows both on random networks without a causal mask, and then puts the project's real schemes around the same attention.

Each seed draws one network. Arrays hold all seeds along their first axis.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from attnres_jax.base.settings import Settings, validate
from attnres_jax.diagnostics import collapse
from attnres_jax.diagnostics.collapse import CollapseMeasures
from attnres_jax.diagnostics.trace import trace_depth
from attnres_jax.nn.params import bind, initial_value, parameters
from attnres_jax.nn.stats import Stats
from attnres_jax.records.files import Record, StoredRecord
from attnres_jax.residuals.faults import blaming
from attnres_jax.residuals.scheme import Hidden, Scheme, StackShape, SublayerInput, three_inputs

# A mode is a kind of layer. `Network.apply_layer` defines each.
MODES = ("san", "mlp", "norm", "skip", "full")
SCHEMES = ("prenorm", "postnorm", "block", "full", "mhc_lite")
# The deviation of the query and key weights, as a multiple of 1 / sqrt(width).
SCORE_GAIN = 1.6
# The factor on the MLP's output in the mode `full`.
MLP_SHARE = 0.35

type State = Float[np.ndarray, "seeds time d"]
type States = Float[np.ndarray, "depth seeds time d"]
type Layer = dict[str, Any]  # Matrices by name, each [seeds, inputs, outputs].


class Variant(NamedTuple):
    """A scheme with its settings."""

    scheme_class: type[Scheme]
    settings: Settings

    @classmethod
    def at_defaults(cls, scheme_class: type[Scheme]) -> Self:
        """Returns a scheme with its default settings, and refuses one that has none for some setting."""
        return cls(scheme_class, validate(scheme_class.settings_class, {}, prefix=("residual",)))


class Paths(Record):
    """The output of the mode `skip`, split by the number of heads on a path. Lists are by that length, from 0."""

    relative_residual: list[float]
    """The relative residual of the sum of the paths of each length."""

    norm: list[float]
    """The norm of that sum, relative to the output's."""

    sum_error: float
    """How far the sum of all paths is from the output, relative to its largest entry. It should be rounding."""


class CollapseResult(StoredRecord):
    """The result of `attnres collapse`. Its measures are medians over the seeds."""

    FILE: ClassVar[str] = "collapse.json"

    seeds: int
    """The number of networks that were drawn."""

    relative_residual: dict[str, list[float]]
    """By mode. This and the next three are the fields of `CollapseMeasures`."""

    mean_cosine: dict[str, list[float]]
    """By mode."""

    singular_ratio: dict[str, list[float]]
    """By mode."""

    exponent: dict[str, list[float | None]]
    """By mode."""

    cosine_maps: dict[str, dict[str, list[list[float]]]]
    """The cosine between every two tokens of the first seed, by mode, and then by the number of layers passed."""

    paths: Paths
    """Which paths through the network with skips keep the tokens apart."""

    schemes: dict[str, CollapseMeasures]
    """The same measures under each of the project's schemes, with attention as the only sublayer."""

    def by_mode(self) -> dict[str, CollapseMeasures]:
        """Returns the modes' measures in the same form as `schemes`."""
        return {
            mode: CollapseMeasures(
                relative_residual=self.relative_residual[mode],
                mean_cosine=self.mean_cosine[mode],
                singular_ratio=self.singular_ratio[mode],
                exponent=self.exponent[mode],
            )
            for mode in self.relative_residual
        }


@dataclasses.dataclass(frozen=True)
class Network:
    """Random input tokens and random weights, which every mode and every scheme shares."""

    tokens: State
    layers: list[Layer]
    heads: int

    @classmethod
    def draw(cls, seeds: int, layers: int, time: int = 24, width: int = 64, heads: int = 8) -> Self:
        """Draws a network for each seed. That of one seed does not depend on how many seeds there are."""
        generators = [np.random.default_rng(seed) for seed in range(seeds)]

        def normal(rows: int, columns: int, std: float) -> np.ndarray:
            return np.stack([std * generator.normal(size=(rows, columns)) for generator in generators])

        def matrix(inputs: int, outputs: int, gain: float = 1.0) -> np.ndarray:
            return normal(inputs, outputs, gain * inputs**-0.5)

        def layer() -> Layer:
            return {
                "query": matrix(width, width, SCORE_GAIN),
                "key": matrix(width, width, SCORE_GAIN),
                "value": matrix(width, width),
                "output": matrix(width, width),
                "up": matrix(width, 4 * width),
                "down": matrix(4 * width, width),
            }

        tokens = normal(time, width, 1.0)
        return cls(tokens, [layer() for _ in range(layers)], heads)

    def maps(self, layer: Layer, x: Any, key_input: Any = None) -> Any:
        """Returns a layer's attention weights, `[seeds, heads, time, time]`.

        `x` is a state in NumPy or in JAX. The keys are made from it too, unless they have an input of their own.
        """
        query = self._split_heads(x @ layer["query"])
        key = self._split_heads((x if key_input is None else key_input) @ layer["key"])
        scores = query @ key.mT / query.shape[-1] ** 0.5
        numpy_or_jax = x.__array_namespace__()
        terms = numpy_or_jax.exp(scores - scores.max(axis=-1, keepdims=True))
        return terms / terms.sum(axis=-1, keepdims=True)

    def attend(self, layer: Layer, x: Any, maps: Any = None) -> Any:
        """Returns the output of a layer's attention. With `maps` given, it is linear in `x`."""
        if maps is None:
            maps = self.maps(layer, x)
        mixed = maps @ self._split_heads(x @ layer["value"])
        return mixed.swapaxes(1, 2).reshape(x.shape) @ layer["output"]

    def apply_layer(self, mode: str, layer: Layer, x: State) -> State:
        """Returns the state after one layer of the given mode."""
        attended = self.attend(layer, x)
        match mode:
            case "san":  # A self-attention network, with nothing else.
                return attended
            case "mlp":
                return attended + _mlp(layer, attended)
            case "norm":
                return _layer_norm(attended)
            case "skip":
                return x + attended
            case "full":
                x = _layer_norm(x + attended)
                return _layer_norm(x + MLP_SHARE * _mlp(layer, x))
        raise ValueError(f"unknown mode {mode!r}")

    def states(self, mode: str) -> States:
        """Returns the tokens, and then the state after each layer."""
        states = [self.tokens]
        for layer in self.layers:
            states.append(self.apply_layer(mode, layer, states[-1]))
        return np.stack(states)

    def by_path_length(self) -> Float[np.ndarray, "length seeds time d"]:
        """Returns the output of the mode `skip` as a sum over paths, which take the skip or one head in each layer.

        Term k sums the paths through k heads. There are (heads + 1)^layers paths, so they are summed as they go.
        """
        terms = [self.tokens]
        nothing = np.zeros_like(self.tokens)
        layer_inputs = self.states("skip")[:-1]
        for layer, x in zip(self.layers, layer_inputs, strict=True):
            maps = self.maps(layer, x)
            # The skip keeps a path's length, and a head adds one to it.
            through_skip = [*terms, nothing]
            through_head = [nothing, *(self.attend(layer, term, maps) for term in terms)]
            terms = [skipped + attended for skipped, attended in zip(through_skip, through_head, strict=True)]
        return np.stack(terms)

    def build(self, variant: Variant) -> Scheme:
        """Returns a scheme of this network's width and depth, with no weights yet."""
        shape = StackShape(width=self.tokens.shape[-1], sublayers=len(self.layers), eps=1e-12)
        return variant.scheme_class(shape, variant.settings)

    def scheme_states(self, scheme: Scheme, query_std: float = 0.0) -> States:
        """Returns what each layer and the head would see, with a scheme around attention alone.

        Args:
            scheme: What `build` returned. It gets its initial weights.
            query_std: The deviation of the noise that is added to its depth queries.
        """
        # The factor is on both the value and the output weights.
        output_scale = type(scheme).branch_init_scale(scheme.shape) ** 2

        @jax.jit
        def inputs(weights: dict[str, Array], layers: list[Layer], tokens: Hidden) -> Array:
            def branch(index: int, x: SublayerInput) -> tuple[Hidden, Stats]:
                ways = three_inputs(x)
                maps = self.maps(layers[index], ways.query, ways.key)
                return output_scale * self.attend(layers[index], ways.value, maps), {}

            trace = trace_depth(bind(scheme, weights), branch, tokens)
            return jnp.stack(trace.inputs)

        weights = _initial_weights(scheme, query_std)
        with jax.enable_x64(True):
            return np.asarray(inputs(weights, self.layers, self.tokens))

    def _split_heads(self, x: Any) -> Any:
        """Turns `[seeds, time, d]` into `[seeds, heads, time, head size]`."""
        return x.reshape(*x.shape[:2], self.heads, -1).swapaxes(1, 2)


def run(seeds: int, layers: int, variants: Mapping[str, Variant]) -> CollapseResult:
    """Runs the whole experiment.

    Args:
        seeds: How many networks to draw.
        layers: The depth of each.
        variants: The schemes to measure beside the modes, by the name to report them under.
    """
    network = Network.draw(seeds, layers)
    states = {mode: network.states(mode) for mode in MODES}
    measured = {mode: collapse.measures(states[mode]) for mode in MODES}
    return CollapseResult(
        seeds=seeds,
        relative_residual={mode: measured[mode].relative_residual for mode in MODES},
        mean_cosine={mode: measured[mode].mean_cosine for mode in MODES},
        singular_ratio={mode: measured[mode].singular_ratio for mode in MODES},
        exponent={mode: measured[mode].exponent for mode in MODES},
        cosine_maps={mode: _cosine_maps(states[mode]) for mode in MODES},
        paths=_measure_paths(network, output=states["skip"][-1]),
        schemes=_measure_schemes(network, variants),
    )


def _cosine_maps(states: States) -> dict[str, list[list[float]]]:
    """Returns the first seed's maps at the start, after 2 and 4 layers, and at the end."""
    layers = len(states) - 1
    depths = sorted({0, min(2, layers), min(4, layers), layers})
    return {str(depth): collapse.cosine_map(states[depth, 0]).round(4).tolist() for depth in depths}


def _measure_paths(network: Network, output: State) -> Paths:
    terms = network.by_path_length()
    relative_norms = np.linalg.norm(terms, axis=(2, 3)) / np.linalg.norm(output, axis=(1, 2))
    sum_error = np.abs(terms.sum(axis=0) - output).max() / np.abs(output).max()
    return Paths(
        relative_residual=np.median(collapse.relative_residual(terms), axis=1).tolist(),
        norm=np.median(relative_norms, axis=1).tolist(),
        sum_error=float(sum_error),
    )


def _measure_schemes(network: Network, variants: Mapping[str, Variant]) -> dict[str, CollapseMeasures]:
    # Zero queries make AttnRes the same as PreNorm. Scores of deviation 1 stand in for what training does.
    query_std = network.tokens.shape[-1] ** -0.5
    at_start = {}
    with_random_queries = {}
    for name, variant in variants.items():
        with blaming(variant.scheme_class):
            scheme = network.build(variant)
            at_start[name] = collapse.measures(network.scheme_states(scheme))
            if any(param.role == "query" for param in parameters(scheme).values()):
                states = network.scheme_states(scheme, query_std)
                with_random_queries[f"{name}, random queries"] = collapse.measures(states)
    return at_start | with_random_queries


def _initial_weights(scheme: Scheme, query_std: float) -> dict[str, np.ndarray]:
    """Returns a scheme's initial weights in float64, with noise on its queries."""
    random = np.random.default_rng(0)
    weights = {}
    for path, param in parameters(scheme).items():
        initial = np.asarray(initial_value(path, param, 0), np.float64)
        std = query_std if param.role == "query" else 0.0
        weights[path] = initial + std * random.normal(size=param.shape)
    return weights


def _mlp(layer: Layer, x: State) -> State:
    return np.maximum(x @ layer["up"], 0) @ layer["down"]


def _layer_norm(x: State) -> State:
    """It has no gain and no bias."""
    return (x - x.mean(axis=-1, keepdims=True)) / x.std(axis=-1, keepdims=True)
