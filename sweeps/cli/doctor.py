"""The command `attnres doctor`."""

from typing import Annotated

import typer

from attnres_jax.base.paths import locate
from sweeps.cli.options import Json
from sweeps.cli.output import print_json


def doctor(
    as_json: Json = False,
    out: Annotated[str | None, typer.Option(metavar="DIR", help="Try saving here, such as in a bucket.")] = None,
    cpu_devices: Annotated[int | None, typer.Option(metavar="N", help="Show the CPU as N devices.")] = None,
) -> None:
    """Check that this machine trains correctly and at speed. Run it first on new hardware."""
    from attnres_jax.parallel import runtime
    from sweeps.checkups.doctor import Diagnosis, examine

    runtime.configure(cpu_devices)
    checks = []
    for check in examine(None if out is None else locate(out)):
        checks.append(check)
        if not as_json:
            print(f"{check.status:<8} {check.name}: {check.detail}", flush=True)
            if check.remedy:
                print(f"{'':<8} {check.remedy}")
    diagnosis = Diagnosis(ok=all(check.status != "failed" for check in checks), checks=checks)
    if as_json:
        print_json(diagnosis.to_json())
    if not diagnosis.ok:
        raise typer.Exit(1)
