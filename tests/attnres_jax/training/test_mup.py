"""`optimizer.base_width`: the factors against the table of muP, and a coordinate check."""

import math
import runpy

import jax
import numpy as np
import pytest

from attnres_jax.nn.params import parameters
from attnres_jax.residuals.registry import BUILT_IN
from attnres_jax.training.mup import Scaling, width_scalings
from attnres_jax.training.optimizer import make_optimizer
from tests.support.helpers import KIMI, ROOT, VOCAB, make_config, make_model, make_program
from tests.support.marks import slow_except

# The width is four times the base.
WIDE = {"variant": "block", "model": {"width": 64, "heads": 16, "mlp_width": 96}, "optimizer.base_width": 16}


def scalings(*layers):
    config = make_config(WIDE, *layers)
    return width_scalings(config, parameters(make_model(config)), VOCAB)


@pytest.mark.parametrize(
    ("settings", "path", "adamw", "muon"),
    [
        ({}, "embedding", 1, None),
        ({}, "residual.norms.0.gain", 1, None),
        ({}, "head.weight", 1 / 4, None),
        ({}, "sublayers.0.query.weight", 1 / 4, 1 / 2),
        ({}, "sublayers.1.down.weight", 1 / 4, 1 / 2),
        ({"model.kv_heads": 4}, "sublayers.0.key.weight", 1 / 4, 1 / 2),
        ({}, "residual.queries", 1 / 4, 1 / 4),
        ({"residual.query": "projected"}, "residual.projections.1", 1 / 16, 1 / 8),
        ({"residual.query": "none"}, "residual.logits.1", 1, 1),
        ({"variant": "mhc"}, "residual.generators.0.projection", 1 / 4, None),
        ({"variant": "mhc"}, "residual.generators.0.bias", 1, None),
        (KIMI, "sublayers.0.query.taps", 1, None),
        (KIMI, "sublayers.0.decay_up.weight", 1, 1),  # It reads a head's worth of channels at every width.
        (KIMI, "sublayers.3.router.weight", 1 / 4, 1 / 4),
        (KIMI, "sublayers.3.down", 1 / 4, 1 / 2),
    ],
)
def test_each_parameter_gets_its_factor(settings, path, adamw, muon):
    found = scalings(settings)[path]
    assert found.adamw == pytest.approx(adamw)
    assert muon is None or found.muon == pytest.approx(muon)
    assert found.init == (1 / 2 if path == "head.weight" else 1)


@pytest.mark.parametrize("scheme", slow_except(["highway"], list(BUILT_IN)))
def test_every_scheme_gets_whole_powers_of_the_width(scheme):
    for path, found in scalings({"variant": scheme, "model.blocks": 2}).items():
        assert found.adamw in (1, 1 / 4), path


def test_at_the_base_width_nothing_changes():
    assert set(scalings({"optimizer.base_width": 64}).values()) == {Scaling(1, 1, 1)}


def test_the_head_starts_smaller_and_all_else_as_before():
    small = {"model.blocks": 1, "model.mlp_width": 8}
    plain, scaled = (make_program(make_config(small, {"optimizer.base_width": base})) for base in (None, 2))
    expected = jax.device_get(plain.initial_weights())
    expected["head.weight"] = expected["head.weight"] / 2
    jax.tree.map(np.testing.assert_array_equal, scaled.initial_weights(), expected)


@pytest.mark.parametrize(("name", "factor"), [("adamw", 1 / 4), ("muon", 1 / 2)])
def test_the_update_is_scaled_and_the_decay_is_not(name, factor):
    path = "sublayers.0.query.weight"
    config = make_config(WIDE, {"optimizer.name": name, "model.blocks": 1})
    params = {path: parameters(make_model(config))[path]}
    weight, gradient = np.random.default_rng(0).normal(size=(2, 64, 64)).astype(np.float32)

    def without_decay(factors):
        optimizer = make_optimizer(config, params, factors)
        updates, _ = jax.jit(optimizer.update)({path: gradient}, optimizer.init({path: weight}), {path: weight})
        return np.asarray(updates[path]) + 0.1 * weight

    np.testing.assert_allclose(without_decay(scalings()), factor * without_decay(None), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_the_coordinates_are_flat_with_a_base_width_and_grow_without(optimizer):
    coordinates = runpy.run_path(str(ROOT / "scripts/width_transfer.py"))["coordinates"]
    cases = [(32, None), (256, 32), (256, None)]
    narrow, scaled, plain = (coordinates(width, optimizer, base, {"model.blocks": 1}) for width, base in cases)
    # The slowest growth in theory is Muon's, by the root of 8. The line lies halfway there.
    line = math.sqrt(math.sqrt(8))
    for quantity in ("their change", "depth scores"):
        assert 1 / line < scaled[quantity] / narrow[quantity] < line < plain[quantity] / narrow[quantity], quantity
