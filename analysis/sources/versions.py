"""Telling whether a variant is one function in all the sources that hold it.

One name can stand for two functions: a scheme's default may have changed between two sweeps, or its code been edited.
Two columns of a study's table say which function a run had, so that tables which travel alone can be told apart too.
"""

import hashlib
import itertools
import json
import math
from collections.abc import Mapping

import pandas as pd

from attnres_jax.base.errors import UserError
from attnres_jax.records.code import TOLERANCE, CodeRecord
from attnres_jax.records.run import RunRecord

# The scheme's name, and those of its settings that the run's identity holds.
SCHEME = "scheme_settings"
# Hashes of the files behind the run, and a weighted sum of each part of its fingerprint.
CODE = "code_fingerprint"
# The schemes' settings with a `FormerDefault`. An identity holds them only where they differ from what they were.
CHANGED_DEFAULTS = ("mixing_norms", "total_gate")
_FILES = ("plugins", "revision", "source")
# The one part of a fingerprint that depends on the run's size.
_DEPTH = "depth"

type Entries = dict[str, str]


def version_columns(run: RunRecord | None, code: CodeRecord | None) -> dict[str, str]:
    """Returns a run's two cells, each as words of the form `key=value`."""
    if run is None or not run.defining_settings:
        return {}
    defining = run.defining_settings
    scheme = {key.removeprefix("residual."): value for key, value in defining.items() if key.startswith("residual.")}
    files = {"plugins": _hash(defining.get("plugins")), "revision": defining.get("revision", 0)}
    sums: dict[str, float] = {}
    if code is not None:
        files["source"] = _hash([code.fingerprint.source, sorted(code.fingerprint.helpers.values())])
        sums = {part: _weighted_sum(numbers) for part, numbers in code.fingerprint.numbers.items()}
    return {SCHEME: _cell(dict(sorted(scheme.items()))), CODE: _cell(files | sums)}


def has_plugin(code_cell: object) -> bool:
    """Tells from a cell of the column `CODE` whether the run's scheme came from a plugin."""
    return _entries(code_cell).get("plugins", _hash(None)) != _hash(None)


def check_one_function(ended: pd.DataFrame) -> None:
    """Refuses a variant whose runs in two of our sources had different schemes or different code."""
    if SCHEME not in ended or "folder" not in ended:
        return
    ours = ended[ended.folder.notna()].reindex(columns=["variant", "origin", "size", SCHEME, CODE])
    for variant, runs in ours.drop_duplicates().groupby("variant", sort=False):
        for (origin, first), (other_origin, second) in itertools.combinations(runs.groupby("origin", sort=False), 2):
            cause = _scheme_difference(first, second) or _code_difference(first, second)
            if cause:
                raise UserError(
                    f"The variant {variant} is not the same function in {origin} and in {other_origin}: {cause}. "
                    "Fit them apart, give it another name in one of them, or leave it out with --where."
                )


def _scheme_difference(first: pd.DataFrame, second: pd.DataFrame) -> str | None:
    # A table without the column was written before any default changed.
    for setting in CHANGED_DEFAULTS:
        if _states(first, setting) != _states(second, setting):
            return f"only one has the former default of residual.{setting}"
    for one, other in _pairs_with(SCHEME, first, second):
        # Settings may change along a ladder, but the scheme does not.
        is_other_scheme = _entries(one[SCHEME]).get("scheme") != _entries(other[SCHEME]).get("scheme")
        if is_other_scheme or (one["size"] == other["size"] and one[SCHEME] != other[SCHEME]):
            return f"it has {one[SCHEME]} in one and {other[SCHEME]} in the other"
    return None


def _pairs_with(column: str, first: pd.DataFrame, second: pd.DataFrame) -> list[tuple[Entries, Entries]]:
    """Returns each row of one source with each of the other, where both have a cell in `column`."""
    return list(itertools.product(*(runs.dropna(subset=column).to_dict("records") for runs in (first, second))))


def _states(runs: pd.DataFrame, setting: str) -> bool:
    return any(setting in _entries(cell) for cell in runs[SCHEME])


def _code_difference(first: pd.DataFrame, second: pd.DataFrame) -> str | None:
    pairs = _pairs_with(CODE, first, second)
    of_one_size = [(one[CODE], other[CODE]) for one, other in pairs if one["size"] == other["size"]]
    if not all(_same_code(_entries(one), _entries(other)) for one, other in of_one_size):
        return "its code was edited in between"
    if of_one_size or not pairs:
        return None
    # The tiny models of two sizes may differ by their settings alone, so one agreement is enough.
    for one, other in ((_entries(one[CODE]), _entries(other[CODE])) for one, other in pairs):
        if _same_files(one, other) or _same_code(one, other, ignored=(_DEPTH,)):
            return None
    return "its code differs, and they share no size at which the two compute the same"


def _same_code(one: Entries, other: Entries, ignored: tuple[str, ...] = ()) -> bool:
    """What the code computes decides. Where that is not known of both, the files do."""
    parts = (one.keys() & other.keys()) - {*_FILES, *ignored}
    if not parts:
        return _same_files(one, other)
    return all(math.isclose(float(one[part]), float(other[part]), rel_tol=TOLERANCE) for part in parts)


def _same_files(one: Entries, other: Entries) -> bool:
    return all(one[key] == other[key] for key in _FILES if key in one and key in other)


def _weighted_sum(numbers: list[float]) -> float:
    """Unlike a hash, it moves little with rounding. The weights make the order count."""
    return float(f"{sum(place * abs(number) for place, number in enumerate(numbers, 1)):.8g}")


def _hash(value: object) -> str:
    return "none" if value is None else hashlib.sha256(json.dumps(value).encode()).hexdigest()[:12]


def _cell(entries: Mapping[str, object]) -> str:
    texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in entries.items()}
    return " ".join(f"{key}={text.replace(' ', '')}" for key, text in texts.items())


def _entries(cell: object) -> Entries:
    words = cell.split() if isinstance(cell, str) else []
    return {key: value for key, _, value in (word.partition("=") for word in words)}
