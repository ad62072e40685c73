"""`attnres inspect` and `attnres collapse`."""

from collections.abc import Sequence

from analysis.report.figures.collapse import of_collapse
from analysis.report.figures.inspection import OF_RUNS, of_runs
from analysis.report.saving import save_figures
from attnres_jax import records
from attnres_jax.diagnostics.inspection import inspect_run
from attnres_jax.inference.trained import TrainedRun
from attnres_jax.parallel import runtime
from experiments import rank_collapse
from sweeps.cli.output import note, print_json, print_table

INSPECTION = "inspection.json"
COLLAPSE = "collapse.json"


def inspect(sources: Sequence[str], out: str | None, tokens: int, as_json: bool) -> int:
    runs = [TrainedRun.open(records.locate(source)) for source in sources]
    folder = records.locate(out) if out else runs[0].folder / "inspection"
    for run in runs:
        run.corpus()
    records.claim(folder, INSPECTION)
    runtime.configure()
    found = [inspect_run(run, tokens) for run in runs]
    records.write(folder / INSPECTION, {"runs": found})
    save_figures(of_runs(found), folder, OF_RUNS)
    if as_json:
        print_json({"runs": found})
    else:
        header = ["run", "locality", "embedding's share", "rank of M", "worst drop", "final relative residual"]
        print_table("Inspection", header, ([run.config.name, *_row(one)] for run, one in zip(runs, found, strict=True)))
    note(f"Figures and JSON: {folder}")
    return 0


def collapse(seeds: int, layers: int, schemes: Sequence[str], out: str | None, as_json: bool) -> int:
    folder = records.locate(out) if out else None
    if folder:
        records.claim(folder, COLLAPSE)
    runtime.configure()
    found = rank_collapse.run(seeds, layers, schemes or rank_collapse.SCHEMES)
    if folder:
        records.write(folder / COLLAPSE, found)
        save_figures(of_collapse(found), folder, ())
    if as_json:
        print_json(found)
        return 0
    keys = ("relative_residual", "mean_cosine", "singular_ratio")
    modes = {mode: {key: found[key][mode] for key in keys} for mode in rank_collapse.MODES}
    for title, group in (("mode", modes), ("scheme, attention only", found["schemes"])):
        rows = [[name, *(f"{one[key][-1]:.3g}" for key in keys)] for name, one in group.items()]
        print_table(f"After {layers} layers, median of {seeds} seeds", [title, *keys], rows)
    note(f"Figures and JSON: {folder}" if folder else "Add --out DIR for the figures.")
    return 0


def _row(found: records.Record) -> list[str]:
    weights, residual = (found["depth_weights"], [one["relative_residual"][-1] for one in found["collapse"].values()])
    return [
        *(f"{weights[key]:.3f}" if weights else "-" for key in ("locality", "embedding_share")),
        str(found["mixing"]["semiseparable_rank"]) if found["mixing"] else "-",
        f"{max(found['loss_without_sublayer']) - found['loss']:+.3f}",
        "{:.3f} at first, {:.3f} trained".format(*residual),
    ]
