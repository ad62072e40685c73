"""Whatever a folder holds, it gives a store or a `UserError`.

For a long run with new examples: `ATTNRES_FUZZ=5000 pytest tests/attnres_jax/data/test_any_input.py`.
"""

import gzip
import json
import os
import tempfile
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from attnres_jax.base.errors import UserError
from attnres_jax.data.corpus import open_corpus
from attnres_jax.data.prepare import prepare
from attnres_jax.records.store import SPLITS
from tests.attnres_jax.data.stores import arrow, documents, json_lines, parquet, texts, write
from tests.attnres_jax.data.test_importing import flat, llmc, npy

EXAMPLES = int(os.environ.get("ATTNRES_FUZZ", "0"))
thoroughness = settings(max_examples=EXAMPLES, derandomize=False) if EXAMPLES else settings()

TEXTS = texts("a", 6)
SOUND = {
    ".txt": "\n".join(TEXTS).encode(),
    ".jsonl": json_lines(TEXTS),
    ".json.gz": gzip.compress(json_lines(TEXTS), mtime=0),
    ".json": json.dumps([{"text": text} for text in TEXTS], indent=1).encode(),
    ".csv": b'id,text\n1,"a, b"\n2,c\n',
    ".tsv": b'id\ttext\n1\t"a" b\n2\tc\n',
    ".parquet": parquet(TEXTS),
    ".arrow": arrow(TEXTS),
    ".npy": npy(range(40)),
    ".bin": llmc(range(40)),
    ".dat": flat(range(40)),
}
STEMS = ["train", "val", "test", "a", "b", "train/a", "dev/b", "README", "x-00001-of-00002", "[a]", "\u00e9 \n"]


@st.composite
def damaged_file(draw):
    suffix = draw(st.sampled_from(list(SOUND)))
    content = bytearray(SOUND[suffix])
    for _ in range(draw(st.integers(0, 3))):
        start = draw(st.integers(0, len(content)))
        patch = draw(st.binary(max_size=4))
        content[start : start + draw(st.sampled_from([len(patch), len(patch), 0, len(content)]))] = patch
    suffix = draw(st.sampled_from([suffix] * 30 + [*SOUND, ".zst", ".xz", ".py", ".tfrecord"]))
    return draw(st.sampled_from(STEMS)) + suffix, bytes(content)


OPTIONS = st.sampled_from(
    [{}, {}, {"vocab_size": 50}, {"dtype": "uint16", "tokenizer": "bytes"}, {"dtype": "uint32", "vocab_size": 2**31}]
)
PATTERNS = st.sampled_from([{}, {}, {}, {"train": ["*"]}, {"validation": ["a*"]}, {"exclude": ["[a]*"]}])


@thoroughness
@given(st.lists(damaged_file(), min_size=1, max_size=3), OPTIONS, PATTERNS, st.booleans())
def test_damaged_files_give_a_store_or_a_message(files, options, patterns, by_hand):
    with tempfile.TemporaryDirectory() as scratch:
        source = write(Path(scratch, "in"), dict(files))
        sources = [source / name for name, _ in files] if by_hand else [source]
        for make in (
            lambda: prepare(sources, Path(scratch, "store"), validation_share=0.4, **options, **patterns),
            lambda: open_corpus.__wrapped__(str(sources[0])),
        ):
            try:
                store = make()
            except UserError:
                continue
            assert all(0 <= store.tokens(split).max() < store.vocabulary.size for split in SPLITS)


@thoroughness
@given(st.lists(st.sampled_from([*STEMS, "test/a", "a_test", "test_1"]), min_size=1, unique=True))
def test_no_choice_of_names_trains_on_held_out_records(stems):
    with tempfile.TemporaryDirectory() as scratch:
        source = write(Path(scratch, "in"), {f"{stem}.jsonl": json_lines(texts(f"{stem}:", 8)) for stem in stems})
        try:
            store = prepare([source], Path(scratch, "store"), validation_share=0.3)
        except UserError:
            return
        assert not [text for text in documents(store, "train") if any(word in text for word in ("test", "val", "dev"))]
