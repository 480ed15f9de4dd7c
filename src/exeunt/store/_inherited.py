"""Disposes safely of the SQLite connections that a fork has inherited from its parent.

SQLite keeps one record of each file for all of a process's connections, with the locks that it
believes it has and its map of the `-shm` file. While an inherited connection is open, a new one
shares that record, takes no locks, and may read a `-shm` file that everyone else has left.

So they are closed before the fork opens that file, and no sooner: most forks never do, and another
of the parent's threads may have been holding one of SQLite's mutexes.
"""

from __future__ import annotations

import atexit
import os
import sqlite3
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from exeunt.store._errors import StoreError
from exeunt.store._file_locks import HAS_OFD, identity_of

File = tuple[int, int] | None

_connections: dict[File, list[sqlite3.Connection]] = {}
_unclosable: set[File] = set()
_lock = threading.Lock()


def keep(connection: sqlite3.Connection, file: File, *, is_idle: bool) -> None:
    """In a new fork, set an inherited connection aside for `close`.

    One that was in use is never closed, since that would roll back the parent's transaction.
    """
    _connections.setdefault(file, []).append(connection)
    if not (is_idle and HAS_OFD):
        _unclosable.add(file)


def close(path: Path, label: str, keep_log: Callable[[], object]) -> None:
    """Close the inherited connections to one file, or raise if that is not safe.

    `keep_log` is called first, so that closing them changes nothing on disk.
    """
    with _lock:
        file = identity_of(str(path))
        if file is None or not (connections := _connections.get(file)):
            return
        if file in _unclosable:
            raise _refusal(label, "was in use" if HAS_OFD else "was open")
        keep_log()
        while connections:
            connections.pop().close()


def refuse_stale_index(path: Path, label: str) -> None:
    """Raise if this fork still maps a deleted `-shm` file.

    That happens when it has also inherited a connection that is not a store's.
    """
    if identity_of(str(path)) in _connections:
        with suppress(OSError):
            if os.fsencode(f"{path}-shm (deleted)") in Path("/proc/self/maps").read_bytes():
                raise _refusal(label, "had another SQLite connection")


def _refusal(label: str, how: str) -> StoreError:
    return StoreError(
        f"{label} {how} when this process was forked, so SQLite cannot open it safely here. "
        "Fork before opening it, or start this process with multiprocessing's 'spawn'."
    )


@atexit.register
def _leave_open() -> None:
    """Leak the inherited connections at exit.

    Python would otherwise close them, and SQLite would then delete a log that it has not read.
    """
    if any(_connections.values()):
        import ctypes

        ctypes.pythonapi.Py_IncRef(ctypes.py_object(_connections))


def _in_fork() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_fork)
