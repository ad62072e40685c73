"""Two functions under one variant's name are never fitted as one."""

import json

import pandas as pd
import pytest

from analysis.sources import versions
from attnres_jax import UserError
from attnres_jax.base.settings import with_former_defaults
from attnres_jax.records.code import CodeRecord, Fingerprint
from attnres_jax.records.run import RunRecord
from attnres_jax.residuals.registry import BUILT_IN
from tests.analysis import invented
from tests.analysis.sources.support import saved, select_from, tables_of
from tests.support.helpers import SAMPLES

NUMBERS = json.loads((SAMPLES.parent / "fingerprint.json").read_text())


def code(source="a", **factors):
    numbers = {part: [factors.get(part, 1) * number for number in values] for part, values in NUMBERS.items()}
    return Fingerprint(source=source, helpers={}, numbers=numbers)


def study(folder, model, seed, defining=None, fingerprint=None):
    """A folder with one run of Highway."""
    runs = invented.InventedStudy(folder)
    run = runs.add("highway", model, seed, 3.0 + seed / 100)
    settings = {"residual.scheme": "highway"} | (defining or {})
    RunRecord.read(run).model_copy(update={"defining_settings": settings}).write(run)
    if fingerprint:
        CodeRecord(subject=model, revision=0, fingerprint=fingerprint).write(run)
    return runs.write()


@pytest.mark.parametrize("model", ["s", "m"], ids=["same size", "another size"])
@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ({}, {"defining": {"residual.total_gate": 0.5}}, "former default of residual.total_gate"),
        ({}, {"defining": {"residual.scheme": "rezero"}}, "scheme=highway in one and scheme=rezero"),
        ({"fingerprint": code()}, {"fingerprint": code("b", losses=1.001)}, "its code"),
        ({"fingerprint": code()}, {"fingerprint": code("b", step=0.9)}, "its code"),
        ({"defining": {"plugins": ["a"]}}, {"defining": {"plugins": ["b"]}}, "its code"),
        ({}, {"defining": {"revision": 1}, "fingerprint": code()}, "its code"),
    ],
)
def test_two_functions_are_refused_in_folders_and_in_tables(tmp_path, model, old, new, cause):
    first = study(tmp_path / "old", "s", 0, **old)
    second = study(tmp_path / "new", model, 1, **new)
    for sources in ([first, second], [tables_of(first, tmp_path / "tables"), second]):
        with pytest.raises(UserError, match=f"highway is not the same function.*{cause}"):
            select_from(sources)


@pytest.mark.parametrize(
    ("model", "new"),
    [
        ("s", {"fingerprint": code("upgraded", losses=1 + 1e-6, depth=1 - 1e-6)}),
        ("s", {}),
        ("m", {"fingerprint": code("upgraded", depth=2)}),
        ("m", {"fingerprint": code(losses=2), "defining": {"residual.sublayers_per_block": 4}}),
    ],
    ids=["rounding", "no fingerprint", "another depth", "a size's own settings"],
)
def test_one_function_is_merged(tmp_path, model, new):
    sources = [study(tmp_path / "old", "s", 0, fingerprint=code()), study(tmp_path / "new", model, 1, **new)]
    assert len(select_from(sources).runs) == 2


def test_at_one_size_the_settings_and_the_depth_part_count_too(tmp_path):
    first = study(tmp_path / "old", "s", 0, fingerprint=code())
    for name, new in {"a": {"defining": {"residual.gain": 2}}, "b": {"fingerprint": code(depth=1.01)}}.items():
        with pytest.raises(UserError, match="not the same function"):
            select_from([first, study(tmp_path / name, "s", 1, **new)])


def test_a_table_without_the_columns_has_the_former_defaults(tmp_path):
    tables = tables_of(study(tmp_path / "old", "s", 0), tmp_path / "tables")
    early = pd.read_csv(tables / "results.csv", dtype=str).drop(columns=[versions.SCHEME, versions.CODE])
    early = saved(early, tmp_path / "early.csv")
    assert len(select_from([early, study(tmp_path / "former", "s", 1)]).runs) == 2
    with pytest.raises(UserError, match="former default"):
        select_from([early, study(tmp_path / "new", "s", 1, {"residual.total_gate": 0.5})])


def test_every_changed_default_of_a_scheme_is_listed():
    changed = {key for scheme in BUILT_IN.values() for key in with_former_defaults(scheme.settings_class, {})}
    assert changed == set(versions.CHANGED_DEFAULTS)
