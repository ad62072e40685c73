"""Telling the settings among a table's other columns from its measurements and its names.

A setting matters twice. Rows of one cell that differ in it are trials and not repeats, and variants that differ in it
differ in more than their scheme.
"""

import math
import re
from collections.abc import Mapping, Sequence

import pandas as pd

from analysis.sources import names
from analysis.sources.run_table import BLANK
from analysis.sources.tables import numbers, roles
from analysis.sources.tables.raw_table import Cell, RawTable, as_text

# Each of these is searched for among a header's words.
_HYPERPARAMETER = re.compile(
    r"\b(batch|batchsize|bs|bsz|gbs|decay|wd|optimi[sz]er|optim|betas?\d?|b[12]|momentum|eps|epsilon|dropout|clip\w*"
    r"|max grad norm|context|ctx|seq(uence)? ?len(gth)?|init|dtype|activation|smoothing|lr|learning rate|warm ?up"
    r"|cooldown|schedule|scheduler)\b|\b(z|aux) loss (weight|coef\w*)\b"
)
_MEASUREMENT = re.compile(
    r"\b(acc|accuracy|score|f1|bleu|reward|std|stdev|stderr|sem|sd|ci|error|delta|gap|diff|gain|improvement|speedup"
    r"|time|timestamp|runtime|duration|seconds?|sec|ms|minutes|hours|throughput|speed|mfu|memory|mem|cost|seen|elapsed"
    r"|rms|entropy)\b|(?<!max )(?<!clip )\b(grad|gradient|weight|update) norm\b"
)
# These count only in the last part of a header, since a tracker may export `params.batch_size`.
_BOOKKEEPING = re.compile(
    r"\b(id|uuid|hash|commit|index|idx|row|unnamed|date|created|updated|started|ended|notes?|comments?|description"
    r"|tags?|url|link|path|file|folder|dir|user|host|hostname|node|job|sweep|project|colou?r|seed|rep|repeat"
    r"|repetition|replica|replicate|trial|attempt|fold|flops?|params?|parameters?|attnres format)\b"
)
# Rows that agree in these, and in the variant, should differ only in their seed.
_PLACE = ("size", *roles.SCALE, "lr", "step")
_NO_SETTINGS = ("loss", "perplexity", "variant", "variant or name", "size", "tokens", "status", *roles.PROGRESS)


def is_hyperparameter(header: str) -> bool:
    """Tells whether the header names something that people sweep, such as a batch size or a weight decay."""
    return not _is_something_else(header) and _HYPERPARAMETER.search(" ".join(names.words(header))) is not None


def could_be_setting(table: RawTable, header: str, by_role: Mapping[str, str], hyperparameters: Sequence[str]) -> bool:
    """Tells whether a column holds what a setting would: values that repeat, and that no seed changes."""
    if _is_something_else(header):
        return False
    column = table.cells[header].mask(table.cells[header] == "")
    filled = column.dropna()
    blank = pd.Series("", table.cells.index)
    variant, seed = (table.cells.get(by_role.get(role), blank) for role in ("variant", "seed"))
    if filled.is_unique and len(table.cells) > variant.nunique():
        return False
    place = [variant, *(table.cells[one] for one in (*map(by_role.get, _PLACE), *hyperparameters) if one)]

    def varies_within(keys: list[pd.Series]) -> bool:
        return bool(column.groupby(keys, sort=False, dropna=False).nunique().max() > 1)

    tells_rows_apart = varies_within([*place, seed])
    if varies_within(place) and not tells_rows_apart:
        return False
    if not any(numbers.parse_or_nan(cell, "setting") % 1 > 0 for cell in filled.unique()):
        return True
    # Rounded measurements coincide now and then, but not in all seeds of a size, nor in all runs of a variant.
    has_repeats = column.groupby(place, sort=False, dropna=False).ngroups < len(column)
    return 2 * column.nunique() <= len(filled) and (has_repeats or not varies_within([variant]))


def setting_text(cell: Cell, mark: numbers.Mark | None = None) -> str:
    """Spells a setting's value so that equal values read the same, as do 1e-3 and 0.001, or AdamW and adamw."""
    if cell == "":
        return BLANK
    is_annotated = isinstance(cell, str) and cell.endswith((")", "]"))
    value = math.nan if is_annotated else numbers.parse_or_nan(cell, "setting", mark or ".")
    return names.fold(cell) if math.isnan(value) else as_text(value)


def _is_something_else(header: str) -> bool:
    spelled = " ".join(names.words(header))
    last_part = " ".join(names.words(re.split("[/.]", header)[-1]))
    if not spelled or _MEASUREMENT.search(spelled) or _BOOKKEEPING.search(last_part):
        return True
    if roles.is_about_evaluation(spelled.partition(" ")[0]):
        return True
    return any(roles.looks_like(header, role) for role in _NO_SETTINGS)
