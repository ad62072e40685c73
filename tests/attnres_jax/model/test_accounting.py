import math

import jax
import jax.extend
import pytest

from attnres_jax.layers import experts
from attnres_jax.model.accounting import account
from attnres_jax.nn.params import bind, parameters
from attnres_jax.residuals.registry import BUILT_IN
from tests.support.helpers import KIMI, VOCAB, make_config, make_model, random_batch


def test_a_hand_count():
    model = {"blocks": 2, "width": 8, "heads": 4, "kv_heads": 2, "mlp_width": 16}
    found = account(make_config({"variant": "block", "model": model, "residual.sublayers_per_block": 3}), 100)
    matrices = 2 * ((8 * 8 + 8 * 4 + 8 * 4 + 8 * 8) + 3 * 8 * 16)
    assert found.params_by_part == {"backbone": matrices, "residual": 3 * 5 * 8, "embedding": 800, "head": 800}
    assert found.params == matrices + 120
    assert found.total_params == matrices + 120 + 1600
    visible_pairs, sources = 1 + 2 + 3 + 4 + 5 + 6, 1 + 2 + 2 + 2 + 3
    assert found.flops_per_token == {
        "matmuls": 6 * matrices,
        "attention_scores": 2 * 6 * (8 + 8) * visible_pairs / 6,
        "head": 6 * 800,
        "depth_mixing": 6 * (8 + 8) * sources,
    }
    assert found.tokens == 10 * 2 * 6
    assert isinstance(found.flops, float)
    assert found.flops == 120 * sum(found.flops_per_token.values())


@pytest.mark.parametrize("budget", [{"tokens_per_param": 20}, {"flops": 1e9}, {"tokens": 50_000}])
def test_the_token_budget_is_the_same_for_every_scheme(budget):
    accounts = {name: account(make_config({"variant": name, "train": budget}), VOCAB) for name in BUILT_IN}
    assert len({one.tokens for one in accounts.values()}) == 1
    base = accounts["prenorm"]
    spent = {
        "tokens_per_param": base.tokens / base.params_by_part["backbone"],
        "flops": base.flops,
        "tokens": base.tokens,
    }
    assert all(spent[key] == pytest.approx(value, rel=1e-3) for key, value in budget.items())


def traced_flops(jaxpr, scope="", repeats=1):
    """(name stack, FLOPs) of every matrix product in a traced program."""
    for equation in jaxpr.eqns:
        name = f"{scope}/{equation.source_info.name_stack}"
        if equation.primitive.name in ("dot_general", "ragged_dot_general"):
            numbers = equation.params.get("dimension_numbers")
            (axes, _), _ = numbers or equation.params["ragged_dot_dimension_numbers"].dot_dimension_numbers
            contracted = math.prod(equation.invars[0].aval.shape[axis] for axis in axes)
            yield name, 2 * repeats * contracted * math.prod(equation.outvars[0].aval.shape)
        inner = list(jax.extend.core.jaxprs_in_params(equation.params))
        for sub in inner[:1] if equation.primitive.name == "cond" else inner:
            yield from traced_flops(sub, name, repeats * equation.params.get("length", 1))


def trace(config, vocab, differentiate):
    model = type(make_model(config))(config, vocab)
    weights = {path: param.get_value() for path, param in parameters(model).items()}

    def loss(weights):
        return bind(model, weights).losses(random_batch(config))[0].sum()

    products = list(traced_flops(jax.make_jaxpr(jax.grad(loss) if differentiate else loss)(weights).jaxpr))
    tokens = config.train.batch * config.data.context
    return lambda keep: sum(flops for name, flops in products if keep(name)) / tokens


def test_dense_flops_agree_with_the_traced_forward_and_backward_pass():
    config = make_config({"model": {"width": 64, "heads": 4, "kv_heads": 2, "mlp_width": 160}, "data.context": 128})
    counted, traced = account(config, 1000).flops_per_token, trace(config, 1000, differentiate=True)
    assert traced(lambda name: "scores" not in name) == counted["matmuls"] + counted["head"]
    # The program multiplies the whole square and masks it; the convention counts the causal part.
    assert traced(lambda name: "scores" in name) * 129 / 256 == counted["attention_scores"]


def test_kimi_linear_flops_agree_with_the_traced_program(monkeypatch):
    monkeypatch.setattr(experts, "tiled", experts.ragged)  # The tiles' padding is not part of the model.
    shape = {"blocks": 5, "width": 256, "head_dim": 32, "mlp_width": 112, "kimi": {"experts": 64, "active_experts": 8}}
    config = make_config(KIMI, {"model": shape, "data.context": 32})
    counted, traced = account(config, 20_480).flops_per_token, trace(config, 20_480, differentiate=False)
    assert 3 * traced(lambda name: "sublayer" in name and "scores" not in name) == pytest.approx(
        counted["matmuls"], 0.02
    )
    assert 3 * traced(lambda name: "sublayer" not in name) == pytest.approx(counted["head"], rel=0.02)


def test_highways_gates_are_counted():
    config = make_config({"variant": "highway"})
    traced = trace(config, VOCAB, differentiate=True)
    assert traced(lambda name: "residual_" in name) == account(config, VOCAB).flops_per_token["depth_mixing"] > 0
