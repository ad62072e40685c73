"""Copies the tables of a finished `cpu` study into the repository, and draws the docs' figures from the copies.

    python scripts/publish_cpu_study.py out/cpu experiments/results/cpu

With the second folder alone, it only draws the figures again.
"""

import argparse
from pathlib import Path

import pandas as pd

import analysis

# This arm shares most of its runs with Block's, so it is published apart and compared with the baseline alone.
BORROWER = "block_at_baseline_lr"
TABLES = ("results.csv", "tuning.csv", "dynamics.csv")
FIGURES = ("loss_vs_compute", "paired_gaps", "dynamics", "lr_grids")


def copy_tables(study: Path, destination: Path) -> None:
    """Copies the study's tables, and moves the arm that borrows its learning rate into `baseline_lr.csv`."""
    destination.mkdir(parents=True, exist_ok=True)
    # Read as text, every number keeps its digits.
    tables = {name: pd.read_csv(study / name, dtype=str, keep_default_na=False) for name in TABLES}
    for name, table in tables.items():
        table[table.variant != BORROWER].to_csv(destination / name, index=False)
    results = tables["results.csv"]
    results[results.variant.isin(["prenorm", BORROWER])].to_csv(destination / "baseline_lr.csv", index=False)


def draw_figures(folder: Path) -> None:
    """Draws the figures that the docs show, beside the tables that they come from."""
    figures = analysis.fit(folder).figures()
    for name in FIGURES:
        figures[name].savefig(folder / f"{name}.png", dpi=150)


def main() -> None:
    """Reads the folders from the command line."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", type=Path, nargs="?", help="The folder of the finished study.")
    parser.add_argument("destination", type=Path, help="The folder in the repository.")
    arguments = parser.parse_args()
    if arguments.study:
        copy_tables(arguments.study, arguments.destination)
    draw_figures(arguments.destination)


if __name__ == "__main__":
    main()
