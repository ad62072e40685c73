"""Small views of the findings, turns of phrase and widths that the sentences, the tables and the figures share."""

from collections.abc import Sequence

import pandas as pd

from analysis.compare.findings import Findings
from analysis.compare.wall_clock import MOST_LOAD, Untimed
from analysis.fits.estimates import Estimate
from analysis.report.labels import DisplayNames, printable
from analysis.sources.names import listing
from attnres_jax.base.errors import UserError
from attnres_jax.records.run import LEAST_TIMED_STEPS
from attnres_jax.records.study import ReportKind

_WHY_UNTIMED = {
    Untimed.NOT_RECORDED: "the source does not record the hardware, compiler settings and load of every run",
    Untimed.UNOPTIMISED: "some runs were compiled without optimisation",
    Untimed.TOO_SHORT: f"some runs have fewer than {LEAST_TIMED_STEPS} steps",
    Untimed.OTHER_SETUP: "the runs were not all timed on the same hardware with the same compiler settings",
    Untimed.OTHER_LOAD: f"the machine's speed differed by over {MOST_LOAD - 1:.0%} between the runs",
}
# In inches: one column and both columns of a two-column paper.
COLUMN_WIDTH = 3.25
PAGE_WIDTH = 6.75
_NARROWEST = 2.5
_WIDEST = 30


def report_kind(findings: Findings) -> ReportKind:
    """Returns the kind of report that the study asks for. Somebody's table counts as a scaling study."""
    design = findings.source.design
    return design.report if design else "scaling"


def paired_gaps_of(findings: Findings) -> dict[str, pd.DataFrame]:
    """Returns the gaps by size of each variant that has a size in common with the baseline."""
    return {variant: one.gaps for variant, one in findings.comparisons.items() if len(one.gaps)}


def best_first(findings: Findings, gaps: dict[str, pd.DataFrame]) -> list[str]:
    """Returns the variants in the order of their mean gaps."""
    return sorted(gaps, key=lambda variant: gaps[variant].value.mean(), reverse=findings.source.higher_is_better)


def gaps_at_all_horizons(findings: Findings) -> dict[str, pd.DataFrame]:
    """Is like `paired_gaps_of`, but for a study with several horizons it has the sizes of each."""
    if not findings.lengths:
        return paired_gaps_of(findings)
    gaps = {}
    for variant, lengths in findings.lengths.items():
        of_horizons = [one.gaps for one in lengths.by_horizon.values() if len(one.gaps)]
        if of_horizons:
            joined = pd.concat(of_horizons)
            # The sizes of a merged source without horizons stand at each of them.
            gaps[variant] = joined[~joined.index.duplicated()]
    return gaps


def on_instability(findings: Findings, variant: str) -> str:
    """Returns a clause such as "5 of its 8 runs collapsed to the uniform loss, at size 16x16"."""
    found = findings.selection.unstable[variant]
    if not found.diverged:
        ending = "collapsed to the uniform loss"
    else:
        ending = "collapsed or diverged" if found.collapsed else "diverged"
    clause = f"{found.collapsed + found.diverged} of its {counted(found.runs, 'run')} {ending}"
    return f"{clause}, at {'size' if len(found.sizes) == 1 else 'sizes'} {listing(map(printable, found.sizes))}"


def on_missing_times(findings: Findings, names: DisplayNames) -> list[str]:
    """Returns a sentence for each reason why runs that have seconds are not compared in time."""
    sentences = []
    for reason, clause in _WHY_UNTIMED.items():
        variants = [names[variant] for variant, one in findings.comparisons.items() if one.untimed == reason]
        scope = "" if len(variants) == len(findings.comparisons) else f" for {listing(variants)}"
        if variants:
            sentences.append(f"There is no verdict in wall-clock time{scope}, as {clause}.")
    return sentences


def estimates_in(frame: pd.DataFrame) -> list[Estimate]:
    """Returns the rows of a frame that has the columns `value`, `low` and `high`."""
    return [Estimate(*row) for row in frame[["value", "low", "high"]].to_numpy(float)]


def ratio_format(ratio: Estimate) -> str:
    """Returns the format for a multiplier: three decimals, unless its interval is so wide that they mean nothing."""
    return ".3g" if ratio.low < 0.01 or ratio.high > 1000 else ".3f"


def show_ratio(ratio: Estimate) -> str:
    """Returns a multiplier with its interval, as "1.240 (1.173 to 1.311)"."""
    return ratio.show(ratio_format(ratio))


def setting_in_words(setting: str) -> str:
    """Returns a setting's name for a sentence. Only the one that nearly every study tunes is spelled out."""
    return "learning rate" if setting == "lr" else setting


def counted(count: float, noun: str) -> str:
    """Returns "1 seed" or "3 seeds"."""
    return f"{count:g} {noun}" if count == 1 else f"{count:g} {noun}s"


def in_words(items: Sequence[str]) -> str:
    """Returns "a", "a and b", or "a, b and c"."""
    if len(items) < 2:
        return "".join(items)
    return f"{', '.join(items[:-1])} and {items[-1]}"


def check_width(width: float) -> None:
    """Refuses a width at which no figure is legible, or one that was given in millimetres or points."""
    if not _NARROWEST <= width <= _WIDEST:
        raise UserError(
            f"--figure-width must be {_NARROWEST} to {_WIDEST} inches, got {width:g}. "
            f"A paper's column has about {COLUMN_WIDTH}, and its page {PAGE_WIDTH}."
        )
