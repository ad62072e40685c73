"""Cached decoding against the oracle's whole forward pass, and sampling."""

import re

import jax
import numpy as np
import pytest
from scipy.special import softmax

from attnres_jax.base.errors import UserError
from attnres_jax.inference.generation import Generator, Sampling, choose
from tests.support import oracle
from tests.support.helpers import KIMI, VOCAB, make_config, make_program, random_weights
from tests.support.marks import slow_except
from tests.support.schemes import ON_KIMI_LINEAR, ONE_OF_EACH_KIND


def make_generator(*layers, devices=1, chunk=4):
    base = {"model.blocks": 2, "data.context": 16}
    base |= {"residual.sublayers_per_block": 2} if layers[0].get("variant") == "block" else {}
    program = make_program(make_config(base, *layers), devices)
    weights = random_weights(program.model, np.float32)
    layout = jax.tree.map(lambda leaf: leaf.sharding, program.abstract_state.weights)
    return Generator(program, jax.device_put(weights, layout), VOCAB, chunk)


def check_logits(generator):
    """The padding fills whole chunks and parts of one."""
    texts, lengths = np.random.default_rng(0).integers(VOCAB, size=(3, 14), dtype=np.int32), np.array([1, 6, 11])
    expected = oracle.logits(jax.tree.map(np.float64, generator.weights), texts, generator.program.config)
    cursor = generator.prefill([text[:length] for text, length in zip(texts, lengths, strict=True)], 3)
    for step in range(4):
        np.testing.assert_allclose(cursor.logits, expected[range(3), lengths + step - 1], atol=1e-4, rtol=0)
        if step < 3:
            cursor = generator.advance(cursor, texts[range(3), lengths + step])


@pytest.mark.parametrize("variant", slow_except(["prenorm", "block", "full"], ONE_OF_EACH_KIND))
def test_caches_give_the_logits_of_the_whole_pass(variant):
    check_logits(make_generator({"variant": variant}))


@pytest.mark.parametrize("batch", [1, 3])
def test_a_token_updates_the_caches_in_place(batch):
    generator = make_generator({"variant": "prenorm", "model": {"blocks": 1, "width": 128}, "data.context": 256})
    _, caches, span = generator.prefill([[1]] * batch, 200)
    text = generator.feed.lower(generator.weights, np.ones((batch, 1), np.int32), caches, span).compile().as_text()
    arrays = [line for line in text[text.index("ENTRY") :].splitlines() if re.search(r"= f32\[\d+,\d+,257,", line)]
    assert arrays and not [line for line in arrays if " copy(" in line]


@pytest.mark.slow
@pytest.mark.parametrize("variant", ON_KIMI_LINEAR)
def test_the_same_on_kimi_linear(variant):
    check_logits(make_generator({"variant": variant, "model.blocks": ON_KIMI_LINEAR[variant]}, KIMI))


@pytest.mark.slow
@pytest.mark.parametrize(
    "layer",
    [
        {"variant": "full", "model": {"blocks": 6, "kv_heads": 1}},
        {"variant": "block", "model.blocks": 5, "residual.sublayers_per_block": 3},
        {"variant": "block", "model.depth_backend": "direct"},
        {"variant": "full", "residual": {"window": 2, "heads": 2}},
    ],
)
def test_the_same_with_both_phases_and_without(layer):
    check_logits(make_generator(layer))


@pytest.mark.slow
@pytest.mark.parametrize("backbone", [{}, KIMI])
def test_a_prefill_splits_its_history_along_the_sequence(backbone):
    layer = {"variant": "block", "model.blocks": 3, "residual.sublayers_per_block": 3, "mesh.tensor": 2}
    generator = make_generator(layer, backbone, devices=2, chunk=10)
    check_logits(generator)
    cursor = generator.prefill([[1] * 10] * 3, 1)
    with jax.set_mesh(generator.program.mesh):
        lowered = generator.feed.lower(generator.weights, np.ones((3, 10), np.int32), cursor.caches, cursor.span)
    history = [line for line in lowered.compile().as_text().splitlines() if "residual_history" in line]
    assert {time for line in history for time in re.findall(r"= f32\[3,(\d+),(?:\d+,)?8\]", line)} == {"5"}


@pytest.mark.parametrize("top_k", [None, 2, 9])
def test_samples_follow_the_softmax(top_k):
    logits, count = np.array([0.0, 2.0, 1.0, -1.0], np.float32), 20_000
    found = choose(Sampling(2.0, top_k), np.tile(logits, (count, 1)), np.arange(count), 0)
    expected = softmax(np.where(logits >= np.sort(logits)[-min(top_k or 4, 4)], logits / 2, -np.inf))
    assert (np.abs(np.bincount(found, minlength=4) / count - expected) <= 4 * np.sqrt(expected / count)).all()
    assert choose(Sampling(1e-300, top_k), logits[None], np.arange(1), 0) == 1


def test_a_sample_depends_on_the_seed_and_the_prompts_number_alone():
    generator, prompts = make_generator({"model.blocks": 1}), [[1, 2, 3], [4], [4]]

    def sample(prompts, seed, first=0):
        return np.transpose(list(generator.stream(prompts, 8, Sampling(5.0, seed=seed), first))).tolist()

    together = sample(prompts, 7)
    assert together[1:] == sample(prompts[1:], 7, first=1)
    assert together[1] != together[2] and together != sample(prompts, 8)
    with pytest.raises(UserError, match="context of 16"):
        sample([[1] * 17], 0)
