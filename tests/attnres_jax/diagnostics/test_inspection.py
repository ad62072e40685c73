"""`attnres inspect` on the stored run of Block AttnRes, which has one transformer block, against the oracle."""

import json

import numpy as np
import pytest
from scipy.special import softmax
from typer.testing import CliRunner

from analysis.report import report_folder
from attnres_jax.base.errors import UserError
from attnres_jax.diagnostics.inspection import Inspection, inspect_run
from attnres_jax.inference.trained import TrainedRun
from attnres_jax.parallel import runtime
from attnres_jax.records import plugins
from sweeps.cli import app
from tests.attnres_jax.records.test_plugins import claim_plugin
from tests.support import oracle
from tests.support.helpers import SAMPLES
from tests.support.schemes import config_of

CONTEXT = 16
BLOCK_BY_ANOTHER_NAME = b"""
from attnres_jax import BlockAttnRes, register_scheme
class Mine(BlockAttnRes): ...
register_scheme("mine", Mine)
"""


@pytest.fixture
def inspect(monkeypatch):
    """Runs the command in this process. Returns what it printed, and the figures that it saved, by name."""
    figures = {}
    save_figures = report_folder.save_figures

    def keep_and_save(drawn, *arguments):
        figures.update(drawn)
        return save_figures(drawn, *arguments)

    def invoke(*arguments):
        done = CliRunner().invoke(app, ["inspect", *map(str, arguments)], catch_exceptions=False)
        return done.stdout, figures

    monkeypatch.setattr(report_folder, "save_figures", keep_and_save)
    monkeypatch.setattr(runtime, "configure", lambda: None)  # It would change JAX for the later tests.
    return invoke


def validation_rows():
    """Returns every window of the stored validation split, which is shorter than what the command asks for."""
    tokens = np.fromfile(SAMPLES / "store/validation.bin", np.uint16)
    return np.stack([tokens[start : start + CONTEXT + 1] for start in range(0, len(tokens) - CONTEXT, CONTEXT)])


def sites_by_the_formula(weights, tokens, model):
    """Returns the depth weights and the normed input of the attention, the MLP and the read-out."""
    outputs = [weights["embedding"][tokens]]
    all_shares = []
    inputs = []
    for site in range(3):
        sources = np.stack(oracle.attnres_sources(outputs, block_size=2))
        keys = oracle.rms(sources, model.norm_eps) * weights["residual.key_gains"][site]
        shares = softmax(keys @ weights["residual.queries"][site], axis=0)
        mix = (shares[..., None] * sources).sum(axis=0)
        all_shares.append(shares)
        inputs.append(oracle.rms(mix, model.norm_eps) * weights[f"residual.norms.{site}.gain"])
        if site < 2:
            outputs.append(oracle.sublayer(weights, site, inputs[-1], model))
    return all_shares, inputs


def relative_residuals(inputs):
    """Returns, for each site, the median over the sequences of |X - mean token| / |X|."""
    return [np.median([np.linalg.norm(x - x.mean(axis=0)) / np.linalg.norm(x) for x in batch]) for batch in inputs]


def curves(axes):
    return [list(line.get_ydata()) for line in axes.lines]


def heat_maps(figure):
    return [np.ma.filled(image.get_array(), 0) for axes in figure.axes for image in axes.images]


