"""The locks of a SQLite store, which hold even if its process reads or deletes files beside it.

POSIX drops all of a process's locks on a file when it closes *any* descriptor of that file, as a
backup does. Linux's open-file-description (OFD) locks are not dropped, and they conflict with
POSIX locks. So on Linux this holds OFD locks on:

- the bytes by which SQLite says "this is open", without which another process would reset the
  `-shm` file or delete the log;
- SQLite's write lock, for each transaction that writes;
- two of its readers' locks while it reads, so that no one moves the log into the database then;
- a byte of the database for its owner, which no one can delete, and which a copy does not have.

The `-owner-` file is the owner's lock on other systems, and the only one that Exeunt 0.1 takes.
"""

from __future__ import annotations

import os
import re
import sqlite3
import struct
import sys
import threading
from contextlib import closing, suppress
from pathlib import Path

if sys.platform != "win32":
    import fcntl

HAS_OFD = sys.platform == "linux"
_FLOCK = struct.Struct("hhqqi4x")

# Each is a start and a length. All but the last are fixed by SQLite's file format.
_DATABASE_IS_OPEN = (2**30 + 2, 510)
_SHM_IS_OPEN = (128, 1)
_WRITING = (120, 1)
_NO_CHECKPOINT = (123, 1)
_NO_RESTART = (127, 1)  # of the log
_READING = (123, 5)
_ALL = (0, 0)
_HEADER = 48  # bytes at the start of the `-shm` file, which each commit changes

# Unlocked descriptors, kept open: closing one would drop this process's POSIX locks on its file.
_spare: list[int] = []
_spare_lock = threading.Lock()


class FileLocks:
    """The locks of one connection. Only its writer thread uses them.

    A method that takes a lock never blocks: it returns `False` if the lock is not free yet.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._database: int | None = None
        self._shm: int | None = None
        self._owner_file: _OwnerFile | None = None

    def keep_log(self) -> bool:
        """Lock the database as open, so that no connection that closes deletes the log."""
        if self._database is None:
            self._database = _descriptor(str(self._path))
        return _lock(self._database, fcntl.F_RDLCK, _DATABASE_IS_OPEN)

    def open(self, owner: int) -> bool:
        """Take the locks that are held for as long as the connection is open."""
        if not HAS_OFD:
            return True
        if not self.keep_log():
            return False
        if self._shm is None:
            self._shm = _descriptor(f"{self._path}-shm")
        assert self._database is not None
        is_open = _lock(self._shm, fcntl.F_RDLCK, _SHM_IS_OPEN)
        return is_open and _lock(self._database, fcntl.F_RDLCK, _byte_of(owner))

    def keep_owner_file(self, owner: int) -> None:
        """Create the `-owner-` file, or create it again if it has been deleted."""
        old = self._owner_file
        if old is None:
            self._owner_file = _OwnerFile(self._file_of(owner))
        elif not old.is_in_place():
            with suppress(OSError):  # the next heartbeat tries again
                self._owner_file = _OwnerFile(old.path)
                old.close()

    def last_commit(self) -> bytes:
        """Bytes that change with each commit by any process."""
        return b"" if self._shm is None else os.pread(self._shm, _HEADER, 0)

    def begin_writing(self) -> bool:
        """Back up the write lock that SQLite has just taken with an OFD lock.

        An OFD lock conflicts with this process's POSIX lock too, unless both are shared. So
        SQLite's is made shared, which still keeps out every other writer.
        """
        return self._shm is None or (
            _lock(self._shm, fcntl.F_RDLCK, _WRITING, posix=True)
            and _lock(self._shm, fcntl.F_RDLCK, _WRITING)
        )

    def end_writing(self) -> None:
        if self._shm is not None:
            _lock(self._shm, fcntl.F_UNLCK, _WRITING)

    def begin_reading(self) -> bool:
        return self._shm is None or (
            _lock(self._shm, fcntl.F_RDLCK, _NO_CHECKPOINT)
            and _lock(self._shm, fcntl.F_RDLCK, _NO_RESTART)
        )

    def end_reading(self) -> None:
        if self._shm is not None:
            _lock(self._shm, fcntl.F_UNLCK, _READING)

    def is_held_by(self, owner: int) -> bool:
        """Whether that owner is alive. If not, its `-owner-` file is removed."""
        if self._database is not None and _is_locked(self._database, _byte_of(owner)):
            return True
        path = self._file_of(owner)
        try:
            with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", timeout=0, uri=True)) as probe:
                probe.execute("SELECT 1 FROM sqlite_master")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF == sqlite3.SQLITE_BUSY:
                return True
            if path.exists():
                raise
        with suppress(OSError):
            path.unlink()
        return False

    def owners_with_files(self) -> list[int]:
        pattern = re.compile(re.escape(self._path.name) + "-owner-([0-9a-f]{1,16})")
        found = map(pattern.fullmatch, os.listdir(self._path.parent))
        return [int(match[1], 16) for match in found if match]

    def unlock(self) -> None:
        for descriptor in self._descriptors():
            _lock(descriptor, fcntl.F_UNLCK, _ALL)

    def close(self) -> None:
        file, self._owner_file = self._owner_file, None
        if file is not None:
            file.close()
            with suppress(OSError):
                file.path.unlink()
        descriptors, self._database, self._shm = self._descriptors(), None, None
        if descriptors:
            _close_when_unused(descriptors)

    def let_go(self) -> None:
        """Close a fork's copies of the descriptors. That is safe, as a fork has no POSIX locks."""
        for descriptor in self._descriptors():
            os.close(descriptor)
        if self._owner_file is not None:
            self._owner_file.close()
        self._database = self._shm = self._owner_file = None

    def _descriptors(self) -> list[int]:
        return [one for one in (self._database, self._shm) if one is not None]

    def _file_of(self, owner: int) -> Path:
        return self._path.with_name(f"{self._path.name}-owner-{owner:x}")


