"""A publication's study file plans the very runs that were published. Nothing is trained here."""

import dataclasses
import shutil

import pytest
from hypothesis import given, strategies

from attnres_jax.records.run import Measurements
from attnres_jax.records.study import read_outcomes, run_folders
from sweeps.folders import run_files
from sweeps.folders.publication import study_files
from sweeps.folders.study_state import StudyState
from sweeps.placement.schedule import missing_work
from sweeps.planning.layering import read_document
from sweeps.planning.runs import former_identities
from sweeps.planning.study import load_study, warn_of_design
from sweeps.planning.yaml_files import dump_yaml, parse_yaml
from tests.support.helpers import SAMPLES, write_yaml

SIZES = {name: {"model.width": width} for name, width in {"no": 8, "1e3": 16, "l": 24}.items()}
BASE = {"model": {"blocks": 1, "heads": 1}, "data": {"corpus": "a/store", "context": 16, "eval_tokens": 64}}
BY_LENGTH = {"base": {"train": {"tokens_per_param": 4}}}
WSD = {"base": {"optimizer": {"schedule": "wsd", "warmup_steps": 2}}}
TUNING = {"protocol": "equal", "lrs": [0.01, 0.02, 0.04], "max_extensions": 0}


def finish(run, folder):
    run_files.announce(run, folder)
    loss = 2 + int(run.identity, 16) % 100 / 100
    measured = Measurements(status="finished", val_loss=loss, seconds=None, resumed_from_step=0, mesh={})
    run_files.write_result(run, folder, measured)


def swept(home, settings):
    for name in "ab":
        shutil.copytree(SAMPLES / "store", home / name / "store")
    (home / "a/texts").mkdir()
    for number in range(40):
        (home / f"a/texts/{number}.txt").write_text(f"text {number} " * 40)
    path = write_yaml(home / "study.yaml", {"base": BASE, "sizes": SIZES, "variants": ["prenorm", "block"]}, settings)
    state = StudyState(load_study(read_document(str(path), []), ["model.norm_eps=1e-5"]), home / "out")
    state.prepare_folder()
    while True:
        state.update(read_outcomes(state.folder))
        missing = [run for run in state.tuning.trials + state.settled_runs() if not state.is_done(run)]
        if not missing:
            state.write_manifest()
            return state
        for run in missing:
            finish(run, state.folder_of(run))


@pytest.mark.parametrize(
    "settings",
    [
        BY_LENGTH
        | {
            "variants": {"prenorm": {}, "muddformer": {}, "wide": {"residual.scheme": "prenorm", "model.qk_norm": True}}
        },
        {"budgets": [1e8, 1e9], "tokens_per_param_range": [0.01, 1e4]},
        WSD | {"horizons": [8, 16], "tuning": TUNING | {"sizes": ["no", "l"], "settings": {"train.batch": [2, 4]}}},
        {"base": {"train": {"steps": 4}, "data": {"corpus": "a/texts/*.txt"}}},
        BY_LENGTH
        | {"sizes": {name: layer | {"data.mixture": {"b/store": 1, "a/texts": 2}} for name, layer in SIZES.items()}},
    ],
    ids=["another backbone", "isoflop", "tuned horizons", "a pattern", "a mixture"],
)
def test_the_study_file_gives_the_published_identities(tmp_path, settings, capsys):
    home, there = tmp_path / "author", tmp_path / "reader"
    state = swept(home, settings)
    text = study_files(state.folder)["study.yaml"].decode()
    assert "author" not in text

    for name in ("a/store", "b/store", "a/texts"):
        for place in ("data", "data/2"):
            shutil.copytree(home / name, there / place / name[2:], dirs_exist_ok=True)
    (there / "study.yaml").write_text(text)
    again = load_study(read_document(str(there / "study.yaml"), []), [])
    assert again.config.tuning is None
    assert {run.name: run.identity for run in again.reported_runs()} == {
        run.name: run.identity for run in state.settled_runs()
    }
    capsys.readouterr()
    warn_of_design(again)
    assert "published" not in capsys.readouterr().err
    warn_of_design(load_study(read_document(str(there / "study.yaml"), []), ["optimizer.lr=0.123"]))
    assert "runs are not among the published ones" in capsys.readouterr().err


def test_runs_whose_identity_counts_a_further_set_are_still_found(tmp_path):
    state = swept(tmp_path, BY_LENGTH)
    shutil.rmtree(state.folder / "runs")
    stored = [dataclasses.replace(run, former_entries={"data.eval_corpora.x": "abc"}) for run in state.settled_runs()]
    for run in stored:
        finish(run, state.folder / "runs" / run.folder_name)
    assign = former_identities(run_folders(state.folder))
    assert [assign(run).identity for run in state.settled_runs()] == [run.identity for run in stored]
    assert stored[0].identity != state.settled_runs()[0].identity
    assert missing_work(state.study, state.folder) == []


WORDS = strategies.sampled_from(
    ["no", "On", "1e3", "0x10", "123456", "null", "a:", "a\nb\n", "~", "2020-01-01", "*.py"]
)
VALUES = WORDS | strategies.floats(allow_nan=False, allow_infinity=False) | strategies.booleans() | strategies.none()


@given(strategies.dictionaries(WORDS, VALUES | strategies.lists(VALUES), min_size=1))
def test_what_is_written_as_yaml_is_read_again(values):
    assert repr(parse_yaml(dump_yaml(values), "")) == repr(values)
