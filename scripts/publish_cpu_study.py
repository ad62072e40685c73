"""Copies the tables of a finished `cpu` study into the repository, and draws the docs' figures from the copies.

python scripts/publish_cpu_study.py out/cpu experiments/results/cpu
"""

import sys
from pathlib import Path

import pandas as pd

import analysis

BORROWER = "block_at_baseline_lr"
FIGURES = ("loss_vs_compute", "paired_gaps", "dynamics", "lr_grids")


def publish(study: Path, destination: Path) -> None:
    destination.mkdir(parents=True, exist_ok=True)
    tables = {name: pd.read_csv(study / name, dtype=str) for name in ("results.csv", "tuning.csv", "dynamics.csv")}
    for name, table in tables.items():
        table[table.variant != BORROWER].to_csv(destination / name, index=False)
    results = tables["results.csv"]
    results[results.variant.isin(["prenorm", BORROWER])].to_csv(destination / "baseline_lr.csv", index=False)
    figures = analysis.fit(destination).figures()
    for name in FIGURES:
        figures[name].savefig(destination / f"{name}.png", dpi=150)


if __name__ == "__main__":
    publish(*map(Path, sys.argv[1:]))
