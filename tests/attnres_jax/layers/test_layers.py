import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import log_softmax

from attnres_jax.layers import experts, softmax_attention
from attnres_jax.layers.delta_rule import delta_rule
from attnres_jax.layers.flash import splash
from attnres_jax.layers.head import Head
from attnres_jax.nn.params import bind
from tests.support import oracle
from tests.support.helpers import (
    KIMI,
    assert_trees_close,
    counting_batches,
    initial_weights,
    make_config,
    make_model,
    make_program,
    random_batch,
    random_weights,
    train_steps,
)


def test_grouped_query_attention_matches_the_oracle():
    config = make_config({"model": {"heads": 4, "kv_heads": 2, "head_dim": 6, "rope_base": 50.0}})
    layer, x = make_model(config).sublayers[0], np.random.default_rng(0).normal(size=(2, 9, 8))
    weights = random_weights(layer)
    expected = oracle.attend(*oracle.grouped_heads(weights, x, config.model)) @ weights["output.weight"]
    np.testing.assert_allclose(jax.jit(lambda w, x: bind(layer, w)(x)[0])(weights, x), expected, atol=1e-5)


def test_attention_in_query_blocks_is_the_same_attention(monkeypatch, x64):
    monkeypatch.setattr(softmax_attention, "QUERY_BLOCK", 4)
    inputs = dict(zip("qkv", np.random.default_rng(0).normal(size=(3, 2, 10, 2, 4)), strict=True))
    mixed, largest = jax.jit(softmax_attention.causal_attention)(*inputs.values())
    np.testing.assert_allclose(mixed.reshape(2, 10, -1), oracle.attend(**inputs), atol=1e-12)
    np.testing.assert_allclose(largest, oracle.attention_logits(inputs["q"], inputs["k"]).max((0, 2, 3)))
    gradient = jax.jit(jax.grad(lambda a: jnp.sin(softmax_attention.causal_attention(a["q"], a["k"], a["v"])[0]).sum()))
    oracle.assert_gradient(lambda a: np.sin(oracle.attend(**a)).sum(), inputs, gradient(inputs))


def delta_inputs(length, decay, dtype):
    random = np.random.default_rng(length)
    q, k, v = random.normal(size=(3, 2, length, 2, 4))
    inputs = {
        "q": q,
        "k": k / np.linalg.norm(k, axis=-1, keepdims=True),
        "v": v[..., :3],
        "g": -decay * random.uniform(size=q.shape),
        "beta": random.uniform(size=q.shape[:3]),
    }
    return {name: array.astype(dtype) for name, array in inputs.items()}


def chunked_with_gradient(inputs, chunk):
    def total(a):
        output, _ = delta_rule(a["q"], a["k"], a["v"], a["g"], a["beta"], chunk)
        return jnp.sin(output).sum(), output

    return jax.jit(jax.grad(total, has_aux=True))(inputs)


@pytest.mark.parametrize(("length", "chunk"), [(1, 8), (16, 8), (37, 16), (150, 64)])
def test_chunkwise_kda_is_the_token_recurrence(length, chunk, x64):
    inputs = delta_inputs(length, 0.3, np.float64)
    gradient, output = chunked_with_gradient(inputs, chunk)
    np.testing.assert_allclose(output, oracle.delta_recurrence(**inputs), atol=1e-11)
    oracle.assert_gradient(lambda a: np.sin(oracle.delta_recurrence(**a)).sum(), inputs, gradient)


@pytest.mark.parametrize("decay", [0.0, 16.0, 16.0 * 100])
def test_chunkwise_kda_stays_finite_and_right_under_the_strongest_decay(decay):
    inputs = delta_inputs(100, decay, np.float32)
    gradient, output = chunked_with_gradient(inputs, 64)
    assert all(np.isfinite(leaf).all() for leaf in gradient.values())
    expected = oracle.delta_recurrence(**jax.tree.map(np.float64, inputs))
    np.testing.assert_allclose(output, expected, atol=1e-3 * np.abs(expected).max())


def test_kda_starts_in_the_published_ranges():
    weights = initial_weights(make_model(make_config(KIMI, {"model.heads": 64})).sublayers[0])
    rate, step = np.exp(weights["log_rate"]), np.logaddexp(0, weights["step_bias"])
    assert 1 <= rate.min() < 3 and 14 < rate.max() <= 16
    assert 0.001 <= step.min() < 0.0015 and 0.07 < step.max() <= 0.1


def test_kimi_linear_interleaves_three_to_one_and_ends_on_mla():
    names = [type(layer).__name__ for layer in make_model(make_config(KIMI, {"model.blocks": 6})).sublayers]
    assert names[::2] == ["KDA", "KDA", "KDA", "MLA", "KDA", "MLA"]
    assert names[1::2] == ["SwiGLU"] + ["MoE"] * 5


@pytest.mark.parametrize("form", [experts.tiled, experts.ragged])
@settings(max_examples=25)
@given(cuts=st.lists(st.integers(0, 96) | st.sampled_from([0, 96]), min_size=3, max_size=3))
def test_grouped_experts_equal_a_loop_whatever_the_loads(form, cuts):
    random, sizes = np.random.default_rng(0), np.diff([0, *sorted(cuts), 96]).astype(np.int32)
    rows = random.normal(size=(96, 5))
    weights = experts.ExpertWeights(*random.normal(size=(2, 4, 5, 3)), random.normal(size=(4, 3, 5)))
    owners = np.repeat(range(4), sizes)
    expected = [oracle.swiglu(row, *(w[owner] for w in weights)) for row, owner in zip(rows, owners, strict=True)]
    np.testing.assert_allclose(jax.jit(form)(rows, sizes, weights), expected, atol=1e-4)


