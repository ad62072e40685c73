"""Runs the examples in the docstrings of all four packages, with doctest.

Each module's examples run in a folder of their own. It holds a finished study in `study`, and one run in `out/run`.
"""

import doctest
import importlib
import shutil

import pytest

from attnres_jax.residuals import registry
from tests.support.helpers import ROOT

PACKAGES = ("attnres_jax", "analysis", "sweeps", "experiments")
THAT_TRAIN = {"sweeps.api"}


def modules_with_examples():
    for package in PACKAGES:
        for file in sorted((ROOT / package).rglob("*.py")):
            if b">>> " in file.read_bytes():
                name = ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
                yield pytest.param(name, marks=[pytest.mark.slow] if name in THAT_TRAIN else [])


@pytest.mark.parametrize("name", list(modules_with_examples()))
def test_the_examples_print_what_they_show(name, sample_run, monkeypatch):
    shutil.copytree(sample_run, "out/run")
    monkeypatch.setattr(registry, "_of_program", {})
    # An example sees no name of its module, so it has to import what a user would.
    found = doctest.testmod(
        importlib.import_module(name),
        globs={"__name__": "example"},
        optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE,
        verbose=False,
    )
    assert found.attempted > 0
    assert found.failed == 0
