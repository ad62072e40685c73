"""Whether what a site reads for one token depends on other tokens.

The sources of some tokens are changed, and every site must then read the same as before at the others. Depending on
later tokens or on other rows is a *leak*: the model sees what it is to predict, and its loss means nothing. Depending
on earlier tokens does no harm in training, but decoding shows a scheme one token at a time.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool

from attnres_jax.contract.harness import Harness, Sources, Values
from attnres_jax.contract.report import Finding, SourceLine, failure, warning
from attnres_jax.contract.source_lines import TracedFunction

# The axes of `Sources`.
_BATCH = 1
_TIME = 2
# Relative to a token's largest entry. A scheme that keeps the contract gives 0, or rounding at the most.
_TOLERANCE = 1e-5
_DECODING_TOLERANCE = 1e-3
_PER_TOKEN = "Treat each token on its own: sum, shift and normalise only along the channels or the depth."


class _Change(NamedTuple):
    """Which tokens get other sources."""

    axis: int
    is_changed: Bool[np.ndarray, " length"]

    def apply(self, sources: Sources) -> Sources:
        """Returns the changed sources. All new tokens lean one way, so that a mean over many of them moves too."""
        lean = 2 * np.random.default_rng(2).standard_normal(sources.shape[-1], np.float32)
        other_axes = tuple(axis for axis in range(sources.ndim) if axis != self.axis)
        along_axis = np.expand_dims(self.is_changed, other_axes)
        return np.where(along_axis, lean - sources, sources)

    def opposite(self) -> "_Change":
        """Returns the change of all the other tokens."""
        return _Change(self.axis, ~self.is_changed)


def across_time(harness: Harness) -> Iterator[Finding]:
    """Looks for a dependence on later tokens."""
    _, time, _ = harness.hidden_shape
    # Pooling over a window shows only if the cut lies inside that window.
    cuts = sorted({cut for cut in (1, 2, 3, time // 2, time // 2 + 1, time - 1) if 0 < cut < time})
    changes = [_Change(_TIME, np.arange(time) >= cut) for cut in cuts]
    if place := _find_dependence(harness, changes):
        yield failure(place, f"It reads later tokens, so the model would see what it is to predict. {_PER_TOKEN}")


def across_batch(harness: Harness) -> Iterator[Finding]:
    batch, _, _ = harness.hidden_shape
    changes = [_Change(_BATCH, np.arange(batch) != kept) for kept in sorted({0, batch - 1})]
    if place := _find_dependence(harness, changes):
        yield failure(
            place, f"It reads other rows of the batch, so a loss would depend on its neighbours. {_PER_TOKEN}"
        )


def on_earlier_tokens(harness: Harness) -> Iterator[Finding]:
    """Looks for a dependence on earlier tokens. It compiles nothing that `across_time` has not."""
    if place := _find_earlier(harness):
        yield warning(place, f"It reads earlier tokens. It can train, but would generate wrongly. {_PER_TOKEN}")


def decoding(harness: Harness) -> Iterator[Finding]:
    """Compares the sites' inputs for one token at a time, as in decoding, with those for whole sequences."""
    whole = harness.site_inputs(training=False)
    one_token = harness.site_inputs(training=False, time=1)
    _, time, _ = harness.hidden_shape
    for weights in harness.draws:
        by_token = [one_token(weights, token) for token in np.split(harness.sources, time, axis=_TIME)]
        decoded = jax.tree.map(lambda *tokens: np.concatenate(tokens, axis=1), *by_token)
        pairs = zip(jax.tree.leaves(whole(weights, harness.sources)), jax.tree.leaves(decoded), strict=True)
        if any(_differs(expected, found, _DECODING_TOLERANCE).any() for expected, found in pairs):
            yield failure(
                _find_earlier(harness) or harness.source.definition("read"),
                "Decoding, which shows the scheme one token at a time, differs from the full pass. Use neither other "
                "tokens, nor a token's position, nor the sequence's length, nor random numbers from outside JAX.",
            )
            return


def _find_earlier(harness: Harness) -> SourceLine | None:
    _, time, _ = harness.hidden_shape
    return _find_dependence(harness, [_Change(_TIME, np.arange(time) < cut) for cut in (time // 2, time - 1)])


def _find_dependence(harness: Harness, changes: Sequence[_Change]) -> SourceLine | None:
    """Returns the line at which one of the changes first reaches a token that it left alone, if any does."""
    evaluation = harness.site_inputs(training=False)
    training = harness.site_inputs(training=True)
    for program in [evaluation] if training.is_same_as(evaluation) else [evaluation, training]:
        for weights in harness.draws:
            before = jax.tree.leaves(program(weights, harness.sources))
            for change in changes:
                after = jax.tree.leaves(program(weights, change.apply(harness.sources)))
                for position, pair in enumerate(zip(before, after, strict=True)):
                    if _reaches_kept_tokens(_differs(*pair), change.axis - 1, change):
                        return _locate(harness, program, weights, change, position) or harness.source.definition("read")
    return None


def _differs(first: np.ndarray, second: np.ndarray, tolerance: float = _TOLERANCE) -> Bool[np.ndarray, "..."]:
    """Compares two arrays by entry. What is not finite counts as equal, as other checks deal with that."""
    first = np.atleast_1d(first).astype(np.float32)
    with np.errstate(invalid="ignore", over="ignore"):
        scale = np.abs(first).max(axis=-1, keepdims=True, initial=0)
        return (np.abs(first - second) > tolerance * scale) & np.isfinite(second)


def _reaches_kept_tokens(differs: Bool[np.ndarray, "..."], axis: int, change: _Change) -> bool:
    return bool(np.compress(~change.is_changed, differs, axis).any())


def _locate(
    harness: Harness, program: TracedFunction, weights: Values, change: _Change, result: int
) -> SourceLine | None:
    """Returns the line of the first operation behind one result that mixes tokens."""
    all_sources = (harness.sources, change.apply(harness.sources), change.opposite().apply(harness.sources))
    passes = [program.steps(result, weights, sources) for sources in all_sources]
    for (equation, before), (_, after), (_, after_opposite) in zip(*passes, strict=True):
        differs = _differs(before, after)
        # A scheme may put its axes in any order, so the axis of the change is known only by its length.
        axes = [axis for axis, length in enumerate(before.shape) if length == len(change.is_changed)]
        if axes:
            mixes_tokens = all(_reaches_kept_tokens(differs, axis, change) for axis in axes)
        else:
            mixes_tokens = bool((differs & _differs(before, after_opposite)).any())
        if mixes_tokens:
            return harness.source.of_equation(equation)
    return None
