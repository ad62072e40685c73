"""Getting a corpus, a scheme and a machine ready: `attnres prepare`, `check` and `doctor`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from attnres_jax.base.catalogue import BUILT_IN_SCHEMES
from attnres_jax.base.errors import UserError, suggest
from attnres_jax.base.messages import note
from attnres_jax.base.paths import locate
from sweeps.cli.arguments import Assignments, Json, Out
from sweeps.cli.output import print_json

if TYPE_CHECKING:
    from attnres_jax.config import RunConfig
    from attnres_jax.contract.report import Report

_Patterns = list[str] | None

Targets = Annotated[
    list[str], typer.Argument(metavar="PLUGIN.py...", help="Files that register schemes, or names of built-in schemes.")
]
Variants = Annotated[
    list[str] | None, typer.Option("--variant", metavar="NAME", help="Check only this scheme of the files. Repeatable.")
]

# Four blocks are the fewest that give each of two stages two chunks.
_SHAPE = {"model": {"blocks": 4, "width": 64, "heads": 1}, "train": {"steps": 1}}


def prepare(
    sources: Annotated[list[str], typer.Argument(help="Files of documents or tokens, folders, globs, or tfds:NAME.")],
    out: Out,
    tokenizer: Annotated[
        str | None, typer.Option(help="The tokenizer: bytes (the default), or a Hugging Face name or file.")
    ] = None,
    separator: Annotated[
        str | None,
        typer.Option(
            metavar="TOKEN", help="The token that ends each document. By default the tokenizer's end of text."
        ),
    ] = None,
    field: Annotated[str, typer.Option(help="The field of a record that holds its text.")] = "text",
    validation_share: Annotated[
        float, typer.Option(help="The share that is held out if no file is meant for validation.")
    ] = 0.01,
    dtype: Annotated[str | None, typer.Option(help="The sources are flat token files: uint16 or uint32.")] = None,
    vocab_size: Annotated[
        int | None, typer.Option(min=1, help="The vocabulary size of token files that have no --tokenizer.")
    ] = None,
    train: Annotated[_Patterns, typer.Option(metavar="PATTERN", help="Train on these files. Repeatable.")] = None,
    validation: Annotated[
        _Patterns, typer.Option(metavar="PATTERN", help="Validate on these files. Repeatable.")
    ] = None,
    exclude: Annotated[_Patterns, typer.Option(metavar="PATTERN", help="Leave these files out. Repeatable.")] = None,
) -> None:
    """Make a token store, or resume making it. A store that is both the source and --out is checked whole."""
    from attnres_jax.data.prepare import prepare as make_store

    store = make_store(
        sources,
        out,
        tokenizer=tokenizer,
        separator=separator,
        field=field,
        validation_share=validation_share,
        dtype=dtype,
        vocab_size=vocab_size,
        train=train or (),
        validation=validation or (),
        exclude=exclude or (),
    )
    print(
        f"{store.folder}: {store.lengths['train']:,} training and {store.lengths['validation']:,} validation tokens, "
        f"vocabulary {store.vocabulary.size:,}."
    )


def check(targets: Targets, variant: Variants = None, assignments: Assignments = None, as_json: Json = False) -> None:
    """Check that a plugin's schemes keep the contract. The exit status is 0 only if all do."""
    from attnres_jax.contract import check_scheme
    from attnres_jax.contract.passes import STAGES
    from attnres_jax.parallel import runtime

    runtime.configure(cpu_devices=STAGES)
    reports = []
    for config in _configs(targets, variant or [], assignments or []):
        note(f"Checking {config.scheme}.")
        reports.append(check_scheme(config))
        if not as_json:
            _print_report(reports[-1])

    passed = not any(report.failures for report in reports)
    if as_json:
        print_json({"passed": passed, "schemes": [report.to_json() for report in reports]})
    if not passed:
        raise typer.Exit(1)


def _configs(targets: Sequence[str], variants: Sequence[str], assignments: Sequence[str]) -> list["RunConfig"]:
    """Returns the settings of a small run for each scheme that the arguments name."""
    from attnres_jax.base.settings import validate
    from attnres_jax.config import RunConfig
    from attnres_jax.contract.suite import schemes_of
    from sweeps.planning.layering import merge, parse_overrides

    layers: list[dict[str, Any]] = []
    for target in targets:
        if target in BUILT_IN_SCHEMES:
            layers.append({"variant": target})
        elif Path(target).suffix or Path(target).exists():
            layers += [{"variant": name, "plugins": [target]} for name in schemes_of(Path(target))]
        else:
            raise UserError(f"'{target}' is neither a file nor a built-in scheme. {suggest(target, BUILT_IN_SCHEMES)}")

    names = [str(layer["variant"]) for layer in layers]
    for name in variants:
        if name not in names:
            raise UserError(f"--variant: there is no scheme '{name}' to check. {suggest(name, names)}")
    chosen = [layer for layer in layers if not variants or layer["variant"] in variants]

    configs = []
    overrides = parse_overrides(assignments)
    for layer in chosen:
        try:
            configs.append(validate(RunConfig, merge(_SHAPE, layer, overrides)))
        except UserError as error:
            advice = "Give settings as --set residual.KEY=VALUE, and pick the scheme that has them with --variant."
            raise UserError(f"{layer['variant']}: {error} {advice}") from None
    return configs


def _print_report(report: "Report") -> None:
    for name, findings in report.findings.items():
        severities = {finding.severity for finding in findings}
        outcome = "FAILED" if "failure" in severities else "warning" if severities else "ok"
        print(f"  {name:<12}{outcome}")
        for finding in findings:
            print(f"      {finding}")
    for name in report.skipped:
        print(f"  {name:<12}not run")
    print(f"{report.scheme} {'breaks' if report.failures else 'keeps'} the contract.")


def doctor(
    as_json: Json = False,
    out: Annotated[
        str | None, typer.Option(metavar="DIR", help="Try saving a checkpoint in this folder or bucket.")
    ] = None,
    cpu_devices: Annotated[int | None, typer.Option(metavar="N", help="Split the CPU into N devices.")] = None,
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
