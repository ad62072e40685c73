"""What tracing a scheme reveals: its cost, where it splits attention's input, and what could not be trained as written.

The scheme is traced alone, with sublayers that return their input, for two sizes of the batch. Whatever differs between
the two traces depends on the batch. Tracing needs no device and no weights.

A multiply-add is two FLOPs. So a matrix product or a convolution costs two for each of its terms, and an elementwise
product or quotient two for each element, with the addition that usually follows. Plain additions, activation functions
and RMSNorm modules are free, as they are in the backbone.
"""

import contextlib
import dataclasses
import math
import numbers
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.extend import core

from attnres_jax.base.errors import UserError
from attnres_jax.nn.norm import NORM_SCOPE
from attnres_jax.nn.params import Weights, bind, parameters
from attnres_jax.nn.sharding import RULES
from attnres_jax.nn.stats import Stats
from attnres_jax.residuals import extras, registry
from attnres_jax.residuals.faults import blaming, is_users
from attnres_jax.residuals.scheme import AttentionInputs, Hidden, Scheme, SublayerInput
from attnres_jax.residuals.stack import DepthLoop
from attnres_jax.residuals.two_phase import loop as two_phase

type Count = Literal["declared", "traced"]

_DEFAULT_CONTEXT = 8
# They differ by one row. Neither is 1, as JAX treats an axis of that length in a way of its own.
_BATCHES = (2, 3)


FLOPS_PER_MULTIPLY_ADD = 2.0


@dataclasses.dataclass(frozen=True)
class SchemeTrace:
    """What one training pass of a scheme does."""

    flops: float
    """The forward FLOPs per token. Work on the weights alone does not count."""

    split_sites: frozenset[int]
    """The sites at which it returns `AttentionInputs`."""

    draws_by_row: bool
    """Whether the shape of a random draw depends on the size of the batch."""

    learns_from_batch_means: bool
    """Whether it adds to the loss, or changes its state from what it logs. Both are means over the batch."""

    logs_by_row: tuple[str, ...]
    """The names of the logged values whose shape does."""

    written_in_pass: tuple[str, ...]
    """The paths of its own variables that it changes during a pass."""

    lost_after_update: tuple[str, ...]
    """The paths of what `after_update` changes and a checkpoint could not hold."""


_traced: dict[tuple[Any, ...], SchemeTrace] = {}


def trace_scheme(scheme: Scheme, context: int = _DEFAULT_CONTEXT) -> SchemeTrace:
    """Traces a scheme, with or without weights, on sequences of `context` tokens. The result is remembered.

    Raises:
        UserError: A user's scheme raised an error. The message names the file and the line.
    """
    key = (type(scheme), scheme.shape, repr(getattr(scheme, "settings", None)), context)
    if key not in _traced:
        with blaming(type(scheme)), on_some_mesh():
            fewer, more = (_trace(scheme, rows, context) for rows in _BATCHES)
        _traced[key] = SchemeTrace(
            flops=(more.flops - fewer.flops) / context,
            split_sites=more.split_sites,
            draws_by_row=more.draws != fewer.draws,
            learns_from_batch_means=more.adds_loss or (bool(more.logged) and _has_own_update(scheme)),
            logs_by_row=tuple(name for name, shape in more.logged.items() if shape != fewer.logged.get(name)),
            written_in_pass=more.written_in_pass,
            lost_after_update=more.lost_after_update,
        )
    return _traced[key]


def mixing_cost(scheme: Scheme, context: int = _DEFAULT_CONTEXT) -> tuple[float, Count]:
    """Returns the forward FLOPs per token that a run is charged for its scheme, and where that figure is from."""
    if _declares_flops(type(scheme)):
        with blaming(type(scheme)):
            return float(scheme.mixing_flops()), "declared"
    return trace_scheme(scheme, context).flops, "traced"


def split_sites(scheme: Scheme, context: int) -> frozenset[int]:
    """Returns the sites at which a scheme hands attention three inputs."""
    if two_phase.applies_to(scheme):  # Its code is known, and a deep one is slow to trace.
        return frozenset()
    return trace_scheme(scheme, context).split_sites


def needs_whole_batch(scheme: Scheme, context: int) -> bool:
    """Tells whether padding the batch, or taking it in parts, could change what a scheme learns."""
    if not is_users(type(scheme)):
        return False
    found = trace_scheme(scheme, context)
    return found.draws_by_row or found.learns_from_batch_means


def can_run_by_device(scheme: Scheme, context: int) -> bool:
    """Tells whether each device may show the scheme only its own rows."""
    logs_by_row = is_users(type(scheme)) and trace_scheme(scheme, context).logs_by_row
    return not (logs_by_row or needs_whole_batch(scheme, context))


