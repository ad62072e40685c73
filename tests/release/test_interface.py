"""What the user docs and examples/ of commit c71ec5a showed must keep working. Add to this; never take away."""

import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib

import matplotlib
import numpy as np
import pytest
import typer
from typer.testing import CliRunner

import analysis
import attnres_jax
import sweeps
from attnres_jax.contract import check_scheme
from attnres_jax.data.prepare import prepare
from attnres_jax.parallel import runtime
from sweeps.cli import app
from tests.support.helpers import MICRO, ROOT, make_config, read_json, write_yaml

EXAMPLES = ROOT / "tests/samples/release_2/examples"
NAMES = """
    AttentionInputs BlockAttnRes Clock DenseFormer FullAttnRes MHCLite PreNorm ResidualStack Scheme Settings
    SourceWeights StackShape UserError declare depth_attention load register_scheme
"""
SCHEME_MEMBERS = """
    settings_class tunable start seals seal reads read write read_out after_update mixing_flops branch_init_scale
    report_state report_weights log sow add_loss is_training
"""
OPTIONS = {
    "sweep": "out set jobs",
    "train": "out set cpu-devices",
    "fit": (
        "out json form floor tie-exponents baseline at column unit where perplexity convention "
        "allow-mismatch figure-width name colour"
    ),
    "publish": "out figure figure-width name colour",
    "plan": "set json target devices chip out utilisation pilot noise",
    "check": "variant set json",
    "doctor": "json out cpu-devices",
    "status": "json",
    "clean": "yes",
    "prepare": "out tokenizer separator field validation-share dtype vocab-size train validation exclude",
    "inspect": "out tokens json trust-plugins",
    "collapse": "variant out json plugin run trust-plugins",
    "evaluate": "tasks include-path batch run-code trust-plugins json",
    "generate": "prompt max-new-tokens temperature top-k seed batch chunk devices step trust-plugins json",
    "export": "out step trust-plugins",
    "bench mixing": "set variant sublayers repeats target json plugin",
    "bench decode": "set variant batch repeats json plugin",
    "bench sweep": "set repeats json",
    "launch slurm": "out set nodes workers sbatch dry-run",
    "launch tpu": "out name zone project executable env internal-ip tunnel-through-iap set dry-run",
    "launch jobset": "out image name workers tpu gpus nodes service-account node-selector volume env set dry-run",
}
# The keys of each stored file. A `*` stands for every entry of a list or an object.
KEYS = {
    "store/store.json": "format checksum vocabulary tokens.train tokens.validation sha256.train sha256.validation",
    "out/study.json": "format checksum runs.*.folder trials.*.folder learning_rates.*.lr",
    "out/runs/*/run.json": "format checksum config identity defining_settings open_settings",
    "out/runs/*/result.json": """
        format checksum status variant size seed params tokens flops val_loss seconds epochs fingerprints
        resumed_from_step mesh accumulate backends shares hosts device vocabulary params_by_part flops_by_part clock
        versions config
    """,
    "out/report/fit.json": """
        format no_law differences outliers gaps_without_outliers horizons tuning depths loss_unit validation_set
        is_earlier scores lost_runs warnings form baseline flop_convention
        fits.*.intervals fits.*.errors fits.*.held_out fits.*.residuals fits.*.optimal
        multipliers.*.value multipliers.*.low multipliers.*.high multipliers.*.verdict multipliers.*.method
        multipliers.*.seeds_needed multipliers.*.lost_pairs multipliers.*.per_size multipliers.*.trend
        multipliers.*.corrected multipliers.*.without_outliers multipliers.*.wall_clock multipliers.*.at.flops
        multipliers.*.at.value multipliers.*.at.low multipliers.*.at.high multipliers.*.at.extrapolated
        gaps.*.*.corrected_low gaps.*.*.corrected_high
    """,
}
REPORT = """
    index.html fits.csv multipliers.csv gaps.csv residuals.csv table.tex loss_vs_compute.png loss_vs_compute.pdf
    lr_grids.png
"""


