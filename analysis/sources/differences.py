"""The settings in which two variants differ. A gap between them may be due to any of them, and not to the scheme."""

from collections.abc import Collection, Iterable

import pandas as pd

from analysis.sources.names import listing
from attnres_jax.records.files import Record

_MOST_VALUES = 3


class Difference(Record):
    """One setting, besides the residual scheme, in which a variant differs from the baseline."""

    setting: str
    """Its dotted key, or the header of its column."""

    baseline: str
    """The baseline's values, at the sizes where the variants differ."""

    variant: str
    """The variant's values at those sizes."""

    is_tuned: bool
    """Whether the values were chosen from trials, so that the difference is part of a fair comparison."""

    def __str__(self) -> str:
        return f"{self.setting} ({self.variant} against {self.baseline})"


def find_differences(
    baseline: pd.DataFrame, variant: pd.DataFrame, settings: Iterable[str], tuned: Collection[str]
) -> list[Difference]:
    """Compares the runs of two variants in each of `settings`.

    Settings change along a ladder, so they are compared cell by cell. Variants without a common cell are compared
    as wholes. A value that is not known differs from nothing.
    """
    baseline_rows = baseline.groupby("cell", sort=False).indices
    variant_rows = variant.groupby("cell", sort=False).indices
    pairs = [(baseline_rows[cell], variant_rows[cell]) for cell in baseline.cell.unique() if cell in variant_rows]
    differences = []
    for setting in settings:
        baseline_column = baseline[setting].to_numpy()
        variant_column = variant[setting].to_numpy()
        baseline_values: list[str] = []
        variant_values: list[str] = []
        for in_baseline, in_variant in pairs or [(slice(None), slice(None))]:
            of_baseline = known_values(baseline_column[in_baseline])
            of_variant = known_values(variant_column[in_variant])
            if of_baseline and of_variant and set(of_baseline) != set(of_variant):
                baseline_values += of_baseline
                variant_values += of_variant
        if baseline_values:
            difference = Difference(
                setting=setting,
                baseline=listing(dict.fromkeys(baseline_values), _MOST_VALUES),
                variant=listing(dict.fromkeys(variant_values), _MOST_VALUES),
                is_tuned=setting in tuned,
            )
            differences.append(difference)
    return differences


def known_values(column: Iterable[object]) -> list[str]:
    """Returns the distinct values of a column as text, in their order and without the blanks."""
    known = (value for value in dict.fromkeys(column) if pd.notna(value))
    texts = (f"{value:.12g}" if isinstance(value, float) else str(value) for value in known)
    return [text for text in dict.fromkeys(texts) if text]
