"""Small models and runs for tests."""

import json
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import yaml

from attnres_jax.base.settings import validate
from attnres_jax.config import RunConfig
from attnres_jax.model.decoder import Decoder
from attnres_jax.nn.params import initial_value, parameters
from attnres_jax.parallel.mesh import make_mesh, mesh_shape
from attnres_jax.training.program import Program
from sweeps.planning.layering import merge, nest, read_document
from sweeps.planning.study import load_study
from sweeps.running.sweep import sweep

ROOT = Path(__file__).parents[2]
SAMPLES = ROOT / "tests/samples/format_1"
VOCAB = 19
ATTNRES = [sys.executable, "-P", "-m", "sweeps"]
SMALL = {
    "model": {"blocks": 3, "width": 8, "heads": 2, "mlp_width": 12},
    "data": {"context": 6},
    "train": {"batch": 2, "steps": 10},
}
KIMI = {
    "model.backbone": "kimi_linear",
    "model.head_dim": 4,
    "model.kimi": {"experts": 4, "active_experts": 2, "chunk": 8},
}
# A run that trains on real text in a few seconds.
MICRO = {
    "model": {"blocks": 1, "width": 8, "heads": 1},
    "data": {"context": 16, "eval_tokens": 512},
    "train": {"batch": 8, "steps": 10},
    "optimizer": {"lr": 0.02},
}


def make_config(*layers):
    return validate(RunConfig, merge(SMALL, *map(nest, layers)))


def in_float64(config):
    return config.model_copy(update={"model": config.model.model_copy(update={"dtype": "float64"})})


def initial_weights(model, seed=0):
    return {path: np.asarray(initial_value(path, param, seed)) for path, param in parameters(model).items()}


def random_weights(model, dtype=np.float64, seed=0):
    """Nothing at its initial value: zero queries and unit gains hide every boundary bug."""
    random = np.random.default_rng(seed)
    weights = {}
    for path, param in parameters(model).items():
        scale = param.shape[-2] ** -0.5 if param.role == "matrix" else 0.5
        weights[path] = (scale * random.normal(size=param.shape) + (param.role == "gain")).astype(dtype)
    return weights


def random_batch(config, seed=0):
    shape = (config.train.batch, config.data.context + 1)
    return np.random.default_rng(seed).integers(VOCAB, size=shape, dtype=np.int32)


def make_model(config):
    return Decoder(config, VOCAB, separator=0)


def make_program(config, devices=1):
    return Program(config, VOCAB, make_mesh(mesh_shape(config, devices), jax.devices()[:devices]), separator=0)


def loss_and_gradient(program, weights, batch):
    layout = jax.tree.map(lambda leaf: leaf.sharding, program.abstract_state.weights)
    weights, batch = jax.device_put((weights, batch), (layout, program.batch_sharding))
    with jax.set_mesh(program.mesh):
        return jax.device_get(jax.jit(program.loss_and_gradient)(weights, batch))


def assert_trees_close(found, expected, tolerance):
    """Each array is within `tolerance` of its own largest entry, or of 1e-3 of the tree's largest."""
    floor = 1e-3 * max(np.abs(array).max() for array in expected.values())
    assert found.keys() == expected.keys()
    for path, array in expected.items():
        atol = tolerance * max(np.abs(array).max(), floor)
        np.testing.assert_allclose(found[path], array, rtol=0, atol=atol, err_msg=path, equal_nan=False)


def counting_batches(config, steps):
    """Sequences that count upward: easy to learn, and only by reading the input."""
    starts = np.random.default_rng(0).integers(VOCAB, size=(steps, config.train.batch, 1))
    return ((starts + np.arange(config.data.context + 1)) % VOCAB).astype(np.int32)


def train_steps(program, batches, lr, weights=None):
    layout = jax.tree.map(lambda leaf: leaf.sharding, program.abstract_state.weights)
    state = program.initial_state(program.initial_weights() if weights is None else jax.device_put(weights, layout))
    step, metrics = program.compile(program.lower_train_step()), []
    for batch in batches:
        state, latest = step(state, jax.device_put(batch, program.batch_sharding), program.rates(lr))
        metrics.append(jax.device_get(latest))
    return state, metrics


def write_yaml(path, *layers):
    path.write_text(yaml.safe_dump(merge(*layers), sort_keys=False))
    return path


def attnres(*arguments, expect=0, **options):
    done = subprocess.run([*ATTNRES, *map(str, arguments)], capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == expect, done.stderr
    assert "Traceback" not in done.stderr
    return done


def sweep_here(study, out, *assignments):
    """Sweeps with the driver in this process, and draws no report. Both spare seconds. The workers are real."""
    loaded = load_study(read_document(str(study), ["studies"]), list(assignments))
    with mock.patch("analysis.Analysis.save"):
        assert not sweep(loaded, out).unfinished


def start(*arguments, **options):
    return subprocess.Popen(
        [*ATTNRES, *map(str, arguments)], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    )


def wait_for(condition, process, timeout=240):
    """Asks often if that is cheap, and rarely if not, so as to leave the cores to what it waits for."""
    deadline = time.monotonic() + timeout
    while True:
        asked = time.monotonic()
        if condition():
            return
        assert process is None or process.poll() is None, process.communicate()
        assert asked < deadline
        time.sleep(min(0.002 + 10 * (time.monotonic() - asked), 0.1))


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def read_json(path):
    return json.loads(path.read_text())
