"""Each statistic in docs/findings.md and the README is what its own command prints for its variant and quantity."""

import contextlib
import functools
import itertools
import re
import shlex

import pandas as pd
import pytest
from typer.testing import CliRunner

from sweeps.cli.application import app
from tests.analysis.report.printed import read_tables
from tests.support.helpers import ROOT

FINDINGS = (ROOT / "docs/findings.md").read_text()
COMMAND = "    attnres fit "
STUDIES = ["ladder", "depth", "league"]
# The other tables hold words, the studies' designs, or other people's figures.
OUR_TABLES = ("Variant", "Shape")
OTHER_TABLES = ("Study", "Preset", "Source")
# A decimal number that is neither a version nor a number of FLOPs such as 6.5e9.
DECIMAL = re.compile(r"(?<![\d.])\d+\.\d+(?![\d.]*\d|e\d)")


@functools.cache
def printed_by(arguments):
    with contextlib.chdir(ROOT):
        done = CliRunner().invoke(app, ["fit", *shlex.split(arguments)], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return read_tables(done.stdout)


def row_of(table, variant, key, value):
    """Returns the variant's row that has this value under `key`. Without a value it must have only one row."""
    rows = table.loc[[variant]]
    if value:
        rows = rows[rows[key] == value]
    assert len(rows) == 1
    return rows.iloc[0]


def printed(arguments, variant, quantity):
    """Returns the cell of the command's output that a table of the docs calls `quantity`."""
    tables = printed_by(arguments)
    name, _, size = quantity.partition(" at ")
    if name.startswith("In "):
        (title,) = [title for title in tables if f", in {name.removeprefix('In ')} (95%" in title]
        row = tables[title].loc[variant]
        return f"{row.pooled}, {row.verdict}"
    if name.startswith("With "):
        return row_of(tables["If tuning had chosen"], variant, "change", name.removeprefix("With ")).result
    match name:
        case "Multiplier":
            return tables["Compute multiplier by size"].loc[size, variant]
        case "Gap":
            return row_of(tables["Loss against"], variant, "size", size)["gap (95% over seeds)"]
        case "Loss":
            (title,) = [title for title in tables if title.startswith(f"Loss against {variant},")]
            (loss,) = set(tables[title].baseline[tables[title]["size"] == size])
            return loss
        case "Excess":
            (title,) = [title for title in tables if "at its best shape" in title]
            row = row_of(tables[title], variant, "size", size)
            return f"{row['gap (95% over seeds)']}, {row.verdict}"
        case "Queries' rate":
            return row_of(tables["Values that tuning chose"], variant, "size", size)["optimizer.queries.lr_scale"]
        case "Corrected gap":
            row = row_of(tables["Ranking by the gap"], variant, "size", size)
            return f"{row['corrected gap']}, {row.verdict}"
        case "Parameters":
            return row_of(tables["Cost of a run"], variant, "size", size).params
        case "FLOPs":
            return row_of(tables["Cost of a run"], variant, "size", size)["FLOPs ratio"]
        case "Sensitivity":
            return tables["Sensitivity to the rate"].loc[variant, "loss"]
        case "Hidden state" | "Outputs" | "Gradients":
            return tables["Last transformer block over the first"].loc[variant, name.lower()]
    raise AssertionError(f"No table has the quantity {quantity!r}.")


def cells(line):
    return [cell.strip() for cell in line.strip("|").split("|")]


def tables_on_the_findings_page():
    """Yields the header and the rows of each table, with the arguments of the command that stands last above it."""
    arguments = None
    for is_table, lines in itertools.groupby(FINDINGS.splitlines(), lambda line: line.startswith("|")):
        if is_table:
            header, _, *rows = map(cells, lines)
            yield arguments, header, rows
        else:
            commands = [line.removeprefix(COMMAND) for line in lines if line.startswith(COMMAND)]
            arguments = commands[-1] if commands else arguments


def quoted_on_the_findings_page():
    """Yields each cell of each table of ours, with its command's arguments, its variant and its quantity."""
    for arguments, (kind, *columns), rows in tables_on_the_findings_page():
        assert kind in OUR_TABLES + OTHER_TABLES
        for name, *values in rows if kind in OUR_TABLES else []:
            for column, value in zip(columns, values, strict=True):
                if kind == "Shape":
                    quantity, _, variant = column.rpartition(" of ")
                    yield arguments, variant, f"{quantity} at {name}", value
                else:
                    yield arguments, name.strip("`"), column, value


def test_each_statistic_on_the_findings_page_is_printed_for_its_variant_and_quantity():
    quoted = list(quoted_on_the_findings_page())
    assert {f"experiments/results/{name}" for name in [*STUDIES, "cpu"]} <= {arguments for arguments, *_ in quoted}
    assert quoted == [(*place, printed(*place)) for *place, _ in quoted]


def test_the_findings_page_has_no_statistic_of_ours_outside_its_tables():
    prose = [line for line in FINDINGS.splitlines() if not line.startswith(("|", "    "))]
    answers = [
        " ".join(row) for _, header, rows in tables_on_the_findings_page() if header[0] == "Study" for row in rows
    ]
    assert set(DECIMAL.findall(" ".join(prose + answers))) <= {"1.25"}  # The paper's multiplier.


def listed(variants):
    """Names each variant once, with its number of rows, as the page's table of designs does."""
    counts = variants.value_counts().sort_index()
    return ", ".join(f"`{variant}` ({count})" for variant, count in counts.items()) or "none"


@pytest.mark.parametrize("study", STUDIES)
def test_the_page_gives_a_studys_seeds_and_trials_and_names_its_edges_and_divergences(study):
    runs = pd.read_csv(ROOT / "experiments/results" / study / "results.csv")
    trials = pd.read_csv(ROOT / "experiments/results" / study / "tuning.csv")
    (designs,) = [rows for _, header, rows in tables_on_the_findings_page() if header[0] == "Preset"]
    (design,) = [row for name, *row in designs if name.startswith(f"[`{study}`]")]

    (seeds,) = set(runs.groupby(["variant", "size"]).seed.nunique())
    (trials_of_each,) = set(trials.variant.value_counts())
    winners = runs.reindex(columns=["variant", "size", "lr_basis", "edges"]).drop_duplicates()
    on_an_edge = winners[(winners.lr_basis == "edge") | winners.edges.notna()]
    assert design == [
        str(seeds),
        str(trials_of_each),
        listed(on_an_edge.variant),
        listed(runs.variant[runs.status != "finished"]),
        listed(trials.variant[trials.status != "finished"]),
    ]


def test_the_readme_quotes_our_study_as_it_is_printed():
    rows = [cells(line) for line in (ROOT / "README.md").read_text().splitlines() if line.startswith("| ")]
    (variants,) = [row[1:] for row in rows if row[0].startswith("Compute multiplier")]
    ours = [row for row in rows if "`ladder`" in row[0] and "wall-clock" not in row[0]]
    quantities = ["In FLOPs", "Multiplier at 17x32"]
    for quantity, (_, *values) in zip(quantities, ours, strict=True):
        assert values == [printed("experiments/results/ladder", variant, quantity) for variant in variants]
