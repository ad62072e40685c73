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
    from attnres_jax.residuals.registry import Kind

_Patterns = list[str] | None

Targets = Annotated[
    list[str], typer.Argument(metavar="PLUGIN.py...", help="Plugin files, or names of built-in schemes.")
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
    """Check a plugin's schemes, sublayers and optimizers. The exit status is 0 only if all keep their contract."""
    from attnres_jax.contract import check_part
    from attnres_jax.contract.passes import STAGES
    from attnres_jax.parallel import runtime

    runtime.configure(cpu_devices=STAGES)
    reports = []
    for kind, name, config in _subjects(targets, variant or [], assignments or []):
        note(f"Checking {name}.")
        reports.append(check_part(config, kind, name))
        if not as_json:
            _print_report(reports[-1])

    passed = not any(report.failures for report in reports)
    if as_json:
        print_json({"passed": passed, "schemes": [report.to_json() for report in reports]})
    if not passed:
        raise typer.Exit(1)


def _subjects(
    targets: Sequence[str], variants: Sequence[str], assignments: Sequence[str]
) -> list[tuple["Kind", str, "RunConfig"]]:
    """Returns each part that the arguments name, with the settings of a small run that uses it."""
    from attnres_jax.base.settings import validate
    from attnres_jax.config import RunConfig
    from attnres_jax.contract.suite import registered_by
    from sweeps.planning.layering import merge, nest, parse_overrides

    parts: list[tuple[Kind, str, list[str]]] = []
    for target in targets:
        if target in BUILT_IN_SCHEMES:
            parts.append(("scheme", target, []))
        elif Path(target).suffix or Path(target).exists():
            parts += [(kind, name, [target]) for kind, name in registered_by(Path(target))]
        else:
            raise UserError(f"'{target}' is neither a file nor a built-in scheme. {suggest(target, BUILT_IN_SCHEMES)}")

    names = [name for _, name, _ in parts]
    for name in variants:
        if name not in names:
            raise UserError(f"--variant: there is no scheme '{name}' to check. {suggest(name, names)}")

    subjects = []
    overrides = parse_overrides(assignments)
    for kind, name, plugins in parts:
        if variants and name not in variants:
            continue
        use: dict[str, dict[str, Any]] = {
            "scheme": {"variant": name},
            "sublayer": {"model.mixers": [name]},
            "optimizer": {"optimizer.name": name},
        }
        try:
            config = validate(RunConfig, merge(_SHAPE, nest(use[kind]), {"plugins": plugins}, overrides))
        except UserError as error:
            key = {"scheme": "residual", "sublayer": f"model.settings.{name}", "optimizer": "optimizer.settings"}[kind]
            advice = f"Give settings as --set {key}.KEY=VALUE, and pick the {kind} that has them with --variant."
            raise UserError(f"{name}: {error} {advice}") from None
        subjects.append((kind, name, config))
    return subjects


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
        str | None, typer.Option(metavar="DIR", help="Try a lease and a checkpoint in this folder or bucket.")
    ] = None,
    study: Annotated[str | None, typer.Option(help="Read the corpus of this preset or study file.")] = None,
    assignments: Assignments = None,
    cpu_devices: Annotated[int | None, typer.Option(metavar="N", help="Split the CPU into N devices.")] = None,
) -> None:
    """Check that this machine trains correctly and at speed. Run it first on new hardware."""
    from attnres_jax.parallel import runtime
    from sweeps.checkups.doctor import Diagnosis, examine

    if assignments and study is None:
        raise UserError("--set changes a study. Give one with --study.")
    runtime.configure(cpu_devices)
    checks = []
    for check in examine(None if out is None else locate(out), study, assignments or []):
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
