"""Damage to a store gives the right tokens or a message that names the file, and never other tokens."""

import json
import shutil

import numpy as np
import pytest

from attnres_jax.base.errors import UserError
from attnres_jax.data import checksums
from attnres_jax.data.corpus import open_corpus
from attnres_jax.data.prepare import prepare
from attnres_jax.data.store import TokenStore
from attnres_jax.records.store import SPLITS
from tests.attnres_jax.data.stores import counting_store, flip_bit, json_lines, refused, texts, write

FILES = ["train.bin", "validation.bin", "train.crc", "validation.crc", "store.json"]
DAMAGE = {
    "flip": lambda path: flip_bit(path, path.stat().st_size // 2),
    "truncate": lambda path: path.write_bytes(path.read_bytes()[:-4]),
    "delete": lambda path: path.unlink(),
}
open_anew = open_corpus.__wrapped__


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNRES_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def source(tmp_path):
    return write(tmp_path / "in", {f"{split}.jsonl": json_lines(texts(split)) for split in SPLITS})


def content(store):
    """All that a run takes from a store."""
    tokens = [np.concatenate(list(store.stream(split))).tolist() for split in SPLITS]
    return tokens, store.vocabulary.size, store.vocabulary.fingerprint, store.digests


def as_the_first_release_made_it(folder):
    for path in folder.glob("*.crc"):
        path.unlink()
    for path in folder.glob("*.json"):
        values = json.loads(path.read_text())
        newer = ("checksum", "splits", "tally", "tally_at_file_start")
        path.write_text(json.dumps({key: value for key, value in values.items() if key not in newer}))


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", FILES)
def test_a_damaged_file_is_named_and_the_same_command_rebuilds_it(tmp_path, source, name, damage):
    folder = tmp_path / "store"
    sound = content(prepare([source], folder))
    DAMAGE[damage](folder / name)
    if name.endswith(".crc"):
        assert content(open_anew(str(folder))) == sound
    else:
        with refused(str(folder / name)):
            open_anew(str(folder))
    assert content(prepare([source], folder)) == sound


@pytest.mark.parametrize("damage", DAMAGE)
def test_runs_do_without_the_record_of_the_preparation(tmp_path, source, damage):
    sound = content(prepare([source], tmp_path / "store"))
    DAMAGE[damage](tmp_path / "store/prepare.json")
    assert content(open_anew(str(tmp_path / "store"))) == sound
    with refused("prepare.json"):
        prepare([source], tmp_path / "store")


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", FILES)
def test_a_store_in_the_cache_is_rebuilt_even_while_it_is_open(source, name, damage):
    store = open_anew(str(source))
    sound = content(store)
    DAMAGE[damage](store.folder / name)
    assert content(open_anew(str(source))) == sound
    shutil.rmtree(store.folder) if name.endswith(".crc") else DAMAGE[damage](store.folder / name)
    assert content(store) == sound


def test_the_built_in_corpus_is_rebuilt():
    store = open_anew("stdlib")
    start = np.array([1_000_000])
    sound = store.read("train", start, 8)
    flip_bit(store.folder / "train.bin", 2_000_002)
    np.testing.assert_array_equal(open_anew("stdlib").read("train", start, 8), sound)


@pytest.mark.parametrize("is_old", [False, True])
def test_no_flipped_bit_in_the_manifest_changes_a_run(tmp_path, source, is_old):
    folder = tmp_path / "store"
    sound = content(prepare([source], folder))
    if is_old:
        as_the_first_release_made_it(folder)
    manifest = folder / "store.json"
    for position in range(manifest.stat().st_size):
        flip_bit(manifest, position, position % 2)
        try:
            assert content(TokenStore.open(folder)) == sound
        except UserError as error:
            assert "store.json" in str(error)
        flip_bit(manifest, position, position % 2)


def test_damage_that_the_spot_check_misses_is_found_when_it_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "SPOT_CHECKS", 0)
    counting_store(tmp_path, windows=12_000)
    flip_bit(tmp_path / "train.bin", 2 * 20_000)
    store = TokenStore.open(tmp_path)
    # These rows straddle two blocks, and end the short last one.
    assert store.read("train", np.array([8190, 47_997]), 4).tolist() == [[*range(8190, 8194)], [*range(47_997, 48_001)]]
    with refused("train.bin has changed"):
        store.read("train", np.array([0, 19_998]), 4)
    with refused("train.bin has changed"):
        prepare([tmp_path], tmp_path)


@pytest.mark.parametrize("is_old", [False, True])
def test_linked_files_that_are_rewritten_at_the_same_length_are_refused(tmp_path, is_old):
    files = [tmp_path / "train.bin", tmp_path / "val.bin"]
    for file in files:
        np.arange(100, dtype="<u2").tofile(file)
    before = prepare(files, tmp_path / "store", dtype="uint16", vocab_size=100)
    if is_old:
        as_the_first_release_made_it(tmp_path / "store")
    np.ones(100, dtype="<u2").tofile(files[1])
    with refused(f"{files[1]}, to which"):
        open_anew(str(tmp_path / "store"))
    with refused(f"{files[1]}, to which"):
        before.read("validation", np.array([0]), 4)
    after = prepare(files, tmp_path / "store", dtype="uint16", vocab_size=100)
    assert after.digests["validation"] != before.digests["validation"]


def test_a_store_of_the_first_release_is_hashed_once_and_left_as_it_is(tmp_path, source, monkeypatch):
    folder = tmp_path / "store"
    sound = content(prepare([source], folder))
    as_the_first_release_made_it(folder)
    stored = {path: path.read_bytes() for path in folder.iterdir()}
    assert content(TokenStore.open(folder)) == sound
    with monkeypatch.context() as patch:
        patch.delattr(checksums, "scan")
        assert content(TokenStore.open(folder)) == sound
    assert {path: path.read_bytes() for path in folder.iterdir()} == stored

    assert content(prepare([folder], folder)) == sound
    assert (folder / "train.crc").exists()


def test_a_file_that_prepare_did_not_write_is_never_replaced(tmp_path, source):
    folder = tmp_path / "store"
    sound = content(prepare([source], folder))
    write(folder, {"train.bin": b"my own tokens!", "notes.txt": b"mine"})
    assert content(prepare([source], folder)) == sound
    assert (folder / "train.bin.damaged").read_bytes() == b"my own tokens!"
    assert (folder / "notes.txt").read_bytes() == b"mine"


def test_a_failed_preparation_gives_no_right_to_later_files(tmp_path, source):
    folder = tmp_path / "store"
    good = (source / "validation.jsonl").read_bytes()
    write(source, {"validation.jsonl": b"{"})
    with refused("not valid JSON"):
        prepare([source], folder)
    write(folder, {"validation.bin": b"mine"})
    write(source, {"validation.jsonl": good})
    prepare([source], folder)
    assert {path.name: path.read_bytes() for path in folder.glob("*.damaged*")} == {"validation.bin.damaged": b"mine"}


def test_a_source_that_links_into_the_store_is_refused(tmp_path, source):
    store = prepare([source], tmp_path / "store")
    (tmp_path / "links").mkdir()
    (tmp_path / "links/a.bin").symlink_to(store.folder / "train.bin")
    with refused("--out must not hold a source"):
        prepare([tmp_path / "links"], store.folder, dtype="uint16", tokenizer="bytes")
