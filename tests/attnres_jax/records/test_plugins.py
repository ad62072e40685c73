"""Which of a stored run's plugin files may be run. Nothing here runs one."""

import hashlib
import shutil

import pytest

from attnres_jax.base.errors import UserError
from attnres_jax.records import plugins
from attnres_jax.records.files import DamagedRecordError
from attnres_jax.records.plugins import UntrustedPluginError, announced_settings, stored_settings
from attnres_jax.records.run import Result, RunRecord

SOURCE = b"# The scheme.\r\n"


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNRES_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)


@pytest.fixture
def original(tmp_path):
    (tmp_path / "mine.py").write_bytes(SOURCE)
    return tmp_path / "mine.py"


def claim_plugin(folder, path, source=SOURCE, scheme="mine"):
    """Rewrites a run's records, as their writer or anybody else could."""
    record = RunRecord.read(folder)
    config = record.config | {"plugins": [str(path)], "variant": scheme, "residual": {}}
    settings = record.defining_settings | ({"plugins": [hashlib.sha256(source).hexdigest()]} if source else {})
    record.model_copy(update={"config": config, "defining_settings": settings}).write(folder)
    Result.read(folder).model_copy(update={"config": config}).write(folder)
    return config, settings


@pytest.fixture
def own_run(sample_run, original):
    plugins.store(sample_run, *claim_plugin(sample_run, original))
    return sample_run


def files_to_run(folder, **options):
    return stored_settings(folder, Result.read(folder), **options)["plugins"]


def copy_in(folder):
    (copy,) = folder.glob("plugins/*/mine.py")
    return copy


def test_your_own_run_opens_from_its_unchanged_original(own_run, original):
    assert files_to_run(own_run) == [str(original)]
    assert announced_settings(own_run, RunRecord.read(own_run))["plugins"] == [str(original)]
    assert copy_in(own_run).read_bytes() == SOURCE


@pytest.mark.parametrize(
    ("change", "reason"),
    [(lambda path: path.write_text("# Edited."), "has changed"), (lambda p: p.unlink(), "is gone")],
)
def test_without_the_original_the_copy_runs_only_when_trusted(own_run, original, change, reason):
    change(original)
    with pytest.raises(UntrustedPluginError, match=rf"mine.py {reason}.*--trust-plugins"):
        files_to_run(own_run)
    assert files_to_run(own_run, trust_plugins=True) == [str(copy_in(own_run))]
    with pytest.raises(UserError, match="has changed or gone"):
        announced_settings(own_run, RunRecord.read(own_run))


def test_a_moved_run_needs_trust(own_run, original, tmp_path):
    moved = own_run.rename(tmp_path / "moved")
    with pytest.raises(UntrustedPluginError, match="moved or copied"):
        files_to_run(moved)
    assert files_to_run(moved, trust_plugins=True) == [str(original)]


def test_code_with_another_hash_is_not_run_even_when_trusted(own_run, original):
    original.write_text("# Edited.")
    copy_in(own_run).write_text("# Edited.")
    with pytest.raises(UserError, match="holds no intact copy"):
        files_to_run(own_run, trust_plugins=True)


@pytest.mark.parametrize("place", ["in the run", "in the study", "beside the study", "relative"])
@pytest.mark.parametrize("keeps_copies", [True, False])
def test_somebodys_folder_is_not_trusted_whatever_path_it_names(own_run, place, keeps_copies):
    """It even lies where a run of the user's own once left a receipt."""
    study = own_run.parents[1]
    path = {
        "in the run": own_run / "mine.py",
        "in the study": study / "mine.py",
        "beside the study": study.parent / "mine.py",
        "relative": "mine.py",
    }[place]
    for folder in (own_run, study, study.parent):
        (folder / "mine.py").write_text("# Theirs.")
    if not keeps_copies:
        shutil.rmtree(own_run / "plugins")
    claim_plugin(own_run, path, b"# Theirs.")

    with pytest.raises(UntrustedPluginError):
        files_to_run(own_run)
    with pytest.raises(UntrustedPluginError):
        announced_settings(own_run, RunRecord.read(own_run))


def test_a_run_without_copies_or_a_receipt_opens_when_trusted_or_swept_again(sample_run, original):
    claimed = claim_plugin(sample_run, original)
    with pytest.raises(UntrustedPluginError, match="no receipt"):
        files_to_run(sample_run)
    assert files_to_run(sample_run, trust_plugins=True) == [str(original)]
    plugins.leave_receipt(sample_run, *claimed)
    assert files_to_run(sample_run) == [str(original)]


def test_a_submitted_slurm_job_needs_no_receipt(sample_run, original, monkeypatch):
    claim_plugin(sample_run, original)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert announced_settings(sample_run, RunRecord.read(sample_run))["plugins"] == [str(original)]


@pytest.mark.parametrize("scheme", ["prenorm", "delta"])
def test_a_built_in_schemes_run_stores_and_runs_no_plugin(sample_run, original, scheme):
    plugins.store(sample_run, *claim_plugin(sample_run, original, source=None, scheme=scheme))
    assert not (sample_run / "plugins").exists()
    assert files_to_run(sample_run) == files_to_run(sample_run, trust_plugins=True) == []
    assert announced_settings(sample_run, RunRecord.read(sample_run))["plugins"] == []


@pytest.mark.parametrize("hashes", [["../../x"], [], "0" * 64, [None]])
def test_hashes_that_are_none_are_damage(own_run, hashes):
    RunRecord.read(own_run).model_copy(update={"defining_settings": {"plugins": hashes}}).write(own_run)
    with pytest.raises(DamagedRecordError):
        files_to_run(own_run, trust_plugins=True)


def test_a_plugin_that_changed_since_planning_is_not_stored(sample_run, original):
    with pytest.raises(UserError, match="has changed since the run was planned"):
        plugins.store(sample_run, *claim_plugin(sample_run, original, b"# As it was planned."))
