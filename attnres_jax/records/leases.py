"""Leases, which keep two processes from writing to one folder, on any disk or object store.

A folder has numbered leases: `.lock.1`, `.lock.2` and so on. Only the last counts, and its holder keeps renewing it.
Once it has run out, whoever creates the next one has the folder. Storage need only let one of them create that file.
`flock` would not do, since many shared file systems keep it local to each node.

No lease is ever deleted, or a process that looked long ago could create it again beside a later one.
"""

import contextlib
import os
import re
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import psutil

from attnres_jax.base.messages import note
from attnres_jax.base.paths import fenced_by, is_remote, replace_file
from attnres_jax.records.files import LOCK, CheckedRecord, DamagedRecordError, Record

LEASE_SECONDS = 120.0
_RENEWALS_PER_LEASE = 6
# A holder counts on only this share of its lease. The rest allows for slow writes and for clocks that disagree.
_SAFE_SHARE = 0.5
_SECONDS_BETWEEN_TRIES = 0.5
# The system gives the time of its boot in whole seconds.
_SECONDS_OF_ROUNDING = 2.0
_NAME = re.compile(rf"{re.escape(LOCK)}(?:\.([1-9][0-9]*))?")


class HolderProcess(Record):
    """Enough of a process for others on its host to see that it has died."""

    scope: str
    """What a pid is unique in. It differs between hosts, boots and containers."""

    pid: int

    started: float
    """The seconds from the boot to its start, which tell it from a later process with its pid."""

    @classmethod
    def current(cls) -> Self:
        return cls(scope=_pid_scope(), pid=os.getpid(), started=_start_since_boot(psutil.Process()))

    def has_died(self) -> bool:
        """Tells whether it is known to have died, which it never is outside its scope."""
        if self.scope != _pid_scope():
            return False
        try:
            process = psutil.Process(self.pid)
            # A process shows as a zombie as soon as its first thread has ended, while others may still be writing.
            is_zombie = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
            return is_zombie or abs(_start_since_boot(process) - self.started) > _SECONDS_OF_ROUNDING
        except psutil.NoSuchProcess:
            return True
        except psutil.AccessDenied:
            return False


class Lease(CheckedRecord):
    """The content of a lease's file."""

    owner: str
    """A random name that the holder gave itself."""

    until: float
    """When it runs out unless it is renewed, in seconds since 1970."""

    process: HolderProcess | None = None
    """With it, the lease also ends when its holder dies, for those who can see that."""


@contextlib.contextmanager
def hold(folder: Path, reservation: str | None = None) -> Iterator[bool]:
    """Holds `folder` for a `with` block. It gives False, without waiting, if the folder is held already.

    If the process is frozen or cut off for so long that another takes over, it exits before its next write.

    Args:
        folder: The folder.
        reservation: What `reserve` gave another process, whose lease this one may take over.
    """
    holder = _Holder(folder)
    if not holder.take(reservation):
        yield False
        return

    is_ending = threading.Event()
    renewer = threading.Thread(target=holder.keep_renewing, args=(is_ending,), daemon=True)
    renewer.start()
    try:
        with fenced_by(holder.make_sure):
            yield True
    finally:
        is_ending.set()
        renewer.join()
        holder.release()


@contextlib.contextmanager
def wait_for(folder: Path) -> Iterator[None]:
    """Holds `folder` for a `with` block, as soon as it is free."""
    while True:
        with hold(folder) as is_ours:
            if is_ours:
                yield
                return
        time.sleep(_SECONDS_BETWEEN_TRIES)


def reserve(folder: Path) -> str | None:
    """Takes a lease that is never renewed, for a process that has yet to start. Returns None if `folder` is held."""
    holder = _Holder(folder)
    return holder.owner if holder.take() else None


def cancel(folder: Path, reservation: str) -> None:
    """Ends a reservation, unless it has been taken over."""
    last = _last_number(folder)
    if _owner_of(folder, last) == reservation:
        replace_file(_path(folder, last), Lease(owner=reservation, until=0).to_text().encode())


def create_first(folder: Path) -> bool:
    """Tries to create the first lease without looking, as one does who has lost a race. It tests the storage."""
    return _Holder(folder)._create(1)


def is_held(folder: Path) -> bool:
    """Tells whether a process holds `folder`. It writes nothing, so it works on a read-only folder."""
    return _is_running(folder, _last_number(folder))


