"""The record of a token store."""

import re
from typing import ClassVar, Literal, Self

import numpy as np
import pydantic

from attnres_jax.records.files import CheckedRecord, Record

type Split = Literal["train", "validation"]
SPLITS: tuple[Split, ...] = ("train", "validation")


class Vocabulary(Record):
    """What a store's token ids stand for."""

    name: str
    """`bytes`, the name or path of a Hugging Face tokenizer, or `unknown` for token files that came without one."""

    size: int
    """One more than the largest id."""

    separator: int | None
    """The id that ends each document, if it is known."""

    fingerprint: str
    """A hash of what the tokenizer does, by which a changed one is noticed."""

    dtype: Literal["uint16", "uint32"]
    """The type of one token on disk."""

    @property
    def numpy_dtype(self) -> np.dtype:
        """The type of one token on disk, which is little-endian on every machine."""
        return np.dtype(self.dtype).newbyteorder("<")


class StoreManifest(CheckedRecord):
    """It describes the token files beside it. It is written last, so half a store never opens."""

    FILE: ClassVar[str] = "store.json"

    vocabulary: Vocabulary

    tokens: dict[Split, int]
    """The number of tokens in each split."""

    sha256: dict[Split, str]
    """The hash of each split's file, from which the runs' fingerprints follow."""

    @pydantic.model_validator(mode="after")
    def _check_splits(self) -> Self:
        for split in SPLITS:
            if split not in self.tokens or split not in self.sha256:
                raise ValueError(f"the {split} split is missing")
            if not re.fullmatch("[0-9a-f]{64}", self.sha256[split]):
                raise ValueError(f"the sha256 of the {split} split is not a hash")
        return self
