"""Each statistic in docs/findings.md and the README is what its own command prints for its variant and quantity."""

import contextlib
import functools
import itertools
import re
import shlex

from typer.testing import CliRunner

from sweeps.cli.application import app
from tests.analysis.report.printed import read_tables
from tests.support.helpers import ROOT

FINDINGS = (ROOT / "docs/findings.md").read_text()
COMMAND = "    attnres "
STUDY = "fit experiments/results/cpu"
# A decimal number that is neither a version nor a number of FLOPs such as 6.5e9.
DECIMAL = re.compile(r"(?<![\d.])\d+\.\d+(?![\d.]*\d|e\d)")


@functools.cache
def printed_by(command):
    with contextlib.chdir(ROOT):
        done = CliRunner().invoke(app, shlex.split(command), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return read_tables(done.stdout)


def printed(command, variant, quantity):
    """Returns the cell of the command's output that a table of the docs calls `quantity`."""
    tables = printed_by(command)
    name, _, size = quantity.partition(" at ")
    match name:
        case "In FLOPs" | "In wall-clock time":
            row = tables[f"Compute multiplier over PreNorm, in {name.removeprefix('In ')}"].loc[variant]
            return f"{row.pooled}, {row.verdict}"
        case "Multiplier":
            return tables["Compute multiplier by size"].loc[size, variant]
        case "Gap":
            return tables["Loss against"].set_index("size", append=True).loc[(variant, size), "gap (95% over seeds)"]
        case "Exponent":
            return tables["L = "].loc[variant, "alpha"]
        case "Held-out error":
            return tables["L = "].loc[variant, "held-out error"]
    return tables["Last transformer block over the first, at size 4x48"].loc[variant, name.lower()]


def cells(line):
    return [cell.strip() for cell in line.strip("|").split("|")]


def quoted_on_the_findings_page():
    """Yields each cell of each table, with the command that stands last above it, its variant and its quantity."""
    command = None
    for is_table, lines in itertools.groupby(FINDINGS.splitlines(), lambda line: line.startswith("|")):
        if not is_table:
            commands = [line.removeprefix(COMMAND) for line in lines if line.startswith(COMMAND)]
            command = commands[-1] if commands else command
            continue
        header, _, *rows = map(cells, lines)
        for variant, *values in rows:
            for quantity, value in zip(header[1:], values, strict=True):
                yield command, variant.strip("`"), quantity, value


def test_each_statistic_on_the_findings_page_is_printed_for_its_variant_and_quantity():
    quoted = list(quoted_on_the_findings_page())
    assert len(quoted) > 30
    assert quoted == [(*place, printed(*place)) for *place, _ in quoted]


def test_the_findings_page_has_no_statistic_outside_its_tables():
    prose = [line for line in FINDINGS.splitlines() if not line.startswith("|")]
    assert set(DECIMAL.findall(" ".join(prose))) <= {"1.25"}  # The paper's multiplier.


def test_the_readme_quotes_our_study_as_it_is_printed():
    rows = [cells(line) for line in (ROOT / "README.md").read_text().splitlines() if line.startswith("| ")]
    (variants,) = [row[1:] for row in rows if row[0].startswith("Compute multiplier")]
    ours = [row for row in rows if "`cpu` study" in row[0]]
    assert ours
    for label, *values in ours:
        quantity = "In wall-clock time" if "wall-clock" in label else "In FLOPs"
        for variant, value in zip(variants, values, strict=True):
            whole = printed(STUDY, variant, quantity)
            assert value in (whole, whole.rpartition(", ")[0])