def streams(scheme: Scheme, context: int) -> float:
    """Returns how many arrays of the model's width a scheme holds for each sublayer, in its carry and its history."""
    shape = scheme.shape
    weights = {path: jax.ShapeDtypeStruct(param.shape, jnp.float32) for path, param in parameters(scheme).items()}
    embedding = jax.ShapeDtypeStruct((1, context, shape.width), jnp.float32)
    with blaming(type(scheme)), on_some_mesh():
        carry = jax.eval_shape(lambda weights, x: _own_copy(scheme, weights).start(x), weights, embedding)
        sealed = sum(bool(scheme.seals(site)) for site in range(shape.sublayers))
    in_carry = sum(array.size for array in jax.tree.leaves(carry)) / embedding.size
    return in_carry * (1 + sealed / shape.sublayers)


def check_trainable(scheme: Scheme, context: int, in_parts: bool) -> None:
    """Refuses a user's scheme that would lose something, or whose result would depend on how the batch is split.

    Args:
        scheme: The scheme, with or without weights.
        context: The tokens in a sequence.
        in_parts: Whether a step takes its batch in parts, by accumulation or as a pipeline's microbatches.
    """
    if not is_users(type(scheme)):
        return
    found = trace_scheme(scheme, context)
    subject = f"The scheme {type(scheme).__name__}"
    if found.written_in_pass:
        raise UserError(
            f"{subject} changes its own '{found.written_in_pass[0]}' during a pass, and the change would be lost. "
            'To keep state, declare it with the role "state" and change it in after_update. '
            "To report a value, call the scheme's log. To hand one from read to write, return it as the memo."
        )
    if found.lost_after_update:
        raise UserError(
            f"{subject} changes '{found.lost_after_update[0]}' in after_update, and the change would be lost. "
            'Make it with declare(..., role="state"), and assign an array of the same shape to it with `[...] =`.'
        )
    if found.logs_by_row:
        raise UserError(
            f"{subject} logs '{found.logs_by_row[0]}' with an entry for each row of the batch. "
            "The `axis` of log must include the batch's."
        )
    if in_parts and found.draws_by_row:
        raise UserError(
            f"{subject} draws random numbers for each row of the batch, and every part of a batch would get the same "
            "ones. Train it without train.accumulate and mesh.stage, or draw once for the whole batch."
        )


def stand_in(index: int, x: SublayerInput) -> tuple[Hidden, Stats]:
    """Takes the place of the sublayers where only the scheme is traced. It costs nothing."""
    return (x.value if isinstance(x, AttentionInputs) else x), {}


def _has_own_update(scheme: Scheme) -> bool:
    return type(scheme).after_update is not Scheme.after_update


def _declares_flops(scheme_class: type[Scheme]) -> bool:
    """A user's subclass of a built-in scheme does not inherit its count, as it may well do more."""
    if scheme_class in registry.BUILT_IN.values():
        return True
    author = next(base for base in scheme_class.__mro__ if "mixing_flops" in vars(base))
    return author is not Scheme and is_users(author) == is_users(scheme_class)


def on_some_mesh() -> contextlib.AbstractContextManager[Any]:
    """In training a scheme may name the axes of the mesh, so without a mesh it gets one of a single device."""
    if not jax.sharding.get_abstract_mesh().empty:
        return contextlib.nullcontext()
    names = tuple(sorted(set().union(*RULES.values())))
    automatic = (jax.sharding.AxisType.Auto,) * len(names)
    # A scheme that asks for the platform would otherwise start a backend, which holds the accelerator.
    device = jax.sharding.AbstractDevice(device_kind="cpu", num_cores=None, platform="cpu")
    mesh = jax.sharding.AbstractMesh((1,) * len(names), names, automatic, abstract_device=device)
    return jax.sharding.use_abstract_mesh(mesh)


class _Trace(NamedTuple):
    """What was seen at one size of the batch."""

    flops: float
    split_sites: frozenset[int]
    draws: list[tuple[int, ...]]
    adds_loss: bool
    logged: dict[str, tuple[int, ...]]
    written_in_pass: tuple[str, ...]
    lost_after_update: tuple[str, ...]


