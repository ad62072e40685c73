"""The table of limits, from the constants that enforce them."""

from analysis.sources.tables import raw_table as tables
from attnres_jax.config.data import MAX_EVAL_CORPORA
from attnres_jax.data import corpus, overlap, prepare
from attnres_jax.data.sources.documents import MAX_RECORD_CHARACTERS
from attnres_jax.residuals.clock import MAX_STEPS
from sweeps.placement.schedule import MAX_DEVICES
from sweeps.planning import study_limits as studies

LIMITS: dict[str, dict[str, float]] = {
    "A study file, a run file or one `--set`": {
        "Bytes, with every alias written out": studies.MAX_FILE_BYTES,
        "Values, likewise": studies.MAX_VALUES,
        "Levels of nesting": studies.MAX_NESTING,
    },
    "A study": {
        "Seeds": studies.MAX_SEEDS,
        "Sizes times variants, where each budget or horizon counts as a size": studies.MAX_CELLS,
        "Runs": studies.MAX_RUNS,
        "Trials, before any grid has grown": studies.MAX_TRIALS,
        "Tuned settings": studies.MAX_TUNED_KEYS,
        "Values in one grid": studies.MAX_GRID_VALUES,
        "Devices in a plan": MAX_DEVICES,
    },
    "A run": {
        "Transformer blocks": studies.MAX_BLOCKS,
        "FLOPs": studies.MAX_FLOPS,
        "Further validation sets": MAX_EVAL_CORPORA,
        "Steps, if its scheme has a clock": MAX_STEPS,
    },
    "A table": {
        "Bytes": tables.MAX_BYTES,
        "Rows": tables.MAX_ROWS,
        "Columns": tables.MAX_COLUMNS,
        "Cells, filled or not": tables.MAX_CELLS,
        "Variants": tables.MAX_VARIANTS,
    },
    "A corpus": {
        "Characters in one record": MAX_RECORD_CHARACTERS,
        "Vocabulary size": prepare._LARGEST_VOCABULARY,
        "Bytes, unless it is [prepared](../guides/data.md#make-a-token-store)": corpus.MAX_TEXT_BYTES,
        "Documents, unless it is prepared": corpus.MAX_DOCUMENTS,
    },
}
PAGE = """\
# Limits

Input past one of these is refused at once, with exit status 2 and a message that names the limit.

| Of | What | Limit |
|---|---|---|
{rows}

A prepared corpus has no limit on its size. Its documents that stand in both splits are counted only if validation has
at most {documents:,}. [Performance](../explanations/performance.md#larger-inputs) says how time grows.
"""


def page() -> str:
    rows = []
    for subject, limits in LIMITS.items():
        for index, (what, limit) in enumerate(limits.items()):
            rows.append(f"| {subject if index == 0 else ''} | {what} | {limit:,} |")
    return PAGE.format(rows="\n".join(rows), documents=overlap.MAX_VALIDATION_DOCUMENTS)
