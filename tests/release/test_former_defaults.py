"""Runs that were stored before a default changed compute what they did.

Commit c71ec5a wrote the sample, with `attnres train run.yaml`, `attnres export` and `load(run).logits(TOKENS)`. Only
the folder that the checkpoints' commit_success.txt files name has been made relative.
"""

import tarfile
from typing import Annotated

import numpy as np
import pytest
import safetensors.numpy

import attnres_jax
from attnres_jax.base.errors import UserError
from attnres_jax.base.settings import FormerDefault, Settings, with_former_defaults
from attnres_jax.config import RunConfig
from attnres_jax.inference.export import ExportedConfig, export
from attnres_jax.inference.trained import TrainedRun
from attnres_jax.records.run import RunRecord
from sweeps.folders.run_files import announce, plan_announced_run
from sweeps.planning import identity
from sweeps.planning.layering import read_document
from sweeps.planning.runs import load_run
from tests.support import oracle
from tests.support.helpers import ROOT, attnres

TOKENS = list(b"def")
# What each scheme had, as `--set` takes it.
FORMER = {"muddformer": "residual.mixing_norms=false", "highway": "residual.total_gate=null"}

each_scheme = pytest.mark.parametrize("scheme", FORMER)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    with tarfile.open(ROOT / "tests/samples/release_2/former_defaults.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def planned(stored, scheme, *assignments):
    return load_run(read_document(str(stored / "run.yaml"), []), [f"variant={scheme}", *assignments])


def assert_stored_logits(logits, folder):
    np.testing.assert_allclose(logits, np.load(folder / "logits.npy"), rtol=0, atol=1e-5)


@each_scheme
def test_a_stored_run_gives_the_logits_that_it_gave(stored, scheme):
    assert_stored_logits(attnres_jax.load(stored / scheme / "run").logits(TOKENS), stored / scheme)


@each_scheme
def test_a_stored_export_gives_them_too_and_a_new_one_has_its_weights(stored, scheme, tmp_path):
    folder = stored / scheme / "export"
    before = ExportedConfig.read(folder)
    weights = safetensors.numpy.load_file(folder / "model.safetensors")
    config = RunConfig.from_record({"model": before.model, "residual": before.residual, "train": {"steps": 1}})
    assert_stored_logits(oracle.logits(weights, np.array([TOKENS]), config)[0], stored / scheme)

    after = export(TrainedRun.open(stored / scheme / "run"), tmp_path)
    assert after.residual == config.residual
    np.testing.assert_equal(safetensors.numpy.load_file(tmp_path / "model.safetensors"), weights)


@each_scheme
def test_only_the_former_value_has_the_stored_identity(stored, scheme):
    folder = stored / scheme / "run"
    record = RunRecord.read(folder)

    def identity_of(run):
        # The built-in corpus changes with Python, so the record's fingerprints stand in for it.
        return identity.identity(identity.defining_settings(run.config, record.steps, record.fingerprints))

    assert identity_of(planned(stored, scheme)) != record.identity
    assert identity_of(planned(stored, scheme, FORMER[scheme])) == record.identity
    assert identity_of(plan_announced_run(record, folder)) == record.identity


@each_scheme
def test_a_new_record_is_not_taken_for_an_old_one(stored, scheme, tmp_path):
    run = planned(stored, scheme)
    announce(run, tmp_path)
    read_back = plan_announced_run(RunRecord.read(tmp_path), tmp_path)
    assert read_back.config.scheme_settings == run.config.scheme_class.settings_class()
    assert read_back.identity == run.identity


@each_scheme
def test_a_child_keeps_its_parents_form_and_its_identity(stored, scheme):
    parent = f"train.init_from={stored / scheme / 'run'}"
    child = planned(stored, scheme, parent)
    assert child.config.scheme_settings == planned(stored, scheme, FORMER[scheme]).config.scheme_settings
    assert [key for key in child.defining_settings if key.startswith("residual.")] == ["residual.scheme"]


def test_a_child_that_asks_for_another_form_is_refused(stored):
    with pytest.raises(UserError, match="mixing_norms is True here, but False in"):
        planned(stored, "muddformer", f"train.init_from={stored / 'muddformer/run'}", "residual.mixing_norms=true")


@pytest.mark.slow
def test_a_child_starts_with_its_parents_logits(stored, tmp_path):
    settings = ["variant=muddformer", f"train.init_from={stored / 'muddformer/run'}", "optimizer.lr=1e-12"]
    attnres("train", stored / "run.yaml", *(f"--set={one}" for one in settings), "--out", tmp_path)
    assert_stored_logits(attnres_jax.load(tmp_path).logits(TOKENS), stored / "muddformer")


def test_a_former_default_may_lie_in_a_section():
    class Section(Settings):
        changed: Annotated[int, FormerDefault(1)] = 2
        kept: int = 3

    class Whole(Settings):
        section: Section = Section()

    assert with_former_defaults(Whole, {}) == {"section": {"changed": 1}}
    assert with_former_defaults(Whole, {"section": {"changed": 2}}) == {"section": {"changed": 2}}
    assert identity._own_settings(Whole()) == {"section.changed": 2}
    assert identity._own_settings(Whole(section=Section(changed=1))) == {}