@pytest.mark.slow
def test_the_json_and_the_figures_show_what_the_oracle_computes(inspect, sample_run, tmp_path):
    printed, figures = inspect(sample_run, "--json", "--out", tmp_path / "out")
    (found,) = json.loads(printed)["runs"]
    assert Inspection.read(tmp_path / "out").to_json() == json.loads(printed)
    saved = {path.stem for path in tmp_path.glob("out/*.png")}
    assert saved == {"depth_weights", "mixing_matrix", "hidden_state", "dropped_sublayers", "collapse_by_depth"}

    run = TrainedRun.open(sample_run)
    config = config_of("block", {"model": {"blocks": 1, "heads": 1}})
    weights = {path: np.asarray(weight, np.float64) for path, weight in run.weights.items()}
    rows = validation_rows()

    loss = oracle.loss(weights, rows, config)
    last_matrices = ["sublayers.0.output.weight", "sublayers.1.down.weight"]
    dropped = [oracle.loss(weights | {path: 0 * weights[path]}, rows, config) for path in last_matrices]
    assert found["tokens"] == len(rows) * CONTEXT
    assert found["loss"] == pytest.approx(loss, abs=1e-5)
    assert found["loss_without_sublayer"] == pytest.approx(dropped, abs=1e-5)
    without_attention, without_mlp = figures["dropped_sublayers"].axes
    assert "attention" in without_attention.get_title()
    np.testing.assert_allclose(curves(without_attention), [[dropped[0] - loss]], atol=1e-5)
    np.testing.assert_allclose(curves(without_mlp), [[dropped[1] - loss]], atol=1e-5)

    shares, inputs = sites_by_the_formula(weights, rows[:, :-1], config.model)
    before_mlp, read_out = (one.mean(axis=(1, 2)) for one in shares[1:])
    assert found["depth_weights"]["pre_attention"] == [[1, 0]]
    np.testing.assert_allclose(found["depth_weights"]["pre_mlp"], [before_mlp], atol=1e-5)
    np.testing.assert_allclose(found["depth_weights"]["read_out"], read_out, atol=1e-5)
    assert found["depth_weights"]["embedding_share"] == pytest.approx((before_mlp[0] + read_out[0]) / 2, abs=1e-5)
    assert found["depth_weights"]["locality"] == pytest.approx((before_mlp[1] + read_out[1]) / 2, abs=1e-5)
    np.testing.assert_allclose(heat_maps(figures["depth_weights"]), [[[1, 0]], [before_mlp]], atol=1e-5)

    # At the read-out, both outputs have the weight of their block.
    matrix = [[1, 0, 0], [*before_mlp, 0], [*read_out, read_out[1]]]
    assert found["mixing"]["reconstruction_error"] < 1e-5
    np.testing.assert_allclose(found["mixing"]["matrix"], matrix, atol=1e-5)
    np.testing.assert_allclose(heat_maps(figures["mixing_matrix"]), [matrix], atol=1e-5)

    initial_weights = {path: np.asarray(weight, np.float64) for path, weight in run.program.initial_weights().items()}
    _, initial_inputs = sites_by_the_formula(initial_weights, rows[:, :-1], config.model)
    residuals = [relative_residuals(initial_inputs), relative_residuals(inputs)]
    stored_residuals = [found["collapse"][stage]["relative_residual"] for stage in ("initial", "trained")]
    np.testing.assert_allclose(stored_residuals, residuals, atol=1e-5)
    residual_panel = figures["collapse_by_depth"].axes[0]
    assert [line.get_linestyle() == ":" for line in residual_panel.lines] == [True, False]
    np.testing.assert_allclose(curves(residual_panel), residuals, atol=1e-5)


@pytest.mark.slow
def test_a_plugins_run_gets_the_same_views_and_needs_trust_once_the_plugin_is_gone(inspect, sample_run, tmp_path):
    of_built_in = json.loads(inspect(sample_run, "--json", "--tokens=64")[0])["runs"]

    # The same weights become a run of a plugin that computes the same.
    plugin = tmp_path / "mine.py"
    plugin.write_bytes(BLOCK_BY_ANOTHER_NAME)
    plugins.store(sample_run, *claim_plugin(sample_run, plugin, BLOCK_BY_ANOTHER_NAME))
    plugin.unlink()
    collapse = ["collapse", "--seeds=1", "--layers=2", "--variant=block", "--json", "--run", str(sample_run)]
    with pytest.raises(UserError, match="--trust-plugins"):
        inspect(sample_run)
    with pytest.raises(UserError, match="--trust-plugins"):
        CliRunner().invoke(app, collapse, catch_exceptions=False)

    of_plugin = json.loads(inspect(sample_run, "--json", "--tokens=64", "--trust-plugins")[0])["runs"]
    assert of_plugin[0]["mixing"] and of_plugin[0]["depth_weights"]
    assert of_plugin == of_built_in
    schemes = json.loads(CliRunner().invoke(app, [*collapse, "--trust-plugins"]).stdout)["schemes"]
    assert schemes["long mine seed 0, random queries"] == schemes["block, random queries"]


def test_a_study_is_not_a_run(inspect):
    with pytest.raises(UserError, match="is a study"):
        inspect(SAMPLES / "study")


def test_prenorms_hidden_state_and_its_collapse_without_skips_are_the_oracles(sample_study):
    (folder,) = sample_study.glob("runs/long-prenorm-*")
    run = TrainedRun.open(folder)
    found = inspect_run(run, tokens=10**6)
    model = config_of("prenorm", {"model": {"blocks": 1, "heads": 1}}).model
    weights = {path: np.asarray(weight, np.float64) for path, weight in run.weights.items()}

    def read(site, x):
        return oracle.rms(x, model.norm_eps) * weights[f"residual.norms.{site}.gain"]

    hidden = alone = weights["embedding"][validation_rows()[:, :-1]]
    sizes = []
    inputs = [read(0, alone)]
    for site in range(2):
        hidden = hidden + oracle.sublayer(weights, site, read(site, hidden), model)
        sizes.append([np.sqrt(np.mean(hidden**2)), np.median(np.sqrt(np.mean(hidden**2, axis=-1)))])
        inputs.append(read(site + 1, oracle.sublayer(weights, site, inputs[-1], model)))
    np.testing.assert_allclose(np.transpose([found.hidden_rms, found.median_hidden_rms]), sizes, rtol=1e-5)
    assert found.collapse.without_skips.relative_residual == pytest.approx(relative_residuals(inputs), abs=1e-5)
