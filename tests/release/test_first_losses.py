"""The identities and first losses that 3f0d89a and c71ec5a recorded. Add samples; never change or remake these."""

import numpy as np
import pytest

from attnres_jax.records.metrics import read_metrics
from attnres_jax.records.run import UNOPTIMISED
from sweeps.planning.layering import read_document
from sweeps.planning.study import load_study
from tests.support.helpers import KIMI, ROOT, SAMPLES, initial_weights, make_model, read_json, sweep_here, write_yaml

RECORDED = read_json(ROOT / "tests/samples/release_1/first_losses.json")
STUDY = {
    "base": {
        "model": {"blocks": 2, "width": 8, "heads": 2},
        "data": {"corpus": str(SAMPLES / "store"), "context": 16},
        "train": {"batch": 4, "steps": 4},
        "optimizer": {"lr": 0.03},
        "logging": {"every": 1},
    },
    "sizes": {"dense": {}, "kimi_linear": KIMI | {"model.mlp_width": 8, "optimizer.name": "muon"}},
    "report": "ablation",
}
# What the defaults that have changed since then were.
FORMER_DEFAULTS = {"highway": {"residual.total_gate": None}, "muddformer": {"residual.mixing_norms": False}}
MAIN_SCHEMES = ["prenorm", "block", "full"]


def study_file(folder, schemes):
    variants = {scheme: FORMER_DEFAULTS.get(scheme, {}) for scheme in schemes}
    return write_yaml(folder / "study.yaml", STUDY | {"variants": variants})


def sweep_to_the_recorded_losses(folder, backbone, schemes):
    """Returns the results. The samples are exact only on the processor and with the compiler that recorded them."""
    sweep_here(study_file(folder, schemes), folder / "out", f"sizes=[{backbone}]")
    results = {run: read_json(run / "result.json") for run in folder.glob("out/runs/*")}
    assert sorted(result["variant"] for result in results.values()) == sorted(schemes)
    for run, result in results.items():
        losses = [line.loss for line in read_metrics(run) if line.loss is not None]
        expected = RECORDED[backbone][result["variant"]]["losses"]
        assert [*losses, result["val_loss"]] == pytest.approx(expected, rel=1e-4), run.name
    return list(results.values())


def test_every_scheme_has_its_recorded_identity_on_both_backbones(tmp_path):
    runs = load_study(read_document(str(study_file(tmp_path, RECORDED["dense"])), ["studies"]), []).reported_runs()
    assert len(runs) == 26
    for run in runs:
        assert run.identity == RECORDED[run.config.size][run.config.variant]["identity"], run.name


def test_every_scheme_has_the_identity_and_the_initial_weights_of_c71ec5a(tmp_path):
    """The oracles take random weights, and so cannot see how a scheme starts."""
    recorded = read_json(ROOT / "tests/samples/release_2/schemes.json")
    runs = load_study(
        read_document(str(study_file(tmp_path, recorded)), ["studies"]), ["sizes=[dense]"]
    ).reported_runs()
    assert len(runs) == 21
    for run in runs:
        weights = initial_weights(make_model(run.config).residual)
        summed_rms = sum(np.sqrt(np.mean(np.float64(weight) ** 2)) for weight in weights.values())
        expected = recorded[run.config.variant]
        assert run.identity == expected["identity"], run.name
        assert summed_rms == pytest.approx(expected["initial_weights"], rel=1e-6), run.name


@pytest.mark.slow
def test_a_sweep_at_xlas_default_optimisation_level_has_the_recorded_losses(tmp_path, monkeypatch):
    """That level is what every real study uses, and all other tests switch it off."""
    monkeypatch.delenv("XLA_FLAGS")
    for result in sweep_to_the_recorded_losses(tmp_path, "dense", MAIN_SCHEMES):
        (setup,) = result["clock"]["setups"]
        assert setup != UNOPTIMISED


@pytest.mark.slow
def test_the_other_schemes_have_their_recorded_losses(tmp_path):
    others = [scheme for scheme in RECORDED["dense"] if scheme not in ("block", "full")]
    sweep_to_the_recorded_losses(tmp_path, "dense", others)


@pytest.mark.slow
def test_kimi_linear_has_its_recorded_losses(tmp_path):
    sweep_to_the_recorded_losses(tmp_path, "kimi_linear", MAIN_SCHEMES)
