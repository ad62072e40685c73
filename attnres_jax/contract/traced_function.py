"""A traced function, which can be run whole, or one operation at a time to find the line where something goes wrong."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

# Each program runs a few times on small arrays, so optimising it would take longer than it saves.
_COMPILER_OPTIONS = {"xla_backend_optimization_level": 0}


class TracedFunction:
    """A function that is traced at once for the shapes of some arguments, and compiled when it is first called."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._traced = jax.jit(function).trace(*arguments)

    def __call__(self, *arguments: Any) -> Any:
        """Returns the function's results as NumPy arrays."""
        return jax.device_get(self._compiled(*arguments))

    def is_same_as(self, other: "TracedFunction") -> bool:
        """Tells whether the two lower to the same text."""
        return self._lowered.as_text() == other._lowered.as_text()

    def steps(self, result: int, *arguments: Any) -> Iterator[tuple[JaxprEqn, np.ndarray]]:
        """Runs only the operations behind one leaf of the results. Yields each array they make, in float32."""
        closed = self._traced.jaxpr
        inputs = [*closed.jaxpr.constvars, *closed.jaxpr.invars]
        known = dict(zip(inputs, [*closed.consts, *jax.tree.leaves(arguments)], strict=True))
        for equation in _equations_behind(closed.jaxpr, result):
            primitive = equation.primitive
            operands = [atom.val if isinstance(atom, Literal) else known[atom] for atom in equation.invars]
            made = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
            for variable, array in zip(equation.outvars, made if primitive.multiple_results else [made], strict=True):
                known[variable] = array
                if not jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
                    yield equation, np.asarray(array).real.astype(np.float32)

    @functools.cached_property
    def _lowered(self) -> jax.stages.Lowered:
        return self._traced.lower()

    @functools.cached_property
    def _compiled(self) -> jax.stages.Compiled:
        return self._lowered.compile(_COMPILER_OPTIONS)


def _equations_behind(jaxpr: Jaxpr, result: int) -> list[JaxprEqn]:
    output = jaxpr.outvars[result]
    needed = {output} if isinstance(output, Var) else set()
    equations = []
    for equation in reversed(jaxpr.eqns):
        if needed.intersection(equation.outvars):
            equations.append(equation)
            needed.update(atom for atom in equation.invars if isinstance(atom, Var))
    return equations[::-1]
