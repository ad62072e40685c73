"""Counting the FLOPs of a traced program, by the convention of docs/explanations/models.md.

A multiply-add is two FLOPs. So a matrix product or a convolution costs two for each of its terms, and an elementwise
product or quotient two for each element, with the addition that usually follows. Plain additions, activation functions
and RMSNorm modules are free, as they are in the backbone.
"""

import math
from collections.abc import Iterator

from jax.extend import core

from attnres_jax.nn.norm import NORM_SCOPE

FLOPS_PER_MULTIPLY_ADD = 2.0


def count_flops(jaxpr: core.Jaxpr) -> float:
    """Returns the FLOPs of one run of a program.

    Of the branches of a condition the dearest counts. A `while` loop counts once, as its length is not known.
    """
    return sum(_flops(equation) for equation in jaxpr.eqns if not _is_in_norm(equation))


def equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """Yields every operation of a program and of the programs inside it."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from equations(inner)


def _is_in_norm(equation: core.JaxprEqn) -> bool:
    return any(scope.name == NORM_SCOPE for scope in equation.source_info.name_stack.stack)


def _flops(equation: core.JaxprEqn) -> float:
    inner = [count_flops(jaxpr) for jaxpr in core.jaxprs_in_params(equation.params)]
    match equation.primitive.name:
        case "scan":
            return equation.params["length"] * sum(inner)
        case "pallas_call":
            return math.prod(equation.params["grid_mapping"].grid) * sum(inner)
        case "cond":
            return max(inner)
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
