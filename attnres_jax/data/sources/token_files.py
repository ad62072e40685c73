"""Files of tokens that other programs made: flat ones as in nanoGPT, NumPy's `.npy`, and the shards of llm.c."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import numpy as np
from jaxtyping import Integer

from attnres_jax.base.errors import UserError
from attnres_jax.data.sources.file_formats import COMPRESSIONS, first_bytes

_TOKENS_AT_A_TIME = 2**19
# An llm.c shard starts with 256 int32: a magic number, a version, and the count of its tokens.
_LLMC_HEADER_BYTES = 1024
_LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_LLMC_QUESTIONS = 20240522  # The magic number of its HellaSwag file.
_LLMC_MAGIC_NUMBERS = (20240520, 20240801, _LLMC_QUESTIONS)
# Fewer tokens than this say nothing about their width.
_LEAST_EVIDENCE = 16
# The upper half of a uint32 stays below this in any vocabulary of up to a million tokens.
_UPPER_HALF_LIMIT = 16


@dataclasses.dataclass(frozen=True)
class TokenFile:
    """Where in a file its tokens stand, and as what."""

    path: Path
    dtype: np.dtype
    offset: int
    count: int

    @classmethod
    def open(cls, path: Path, flat_dtype: str | None) -> Self:
        """Reads the file's header. A file without one is taken for flat tokens of the type `flat_dtype`."""
        if path.suffix.lower() in COMPRESSIONS:
            raise UserError(f"{path} is compressed. Unpack token files first.")
        start = first_bytes(path)
        size = path.stat().st_size
        if start.startswith(np.lib.format.MAGIC_PREFIX):
            dtype, offset, count = _npy_layout(path)
        elif _magic_number(start) in _LLMC_MAGIC_NUMBERS:
            dtype, offset, count = _llmc_layout(path, start)
        else:
            dtype, offset, count = _flat_layout(path, start, size, flat_dtype)
        expected = offset + count * dtype.itemsize
        if size != expected:
            raise UserError(f"{path} is truncated or damaged: it has {size:,} bytes, and by its header {expected:,}.")
        if count == 0:
            raise UserError(f"{path} is empty. Leave it out with --exclude.")
        return cls(path, dtype, offset, count)

    @property
    def is_flat(self) -> bool:
        """Whether the file is nothing but its tokens, as a store's files are."""
        return self.offset == 0

    def read(self, vocab_size: int) -> Iterator[Integer[np.ndarray, " tokens"]]:
        """Yields the tokens piece by piece, and raises a `UserError` at an id that is not in the vocabulary."""
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for start in range(0, self.count, _TOKENS_AT_A_TIME):
                tokens = np.fromfile(file, self.dtype, min(_TOKENS_AT_A_TIME, self.count - start))
                if start == 0 and self.is_flat:
                    self._check_width(tokens)
                self._check_range(tokens, vocab_size)
                yield tokens

    def _check_range(self, tokens: Integer[np.ndarray, " tokens"], vocab_size: int) -> None:
        for extreme in (int(tokens.max()), int(tokens.min())):
            if not 0 <= extreme < vocab_size:
                flags = "--dtype, and --tokenizer or --vocab-size" if self.is_flat else "--tokenizer or --vocab-size"
                raise UserError(
                    f"{self.path} holds the token {extreme}, beyond a vocabulary of {vocab_size}. Check {flags}."
                )

    def _check_width(self, tokens: Integer[np.ndarray, " tokens"]) -> None:
        """Wider tokens, read as narrower ones, put their upper halves in every second place."""
        if len(tokens) < _LEAST_EVIDENCE:
            return
        lower = int(tokens[0::2].max())
        upper = int(tokens[1::2].max())
        if (upper == 0 and lower > 0) or (upper < _UPPER_HALF_LIMIT and lower > _UPPER_HALF_LIMIT**2):
            remedy = "Give --dtype uint32, or save" if self.dtype.itemsize == 2 else "Save"
            raise UserError(
                f"{self.path} is not {self.dtype.name}: every second token would be {upper} or less, so its tokens "
                f"are wider. {remedy} 64-bit tokens as .npy, which states their type."
            )


def holds_other_data(path: Path) -> bool:
    """Tells whether a file's header says that it holds something else, such as embeddings."""
    start = first_bytes(path)
    if not start.startswith(np.lib.format.MAGIC_PREFIX):
        return _magic_number(start) == _LLMC_QUESTIONS or start.startswith(b"PK\x03\x04")  # PyTorch writes zip files.
    return _map_npy(path).dtype.kind not in "iu"


def _magic_number(start: bytes) -> int:
    return int.from_bytes(start[:4], "little")


def _map_npy(path: Path) -> np.memmap:
    try:
        return np.load(path, mmap_mode="r", allow_pickle=False)
    except Exception as error:  # Its parser of headers raises errors of many kinds.
        raise UserError(f"{path} cannot be read as an array of tokens: {error!s:.200}") from None


def _npy_layout(path: Path) -> tuple[np.dtype, int, int]:
    array = _map_npy(path)
    if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
        raise UserError(f"{path} must hold integers, row by row. Save `numpy.ravel` of its tokens.")
    return array.dtype, array.offset, array.size


def _llmc_layout(path: Path, start: bytes) -> tuple[np.dtype, int, int]:
    if len(start) < _LLMC_HEADER_BYTES:
        raise UserError(f"{path} is truncated or damaged: it ends within its llm.c header.")
    magic, version, count = np.frombuffer(start, "<u4", count=3).tolist()
    if (magic, version) not in _LLMC_DTYPES:
        raise UserError(f"{path} is an llm.c file of an unknown version, {version}. Save its tokens as .npy.")
    return np.dtype(_LLMC_DTYPES[magic, version]), _LLMC_HEADER_BYTES, count


def _flat_layout(path: Path, start: bytes, size: int, flat_dtype: str | None) -> tuple[np.dtype, int, int]:
    # Two letters make a valid id in most vocabularies, and WikiText calls its text files `.tokens`.
    is_text = b" " in start and "".join(start.decode(errors="surrogateescape")[:-3].split()).isprintable()
    if is_text and len(start) >= 2 * _LEAST_EVIDENCE:
        raise UserError(f"{path} holds text and not tokens. Prepare it without --dtype and --vocab-size.")
    if flat_dtype is None:
        raise UserError(f"{path} does not say how wide its tokens are. Give --dtype uint16 or --dtype uint32.")
    dtype = np.dtype(flat_dtype).newbyteorder("<")
    if size == 0 or size % dtype.itemsize != 0:
        raise UserError(f"{path} is empty, truncated, or not {flat_dtype}.")
    return dtype, 0, size // dtype.itemsize
