"""Matching names as people type them, and keeping them as text on the way out."""

import re
import unicodedata
from collections.abc import Iterable

from attnres_jax.base.catalogue import BUILT_IN_SCHEMES

SCHEMES = tuple(BUILT_IN_SCHEMES)
BASELINES = ("prenorm", "baseline", "base", "standard", "vanilla", "control")
NO_VARIANT = "all"
_FORMULA_START = ("=", "+", "-", "@", "\t", "\r")


def fold(name: object) -> str:
    """A key that ignores letter case and spacing."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).casefold().split())


def words(header: str) -> list[str]:
    """`eval/valLoss (nats)` gives eval, val, loss, nats."""
    return re.findall(r"[^\W_]+", fold(re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", header)))


def variant_name(text: str) -> str:
    """Our spelling of a known scheme (`Pre-Norm` is `prenorm`); any other name as it is."""
    known = {name.replace("_", ""): name for name in (*SCHEMES, *BASELINES)}
    return known.get(re.sub(r"[-_ ]", "", fold(text)), text)


def find(name: str, candidates: Iterable[str]) -> str | None:
    candidates = list(candidates)
    if name in candidates:
        return name
    return next((other for other in candidates if fold(variant_name(other)) == fold(variant_name(name))), None)


def spreadsheet_safe(value: object) -> object:
    """A spreadsheet would run `=...` as a formula. The apostrophe marks it as text."""
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_START) else value


def spreadsheet_plain(text: str) -> str:
    return text[1:] if text.startswith("'") and text[1:].startswith(_FORMULA_START) else text


def listing(items: Iterable[object], most: int = 8) -> str:
    items = [str(item) for item in items]
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")


def count_label(value: float) -> str:
    """194000000 is `194M`."""
    for factor, suffix in ((1e15, None), (1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if value >= factor:
            return f"{value:.3g}" if suffix is None else f"{value / factor:.4g}{suffix}"
    return f"{value:.4g}"
