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
BASELINES = {"Depth-scaled": "depth_scaled", "PreNorm": "prenorm"}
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


def corrected_gaps(studies: str, baseline: str | None = None) -> pd.Series:
    found = printed(studies, "Ranking by the gap", baseline)
    return found["corrected gap"] + ", " + found.verdict


def modern() -> pd.DataFrame:
    """Gives the pooled multipliers over both baselines, on the study's own text and on the second corpus."""
    columns = {f"Over {name}": multipliers("modern", baseline)["In FLOPs"] for name, baseline in BASELINES.items()}
    for name, baseline in BASELINES.items():
        wordnet = printed("modern", "Further scores against", baseline).loc["wordnet bpb"]
        columns[f"On WordNet, over {name}"] = wordnet.multiplier + ", " + wordnet.verdict
    return pd.DataFrame(columns).loc[["Block AttnRes", "block_inkling", "MUDDFormer", "Depth-scaled"]].fillna("-")


def modern_by_size() -> pd.DataFrame:
    by_size = {name: printed("modern", "Compute multiplier by size", key) for name, key in BASELINES.items()}
    columns = {f"Block over {name}": table["Block AttnRes"] for name, table in by_size.items()}
    columns["Depth-scaled over PreNorm"] = by_size["PreNorm"]["Depth-scaled"]
    return pd.DataFrame(columns).rename_axis("Size")


def ladder() -> pd.DataFrame:
    by_size = printed("ladder", "Compute multiplier by size")
    return multipliers("ladder").assign(**{f"At {size}": by_size.loc[size] for size in by_size.index[[0, -1]]})


def ladder_at_other_rates() -> pd.DataFrame:
    results = printed("ladder", "If tuning had chosen").result["Block AttnRes"]
    changes = ["lr lower", "lr higher", "baseline's lr lower", "baseline's lr higher"]
    return results[changes].add_prefix("With ").to_frame("Block AttnRes").T


def depth() -> pd.DataFrame:
    """Sets each shape of Block and Full against three baselines."""
    excess = printed("depth", "Against PreNorm at its best shape")
    columns = {
        "PreNorm": corrected_gaps("depth"),
        "Depth-scaled": corrected_gaps("depth depth_rival", "depth_scaled"),
        "PreNorm's best shape": excess["gap (95% over seeds)"] + ", " + excess.verdict,
    }
    shapes = printed("depth", "Loss against").loc["Block AttnRes"].index
    rows = {
        f"{variant}, {shape}": [cells[variant, shape] for cells in columns.values()]
        for variant in ATTNRES
        for shape in shapes
    }
    return pd.DataFrame(rows, index=[f"Gap to {name}" for name in columns]).T.rename_axis("Model")


def league() -> pd.DataFrame:
    table = corrected_gaps("league").droplevel("size").to_frame("Gap to PreNorm")
    table["Gap to Depth-scaled"] = corrected_gaps("league", "depth_scaled").droplevel("size")
    table["FLOPs"] = printed("league", "Cost").droplevel("size")["FLOPs ratio"]
    table["Sensitivity"] = printed("league", "Sensitivity to the rate").loss
    return table.fillna("-")


def designs() -> pd.DataFrame:
    """Counts the seeds, the trials and the mishaps in each study's own tables."""
    rows = {}
    for study in ("modern", "league", "ladder", "depth"):
        runs = pd.read_csv(RESULTS / study / "results.csv")
        trials = pd.read_csv(RESULTS / study / "tuning.csv")
        (seeds,) = set(runs.groupby(["variant", "size"]).seed.nunique())
        (trials_of_each,) = set(printed(study, "Tuning effort").trials)
        winners = runs.reindex(columns=["variant", "size", "lr_basis", "edges"]).drop_duplicates()
        rows[f"`{study}`"] = {
            "Seeds": str(seeds),
            "Trials for each variant": str(trials_of_each),
            "Winners on the edge of a grid": counts(
                winners.variant[winners.lr_basis.eq("edge") | winners.edges.notna()]
            ),
            "Lost runs": counts(runs.variant[runs.status != "finished"]),
            "Lost trials": counts(trials.variant[trials.status != "finished"]),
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
        "Our `modern`: English, QK-norm, up to 215k parameters": multipliers("modern", "prenorm")["In FLOPs"],
        "The same, over Depth-scaled": multipliers("modern", "depth_scaled")["In FLOPs"],
        "Our `ladder`: code, a plain Llama, the same sizes": multipliers("ladder")["In FLOPs"],
        "DepthBench's losses at its middle shape, 200M to 500M, refitted": refitted("depthbench"),
        "The paper's losses, 194M to 528M, refitted": refitted("paper"),
    }
    return pd.DataFrame(rows).T[ATTNRES].fillna("-").rename_axis("Compute multiplier over PreNorm, 95% interval")


TABLES: dict[str, Callable[[], pd.DataFrame]] = {
    "headline": headline,
    "modern": modern,
    "modern_by_size": modern_by_size,
    "depthbench": depthbench,
    "ladder": ladder,
    "ladder_at_other_rates": ladder_at_other_rates,
    "depth": depth,
    "league": league,
    "designs": designs,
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
