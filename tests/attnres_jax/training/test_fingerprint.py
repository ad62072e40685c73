"""A fingerprint changes with what the code computes, and not with how it rounds."""

import functools
import json
from pathlib import Path

import jax
import numpy as np
import pytest

from attnres_jax import BlockAttnRes, PreNorm
from attnres_jax.data import batches
from attnres_jax.layers.head import Head
from attnres_jax.records.code import FORWARD_PARTS, TOLERANCE, distance
from attnres_jax.residuals import attnres, dispatch
from attnres_jax.training import optimizer
from attnres_jax.training.fingerprint import probe_of, take_fingerprints
from tests.attnres_jax.residuals.support import registered
from tests.support.helpers import ROOT, make_config

DEEP_BLOCK = {"variant": "block", "model.blocks": 8}
# What this recipe gave when runs first stored it.
STORED = Path(__file__).parents[2] / "samples/fingerprint.json"


def fingerprint(settings):
    (taken,) = take_fingerprints([probe_of(make_config(settings))])
    return taken


@functools.cache
def unedited(variant):
    return fingerprint(DEEP_BLOCK if variant == "block" else {})


def changed_parts(first, second):
    return {part for part in first.numbers if not first.agrees_with(second, [part])}


def test_stored_fingerprints_still_match_with_room_to_spare_and_under_another_depth_loop(monkeypatch):
    stored = json.loads(STORED.read_text())
    fast = unedited("block")
    monkeypatch.setattr(dispatch, "_DEFAULTS", {})
    direct = fingerprint(DEEP_BLOCK)
    assert direct.numbers["step"] != fast.numbers["step"]
    for taken in (fast, direct):
        assert max(distance(taken.numbers[part], numbers) for part, numbers in stored.items()) < TOLERANCE / 10


def test_an_edit_shows_even_if_it_has_no_effect_at_the_initial_weights_or_in_a_shallow_model(monkeypatch):
    before = unedited("block")
    with monkeypatch.context() as patch:
        patch.setattr(attnres, "depth_softmax", lambda scores: jax.nn.softmax(1.01 * scores, axis=0))
        assert changed_parts(before, fingerprint(DEEP_BLOCK)) == {"losses", "depth", "step"}
    monkeypatch.setattr(BlockAttnRes, "reads", lambda self, index, length: range(length)[-4:])
    assert changed_parts(before, fingerprint(DEEP_BLOCK)) == {"depth"}


plain_loss = Head.cross_entropy
plain_rule = optimizer.rule_for


@pytest.mark.parametrize(
    ("owner", "name", "edited", "changes_the_model"),
    [
        (PreNorm, "branch_init_scale", lambda shape: 0.9, True),
        (Head, "cross_entropy", lambda *arguments: 1.001 * plain_loss(*arguments), True),
        (optimizer, "rule_for", lambda *arguments: plain_rule(*arguments)._replace(weight_decay=0.09), False),
        (batches, "_seed_of_epoch", lambda seed, epoch: seed, False),
    ],
)
def test_edits_of_the_initial_weights_the_loss_the_optimizer_and_the_loader_show(
    monkeypatch, owner, name, edited, changes_the_model
):
    before = unedited("prenorm")
    monkeypatch.setattr(owner, name, edited)
    after = fingerprint({})
    assert not before.matches(after)
    assert before.agrees_with(after, FORWARD_PARTS) != changes_the_model


def test_sizes_seeds_and_trials_share_a_probe_which_grows_only_as_far_as_the_scheme_needs():
    other = {"model.width": 64, "model.heads": 4, "seed": 3, "optimizer.lr": 0.1, "optimizer.queries.lr_scale": 10.0}
    assert probe_of(make_config(DEEP_BLOCK)) == probe_of(make_config(DEEP_BLOCK, other))
    for heads, width in [(32, 64), (3, 192)]:
        probe = probe_of(make_config(DEEP_BLOCK, {"model.width": 192, "residual.heads": heads}))
        assert json.loads(probe.settings)["model"]["width"] == width


def test_a_probe_keeps_a_context_that_the_scheme_needs():
    class ByPosition(PreNorm):
        def write(self, index, carry, output, memo):
            return carry + output * np.arange(6)[:, None]

    with registered(ByPosition) as config:
        assert json.loads(probe_of(config).settings)["data"]["context"] == 6


def test_a_plugin_that_cannot_run_on_a_cpu_is_known_by_the_hashes_of_the_files():
    planted = ROOT / "tests/attnres_jax/contract/planted.py"
    taken = fingerprint({"variant": "CannotRunHere", "plugins": [str(planted)]})
    assert taken.numbers == {}
    assert taken.matches(taken)
    assert not taken.matches(taken.model_copy(update={"source": "edited"}))
