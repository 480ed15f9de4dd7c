"""Identifies a process even after its pid is reused, and finds the descendants that it left.

A *mark* names one process of one boot of one machine. Each command that Exeunt starts gets its
starter's mark, with a number, in the variable `EXEUNT_MARKS`, and its descendants inherit that.
This needs Linux's /proc. Elsewhere a mark is only unique: nothing can be learnt or found by it.
"""

from __future__ import annotations

import itertools
import os
import signal
import time
from contextlib import suppress
from functools import cache

VARIABLE = "EXEUNT_MARKS"

_LOOK_EVERY = 0.005
_numbers = itertools.count(1)


def own_mark() -> str:
    """This process's mark. A fork has another."""
    return _mark_of(os.getpid())


def new_mark() -> str:
    """A mark for one command that this process starts. It counts as this process's mark too."""
    return f"{own_mark()}/{next(_numbers)}"


def is_alive(mark: str) -> bool | None:
    """Whether the process that has this mark exists, or `None` if that cannot be seen from here."""
    if mark == own_mark():
        return True
    place, pid, born = mark.split(":")
    if place != _place():
        return None
    try:
        return _birth(int(pid)) == born
    except OSError:  # it has ended, or /proc hides it
        return None if _exists(int(pid)) else False


def end_marked(mark: str, patience: float) -> list[int]:
    """Kill each process that has inherited `mark`, and block until they are gone.

    Returns those that are still there after `patience` seconds.
    """
    deadline = time.monotonic() + patience
    killed: dict[int, str] = {}
    # One look can miss a process that is forked, or is in an exec, as the look goes by.
    empty_looks = 0
    while True:
        for pid in _bearers(mark.encode()):
            with suppress(OSError):
                killed[pid] = _birth(pid) or ""
                os.kill(pid, signal.SIGKILL)
        killed = {pid: born for pid, born in killed.items() if _is_running(pid, born)}
        empty_looks = 0 if killed else empty_looks + 1
        if empty_looks == 2 or (killed and time.monotonic() > deadline):
            return list(killed)
        time.sleep(_LOOK_EVERY)


def _bearers(mark: bytes) -> list[int]:
    """The pids of other processes whose environment has this mark, or one made from it."""
    found = []
    for entry in os.listdir("/proc") if os.path.isdir("/proc") else ():
        if entry.isdigit() and int(entry) != os.getpid():
            with suppress(OSError), open(f"/proc/{entry}/environ", "rb") as file:
                marks = (b"\0" + file.read()).partition(f"\0{VARIABLE}=".encode())[2]
                borne = marks.partition(b"\0")[0].split()
                if any(one == mark or one.startswith(mark + b"/") for one in borne):
                    found.append(int(entry))
    return found


@cache
def _mark_of(pid: int) -> str:
    with suppress(OSError):
        if _place() is not None:
            return f"{_place()}:{pid}:{_birth(pid)}"
    return f"{os.urandom(8).hex()}:{pid}:0"


@cache
def _place() -> str | None:
    """An id for this boot and pid namespace, within which pids compare. `None` if unknown."""
    try:
        if os.readlink("/proc/self") != str(os.getpid()):
            return None  # /proc is that of another namespace
        with open("/proc/sys/kernel/random/boot_id") as file:
            return f"{file.read().strip()}-{os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        return None


def _birth(pid: int) -> str | None:
    """A process's start time, which tells it from a later one with its pid. `None` for a zombie."""
    with open(f"/proc/{pid}/stat", "rb") as file:
        fields = file.read().rpartition(b")")[2].decode().split()
    if not fields:
        raise ProcessLookupError(pid)
    state, threads, born = fields[0], fields[17], fields[19]
    return None if state in "ZX" and int(threads) <= 1 else born


def _is_running(pid: int, born: str) -> bool:
    try:
        return _birth(pid) == born
    except OSError:
        return False


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True
