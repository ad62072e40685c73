"""The command `attnres prepare`."""

from typing import Annotated

import typer

from sweeps.cli.options import Out

_Patterns = list[str] | None


def prepare(
    sources: Annotated[list[str], typer.Argument(help="Files of documents or tokens, folders, globs, or tfds:NAME.")],
    out: Out,
    tokenizer: Annotated[str | None, typer.Option(help="bytes (the default), or a Hugging Face name or file.")] = None,
    separator: Annotated[str | None, typer.Option(metavar="TOKEN", help="Ends each document.")] = None,
    field: Annotated[str, typer.Option(help="The field of a record that holds its text.")] = "text",
    validation_share: Annotated[float, typer.Option(help="Held out if no file is meant for validation.")] = 0.01,
    dtype: Annotated[str | None, typer.Option(help="The sources are flat token files: uint16 or uint32.")] = None,
    vocab_size: Annotated[int | None, typer.Option(min=1, help="Of token files without --tokenizer.")] = None,
    train: Annotated[_Patterns, typer.Option(metavar="PATTERN", help="Train on these files. Repeatable.")] = None,
    validation: Annotated[_Patterns, typer.Option(metavar="PATTERN", help="Validate on these files.")] = None,
    exclude: Annotated[_Patterns, typer.Option(metavar="PATTERN", help="Leave these files out.")] = None,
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
