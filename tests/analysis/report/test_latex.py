import dataclasses
import re
import shutil
import subprocess

import pytest

import analysis
from attnres_jax import UserError
from tests.analysis.report import studies
from tests.analysis.report.studies import CASES

NAMES = ["a_b & 50% #1", r"$x^2$ {y} ~z \relax", "[first]", "*<b>|", "(c) \N{GREEK SMALL LETTER MU}P"]
DOCUMENT = r"""\documentclass{article}
\usepackage[T1]{fontenc}\usepackage{booktabs}\usepackage[textwidth=%sin]{geometry}
\begin{document}\noindent %s \end{document}
"""


@pytest.fixture(scope="module")
def awkward_table(tmp_path_factory):
    runs = studies.ladder(["prenorm", *NAMES], sizes=3, seeds=2)
    runs["weight_decay"] = (runs.variant == NAMES[0]).map({True: 0.2, False: 0.1})
    return studies.fit(runs, tmp_path_factory.mktemp("latex")).to_latex()


def test_the_table_has_booktabs_rules_and_a_row_for_each_multiplier(timed_study):
    lines = timed_study.to_latex(names={"block": "Ours"}).splitlines()
    assert [line for line in lines if line.endswith("rule")] == [r"\toprule", r"\midrule", r"\bottomrule"]
    row = timed_study.multipliers.loc["block"]
    in_flops = f"${row.value:.3f}$ (${row.low:.3f}$ to ${row.high:.3f}$) & {row.verdict}"
    in_time = f"${row.wall_clock_value:.3f}$ (${row.wall_clock_low:.3f}$ to ${row.wall_clock_high:.3f}$)"
    assert rf"Ours & {in_flops} & {in_time} & {row.wall_clock_verdict} \\" in lines


def test_names_are_escaped_and_other_differences_are_noted(awkward_table):
    assert "\n" + r"a\_b \& 50\% \#1 & $" in awkward_table
    assert r"\$x\textasciicircum{}2\$ \{y\} \textasciitilde{}z \textbackslash{}relax & $" in awkward_table
    assert "\n{[}first{]} & $" in awkward_table
    assert len(re.findall(r"also differs in weight\\_decay", awkward_table)) == 1
    assert awkward_table.isascii()


def test_without_a_law_the_table_holds_the_gaps():
    assert r"$-0.0220$ ($-0.0344$ to $-0.0096$) & better \\" in analysis.fit(CASES / "one_size.csv").to_latex()


def test_an_outlier_gets_a_second_row():
    assert re.search(r"\\quad without outliers & \$1\.2", analysis.fit(CASES / "blown_up_seed.csv").to_latex())


def test_with_nothing_to_put_in_a_table_it_says_so(paper):
    nothing = analysis.Analysis(dataclasses.replace(paper._findings, fits={}, comparisons={}))
    with pytest.raises(UserError, match="no multiplier, gap or fit"):
        nothing.to_latex()


def test_a_table_for_one_column_stacks_the_same_multipliers(timed_study):
    lines = timed_study.to_latex(width=3.25).splitlines()
    (wide_row,) = [line for line in timed_study.to_latex().splitlines() if line.startswith("Block")]
    name, *cells = wide_row.removesuffix(r" \\").split(" & ")
    in_flops = lines.index(rf"{name} & {cells[0]} & {cells[1]} \\")
    in_time = lines.index(rf"{name} & {cells[2]} & {cells[3]} \\")
    (title,) = [index for index, line in enumerate(lines) if "In wall-clock time" in line]
    assert in_flops < title < in_time


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
@pytest.mark.parametrize("width", [3.25, 7.7])
def test_every_kind_of_table_compiles_within_its_width(width, awkward_table, cpu_study, tmp_path):
    alone = studies.fit(studies.ladder(NAMES[:2]), tmp_path)
    in_perplexity = analysis.fit(CASES / "params_only.md", perplexity=True)
    results = [cpu_study, alone, in_perplexity, analysis.fit(CASES / "one_size.csv")]
    tables = [result.to_latex(width=width) for result in results]
    if width > 5:
        tables.append(awkward_table)
    (tmp_path / "tables.tex").write_text(DOCUMENT % (width, "\n\\bigskip\\noindent\n".join(tables)))
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", "tables.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout
    assert "Overfull" not in done.stdout
