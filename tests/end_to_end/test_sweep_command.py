"""Sweeps with real workers, and `attnres sweep` as a process."""

import json
import os
import re
import runpy
import shutil
import signal

import pandas as pd
import pytest

import analysis
from attnres_jax.records import leases
from attnres_jax.records.metrics import read_metrics
from attnres_jax.records.run import last_checkpoint
from tests.support.helpers import MICRO, ROOT, attnres, read_json, start, sweep_here, wait_for, write_yaml

SIZES = {f"{steps}steps": {"train": {"steps": steps}} for steps in (5, 15, 45)}
BROKEN_PLUGIN = """
import os, sys
from attnres_jax import register_scheme
from attnres_jax.residuals.single_state import PreNorm

class Raises(PreNorm):
    def write(self, index, carry, output, memo):
        # It must pass the plan and the probes, and fail in training.
        if "attnres_jax.training.loop" in sys.modules and len(carry) == 8:
            self.fail()
        return carry + output

    def fail(self):
        if "FRAGILE" in os.environ:
            raise RuntimeError("out of luck")

class Dies(Raises):
    def fail(self):
        if "FRAGILE" in os.environ:
            os.kill(os.getpid(), 9)

register_scheme("raises", Raises)
register_scheme("dies", Dies)
"""


def study_file(tmp_path, **settings):
    return write_yaml(tmp_path / "study.yaml", {"base": MICRO, "variants": ["prenorm"]}, {"sizes": SIZES, **settings})


def trained(stderr):
    return re.findall(r"^\[(?:run|trial) \d+/\d+\] (.*?), lr", stderr, re.MULTILINE)


@pytest.mark.slow
def test_a_sweep_reports_its_runs_and_a_renamed_variant_trains_nothing(tmp_path):
    study, out = study_file(tmp_path, variants=["prenorm", "block"]), tmp_path / "out"
    (tmp_path / "analysis.py").write_text("raise SystemExit('a user file shadowed the package')")
    done = attnres("sweep", study, "--out", out, cwd=tmp_path)
    assert trained(done.stderr) == [f"{size} {name} seed 0" for size in SIZES for name in ("prenorm", "block")]

    table = pd.read_csv(out / "results.csv")
    assert table.loss.tolist() == pytest.approx(
        [read_json(out / "runs" / name / "result.json")["val_loss"] for name in table.folder]
    )
    assert (table.groupby("variant").loss.diff().dropna() < 0).all()
    from_folder, from_table = (analysis.fit(source).multipliers for source in (out, out / "results.csv"))
    pd.testing.assert_frame_equal(from_folder, from_table)
    assert f"{from_folder.value['block']:.3f}" in done.stdout
    assert {"index.html", "loss_vs_compute.png", "loss_vs_compute.pdf", "training_curves.png"} <= set(
        os.listdir(out / "report")
    )
    assert "6 finished; 100%" in attnres("status", out).stdout

    renamed = study_file(tmp_path, variants={"prenorm": None, "ours": {"residual": {"scheme": "block"}}})
    results = {path: path.read_bytes() for path in out.glob("runs/*/result.json")}
    sweep_here(renamed, out)
    assert {path: path.read_bytes() for path in out.glob("runs/*/result.json")} == results
    assert list(analysis.fit(out).multipliers.index) == ["ours"]


@pytest.mark.slow
def test_a_worker_that_reuses_its_programs_gives_each_run_the_loss_of_a_fresh_process(tmp_path):
    sizes = {"a": {}, "rate": {"optimizer.lr": 0.05}, "clip": {"optimizer": {"lr": 0.05, "clip": 0.01}}}
    sweep_here(study_file(tmp_path, sizes=sizes, seeds=[0, 1]), tmp_path / "out")
    losses = pd.read_csv(tmp_path / "out/results.csv", converters={"loss": float}).set_index(["size", "seed"]).loss
    assert losses.nunique() == 6
    run = write_yaml(tmp_path / "run.yaml", MICRO, {"seed": 1, "optimizer": {"lr": 0.05}})
    attnres("train", run, "--out", tmp_path / "alone")
    assert read_json(tmp_path / "alone/result.json")["val_loss"] == losses["rate", 1]


@pytest.fixture
def two_seeds(shared_folder):
    """A folder with `study.yaml`, of one model with two seeds, and with its sweep in `out`."""
    return shared_folder(
        "two-seeds", lambda folder: sweep_here(study_file(folder, sizes=["one"], seeds=[0, 1]), folder / "out")
    )


@pytest.mark.slow
def test_a_changed_setting_trains_anew_and_keeps_the_old_runs(two_seeds, tmp_path):
    out = shutil.copytree(two_seeds / "out", tmp_path / "out")
    sweep_here(two_seeds / "study.yaml", out, "optimizer.lr=0.01")
    assert pd.read_csv(out / "results.csv").lr.tolist() == [0.01, 0.01]
    assert len(list(out.glob("runs/*/result.json"))) == 4


