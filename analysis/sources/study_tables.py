"""A study's tables without its runs, as they are passed on or committed."""

import dataclasses
from pathlib import Path

import pandas as pd

from analysis.sources.runs import MAGNITUDES, Runs
from analysis.sources.study_folder import DYNAMICS, RESULTS, TUNING
from analysis.sources.tables.filters import Filter
from analysis.sources.tables.read import read_numbers, read_table
from attnres_jax.records import UserError


def read_published(folder: Path, filters: list[Filter]) -> tuple[Runs, list[Filter]]:
    runs, filters = read_table(folder / RESULTS, {}, {}, filters, perplexity=False)
    trials = dynamics = pd.DataFrame()
    if (folder / TUNING).exists():
        trials = read_table(folder / TUNING, {}, {}, [], perplexity=False)[0].frame
        for role in {"variant", "size", "lr", "flops", "status"} - set(trials):
            raise UserError(f"{folder / TUNING} has no column for {role}.")
    if (folder / DYNAMICS).exists():
        dynamics = read_numbers(folder / DYNAMICS, ("variant", "size", "seed"), ("sublayer", *MAGNITUDES))
    return dataclasses.replace(runs, source=str(folder), trials=trials, dynamics=dynamics, is_ours=True), filters
