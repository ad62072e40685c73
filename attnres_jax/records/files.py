"""The base of every stored record, and how records are written, read and checked."""

import functools
import hashlib
import json
import uuid
from pathlib import Path
from typing import Any, ClassVar, Self

import pydantic

from attnres_jax.base.buckets import naming_refusals
from attnres_jax.base.errors import UserError
from attnres_jax.base.messages import warn
from attnres_jax.base.paths import PARTIAL_SUFFIX, make_folder, write_text

# The version of every stored file. Raise it only together with a migration and a new sample in tests/samples.
FORMAT = 1
LOCK = ".lock"
CHECKSUM = "checksum"
WRITTEN = ".written.json"
# Where launched workers keep their compiled programs.
COMPILED = ".compiled"
_LITTER = (".DS_Store", "lost+found", WRITTEN, COMPILED)


class DamagedRecordError(UserError):
    """A file has the name of one of our records, but not the content that was written."""

    def __init__(self, path: object, cause: str) -> None:
        self.path = path
        self.cause = cause
        self.finding = f"{path} is damaged ({cause})."
        super().__init__(f"{self.finding} Restore it or delete it.")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path, self.cause)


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
            DamagedRecordError: The checksum is wrong, or a field is missing or of the wrong type.
            UserError: The version is newer than ours.
        """
        _check_envelope(values, source)
        fields = {key: value for key, value in values.items() if key not in ("format", CHECKSUM)}
        try:
            return cls.model_validate(fields)
        except pydantic.ValidationError as error:
            fault = error.errors()[0]
            key = ".".join(str(part) for part in fault["loc"])
            cause = f"{key}: {fault['msg']}" if key else fault["msg"]
            raise DamagedRecordError(source, cause) from None


class StoredRecord(VersionedRecord):
    """A record that is a JSON file of its own, with a fixed name in its folder."""

    FILE: ClassVar[str]

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """Returns the record that `folder` holds, or None if it has no such file."""
        return cls.read_file(folder / cls.FILE)

    @classmethod
    def read_file(cls, path: Path) -> Self | None:
        """Is like `read`, for a file of any name."""
        values = _read_json(path)
        return None if values is None else cls.from_stored_json(values, path)

    @classmethod
    def read_if_intact(cls, folder: Path) -> Self | None:
        """Is like `read`, but takes a damaged file for a missing one, and names it in a warning."""
        try:
            return cls.read(folder)
        except DamagedRecordError as error:
            _warn_once(error.finding)
            return None

    def write(self, folder: Path) -> None:
        """Replaces the record's file in `folder` in one step."""
        write_text(folder / self.FILE, self.to_text())

    def to_text(self) -> str:
        return json.dumps(self.to_stored_json(), indent=2, allow_nan=False) + "\n"

    @classmethod
    def claim(cls, folder: Path) -> None:
        """Makes sure that `folder` can be written to, and that it is empty or already holds such a record.

        This is what keeps a mistyped `--out` from overwriting somebody's files.
        """
        # The folder is listed before its record is read, since another driver writes the record before all else.
        others = contents_of_writable_folder(folder)
        values = _read_json(folder / cls.FILE)
        if values is not None:
            _check_envelope(values, folder / cls.FILE)
            return
        if others:
            raise UserError(f"{folder} holds something else ({', '.join(others[:3])}). Choose a new or empty folder.")


class CheckedRecord(StoredRecord):
    """A stored record with a checksum, since a flipped bit can turn one valid number into another.

    A stored file may have no checksum, and is then read unchecked.
    """

    def to_stored_json(self) -> dict[str, Any]:
        """Returns the record as plain values, with `format` as its first key and `checksum` as its last."""
        return with_checksum(super().to_stored_json())


def with_checksum(values: dict[str, Any]) -> dict[str, Any]:
    """Adds the key by which `from_stored_json` notices a change to these values."""
    return values | {CHECKSUM: _checksum(values)}


def check_format(values: Any, source: object) -> None:
    """Refuses values that have no format version, or a newer one than this program knows."""
    version = values.get("format") if isinstance(values, dict) else None
    if not isinstance(version, int):
        raise DamagedRecordError(source, "it has no format version, so it may not have been written by attnres")
    if version > FORMAT:
        raise UserError(f"{source} has format {version}; this version reads up to {FORMAT}. Upgrade attnres.")


def is_litter(name: str) -> bool:
    """Tells whether a folder that holds only files of this name counts as empty."""
    return name in _LITTER or name.startswith(LOCK) or name.endswith(PARTIAL_SUFFIX)


def _read_json(path: Path) -> dict[str, Any] | None:
    """Returns the content of one of our JSON files, or None if there is no such file."""
    try:
        values = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, RecursionError) as error:
        raise DamagedRecordError(path, str(error)) from None
    if not isinstance(values, dict):
        raise DamagedRecordError(path, "it holds no JSON object")
    return values


def _check_envelope(values: Any, source: object) -> None:
    """The checksum comes first, so that a damaged version is not taken for a newer one."""
    if isinstance(values, dict) and CHECKSUM in values and values[CHECKSUM] != _checksum(values):
        advice = f"if you edited it on purpose, remove its key '{CHECKSUM}'"
        raise DamagedRecordError(source, f"it does not match its checksum; {advice}")
    check_format(values, source)


def _checksum(values: dict[str, Any]) -> str:
    """Hashes the values and not the file's bytes, so that line endings and indentation may change."""
    content = {key: value for key, value in values.items() if key != CHECKSUM}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


@functools.cache  # A sweep looks at one file many times.
def _warn_once(finding: str) -> None:
    warn(f"{finding} It counts as missing.")


def contents_of_writable_folder(folder: Path) -> list[str]:
    """Is like `list_writable_folder`, but leaves out locks and what a file manager or a killed write left behind."""
    return sorted(name for name in list_writable_folder(folder) if not is_litter(name))


def list_writable_folder(folder: Path) -> list[str]:
    """Makes `folder` if need be, proves that it can be written to, and returns the names in it."""
    probe = folder / f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}"
    try:
        make_folder(folder)
        with naming_refusals(folder):
            write_text(probe, "")
        names = [path.name for path in folder.iterdir()]
        probe.unlink()
    except FileExistsError:
        raise UserError(f"{folder} is a file. --out needs a folder.") from None
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror or error}.") from None
    return names
