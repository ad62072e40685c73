import re

import nbclient
import nbformat
import pytest

from tests.attnres_jax.training.runs import train
from tests.support.helpers import ROOT

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
TUTORIAL = ROOT / "notebooks/tutorial.ipynb"


@pytest.fixture
def small_model(shared_folder):
    """Stands in for SmolLM2, whose inspection takes minutes and whose import has tests of its own."""
    return shared_folder("small model", train)


def outputs_of(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def texts_of(notebook):
    """Returns the opening paragraph of each analysis that the notebook shows."""
    texts = [output.get("data", {}).get("text/plain", "") for output in outputs_of(notebook)]
    return [text.partition("\n\n")[0] for text in texts if "95% interval" in text]


def assert_shows_tables_and_figures(notebook):
    assert {"text/html", "image/png"} <= {kind for output in outputs_of(notebook) for kind in output.get("data", {})}


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_can_be_read_without_running_it(path):
    notebook = nbformat.read(path, as_version=4)
    assert_shows_tables_and_figures(notebook)
    assert all(cell.execution_count for cell in notebook.cells if cell.cell_type == "code")
    assert [output for output in outputs_of(notebook) if output.output_type == "error"] == []
    assert path.stat().st_size < 600_000
    assert re.findall(r"[ \"'](/(?:tmp|home|root|work|Users)/\S*)", path.read_text()) == []


@pytest.mark.slow
@pytest.mark.parametrize("path", [path for path in NOTEBOOKS if path != TUTORIAL], ids=lambda path: path.stem)
def test_a_notebook_runs_and_gives_the_answer_that_is_committed(path, small_model, monkeypatch):
    monkeypatch.setenv("ATTNRES_MODEL", str(small_model))
    notebook = nbformat.read(path, as_version=4)
    committed = texts_of(notebook)
    nbclient.NotebookClient(notebook, timeout=300, resources={"metadata": {"path": path.parent}}).execute()
    assert_shows_tables_and_figures(notebook)
    assert texts_of(notebook) == committed


@pytest.mark.slow
def test_the_notebook_on_dynamics_inspects_a_study_that_has_checkpoints(sample_study, small_model, monkeypatch):
    monkeypatch.setenv("ATTNRES_MODEL", str(small_model))
    monkeypatch.setenv("ATTNRES_SOURCE", str(sample_study))
    notebook = nbformat.read(ROOT / "notebooks/dynamics_and_collapse.ipynb", as_version=4)
    nbclient.NotebookClient(notebook, timeout=300, resources={"metadata": {"path": sample_study.parent}}).execute()
    assert_shows_tables_and_figures(notebook)
    assert not any("has no checkpoints" in output.get("text", "") for output in outputs_of(notebook))


@pytest.mark.slow
def test_the_tutorial_runs_with_a_smaller_study(tmp_path):
    text = TUTORIAL.read_text()
    smaller = {"steps": (300, 10), "blocks": (4, 1), "max_extensions": (1, 0), "seeds": ([10, 11, 12, 13], [10, 11])}
    for name, (full, small) in smaller.items():
        assert f'{name}\\": {full}' in text
        text = text.replace(f'{name}\\": {full}', f'{name}\\": {small}')
    notebook = nbformat.reads(text, as_version=4)
    nbclient.NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    assert_shows_tables_and_figures(notebook)
    printed = "".join(output.get("text", "") for output in outputs_of(notebook))
    assert printed.index("recall breaks the contract") < printed.index("recall keeps the contract")
    assert "Inspection" in printed
