"""The contract of a sublayer: its shapes, what a token may depend on, its gradients and its decoding."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from attnres_jax.config import RunConfig
from attnres_jax.contract.harness import draw
from attnres_jax.contract.report import Finding, SourceLine, failure, warning
from attnres_jax.layers.sublayer import Rows, Span, Sublayer
from attnres_jax.model.pattern import build_sublayers, score_flops, takes_documents
from attnres_jax.nn.params import Weights, bind, parameters

_BATCH = 3
_TIME = 19
_TOLERANCE = 1e-5
_DECODING_TOLERANCE = 1e-3

type Hidden = Float[Any, "batch time width"]


class SublayerChecks:
    """The first sublayer of one kind in a run's pattern, with random parameters. Each public method is a check."""

    def __init__(self, config: RunConfig, kind: str) -> None:
        self._config = config
        self._kind = kind
        self._x = np.random.default_rng(0).standard_normal((_BATCH, _TIME, config.model.width), np.float32)

    def shapes(self) -> Iterator[Finding]:
        for dtype in dict.fromkeys(("float32", "bfloat16")):
            x = jax.ShapeDtypeStruct(self._x.shape, dtype)
            found = jax.eval_shape(lambda weights, x: bind(self._sublayer, weights)(x), self._weights, x)
            if not (isinstance(found, tuple) and len(found) == 2 and isinstance(found[1], dict)):
                yield failure(self._place(), "It must return the output and a dictionary, as in `return output, {}`.")
                return
            if (found[0].shape, found[0].dtype) != (x.shape, x.dtype):
                given = f"Given {dtype}{list(x.shape)} it returns {found[0].dtype}{list(found[0].shape)}."
                is_fatal = found[0].shape != x.shape or dtype == self._config.model.dtype
                yield (failure if is_fatal else warning)(self._place(), f"{given} Keep the shape and the dtype of x.")

    def time(self) -> Iterator[Finding]:
        places = np.arange(_TIME)
        if any(self._reaches_others((places >= cut)[None]) for cut in (1, 2, 3, _TIME // 2, _TIME - 1)):
            yield failure(self._place(), "It reads later tokens, so the model would see what it is to predict.")
        elif not self._sublayer.mixes_tokens and self._reaches_others((places < _TIME // 2)[None]):
            yield failure(self._place(), "It reads earlier tokens. Say so with `mixes_tokens = True` in its class.")

    def batch(self) -> Iterator[Finding]:
        if any(self._reaches_others((np.arange(_BATCH) != kept)[:, None]) for kept in (0, _BATCH - 1)):
            yield failure(self._place(), "It reads other rows of the batch, so a loss would depend on its neighbours.")

    def documents(self) -> Iterator[Finding]:
        documents = np.tile(np.arange(_TIME) // 7, (_BATCH, 1))
        if takes_documents(self._sublayer) and self._reaches_others(documents == 1, documents):
            yield failure(self._place(), "It takes `documents`, but one document changes the output for another.")

    def flops(self) -> Iterator[Finding]:
        flops = score_flops(self._sublayer, self._config.data.context)
        if not 0 <= flops < np.inf:
            yield failure(self._place("score_flops"), f"It returns {flops}. Delete it to have the FLOPs counted.")

    def gradients(self) -> Iterator[Finding]:
        gradient = jax.jit(jax.grad(lambda weights: jnp.sin(self._output(weights, self._x, None)).sum()))(self._weights)
        for path, param in parameters(self._sublayer).items():
            if not np.isfinite(gradient[path]).all():
                yield failure(self._place(), f"The gradient of '{path}' is not finite.")
            elif param.role != "state" and not np.any(gradient[path]):
                yield warning(self._place(), f"'{path}' gets no gradient, but counts as a parameter.")

    def decoding(self) -> Iterator[Finding]:
        """The first row has padding, as a short prompt does. Some tokens come at once, and then one at a time."""
        sublayer = bind(self._sublayer, self._weights)
        if sublayer.mixes_tokens and type(sublayer).decode is Sublayer.decode:
            yield warning(self._place(), "It has no new_cache and decode, so its models train but cannot generate.")
            return
        padding, prompt = 2, _TIME - 3
        x = self._x.copy()
        x[0] = np.roll(x[0], padding, axis=0)
        x[0, :padding] = 0
        cache = sublayer.new_cache(_BATCH, _TIME, jnp.float32)
        decode = jax.jit(lambda *arguments: sublayer.decode(*arguments))
        outputs = []
        for start, end in [(0, prompt), *((token, token + 1) for token in range(prompt, _TIME))]:
            output, cache = decode(x[:, start:end], cache, Span(jnp.int32(start), jnp.array([padding, 0, 0])))
            outputs.append(output)
        decoded = np.concatenate(outputs, axis=1)
        decoded[0] = np.roll(decoded[0], -padding, axis=0)
        expected = self._output(self._weights, self._x, None)
        if _differs(expected, decoded, _DECODING_TOLERANCE)[:, :-padding].any():
            yield failure(self._place("decode"), "Decoding gives other outputs than __call__ on the whole sequence.")

    @functools.cached_property
    def _sublayer(self) -> Sublayer:
        return build_sublayers(self._config, init_scale=1.0)[self._config.model.kinds.index(self._kind)]

    @functools.cached_property
    def _weights(self) -> Weights:
        """Random ones, since a gate that starts at 0 would hide all behind it."""
        random = np.random.default_rng(0)
        return {path: jnp.asarray(draw(path, param, random)[1]) for path, param in parameters(self._sublayer).items()}

    @functools.cached_property
    def _output(self) -> Any:
        def output(weights: Weights, x: Hidden, documents: Any) -> Hidden:
            return bind(self._sublayer, weights).on_rows(x, Rows(documents=documents))[0]

        return jax.jit(output)

    def _reaches_others(self, is_changed: Bool[np.ndarray, "#batch #time"], documents: Any = None) -> bool:
        """Tells whether changing some tokens changes the output of any other."""
        changed = np.where(is_changed[..., None], 2 * self._x[0, 0] - self._x, self._x)
        before, after = (self._output(self._weights, x, documents) for x in (self._x, changed))
        return bool((_differs(before, after, _TOLERANCE) & ~is_changed).any())

    def _place(self, member: str = "__call__") -> SourceLine:
        code = getattr(type(self._sublayer), member).__code__
        return SourceLine(member=member, file=code.co_filename, line=code.co_firstlineno)


def _differs(first: Hidden, second: Hidden, tolerance: float) -> Bool[np.ndarray, "batch time"]:
    first, second = np.asarray(first, np.float32), np.asarray(second, np.float32)
    return np.abs(first - second).max(axis=-1) > tolerance * np.abs(first).max()
