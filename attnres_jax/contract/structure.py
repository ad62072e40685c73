"""The checks that need no numbers: they build the scheme, or trace it."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from attnres_jax.base.errors import UserError
from attnres_jax.contract.harness import Harness
from attnres_jax.contract.report import Finding, failure, warning
from attnres_jax.nn.params import Weights, bind
from attnres_jax.nn.stats import Stats
from attnres_jax.residuals import tracing
from attnres_jax.residuals.dispatch import run_depth
from attnres_jax.residuals.scheme import AttentionInputs, Carry, Entry, Hidden, Scheme, SourceWeights, SublayerInput
from attnres_jax.training import dynamics

# FLOPs are compared at this multiple of the width, where work on single numbers, such as a softmax's, hardly counts.
_FLOPS_WIDENING = 32
_FLOPS_TOLERANCE = 0.1
# One scaling of the state at each site may go uncounted, like the norm beside it. This is its FLOPs for each channel.
_FREE_FLOPS = 2


class BrokenError(Exception):
    """Ends a check at a finding after which the scheme cannot run on."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(str(finding))
        self.finding = finding


def attributes(harness: Harness) -> Iterator[Finding]:
    """Looks at what the scheme holds: arrays that are not declared, an unnamed state, changes that would be lost."""
    for keys, node in nnx.iter_graph(harness.scheme):
        value = node.get_raw_value() if isinstance(node, nnx.Variable) else node
        if isinstance(value, jax.Array | np.ndarray) and jnp.issubdtype(value.dtype, jnp.floating):
            path = ".".join(str(key) for key in keys)
            yield warning(
                harness.source.assignment(path),
                f"'{path}' is an array that is not declared, so it never learns and is not saved. "
                'Make it with declare(shape, init, role). If it is meant to be constant, give it the role "state".',
            )

    yield from _unnamed_state(harness)

    context = harness.config.data.context
    found = tracing.trace_scheme(harness.scheme, context)
    changed = [*found.written_in_pass, *found.lost_after_update]
    try:
        tracing.check_trainable(harness.scheme, context, in_parts=False)
    except UserError as error:
        place = harness.source.assignment(changed[0], in_init=False) if changed else harness.source.definition("read")
        yield failure(place, str(error))


def shapes(harness: Harness, dtypes: Sequence[str] = ("float32", "bfloat16")) -> Iterator[Finding]:
    """Traces a training pass and an evaluation in each dtype, and looks at what every member returns."""
    for dtype in dtypes:
        findings = [finding for training in (True, False) for finding in _watch(harness, dtype, training)]
        if findings:
            # One fault shows at every site, and in every dtype.
            yield findings[0]
            return


def flops(harness: Harness) -> Iterator[Finding]:
    """Compares the FLOPs that the scheme declares, if it does, with those of its traced program."""
    context = harness.config.data.context
    if tracing.mixing_cost(harness.scheme, context)[1] == "traced":
        return
    try:
        scheme = harness.resized(width=_FLOPS_WIDENING * harness.config.model.width).scheme
        traced = tracing.trace_scheme(scheme, context).flops
    except UserError:
        # Its settings tie it to one width.
        scheme = harness.scheme
        traced = tracing.trace_scheme(scheme, context).flops
    declared, _ = tracing.mixing_cost(scheme, context)
    allowance = _FREE_FLOPS * scheme.shape.width * (harness.sublayers + 1)
    if math.isclose(declared, traced, rel_tol=_FLOPS_TOLERANCE, abs_tol=allowance):
        return
    yield failure(
        harness.source.result("mixing_flops"),
        f"It declares {declared:,.0f} FLOPs per token at width {scheme.shape.width}, but it does {traced:,.0f}. "
        "Count two for each multiply-add, or delete mixing_flops to have them counted for you.",
    )


def _unnamed_state(harness: Harness) -> Iterator[Finding]:
    """Warns if the default of `report_state` has to guess which part of the carry is the hidden state."""
    if type(harness.scheme).report_state is not Scheme.report_state:
        return
    embedding = jax.ShapeDtypeStruct(harness.hidden_shape, jnp.float32)
    carry = jax.eval_shape(
        lambda weights, x: bind(harness.scheme, weights).start(x), harness.abstract_weights, embedding
    )
    is_named = "state" in carry if isinstance(carry, Mapping) else hasattr(carry, "state")
    candidates = [leaf for leaf in jax.tree.leaves(carry) if leaf.shape == harness.hidden_shape]
    if not is_named and len(candidates) != 1:
        measured = "the first of its arrays that could be" if candidates else "the sublayer's output"
        yield warning(
            harness.source.result("start"),
            f"It does not say which part of the carry is the hidden state, so hidden_rms measures {measured}. "
            "Define report_state, or call that part `state` in a NamedTuple.",
        )


