"""The rank-collapse experiment, against reference ranges and a sum over single paths."""

import itertools
import json

import numpy as np
import pytest
from typer.testing import CliRunner

from attnres_jax.parallel import runtime
from experiments import rank_collapse
from sweeps.cli import app
from tests.support import oracle
from tests.support.helpers import ROOT, attnres


@pytest.mark.slow
def test_collapse_falls_in_the_reference_ranges(tmp_path):
    found = json.loads(attnres("collapse", "--json", "--variant=prenorm", "--variant=block", "--out", tmp_path).stdout)
    residual = found["relative_residual"]
    assert max(residual["san"][-1], residual["mlp"][-1]) < 5e-16
    assert residual["san"][6] < 1e-14 and residual["norm"][-1] < 1e-14
    assert 0.22 < residual["skip"][-1] < 0.87 and 0.039 < residual["full"][-1] < 0.29
    assert found["paths"]["sum_error"] < 1e-10
    assert found["paths"]["relative_residual"][:5] == sorted(found["paths"]["relative_residual"][:5], reverse=True)
    schemes = {name: one["relative_residual"] for name, one in found["schemes"].items()}
    assert schemes["block"] == pytest.approx(schemes["prenorm"], rel=1e-6)
    assert schemes["block, random queries"] != pytest.approx(schemes["prenorm"], rel=1e-2)
    assert {path.stem for path in tmp_path.glob("*.png")} == {
        "collapse_modes",
        "collapse_schemes",
        "cosine_maps",
        "path_lengths",
    }
    assert rank_collapse.CollapseResult.read(tmp_path).to_json() == found


@pytest.mark.slow
def test_a_plugin_and_a_scheme_with_three_inputs_are_measured_like_the_rest(monkeypatch):
    monkeypatch.setattr(runtime, "configure", lambda: None)  # It would change JAX for the later tests.
    command = ["collapse", "--json", "--seeds=2", "--layers=3", "--variant=prenorm", "--variant=muddformer"]
    done = CliRunner().invoke(app, [*command, f"--plugin={ROOT}/examples/own_scheme.py"], catch_exceptions=False)
    schemes = {name: one["relative_residual"] for name, one in json.loads(done.stdout)["schemes"].items()}
    # Both start as PreNorm.
    assert schemes["embedding_skip"] == pytest.approx(schemes["prenorm"], rel=1e-9)
    assert schemes["muddformer"] == pytest.approx(schemes["prenorm"], rel=1e-6)


def test_the_paths_one_by_one_sum_to_the_output():
    network = rank_collapse.Network.draw(seeds=1, layers=3, time=5, width=4, heads=2)
    states, by_length = network.states("skip"), np.zeros((4, 5, 4))
    for path in itertools.product([None, 0, 1], repeat=3):
        x = network.tokens[0]
        for head, layer, state in zip(path, network.layers, states[:, 0], strict=False):
            if head is not None:
                query, key, value = (layer[name][0][:, 2 * head : 2 * head + 2] for name in ("query", "key", "value"))
                weights = oracle.softmax(state @ query @ (state @ key).T / 2**0.5, axis=-1)
                x = weights @ x @ value @ layer["output"][0][2 * head : 2 * head + 2]
        by_length[3 - path.count(None)] += x
    np.testing.assert_allclose(by_length.sum(0), states[-1, 0], rtol=0, atol=1e-10)
    np.testing.assert_allclose(network.by_path_length()[:, 0], by_length, rtol=0, atol=1e-10)
