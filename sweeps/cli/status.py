"""The command `attnres status`."""

import collections
import datetime
from typing import TYPE_CHECKING, Annotated

import typer

from attnres_jax.base.messages import note, warn
from attnres_jax.base.paths import locate
from sweeps.cli.options import Json
from sweeps.cli.output import print_json, print_table

if TYPE_CHECKING:
    from sweeps.folders.progress import RunProgress


def status(
    folder: Annotated[str, typer.Argument(help="A study's or a run's folder.")],
    as_json: Json = False,
    verify: Annotated[bool, typer.Option("--verify", help="Check all final weights, however long it takes.")] = False,
) -> None:
    """Show how far each run has come."""
    from sweeps.folders.progress import read_progress

    location = locate(folder)
    progress = read_progress(location, verify_all=verify)
    for run in progress.runs:
        if run.damage:
            warn(run.damage)
    if as_json:
        print_json(progress.to_json())
        return
    header = ["kind", "size", "variant", "seed", "lr", "status", "step", "last step", "val loss"]
    print_table(str(location), header, [_row(run) for run in progress.runs])
    counts = collections.Counter(run.status for run in progress.runs)
    summary = ", ".join(f"{count} {name}" for name, count in counts.items())
    print(f"{summary}; {progress.share_done:.0%} of the FLOPs.")
    if progress.unverified:
        note(f"The final weights of {progress.unverified} run(s) were not checked, to save time. --verify does that.")


def _row(run: "RunProgress") -> list[object]:
    lr = "untuned" if run.lr is None else f"{run.lr:g}"
    loss = "" if run.val_loss is None else f"{run.val_loss:.4f}"
    position = f"{run.step}/{run.steps}"
    status = f"{run.status}, weights unusable" if run.damage else run.status
    return [run.kind, run.size, run.variant, run.seed, lr, status, position, _age(run), run.error or loss]


def _age(run: "RunProgress") -> str:
    if run.seconds_since_step is None:
        return ""
    return f"{datetime.timedelta(seconds=round(run.seconds_since_step))} ago"
