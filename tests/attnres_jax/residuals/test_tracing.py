"""The FLOPs that a scheme is charged, and the message for a scheme that fails."""

import inspect
import subprocess
import sys

import hypothesis
import jax
import jax.numpy as jnp
import pytest
from hypothesis import strategies

import attnres_jax
from attnres_jax import AttentionInputs, BlockAttnRes, PreNorm, Scheme, UserError, declare
from attnres_jax.model.accounting import account
from attnres_jax.nn.params import any_role
from attnres_jax.residuals.registry import BUILT_IN
from attnres_jax.residuals.tracing import count_flops, mixing_cost, trace_scheme
from attnres_jax.residuals.two_phase.loop import applies_to
from tests.attnres_jax.residuals.support import ThreeWays, declared, registered
from tests.support.helpers import KIMI, ROOT, VOCAB, make_config


class WithMatrix(PreNorm):
    def __init__(self, shape, settings):
        super().__init__(shape, settings)
        self.matrix = declare((shape.width, shape.width), 0.0, "matrix")

    def write(self, index, carry, output, memo):
        squared = self.matrix[...] @ self.matrix[...]  # This is done once a step, and not for each token.
        return carry + output @ squared


def flops_of(function, *shapes):
    return count_flops(jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes)).jaxpr)


@hypothesis.settings(max_examples=5)
@hypothesis.given(strategies.tuples(*[strategies.integers(1, 9)] * 4))
def test_a_product_costs_two_flops_a_term_wherever_it_is_nested(sizes):
    b, i, j, k = sizes
    shapes = ((b, i, j), (b, j, k))
    once = 2 * b * i * j * k

    def scanned(x, y):
        return jax.lax.scan(lambda total, _: (total + x @ y, None), jnp.zeros((b, i, k)), length=5)

    def chosen(x, y):
        return jax.lax.cond(x.sum() > 0, lambda: x @ y, lambda: x @ y + x @ y)

    assert flops_of(jax.jit(jax.checkpoint(jnp.matmul)), *shapes) == once
    assert flops_of(scanned, *shapes) == 5 * once
    assert flops_of(chosen, *shapes) == 2 * once
    assert flops_of(lambda x, y: x[..., None] * y[:, None] + 1, *shapes) == once


def test_convolutions_and_ragged_products_are_counted():
    def grouped(x, taps):
        return jax.lax.conv_general_dilated(x, taps, (1,), "SAME", feature_group_count=2)

    assert flops_of(grouped, (1, 6, 10), (4, 3, 5)) == 2 * (4 * 10) * (3 * 5)
    assert flops_of(lambda x, w: jax.lax.ragged_dot(x, w, jnp.array([3, 4])), (7, 5), (2, 5, 3)) == 2 * 7 * 5 * 3


def test_a_matrix_without_declared_flops_is_charged_and_shortens_no_budget():
    budget = {"train": {"flops": 1e8}}
    with registered(WithMatrix, budget) as config:
        found = account(config, VOCAB)
    baseline = account(make_config(budget), VOCAB)
    assert found.flops_per_token["depth_mixing"] == 3 * 6 * 2 * 8**2
    assert (found.mixing_count, baseline.mixing_count) == ("traced", "declared")
    assert found.steps == baseline.steps


def test_a_subclass_of_block_inherits_neither_its_count_nor_its_fast_path():
    class Gated(BlockAttnRes):
        def write(self, index, carry, output, memo):
            return super().write(index, carry, output * output, memo)

    class Declares(Gated):
        def mixing_flops(self):
            return 7

    class Inherits(Declares):
        pass

    assert mixing_cost(declared(Gated)) == (trace_scheme(declared(BlockAttnRes)).flops + 4 * 2 * 8, "traced")
    assert mixing_cost(declared(Inherits)) == (7, "declared")
    assert applies_to(declared(BlockAttnRes))
    assert not applies_to(declared(Gated))


def test_the_built_in_schemes_keep_their_figures_and_all_are_public_bases():
    for name in BUILT_IN:
        scheme = declared(BUILT_IN[name])
        assert mixing_cost(scheme) == (scheme.mixing_flops(), "declared")
    assert all(getattr(attnres_jax, scheme.__name__) is scheme for scheme in BUILT_IN.values())


def test_the_second_latent_of_mla_is_charged_to_the_scheme():
    with registered(ThreeWays, KIMI) as config:
        found = account(config, VOCAB).flops_per_token
    # Of three blocks the last has MLA, whose latent has four times the head size.
    assert found == account(make_config(KIMI), VOCAB).flops_per_token | {"depth_mixing": 3 * 2 * 8 * 16}


@pytest.mark.slow
def test_counting_starts_no_backend():
    program = """
from jax._src import xla_bridge
from attnres_jax.residuals.tracing import trace_scheme
from attnres_jax.residuals.registry import BUILT_IN
from tests.attnres_jax.residuals.support import Busy, declared
for scheme in [Busy, *BUILT_IN.values()]:
    trace_scheme(declared(scheme, sublayers=2))
assert not xla_bridge.backends_are_initialized()
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT)


class Typo(PreNorm):
    def read(self, index, carry, sources):
        return self.nroms[index](carry), None


class WrongRole(PreNorm):
    def __init__(self, shape, settings):
        self.shares = declare((2,), 0.0, role="scaler")


@pytest.mark.parametrize(
    ("member", "cause"),
    [
        (Typo.read, "AttributeError: .*'nroms'"),
        (WrongRole.__init__, "declare: unknown role 'scaler'. The nearest is 'scalar'"),
    ],
)
def test_a_failure_is_named_with_its_file_line_and_member_when_planning(member, cause):
    _, first_line = inspect.getsourcelines(member)
    scheme_class = globals()[member.__qualname__.split(".")[0]]
    expected = rf"test_tracing.py:{first_line + 1}, in {member.__name__}: {cause}"
    with registered(scheme_class) as config, pytest.raises(UserError, match=expected):
        account(config, VOCAB)


def test_an_unknown_role_is_refused_with_the_nearest_except_in_a_stored_run():
    with pytest.raises(UserError, match=r"unknown role 'vectr'\. The nearest is '\w+'\. Choose from: matrix"):
        declare((2,), 0.0, role="vectr")
    with any_role():
        assert declare((2,), 0.0, role="vectr").shape == (2,)


def test_a_scheme_may_name_the_axes_of_the_mesh():
    class Pinned(PreNorm):
        def write(self, index, carry, output, memo):
            return jax.lax.with_sharding_constraint(carry + output, jax.P(("data", "fsdp"), "tensor"))

    assert trace_scheme(declared(Pinned)).flops == 0


@pytest.mark.parametrize(("site", "reader"), [(1, "the feed-forward sublayer at site 1"), (4, "the read-out")])
def test_three_inputs_are_refused_where_there_is_no_attention(site, reader):
    class Misplaced(PreNorm):
        def read(self, index, carry, sources):
            return (AttentionInputs(carry, carry, carry) if index == site else carry), None

    with pytest.raises(UserError, match=f"AttentionInputs for {reader}"):
        trace_scheme(declared(Misplaced))


def test_the_state_of_a_carry_is_what_it_calls_so_or_else_its_first_hidden_state():
    scheme = declared(Scheme)
    first, second, narrow = (jax.ShapeDtypeStruct((1, 2, width), jnp.float32) for width in (8, 8, 1))
    for carry, state in [((narrow, first, second), first), ({"momentum": first, "state": second}, second)]:
        (found,) = scheme.report_state(carry)
        assert found is state
