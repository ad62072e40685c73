"""Matching names as people type them, and writing them for messages and spreadsheets."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

# The built-in schemes whose names mean nothing else in somebody's table, as `delta` or `shortcuts` may.
SCHEMES = (
    *("prenorm", "block", "full", "mhc_lite", "mhc", "hc", "denseformer"),
    *("postnorm", "deepnorm", "rezero", "layerscale", "highway", "mrla"),
)
# The names that mark a variant as the baseline, best first.
BASELINES = ("prenorm", "baseline", "base", "standard", "vanilla", "control")
# The name of the one variant of a table that names none.
NO_VARIANT = "all"

_OUR_SPELLINGS = {name.replace("_", ""): name for name in (*SCHEMES, *BASELINES)}
# What papers call PreNorm, without spaces and punctuation.
_PRENORM_ALIAS = re.compile("(baseline)?pre(ln|layernorm|rmsnorm|norm)(transformer)?(baseline)?")
_FORMULA_START = ("=", "+", "-", "@", "\t", "\r")
_COUNT_SUFFIXES = {"T": 1e12, "B": 1e9, "M": 1e6, "k": 1e3}


def fold(name: object) -> str:
    """Returns a key that ignores letter case and spacing."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).casefold().split())


def words(header: str) -> list[str]:
    """Splits a header into words in lower case: `eval/valLoss (nats)` gives eval, val, loss and nats."""
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", header)
    return re.findall(r"[^\W_]+", fold(spaced))


def variant_name(text: str) -> str:
    """Returns our spelling of a known scheme, so that `Pre-LN` is `prenorm`, and any other name as it is."""
    return "prenorm" if _PRENORM_ALIAS.fullmatch(_letters(text)) else _OUR_SPELLINGS.get(_letters(text), text)


def variant_names(texts: Sequence[str]) -> list[str]:
    """Applies `variant_name` to the names of one table. A `Pre-LN` beside another baseline is a variant of its own."""
    baselines = {_letters(text) for text in set(texts) if variant_name(text) in BASELINES}
    if len(baselines) > 1:
        return [_OUR_SPELLINGS.get(_letters(text), text) for text in texts]
    return [variant_name(text) for text in texts]


def _letters(text: str) -> str:
    return re.sub(r"[-_ ()\u2010\u2013]", "", fold(text))


def is_known_variant(text: str) -> bool:
    """Tells whether `text` names a built-in scheme or a baseline."""
    return variant_name(text) in (*SCHEMES, *BASELINES)


def unify_spellings(texts: Iterable[str]) -> list[str]:
    """Replaces each text with the first one that differs from it only in letter case or spacing."""
    first_spellings: dict[str, str] = {}
    return [first_spellings.setdefault(fold(text), text) for text in texts]


def find(name: str, candidates: Iterable[str]) -> str | None:
    """Returns the variant that the user means by `name`. An exact match wins."""
    candidates = list(candidates)
    for spelling in (str, _letters, lambda text: fold(variant_name(text))):
        for candidate in candidates:
            if spelling(candidate) == spelling(name):
                return candidate
    return None


def spreadsheet_safe(value: object) -> object:
    """Puts an apostrophe before text that a spreadsheet would run as a formula."""
    if isinstance(value, str) and value.lstrip("'").startswith(_FORMULA_START):
        return f"'{value}"
    return value


def spreadsheet_plain(text: str) -> str:
    """Undoes `spreadsheet_safe`."""
    if text.lstrip("'").startswith(_FORMULA_START):
        return text.removeprefix("'")
    return text


def listing(items: Iterable[object], most: int = 8) -> str:
    """Joins the first `most` items with commas, and counts the rest."""
    texts = [str(item) for item in items]
    shown = ", ".join(texts[:most])
    return f"{shown} and {len(texts) - most} more" if len(texts) > most else shown


def count_label(value: float) -> str:
    """Writes a count in few characters: 194000000 is `194M`."""
    if value >= 1e15:
        return f"{value:.3g}"
    for suffix, factor in _COUNT_SUFFIXES.items():
        if value >= factor:
            return f"{value / factor:.4g}{suffix}"
    return f"{value:.4g}"
