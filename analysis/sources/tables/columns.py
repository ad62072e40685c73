"""Assigning a sheet's columns to roles: what the user said first, then headers, then values."""

import dataclasses
import itertools
import math
import re
import statistics
from collections.abc import Mapping, Sequence

from analysis.sources import names
from analysis.sources.tables import numbers, roles
from analysis.sources.tables.sheet import Sheet
from attnres_jax.records import UserError

type ColumnMap = Mapping[str, str | Sequence[str]]


@dataclasses.dataclass
class Layout:
    headers: dict[str, str]  # Role -> header.
    losses: dict[str | None, str]  # Variant -> header in a wide table; None -> header in a long one.
    warnings: list[str]


def assign(sheet: Sheet, given: ColumnMap, perplexity: bool) -> Layout:
    chosen = {role: [_header(sheet, name) for name in _as_list(value)] for role, value in given.items()}
    layout = Layout({role: headers[0] for role, headers in chosen.items() if role != "loss"}, {}, [])
    free = [header for header in sheet.columns if not any(header in taken for taken in chosen.values())]
    free = [header for header in free if any(cell != "" for cell in sheet.columns[header])]
    # `d` is the tokens in some tables and the width in others.
    free = [h for h in free if names.fold(h) != "d" or max(_values(sheet, h, "tokens"), default=0) > 1e5]
    for role in roles.ROLES:
        if role != "loss" and role not in layout.headers:
            _choose(sheet, layout, role, free)
    if "params" not in layout.headers and _holds_counts(sheet, layout.headers.get("size")):
        layout.headers["params"] = layout.headers.pop("size")
    free = [header for header in free if header not in layout.headers.values()]
    if "variant" not in layout.headers:
        _find_variant(sheet, layout, free)
    headers = chosen.get("loss") or _find_losses(sheet, layout, free, perplexity)
    if len(headers) > 1 and "variant" in layout.headers:
        raise _tie(sheet, "loss", headers)
    layout.losses = {None: headers[0]} if len(headers) == 1 else dict(zip(_stems(headers), headers, strict=True))
    return layout


def _as_list(value: str | Sequence[str]) -> Sequence[str]:
    return [value] if isinstance(value, str) else value


def _header(sheet: Sheet, name: str) -> str:
    header = roles.find_header(name, list(sheet.columns))
    if header is None:
        raise UserError(f"{sheet.path} has no column '{name}'. It has: {names.listing(sheet.columns, 30)}.")
    return header


def _distinct(sheet: Sheet, headers: Sequence[str]) -> list[str]:
    """Columns with the same content count once."""
    return list({tuple(sheet.columns[header]): header for header in reversed(headers)}.values())[::-1]


def _tie(sheet: Sheet, role: str, headers: Sequence[str]) -> UserError:
    return UserError(
        f"{sheet.path}: {role} could be any of the columns {names.listing(map(repr, headers))}. "
        f"Choose with --column '{role}={headers[0]}'."
    )


def _choose(sheet: Sheet, layout: Layout, role: str, free: Sequence[str]) -> None:
    headers = _distinct(sheet, roles.candidates(free, role))
    if len(headers) > 1 and role in ("variant", "seed", "params", "tokens", "flops"):
        raise _tie(sheet, role, headers)
    if len(headers) > 1:
        layout.warnings.append(f"Ignored {role}, which could be {names.listing(headers)}. Choose with --column.")
    elif headers:
        layout.headers[role] = headers[0]


def _values(sheet: Sheet, header: str, role: str) -> list[float]:
    """The column's numbers, roughly, for judging what it holds. Empty if it is mostly text."""
    values, unit = [], roles.split_unit(header, role)[1]
    cells = [cell for cell in sheet.columns[header][:1000] if cell != ""]
    for cell in cells:
        try:
            values.append(numbers.parse(cell, role, ".", unit, small=role == "loss"))
        except ValueError:
            continue
    return [value for value in values if math.isfinite(value)] if 2 * len(values) > len(cells) else []


def _holds_counts(sheet: Sheet, header: str | None) -> bool:
    return header is not None and min(_values(sheet, header, "params"), default=0) >= 1000


