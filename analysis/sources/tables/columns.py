"""Assigning a sheet's columns to roles: what the user said comes first, then the headers, then the values."""

import dataclasses
import statistics
from collections.abc import Mapping, Sequence

from analysis.sources import names
from analysis.sources.tables import roles, settings
from analysis.sources.tables.losses import find_losses, variant_names
from analysis.sources.tables.raw_table import Sheet
from analysis.sources.tables.samples import sample, tie, without_copies
from attnres_jax.base.errors import UserError

# What `--column` says: a header by role. `loss` and `setting` take several.
type ColumnMap = Mapping[str, str | Sequence[str]]

# `--column setting=HEADER` declares a hyperparameter.
SETTING = "setting"
# `--column ROLE=none` says that no column plays the role.
NO_COLUMN = "none"

# A wrong guess at one of these would change the result, so a tie is refused.
_DECISIVE = ("variant", "seed", *roles.SCALE)
_WIDEST_MODEL = 1e5
_FEWEST_PARAMS = 1000
_SIZES_OF_A_VARIANT = 3


@dataclasses.dataclass
class Layout:
    """What each column of a sheet is for."""

    headers: dict[str, str]
    """The header of each role but the loss."""

    losses: dict[str | None, str]
    """The header of each variant's loss in a wide table. A long table has its one header under None."""

    settings: list[str]
    """The headers of hyperparameters that have no role."""

    possible_settings: list[str]
    """The headers of other columns whose values look like those of a setting."""


def headers_by_role(columns: ColumnMap) -> dict[str, list[str]]:
    """Checks the roles that the user gave, and returns a list of headers for each."""
    known = (*roles.ROLES, SETTING)
    given = {}
    for role, value in columns.items():
        if role not in known:
            raise UserError(f"--column: unknown role '{role}'. The roles are: {', '.join(known)}.")
        given[role] = [value] if isinstance(value, str) else list(value)
    return given


def assign(sheet: Sheet, given: Mapping[str, list[str]], perplexity: bool, warnings: list[str]) -> Layout:
    """Gives the columns their roles.

    Args:
        sheet: The table.
        given: The user's own choices, from `headers_by_role`.
        perplexity: Whether the loss is a perplexity.
        warnings: Gains a sentence for each doubtful choice.
    """
    chosen = {role: _find_headers(sheet, wanted) for role, wanted in given.items()}
    headers = {role: found[0] for role, found in chosen.items() if found and role not in ("loss", SETTING)}
    # The tokens may serve as the step, and the variant as the run, without giving up their own roles.
    taken = {header for role, found in chosen.items() if role not in roles.PROGRESS for header in found}
    free = [header for header in sheet.columns if header not in taken and _could_have_role(sheet, header)]
    if sheet.is_ours and "loss" in sheet.columns:
        # Our tables name each role exactly, and their other columns must not be taken for one.
        free = [header for header in free if header in roles.ROLES]

    open_roles = [role for role in roles.ROLES if role not in chosen and role != "loss"]
    _guess_roles(sheet, headers, open_roles, free, warnings)
    free = [header for header in free if header not in headers.values()]

    is_long = "variant" in headers
    loss_headers = chosen.get("loss") or find_losses(sheet, free, is_long, perplexity, warnings)
    losses: dict[str | None, str] = {None: loss_headers[0]}
    if len(loss_headers) > 1:
        if is_long:
            raise tie(sheet, "loss", loss_headers)
        losses = dict(zip(variant_names(loss_headers), loss_headers, strict=True))

    # `--column setting=none` switches the search for settings off.
    others = [] if chosen.get(SETTING) == [] else [header for header in free if header not in loss_headers]
    hyperparameters = [header for header in others if settings.is_hyperparameter(header)]
    arms = len(set(sheet.columns[headers["variant"]])) if is_long else 1
    unknown = [header for header in others if header not in hyperparameters]
    possible = [header for header in unknown if settings.could_be_setting(sheet, header, arms)]
    return Layout(headers, losses, [*chosen.get(SETTING, []), *hyperparameters], possible)


def _find_headers(sheet: Sheet, wanted: Sequence[str]) -> list[str]:
    headers = []
    for name in wanted:
        header = roles.find_header(name, sheet.columns)
        if header is not None:
            headers.append(header)
        elif names.fold(name) != NO_COLUMN:
            raise UserError(f"{sheet.path} has no column '{name}'. It has: {sheet.describe_headers()}.")
    return headers


def _could_have_role(sheet: Sheet, header: str) -> bool:
    if names.fold(header) == "d":
        # It is the tokens in some tables and the width in others.
        return max(sample(sheet, header, "tokens"), default=0) > _WIDEST_MODEL
    return any(cell != "" for cell in sheet.columns[header])


def _guess_roles(
    sheet: Sheet, headers: dict[str, str], open_roles: Sequence[str], free: Sequence[str], warnings: list[str]
) -> None:
    """Adds to `headers` those of `open_roles` for which there is a free column."""
    for role in open_roles:
        if role in roles.PROGRESS:
            continue
        found = without_copies(sheet, roles.candidates(free, role))
        if len(found) == 1:
            headers[role] = found[0]
        elif found and role in _DECISIVE:
            raise tie(sheet, role, found)
        elif found:
            warnings.append(f"Ignored {role}, which could be {names.listing(found)}. Choose with --column.")

    if "params" in open_roles and "params" not in headers and _holds_counts(sheet, headers.get("size")):
        headers["params"] = headers.pop("size")

    def unused() -> list[str]:
        return [header for header in free if header not in headers.values()]

    def take_first(role: str, found: Sequence[str]) -> None:
        if found and role in open_roles:
            headers.setdefault(role, found[0])

    take_first("variant", _columns_of_variants(sheet, headers, unused()))
    take_first("step", roles.candidates(unused(), "step"))
    take_first("run", roles.candidates(unused(), "run"))
    if "step" in headers:
        take_first("run", roles.candidates(unused(), "run beside a step"))


def _holds_counts(sheet: Sheet, header: str | None) -> bool:
    return header is not None and min(sample(sheet, header, "params"), default=0) >= _FEWEST_PARAMS


def _columns_of_variants(sheet: Sheet, headers: Mapping[str, str], free: Sequence[str]) -> list[str]:
    """Returns the columns such as `model` that hold variants, and not the names of runs or of sizes."""
    scales = [headers[role] for role in ("size", "params", "flops", "tokens") if role in headers]
    size_of_row = sheet.columns[scales[0]] if scales else [""] * len(sheet.row_numbers)
    found = []
    for header in free:
        sizes_by_name: dict[str, set[object]] = {}
        for name, size in zip(sheet.columns[header], size_of_row, strict=True):
            sizes_by_name.setdefault(names.fold(name), set()).add(size)
        has_baseline = any(names.variant_name(name) in ("prenorm", "baseline") for name in sizes_by_name)
        if len(sizes_by_name) < 2 or not (has_baseline or roles.looks_like(header, "variant or name")):
            continue
        usual_sizes = statistics.median(len(sizes) for sizes in sizes_by_name.values())
        # A run's name stands at many token counts too, and a variant may have just one or two sizes.
        # Then only a baseline among the names shows what they are.
        at_every_size = has_baseline and usual_sizes == len(set(size_of_row))
        at_many_sizes = usual_sizes >= _SIZES_OF_A_VARIANT and (has_baseline or scales != [headers.get("tokens")])
        if at_many_sizes or at_every_size:
            found.append(header)
    return found
