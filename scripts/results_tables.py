"""Rewrites the tables of our results in the docs, and the README's figure, from what `analysis.fit` gives.

A page marks a table with `<!-- table: NAME -->` and `<!-- end of table -->`. With `--check` nothing is written, and the
exit status is 1 if a page is out of date.
"""

import argparse
import functools
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import pandas as pd

import analysis
from analysis.fits.estimates import Estimate
from analysis.report.text_tables import tables
from attnres_jax.base.catalogue import BUILT_IN_SCHEMES
from scripts import front_figure

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "experiments/results"
PAGES = ("README.md", "docs/findings.md")
MARKED = re.compile(r"(<!-- table: (?P<name>\S+) -->\n).*?(<!-- end of table -->)", re.DOTALL)
ATTNRES = ["Block AttnRes", "Full AttnRes"]
DISPLAY_NAMES = {scheme.display_name for scheme in BUILT_IN_SCHEMES.values()}


@functools.cache
def fitted(studies: str, baseline: str | None) -> dict[str, pd.DataFrame]:
    """Returns the tables that `attnres fit` prints, by title. Each is indexed by the columns that name a row."""
    result = analysis.fit([RESULTS / study for study in studies.split()], baseline=baseline)
    frames = {}
    for table in tables(result._findings, result._names()):
        frames[table.title] = pd.DataFrame(table.rows, columns=table.header).set_index(table.header[: table.keys])
    return frames


def printed(studies: str, title: str, baseline: str | None = None) -> pd.DataFrame:
    """Returns the one table whose title matches this pattern."""
    (frame,) = [frame for whole, frame in fitted(studies, baseline).items() if re.match(title, whole)]
    return frame


def multipliers(study: str, baseline: str | None = None) -> pd.DataFrame:
    found = printed(study, "Compute multiplier over .* in FLOPs", baseline)
    return (found.pooled + ", " + found.verdict).to_frame("In FLOPs")


def gaps(study: str) -> pd.Series:
    return printed(study, "Loss against")["gap (95% over seeds)"]


def corrected_gaps(studies: str, baseline: str | None = None) -> pd.Series:
    found = printed(studies, "Ranking by the gap", baseline)
    return found["corrected gap"] + ", " + found.verdict


def by_shape(quantities: dict[str, pd.Series]) -> pd.DataFrame:
    """Takes cells by variant and shape, and gives each quantity a column for each form of AttnRes."""
    columns = {f"{name} of {variant}": cells[variant] for name, cells in quantities.items() for variant in ATTNRES}
    return pd.DataFrame(columns).rename_axis("Shape")


def ladder_by_size() -> pd.DataFrame:
    by_size = printed("ladder", "Compute multiplier by size")
    ends = by_size.index[[0, -1]]
    columns = {f"Multiplier at {size}": by_size.loc[size] for size in ends}
    columns |= {f"Gap at {size}": gaps("ladder").xs(size, level="size") for size in ends}
    return pd.DataFrame(columns).loc[[*ATTNRES, "mHC-lite"]]


def ladder_at_other_rates() -> pd.DataFrame:
    results = printed("ladder", "If tuning had chosen").result["Block AttnRes"]
    changes = ["lr lower", "lr higher", "baseline's lr lower", "baseline's lr higher"]
    return results[changes].add_prefix("With ").to_frame("Block AttnRes").T


def ladder_dynamics() -> pd.DataFrame:
    growth = printed("ladder", "Magnitudes: the last transformer block over the first")
    return growth.loc[["PreNorm", *ATTNRES, "mHC-lite"]].rename(columns=str.capitalize)


def depth_gaps() -> pd.DataFrame:
    table = by_shape({"Corrected gap": corrected_gaps("depth"), "FLOPs": printed("depth", "Cost")["FLOPs ratio"]})
    table.insert(0, "Loss of PreNorm", printed("depth", "Loss against").baseline["Block AttnRes"])
    return table


def depth_excess() -> pd.DataFrame:
    excess = printed("depth", "Against PreNorm at its best shape")
    rates = printed("depth", "Values that tuning chose")["optimizer.queries.lr_scale"]
    return by_shape({"Excess": excess["gap (95% over seeds)"] + ", " + excess.verdict, "Queries' rate": rates})


def league() -> pd.DataFrame:
    costs = printed("league", "Cost").droplevel("size")
    table = corrected_gaps("league").droplevel("size").to_frame("Corrected gap")
    sensitivity = printed("league", "Sensitivity to the rate").loss
    return table.assign(Parameters=costs.params, FLOPs=costs["FLOPs ratio"], Sensitivity=sensitivity)


def league_against_depth_scaled() -> pd.DataFrame:
    return corrected_gaps("league", "depth_scaled").droplevel("size")[ATTNRES].to_frame("Corrected gap")


