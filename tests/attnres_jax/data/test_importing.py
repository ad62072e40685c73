import io
import os

import numpy as np
import pytest

from attnres_jax.data.prepare import prepare
from attnres_jax.data.sources import token_files
from tests.attnres_jax.data.stores import json_lines, refused, texts, write

VOCAB = 50_257
A, B, C = np.random.default_rng(0).integers(VOCAB - 1, size=(3, 300)).tolist()


def flat(tokens, dtype="<u2"):
    return np.array(tokens, dtype).tobytes()


def npy(tokens, dtype="<u2"):
    output = io.BytesIO()
    np.save(output, np.asarray(tokens, dtype))
    return output.getvalue()


def llmc(tokens, magic=20240520, version=1, dtype="<u2"):
    return flat([magic, version, len(tokens), *[0] * 253], "<i4") + flat(tokens, dtype)


def splits(tmp_path, files, by_hand=False, **options):
    source = write(tmp_path / "in", files)
    sources = [source / name for name in files] if by_hand else [source]
    store = prepare(sources, tmp_path / "store", **{"vocab_size": VOCAB, **options})
    assert {name: (source / name).read_bytes() for name in files} == files
    return store.tokens("train").tolist(), store.tokens("validation").tolist()


def test_a_nanogpt_folder_is_linked(tmp_path):
    beside = {"input.txt": b"First Citizen:\n", "meta.pkl": b"\x80\x04", "prepare.py": b"pass", "readme.md": b"Hi"}
    assert splits(tmp_path, {"train.bin": flat(A), "val.bin": flat(B), **beside}, dtype="uint16") == (A, B)
    assert os.path.samefile(tmp_path / "store/validation.bin", tmp_path / "in/val.bin")


def test_splits_come_from_names_and_test_data_is_never_trained_on(tmp_path):
    files = {"test.bin": flat(B), "train.bin": flat(A)}
    assert splits(tmp_path / "two", files, dtype="uint16") == (A, B)
    assert splits(tmp_path / "three", files | {"valid.bin": flat(C)}, dtype="uint16") == (A, C)


@pytest.mark.parametrize(
    ("first", "second", "is_swapped"),
    [
        ("b.bin", "a.bin", False),
        ("b.dat", "a", False),
        ("train.bin", "other.bin", False),
        ("other.bin", "test.bin", False),
        ("test.bin", "train.bin", True),
        ("val.bin", "other.bin", True),
        ("other.bin", "train.bin", True),
    ],
)
def test_two_files_by_hand_keep_their_order_unless_their_names_contradict_it(tmp_path, first, second, is_swapped):
    found = splits(tmp_path, {first: flat(A), second: flat(B)}, by_hand=True, dtype="uint16")
    assert found == ((B, A) if is_swapped else (A, B))


