import math

import jax
import jax.extend
import pytest

from attnres_jax.layers.kernels import experts
from attnres_jax.model.accounting import account
from attnres_jax.model.decoder import Decoder
from attnres_jax.nn.params import bind, parameters
from attnres_jax.residuals.registry import BUILT_IN
from tests.support.helpers import KIMI, VOCAB, make_config, random_batch


def test_a_hand_count():
    model = {"blocks": 2, "width": 8, "heads": 4, "kv_heads": 2, "mlp_width": 16}
    found = account(make_config({"variant": "block", "model": model, "residual.sublayers_per_block": 3}), 100)

    matrices = 2 * ((8 * 8 + 8 * 4 + 8 * 4 + 8 * 8) + 3 * 8 * 16)
    assert found.params_by_part == {"backbone": matrices, "residual": 3 * 5 * 8, "embedding": 800, "head": 800}
    assert found.params == matrices + 120
    assert found.total_params == matrices + 120 + 1600

    visible_pairs = 1 + 2 + 3 + 4 + 5 + 6
    sources = 1 + 2 + 2 + 2 + 3
    assert found.flops_per_token == {
        "matmuls": 6 * matrices,
        "attention_scores": 2 * 6 * (8 + 8) * visible_pairs / 6,
        "head": 6 * 800,
        "depth_mixing": 6 * (8 + 8) * sources,
    }
    assert found.tokens == 10 * 2 * 6
    assert isinstance(found.flops, float)
    assert found.flops == 120 * sum(found.flops_per_token.values())


@pytest.mark.parametrize(("unit", "budget"), [("tokens_per_param", 20), ("flops", 1e9), ("tokens", 50_000)])
def test_the_token_budget_is_the_same_for_every_scheme(unit, budget):
    accounts = {name: account(make_config({"variant": name, "train": {unit: budget}}), VOCAB) for name in BUILT_IN}
    assert len({one.tokens for one in accounts.values()}) == 1

    baseline = accounts["prenorm"]
    spent = {
        "tokens_per_param": baseline.tokens / baseline.params_by_part["backbone"],
        "flops": baseline.flops,
        "tokens": baseline.tokens,
    }
    assert spent[unit] == pytest.approx(budget, rel=1e-3)


def product_flops(equation):
    """Returns the FLOPs of a traced matrix product: two for each result and each step of its contraction."""
    if equation.primitive.name == "ragged_dot_general":
        dimensions = equation.params["ragged_dot_dimension_numbers"].dot_dimension_numbers
    else:
        dimensions = equation.params["dimension_numbers"]
    (contracted_axes, _), _ = dimensions
    left_shape = equation.invars[0].aval.shape
    results = math.prod(equation.outvars[0].aval.shape)
    return 2 * results * math.prod(left_shape[axis] for axis in contracted_axes)


def traced_products(jaxpr, outer_scope="", repeats=1):
    """Yields the named scopes and the FLOPs of every matrix product in a traced program."""
    for equation in jaxpr.eqns:
        scope = f"{outer_scope}/{equation.source_info.name_stack}"
        if equation.primitive.name in ("dot_general", "ragged_dot_general"):
            yield scope, repeats * product_flops(equation)

        bodies = list(jax.extend.core.jaxprs_in_params(equation.params))
        if equation.primitive.name == "cond":
            bodies = bodies[:1]  # Only one branch runs.
        iterations = equation.params.get("length", 1)
        for body in bodies:
            yield from traced_products(body, scope, repeats * iterations)


def trace(config, vocab_size, differentiate):
    """Returns a function that adds up the traced FLOPs per token in the scopes that its argument accepts."""
    model = Decoder(config, vocab_size)
    shapes = {path: param.get_value() for path, param in parameters(model).items()}

    def loss(weights):
        losses, _ = bind(model, weights).losses(random_batch(config))
        return losses.sum()

    program = jax.make_jaxpr(jax.grad(loss) if differentiate else loss)(shapes)
    products = list(traced_products(program.jaxpr))
    tokens = config.train.batch * config.data.context

    def flops_per_token(accepts):
        return sum(flops for scope, flops in products if accepts(scope)) / tokens

    return flops_per_token


def test_dense_flops_agree_with_the_traced_forward_and_backward_pass():
    config = make_config({"model": {"width": 64, "heads": 4, "kv_heads": 2, "mlp_width": 160}, "data.context": 128})
    counted = account(config, 1000).flops_per_token
    traced = trace(config, 1000, differentiate=True)

    assert traced(lambda scope: "scores" not in scope) == counted["matmuls"] + counted["head"]
    # The program multiplies the whole square and masks it; the convention counts the causal part.
    assert traced(lambda scope: "scores" in scope) * 129 / 256 == counted["attention_scores"]


def test_kimi_linear_flops_agree_with_the_traced_program(monkeypatch):
    monkeypatch.setitem(experts.FORMS, "tiled", experts.ragged)  # The tiles' padding is not part of the model.
    shape = {"blocks": 5, "width": 256, "head_dim": 32, "mlp_width": 112, "kimi": {"experts": 64, "active_experts": 8}}
    config = make_config(KIMI, {"model": shape, "data.context": 32})
    counted = account(config, 20_480).flops_per_token
    traced = trace(config, 20_480, differentiate=False)

    forward_matmuls = traced(lambda scope: "sublayer" in scope and "scores" not in scope)
    forward_head = traced(lambda scope: "sublayer" not in scope)
    assert 3 * forward_matmuls == pytest.approx(counted["matmuls"], rel=0.02)
    assert 3 * forward_head == pytest.approx(counted["head"], rel=0.02)


def test_the_gates_of_highway_are_counted():
    config = make_config({"variant": "highway"})
    counted = account(config, VOCAB).flops_per_token
    traced = trace(config, VOCAB, differentiate=True)
    assert traced(lambda scope: "residual_" in scope) == counted["depth_mixing"] > 0
