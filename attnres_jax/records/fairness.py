"""The fields in which compared runs must agree. A study checks them before it trains, and the analysis afterwards."""

from typing import Literal, get_args

# The fingerprints of the data. Losses on other text, or in other tokens, are on another scale.
DataField = Literal["corpus", "tokenizer", "packing", "eval_set"]
# These may change along the ladder, but not between the variants of one size.
SizeField = Literal["tokens", "schedule", "warmup"]
# What `allow_mismatch` may name.
Mismatch = Literal[DataField, SizeField]

SHARED_BY_ALL: tuple[DataField, ...] = get_args(DataField)
SHARED_BY_SIZE: tuple[SizeField, ...] = get_args(SizeField)
MISMATCHES: tuple[Mismatch, ...] = get_args(Mismatch)
