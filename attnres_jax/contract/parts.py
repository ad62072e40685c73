"""Checking whatever a run takes from its plugins: its scheme, its sublayers and its optimizer."""

import traceback
from collections.abc import Collection

import jax

from attnres_jax.base.errors import UserError
from attnres_jax.config import RunConfig
from attnres_jax.contract import suite
from attnres_jax.contract.optimizers import OptimizerChecks
from attnres_jax.contract.report import Finding, Report, SourceLine, failure
from attnres_jax.contract.sublayers import SublayerChecks
from attnres_jax.parallel.mesh import make_mesh
from attnres_jax.residuals.faults import cause
from attnres_jax.residuals.registry import Kind

_CHECKS = {
    "sublayer": ("shapes", "time", "batch", "documents", "flops", "gradients", "decoding"),
    "optimizer": ("state", "descent", "decay"),
}
# A fault here would spoil no loss, or would end the run at once.
_NOT_BEFORE_TRAINING = ("gradients", "decoding")


def check_part(config: RunConfig, kind: Kind, name: str, leave_out: Collection[str] = ()) -> Report:
    """Runs the checks of one of `config.own_parts`, or of a built-in scheme."""
    if kind == "scheme":
        return suite.check_scheme(config)
    checks = SublayerChecks(config, name) if kind == "sublayer" else OptimizerChecks(config)
    first, *others = (check for check in _CHECKS[kind] if check not in leave_out)

    def run(check: str) -> list[Finding]:
        try:
            with jax.set_mesh(make_mesh({}, jax.devices()[:1])):
                return list(getattr(checks, check)())
        except Exception as error:
            return [_of_error(error, config.plugins)]

    report = Report(scheme=name, kind=kind, findings={first: run(first)}, skipped=others)
    if report.failures:  # The others would only repeat that.
        return report
    return Report(
        scheme=name, kind=kind, findings=report.findings | {check: run(check) for check in others}, skipped=[]
    )


def quick_check(config: RunConfig) -> list[str]:
    """Refuses a run that could not train, or whose loss would mean nothing. It takes a few seconds.

    Returns:
        Warnings about the faults that would not spoil this run's loss.

    Raises:
        UserError: A part raises an error, loses its own state, leaks or climbs. The message names the line.
    """
    warnings = [] if config.own_parts and config.own_parts[0][0] != "scheme" else suite.quick_check(config)
    leave_out = [*_NOT_BEFORE_TRAINING, *([] if config.data.mask_documents else ["documents"])]
    for kind, name in config.own_parts:
        if kind != "scheme":
            report = check_part(config, kind, name, leave_out)
            if report.failures:
                raise UserError(f"The {kind} '{name}' cannot be trained. {report.failures[0]}")
            warnings += [f"The {kind} '{name}': {doubt}" for doubt in report.warnings]
    return warnings


def _of_error(error: BaseException, plugins: list[str]) -> Finding:
    original = error.__cause__ if isinstance(error, UserError) and error.__cause__ else error
    frames = traceback.extract_tb(original.__traceback__)
    own = [frame for frame in frames if frame.filename in plugins]
    if not own:
        return failure(SourceLine(member="its use", file=next(iter(plugins), ""), line=1), cause(original))
    return failure(SourceLine(member=own[-1].name, file=own[-1].filename, line=own[-1].lineno or 1), cause(original))