def assert_has_key(value, path):
    key, _, rest = path.partition(".")
    if key == "*":
        entries = list(value.values()) if isinstance(value, dict) else value
        assert entries, path
    else:
        assert key in value, path
        entries = [value[key]]
    for entry in entries if rest else ():
        assert_has_key(entry, rest)


def assert_has_keys(value, paths):
    for path in paths.split():
        assert_has_key(value, path)


@pytest.fixture
def command(monkeypatch):
    """Gives a function that runs a command line in this process, and returns what it printed."""
    monkeypatch.setattr(runtime, "configure", lambda *_, **__: None)  # It would change JAX for the later tests.

    def run(line):
        done = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return done.stdout

    return run


def prepare_and_sweep(folder):
    (folder / "texts").mkdir()
    for number in range(40):
        (folder / f"texts/{number}.txt").write_text(f"{number} bottles of beer on the wall. " * 12)
    store = prepare([str(folder / "texts")], str(folder / "store"), validation_share=0.2)
    assert store.lengths["train"] > 0 and store.vocabulary.size == 257

    study = {
        "base": MICRO | {"data": MICRO["data"] | {"corpus": str(folder / "store")}},
        "sizes": {name: {"train.steps": steps} for name, steps in (("s", 10), ("m", 30), ("l", 90))},
        "variants": ["prenorm", "block"],
        "tuning": {"protocol": "baseline", "lrs": [0.003, 0.01, 0.03], "sizes": ["s", "m"], "max_extensions": 0},
    }
    result = sweeps.run(write_yaml(folder / "study.yaml", study), folder / "out", overrides={"seeds": [0, 1]}, jobs=1)
    assert list(result.multipliers.index) == ["block"]