def _find_variant(sheet: Sheet, layout: Layout, free: Sequence[str]) -> None:
    """A column such as `model` holds variants if each of its names stands at several sizes."""
    scale = next((layout.headers[role] for role in ("size", "params", "flops") if role in layout.headers), None)
    for header in free if scale else ():
        sizes: dict[str, set[object]] = {}
        for name, size in zip(sheet.columns[header], sheet.columns[scale or ""], strict=True):
            sizes.setdefault(names.fold(name), set()).add(size)
        has_baseline = any(names.variant_name(name) in ("prenorm", "baseline") for name in sizes)
        is_label = roles.MAYBE_VARIANT.fullmatch(" ".join(names.words(header))) or has_baseline
        if is_label and len(sizes) > 1 and statistics.median(map(len, sizes.values())) >= 3:
            layout.headers["variant"] = header
            return


def _find_losses(sheet: Sheet, layout: Layout, free: Sequence[str], perplexity: bool) -> list[str]:
    role = "perplexity" if perplexity and roles.candidates(free, "perplexity") else "loss"
    best = roles.candidates(free, role)
    alike = [header for header in free if roles.looks_like(header, role)]
    if "variant" not in layout.headers and len(alike) > 1 and _names_variants(_stems(alike)):
        return alike
    if len(distinct := _distinct(sheet, best)) > 1:
        raise _tie(sheet, "loss", distinct)
    if best and (names.fold(best[0]) != "l" or _could_be_losses(sheet, best[0])):
        if others := [header for header in alike if sheet.columns[header] != sheet.columns[best[0]]]:
            layout.warnings.append(f"Took the loss from '{best[0]}', not from {names.listing(others, 4)}.")
        elif re.search(r"\btrain", " ".join(names.words(best[0]))):
            layout.warnings.append(f"'{best[0]}' looks like a training loss, not a validation loss.")
        return best[:1]
    if hinted := roles.candidates(free, "perplexity"):
        raise UserError(f"{sheet.path} has no loss, but '{hinted[0]}' looks like a perplexity. Add --perplexity.")
    wide = [] if "variant" in layout.headers else _wide_columns(sheet, free, perplexity)
    if len(wide) < 2:
        raise UserError(
            f"{sheet.path} has no column for the loss. Name it with --column loss=HEADER, once per variant "
            f"in a wide table. The columns are: {names.listing(sheet.columns, 30)}."
        )
    return wide


def _could_be_losses(sheet: Sheet, header: str) -> bool:
    values = _values(sheet, header, "loss")
    return bool(values) and min(values) > 0 and not all(value.is_integer() for value in values)


def _wide_columns(sheet: Sheet, free: Sequence[str], perplexity: bool) -> list[str]:
    """The columns whose level is near the baseline's. Without a known baseline, all must be near."""
    levels = {h: statistics.median(_values(sheet, h, "loss")) for h in free if _could_be_losses(sheet, h)}
    baseline = next((h for h in levels if names.variant_name(h) in names.BASELINES), None)
    reference, spread = (levels[baseline] if baseline else min(levels.values(), default=1), 10 if perplexity else 2)
    near = [header for header, level in levels.items() if 1 / spread < level / reference < spread]
    named = [header for header in free if names.variant_name(header) in names.SCHEMES]
    return [header for header in free if header in near + named] if baseline or near == list(levels) else []


def _stems(headers: Sequence[str]) -> list[str]:
    """`loss_a`, `loss_b` give `a`, `b`."""
    if not all(re.search("loss|ppl|perplexity", header, re.IGNORECASE) for header in headers):
        return list(headers)
    split = [re.findall(r"[^\W_]+|[\W_]+", header) for header in headers]
    folded = [[part.casefold() for part in parts if part] for parts in split]
    start = _shared_start(folded)
    end = _shared_start([parts[start:][::-1] for parts in folded])
    stems = ["".join(parts[start : len(parts) - end]).strip(" _-/.:()") for parts in split]
    return stems if all(stems) and len(set(stems)) == len(stems) else list(headers)


def _shared_start(sequences: Sequence[Sequence[str]]) -> int:
    alike = (len(set(items)) == 1 for items in zip(*sequences, strict=False))
    return len(list(itertools.takewhile(bool, alike)))


def _names_variants(stems: Sequence[str]) -> bool:
    return any(names.variant_name(stem) in (*names.SCHEMES, *names.BASELINES) for stem in stems)
