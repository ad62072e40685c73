"""Turning losses into a report: `attnres fit` and `publish`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from attnres_jax.base.errors import UserError
from attnres_jax.base.messages import note
from attnres_jax.base.paths import locate
from sweeps.cli.arguments import Colours, FigureWidth, Json, Names, Out, Verbose, split_pairs
from sweeps.cli.output import print_json

if TYPE_CHECKING:
    from analysis import Analysis

_ROLES_WITH_SEVERAL_HEADERS = ("loss", "setting")


def fit(
    source: Annotated[
        list[str], typer.Argument(help="A study's folder, a table, `paper` or `depthbench`. Several are merged.")
    ],
    out: Annotated[str | None, typer.Option(metavar="DIR", help="Write the report here.")] = None,
    as_json: Json = False,
    form: Annotated[
        str | None, typer.Option(help="The law: power, floor, chinchilla or isoflop. By default it suits the source.")
    ] = None,
    floor: Annotated[float | None, typer.Option(metavar="LOSS", help="Pin the law's floor E at this loss.")] = None,
    tie_exponents: Annotated[
        bool, typer.Option("--tie-exponents", help="Fit a Chinchilla law with beta = alpha.")
    ] = False,
    baseline: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="The variant that the others are compared with. By default the study's, or prenorm."
        ),
    ] = None,
    at: Annotated[float | None, typer.Option(metavar="FLOPS", help="Read the multiplier at this compute.")] = None,
    column: Annotated[
        list[str] | None,
        typer.Option(metavar="ROLE=HEADER", help="Name the column that plays a role, or `none`. Repeatable."),
    ] = None,
    unit: Annotated[
        list[str] | None,
        typer.Option(metavar="ROLE=UNIT", help="State a column's unit, as in flops=GFLOPs. Repeatable."),
    ] = None,
    where: Annotated[
        list[str] | None,
        typer.Option(
            metavar="EXPR", help="Keep only the rows that meet a condition, such as 'loss < 3.44'. Repeatable."
        ),
    ] = None,
    perplexity: Annotated[bool, typer.Option("--perplexity", help="The losses are perplexities.")] = False,
    higher_is_better: Annotated[
        bool, typer.Option("--higher-is-better", help="The column of the loss holds a score, such as an accuracy.")
    ] = False,
    convention: Annotated[str, typer.Option(help="How to count FLOPs: full or 6nd.")] = "full",
    allow_mismatch: Annotated[
        list[str] | None, typer.Option(metavar="FIELD", help="Compare runs that differ in FIELD. Repeatable.")
    ] = None,
    figure_width: FigureWidth = 6.75,
    name: Names = None,
    colour: Colours = None,
    verbose: Verbose = False,
) -> None:
    """Fit scaling laws and compute multipliers."""
    import analysis

    names = dict(split_pairs("--name", "VARIANT=TEXT", name))
    colours = dict(split_pairs("--colour", "VARIANT=COLOUR", colour))
    result = analysis.fit(
        source[0] if len(source) == 1 else source,
        form=form,
        baseline=baseline,
        at=at,
        columns=_headers_by_role(column),
        units={role.lower(): text for role, text in split_pairs("--unit", "ROLE=UNIT", unit)},
        where=where or [],
        perplexity=perplexity,
        convention=convention,
        allow_mismatch=allow_mismatch or [],
        floor=floor,
        tie_exponents=tie_exponents,
        higher_is_better=higher_is_better,
    )
    page = result.save(_report_folder(out), width=figure_width, names=names, colours=colours) if out else None
    show(result, page, as_json, names, verbose)


def show(
    result: "Analysis",
    page: Path | None,
    as_json: bool = False,
    names: dict[str, str] | None = None,
    verbose: bool = False,
) -> None:
    """Prints an analysis: the answer first, then the warnings, then where its report lies."""
    from analysis.report.plain_text import wrap

    if as_json:
        print_json(result.to_dict())
    else:
        print(result.summary(names=names, verbose=verbose), flush=True)
    for warning in result.warnings:
        note(wrap(f"warning: {warning}"))
    if not as_json:
        note(
            f"Report: {page}" if page else "Add --out DIR for the report and its figures, or --verbose for all tables."
        )


def _report_folder(out: str) -> Path:
    """A study's own folder stands for the report's folder inside it."""
    from attnres_jax.base.paths import locate
    from attnres_jax.records.study import REPORT, StudyManifest

    folder = locate(out)
    return folder / REPORT if (folder / StudyManifest.FILE).exists() else folder


def _headers_by_role(texts: Sequence[str] | None) -> dict[str, list[str]]:
    headers: dict[str, list[str]] = {}
    for typed_role, header in split_pairs("--column", "ROLE=HEADER", texts):
        role = typed_role.lower()
        if role in headers and role not in _ROLES_WITH_SEVERAL_HEADERS:
            raise UserError(f"--column names {role} twice.")
        headers.setdefault(role, []).append(header)
    return headers


def publish(
    study: Annotated[str, typer.Argument(metavar="STUDY_DIR", help="The folder of a finished study.")],
    out: Out,
    figure: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Write only this figure. Repeatable.")
    ] = None,
    figure_width: FigureWidth = 6.75,
    name: Names = None,
    colour: Colours = None,
) -> None:
    """Write a study's tables, scores, figures and page, and a study file that trains it again."""
    from analysis.api import publish_study
    from sweeps.folders.publication import STUDY_FILE, study_files

    folder = locate(out)
    figures = publish_study(
        locate(study),
        folder,
        figures=figure or [],
        width=figure_width,
        names=dict(split_pairs("--name", "VARIANT=TEXT", name)),
        colours=dict(split_pairs("--colour", "VARIANT=COLOUR", colour)),
        study_files=lambda: study_files(locate(study)),
    )
    print(f"{folder}: index.html, the study's tables, and the figures {', '.join(figures) or '(none)'}.")
    note(f"`attnres fit` opens this folder as it does the study's own, and `attnres sweep` takes its {STUDY_FILE}.")
