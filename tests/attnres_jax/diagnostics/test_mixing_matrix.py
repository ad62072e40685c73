"""The mixing matrix that is read off a scheme's program, against its formula and against the real pass."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from attnres_jax import Scheme, Settings, StackShape, declare
from attnres_jax.diagnostics import inspection, mixing_matrix
from attnres_jax.diagnostics.trace import trace_depth
from attnres_jax.nn.params import bind
from attnres_jax.residuals.attnres import FullAttnRes, FullSettings
from attnres_jax.residuals.registry import BUILT_IN
from tests.support.helpers import make_config, random_weights
from tests.support.marks import slow_except
from tests.support.schemes import CASES, random_scheme, toy_branch

WIDTH = 8
# Cases whose M does not vary over the channels, and which have one norm for each site.
SAME_FOR_ALL_CHANNELS = [
    *("block", "block-odd", "full-sigmoid", "full-window", "hc", "denseformer"),
    *("identity_hc", "shortcuts", "norm_scaling", "depth_scaled", "delta"),
]


def traced(scheme, tokens=6):
    embedding = np.random.default_rng(0).normal(size=(1, tokens, WIDTH)).astype(np.float32)
    return jax.device_get(jax.jit(lambda embedding: trace_depth(scheme, toy_branch, embedding))(embedding))


def built_in(residual, blocks=2):
    return random_scheme(make_config({"residual": residual, "model.blocks": blocks}), np.float32)


def own(scheme_class, settings=None):
    scheme = scheme_class(StackShape(WIDTH, 2, 1e-6), settings or Settings())
    return bind(scheme, random_weights(scheme, np.float32))


def summary(scheme):
    return mixing_matrix.summarize(scheme, traced(scheme).sources)


def weight(param):
    return np.asarray(param[...], np.float64)


@pytest.mark.parametrize("case", slow_except(["block"], SAME_FOR_ALL_CHANNELS))
def test_m_times_the_sources_is_each_sublayers_real_input(case):
    scheme = built_in(CASES[case])
    # With one token, the mean of M is M itself.
    trace = traced(scheme, tokens=1)
    found = mixing_matrix.summarize(scheme, trace.sources)
    np.testing.assert_array_equal(np.triu(found.matrix, 1), 0)
    mixes = np.tensordot(found.matrix, np.stack(trace.sources), axes=1)
    for norm, mix, real in zip(scheme.norms, mixes, trace.inputs, strict=True):
        rebuilt = mix * weight(norm.gain)
        np.testing.assert_allclose(rebuilt / np.linalg.norm(rebuilt), real / np.linalg.norm(real), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("case", [name for name in BUILT_IN if name not in (*SAME_FOR_ALL_CHANNELS, "mrla")])
def test_every_other_built_in_scheme_but_mrla_has_a_matrix(case):
    found = summary(built_in(CASES[case], blocks=1))
    assert found.reconstruction_error < 1e-5
    np.testing.assert_array_equal(np.triu(found.matrix, 1), 0)


def test_a_norm_before_a_sublayer_is_left_out():
    np.testing.assert_array_equal(summary(built_in({"scheme": "prenorm"})).matrix, np.tri(5))


def test_a_scale_for_each_channel_is_averaged():
    scheme = built_in({"scheme": "layerscale"})
    np.testing.assert_allclose(summary(scheme).matrix, np.tri(5) * [1, *weight(scheme.scales).mean(axis=1)], atol=1e-7)


def test_a_norm_of_the_state_itself_is_a_factor():
    scheme = built_in({"scheme": "postnorm"}, blocks=1)
    trace = traced(scheme)
    first, second = (trace.inputs[site + 1] / (trace.inputs[site] + trace.sources[site + 1]) for site in range(2))
    both = (first * second).mean()
    expected = [[1, 0, 0], [first.mean(), first.mean(), 0], [both, both, second.mean()]]
    np.testing.assert_allclose(mixing_matrix.summarize(scheme, trace.sources).matrix, expected, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("residual", "rank"),
    [({"scheme": "highway"}, 1), ({"scheme": "full"}, 3), ({"scheme": "mhc_lite", "streams": 2}, 2)],
)
def test_the_rank_is_the_number_of_states_that_the_scheme_needs(residual, rank):
    assert summary(built_in(residual)).semiseparable_rank == rank


@pytest.mark.slow
def test_mrla_has_no_matrix():
    assert summary(built_in({"scheme": "mrla"})) is None


class Momentum(Scheme):
    """A user's scheme that keeps two states in one array, in a dtype of its own choice."""

    def __init__(self, shape, settings):
        super().__init__(shape, settings)
        self.norms = shape.norms(3)
        self.keep = declare((), 0.5, "scalar")
        self.matrix = declare((WIDTH, WIDTH), 0.0, "matrix")

    def start(self, embedding):
        return jnp.zeros((2, *embedding.shape), jnp.float32).at[0].set(embedding)

    def read(self, index, carry, sources):
        return self.norms[index](carry[0]), None

    def write(self, index, carry, output, memo):
        velocity = self.keep[...] * carry[1] + self.push(output).astype(jnp.float32)
        return carry.at[1].set(velocity).at[0].add(velocity)

    def push(self, output):
        return output


class LinearGate(Momentum):
    def push(self, output):
        return output * (output @ self.matrix[...])


class MixesChannels(Momentum):
    def push(self, output):
        return output @ self.matrix[...]


class ShiftsChannels(Momentum):
    def push(self, output):
        return jnp.roll(output, 1, axis=-1)


class AddsABias(Momentum):
    def push(self, output):
        return output + 0.1


def test_a_users_scheme_needs_to_say_nothing():
    scheme = own(Momentum)
    found = summary(scheme)
    np.testing.assert_allclose(found.matrix, [[1, 0, 0], [1, 1, 0], [1, 1 + weight(scheme.keep), 1]], atol=1e-7)
    assert found.semiseparable_rank == 2


@pytest.mark.slow
def test_a_projection_is_a_gate_even_without_an_activation():
    scheme = own(LinearGate)
    sources = traced(scheme).sources
    gate = sources[1] @ weight(scheme.matrix)
    assert mixing_matrix.summarize(scheme, sources).matrix[1][1] == pytest.approx(gate.mean(), abs=1e-6)


@pytest.mark.parametrize("scheme_class", slow_except([ShiftsChannels], [MixesChannels, ShiftsChannels, AddsABias]))
def test_a_scheme_that_no_matrix_describes_has_none(scheme_class):
    assert summary(own(scheme_class)) is None


class HalvedFull(FullAttnRes):
    def write(self, index, carry, output, memo):
        return output / 2


def test_a_subclass_has_its_own_matrix_and_its_parents_depth_weights():
    scheme = own(HalvedFull, FullSettings())
    sources = traced(scheme).sources
    found = inspection.mean_depth_weights(scheme, sources)
    rows = np.array([*found.pre_attention, *found.pre_mlp, found.read_out])
    np.testing.assert_allclose(rows.sum(axis=1), 1, atol=1e-6)
    np.testing.assert_allclose(mixing_matrix.summarize(scheme, sources).matrix, rows * [1, 0.5, 0.5], atol=1e-6)


def test_a_scheme_that_reports_no_depth_weights_has_none():
    scheme = own(Momentum)
    assert inspection.mean_depth_weights(scheme, traced(scheme).sources) is None
