"""The checks in their order: all of them for `attnres check`, and the quick ones before a plugin is trained."""

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

import jax

from attnres_jax.base.errors import UserError
from attnres_jax.config import RunConfig
from attnres_jax.contract import leaks, structure
from attnres_jax.contract.harness import Harness
from attnres_jax.contract.passes import Passes
from attnres_jax.contract.report import Finding, Report, failure
from attnres_jax.contract.source_lines import SchemeSource
from attnres_jax.parallel.mesh import make_mesh
from attnres_jax.residuals import registry
from attnres_jax.residuals.faults import cause
from attnres_jax.residuals.scheme import Scheme

type Check = Callable[[], Iterable[Finding]]

# The name of each check, with the remedy for an error that the scheme raises in it.
CHECKS = {
    "shapes": "Mend that line. Members are given traced arrays, so branch on `index`, or with jnp.where.",
    "attributes": "Mend that line.",
    "time": "Let it run on a CPU, for any number of rows and tokens.",
    "batch": "Let it run on a CPU, for any number of rows and tokens.",
    "flops": "Mend that line, or delete mixing_flops to have the FLOPs counted for you.",
    "decoding": "Decoding shows a scheme one token at a time, so let it work for any number of tokens.",
    "gradients": "Use operations that JAX can differentiate in reverse, such as scan in place of while_loop.",
    "bfloat16": "Cast the operands to one dtype, and let a backward pass of your own return that of each argument.",
    "remat": "Under model.remat, hand values on only in the memo, the carry and the history, and not on `self`.",
    "pipeline": "In a pipeline, hand values on only in the memo, the carry and the history.",
}

# The numbers are tried on this many rows and tokens. Few other axes are that long, which helps to find a leak's line.
BATCH = 4
CONTEXT = 67
# A wider scheme is narrowed until its parameters and its sources have at most so many entries.
_MOST_ENTRIES = 2**24
_NARROWEST = 64


def check_scheme(config: RunConfig, checks: Collection[str] = tuple(CHECKS)) -> Report:
    """Checks the scheme of a run's settings, with those settings, at that run's depth and width.

    Args:
        config: The run's settings. Its dtype, its mesh and its way to evaluate AttnRes play no part.
        checks: The names of the checks to run, from `CHECKS`. That of the shapes always runs.
    """
    suite = _Suite(config)
    findings = {"shapes": suite.run("shapes", lambda: structure.shapes(suite.harness))}
    by_name: dict[str, Check] = {
        "attributes": lambda: structure.attributes(suite.harness),
        "time": lambda: leaks.across_time(suite.small),
        "batch": lambda: leaks.across_batch(suite.small),
        "flops": lambda: structure.flops(suite.harness),
        "decoding": lambda: leaks.decoding(suite.small),
        "gradients": lambda: suite.passes.gradients(),
        "bfloat16": lambda: suite.passes.bfloat16(),
        "remat": lambda: suite.passes.remat(),
        "pipeline": lambda: suite.passes.pipeline(),
    }
    skipped = []
    for name in (name for name in by_name if name in checks):
        if suite.raised & {"shapes", "gradients"}:
            # It would only repeat that error.
            skipped.append(name)
        else:
            findings[name] = suite.run(name, by_name[name])
    return Report(scheme=config.scheme, findings=findings, skipped=skipped)


def quick_check(config: RunConfig) -> list[str]:
    """Refuses a scheme that this run could not train, or whose loss would mean nothing. It takes a few seconds.

    Returns:
        Warnings about the faults that would not spoil this run's loss.

    Raises:
        UserError: The scheme raises an error, loses its own state, or leaks. The message names the line.
    """
    suite = _Suite(config)

    def refuse_any_failure(findings: list[Finding]) -> list[Finding]:
        for finding in findings:
            if finding.severity == "failure":
                raise UserError(f"The scheme '{config.scheme}' cannot be trained. {finding}")
        return findings

    # A carry that changes its form still trains, so of these findings only an error is fatal.
    doubts = suite.run("shapes", lambda: structure.shapes(suite.harness, [config.model.dtype]))
    if suite.raised:
        refuse_any_failure(doubts)
    doubts += refuse_any_failure(suite.run("attributes", lambda: structure.attributes(suite.harness)))
    warnings = [f"The scheme '{config.scheme}': {doubt}" for doubt in doubts]

    def with_numbers() -> Iterator[Finding]:
        yield from leaks.across_time(suite.small)
        yield from leaks.across_batch(suite.small)
        yield from leaks.on_earlier_tokens(suite.small)
        if config.train.accumulate > 1 or config.mesh.stage > 1:
            yield from suite.passes.parts()

    findings = suite.run("time", with_numbers)
    if "time" in suite.raised:
        # The scheme can be traced, so it may well run where it is to train, as a kernel for TPUs would.
        warnings.append(f"The scheme '{config.scheme}' could not be tested for leaks on this CPU. {findings.pop()}")
    return warnings + [f"The scheme '{config.scheme}': {doubt}" for doubt in refuse_any_failure(findings)]


