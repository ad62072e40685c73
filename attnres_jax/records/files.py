"""The base of every stored record, and how records are written, read and checked."""

import json
import uuid
from pathlib import Path
from typing import Any, ClassVar, Self

import pydantic

from attnres_jax.base.errors import UserError
from attnres_jax.base.paths import PARTIAL_SUFFIX, write_text

# The version of every stored file. Raise it only together with a migration and a new sample in tests/samples.
FORMAT = 1
LOCK = ".lock"
# These may lie in a folder that still counts as empty.
_LITTER = (LOCK, ".DS_Store", "lost+found")


class Record(pydantic.BaseModel):
    """A typed part of a stored file or of a command's JSON output.

    Keys that it does not know are ignored, so that a later version may add some. A field that was never set is not
    written, so that adding an optional field changes no file.
    """

    model_config = pydantic.ConfigDict(extra="ignore", frozen=True, defer_build=True)

    def to_json(self) -> dict[str, Any]:
        """Returns the record as plain values, ready for `json.dumps`."""
        return self.model_dump(mode="json", exclude_unset=True)


class VersionedRecord(Record):
    """A record that is stored together with the version of its format."""

    def to_stored_json(self) -> dict[str, Any]:
        """Returns the record as plain values, with `format` as its first key."""
        return {"format": FORMAT, **self.to_json()}

    @classmethod
    def from_stored_json(cls, values: Any, source: object) -> Self:
        """Checks the version and the fields of what was read from `source`.

        Raises:
            UserError: The version is newer than ours, or a field is missing or of the wrong type.
        """
        check_format(values, source)
        fields = {key: value for key, value in values.items() if key != "format"}
        try:
            return cls.model_validate(fields)
        except pydantic.ValidationError as error:
            fault = error.errors()[0]
            key = ".".join(str(part) for part in fault["loc"])
            cause = f"{key}: {fault['msg']}" if key else fault["msg"]
            raise _damaged(source, cause) from None


class StoredRecord(VersionedRecord):
    """A record that is a JSON file of its own, with a fixed name in its folder."""

    FILE: ClassVar[str]

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """Returns the record that `folder` holds, or None if it has no such file."""
        path = folder / cls.FILE
        values = _read_json(path)
        return None if values is None else cls.from_stored_json(values, path)

    def write(self, folder: Path) -> None:
        """Replaces the record's file in `folder` in one step."""
        text = json.dumps(self.to_stored_json(), indent=2, allow_nan=False)
        write_text(folder / self.FILE, text + "\n")

    @classmethod
    def claim(cls, folder: Path) -> None:
        """Makes sure that `folder` can be written to, and that it is empty or already holds such a record.

        This is what keeps a mistyped `--out` from overwriting somebody's files.
        """
        # The folder is listed before its record is read, since another driver writes the record before all else.
        names = _list_writable_folder(folder)
        if _read_json(folder / cls.FILE) is not None:
            return
        others = sorted(name for name in names if name not in _LITTER and not name.endswith(PARTIAL_SUFFIX))
        if others:
            raise UserError(f"{folder} holds something else ({', '.join(others[:3])}). Choose a new or empty folder.")


def check_format(values: Any, source: object) -> None:
    """Refuses values that have no format version, or a newer one than this program knows."""
    version = values.get("format") if isinstance(values, dict) else None
    if not isinstance(version, int):
        raise UserError(f"{source} was not written by attnres: it has no format version.")
    if version > FORMAT:
        raise UserError(f"{source} has format {version}; this version reads up to {FORMAT}. Upgrade attnres.")


def _read_json(path: Path) -> dict[str, Any] | None:
    """Returns the content of one of our JSON files, or None if there is no such file."""
    try:
        values = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValueError as error:
        raise _damaged(path, str(error)) from None
    check_format(values, path)
    return values


def _damaged(source: object, cause: str) -> UserError:
    return UserError(f"{source} is damaged ({cause}). Restore it or delete it.")


def _list_writable_folder(folder: Path) -> list[str]:
    """Makes `folder` if need be, proves that it can be written to, and returns the names in it."""
    probe = folder / f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        probe.write_bytes(b"")
        names = [path.name for path in folder.iterdir()]
        probe.unlink()
    except FileExistsError:
        raise UserError(f"{folder} is a file. --out needs a folder.") from None
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror or error}.") from None
    return names
