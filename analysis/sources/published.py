"""Other people's results that a name stands for, such as `paper`."""

import copy
import dataclasses
import importlib.resources
from collections.abc import Sequence
from typing import NamedTuple

from analysis.sources.run_table import Runs
from analysis.sources.study_folder import read_file
from analysis.sources.tables.raw_table import find_header
from analysis.sources.tables.table_options import TableOptions, parse_filters


class Published(NamedTuple):
    """A table that we ship."""

    file: str
    citation: str
    notes: Sequence[str]

    defaults: Sequence[str] = ()
    """For a table of several ladders, the comparisons that choose one. The user's own on that column replace them."""


PUBLISHED = {
    "paper": Published(
        "paper_table2.csv",
        'Table 2 of Kimi Team, "Attention Residuals", arXiv 2603.15031',
        [
            "The paper's own fits use a compute axis that it does not define, 1.2 to 1.4 times 6ND, "
            "so their prefactors differ from these."
        ],
    ),
    "depthbench": Published(
        "depthbench_ladder.csv",
        "The depth scaling ladder of DepthBench, arXiv 2609.32534",
        [
            "The losses are DepthBench's, from one seed. It publishes no multiplier, so these are ours. The parameters "
            "are PreNorm's, with the embedding and the head, so no scheme is charged for its own FLOPs.",
            "At the aspect ratio 76, HC's gradients exploded at 500M. At 28, another of its tables gives PreNorm 2.763 "
            "at 400M; this is the ladder's 2.782.",
        ],
        defaults=["aspect_ratio == 43"],
    ),
}


def read_published(name: str, options: TableOptions) -> Runs:
    """Reads one of `PUBLISHED` as any table is read, and credits it."""
    table = PUBLISHED[name]
    filtered = [test.column for test in options.header_filters]
    defaults = [test for test in parse_filters(table.defaults) if not find_header(test.column, filtered)]
    options = copy.copy(options)
    options.header_filters = [*options.header_filters, *defaults]
    with importlib.resources.as_file(importlib.resources.files("analysis.sources") / table.file) as path:
        runs = read_file(path, options)
    notices = [*runs.notices, *(f"These are the runs with {test}. --where chooses others." for test in defaults)]
    return dataclasses.replace(
        runs, source=name, notes=list(table.notes), notices=notices, provenance={"source": table.citation}
    )
