"""Sublayers and optimizers from plugins: the two examples, and each with one fault planted."""

import jax
import numpy as np
import pytest

from attnres_jax.base.errors import UserError
from attnres_jax.contract import check_part, quick_check
from attnres_jax.model.accounting import account
from attnres_jax.records.checkpoints import list_checkpoints
from attnres_jax.training import checkpoints
from attnres_jax.training.stopwatch import NO_TIME
from sweeps.planning.layering import Document
from sweeps.planning.study import load_study
from tests.support.helpers import (
    MICRO,
    ROOT,
    SAMPLES,
    VOCAB,
    loss_and_gradient,
    make_config,
    make_model,
    make_program,
    random_batch,
    random_weights,
    train_steps,
)

MIXER, LION = ROOT / "examples/pooling_mixer.py", ROOT / "examples/lion_optimizer.py"
USES = {MIXER: {"model.mixers": ["pooling"]}, LION: {"optimizer.name": "lion"}}
LION_CALL = "optax.lion(settings.size, settings.b1, settings.b2, weight_decay=0)"


def config_with(example, *layers, edit=None, folder=None):
    plugin = example
    if edit:
        assert edit[0] in example.read_text()
        plugin = folder / example.name
        plugin.write_text(example.read_text().replace(*edit))
    return make_config({"plugins": [str(plugin)]}, USES[example], *layers)


def found_by(config):
    report = check_part(config, *config.own_parts[0])
    return {check: findings[0].severity for check, findings in report.findings.items() if findings}


@pytest.mark.parametrize("example", USES, ids=["sublayer", "optimizer"])
def test_the_examples_keep_their_contracts(example):
    assert found_by(config_with(example)) == {}


@pytest.mark.parametrize(
    ("example", "edit", "check", "severity"),
    [
        (MIXER, ("distance >= 0", "distance >= -1"), "time", "failure"),
        (MIXER, ("mixes_tokens = True", "mixes_tokens = False"), "time", "failure"),
        (MIXER, ("@ self.value(x))", "@ self.value(x - x.mean(axis=0)))"), "batch", "failure"),
        (MIXER, ("== documents[:, None, :]", ">= documents[:, None, :]"), "documents", "failure"),
        (MIXER, ("decay * total + value", "decay * (total + value)"), "decoding", "failure"),
        (MIXER, ("def decode", "def other"), "decoding", "warning"),
        (MIXER, ("self.value(x)), {}", "self.value(x))"), "shapes", "failure"),
        (MIXER, ("weights.astype(x.dtype)", "wheights"), "shapes", "failure"),
        (LION, (LION_CALL, "optax.scale_by_lion()"), "descent", "failure"),
        (LION, (LION_CALL, "optax.adam(3e-4)"), "descent", "warning"),
        (LION, (LION_CALL, "optax.lion(1.0)"), "decay", "warning"),
        (LION, (LION_CALL, "optax.lbfgs()"), "state", "failure"),
        (LION, ('["matrix"]', '["query"]'), "state", "failure"),
    ],
)
def test_a_planted_fault_is_found(example, edit, check, severity, tmp_path):
    assert found_by(config_with(example, edit=edit, folder=tmp_path))[check] == severity


def test_a_sublayer_that_leaks_is_refused_before_training(tmp_path):
    config = config_with(MIXER, edit=("distance >= 0", "distance >= -1"), folder=tmp_path)
    with pytest.raises(UserError, match=r"sublayer 'pooling' cannot be trained. .*pooling_mixer.py:\d+.*later tokens"):
        quick_check(config)


def test_a_sublayer_that_does_not_suit_the_run_is_refused(tmp_path):
    with pytest.raises(UserError, match="three inputs, and the sublayer 'pooling' takes one"):
        account(config_with(MIXER, {"variant": "muddformer"}), VOCAB)
    without_documents = ("x: Array, documents: Array | None = None", "x: Array")
    with pytest.raises(UserError, match="must take `documents`"):
        make_model(config_with(MIXER, {"data.mask_documents": True}, edit=without_documents, folder=tmp_path))
    with pytest.raises(UserError, match="cannot generate"):
        make_model(config_with(MIXER, edit=("def decode", "def other"), folder=tmp_path)).new_caches(1, 4)
    with pytest.raises(UserError, match=r"unknown key 'model.settings.pooling.decai'"):
        config_with(MIXER, {"model.settings.pooling.decai": 0.1})


