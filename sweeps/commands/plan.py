"""`attnres plan`."""

from collections.abc import Sequence

from sweeps.layering import read_document
from sweeps.output import print_json, print_table, warn
from sweeps.runs import Run, load_run, repetition_warning
from sweeps.study import load_study
from sweeps.tuning import tune


def plan(source: str, assignments: Sequence[str], as_json: bool) -> int:
    document = read_document(source, ["studies", "runs"])
    trials: list[Run] = []
    description = ""
    if document.is_study:
        study = load_study(document, assignments, need_corpus=False)
        runs, trials = study.reported_runs(), tune(study, lambda _: None).trials
        description = study.config.description
    else:
        runs = [load_run(document, assignments, need_corpus=False)]
    warn(repetition_warning(runs))
    for corpus in {run.config.data.corpus for run in runs if run.store is None}:
        warn(f"The corpus {corpus} does not exist yet. Make it with `attnres prepare`.")
    flops = sum(run.account.flops for run in [*runs, *trials])
    if as_json:
        described = {"runs": [run.describe() for run in runs], "trials": [run.describe() for run in trials]}
        print_json({**described, "total_flops": flops})
        return 0
    if description:
        print(description.strip(), end="\n\n")
    header = ["size", "variant", "seed", "params", "all params", "tokens", "steps", "FLOPs", "epochs"]
    print_table("Runs", header, map(_row, runs))
    tuning = f" and at least {len(trials)} LR trials" if trials else ""
    print(f"{len(runs)} runs{tuning}: {flops:.3g} FLOPs. params: activated, without embedding and head.")
    return 0


def _row(run: Run) -> list[object]:
    config, account = run.config, run.account
    counts = [f"{count:,}" for count in (account.params, account.total_params, account.tokens, account.steps)]
    epochs = "?" if run.epochs is None else f"{run.epochs:.3f}"
    return [config.size_name, config.variant, config.seed, *counts, f"{account.flops:.3e}", epochs]
