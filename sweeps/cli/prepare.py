"""The command `attnres prepare`."""

from typing import Annotated

import typer

from sweeps.cli.options import Out


def prepare(
    sources: Annotated[list[str], typer.Argument(help="Text, JSON Lines or Parquet files, folders, or tfds:NAME.")],
    out: Out,
    tokenizer: Annotated[str | None, typer.Option(help="bytes (the default), or a Hugging Face name or file.")] = None,
    separator: Annotated[str | None, typer.Option(metavar="TOKEN", help="Ends each document.")] = None,
    field: Annotated[str, typer.Option(help="The field of a record that holds its text.")] = "text",
    validation_share: Annotated[float, typer.Option(help="Of the documents.")] = 0.01,
    dtype: Annotated[str | None, typer.Option(help="The sources are token files: uint16 or uint32.")] = None,
    vocab_size: Annotated[int | None, typer.Option(min=1, help="Of such token files.")] = None,
) -> None:
    """Make a token store, or resume making it."""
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
    )
    print(
        f"{store.folder}: {store.lengths['train']:,} training and {store.lengths['validation']:,} validation tokens, "
        f"vocabulary {store.vocabulary.size:,}."
    )
