"""`attnres prepare`."""

import dataclasses
import hashlib
from collections.abc import Sequence

from attnres_jax import records
from attnres_jax.base.errors import UserError
from attnres_jax.base.progress import Bar
from attnres_jax.data import building as stores
from attnres_jax.data.sources import list_files
from attnres_jax.data.store import Vocabulary
from attnres_jax.data.tokenizers import load_tokenizer


@dataclasses.dataclass(frozen=True)
class Options:
    tokenizer: str | None
    separator: str | None
    field: str
    validation_share: float
    dtype: str | None
    vocab_size: int | None


def prepare(sources: Sequence[str], out: str, options: Options) -> int:
    if records.is_remote(out):
        raise UserError("Prepare into a local folder, then copy that to the object store.")
    folder = records.locate(out)
    files = [file for file in list_files(sources) if folder not in file.parents]
    if options.dtype:
        if len(files) != 2:
            raise UserError("With --dtype, give two files of tokens: training, then validation.")
        store = stores.adopt(files[0], files[1], folder, _vocabulary(options))
    else:
        if options.vocab_size:
            raise UserError("--vocab-size goes with --dtype.")
        if not 0 < options.validation_share < 1:
            raise UserError(f"--validation-share must be between 0 and 1, got {options.validation_share}.")
        tokenizer = load_tokenizer(options.tokenizer or "bytes", options.separator)
        with Bar("prepare", len(files)) as bar:

            def report(done: int, tokens: int) -> None:
                bar.show(done, f"file {done + 1}/{len(files)}  {tokens:,} tokens")

            store = stores.prepare(files, folder, tokenizer, options.field, options.validation_share, report)
    print(
        f"{folder}: {store.lengths['train']:,} training and {store.lengths['validation']:,} validation tokens, "
        f"vocabulary {store.vocabulary.size:,}."
    )
    return 0


def _vocabulary(options: Options) -> Vocabulary:
    if options.dtype not in ("uint16", "uint32"):
        raise UserError(f"--dtype must be uint16 or uint32, got '{options.dtype}'.")
    if bool(options.tokenizer) == bool(options.vocab_size):
        raise UserError("With --dtype, give either the --tokenizer that made the files, or --vocab-size.")
    if options.tokenizer:
        return load_tokenizer(options.tokenizer, options.separator).vocabulary.model_copy(
            update={"dtype": options.dtype}
        )
    fingerprint = hashlib.sha256(f"unknown:{options.vocab_size}".encode()).hexdigest()
    return Vocabulary(
        name="unknown", size=options.vocab_size or 0, separator=None, fingerprint=fingerprint, dtype=options.dtype
    )