def designs() -> pd.DataFrame:
    """Counts the seeds, the trials and the mishaps in each study's own tables."""
    rows = {}
    for study in ("ladder", "depth", "league"):
        runs = pd.read_csv(RESULTS / study / "results.csv")
        trials = pd.read_csv(RESULTS / study / "tuning.csv")
        (seeds,) = set(runs.groupby(["variant", "size"]).seed.nunique())
        (trials_of_each,) = set(trials.variant.value_counts())
        winners = runs.reindex(columns=["variant", "size", "lr_basis", "edges"]).drop_duplicates()
        rows[f"`{study}`"] = {
            "Seeds": str(seeds),
            "Trials for each variant": str(trials_of_each),
            "Winners on the edge of a grid": counts(
                winners.variant[winners.lr_basis.eq("edge") | winners.edges.notna()]
            ),
            "Diverged runs": counts(runs.variant[runs.status == "diverged"]),
            "Diverged trials": counts(trials.variant[trials.status == "diverged"]),
        }
    return pd.DataFrame(rows).T.rename_axis("Preset")


def counts(variants: pd.Series) -> str:
    return ", ".join(f"`{name}` ({count})" for name, count in variants.value_counts().sort_index().items()) or "none"


def refitted(source: str, where: Sequence[str] = ()) -> pd.Series:
    """Returns each variant's multiplier in a published table."""
    found = analysis.fit(source, where=where).multipliers
    cells = [f"{Estimate(row.value, row.low, row.high).show('.2f')}, {row.verdict}" for row in found.itertuples()]
    return pd.Series(cells, [BUILT_IN_SCHEMES[name].display_name for name in found.index])


def depthbench() -> pd.DataFrame:
    ratios = (28, 43, 76)
    return pd.DataFrame({f"Ratio {ratio}": refitted("depthbench", [f"aspect_ratio == {ratio}"]) for ratio in ratios})


def headline() -> pd.DataFrame:
    rows = {
        "Our `ladder`, 40k to 214k parameters": multipliers("ladder")["In FLOPs"][ATTNRES],
        "DepthBench's losses at its middle shape, 200M to 500M, refitted": refitted("depthbench")[ATTNRES],
        "The paper's losses, 194M to 528M, refitted": refitted("paper")[ATTNRES],
    }
    return pd.DataFrame(rows).T.rename_axis("Compute multiplier over PreNorm, 95% interval")


TABLES: dict[str, Callable[[], pd.DataFrame]] = {
    "headline": headline,
    "depthbench": depthbench,
    "ladder": lambda: multipliers("ladder"),
    "ladder_by_size": ladder_by_size,
    "ladder_at_other_rates": ladder_at_other_rates,
    "ladder_against_main_rate": lambda: multipliers("ladder", "block_at_main_rate").loc[["Block AttnRes"]],
    "ladder_dynamics": ladder_dynamics,
    "depth_gaps": depth_gaps,
    "depth_excess": depth_excess,
    "league": league,
    "league_muddformer": lambda: gaps("league_muddformer").droplevel("size").to_frame("Gap"),
    "league_against_depth_scaled": league_against_depth_scaled,
    "depth_against_depth_scaled": lambda: by_shape(
        {"Corrected gap": corrected_gaps("depth depth_rival", "depth_scaled")}
    ),
    "designs": designs,
    "cpu": lambda: multipliers("cpu"),
    "cpu_at_baseline_lr": lambda: multipliers("cpu/baseline_lr.csv"),
}


def as_markdown(table: pd.DataFrame) -> str:
    if table.index.name in (None, "variant"):
        table = table.rename(index=lambda name: name if name in DISPLAY_NAMES else f"`{name}`").rename_axis("Variant")
    header = [table.index.name, *table.columns]
    lines = [_line(header), "|" + "---|" * len(header) + "\n", *map(_line, table.itertuples())]
    return "".join(lines)


def _line(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |\n"


def rewritten(page: str) -> str:
    # Without the blank lines, Markdown takes a table for a part of the comment beside it.
    return MARKED.sub(lambda found: f"{found[1]}\n{as_markdown(TABLES[found['name']]())}\n{found[3]}", page)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="name the pages that are out of date, and write nothing")
    is_check = parser.parse_args().check
    status = 0
    for name in PAGES:
        page = (ROOT / name).read_text(encoding="utf-8")
        if not MARKED.search(page):
            sys.exit(f"{name} marks no table.")
        fresh = rewritten(page)
        if not is_check:
            (ROOT / name).write_text(fresh, encoding="utf-8")
        elif fresh != page:
            print(f"{name} is out of date. Run: make docs")
            status = 1
    if not is_check:
        front_figure.draw()
    elif not front_figure.is_current():
        print(f"{front_figure.FILE.name} is out of date. Run: make docs")
        status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