class _OwnerFile:
    """An empty file, locked so that SQLite finds it busy."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if sys.platform == "win32":
            self._file = sqlite3.connect(path, isolation_level=None)
            self._file.execute("PRAGMA journal_mode = OFF")
            self._file.execute("BEGIN EXCLUSIVE")
        else:
            self._file = path.open("ab", buffering=0)
            try:
                if not HAS_OFD:
                    fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                elif not _lock(self._file.fileno(), fcntl.F_WRLCK, _ALL):
                    raise BlockingIOError(f"{path.name} is locked")
            except OSError:
                self._file.close()
                raise
        self._identity = identity_of(str(path))

    def is_in_place(self) -> bool:
        return self._identity is not None and identity_of(str(self.path)) == self._identity

    def close(self) -> None:
        self._file.close()


def _byte_of(owner: int) -> tuple[int, int]:
    return 2**41 + owner // 2, 1


def _lock(descriptor: int, kind: int, span: tuple[int, int], *, posix: bool = False) -> bool:
    command = fcntl.F_SETLK if posix else fcntl.F_OFD_SETLK
    try:
        fcntl.fcntl(descriptor, command, _FLOCK.pack(kind, os.SEEK_SET, *span, 0))
    except (BlockingIOError, PermissionError):
        return False
    return True


def _is_locked(descriptor: int, span: tuple[int, int]) -> bool:
    question = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, *span, 0)
    kind: int = _FLOCK.unpack(fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, question))[0]
    return kind != fcntl.F_UNLCK


def identity_of(file: str | int) -> tuple[int, int] | None:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _descriptor(path: str) -> int:
    with _spare_lock:
        wanted = identity_of(path)
        for descriptor in _spare:
            if identity_of(descriptor) == wanted:
                _spare.remove(descriptor)
                return descriptor
        return os.open(path, os.O_RDWR)


def _close_when_unused(descriptors: list[int]) -> None:
    """Close these, and earlier ones, unless this process has their file open for something else."""
    with _spare_lock, suppress(OSError):
        _spare.extend(descriptors)
        others = {int(name) for name in os.listdir("/proc/self/fd")}.difference(_spare)
        in_use = set(map(identity_of, others))
        for descriptor in [one for one in _spare if identity_of(one) not in in_use]:
            _spare.remove(descriptor)
            os.close(descriptor)


def _forget_spares() -> None:
    """Close the spares in a fork, or it would share the locks that its parent takes on them."""
    global _spare_lock
    _spare_lock = threading.Lock()
    while _spare:
        with suppress(OSError):
            os.close(_spare.pop())


if HAS_OFD:
    os.register_at_fork(after_in_child=_forget_spares)
