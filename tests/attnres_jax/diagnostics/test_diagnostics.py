import itertools
import json
import shutil

import jax
import numpy as np
import pytest
from scipy import stats

from attnres_jax import records
from attnres_jax.base.errors import UserError
from attnres_jax.diagnostics import collapse, mixing
from attnres_jax.diagnostics.inspection import losses_without_each_sublayer, trace_model
from attnres_jax.inference.trained import TrainedRun
from attnres_jax.nn.params import bind
from experiments import rank_collapse
from tests.attnres_jax.residuals.test_scheme_contract import CASES, config_of
from tests.support import oracle
from tests.support.helpers import SAMPLES, attnres, make_model, make_program, random_batch, random_weights, read_json


def traced(case):
    config = config_of(case)
    model = make_model(config)
    weights, tokens = random_weights(model, np.float32), random_batch(config)[:, :-1]
    trace = jax.device_get(jax.jit(lambda weights: trace_model(bind(model, weights), tokens))(weights))
    return bind(model, weights).residual, trace


@pytest.mark.parametrize("case", [case for case in CASES if case != "mrla"])
def test_m_times_the_sources_is_each_sublayers_real_input(case):
    scheme, trace = traced(case)
    rows = list(mixing.mixing_rows(scheme, trace))
    for index, (row, real) in enumerate(zip(rows, trace.inputs, strict=True)):
        rebuilt = mixing.sublayer_input(scheme, index, (row * np.stack(trace.sources)).sum(0))
        np.testing.assert_allclose(rebuilt, real, rtol=0, atol=1e-5 * np.abs(real).max())
    found = mixing.summarize(scheme, trace)
    if case == "prenorm":
        np.testing.assert_array_equal(found["matrix"], np.tri(7))
    if case in ("prenorm", "highway", "postnorm", "full"):
        assert found["semiseparable_rank"] == (4 if case == "full" else 1)
    if CASES[case]["scheme"] in ("block", "full") and case != "full-sigmoid":
        np.testing.assert_allclose(np.sum(mixing.depth_weights(scheme, trace), axis=1), 1, atol=1e-6)


def test_streams_bound_the_rank_and_mrla_has_no_matrix(monkeypatch):
    monkeypatch.setitem(CASES, "two", {"scheme": "mhc_lite", "streams": 2})
    assert mixing.summarize(*traced("two"))["semiseparable_rank"] == 2
    assert mixing.summarize(*traced("mrla")) is None


def test_dropping_a_sublayer_is_zeroing_its_output():
    config = config_of("block-odd")
    model, batch = make_model(config), np.concatenate([random_batch(config, seed) for seed in range(5)])
    weights = random_weights(model, np.float32)
    outputs = [f"sublayers.{i}.{'down' if i % 2 else 'output'}.weight" for i in range(6)]
    expected = [
        oracle.loss(weights | change, batch, config)
        for change in [{}, *({path: 0 * weights[path]} for path in outputs)]
    ]
    assert losses_without_each_sublayer(model, weights, batch) == pytest.approx(expected, abs=1e-5)


def test_the_magnitudes_logged_in_training(monkeypatch):
    config, outputs, sublayer = config_of("block-odd"), [], oracle.sublayer
    program = make_program(config)
    weights, batch = random_weights(program.model, np.float32), random_batch(config)
    weights["residual.queries"] *= 0
    monkeypatch.setattr(oracle, "sublayer", lambda *args: outputs.append(sublayer(*args)) or outputs[-1])
    oracle.loss(weights, batch, config)
    _, found = program.lower_eval_step().compile()(weights, batch, np.ones(2, bool))
    partial_sums = [sum(outputs[i - i % 3 : i + 1]) for i in range(6)]
    for key, arrays in (("output_rms", outputs), ("hidden_rms", partial_sums)):
        assert found[key] == pytest.approx([np.sqrt(np.mean(x**2)) for x in arrays], rel=1e-4)
    assert found["depth_entropy"] == pytest.approx([stats.entropy(np.ones(n)) for n in (1, 2, 2, 2, 3, 3)], abs=1e-6)

    gradient = jax.jit(program.loss_and_gradient)(weights, batch)[1]
    _, metrics = jax.jit(program.train_step)(program.initial_state(weights), batch, 0.0)
    norms = [np.sqrt(sum(np.sum(g**2) for g in oracle.under(gradient, f"sublayers.{i}.").values())) for i in range(6)]
    assert metrics["sublayer_grad_norm"] == pytest.approx(norms, rel=1e-4)


def test_the_collapse_measures_by_hand():
    apart, close, same = np.eye(2), np.array([[1, 0.1], [1, -0.1]]), np.ones((2, 2))
    found = collapse.measures(np.stack([apart, close, same])[:, None])
    residuals = [0.5**0.5, 0.1 / 1.01**0.5, 0]
    assert found["relative_residual"] == pytest.approx(residuals)
    assert found["mean_cosine"] == pytest.approx([0, 0.99 / 1.01, 1])
    assert found["singular_ratio"] == pytest.approx([1, 0.1, 0], abs=1e-12)
    assert found["exponent"] == [pytest.approx(np.log(residuals[1]) / np.log(residuals[0])), None]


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
    assert len(list(tmp_path.glob("*.png"))) == 4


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


def test_inspect_gives_json_and_figures(sample_run, tmp_path):
    (found,) = json.loads(attnres("inspect", sample_run, "--json", "--out", tmp_path / "out").stdout)["runs"]
    assert found["mixing"]["reconstruction_error"] < 1e-5
    assert found["depth_weights"]["pre_attention"] == [[1, 0]]
    assert min(found["loss_without_sublayer"]) != found["loss"]
    assert len(list(tmp_path.glob("out/*.png"))) == 4


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda run: (run / "result.json").unlink(), "is unfinished, and has its last checkpoint at step"),
        (lambda run: shutil.rmtree(run / "checkpoints"), "is missing or incomplete"),
        (lambda run: next(run.glob("checkpoints/*/commit_success.txt")).unlink(), "is missing or incomplete"),
        (lambda run: shutil.rmtree(next(run.glob("checkpoints/*/weights"))), "is damaged"),
        (
            lambda run: records.write(run / "result.json", read_json(run / "result.json") | {"status": "diverged"}),
            "diverged",
        ),
        (lambda run: (run / "run.json").unlink(), "not a run's folder"),
    ],
)
def test_a_missing_or_unfinished_checkpoint_gets_a_clear_message(sample_run, damage, message):
    damage(sample_run)
    with pytest.raises(UserError, match=message):
        _ = TrainedRun.open(sample_run).weights


def test_a_study_is_not_a_run():
    assert "is a study" in attnres("inspect", SAMPLES / "study", expect=2).stderr
