"""Each choice of the backbone, against the oracle: in values and gradients, in decoding, and on meshes."""

import functools

import jax
import numpy as np
import pytest

from attnres_jax.base.errors import UserError
from attnres_jax.inference.generation import Generator
from attnres_jax.model.accounting import account
from attnres_jax.nn.params import bind
from tests.support import oracle
from tests.support.helpers import (
    KIMI,
    VOCAB,
    assert_trees_close,
    in_float64,
    loss_and_gradient,
    make_config,
    make_model,
    make_program,
    random_batch,
    random_weights,
)
from tests.support.marks import slow, slow_except

EXPERTS = {"experts": 4, "active_experts": 2}
# Between them they have every choice, each beside every kind of sublayer that it bears on.
CASES = {
    "modern": {
        "model": {"blocks": 2, "mixers": ["window", "attention"], "sliding_window": 3, "kv_heads": 1, "qk_norm": True},
        "model.attention_gate": True,
        "model.tie_embeddings": True,
        "model.embedding_scale": 0.7,
        "model.activation": "geglu",
        "model.rope_base": 10,
        "model.head_dim": 8,
        "model.rope_scaling": {"factor": 4, "original_context": 32},
    },
    "experts": {
        "model": {"blocks": 2, "feed_forwards": ["mlp", "moe"], "kimi": EXPERTS, "activation": "relu2"},
        "model.sliding_window": 4,
        "model.rope_scaling.factor": 3,
        "residual": {"scheme": "block", "sublayers_per_block": 2, "value_norm": True, "key_share": 0.5},
    },
    "hybrid": {
        "model": {"blocks": 2, "mixers": ["kda", "mla"], "sliding_window": 4, "qk_norm": True, "attention_gate": True},
        "model.kimi": {"chunk": 8, "decay_bound": -5},
        "model.activation": "gelu",
        "residual": {"scheme": "block", "sublayers_per_block": 2, "split_queries": True},
    },
    "masked": {
        "model": {"blocks": 4, "mixers": ["kda", "window", "mla", "attention"], "sliding_window": 3, "kimi.chunk": 8},
        "data.mask_documents": True,
    },
}
every_case = pytest.mark.parametrize("case", slow_except(["modern"], CASES))


def config_of(case, *layers):
    return make_config({"data.context": 11}, CASES[case], *layers)


def with_separators(config):
    batch = random_batch(config)
    batch[0, [2, 3, 9]] = 0
    batch[1, 8] = 0
    return batch


@every_case
def test_it_matches_the_oracle_and_decodes_as_the_full_pass(case, x64):
    config = in_float64(config_of(case))
    program, batch = make_program(config), with_separators(config)
    weights = random_weights(program.model)
    loss, gradient, _ = jax.jit(program.loss_and_gradient)(weights, batch)
    np.testing.assert_allclose(loss, oracle.loss(weights, batch, config), rtol=1e-11)
    oracle.assert_gradient(functools.partial(oracle.loss, batch=batch, config=config), weights, gradient)

    tokens = batch[:, :-1].copy()
    tokens[:, 5:] = np.maximum(tokens[:, 5:], 1)  # Generating stops at a separator.
    expected = oracle.logits(weights, tokens, config)
    generator = Generator(program, weights, VOCAB, chunk=4)
    cursor = generator.prefill([tokens[0, :7].tolist(), tokens[1, :5].tolist()], room=4)
    for step in range(4):
        np.testing.assert_allclose(cursor.logits, expected[[0, 1], [6 + step, 4 + step]], atol=1e-9)
        cursor = generator.advance(cursor, tokens[[0, 1], [7 + step, 5 + step]])


@pytest.mark.parametrize("dtype", ["float32", slow("bfloat16")])
def test_with_masks_one_document_changes_no_logit_of_another(dtype):
    config = config_of("masked", {"model.dtype": dtype, "data.context": 24})
    model = make_model(config)
    forward = jax.jit(lambda weights, tokens: bind(model, weights)(tokens))
    logits = functools.partial(forward, random_weights(model, np.float32))
    tokens = np.maximum(random_batch(config)[:, :-1], 1)
    tokens[:, [5, 13]] = 0
    changed = tokens.copy()
    changed[:, 6:13] = changed[:, 6:13] % (VOCAB - 1) + 1

    is_changed = np.any(np.asarray(logits(tokens)) != np.asarray(logits(changed)), axis=(0, 2))

    assert np.flatnonzero(is_changed).tolist() == list(range(6, 13))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "layout"),
    [
        ("modern", {"mesh.fsdp": 2, "train.gather_once": False}),
        ("experts", {"mesh.tensor": 2, "mesh.expert": 2}),
        ("hybrid", {"mesh.tensor": 2}),
        ("masked", {"mesh.stage": 2}),
    ],
)
def test_a_mesh_changes_no_gradient(case, layout):
    def measure(layout, devices):
        config = in_float64(config_of(case, {"train.batch": 4, "data.context": 12}, layout))
        program = make_program(config, devices)
        with jax.enable_x64(True):
            return loss_and_gradient(program, random_weights(program.model), with_separators(config))[1]

    assert_trees_close(measure(layout, 4), measure({}, 1), 1e-9)


