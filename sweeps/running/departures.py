"""Warning that finished runs are about to leave a study's tables.

The tables and the report hold the runs of the study as it was last swept. A sweep with fewer seeds, sizes or variants,
or with a changed setting, therefore takes finished runs out of them, although their folders stay.
"""

from collections.abc import Iterable, Sequence

from attnres_jax.base.messages import warn
from attnres_jax.records.study import RUNS, PlannedRun, StudyManifest
from sweeps.planning.runs import identity_in
from sweeps.planning.study import Study
from sweeps.running.ledger import Ledger


def warn_of_departures(ledger: Ledger) -> None:
    """Names the finished runs of the last sweep that this one no longer reports, and says how to keep them.

    Call it after `Ledger.update`, and before the manifest of the last sweep is replaced.
    """
    previous = StudyManifest.read(ledger.folder)
    if previous is None:
        return
    runs = _finished_but_not_in(previous.runs, _reported_identities(ledger, previous.runs), ledger)
    if not runs:
        return
    count = "1 finished run leaves" if len(runs) == 1 else f"{len(runs)} finished runs leave"
    lines = [f"{count} results.csv and the report, as the study has changed since its last sweep:"]
    lines += _list_by_cell(runs)
    trials = _departing_trials(previous, ledger)
    if trials:
        lines.append(f"{len(trials)} finished LR trial(s) leave tuning.csv too.")
    lines.append(
        f"Nothing is deleted from {ledger.folder / RUNS}. To keep the tables whole, sweep again with "
        f"{_what_to_restore(runs, ledger.study)}: no finished run is trained twice. To have both sets of tables, give "
        "the changed study an --out of its own."
    )
    warn("\n".join(lines))


def _reported_identities(ledger: Ledger, previous_runs: Sequence[PlannedRun]) -> set[str]:
    """Returns the identities that the study reports or, once tuning has settled, still may."""
    previous_rates = {run.lr for run in previous_runs if run.lr is not None}
    identities = set()
    for run, is_settled in ledger.reported():
        if is_settled:
            identities.add(run.identity)
            continue
        # Tuning may well choose the same rate again.
        config = run.config
        for lr in previous_rates:
            identities.add(ledger.study.run(config.size_name, config.variant, config.seed, lr).identity)
    return identities


def _departing_trials(previous: StudyManifest, ledger: Ledger) -> list[PlannedRun]:
    current = {trial.identity for trial in ledger.tuning.trials}
    # The grid of a size that is not settled may still grow to take its old trials in.
    open_sizes = {run.config.size_name for run, is_settled in ledger.reported() if not is_settled}
    return [trial for trial in _finished_but_not_in(previous.trials, current, ledger) if trial.size not in open_sizes]


def _finished_but_not_in(entries: Iterable[PlannedRun], identities: set[str], ledger: Ledger) -> list[PlannedRun]:
    """Runs are compared by identity, so one whose size or variant was only renamed stays."""
    return [
        entry
        for entry in entries
        if entry.folder and ledger.has_finished(entry.folder) and identity_in(entry.folder) not in identities
    ]


def _list_by_cell(runs: Sequence[PlannedRun]) -> list[str]:
    seeds_by_cell: dict[str, list[int]] = {}
    for run in runs:
        seeds_by_cell.setdefault(f"{run.size} {run.variant}", []).append(run.seed)
    return [f"  {cell}: {_named('seed', seeds)}" for cell, seeds in seeds_by_cell.items()]


def _what_to_restore(runs: Sequence[PlannedRun], study: Study) -> str:
    """Names what the study has lost: entries of its three lists, and for any other run its settings."""
    config = study.config
    lost: dict[str, Sequence[object]] = {
        "seed": [run.seed for run in runs if run.seed not in config.seeds],
        "size": [run.size for run in runs if run.size not in study.sizes],
        "variant": [run.variant for run in runs if run.variant not in config.variants],
    }
    parts = [_named(kind, names) for kind, names in lost.items() if names]
    if any(run.seed in config.seeds and (run.size, run.variant) in study.cells for run in runs):
        parts.append("the earlier settings and data")
    return " and ".join(parts) + " back in the study"


def _named(kind: str, names: Iterable[object]) -> str:
    """Returns `seed 1` or `seeds 1, 2`."""
    distinct = list(dict.fromkeys(str(name) for name in names))
    plural = "s" if len(distinct) > 1 else ""
    return f"{kind}{plural} {', '.join(distinct)}"
