import json
import uuid

import pytest

from attnres_jax.base.errors import UserError
from attnres_jax.base.paths import locate
from attnres_jax.records import outputs
from attnres_jax.records.outputs import write_outputs


@pytest.fixture(params=["disk", "bucket"])
def folder(request, tmp_path):
    folder = tmp_path / "out" if request.param == "disk" else locate(f"memory://bucket/{uuid.uuid4().hex}")
    write_outputs(folder, {"a.csv": b"a", "b.tex": b"b", "c.pdf": None})
    return folder


def content(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file() and path.name[0] != "."}


def test_our_files_are_replaced_or_removed_and_the_users_stay(folder):
    (folder / "c.pdf").write_bytes(b"mine")
    write_outputs(folder, {"a.csv": b"new", "c.pdf": None})
    assert content(folder) == {"a.csv": b"new", "c.pdf": b"mine"}
    assert not (folder / "replaced").exists()


def test_a_users_file_in_the_way_stops_everything(folder):
    (folder / "c.pdf").write_bytes(b"mine")
    before = content(folder)
    with pytest.raises(UserError, match=r"c\.pdf is in the way"):
        write_outputs(folder, {"a.csv": b"new", "c.pdf": b"ours"})
    assert content(folder) == before


def test_every_edit_of_our_files_is_kept(folder, capsys):
    for number, files in (("1", {"b.tex": b"new"}), ("2", {})):
        (folder / "b.tex").write_text(f"edit {number}")
        write_outputs(folder, files)
        assert content(folder) == files
        assert content(folder / "replaced" / number) == {"b.tex": f"edit {number}".encode()}
        assert f"kept in {folder / 'replaced' / number}: b.tex" in capsys.readouterr().err


def test_an_interrupted_write_leaves_files_that_are_still_known_as_ours(folder, monkeypatch):
    def write_one(path, data):
        if path.name == "b.tex":
            raise KeyboardInterrupt
        path.write_bytes(data)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(outputs, "write_bytes", write_one)
        write_outputs(folder, {"a.csv": b"2", "d.csv": b"2", "b.tex": b"2"})
    write_outputs(folder, {"a.csv": b"3"})
    assert content(folder) == {"a.csv": b"3"} and not (folder / "replaced").exists()


def test_a_list_that_names_a_file_elsewhere_does_not_reach_it(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "mine").write_text("mine")
    (tmp_path / "out/.written.json").write_text(json.dumps({"format": 1, "files": {"../mine": []}}))
    write_outputs(tmp_path / "out", {})
    assert (tmp_path / "mine").read_text() == "mine"
