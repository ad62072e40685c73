import functools

import jax
import numpy as np
import pytest

from attnres_jax.base.errors import UserError
from attnres_jax.parallel.mesh import mesh_shape
from attnres_jax.records.checkpoints import list_checkpoints
from attnres_jax.records.run import Timings
from attnres_jax.residuals import attnres
from attnres_jax.residuals.tracing import equations
from attnres_jax.residuals.two_phase import loop
from attnres_jax.training.checkpoints import (
    CheckpointWriter,
    SavedProgress,
    read_progress,
    restore_optimizer,
    restore_weights,
)
from attnres_jax.training.program import TrainState
from tests.support.helpers import (
    KIMI,
    assert_trees_close,
    counting_batches,
    loss_and_gradient,
    make_config,
    make_program,
    random_batch,
    random_weights,
    train_steps,
)
from tests.support.marks import slow

BASE = {"model.blocks": 2, "train.batch": 8}
MODELS = {
    "prenorm": {},
    "block": {"variant": "block", "residual.sublayers_per_block": 3},
    "full": {"variant": "full"},
    "mhc": {"variant": "mhc"},
    "kimi": {"variant": "block", **KIMI},
}


def measure(model, settings, devices):
    config = make_config(BASE, MODELS[model], settings)
    program = make_program(config, devices)
    return loss_and_gradient(program, random_weights(program.model, np.float32), random_batch(config))


@functools.cache
def on_one_device(model):
    return measure(model, {}, 1)


@pytest.mark.parametrize(
    ("model", "settings", "devices"),
    [
        slow("prenorm", {"mesh.fsdp": 2, "model.remat": True}, 4),
        slow("block", {}, 8),
        slow("block", {"mesh.fsdp": 8, "model.remat": True}, 8),
        ("block", {"train.accumulate": 4}, 1),
        ("block", {"mesh.tensor": 2, "mesh.fsdp": 2}, 8),
        slow("kimi", {"mesh.expert": 4, "model.remat": True, "train.accumulate": 2}, 4),
        slow("kimi", {"mesh.expert": 2, "mesh.tensor": 2, "mesh.fsdp": 2}, 8),
        slow("full", {"mesh.fsdp": 2, "model.remat": True}, 8),
        slow("mhc", {"mesh.fsdp": 2}, 4),
    ],
)
def test_mesh_remat_and_accumulation_change_no_gradient(model, settings, devices):
    loss, gradient, stats = measure(model, settings, devices)
    expected_loss, expected_gradient, expected_stats = on_one_device(model)
    assert loss == pytest.approx(expected_loss, abs=1e-5)
    assert_trees_close(gradient, expected_gradient, 1e-4)
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-4), stats, expected_stats)


TRAINED = {"optimizer": {"name": "muon", "qk_clip": 1.0}, "model.kimi.experts": 8, "train.batch": 16}


def after_20_steps(settings, devices):
    config = make_config(BASE, MODELS["kimi"], TRAINED, settings)
    program = make_program(config, devices)
    state, metrics = train_steps(program, counting_batches(config, 20), 0.01)
    return program, jax.device_get(state.weights), [line["loss"] for line in metrics]


@functools.cache
def trained_on_one_device():
    return after_20_steps({}, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"mesh.fsdp": 4, "train.accumulate": 2},
        {"mesh.fsdp": 2, "mesh.expert": 2, "train": {"accumulate": 2, "gather_once": False}, "model.remat": True},
    ],
    ids=["gathered once", "gathered for each use"],
)
def test_eight_devices_follow_one_over_20_steps(settings):
    _, expected_weights, expected_losses = trained_on_one_device()
    program, weights, losses = after_20_steps(settings, 8)
    assert program.runs_by_device and expected_losses[-1] < 0.8 * expected_losses[0]
    np.testing.assert_allclose(losses, expected_losses, rtol=1e-5)
    assert_trees_close(weights, expected_weights, 1e-4)
    experts = program.abstract_state.weights["sublayers.3.up"]
    assert experts.sharding.shard_shape(experts.shape) == (2, *experts.shape[1:])


def test_an_evaluation_by_device_gives_the_loss_and_the_magnitudes_of_one():
    def evaluate(settings, devices):
        config = make_config(BASE, MODELS["block"], settings)
        program = make_program(config, devices)
        with jax.set_mesh(program.mesh):
            weights = random_weights(program.model, np.float32)
            return jax.jit(program.eval_step)(weights, random_batch(config), np.arange(8) < 5)

    close = functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-6)
    jax.tree.map(close, evaluate({"mesh.fsdp": 2}, 4), evaluate({}, 1))