def _watch(harness: Harness, dtype: str, training: bool) -> list[Finding]:
    findings: list[Finding] = []

    def one_pass(weights: Weights, embedding: Hidden) -> None:
        def branch(index: int, x: SublayerInput) -> tuple[Hidden, Stats]:
            return jnp.zeros_like(embedding), {}

        watched = cast(Scheme, _Watched(bind(harness.scheme, weights), harness, dtype, findings))
        observe = None if training else functools.partial(dynamics.observe, watched)
        run_depth(watched, branch, embedding, observe=observe, training=training)

    jax.eval_shape(one_pass, harness.abstract_weights, jax.ShapeDtypeStruct(harness.hidden_shape, dtype))
    return findings


class _Watched:
    """Stands between the depth loop and a scheme, to see a wrong result before it causes an error somewhere else."""

    def __init__(self, scheme: Scheme, harness: Harness, dtype: str, findings: list[Finding]) -> None:
        self._scheme = scheme
        self._rig = harness
        self._dtype = dtype
        self._findings = findings
        for member in ("read", "write"):
            if getattr(type(scheme), member) is getattr(Scheme, member):
                raise self._broken(member, f"The scheme has no {member}. Every scheme must define read and write.")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._scheme, name)

    def reads(self, index: int, history_length: int) -> Sequence[int]:
        positions = list(self._scheme.reads(index, history_length))
        for position in positions:
            if not -history_length <= position < history_length:
                raise self._broken(
                    "reads",
                    f"At site {index} it asks for entry {position} of a history that has {history_length}. "
                    "Return only positions below history_length, or seal that carry in seals.",
                )
        return positions

    def read(self, index: int, carry: Carry, sources: Sequence[Entry]) -> tuple[SublayerInput, Any]:
        result = self._scheme.read(index, carry, sources)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise self._broken(
                "read", "It does not return a pair. Return the input and a memo, as in `return x, None`."
            )
        x, memo = result
        if isinstance(x, AttentionInputs) and index % 2 == 1:
            raise self._broken(
                "read", f"It returns AttentionInputs at site {index}, which feeds an MLP. Do so at even sites only."
            )
        for way in x if isinstance(x, AttentionInputs) else [x]:
            self._check_hidden("read", index, way)
        return x, memo

    def write(self, index: int, carry: Carry, output: Hidden, memo: Any) -> Carry:
        after = self._scheme.write(index, carry, output, memo)
        if after is None and carry is not None:
            raise self._broken("write", "It returns None. Return the carry for the next site.")
        if _describe(after) != _describe(carry):
            message = (
                f"At site {index} of a {self._dtype} model it turns the carry {_describe(carry)} into "
                f"{_describe(after)}. "
                "Give the carry its final form in start, and cast the result, as in `.astype(carry.dtype)`."
            )
            self._findings.append(failure(self._rig.source.result("write"), message))
        return after

    def read_out(self, carry: Carry, sources: Sequence[Entry]) -> Hidden:
        hidden = self._scheme.read_out(carry, sources)
        is_overridden = type(self._scheme).read_out is not Scheme.read_out
        self._check_hidden("read_out" if is_overridden else "read", self._rig.sublayers, hidden)
        return hidden

    def report_weights(self, index: int, memo: Any) -> SourceWeights | None:
        reported = self._scheme.report_weights(index, memo)
        if reported is None:
            return None
        batch, time, _ = self._rig.hidden_shape
        is_complete = isinstance(reported, SourceWeights)
        if not is_complete or jnp.shape(reported.weights)[:3] != (len(reported.positions), batch, time):
            raise self._broken(
                "report_weights",
                f"At site {index} its result is not what the diagnostics expect. Return SourceWeights(weights, "
                "positions), with weights of the shape [sources, batch, time] and a position for each source.",
            )
        return reported

    def _check_hidden(self, member: str, index: int, x: Any) -> None:
        is_hidden = getattr(x, "shape", None) == self._rig.hidden_shape and jnp.issubdtype(x.dtype, jnp.floating)
        if not is_hidden:
            raise self._broken(
                member,
                f"At site {index} it gives {_describe(x)}. "
                f"Return floats of the shape [batch, time, width], which here is {list(self._rig.hidden_shape)}.",
            )

    def _broken(self, member: str, message: str) -> BrokenError:
        return BrokenError(failure(self._rig.source.result(member), message))


def _describe(tree: Any) -> str:
    """Words a tree of arrays by its structure, dtypes and shapes, as in `(float32[2, 7, 32], None)`."""
    described = jax.tree.map(lambda leaf: f"{jax.typeof(leaf).dtype}{list(jnp.shape(leaf))}", tree)
    return str(described).replace("'", "")
