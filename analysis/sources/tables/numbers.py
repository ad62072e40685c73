"""Numbers as people write them: `194M`, `38,7 B`, `1 234 567`, `1.2 x 10^18`, `1.90 ± 0.01`."""

import math
import re
import unicodedata
from collections.abc import Iterable
from typing import Literal

from analysis.sources.tables.sheet import Cell

type Mark = Literal[".", ","]

PFLOPS_DAY = 8.64e19
_MISSING = re.compile(
    r"[-\u2013\u2014?]*|[-+]?(nan|inf|infinity)|#?n/?a|#[a-z/0]+[!?]|null|none|nil|tbd|oom|diverged|failed|crashed"
)
_NUMBER = re.compile(
    r"(?P<sign>[-+]?)(?P<digits>[.,]?\d(?:[\d.,'_ ]*\d)?\.?)"
    r"(?: ?(?:e|[x*\u00d7\u00b7] ?10\^?)\{?(?P<exponent>[-+]?\d{1,3})\}?)?"
    r" ?(?P<unit>[a-z][a-z/ -]*?)?(?: ?(?:\u00b1|\+/?-) ?[\d.,e-]+)?"
)
_PREFIXES = {"": 1.0, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12, "p": 1e15, "e": 1e18, "z": 1e21}
_PREFIX_NAMES = {"giga": 1e9, "tera": 1e12, "peta": 1e15, "exa": 1e18, "zetta": 1e21}
_COUNTS = {"k": 1e3, "m": 1e6, "mn": 1e6, "mio": 1e6, "b": 1e9, "bn": 1e9, "g": 1e9, "t": 1e12}
_COUNTS |= {"thousand": 1e3, "million": 1e6, "billion": 1e9, "trillion": 1e12}
_FLOPS = {f"{prefix}flop": factor for prefix, factor in (_PREFIXES | _PREFIX_NAMES).items()}
_FLOPS |= dict.fromkeys(["pfday", "pfsday", "pflopday", "pflopsday", "petaflopday", "petaflopsday"], PFLOPS_DAY)
_SECONDS = {"ms": 1e-3, "s": 1.0, "sec": 1.0, "second": 1.0, "m": 60.0, "min": 60.0, "minute": 60.0}
_SECONDS |= {"h": 3600.0, "hr": 3600.0, "hour": 3600.0, "d": 86400.0, "day": 86400.0}
_UNITS = {"params": _COUNTS, "tokens": _COUNTS, "flops": _COUNTS | _FLOPS, "seconds": _SECONDS, "loss": {"nat": 1.0}}


class AmbiguousError(ValueError):
    """`1,234` or `1.234`, with nothing to tell whether the mark groups digits."""


def unit_factor(text: str, role: str) -> float | None:
    """What one unit is worth: `millions`, `GFLOPs`, `PF-days`, `hours`, `1e18` or `x10^18`."""
    text = re.sub(r"^in ", "", text.strip().casefold())
    if match := re.fullmatch(r"[x*\u00d7]? ?(?:1e|10\^)\+?(\d{1,2})(?: flops?)?", text):
        return 10.0 ** int(match[1])
    units, key = _UNITS.get(role, {}), re.sub(r"[\W_]", "", text)
    return units.get(key) or units.get(key.removesuffix("s"))


def decimal_mark(cells: Iterable[Cell], small: bool = False) -> Mark | None:
    """The decimal mark that these cells prove, if they prove just one."""
    marks = set()
    for cell in cells:
        if isinstance(cell, str) and (match := _NUMBER.fullmatch(_normalize(cell))):
            marks.add(_proven_mark(match["digits"], small or match["exponent"] is not None))
    marks.discard(None)
    return marks.pop() if len(marks) == 1 else None


def parse(cell: Cell, role: str, mark: Mark | None = None, unit: float = 1.0, small: bool = False) -> float:
    """The value in base units, or NaN for a blank. Raises ValueError otherwise.

    Args:
        mark: The file's decimal mark, for cells that do not show it themselves.
        unit: The column's unit, for cells without one.
        small: The value is surely under 1,000, so a lone mark is a decimal mark.
    """
    if not isinstance(cell, str):
        return cell * unit
    text = _normalize(cell)
    if _MISSING.fullmatch(text):
        return math.nan
    if role == "seconds" and (clock := re.fullmatch(r"(\d+):(\d\d):(\d\d(?:\.\d+)?)", text)):
        return 3600 * int(clock[1]) + 60 * int(clock[2]) + float(clock[3])
    match = _NUMBER.fullmatch(text)
    factor = match and (unit_factor(match["unit"], role) if match["unit"] else unit)
    if not match or not factor:
        raise ValueError("is not a number")
    digits = match["digits"]
    own_mark = _proven_mark(digits, small or match["exponent"] is not None)
    if own_mark is None and re.search("[.,]", digits):
        if role in ("params", "tokens") and factor == 1 and "," in digits:
            mark = "."  # A plain count is whole.
        if mark is None:
            raise AmbiguousError(f"could be {digits.replace(',', '.')} or {re.sub('[.,]', '', digits)}")
    whole, _, fraction = digits.partition(own_mark or mark or ".")
    if not re.fullmatch(r"\d*|[1-9]\d{0,2}([.,'_ ]\d{2,3})*[.,'_ ]\d{3}", whole) or re.search("[.,]", fraction):
        raise ValueError("is not a number")
    exponent = int(match["exponent"] or 0)
    # A power of ten goes into the exponent, so that 38.7B is exactly 38700000000.
    if factor == 10.0 ** (power := round(math.log10(factor))):
        exponent, factor = exponent + power, 1.0
    return float(f"{match['sign']}0{re.sub(r'\D', '', whole)}.{re.sub(r'\D', '', fraction)}e{exponent}") * factor


def _normalize(text: str) -> str:
    text = unicodedata.normalize("NFKC", text[:200]).casefold().replace("\u2212", "-").replace("\u2019", "'")
    return text.strip("'\"~\u2248*\u2020 ")


def _proven_mark(digits: str, small: bool) -> Mark | None:
    marks = re.findall("[.,]", digits)
    if not marks:
        return None
    last: Mark = "." if marks[-1] == "." else ","
    if marks.count(last) > 1:
        return "," if last == "." else "."
    could_group = re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", digits)
    return None if could_group and not small else last
