"""A study that commit c71ec5a left half done: one run has finished, one was stopped, and one has not begun.

losses.json has what that commit's own second sweep ended on. Only the paths in the sample have been made relative.
"""

import shutil
import tarfile

import pytest

from attnres_jax.records.run import Result, last_checkpoint
from sweeps.planning.layering import read_document
from sweeps.planning.study import load_study
from sweeps.running.sweep import sweep
from tests.support.helpers import ROOT, SAMPLES, read_json


@pytest.mark.slow
def test_it_resumes_and_trains_nothing_again(tmp_path):
    with tarfile.open(ROOT / "tests/samples/release_2/half_done_study.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    shutil.copytree(SAMPLES / "store", tmp_path / "store")
    folder = tmp_path / "study"
    stopped, finished = sorted(folder.glob("runs/*"))
    finished_files = {path: path.read_bytes() for path in finished.rglob("*") if path.is_file()}
    saved_step = last_checkpoint(stopped)

    assert not sweep(load_study(read_document(str(tmp_path / "study.yaml"), ["studies"]), []), folder).unfinished

    assert all(path.read_bytes() == content for path, content in finished_files.items())
    assert 0 < Result.read(stopped).resumed_from_step == saved_step < 300
    results = [Result.read(run) for run in folder.glob("runs/*")]
    assert len(results) == 3
    losses = {result.variant: result.val_loss for result in results}
    assert losses == pytest.approx(read_json(tmp_path / "losses.json"), abs=1e-4)
