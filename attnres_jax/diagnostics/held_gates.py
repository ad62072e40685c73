"""A scheme's own program, run with its gates held fixed. mixing_matrix.py reads the matrix off it.

With its gates, depth weights and norm factors fixed at the values of one real pass, a scheme is linear in its sources.
This module runs the scheme's traced program on the real sources, and beside them on *probes*, which stand in for the
sources and pass through the linear part alone.

An array has a probe if it comes from the sources by adding, moving or scaling. Any other operation, such as a sigmoid,
a square or a projection of the channels, makes a gate, which has none.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params
from jaxtyping import Array

from attnres_jax.nn.norm import NORM_SCOPE

# These are the names of JAX's primitives.
_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint"}
_COPIES = {"convert_element_type", "copy", "name", "reduce_precision", "sharding_constraint", "stop_gradient"}
_SUMS = {"add", "add_any", "cumsum", "neg", "reduce_sum", "scatter-add", "sub"}
_MOVES = {
    *("broadcast_in_dim", "concatenate", "dynamic_slice", "dynamic_update_slice", "gather", "pad", "reshape", "rev"),
    *("scatter", "select_n", "slice", "split", "squeeze", "stack", "tile", "transpose", "unstack"),
}
_PRODUCTS = {"dot_general", "mul"}
# The depth loop's scopes around `read` and `read_out` begin like this.
_READ_SCOPE = "residual_read"


@dataclasses.dataclass(frozen=True)
class Probed:
    """One array of the program."""

    real: Any
    """Its value in the real pass."""

    probe: Array | None = None
    """What the probes make of it, in float64. A gate or a weight has None."""

    before_norm: "Probed | None" = None
    """If the array is only a site's norm of another one, perhaps scaled, this is that other one."""


def run(program: Jaxpr, constants: Sequence[Any], sources: Sequence[Probed]) -> list[Probed]:
    """Runs a traced function of the sources. Float64 must be switched on."""
    operands = [*(Probed(constant) for constant in constants), *sources]
    return _run(program, operands, hidden_shape=sources[0].real.shape, outer_scope="")


def _run(program: Jaxpr, operands: Sequence[Probed], hidden_shape: tuple[int, ...], outer_scope: str) -> list[Probed]:
    known: dict[Var, Probed] = dict(zip([*program.constvars, *program.invars], operands, strict=True))

    def value_of(atom: Any) -> Probed:
        return Probed(jnp.asarray(atom.val, _type_of(atom).dtype)) if isinstance(atom, Literal) else known[atom]

    for equation in program.eqns:
        inputs = [value_of(atom) for atom in equation.invars]
        scope = f"{outer_scope}/{equation.source_info.name_stack}"
        if equation.primitive.name in _CALLS:
            body = next(iter(jaxprs_in_params(equation.params)))
            results = _run(body, inputs, hidden_shape, scope)
        elif equation.primitive.name == "optimization_barrier":
            results = inputs
        else:
            results = _apply(equation, inputs, hidden_shape, scope)
        known.update(zip(equation.outvars, results, strict=True))
    return [value_of(atom) for atom in program.outvars]


def _apply(equation: JaxprEqn, inputs: list[Probed], hidden_shape: tuple[int, ...], scope: str) -> list[Probed]:
    """Computes one operation's real results and, if it is linear, their probes."""
    reals = _bind(equation, [operand.real for operand in inputs])
    passing = _passing_operands(equation, inputs, hidden_shape)
    if not passing:
        return [Probed(real) for real in reals]

    before_norm = None
    if len(passing) == 1:
        operand = inputs[passing[0]]
        is_sites_norm = _READ_SCOPE in scope and NORM_SCOPE in scope
        before_norm = operand.before_norm or (operand if is_sites_norm else None)
    probes = _probes(equation, inputs, passing)
    return [Probed(real, probe, before_norm) for real, probe in zip(reals, probes, strict=True)]


def _passing_operands(equation: JaxprEqn, inputs: list[Probed], hidden_shape: tuple[int, ...]) -> list[int]:
    """Returns the positions of the operands whose probes pass through an operation. If none does, it makes a gate."""
    name = equation.primitive.name
    probed = [position for position, operand in enumerate(inputs) if operand.probe is not None]
    if not probed or not jnp.issubdtype(_type_of(equation.outvars[0]).dtype, jnp.floating):
        return []
    if _sums_over_channels(equation, probed[0], hidden_shape):
        return []
    if name in _PRODUCTS:
        return probed if len(probed) == 1 else []
    if name == "div":
        return [0] if 0 in probed else []
    return probed if name in _COPIES | _SUMS | _MOVES else []


def _sums_over_channels(equation: JaxprEqn, position: int, hidden_shape: tuple[int, ...]) -> bool:
    """Tells a projection of the operand at `position` from a sum over sources or streams, which keeps the channels."""
    if equation.primitive.name == "dot_general":
        contracted, _ = equation.params["dimension_numbers"]
        axes = contracted[position]
    elif equation.primitive.name == "reduce_sum":
        axes = equation.params["axes"]
    else:
        return False
    batch, time, width = hidden_shape
    shape = _type_of(equation.invars[position]).shape
    sums_last_axis = len(shape) - 1 in axes and shape[-1] == width
    leaves_whole_states = _type_of(equation.outvars[0]).size % (batch * time * width) == 0
    return sums_last_axis or not leaves_whole_states


def _probes(equation: JaxprEqn, inputs: list[Probed], passing: list[int]) -> list[Array]:
    """Applies a linear operation to the probes. That is its derivative, with the other operands as constants."""
    probes = [inputs[position].probe for position in passing]
    if equation.primitive.name in _COPIES:
        return [jnp.asarray(probe) for probe in probes]
    widened = [_in_float64(operand.real) for operand in inputs]
    result_types = {name: None for name in ("preferred_element_type", "out_dtype") if name in equation.params}
    wide_equation = equation.replace(params=equation.params | result_types)

    def of_passing(*operands: Array) -> list[Array]:
        replaced = dict(zip(passing, operands, strict=True))
        return _bind(wide_equation, [replaced.get(position, real) for position, real in enumerate(widened)])

    _, results = jax.jvp(of_passing, [widened[position] for position in passing], probes)
    return results


def _bind(equation: JaxprEqn, operands: Sequence[Any]) -> list[Array]:
    primitive = equation.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return list(results) if primitive.multiple_results else [results]


def _type_of(atom: Var | Literal) -> ShapedArray:
    assert isinstance(atom.aval, ShapedArray), "A scheme's program holds only arrays."
    return atom.aval


def _in_float64(array: Array) -> Array:
    return array.astype(jnp.float64) if jnp.issubdtype(array.dtype, jnp.floating) else array
