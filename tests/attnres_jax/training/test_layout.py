"""The choice of a mesh and of accumulation, the estimate behind it, and padded batches."""

import functools
import re

import jax
import numpy as np
import pytest
from hypothesis import given, strategies

from attnres_jax.base.errors import UserError
from attnres_jax.model.accounting import account
from attnres_jax.parallel import hardware
from attnres_jax.records.run import RunRecord
from attnres_jax.training.layout import estimated_bytes, is_likely_to_fit, lay_out, memory_advice, open_settings
from sweeps.folders import run_files
from sweeps.planning.layering import read_document
from sweeps.planning.runs import load_run
from sweeps.planning.study import load_study
from tests.attnres_jax.training.runs import plan, train
from tests.support.helpers import (
    KIMI,
    ROOT,
    VOCAB,
    assert_trees_close,
    in_float64,
    loss_and_gradient,
    make_config,
    make_program,
    random_batch,
    random_weights,
)
from tests.support.marks import slow

GIB = 2**30


@functools.cache
def preset(study, size, *assignments):
    loaded = load_study(read_document(study, ["studies"]), [f"sizes=[{size}]", "tuning=null", *assignments], False)
    return [loaded.cells[size, variant] for variant in loaded.config.variants]


@given(strategies.sampled_from([1, 2, 3, 8, 24, 64]), strategies.integers(8, 200))
def test_all_variants_get_one_layout_that_uses_every_device_and_fits_if_one_row_does(devices, gigabytes):
    runs = preset("gpu", "85M")
    first, *others = (lay_out(run.config, run.account, devices, gigabytes * 1e9) for run in runs)
    assert all((other.mesh, other.train) == (first.mesh, first.train) for other in others)
    assert first.mesh.data * first.mesh.fsdp == devices
    assert is_likely_to_fit(first, runs[0].account, gigabytes * 1e9)


def test_what_a_study_sets_is_kept_and_a_cpu_changes_nothing():
    def chosen(memory, *assignments):
        run, *_ = preset("paper", "194M", "variants=[prenorm]", *assignments)
        config = lay_out(run.config, run.account, 16, memory)
        return config.mesh.data, config.mesh.fsdp, config.train.accumulate

    assert chosen(None) == (16, 1, 1)
    data, fsdp, accumulate = chosen(32 * GIB)
    assert data * fsdp == 16 and fsdp > 1 and accumulate > 1
    assert chosen(32 * GIB, "train.accumulate=1") == (data, fsdp, 1)
    assert chosen(32 * GIB, "mesh.fsdp=1")[:2] == (16, 1)


@pytest.mark.parametrize("settings", [{}, {"train.accumulate": 1}, {"mesh.fsdp": 1}])
def test_a_worker_learns_which_settings_the_study_left_open(tmp_path, settings):
    run = plan(settings)
    run_files.announce(run, tmp_path)
    announced = run_files.plan_announced_run(RunRecord.read(tmp_path), tmp_path)
    assert open_settings(announced.config) == open_settings(run.config)
    assert len(open_settings(run.config)) == 2 - len(settings)


@pytest.mark.parametrize(
    ("study", "size", "variant", "devices", "compiled_gb"),
    [
        ("gpu", "85M", "prenorm", 1, 22.9),
        ("gpu", "85M", "full", 1, 25.2),
        ("paper", "194M", "block", 8, 42.7),
        ("paper", "528M", "prenorm", 8, 34.2),
    ],
)
def test_the_estimate_is_near_what_the_compiler_gave_for_h100s(study, size, variant, devices, compiled_gb):
    run, *_ = preset(study, size, f"variants=[{variant}]")
    config = lay_out(run.config, run.account, devices, hardware.CHIPS["h100"].usable_memory)
    assert 0.9 < estimated_bytes(config, run.account) / (compiled_gb * 1e9) < 1.3


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [{}, {"model.remat": True, "variant": "block"}, {"train.accumulate": 4}, KIMI | {"model.head_dim": 32}],
    ids=["plain", "remat", "parts", "kimi"],
)
def test_the_estimate_is_near_what_the_cpu_compiler_needs(settings):
    shape = {"model": {"blocks": 4, "width": 128, "heads": 4, "mlp_width": 256}, "data.context": 256, "train.batch": 8}
    config = make_config(shape, settings)
    program = make_program(config)
    memory = program.compile(program.lower_train_step()).memory_analysis()
    needed = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    counted = account(config, VOCAB)
    assert 0.85 < estimated_bytes(lay_out(config, counted, 1, None), counted) / needed < 2.5


