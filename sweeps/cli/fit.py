"""The command `attnres fit`."""

from typing import Annotated

import typer

from sweeps.cli.options import Json


def fit(
    source: Annotated[str, typer.Argument(help="A study's folder, a table, or `paper`.")],
    out: Annotated[str | None, typer.Option(metavar="DIR", help="Write the report here.")] = None,
    as_json: Json = False,
    form: Annotated[str | None, typer.Option(help="power, floor, chinchilla or isoflop.")] = None,
    baseline: Annotated[str | None, typer.Option(metavar="NAME", help="By default prenorm.")] = None,
    at: Annotated[float | None, typer.Option(metavar="FLOPS", help="Read the curves at this compute.")] = None,
    column: Annotated[list[str] | None, typer.Option(metavar="ROLE=HEADER", help="Repeatable.")] = None,
    unit: Annotated[list[str] | None, typer.Option(metavar="ROLE=UNIT", help="Such as flops=GFLOPs.")] = None,
    where: Annotated[list[str] | None, typer.Option(metavar="EXPR", help="Such as 'loss < 3.44'.")] = None,
    perplexity: Annotated[bool, typer.Option("--perplexity", help="The losses are perplexities.")] = False,
    convention: Annotated[str, typer.Option(help="How to count FLOPs: full or 6nd.")] = "full",
    allow_mismatch: Annotated[
        list[str] | None, typer.Option(metavar="FIELD", help="Compare runs that differ in FIELD. Repeatable.")
    ] = None,
) -> None:
    """Fit scaling laws and compute multipliers."""
    from sweeps.cli._fit import fit

    options = {"form": form, "baseline": baseline, "at": at, "perplexity": perplexity, "convention": convention}
    lists = {"where": where or [], "allow_mismatch": allow_mismatch or []}
    raise typer.Exit(fit(source, out, as_json, column or [], unit or [], **options, **lists))
