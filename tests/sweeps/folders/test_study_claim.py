import concurrent.futures
import threading

import pytest

from attnres_jax.base.errors import UserError
from attnres_jax.base.paths import locate, make_folder
from attnres_jax.records import leases
from sweeps.folders import study_claim
from sweeps.folders.study_claim import claim_for_study
from sweeps.planning.layering import read_document
from sweeps.planning.study import load_study
from sweeps.running.sweep import sweep
from tests.support.helpers import SAMPLES


def study(*assignments):
    return load_study(read_document(str(SAMPLES / "study.yaml"), ["studies"]), assignments)


@pytest.fixture(params=["disk", "bucket"])
def folder(request, tmp_path, monkeypatch):
    monkeypatch.setattr(study_claim, "_LONGEST_PAUSE", 0)
    if request.param == "disk":
        return tmp_path
    request.getfixturevalue("storage")
    return locate("gs://study/folder")


def test_workers_of_one_study_share_a_folder_and_a_changed_study_must_wait_for_all(folder):
    with claim_for_study(study(), folder):
        with claim_for_study(study("jobs=2", "logging.every=7", "description=Other words."), folder):
            pass
        for change in ("optimizer.lr=0.003", "seeds=[0, 1]"):
            with pytest.raises(UserError, match="is being swept"), claim_for_study(study(change), folder):
                pass
    with claim_for_study(study("optimizer.lr=0.003"), folder):
        assert len(list(folder.iterdir())) == 1


def test_the_claim_of_a_killed_sweep_blocks_nothing_and_is_deleted(folder):
    make_folder(folder / ".lock-sweep-0-0")
    with leases.hold(folder / ".lock-sweep-0-0"):
        pass
    with claim_for_study(study(), folder):
        assert len(list(folder.iterdir())) == 1
    assert not list(folder.glob(".lock-sweep-*"))


def test_of_two_studies_that_see_each_other_one_goes_on(tmp_path, monkeypatch):
    both_are_looking = threading.Barrier(2, timeout=30)
    one_is_refused = threading.Event()
    looked = set()

    def at_first_together(function):
        def call(path):
            found = function(path)
            if (function, threading.get_ident()) not in looked:
                looked.add((function, threading.get_ident()))
                both_are_looking.wait()
            return found

        return call

    def goes_on(loaded):
        try:
            with claim_for_study(loaded, tmp_path):
                return one_is_refused.wait(30)
        except UserError:
            one_is_refused.set()
            return False

    monkeypatch.setattr(study_claim, "make_folder", at_first_together(make_folder))
    monkeypatch.setattr(study_claim, "_live_claims", at_first_together(study_claim._live_claims))
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert sum(pool.map(goes_on, [study(), study("optimizer.lr=0.003")])) == 1


def test_a_sweep_of_another_study_is_refused_and_changes_nothing(sample_study, monkeypatch):
    monkeypatch.setattr(study_claim, "_LONGEST_PAUSE", 0)
    with claim_for_study(study(), sample_study):
        before = {path: path.read_bytes() for path in sample_study.rglob("*") if path.is_file()}
        with pytest.raises(UserError, match="is being swept"):
            sweep(study("optimizer.lr=0.003"), sample_study)
        assert {path: path.read_bytes() for path in sample_study.rglob("*") if path.is_file()} == before