def test_a_sublayer_that_states_no_flops_is_charged_for_its_products():
    assert account(config_with(MIXER), VOCAB).flops_per_token["attention_scores"] == 3 * 3 * 2 * 6 * 8


def test_an_optimizer_trains_its_roles_at_the_scheduled_rate_with_our_decay():
    config = config_with(LION, {"model.blocks": 1, "optimizer": {"settings.size": 0.5, "weight_decay": 0.3}})
    program, batch = make_program(config), random_batch(config)
    weights = random_weights(program.model, np.float32)
    _, gradient, _ = loss_and_gradient(program, weights, batch)
    state, _ = train_steps(program, [batch], 0.01, weights)

    def first_step(path, size, decay):
        return weights[path] - 0.01 * (size * np.sign(gradient[path]) + decay * weights[path])

    for path, size, decay in [("sublayers.1.up.weight", 0.5, 0.3), ("residual.norms.0.gain", 1, 0)]:
        np.testing.assert_allclose(state.weights[path], first_step(path, size, decay), atol=1e-5)


@pytest.mark.slow
def test_any_optax_state_is_sharded_saved_and_restored(tmp_path):
    odd = "optax.chain(optax.scale_by_adam(mu_dtype='bfloat16'), optax.scale_by_adam(), optax.adafactor(1.0, 2))"
    config = config_with(LION, {"model.blocks": 1, "mesh.fsdp": 2}, edit=(LION_CALL, odd), folder=tmp_path)
    program = make_program(config, 2)
    state, _ = train_steps(program, [random_batch(config)], 0.01)
    with checkpoints.CheckpointWriter(tmp_path / "run", keep=1) as writer:
        writer.save(1, state, checkpoints.SavedProgress(clock=NO_TIME))
    [saved] = list_checkpoints(tmp_path / "run")
    loaded = checkpoints.restore_optimizer(saved, checkpoints.read_progress(saved), program.abstract_state.optimizer)
    jax.tree.map(np.testing.assert_array_equal, loaded, state.optimizer)


def study_of(folder, **more):
    base = MICRO | {"train": {"batch": 1, "tokens_per_param": 5}, "plugins": ["lion.py", str(MIXER)]}
    variants = {
        "prenorm": {},
        "gated": {"residual.scheme": "prenorm", "model.attention_gate": True},
        "lion": {"residual.scheme": "prenorm", "optimizer.name": "lion"},
        "pooling": {"residual.scheme": "prenorm", "model.mixers": ["pooling"]},
    }
    values = {"base": base | {"data.corpus": str(SAMPLES / "store")}, "sizes": ["one"], "variants": variants, **more}
    return load_study(Document("study", values, folder), [])


def test_any_change_can_be_a_variant_with_the_baselines_tokens_and_its_own_flops_and_code(tmp_path):
    (tmp_path / "lion.py").write_text(LION.read_text())
    runs = {variant: run for (_, variant), run in study_of(tmp_path).cells.items()}
    assert len({run.account.tokens for run in runs.values()}) == 1
    gate_flops = 3 * 2 * 8 * 8 * runs["prenorm"].account.tokens
    assert runs["gated"].account.flops - runs["prenorm"].account.flops == gate_flops

    (tmp_path / "lion.py").write_text(LION.read_text().replace("0.99", "0.98"))
    edited = study_of(tmp_path).cells
    assert [name for name, run in runs.items() if edited["one", name].identity != run.identity] == ["lion", "pooling"]


def test_their_settings_are_tuned_for_the_variants_that_have_them(tmp_path):
    (tmp_path / "lion.py").write_text(LION.read_text())
    settings = {"optimizer.settings.b1": [0.8, 0.9], "model.settings.pooling.decay": [0.25, 0.5]}
    study = study_of(tmp_path, tuning={"protocol": "equal", "lrs": [0.01, 0.02, 0.04], "settings": settings})
    keys = {variant: list(space.values) for (_, variant), space in study.spaces.items()}
    assert keys == {"prenorm": [], "gated": [], "lion": [*settings][:1], "pooling": [*settings][1:]}
    at_default, other = (study.run("one", "lion", 0, settings={"optimizer.settings.b1": b1}) for b1 in (0.9, 0.8))
    assert at_default.identity == study.cells["one", "lion"].identity != other.identity