@pytest.fixture
def swept(shared_folder, tmp_path, monkeypatch):
    """A working directory with `texts`, their `store`, and a tuned `study.yaml` that has been swept into `out`."""
    shutil.copytree(shared_folder("documented", prepare_and_sweep), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_the_documented_names_are_there():
    assert [name for name in NAMES.split() if not hasattr(attnres_jax, name)] == []
    assert [name for name in SCHEME_MEMBERS.split() if not hasattr(attnres_jax.Scheme, name)] == []
    mixed = attnres_jax.depth_attention(query=np.zeros(2), sources=[np.ones(2), np.zeros(2)], gain=None, eps=1e-6)
    np.testing.assert_allclose(mixed, 0.5)


def test_the_documented_options_are_there():
    everything = typer.main.get_command(app)
    for name, options in OPTIONS.items():
        found = everything
        for word in name.split():
            found = found.commands[word]
        flags = {flag for parameter in found.params for flag in parameter.opts}
        assert [option for option in options.split() if f"--{option}" not in flags] == [], name


def test_installed_scripts_and_queued_jobs_find_their_entry_points(tmp_path):
    script = "import sys; from sweeps.cli import main; sys.exit(main())"
    done = subprocess.run([sys.executable, "-c", script, "--help"], capture_output=True, text=True, check=True)
    assert "sweep" in done.stdout
    command = [sys.executable, "-P", "-m", "sweeps.worker", "job", tmp_path]
    assert "has no run.json" in subprocess.run(command, capture_output=True, text=True).stderr


def test_the_version_is_that_of_the_package():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert CliRunner().invoke(app, ["--version"]).stdout == f"{declared}\n"


@pytest.mark.slow
def test_a_study_stores_the_documented_files_and_keys(swept):
    for pattern, keys in KEYS.items():
        assert_has_keys(read_json(next(swept.glob(pattern))), keys)
    assert [name for name in REPORT.split() if not (swept / "out/report" / name).exists()] == []
    for name in ("results.csv", "tuning.csv", "dynamics.csv", "report/multipliers.csv"):
        header = (swept / "out" / name).read_text().splitlines()[0]
        assert {"variant", "attnres_format"} <= set(header.split(",")), name

    (metrics,) = swept.glob("out/runs/l-block-seed0-*/metrics.jsonl")
    logged = {key: value for line in metrics.read_text().splitlines() for key, value in json.loads(line).items()}
    assert_has_keys(logged, "step tokens val_loss loss grad_norm lr tokens_per_second")
    assert_has_keys(logged, "hidden_rms output_rms depth_entropy sublayer_grad_norm")


@pytest.mark.slow
def test_the_documented_commands_work_on_a_study(swept, command):
    assert json.loads(command("fit out --json")) == read_json(swept / "out/report/fit.json")
    assert "100% of the FLOPs" in command("status out")
    assert_has_keys(json.loads(command("status out --json")), "runs.*.status runs.*.step runs.*.val_loss")
    planned = json.loads(command("plan study.yaml --set 'seeds=[0]' --json"))
    assert_has_keys(planned, "total_flops runs.*.params runs.*.tokens runs.*.flops trials.*.lr")

    command("publish out --out published --figure loss_vs_compute")
    published = json.loads(command("fit published --json"))["multipliers"]["block"]["value"]
    assert published == pytest.approx(analysis.fit("out").multipliers.value["block"])
    command("prepare texts --out again --validation-share 0.2")
    assert read_json(swept / "again/store.json")["sha256"] == read_json(swept / "store/store.json")["sha256"]


@pytest.mark.slow
def test_the_documented_commands_and_programs_work_on_a_run(swept, command):
    (run,) = swept.glob("out/runs/l-block-seed0-*")
    model = attnres_jax.load(run, step=90, trust_plugins=False, devices=1)
    tokens = model.encode("def f(x):")
    assert model.logits(tokens).shape == (10, 257)
    assert model.depth_weights(tokens).shape == (10, 3, 2)
    assert model.step == 90 and "residual.queries" in model.weights

    printed = json.loads(
        command(f"generate {run} --prompt 'def ' --max-new-tokens 5 --temperature 0.8 --seed 1 --json")
    )
    assert_has_keys(printed, "generations.*.prompt generations.*.tokens generations.*.stop")
    assert printed["generations"][0]["text"] == model.generate("def ", max_new_tokens=5, temperature=0.8, seed=1).text

    command(f"export {run} --out export")
    assert_has_keys(read_json(swept / "export/config.json"), "model residual context vocabulary identity step plugins")
    command(f"evaluate {run}")
    assert_has_keys(read_json(run / "scores.json"), "format checksum bits_per_byte tasks")


@pytest.mark.slow
def test_the_documented_program_restyles_a_figure(tmp_path):
    result = analysis.fit("paper")
    with matplotlib.rc_context({"font.family": "serif", "font.size": 9, "axes.grid": True}):
        figures = result.figures(width=3.25, names={"block": "Ours"}, colours={"block": "teal"})
    assert figures["loss_vs_compute"].get_figwidth() == 3.25
    names = {"block": "Ours"}
    for text in (result.summary(names=names), result.to_latex(width=3.25, names=names)):
        assert "Ours" in text
    assert result.methods(names=names) and isinstance(result.warnings, list)
    assert len(result.runs) > len(result.fits) > len(result.multipliers) and result.curves.empty


@pytest.mark.slow
def test_the_examples_work_as_they_were(command, capsys):
    for scheme, plugin in (("embedding_skip", "own_scheme.py"), ("sublayer_dropout", "sublayer_dropout.py")):
        config = make_config({"variant": scheme, "plugins": [str(EXAMPLES / plugin)], "model.blocks": 1})
        report = check_scheme(config, checks=["attributes", "gradients"])
        assert not report.failures and not report.skipped
    for study, runs in (("own_scheme.yaml", 2), ("own_scheme_tuned.yaml", 12)):
        assert len(json.loads(command(f"plan {EXAMPLES / study} --json"))["runs"]) == runs
    runpy.run_path(str(EXAMPLES / "own_sublayers.py"), run_name="__main__")
    first, last = map(float, re.findall(r"[\d.]+", capsys.readouterr().out))
    assert last < 0.2 * first