class _Holder:
    """One hold on a folder, from its first lease to its release."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.owner = uuid.uuid4().hex
        self._process = HolderProcess.current()
        self._number = 0
        self._renewed = 0.0
        self._renewing = threading.Lock()

    def take(self, reservation: str | None = None) -> bool:
        last = _last_number(self._folder)
        is_reserved = reservation is not None and _owner_of(self._folder, last) == reservation
        return (is_reserved or not _is_running(self._folder, last)) and self._create(last + 1)

    def make_sure(self) -> None:
        """Returns only if the folder is still ours. While renewals succeed, that takes no look at the storage."""
        if not self._is_safe():
            self._renew()

    def keep_renewing(self, is_ending: threading.Event) -> None:
        while not is_ending.wait(LEASE_SECONDS / _RENEWALS_PER_LEASE):
            # There are more tries before it runs out. A store's client has errors of its own, such as gcsfs's.
            with contextlib.suppress(Exception):
                self._renew()

    def release(self) -> None:
        with contextlib.suppress(Exception):  # Then it runs out by itself.
            if self._is_safe() and self._is_ours(self._number):
                replace_file(_path(self._folder, self._number), self._content(until=0))

    def _is_safe(self) -> bool:
        return time.time() < self._renewed + _SAFE_SHARE * LEASE_SECONDS

    def _renew(self) -> None:
        with self._renewing:
            now = time.time()
            if not self._is_ours(self._number):
                self._give_way()
            elif not self._is_safe():
                # Others may be taking over at this moment. Only the race for the next number settles who has it.
                if not self._create(self._number + 1):
                    self._give_way()
            elif _path(self._folder, self._number + 1).exists():
                self._give_way()
            else:
                replace_file(_path(self._folder, self._number), self._content(until=now + LEASE_SECONDS))
                self._renewed = now

    def _create(self, number: int) -> bool:
        now = time.time()
        try:
            _create_file(_path(self._folder, number), self._content(until=now + LEASE_SECONDS))
        except FileExistsError:
            # A store's client repeats a request whose answer was lost, and then meets its own object.
            if _owner_of(self._folder, number) != self.owner:
                return False
        self._number = number
        self._renewed = now
        return True

    def _is_ours(self, number: int) -> bool:
        """It is not if the folder was deleted, whether or not somebody has begun it anew."""
        path = _path(self._folder, number)
        lease = _read_if_intact(path)
        return path.exists() if lease is None else lease.owner == self.owner

    def _give_way(self) -> None:
        """An exception would run handlers that save and tidy up, and any write could spoil the successor's."""
        try:
            note(f"This process has lost its lease on {self._folder}, and ends so that another can work there.")
        finally:
            os._exit(os.EX_TEMPFAIL)

    def _content(self, until: float) -> bytes:
        return Lease(owner=self.owner, until=until, process=self._process).to_text().encode()


def _create_file(path: Any, content: bytes) -> None:
    """Of all that try, one succeeds and the others get a `FileExistsError`. A remote path has `fs` and `path`."""
    if is_remote(path):
        path.fs.pipe_file(path.path, content, mode="create")
        return
    file = path.open("xb")
    try:
        with file:
            file.write(content)
    except OSError:
        os.utime(path, (0, 0))  # On a full disk it stays empty, and must not pass for one that is being written.
        raise


def _is_running(folder: Path, number: int) -> bool:
    if number < 0:
        return False
    path = _path(folder, number)
    if number > 0 and not is_remote(folder):
        # On a disk a new lease is empty for an instant. This comes before the reading, which could miss it otherwise.
        with contextlib.suppress(FileNotFoundError):
            status = path.stat()
            if status.st_size == 0:
                return status.st_mtime + LEASE_SECONDS > time.time()
    lease = _read_if_intact(path)
    if lease is None or lease.until <= time.time():
        return False
    return lease.process is None or not lease.process.has_died()


def _owner_of(folder: Path, number: int) -> str | None:
    lease = _read_if_intact(_path(folder, number))
    return None if lease is None else lease.owner


def _read_if_intact(path: Path) -> Lease | None:
    try:
        return Lease.read_file(path)
    except DamagedRecordError:
        return None  # A living holder soon writes a sound one.


def _last_number(folder: Path) -> int:
    """Number 0 is plain `.lock`. Disks begin with 1, as stored folders have an empty `.lock` that means nothing."""
    try:
        matches = [_NAME.fullmatch(path.name) for path in folder.iterdir()]
    except (FileNotFoundError, NotADirectoryError):
        matches = []
    return max((int(match[1] or 0) for match in matches if match), default=-1 if is_remote(folder) else 0)


def _path(folder: Path, number: int) -> Path:
    return folder / (f"{LOCK}.{number}" if number else LOCK)


def _pid_scope() -> str:
    """The user is a part of it, since a host may hide the processes of others."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        container = os.readlink("/proc/self/ns/pid")
    except OSError:  # This is not Linux.
        boot = str(psutil.boot_time())
        container = ""
    return f"{socket.gethostname()} {boot} {container} {os.getuid()}"


def _start_since_boot(process: psutil.Process) -> float:
    """Unlike the time of day at its start, this stays when the clock is set."""
    boot_time = psutil.boot_time()
    return process.create_time() - boot_time
