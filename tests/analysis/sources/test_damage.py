"""One damaged record is named and blocks nothing else, and a changed study's earlier results stay fittable."""

import json
import shutil

import pytest

import analysis
from analysis.fits.base import TooFewError
from attnres_jax import UserError
from attnres_jax.records.run import Result
from tests.analysis.sources.support import change_run, says, select_from, tables_of


def truncate(path):
    path.write_bytes(path.read_bytes()[:100])


def without_status(path):
    path.write_text(json.dumps({key: value for key, value in json.loads(path.read_text()).items() if key != "status"}))


def with_another_digit(path):
    result = Result.read(path.parent)
    result.write(path.parent)  # The stored sample has no checksum.
    path.write_text(path.read_text().replace(repr(result.val_loss), repr(result.val_loss + 0.1)))


def of_another_run(path):
    (other,) = path.parent.parent.glob("long-prenorm-*/result.json")
    shutil.copy(other, path)


def with_a_stray_line(path):
    path.write_text("17\n" + path.read_text())


def with_a_torn_line(path):
    path.write_text(path.read_text().replace("}\n", "\n", 1))


def replace_with_a_folder(path):
    path.unlink()
    path.mkdir()


@pytest.mark.parametrize(
    "damage", [truncate, without_status, with_another_digit, of_another_run, replace_with_a_folder]
)
def test_a_damaged_result_is_named_and_its_run_is_lost(sample_study, sample_run, damage):
    damage(sample_run / "result.json")
    result = analysis.fit(sample_study)
    assert result.warnings[0].startswith(str(sample_run / "result.json"))
    assert len(result.runs) == 5
    assert says(result, "lost 1 pair(s)")


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("run.json", truncate),
        ("metrics.jsonl", with_a_stray_line),
        ("metrics.jsonl", with_a_torn_line),
        ("scores.json", lambda path: path.write_text("[]")),
    ],
)
def test_other_damage_in_a_run_is_named_and_changes_no_loss(sample_study, sample_run, name, damage):
    whole = select_from(sample_study)
    damage(sample_run / name)
    result = analysis.fit(sample_study)
    assert result.warnings[0].startswith(str(sample_run / name))
    assert list(result.runs.loss) == list(whole.runs.loss)


@pytest.mark.parametrize("damage", [truncate, lambda path: path.unlink()])
def test_without_its_manifest_a_study_is_fitted_from_its_tables(sample_study, damage):
    whole = select_from(sample_study)
    damage(sample_study / "study.json")
    result = analysis.fit(sample_study)
    assert result.warnings[0].startswith(str(sample_study / "study.json"))
    assert "Read results.csv instead" in result.warnings[0]
    assert list(result.runs.loss) == list(whole.runs.loss)
    (sample_study / "results.csv").unlink()
    with pytest.raises(UserError, match=r"study\.json is .* Sweep the study into this folder again"):
        analysis.fit(sample_study)


@pytest.fixture
def changed_study(sample_study, tmp_path):
    """The sample's results are the earlier ones. Its runs stand for the new ones, of which one is done."""
    (sample_study / "earlier").mkdir()
    shutil.copy(sample_study / "study.json", tables_of(sample_study, sample_study / "earlier/1"))
    for run in sample_study.glob("runs/*"):
        change_run(run, val_loss=1.0)
        if not run.name.startswith("short-prenorm"):
            (run / "result.json").rename(run / "result.later")
    return sample_study


def test_earlier_results_are_fitted_only_by_their_path(changed_study):
    present = analysis.fit(changed_study)
    assert list(present.runs.loss) == [1.0]
    assert not present.to_dict()["is_earlier"]

    earlier = analysis.fit(changed_study / "earlier/1")
    assert len(earlier.runs) == 6
    assert 1.0 not in set(earlier.runs.loss)
    assert earlier.summary().startswith("These are earlier results")
    assert earlier.to_dict()["is_earlier"]

    (done,) = changed_study.glob("runs/short-block-*/result.later")
    done.rename(done.with_suffix(".json"))
    result = analysis.fit(changed_study)
    assert list(result.runs.loss) == [1.0, 1.0]
    assert says(result, f"4 of its 6 runs are not done. `attnres fit {changed_study / 'earlier/1'}`")

    for done in changed_study.glob("runs/*/result.later"):
        done.rename(done.with_suffix(".json"))
    assert not says(analysis.fit(changed_study), "earlier")


def test_a_changed_study_without_a_finished_run_is_refused_with_the_path_of_its_earlier_results(changed_study):
    for result in changed_study.glob("runs/*/result.json"):
        result.unlink()
    with pytest.raises(TooFewError, match="earlier/1` fits its earlier results"):
        analysis.fit(changed_study)


@pytest.mark.slow
@pytest.mark.parametrize("damage", [truncate, lambda path: path.unlink()])
def test_a_report_whose_record_is_damaged_is_written_again(tmp_path, damage):
    result = analysis.fit("paper", where=["params < 200M", "variant ~ l"], baseline="block")
    result.save(tmp_path)
    damage(tmp_path / "fit.json")
    result.save(tmp_path)
    assert json.loads((tmp_path / "fit.json").read_text()) == result.to_dict()
