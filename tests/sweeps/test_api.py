import concurrent.futures
from pathlib import Path

import numpy as np
import pytest
import yaml

import analysis
import attnres_jax
import sweeps
from attnres_jax.residuals.single_state import PreNorm
from tests.support.helpers import MICRO


@pytest.fixture(autouse=True)
def without_drawing(monkeypatch):
    monkeypatch.setattr("analysis.Analysis.save", lambda self, folder: folder)


def as_dictionary():
    study = yaml.safe_load(Path("study.yaml").read_text())
    study["base"]["data"]["corpus"] = Path("store")
    study["base"]["optimizer"]["lr"] = np.float64(0.03)
    return study | {"seeds": np.arange(1)}


@pytest.mark.parametrize("study", [lambda: "study.yaml", lambda: Path("study.yaml"), as_dictionary])
def test_a_file_and_a_dictionary_find_the_same_finished_runs(sample_study, study):
    expected = analysis.fit(sample_study).to_dict()["multipliers"]
    assert sweeps.run(study(), "study").to_dict()["multipliers"] == expected


def test_overrides_apply_as_set_does(sample_study):
    result = sweeps.run("study.yaml", sample_study, overrides={"baseline": "block"}, jobs=1)
    assert list(result.to_dict()["multipliers"]) == ["prenorm"]


@pytest.mark.parametrize(
    ("study", "message"),
    [("smoek", "Did you mean 'smoke'"), ({"sizes": object()}, "only what a YAML file can"), ({"sedes": [1]}, "seeds")],
)
def test_a_wrong_study_is_refused_before_the_folder_is_made(study, message, tmp_path):
    with pytest.raises(attnres_jax.UserError, match=message):
        sweeps.run(study, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_scheme_that_only_this_process_knows_is_refused_with_the_remedy(tmp_path):
    attnres_jax.register_scheme("from_a_cell", PreNorm)
    with pytest.raises(attnres_jax.UserError, match="list that file under"):
        sweeps.run({"base": MICRO, "sizes": {"s": {}}, "variants": ["prenorm", "from_a_cell"]}, tmp_path / "out")


@pytest.mark.slow
def test_it_trains_from_a_thread_that_is_not_the_main_one(tmp_path):
    study = {"base": MICRO, "sizes": {"s": {}}, "variants": ["prenorm", "block"], "seeds": [0, 1]}
    with concurrent.futures.ThreadPoolExecutor() as pool:
        result = pool.submit(sweeps.run, study, tmp_path / "out").result()
    assert result.to_dict()["gaps"].keys() == {"block"}
    assert len(list(tmp_path.glob("out/runs/*/result.json"))) == 4