@pytest.mark.parametrize(
    ("settings", "more_params", "more_forward_flops"),
    [
        ({"model.qk_norm": True}, 3 * 2 * 4, 0),
        ({"model.attention_gate": True}, 3 * 8 * 8, 2 * 3 * 8 * 8),
        ({"model.activation": "gelu"}, -3 * 8 * 12, -2 * 3 * 8 * 12),
        ({"model.tie_embeddings": True}, -VOCAB * 8, 0),
        # Six tokens see 1, 2, 2, 2, 2 and 2 in place of 1 to 6, with a key and a value of 8 channels in all.
        ({"model.sliding_window": 2}, 0, 3 * 2 * 16 * (11 - 21) / 6),
        ({"model.sliding_window": 2, "model.mixers": ["attention", "window"]}, 0, 2 * 16 * (11 - 21) / 6),
    ],
)
def test_each_choice_is_counted(settings, more_params, more_forward_flops):
    plain, changed = account(make_config(), VOCAB), account(make_config(settings), VOCAB)
    assert changed.total_params - plain.total_params == more_params
    assert (changed.flops - plain.flops) / plain.tokens == pytest.approx(3 * more_forward_flops)


def test_kimi_linear_is_a_name_for_its_pattern():
    spelt_out = {"mixers": ["kda", "kda", "kda", "mla", "mla"], "feed_forwards": ["mlp", *["moe"] * 4]}
    named = make_config(KIMI, {"model.blocks": 5})
    same = make_config(KIMI, {"model": {"blocks": 5, "backbone": "dense", **spelt_out}})
    assert named.model.kinds == same.model.kinds and account(named, VOCAB) == account(same, VOCAB)


def test_under_base_width_a_tied_table_starts_and_learns_as_a_head_and_its_rows_keep_their_size():
    def table(width):
        shape = {"width": width, "heads": width // 4, "tie_embeddings": True, "qk_norm": True, "attention_gate": True}
        program = make_program(make_config({"model": shape, "optimizer.base_width": 16}))
        rows = program.model.embedding_factor * program.initial_weights(["embedding"])["embedding"]
        rates = {path: scaling.adamw for path, scaling in program.scalings.items()}
        return float(rows.std()), program.model.embedding_factor * rates["embedding"], rates

    (narrow_size, narrow_move, _), (wide_size, wide_move, rates) = table(16), table(64)
    assert narrow_size == pytest.approx(1, abs=0.1) == wide_size and narrow_move == pytest.approx(wide_move)
    assert [rates[f"sublayers.0.{path}"] for path in ("gate.weight", "query_norm.gain")] == [0.25, 1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.mixers": ["window"]}, "needs sliding_window"),
        ({"model.mixers": ["attention"] * 4}, "has 4 entries, but there are only 3 blocks"),
        ({"model.mixers": ["moe"]}, "'moe' cannot be among the mixers"),
        ({"model.feed_forwards": ["kda"]}, "'kda' cannot be among the feed_forwards"),
        ({"model.mixers": ["atention"]}, "unknown sublayer 'atention'. Did you mean 'attention'"),
        ({"model.mixers": []}, "at least 1 item"),
        ({"model.feed_forwards": ["moe"], "model.mlp_width": None}, "needs mlp_width"),
        ({"model.kimi.experts": 16}, "no use for 'kimi.experts'"),
        ({"model.mixers": ["kda"], "model.qk_norm": True}, "no use for 'qk_norm'"),
        ({"model.mixers": ["mla"], "model.kv_heads": 1}, "no use for 'kv_heads'"),
        ({"model.qk_norm": True, "optimizer.qk_clip": 100}, "would do nothing"),
        ({"model.mixers": ["kda"], "optimizer.qk_clip": 100}, "needs softmax attention"),
        ({"model.settings.mine.size": 1}, "settings.mine is for no sublayer"),
        ({"optimizer.name": "muom"}, "unknown optimizer 'muom'. Did you mean 'muon'"),
        ({"mesh.expert": 2}, "needs a model with experts"),
    ],
)
def test_a_pattern_that_does_not_fit_the_other_settings_is_refused(settings, message):
    with pytest.raises(UserError, match=message):
        make_config(settings)
