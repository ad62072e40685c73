"""A record of everything that passes through the depth loop, from which the diagnostics are computed."""

from typing import NamedTuple

from jaxtyping import Array, Int

from attnres_jax.model.decoder import Decoder
from attnres_jax.nn.stats import Stats
from attnres_jax.residuals.dispatch import run_depth
from attnres_jax.residuals.scheme import Hidden, Scheme, SublayerInput, three_inputs
from attnres_jax.residuals.single_state import PreNorm
from attnres_jax.residuals.stack import Branch


class Trace(NamedTuple):
    """The arrays of one forward pass, in the order of depth."""

    sources: list[Hidden]
    """The embedding, and then each sublayer's output."""

    inputs: list[Hidden]
    """What each sublayer read, and then what the head read. Of attention's three inputs, it is that of the values."""


def trace_model(model: Decoder, tokens: Int[Array, "batch time"]) -> Trace:
    """Runs a model, whose weights must be bound, and keeps what passes between its sublayers."""
    return trace_depth(model.residual, model.branch_for(tokens), model.embed(tokens))


def trace_depth(scheme: Scheme, branch: Branch, embedding: Hidden) -> Trace:
    """Does the same for any scheme and sublayers, with the direct loop."""
    sources = [embedding]
    inputs = []

    def recorded_branch(index: int, x: SublayerInput) -> tuple[Hidden, Stats]:
        output, stats = branch(index, x)
        inputs.append(three_inputs(x).value)
        sources.append(output)
        return output, stats

    head_input, _ = run_depth(scheme, recorded_branch, embedding)
    return Trace(sources, [*inputs, head_input])


def inputs_without_skips(model: Decoder, tokens: Int[Array, "batch time"]) -> list[Hidden] | None:
    """Is `Trace.inputs` where each sublayer reads only the output before it. Only PreNorm has such skips to remove."""
    scheme = model.residual
    if type(scheme) is not PreNorm:
        return None
    branch = model.branch_for(tokens)
    inputs = [scheme.norms[0](model.embed(tokens))]
    for index in range(len(model.sublayers)):
        output, _ = branch(index, inputs[-1])
        inputs.append(scheme.norms[index + 1](output))
    return inputs


def replay(sources: list[Hidden]) -> Branch:
    """Returns sublayers that give the outputs of a trace again, so that only the scheme has to run."""
    _, *outputs = sources
    return lambda index, _: (outputs[index], {})
