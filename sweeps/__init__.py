"""Studies, the sweep driver and the `attnres` command. `run` is the public interface, and the modules are internal.

`planning` turns a study file into runs, `running` trains and resumes them, `launchers` hands them to a scheduler, and
`cli` is the command line over all three.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sweeps.api import run

__all__ = ["run"]


def __getattr__(name: str) -> Any:
    # It loads on first use, so that `fit` and `status` do not import JAX.
    if name != "run":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from sweeps.api import run

    return run
