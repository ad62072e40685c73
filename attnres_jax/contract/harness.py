"""A scheme on the test harness: in the real depth loop, between stand-in sublayers, and with random parameters.

The backbone is left out, as it takes far longer to compile than any scheme. A stand-in treats each token on its own,
so whatever passes between tokens has passed through the scheme.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Float

from attnres_jax.config import RunConfig
from attnres_jax.contract.source_lines import SchemeSource, TracedFunction
from attnres_jax.model.decoder import Decoder
from attnres_jax.nn.params import Weights, bind, initial_value, parameters
from attnres_jax.nn.stats import Stats
from attnres_jax.residuals.clock import Clock
from attnres_jax.residuals.dispatch import run_depth
from attnres_jax.residuals.scheme import Hidden, SublayerInput

# The embedding, and then an output for each sublayer.
type Sources = Float[Any, "sources batch time width"]
type Values = dict[str, np.ndarray]

_NO_VOCABULARY = 1


class Draws(NamedTuple):
    """Several values for a scheme's parameters. At the initial ones, a gate that starts at 0 hides all behind it."""

    initial: Values
    """Those that training starts from."""

    near: Values
    """Random ones that keep the sign of each initial value and do not exceed it, so that roots and logarithms work."""

    free: Values
    """Random ones that owe nothing to the initial values. They may well make the scheme's results infinite."""

    mirrored: Values
    """The opposite of those, which open a gate that they leave shut."""


# The step that a scheme's clock shows in each of the draws.
_STEPS = (0, 100, 10_000, 10_000_000)


class Harness:
    """The scheme of a run's settings, at that run's width and depth, with its batch and context.

    Raises:
        UserError: The scheme cannot be built.
    """

    def __init__(self, config: RunConfig) -> None:
        self.config = config
        self.scheme = Decoder(config, _NO_VOCABULARY).residual
        self.source = SchemeSource(type(self.scheme))
        self.params = parameters(self.scheme)
        self.abstract_weights = {path: param.get_value() for path, param in self.params.items()}
        self.sublayers = config.model.sublayers
        self.hidden_shape = (config.train.batch, config.data.context, config.model.width)
        self._programs: dict[tuple[Any, ...], TracedFunction] = {}

    def resized(self, *, batch: int | None = None, context: int | None = None, **model: int) -> "Harness":
        """Returns the same scheme with another batch, another context, or other settings of the model."""
        config = self.config
        sections = {
            "train": config.train.model_copy(update={"batch": batch or config.train.batch}),
            "data": config.data.model_copy(update={"context": context or config.data.context}),
            "model": config.model.model_copy(update=model),
        }
        return Harness(config.model_copy(update=sections))

    @functools.cached_property
    def draws(self) -> Draws:
        """The values of the parameters that the checks try."""
        random = np.random.default_rng(0)
        by_path = {path: draw(path, param, random) for path, param in self.params.items()}
        for keys, module in nnx.iter_modules(self.scheme):
            if isinstance(module, Clock):
                prefix = ".".join(str(key) for key in keys)
                by_path[f"{prefix}.updates"] = [np.asarray(step, np.float32) for step in _STEPS]
                by_path[f"{prefix}.seed"] = [np.abs(words) for words in by_path[f"{prefix}.seed"]]
        return Draws(*({path: values[which] for path, values in by_path.items()} for which in range(len(_STEPS))))

    @functools.cached_property
    def sources(self) -> Sources:
        """A random embedding and random outputs."""
        return np.random.default_rng(1).standard_normal((self.sublayers + 1, *self.hidden_shape), np.float32)

    def site_inputs(self, training: bool, time: int | None = None) -> TracedFunction:
        """Returns the function from weights and `Sources` to what each site reads, the read-out last.

        The sublayers give those outputs whatever they read, so that rounding cannot grow from one to the next.

        Args:
            training: Whether it is a training pass.
            time: The tokens in a sequence, by default the context. With 1, the pass is a step of decoding.
        """
        batch, context, width = self.hidden_shape
        backend = "one_token" if time == 1 else "auto"

        def run(weights: Weights, sources: Sources) -> list[SublayerInput]:
            embedding, *outputs = jnp.unstack(sources)

            def branch(index: int, x: SublayerInput) -> tuple[Hidden, Stats]:
                inputs.append(x)
                return outputs[index], {}

            inputs: list[SublayerInput] = []
            hidden, _ = run_depth(bind(self.scheme, weights), branch, embedding, backend=backend, training=training)
            return [*inputs, hidden]

        if (training, time) not in self._programs:
            sources = jax.ShapeDtypeStruct((self.sublayers + 1, batch, time or context, width), jnp.float32)
            self._programs[training, time] = TracedFunction(run, self.abstract_weights, sources)
        return self._programs[training, time]


def draw(path: str, param: nnx.Param, random: np.random.Generator) -> list[np.ndarray]:
    """Returns one parameter's values, in the order of `Draws`."""
    initial = np.asarray(initial_value(f"residual.{path}", param, seed=0))
    is_summed_over = param.role in ("matrix", "filter", "query") and initial.ndim > 0
    scale = max(initial.shape[-2:]) ** -0.5 if is_summed_over else 0.5
    noise = scale * random.standard_normal(initial.shape, np.float32)

    # State is often a running mean of squares.
    in_place_of_zeros = np.abs(noise) if param.role == "state" else noise
    near = np.where(initial == 0, in_place_of_zeros, initial * random.uniform(0.5, 1, initial.shape))
    centre = 1.0 if param.role == "gain" else 0.0
    return [np.asarray(values, np.float32) for values in (initial, near, centre + noise, centre - noise)]