class _Suite:
    """What the checks of one scheme share. Each part is made inside a check, which reports any error in making it."""

    def __init__(self, config: RunConfig) -> None:
        self.config = config
        self.raised: set[str] = set()  # The checks that could not run to their end.

    @functools.cached_property
    def harness(self) -> Harness:
        """The scheme at the run's own sizes, which is only ever traced."""
        return Harness(self.config)

    @functools.cached_property
    def small(self) -> Harness:
        """The scheme at sizes that are quick to run. Where it needs the run's own context or width, it keeps those."""
        for context in (CONTEXT, self.config.data.context):
            with contextlib.suppress(Exception):
                return _narrowed(_traceable(self.harness.resized(batch=BATCH, context=context)))
        return self.harness

    @functools.cached_property
    def passes(self) -> Passes:
        return Passes(self.small)

    def run(self, name: str, check: Check) -> list[Finding]:
        """Returns a check's findings. If the scheme raises an error, that is the last of them."""
        findings = []
        try:
            # Training always has a mesh, whose axes a scheme may name.
            with jax.set_mesh(make_mesh({}, jax.devices()[:1])):
                for finding in check():
                    findings.append(finding)
        except Exception as error:
            self.raised.add(name)
            findings.append(self._of_error(error, remedy=CHECKS[name]))
        return findings

    def _of_error(self, error: BaseException, remedy: str) -> Finding:
        if isinstance(error, structure.BrokenError):
            return error.finding
        source = SchemeSource(registry.find(self.config.scheme, self.config.plugins))
        # The library wraps what a scheme raises, and JAX attaches the forward line of what fails in a backward pass.
        chain = [error]
        while chain[-1].__cause__ is not None:
            chain.append(chain[-1].__cause__)
        place = next(filter(None, map(source.of_error, chain)), None)
        original = chain[1] if isinstance(error, UserError) and len(chain) > 1 else error
        # Our own messages end with their remedy.
        message = str(original) if isinstance(original, UserError) else f"{cause(original).rstrip('.')}. {remedy}"
        is_built = "harness" in vars(self)
        return failure(place or source.definition("read" if is_built else "__init__"), message)


def _traceable(harness: Harness) -> Harness:
    """Returns the harness, or raises what its scheme raises at those sizes."""
    harness.site_inputs(training=True)
    harness.site_inputs(training=False)
    return harness


def _narrowed(harness: Harness) -> Harness:
    """Halves the width while the arrays are large and the scheme allows it. A narrower one may lack some parts."""
    while _entries(harness) > _MOST_ENTRIES and harness.config.model.width >= 2 * _NARROWEST:
        try:
            harness = _traceable(harness.resized(width=harness.config.model.width // 2))
        except Exception:
            break
    return harness


def _entries(harness: Harness) -> int:
    in_sources = (harness.sublayers + 1) * math.prod(harness.hidden_shape)
    return in_sources + sum(math.prod(param.shape) for param in harness.params.values())


def registered_by(plugin: Path) -> registry.Registered:
    """Runs a plugin file, and returns what it registers by kind and name.

    Raises:
        UserError: The file cannot be loaded, or it registers nothing or a built-in name.
    """
    registered = registry.load_plugin(plugin).registered
    registry.check_names(plugin)
    if not registered:
        raise UserError(
            f'{plugin} registers no scheme, sublayer or optimizer. End it with register_scheme("a_name", YourScheme), '
            "register_sublayer or register_optimizer."
        )
    return registered


def schemes_of(plugin: Path) -> dict[str, type[Scheme]]:
    """Is like `registered_by`, for the schemes alone."""
    schemes = {name: scheme for (kind, name), scheme in registered_by(plugin).items() if kind == "scheme"}
    if not schemes:
        raise UserError(f"{plugin} registers no scheme, and only schemes can be measured here.")
    return schemes
