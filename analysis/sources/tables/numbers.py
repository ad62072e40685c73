"""Numbers as people write them: `194M`, `38,7 B`, `1 234 567`, `1.2 x 10^18`, `1.90 ± 0.01`, `3.69 (-0.01)`."""

import math
import re
import unicodedata
from collections.abc import Iterable
from typing import Literal

from analysis.sources.names import fold
from analysis.sources.tables.raw_table import Cell, RawTable, as_text
from attnres_jax.base.errors import UserError

type Mark = Literal[".", ","]

PFLOPS_DAY = 8.64e19

_LONGEST_NUMBER = 200
_NO_VALUE = re.compile(
    r"[-\u2013\u2014?]*|[-+]?(nan|inf|infinity)|#?n/?a|#[a-z/0]+[!?]|null|none|nil|tbd|oom|diverged|failed|crashed"
)
_NUMBER = re.compile(
    r"(?P<sign>[-+]?)(?P<digits>[.,]?\d(?:[\d.,'_ ]*\d)?\.?)"
    r"(?: ?(?:e|[x*\u00d7\u00b7] ?10\^)\{?(?P<exponent>[-+]?\d{1,3})\}?)?"  # As in 1e18 or 1 x 10^{18}.
    r" ?(?P<unit>[a-z][a-z/ -]*?)?"
    r"(?: ?(?:\u00b1|\+/?-) ?[\d.,e-]+)?"  # A deviation, which is ignored.
)
# A change, an interval, a footnote or an arrow after the value. A note in words is no such thing, as it may say
# that the value does not count.
_ANNOTATION = re.compile(r"(?<=\S) ?(?:[(\[](?:[^a-z()\[\]]|e[-+]|x|to)+[)\]]|[\u2191\u2193\u25b2\u25bc])$")
_SUPERSCRIPT = re.compile("[\u207a\u207b]?[\u2070\u00b9\u00b2\u00b3\u2074-\u2079]+")
_BARE_POWER_OF_TEN = re.compile(r"^10\^")
_CLOCK = re.compile(r"(\d+):(\d\d):(\d\d(?:\.\d+)?)")
# Groups of two digits are Indian: 1,23,45,678.
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,'_ ])(\d{2,3}\1)*\d{3}")
_COULD_BE_GROUPED = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")

_COUNTS = {"k": 1e3, "m": 1e6, "mn": 1e6, "mio": 1e6, "b": 1e9, "bn": 1e9, "g": 1e9, "t": 1e12}
_COUNTS |= {"thousand": 1e3, "million": 1e6, "billion": 1e9, "trillion": 1e12}
_PREFIXES = {"": 1.0, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12, "p": 1e15, "e": 1e18, "z": 1e21}
_PREFIXES |= {"giga": 1e9, "tera": 1e12, "peta": 1e15, "exa": 1e18, "zetta": 1e21}
_FLOPS = {f"{prefix}flop": factor for prefix, factor in _PREFIXES.items()}
_FLOPS |= dict.fromkeys(["pfday", "pfsday", "pflopday", "pflopsday", "petaflopday", "petaflopsday"], PFLOPS_DAY)
_SECONDS = {"ms": 1e-3, "s": 1.0, "sec": 1.0, "second": 1.0, "m": 60.0, "min": 60.0, "minute": 60.0}
_SECONDS |= {"h": 3600.0, "hr": 3600.0, "hour": 3600.0, "d": 86400.0, "day": 86400.0}
_UNITS_BY_ROLE = {
    "params": _COUNTS,
    "tokens": _COUNTS,
    "step": _COUNTS,
    "flops": _COUNTS | _FLOPS,
    "seconds": _SECONDS,
    "loss": {"nat": 1.0},
}


def unit_factor(text: str, role: str) -> float | None:
    """Returns what a unit such as `millions`, `GFLOPs`, `PF-days`, `hours` or `x10^18` is worth, if it is one."""
    text = _plain_characters(text).strip().removeprefix("in ")
    power_of_ten = re.fullmatch(r"[x*\u00d7]? ?(?:1e|10\^)\{?\+?(\d{1,2})\}?(?: flops?)?", text)
    if power_of_ten:
        return 10.0 ** int(power_of_ten[1])
    units = _UNITS_BY_ROLE.get(role, {})
    name = re.sub(r"[\W_]", "", text)
    return units.get(name, units.get(name.removesuffix("s")))


def decimal_mark(cells: Iterable[Cell], small: bool = False) -> Mark | None:
    """Returns the decimal mark that these cells prove, if they prove just one. `small` is as in `parse`."""
    marks = set()
    for cell in cells:
        number = _NUMBER.fullmatch(_normalize(cell)) if isinstance(cell, str) else None
        if number:
            marks.add(_proven_mark(number, small))
    marks.discard(None)
    return marks.pop() if len(marks) == 1 else None