def test_expert_work_follows_the_active_experts():
    def flops(count):
        weights = experts.ExpertWeights(*(jax.ShapeDtypeStruct((count, 256, 256), jnp.float32),) * 3)
        rows, sizes = (jax.ShapeDtypeStruct((16384, 256), jnp.float32), jax.ShapeDtypeStruct((count,), jnp.int32))
        return jax.jit(experts.tiled).lower(rows, sizes, weights).cost_analysis()["flops"]

    needed = 16384 * 3 * 2 * 256 * 256
    assert needed <= flops(8) < 1.3 * needed
    assert needed <= flops(256) < 1.3 * needed


@pytest.mark.slow
def test_the_bias_evens_out_the_load_in_training():
    def final_imbalance(rate):
        kimi = {"experts": 8, "balance_rate": rate}
        config = make_config(KIMI, {"model.blocks": 2, "model.kimi": kimi, "train.batch": 16})
        program = make_program(config)
        weights = initial_weights(program.model)
        weights["sublayers.3.bias"] = np.float32([0.6, 0.6, 0, 0, 0, 0, 0, 0])
        state, metrics = train_steps(program, counting_batches(config, 150), 1e-3, weights)
        assert metrics[0]["expert_imbalance"] > 3
        np.testing.assert_allclose(state.weights["sublayers.3.bias"].sum(), 1.2, atol=1e-4)
        return np.mean([one["expert_imbalance"] for one in metrics[-20:]])

    assert final_imbalance(0.005) < 1.5
    assert final_imbalance(0.0) > 3


@pytest.mark.parametrize(
    ("settings", "heads_of"),
    [({}, oracle.grouped_heads), ({"model.kv_heads": 1}, oracle.grouped_heads), (KIMI, oracle.latent_heads)],
)
def test_qk_clip_caps_the_offending_head_alone(settings, heads_of):
    config = make_config(settings, {"model.blocks": 1})
    layer, x = (make_model(config).sublayers[0], np.random.default_rng(0).normal(size=(2, 6, 8)).astype(np.float32))
    weights = random_weights(layer, np.float32)

    def largest(weights):
        return oracle.attention_logits(*heads_of(weights, x, config.model)[:2]).max((0, 2, 3))

    before = largest(weights)
    bound = bind(layer, jax.tree.map(jnp.asarray, weights))
    bound.after_update(bound(x)[1], float(before.mean()))
    clipped = {f"{name}.weight": np.asarray(getattr(bound, name).weight[...]) for name in ("query", "key")}
    np.testing.assert_allclose(largest(weights | clipped), np.minimum(before, before.mean()), rtol=1e-5)


def test_qk_clip_is_part_of_the_step():
    def query_norm(settings):
        config = make_config({"model.blocks": 1}, settings)
        state, _ = train_steps(make_program(config), [random_batch(config)], 0.0)
        return np.linalg.norm(state.weights["sublayers.0.query.weight"])

    assert query_norm({"optimizer.qk_clip": 0.01}) < 0.2 * query_norm({})


def test_the_chunked_loss_is_the_plain_loss():
    head, random = Head(4, 20_001), np.random.default_rng(0)
    inputs = {"weight": random.normal(size=(20_001, 4)).astype("f"), "x": random.normal(size=(1, 5, 4)).astype("f")}
    targets = np.array([[0, 6783, 6784, 13_568, 20_000]])

    def plain(a, log_softmax):
        return -log_softmax(a["x"] @ a["weight"].T, axis=-1)[0, np.arange(5), targets[0]].sum()

    loss, gradient = jax.value_and_grad(lambda a: bind(head, a).cross_entropy(a["x"], targets).sum())(inputs)
    np.testing.assert_allclose(loss, plain(jax.tree.map(np.float64, inputs), log_softmax), rtol=1e-6)
    assert_trees_close(gradient, jax.grad(plain)(inputs, jax.nn.log_softmax), 1e-5)


def test_the_loss_never_holds_all_logits_of_a_large_vocabulary():
    head, tokens, vocab = Head(16, 163_840), 2048, 163_840
    inputs = {"weight": jax.ShapeDtypeStruct((vocab, 16), "f"), "x": jax.ShapeDtypeStruct((2, tokens // 2, 16), "f")}
    gradient = jax.jit(jax.grad(lambda a, targets: bind(head, a).cross_entropy(a["x"], targets).sum()))
    memory = gradient.lower(inputs, np.zeros((2, tokens // 2), np.int32)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 0.25 * 4 * tokens * vocab


@pytest.mark.slow
@pytest.mark.parametrize(("kv_heads", "key_size"), [(1, 128), (2, 192)])
def test_the_tpu_kernel_in_interpret_mode_is_the_same_attention(kv_heads, key_size):
    random = np.random.default_rng(0)
    shapes = {"q": (2, key_size), "k": (kv_heads, key_size), "v": (kv_heads, 128)}
    inputs = {name: random.normal(size=(1, 384, *shape)).astype("f") for name, shape in shapes.items()}

    def with_gradient(attention):
        def total(a):
            mixed = attention(a["q"], a["k"], a["v"])
            return jnp.sin(mixed).sum(), mixed

        gradient, mixed = jax.jit(jax.grad(total, has_aux=True))(inputs)
        return {**gradient, "mixed": mixed}

    kernel = with_gradient(lambda q, k, v: splash(q * key_size**-0.5, k, v, interpret=True))
    assert_trees_close(kernel, with_gradient(lambda *qkv: softmax_attention.causal_attention(*qkv)[0]), 1e-4)