@pytest.mark.slow
def test_failed_and_diverged_runs_stop_no_other_and_only_failed_ones_are_retried(tmp_path):
    (tmp_path / "fragile.py").write_text(BROKEN_PLUGIN)
    wild = {"residual": {"scheme": "prenorm"}, "optimizer": {"lr": 1e30}}
    variants = {"raises": None, "wild": wild, "dies": None, "prenorm": None}
    study = study_file(tmp_path, sizes=["one"], variants=variants, base={"plugins": ["fragile.py"]})
    out = tmp_path / "out"
    said = attnres("sweep", study, "--out", out, expect=1, env={**os.environ, "FRAGILE": "1"}).stderr
    assert "out of luck" in said and "killed by signal 9" in said
    statuses = [run["status"] for run in json.loads(attnres("status", out, "--json").stdout)["runs"]]
    assert statuses == ["failed", "diverged", "failed", "finished"]
    assert [run["status"] for run in read_json(out / "report/fit.json")["lost_runs"]] == statuses[:3]
    retried = trained(attnres("sweep", study, "--out", out, expect=1).stderr)
    assert sorted(retried) == ["one dies seed 0", "one raises seed 0"]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["ctrl-c", "sigterm", "kill"])
def test_a_stopped_driver_takes_its_run_along_and_resumes_it(tmp_path, how):
    study, out = study_file(tmp_path, sizes={"long": {"train": {"steps": 1500}}}), tmp_path / "out"
    driver = start("sweep", study, "--out", out, start_new_session=True)
    wait_for(lambda: any(len(read_metrics(folder)) > 2 for folder in out.glob("runs/*")), driver)
    (folder,) = out.glob("runs/*")
    if how == "ctrl-c":
        os.killpg(driver.pid, signal.SIGINT)
    else:
        driver.send_signal(signal.SIGTERM if how == "sigterm" else signal.SIGKILL)
    assert "Traceback" not in driver.communicate()[1]
    wait_for(lambda: not leases.is_held(folder), None)
    saved = last_checkpoint(folder)
    assert driver.returncode != 0 and 0 < saved < 1500
    sweep_here(study, out)
    assert read_json(folder / "result.json")["resumed_from_step"] == saved


@pytest.mark.slow
def test_trials_choose_the_rate_and_stay_out_of_the_results(tmp_path):
    tuning = {"protocol": "baseline", "lrs": [1e-4, 0.03, 1e30]}
    study, out = (study_file(tmp_path, sizes=["one"], variants=["prenorm", "block"], tuning=tuning), tmp_path / "out")
    sweep_here(study, out, "optimizer.queries.lr_scale=1")
    results, trials = pd.read_csv(out / "results.csv"), pd.read_csv(out / "tuning.csv")
    assert results[["variant", "seed", "lr"]].values.tolist() == [["prenorm", 0, 0.03], ["block", 0, 0.03]]
    assert trials.status.tolist() == ["finished", "finished", "diverged", *["finished"] * 4]


@pytest.mark.slow
def test_mid_training_pairs_each_run_with_its_own_parent(two_seeds, tmp_path):
    sweep_here(two_seeds / "study.yaml", tmp_path, f"train.init_from={two_seeds / 'out'}")
    first, second = (
        sorted(map(read_json, folder.glob("runs/*/run.json")), key=lambda run: run["seed"])
        for folder in (two_seeds / "out", tmp_path)
    )
    assert [run["defining_settings"]["train.init_from"] for run in second] == [run["identity"] for run in first]


@pytest.mark.slow
def test_a_mesh_that_cannot_fit_stops_the_sweep_before_any_run(tmp_path):
    done = attnres("sweep", study_file(tmp_path), "--out", tmp_path / "out", "--set", "mesh.fsdp=2", expect=2)
    assert done.stderr.count("\n") == 1 and "needs 2 devices" in done.stderr
    assert os.listdir(tmp_path / "out") == []


@pytest.mark.slow
def test_the_example_scheme_sweeps_from_its_own_file(tmp_path):
    attnres("sweep", ROOT / "examples/own_scheme.yaml", "--out", tmp_path)
    base, own = pd.read_csv(tmp_path / "results.csv").itertuples()
    assert (own.variant, own.tokens) == ("embedding_skip", base.tokens)
    assert own.loss != base.loss and own.loss < 3 and own.flops > base.flops
    assert (tmp_path / "report/ablation.png").exists()


@pytest.mark.slow
def test_the_example_sublayers_learn(capsys):
    runpy.run_path(str(ROOT / "examples/own_sublayers.py"), run_name="__main__")
    first, last = map(float, re.findall(r"[\d.]+", capsys.readouterr().out))
    assert last < 0.2 * first