def parse(cell: Cell, role: str, mark: Mark | None = None, unit: float = 1.0, small: bool = False) -> float:
    """Returns a cell's value in base units, or NaN if the cell says that there is none.

    Args:
        cell: What the table holds.
        role: The role of its column, which decides what a suffix means: `2m` is two million, or two minutes.
        mark: The file's decimal mark, for cells that do not show it themselves.
        unit: The column's unit, for cells without one.
        small: Whether the value is surely under 1,000, so that a lone mark is a decimal mark.

    Raises:
        ValueError: The cell is not a number. The message continues a sentence that starts with the cell.
    """
    if not isinstance(cell, str):
        return cell * unit
    text = _normalize(cell)
    if _NO_VALUE.fullmatch(text):
        return math.nan
    clock = _CLOCK.fullmatch(text)
    if clock and role == "seconds":
        return 3600 * int(clock[1]) + 60 * int(clock[2]) + float(clock[3])

    number = _NUMBER.fullmatch(text)
    if number is None:
        raise ValueError("is not a number")
    factor = unit_factor(number["unit"], role) if number["unit"] else unit
    if factor is None:
        raise ValueError("is not a number")
    is_plain_count = role in ("params", "tokens") and factor == 1
    if is_plain_count and "," in number["digits"]:
        # A plain count is whole, so the comma of 1,234 groups digits.
        mark = "."
    mantissa = _mantissa(number["digits"], _proven_mark(number, small) or mark, small)
    return _scaled(number["sign"] + mantissa, int(number["exponent"] or 0), factor)


def parse_or_nan(cell: Cell, role: str, mark: Mark | None = ".", unit: float = 1.0, small: bool = False) -> float:
    """Does what `parse` does, for columns in which text is no fault."""
    try:
        return parse(cell, role, mark, unit, small)
    except ValueError:
        return math.nan


def parse_column(
    table: RawTable, header: str, role: str, mark: Mark | None, unit: float = 1.0, small: bool = False
) -> list[float]:
    """Applies `parse` to a column, whose own decimal mark goes before the file's. A fault is named with its row."""
    mark = decimal_mark(table[header], small) or mark
    values = []
    for row, cell in table.cells[header].items():
        try:
            values.append(parse(cell, role, mark, unit, small))
        except ValueError as error:
            raise UserError(f"{table.path}, row {row}: '{cell[:60]}' in the column '{header}' {error}.") from None
    return values


def number_or_word(cell: Cell) -> str:
    """Spells a label such as a seed so that `1`, `1.0` and `01` read the same."""
    try:
        value = parse(cell, "label", ".")
    except ValueError:
        return fold(cell)
    return "" if math.isnan(value) else as_text(value)


def _normalize(text: str) -> str:
    text = _plain_characters(text[:_LONGEST_NUMBER])
    # Quotation marks, signs for "about", and marks of emphasis or of a footnote.
    decoration = "'\"~\u2248*\u2020 "
    text = _ANNOTATION.sub("", text.strip(decoration)).strip(decoration)
    return _BARE_POWER_OF_TEN.sub("1x10^", text)


def _plain_characters(text: str) -> str:
    """Folds full-width digits and the like. A raised, lowered or circled digit must not join the digits before it."""
    if text.isascii():
        return text.casefold()
    text = _SUPERSCRIPT.sub(lambda power: "^" + unicodedata.normalize("NFKC", power[0]), text)
    text = "".join("\ufffd" if unicodedata.category(one) == "No" else one for one in text)
    return unicodedata.normalize("NFKC", text).casefold().replace("\u2212", "-").replace("\u2019", "'")


def _proven_mark(number: re.Match[str], small: bool) -> Mark | None:
    """Returns the decimal mark that a number shows by itself."""
    marks = re.findall("[.,]", number["digits"])
    if not marks:
        return None
    last: Mark = "." if marks[-1] == "." else ","
    if marks.count(last) > 1:
        # A mark that stands twice groups digits, so the decimal mark is the other one.
        return "," if last == "." else "."
    if small or number["exponent"] or not _COULD_BE_GROUPED.fullmatch(number["digits"]):
        return last
    return None


def _mantissa(digits: str, mark: Mark | None, small: bool) -> str:
    """Rewrites grouped digits as Python would write them."""
    if mark is None and re.search("[.,]", digits):
        readings = f"{digits.replace(',', '.')} or {re.sub('[.,]', '', digits)}"
        raise ValueError(f"could be {readings}. Write it without grouping")
    whole, _, fraction = digits.partition(mark or ".")
    is_grouped = not small and _GROUPED.fullmatch(whole)
    if re.search(r"\D", fraction if is_grouped else whole + fraction):
        raise ValueError("is not a number")
    return "0" + re.sub(r"\D", "", whole) + "." + fraction


def _scaled(mantissa: str, exponent: int, factor: float) -> float:
    power = round(math.log10(factor))
    if factor == 10.0**power:
        # Multiplying would round a second time, and 38.7B would not be exactly 38700000000.
        return float(f"{mantissa}e{exponent + power}")
    return float(f"{mantissa}e{exponent}") * factor
