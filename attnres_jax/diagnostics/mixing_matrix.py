"""The mixing matrix M, which puts all schemes in one form, as in Figure 9 of the paper.

Before its norm, site l reads h_l = sum_i M_li v_i, where v_0 is the embedding and the other v_i are the earlier
sublayers' outputs. M depends on the token, and for some schemes on the channel.

No scheme has to describe its M. With its gates, depth weights and norm factors fixed at the values of one real pass, a
scheme is linear in its sources, and column i is what the sites read when source i is all ones and the others are zero.

So the scheme's traced program runs on the real sources, and beside them on *probes*, which stand in for the sources and
pass through the linear part alone. An array has a probe if it comes from the sources by adding, moving or scaling. Any
other operation, such as a sigmoid, a square or a projection of the channels, makes a gate, which has none.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params
from jaxtyping import Array, Float

from attnres_jax.diagnostics.trace import replay, trace_depth
from attnres_jax.nn.norm import NORM_SCOPE
from attnres_jax.records.files import Record
from attnres_jax.residuals.scheme import Hidden, Scheme

# The rank is taken at the last so many tokens of the first sequence, in the first channel.
_RANK_TOKENS = 16
# A scheme whose inputs M rebuilds less well than this has no mixing matrix. Rounding gives about 1e-7.
_LARGEST_ERROR = 1e-4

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


class MixingSummary(Record):
    matrix: list[list[float]]
    """M averaged over tokens and channels, with a row for each site and a column for each source."""

    semiseparable_rank: int
    """The largest semiseparable rank of the sampled tokens' own matrices."""

    reconstruction_error: float
    """How far M times the sources is from a site's real input, relative to that input's largest entry, at the worst
    site. More than rounding would mean that M is wrong."""


@dataclasses.dataclass(frozen=True)
class Probed:
    """One array of the program."""

    real: Any
    """Its value in the real pass."""

    probe: Array | None = None
    """What the probes make of it, in float64. A gate or a weight has None."""

    before_norm: "Probed | None" = None
    """If the array is only a site's norm of another one, perhaps scaled, this is that other one."""


class _Response(NamedTuple):
    """What the sites read, before their norms, when probes take the place of the sources."""

    mean: Float[Array, " sites"]
    """Its mean over tokens and channels."""

    sample: Float[Array, "sites tokens"]
    """Its values at the tokens where the rank is taken."""

    error: Float[Array, " sites"]
    """How far it is from the real input, once the probes' signs are undone."""


def summarize(scheme: Scheme, sources: Sequence[Float[Any, "batch time width"]]) -> MixingSummary | None:
    """Computes M from the sources of one pass.

    Returns None for a scheme that has no such matrix, because it mixes channels or adds something to its sources.
    """
    respond = _responder(scheme, sources)

    # Random signs pass through a scheme unchanged only if it keeps the channels apart. So one pass tests all of M.
    signs = np.random.default_rng(0).choice([-1.0, 1.0], sources[0].shape)
    error = float(np.max(respond(None, signs).error))
    if not error <= _LARGEST_ERROR:
        return None

    columns = [respond(source, signs) for source in range(len(sources))]
    mean_matrix = np.stack([column.mean for column in columns], axis=-1)
    # Averaging over tokens would raise the rank, so it is taken token by token.
    matrix_by_token = np.stack([column.sample.T for column in columns], axis=-1)
    rank = max(semiseparable_rank(matrix) for matrix in matrix_by_token)
    return MixingSummary(matrix=mean_matrix.tolist(), semiseparable_rank=rank, reconstruction_error=error)


def semiseparable_rank(matrix: Float[np.ndarray, "sites sources"]) -> int:
    """Returns the largest rank of a block that lies on or below the diagonal.

    It is the number of hidden states that a recurrence would have to carry in order to mix like this.
    """
    blocks = [matrix[corner:, : corner + 1] for corner in range(len(matrix))]
    return max(int(np.linalg.matrix_rank(block, rtol=1e-9)) for block in blocks)


def _responder(scheme: Scheme, sources: Sequence[Any]) -> Callable[[int | None, np.ndarray], _Response]:
    """Returns a function that probes the scheme with ones for the given source, or for None with all signed sources."""

    def site_inputs(sources: list[Hidden]) -> list[Hidden]:
        return trace_depth(scheme, replay(sources), sources[0]).inputs

    reals = [jnp.asarray(source) for source in sources]
    with jax.default_matmul_precision("highest"):
        program = jax.make_jaxpr(site_inputs)(reals)
    every_source = -1

    # As `chosen` is an argument, one compiled program serves all columns.
    @jax.jit
    def compiled(constants: list[Array], reals: list[Hidden], chosen: Array, signs: Array) -> _Response:
        probed = []
        for index, real in enumerate(reals):
            probe = jnp.where(chosen == every_source, signs * real, index == chosen)
            probed.append(Probed(real, probe))
        by_site = [_response(site_input, signs) for site_input in _run_with_probes(program.jaxpr, constants, probed)]
        return jax.tree.map(lambda *values: jnp.stack(values), *by_site)

    def respond(source: int | None, signs: np.ndarray) -> _Response:
        # In float32, rounding would count towards the rank.
        with jax.enable_x64(True):
            return jax.device_get(compiled(program.consts, reals, every_source if source is None else source, signs))

    return respond


def _response(site_input: Probed, signs: Float[Array, "batch time width"]) -> _Response:
    """Returns one site's part of a `_Response`."""
    mix = site_input.before_norm
    if mix is None or mix.real.size != signs.size:
        mix = site_input
    real = mix.real.reshape(signs.shape)
    probe = jnp.zeros_like(signs) if mix.probe is None else mix.probe.reshape(signs.shape)
    largest = jnp.maximum(jnp.abs(real).max(), jnp.finfo(real.dtype).tiny)
    return _Response(probe.mean(), probe[0, -_RANK_TOKENS:, 0], jnp.abs(signs * probe - real).max() / largest)


def _run_with_probes(program: Jaxpr, constants: Sequence[Any], sources: Sequence[Probed]) -> list[Probed]:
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