PADDED = {"model.blocks": 2, "train.batch": 5, "variant": "block"}


def measure(backbone, settings, devices):
    """In float64, since at these random weights float32's own rounding moves KDA's gradients by 3e-5."""
    config = in_float64(make_config(PADDED, KIMI if backbone == "kimi" else {}, settings))
    program = make_program(config, devices)
    batch = np.resize(random_batch(config), (program.rows, config.data.context + 1))
    with jax.enable_x64(True):
        return program.rows, *loss_and_gradient(program, random_weights(program.model), batch)


@functools.cache
def unpadded(backbone):
    return measure(backbone, {}, devices=1)


@pytest.mark.parametrize(
    ("backbone", "settings", "devices", "rows"),
    [
        ("dense", {"train.accumulate": 2}, 2, 8),
        slow("dense", {"mesh.stage": 2}, 4, 8),
        slow("kimi", {"train.accumulate": 3, "model.remat": True}, 1, 6),
        slow("kimi", {"mesh.expert": 2, "mesh.fsdp": 2}, 8, 8),
        slow("kimi", {"mesh.stage": 2}, 4, 8),
    ],
)
def test_padding_changes_no_loss_gradient_or_expert_load(backbone, settings, devices, rows):
    padded_rows, loss, gradient, stats = measure(backbone, settings, devices)
    real_rows, expected_loss, expected_gradient, expected_stats = unpadded(backbone)
    assert (real_rows, padded_rows) == (5, rows)
    assert loss == pytest.approx(expected_loss, abs=1e-9)
    assert_trees_close(gradient, expected_gradient, 1e-9)
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-9), stats, expected_stats)
    assert any("load" in site for site in stats) == (backbone == "kimi")


@pytest.mark.slow
def test_a_run_that_is_padded_and_laid_out_for_little_memory_ends_on_the_same_loss(tmp_path, monkeypatch):
    settings = {"train.batch": 25, "train.steps": 6}
    devices = jax.devices()

    def train_on(count):
        monkeypatch.setattr(jax, "devices", lambda: devices[:count])
        monkeypatch.setattr(jax, "device_count", lambda: count)
        return train(tmp_path / str(count), settings)

    plain = train_on(1)
    monkeypatch.setattr(hardware, "device_memory", lambda: 400_000)
    tight = train_on(2)
    assert tight.accumulate > 1 and tight.padded_rows > 0 and plain.padded_rows is None
    assert tight.val_loss == pytest.approx(plain.val_loss, abs=1e-5)
    assert tight.backends == {"attention": "plain", "depth": "direct"}


def test_a_scheme_that_learns_from_the_whole_batch_is_neither_padded_nor_taken_in_parts():
    plugin = [f"plugins=[{ROOT / 'examples/sublayer_dropout.py'}]", "variant=sublayer_dropout"]
    run = load_run(read_document("tiny", ["runs"]), plugin)
    assert lay_out(run.config, run.account, 2, memory=1e6).train.accumulate == 1
    with pytest.raises(UserError, match=r"train.batch \(16\) would be padded to 18"):
        lay_out(run.config, run.account, 3, None)


@pytest.mark.parametrize(
    ("study", "size", "devices", "chip"),
    [
        ("paper", "528M", 8, "h100"),
        ("paper", "436M", 64, "h100"),
        ("paper", "194M", 32, "v5p"),
        ("gpu", "85M", 8, "l4"),
    ],
)
def test_following_any_advice_on_memory_lowers_it(study, size, devices, chip):
    def laid_out(*assignments):
        run = preset(study, size, "variants=[block]", *assignments)[0]
        return lay_out(run.config, run.account, devices, hardware.CHIPS[chip].usable_memory), run.account

    changes, kept = memory_advice(*laid_out()).split("Also set")
    for change in changes.split("; or "):
        followed = laid_out(*re.findall(r"\w[\w.]+=\w+", f"{kept} {change}"))
        assert estimated_bytes(*followed) < estimated_bytes(*laid_out()), change
