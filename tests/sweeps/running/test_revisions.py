"""Which runs an edit of the code renews. A number stands in for the code; end_to_end/test_edits.py edits real files."""

import pytest

from attnres_jax.base.errors import UserError
from attnres_jax.records.code import CodeRecord, Fingerprint
from attnres_jax.records.run import RunRecord
from sweeps.folders import run_files
from sweeps.planning.layering import read_document
from sweeps.planning.study import load_study
from sweeps.process.stop_request import StopRequest
from sweeps.running import revisions
from tests.support.helpers import MICRO, SAMPLES, write_yaml


@pytest.fixture
def code(monkeypatch):
    """What each scheme's code computes."""
    numbers = {"prenorm": 1.0, "block": 1.0}

    def fingerprints_of(configs, stop):
        computed = [{"losses": [numbers[config.scheme]]} for config in configs]
        return [Fingerprint(source=str(numbers), helpers={}, numbers=parts) for parts in computed]

    monkeypatch.setattr(revisions, "fingerprints_of", fingerprints_of)
    return numbers


@pytest.fixture
def study(tmp_path):
    values = {"base": MICRO, "sizes": {"s": {}}, "variants": ["prenorm", "block"]}
    trunk = {"optimizer": {"schedule": "wsd", "warmup_steps": 1}, "checkpoint": {"share_trunk": True}}
    path = write_yaml(tmp_path / "study.yaml", values, {"base": trunk | {"data": {"corpus": str(SAMPLES / "store")}}})
    return load_study(read_document(str(path), ["studies"]), [])


def runs_of(study):
    """The baseline, and of Block a reported run, another seed and a trial."""
    trial = study.trial("s", "block", 0, 0.5, {})
    return [study.run("s", "prenorm", 0), study.run("s", "block", 0), study.run("s", "block", 1), trial]


def begin(study, folder):
    runs = runs_of(revisions.with_revisions(study, folder, StopRequest()))
    for run in runs[:2]:
        run_files.announce(run, folder / "runs" / run.folder_name)
    return runs


def kept(before, after):
    return [old.identity == new.identity for old, new in zip(before, after, strict=True)]


def test_an_edit_renews_all_runs_of_its_variant_and_undoing_it_finds_the_old_ones(study, code, tmp_path):
    first = begin(study, tmp_path)
    assert all(kept(runs_of(study), first))

    code["block"] = 1.01
    second = begin(study, tmp_path)
    assert kept(first, second) == [True, False, False, False]
    assert first[1].trunk != second[1].trunk
    folder = tmp_path / "runs" / second[1].folder_name
    assert run_files.plan_announced_run(RunRecord.read(folder), folder).identity == second[1].identity

    code["block"] = 1.02
    third = begin(study, tmp_path)
    assert kept(first, third) == kept(second, third) == [True, False, False, False]
    for number, runs in [(1.0, first), (1.01, second)]:
        code["block"] = number
        assert all(kept(runs, begin(study, tmp_path)))


def test_no_two_edits_share_an_identity(study, code, tmp_path):
    identities = set()
    for number in range(1, 9):
        code["block"] = float(number)
        identities.add(begin(study, tmp_path)[1].identity)
    assert len(identities) == 8


def test_rounding_renews_nothing_and_cannot_add_up(study, code, tmp_path):
    first = begin(study, tmp_path)
    code["block"] = 1.00008
    assert all(kept(first, begin(study, tmp_path)))
    code["block"] = 1.00016
    assert not all(kept(first, begin(study, tmp_path)))


def test_runs_without_a_fingerprint_are_accepted(study, code, tmp_path):
    first = begin(study, tmp_path)
    for path in tmp_path.glob(f"runs/*/{CodeRecord.FILE}"):
        path.unlink()
    code["block"] = 2.0
    assert all(kept(first, begin(study, tmp_path)))


def test_a_job_refuses_code_that_was_edited_while_it_waited(study, code, tmp_path):
    baseline, block, *_ = begin(study, tmp_path)
    code["block"] = 2.0
    revisions.check_unedited(baseline, tmp_path / "runs" / baseline.folder_name, "edited", StopRequest())
    with pytest.raises(UserError, match="edited since the run was planned"):
        revisions.check_unedited(block, tmp_path / "runs" / block.folder_name, "edited", StopRequest())


def test_two_sweeps_with_different_code_cannot_share_a_run(study, code, tmp_path):
    _, block, *_ = runs_of(revisions.with_revisions(study, tmp_path, StopRequest()))
    code["block"] = 2.0
    begin(study, tmp_path)
    with pytest.raises(UserError, match="begun by other code"):
        run_files.announce(block, tmp_path / "runs" / block.folder_name)
