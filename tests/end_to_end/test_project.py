"""The shape of the codebase. `make lint` checks its layers and its docstrings."""

import inspect
import re
import runpy
import subprocess
import sys

import pytest

import analysis
import attnres_jax
from analysis.sources.tables import size_limits as table_limits
from attnres_jax.config.data import MAX_EVAL_CORPORA
from attnres_jax.data import corpus, prepare
from attnres_jax.data.sources.documents import MAX_RECORD_CHARACTERS
from attnres_jax.residuals.clock import MAX_STEPS
from sweeps.placement.schedule import MAX_DEVICES
from sweeps.planning import study_limits
from tests.support.helpers import ROOT


@pytest.mark.parametrize("package", ["attnres_jax", "experiments", "sweeps", "analysis"])
def test_a_package_shows_its_design_in_folders(package):
    loose = [file.name for file in (ROOT / package).glob("*.py") if not file.name.startswith("__")]
    assert len(loose) <= 8


@pytest.mark.parametrize("package", [attnres_jax, analysis])
def test_every_exported_name_and_member_is_explained(package):
    for name in package.__all__:
        exported = getattr(package, name)
        assert exported.__doc__, name
        for member_name, member in vars(exported).items():
            if not member_name.startswith("_") and (inspect.isroutine(member) or isinstance(member, property)):
                assert member.__doc__, f"{name}.{member_name}"


def test_fitting_reporting_and_status_never_load_jax(tmp_path):
    script = f"""
import sys
from sweeps.cli import app
app(["fit", "paper", "--out", {str(tmp_path)!r}], standalone_mode=False)
app(["status", {str(ROOT / "tests/samples/format_1/study")!r}], standalone_mode=False)
assert not {{"jax", "flax"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
    assert (tmp_path / "loss_vs_compute.pdf").exists()


def test_the_reference_of_settings_is_up_to_date():
    script = runpy.run_path(str(ROOT / "scripts/settings_reference.py"))
    assert (ROOT / "docs/reference/settings.md").read_text() == script["reference"](), "Run `make docs`."


def test_the_table_of_limits_is_that_of_the_code():
    of_studies = ["FILE_BYTES", "VALUES", "NESTING", "SEEDS", "CELLS", "RUNS", "TRIALS", "TUNED_KEYS", "GRID_VALUES"]
    expected = [getattr(study_limits, f"MAX_{name}") for name in of_studies]
    expected += [MAX_DEVICES, study_limits.MAX_BLOCKS, study_limits.MAX_FLOPS, MAX_EVAL_CORPORA, MAX_STEPS]
    expected += [getattr(table_limits, f"MAX_{name}") for name in ("BYTES", "ROWS", "COLUMNS", "CELLS", "VARIANTS")]
    expected += [MAX_RECORD_CHARACTERS, prepare._LARGEST_VOCABULARY, corpus.MAX_TEXT_BYTES, corpus.MAX_DOCUMENTS]
    stated = re.findall(r"\| ([\d,e+]+) \|$", (ROOT / "docs/reference/limits.md").read_text(), re.MULTILINE)
    assert [float(number.replace(",", "")) for number in stated] == expected


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_every_link_of_the_docs_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)$", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings], (path, anchor)