@pytest.mark.parametrize("gather_once", [True, False])
def test_matrices_travel_in_bfloat16_but_the_router_and_all_gradients_in_float32(gather_once):
    settings = {"mesh.fsdp": 4, "model.dtype": "bfloat16", "train": {"accumulate": 2, "gather_once": gather_once}}
    program = make_program(make_config(BASE, MODELS["kimi"], settings), 4)
    with jax.set_mesh(program.mesh):
        traced = jax.make_jaxpr(program.loss_and_gradient)(program.abstract_state.weights, program.abstract_batch(8))

    def moved(jaxpr, collective):
        found = [one.outvars[0].aval for one in equations(jaxpr) if one.primitive.name == collective]
        return {(aval.shape, aval.dtype.name) for aval in found}

    assert {((4, 8, 12), "bfloat16"), ((8, 4), "float32")} <= moved(traced.jaxpr, "all_gather")
    assert {dtype for _, dtype in moved(traced.jaxpr, "reduce_scatter")} == {"float32"}
    loop_over_parts = next(one for one in equations(traced.jaxpr) if one.primitive.name == "scan").params["jaxpr"]
    assert bool(moved(loop_over_parts.jaxpr, "all_gather")) != gather_once


def test_fsdp_splits_weights_and_moments_and_leaves_their_values():
    one, four = (make_program(make_config(BASE, {"mesh.fsdp": n}), n) for n in (1, 4))
    state = four.initial_state(four.initial_weights())
    jax.tree.map(np.testing.assert_array_equal, state.weights, one.initial_weights())
    matrices = [leaf for leaf in jax.tree.leaves(state) if leaf.ndim == 2]
    assert len(matrices) == 3 * 16
    assert all(leaf.addressable_shards[0].data.size * 4 == leaf.size for leaf in matrices)


@pytest.mark.slow
def test_a_checkpoint_from_eight_devices_loads_on_one(tmp_path):
    settings = {"variant": "block", "model.blocks": 1, "optimizer.name": "muon"}
    config = make_config(BASE, settings, {"mesh.fsdp": 4})
    state, _ = train_steps(make_program(config, 8), counting_batches(config, 2), 0.01)
    clock = Timings(
        steady=1.5, steady_steps=1, compile=2.5, evaluation=0, diagnostics=0, checkpoint=0.5, steady_device_seconds=12.0
    )
    with CheckpointWriter(tmp_path, keep=1) as writer:
        writer.save(2, state, SavedProgress(clock=clock))
    (checkpoint,) = list_checkpoints(tmp_path)
    progress = read_progress(checkpoint)
    like = make_program(make_config(BASE, settings)).abstract_state
    weights = restore_weights(checkpoint, progress, like.weights)
    loaded = TrainState(weights, restore_optimizer(checkpoint, progress, like.optimizer))
    jax.tree.map(np.testing.assert_array_equal, loaded, state)
    assert progress.clock == clock
    assert len(loaded.weights["embedding"].devices()) == 1


@pytest.mark.parametrize(
    ("settings", "devices", "message"),
    [({"mesh.fsdp": 4}, 6, "but there are 6"), ({"mesh.data": 2}, 1, "needs 2 devices")],
)
def test_a_mesh_that_does_not_fit_is_refused(settings, devices, message):
    with pytest.raises(UserError, match=message):
        mesh_shape(make_config(BASE, settings), devices)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["direct", "xla"])
def test_the_history_is_split_along_the_sequence_under_tensor_parallelism(backend, monkeypatch):
    layouts, owner, name = [], *((attnres, "weighted_sum") if backend == "direct" else (loop, "merge"))
    operator = getattr(owner, name)

    def watched(*arguments):
        for source in arguments[-1]:
            jax.debug.inspect_array_sharding(
                source, callback=lambda found: layouts.append(found.shard_shape((8, 6, 8)))
            )
        return operator(*arguments)

    monkeypatch.setattr(owner, name, watched)
    measure("block", {"mesh.tensor": 2, "model.depth_backend": backend}, 8)
    assert set(layouts) == {(8 // 4, 6 // 2, 8)}
