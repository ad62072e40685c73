"""Checking the schemes of plugins before they train. A scheme that reads later tokens would reach a splendid loss.

The check runs in a worker on the CPU, since its caller must start no JAX backend, or not yet.
"""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Self

from attnres_jax.base.errors import UserError
from attnres_jax.base.messages import warn
from attnres_jax.base.settings import validate
from attnres_jax.config import RunConfig
from attnres_jax.parallel import hosts
from attnres_jax.records.files import Record
from sweeps.planning.runs import Run
from sweeps.process.stop_request import StopRequest
from sweeps.running.probes import ask_worker
from sweeps.running.protocol import Order


class CheckResult(Record):
    """What the worker found."""

    warnings: list[str]
    """The faults that would not spoil a loss."""

    refusal: str | None = None
    """The first one that would."""

    @classmethod
    def of(cls, all_settings: Sequence[dict[str, Any]]) -> Self:
        """Checks the schemes of these runs. Their settings come from the user's own study, never from a folder."""
        from attnres_jax.contract import quick_check

        warnings = []
        try:
            for settings in all_settings:
                warnings += quick_check(validate(RunConfig, settings))
        except UserError as error:
            return cls(warnings=[], refusal=str(error))
        return cls(warnings=list(dict.fromkeys(warnings)))


def check_plugins(runs: Iterable[Run], stop: StopRequest) -> None:
    """Refuses runs of which a plugin's part breaks its contract. If all parts are built in, it does nothing.

    Raises:
        UserError: A scheme leaks, raises an error or loses its state. The message names the line and the remedy.
        StoppedError: `stop` asked for it.
    """
    configs = {_what_is_checked(run.config): run.config for run in runs if run.config.own_parts}
    if not configs:
        return
    found = ask_worker(
        CheckResult,
        Order(kind="check", subjects=[config.model_dump(mode="json") for config in configs.values()]),
        stop,
        failure="The plugins could not be checked",
        environment={"JAX_PLATFORMS": "cpu", hosts.COORDINATOR: ""},
    )
    if found.refusal is not None:
        raise UserError(found.refusal)
    for warning in found.warnings:
        warn(warning)


def _what_is_checked(config: RunConfig) -> Hashable:
    """Runs that agree in this get the same result."""
    model = config.model
    takes_batch_in_parts = config.train.accumulate > 1 or config.mesh.stage > 1
    scheme = (config.scheme, config.model_dump_json(include={"plugins", "residual"}))
    others = (*config.own_parts, repr(config.own_settings), config.data.mask_documents)
    return (
        scheme,
        others,
        model.width,
        model.sublayers,
        model.dtype,
        model.norm_eps,
        config.data.context,
        takes_batch_in_parts,
    )
