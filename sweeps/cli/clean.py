"""The command `attnres clean`."""

from typing import Annotated

import rich.filesize
import typer

from attnres_jax.base.paths import locate
from sweeps.cli.output import print_table


def clean(
    folder: Annotated[str, typer.Argument(metavar="DIR", help="A study's or a run's folder.")],
    yes: Annotated[bool, typer.Option("--yes", help="Remove what is listed. Without it nothing changes.")] = False,
) -> None:
    """List the optimiser states and older checkpoints of ended runs, and with --yes remove them."""
    from sweeps.folders.cleaning import carry_out, plan_cleaning

    if yes:
        from attnres_jax.parallel import runtime

        runtime.configure(cpu_devices=1)  # Checking weights must not take an accelerator from a sweep.
    location = locate(folder)
    rows = []
    total_bytes = 0
    for removal in plan_cleaning(location):
        sizes = removal.sizes()
        if yes and not carry_out(removal):
            continue
        rows += [[path.relative_to(location), rich.filesize.decimal(size)] for path, size in sizes.items()]
        total_bytes += sum(sizes.values())

    if not rows:
        print("There is nothing to remove.")
        return
    print_table(str(location), ["removed" if yes else "would be removed", "size"], rows)
    total = rich.filesize.decimal(total_bytes)
    print(f"Freed {total}." if yes else f"Nothing was changed. Add --yes to free {total}.")