@pytest.mark.parametrize(("stem", "count", "by_hand"), [("train", 2, True), ("train", 3, False), ("shard", 2, False)])
def test_every_shard_gives_its_share_to_validation(tmp_path, monkeypatch, stem, count, by_hand):
    monkeypatch.setattr(token_files, "_TOKENS_AT_A_TIME", 999)
    shards = np.arange(count * 10_000).reshape(count, -1)
    files = {f"{stem}_{number:03}.bin": flat(tokens) for number, tokens in enumerate(shards)}
    train, validation = splits(tmp_path, files, by_hand, dtype="uint16", validation_share=0.1)
    assert sorted(train + validation) == shards.ravel().tolist()
    assert np.bincount(np.array(validation) // 10_000) == pytest.approx([1000] * count, abs=128)


@pytest.mark.parametrize("options", [{}, {"dtype": "uint16"}])
@pytest.mark.parametrize("header", [(20240520, 1, "<u2"), (20240801, 7, "<u4")])
def test_an_llmc_folder_gives_the_tokens_without_the_headers(tmp_path, header, options):
    files = {
        "fineweb_val_000000.bin": llmc(C, *header),
        "fineweb_train_000001.bin": llmc(A, *header),
        "fineweb_train_000002.bin": llmc(B, *header),
        "hellaswag_val.bin": llmc([1, 2], magic=20240522),
        "fineweb.txt": b"The text that they were made of.",
    }
    assert splits(tmp_path, files, **options) == (A + B, C)


@pytest.mark.parametrize("dtype", ["u1", "i1", "<i2", "<u2", ">u2", "<i4", "<u4", "<i8", ">u8"])
def test_npy_of_any_integer_type_and_in_rows(tmp_path, dtype):
    size = min(np.iinfo(dtype).max, VOCAB)
    train, validation = ([token % size for token in tokens] for tokens in (A, B))
    files = {"train.npy": npy(np.reshape(train, (3, 100)), dtype), "val.npy": npy(validation, dtype)}
    assert splits(tmp_path, files | {"embeddings.npy": npy([0.5], "f4")}, vocab_size=size) == (train, validation)


def test_bytes_need_no_room_for_the_separator(tmp_path):
    files = {"train.npy": npy([255, 3], "u1"), "val.npy": npy([7], "u1")}
    assert splits(tmp_path, files, vocab_size=None, tokenizer="bytes") == ([255, 3], [7])


def test_ids_beyond_16_bits_survive(tmp_path):
    files = {"train.npy": npy([128_000, 3], "i8"), "val.npy": npy([65_536], "i8")}
    assert splits(tmp_path, files, vocab_size=128_256) == ([128_000, 3], [65_536])


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (flat(A, "<u4"), {"dtype": "uint16"}, "Give --dtype uint32"),
        (flat([*A, 70_000], "<u4"), {"dtype": "uint16"}, "Give --dtype uint32"),
        (flat(A, "<i8"), {"dtype": "uint32"}, "Save 64-bit tokens as .npy"),
        (flat(A), {"dtype": "uint32"}, "beyond a vocabulary of 50257. Check --dtype"),
        (flat(A), {"dtype": "uint16", "vocab_size": 128_256}, "does not fit into uint16"),
        (npy(A), {"vocab_size": 90_000}, "90,000 does not fit into uint16"),
        (llmc(A), {"vocab_size": 90_000}, "90,000 does not fit into uint16"),
        (npy([1, 2], "u1"), {}, "50,257 does not fit into uint8"),
        (flat(A), {}, "Give --dtype uint16 or --dtype uint32"),
        (flat(A)[:-1], {"dtype": "uint16"}, "truncated"),
        (b" = Valkyria Chronicles III = \n" * 10, {"dtype": "uint16"}, "holds text and not tokens"),
        (llmc(A)[:-2], {}, "truncated or damaged"),
        (llmc(A, version=9), {}, "unknown version"),
        (llmc([*A, VOCAB]), {}, "holds the token 50257"),
        (npy([*A, -100], "i8"), {}, "holds the token -100"),
        (npy(A)[:-2], {}, "cannot be read as an array"),
        (npy(np.reshape(A, (3, 100)).T), {}, "row by row"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_tokens_that_cannot_be_right_are_refused(tmp_path, content, options, message):
    with refused(message):
        splits(tmp_path, {"train.bin": content, "val.npy": npy(B)}, **options)
    assert not list((tmp_path / "store").glob("*.*[nc]"))


def test_tokens_beside_documents_are_refused_until_one_kind_is_chosen(tmp_path):
    files = {"a.jsonl": json_lines(texts("a")), "train.npy": npy(A), "val.npy": npy(B)}
    with refused("Leave one kind out with --exclude"):
        splits(tmp_path, files, vocab_size=None, tokenizer="bytes")
    assert splits(tmp_path, files) == (A, B)


def test_documents_that_both_splits_have_are_counted_with_the_separator_in_front(tmp_path, capsys):
    end = VOCAB - 1
    files = {"train.bin": llmc([end, *A, end, *B]), "val.bin": llmc([end, *C, end, *A[:-1], end, *B])}
    splits(tmp_path, files, separator=str(end))
    assert "1 of the 3 validation documents" in capsys.readouterr().err