def _trace(scheme: Scheme, rows: int, context: int) -> _Trace:
    splits = set()
    written: list[str] = []

    def branch(index: int, x: SublayerInput) -> tuple[Hidden, Stats]:
        if isinstance(x, AttentionInputs):
            splits.add(index)
        output, stats = stand_in(index, x)
        return output.astype(jnp.float32), stats

    def one_pass(weights: Weights, embedding: Hidden) -> tuple[Hidden, extras.Extras]:
        bound = _own_copy(scheme, weights)
        before = _contents(bound)
        loop = DepthLoop(bound, branch, remat=False, training=True)
        hidden, stats = loop.finish(range(scheme.shape.sublayers), loop.start(embedding))
        written.extend(_changes(before, bound))
        return hidden, extras.collect(stats)

    weights = {path: jax.ShapeDtypeStruct(param.shape, jnp.float32) for path, param in parameters(scheme).items()}
    embedding = jax.ShapeDtypeStruct((rows, context, scheme.shape.width), jnp.float32)
    program, (_, given) = jax.make_jaxpr(one_pass, return_shape=True)(weights, embedding)
    draws = [equation for equation in equations(program.jaxpr) if equation.primitive.name == "random_bits"]
    return _Trace(
        flops=count_flops(program.jaxpr),
        split_sites=frozenset(splits),
        draws=[equation.outvars[0].aval.shape for equation in draws],  # type: ignore[attr-defined]
        adds_loss=given.loss is not None,
        logged={name: value.shape for name, value in given.logged.items()},
        written_in_pass=tuple(written),
        lost_after_update=_lost_after_update(scheme, weights, given.logged),
    )


def _lost_after_update(scheme: Scheme, weights: dict[str, Any], logged: dict[str, Any]) -> tuple[str, ...]:
    lost: list[str] = []

    def update(weights: Weights, logged: dict[str, jax.Array]) -> None:
        bound = _own_copy(scheme, weights)
        before = _contents(bound)
        bound.after_update(logged)
        params = parameters(bound)
        for path in _changes(before, bound):
            is_kept = path in weights and path in params and jnp.shape(params[path][...]) == weights[path].shape
            if not is_kept:
                lost.append(path)

    jax.eval_shape(update, weights, logged)
    return tuple(lost)


class _Held(NamedTuple):
    value: Any
    is_variable: bool


def _own_copy(scheme: Scheme, weights: Weights) -> Scheme:
    """`bind` shares the variables that are no parameters, and Flax would refuse a write to one without a remedy."""
    return nnx.clone(bind(scheme, weights))


def _contents(scheme: Scheme) -> dict[str, _Held]:
    """Returns every variable's value, array and number that a scheme holds, by path."""
    contents = {}
    for keys, node in nnx.iter_graph(scheme):
        path = ".".join(str(key) for key in keys)
        if isinstance(node, nnx.Variable):
            contents[path] = _Held(node.get_raw_value(), is_variable=True)
        elif isinstance(node, jax.Array | np.ndarray | numbers.Number):
            contents[path] = _Held(node, is_variable=False)
    return contents


def _changes(before: dict[str, _Held], scheme: Scheme) -> list[str]:
    """Returns the paths that have changed. A new plain attribute is only scratch space, and is no change."""
    changed = []
    for path, held in _contents(scheme).items():
        is_changed = held.value is not before[path].value if path in before else held.is_variable
        if is_changed:
            changed.append(path)
    return changed


def count_flops(jaxpr: core.Jaxpr, elementwise: bool = True) -> float:
    """Returns the FLOPs of one run of a program. Without `elementwise`, only matrix products and convolutions count.

    Of the branches of a condition the dearest counts. A `while` loop counts once, as its length is not known.
    """
    return sum(_flops(equation, elementwise) for equation in jaxpr.eqns if not _is_in_norm(equation))


def equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """Yields every operation of a program and of the programs inside it."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from equations(inner)


def _is_in_norm(equation: core.JaxprEqn) -> bool:
    return any(scope.name == NORM_SCOPE for scope in equation.source_info.name_stack.stack)


def _flops(equation: core.JaxprEqn, elementwise: bool) -> float:
    inner = [count_flops(jaxpr, elementwise) for jaxpr in core.jaxprs_in_params(equation.params)]
    match equation.primitive.name:
        case "scan":
            return equation.params["length"] * sum(inner)
        case "pallas_call":
            return math.prod(equation.params["grid_mapping"].grid) * sum(inner)
        case "cond":
            return max(inner)
        case "mul" | "div" if not elementwise:
            return 0.0
        case _:
            return sum(inner) + FLOPS_PER_MULTIPLY_ADD * _multiply_adds(equation)


def _multiply_adds(equation: core.JaxprEqn) -> int:
    match equation.primitive.name:
        case "mul" | "div":
            terms = 1
        case "dot_general":
            (contracted, _), _ = equation.params["dimension_numbers"]
            terms = math.prod(_shape(equation.invars[0])[axis] for axis in contracted)
        case "ragged_dot_general":
            (contracted, _), _ = equation.params["ragged_dot_dimension_numbers"].dot_dimension_numbers
            terms = math.prod(_shape(equation.invars[0])[axis] for axis in contracted)
        case "conv_general_dilated":
            kernel = _shape(equation.invars[1])
            output_channels = kernel[equation.params["dimension_numbers"].rhs_spec[0]]
            terms = math.prod(kernel) // output_channels
        case _:
            return 0
    return terms * math.prod(_shape(equation.outvars[0]))


def _shape(variable: core.Var | core.Literal) -> tuple[int, ...]:
    return getattr(variable.aval, "shape", ())
