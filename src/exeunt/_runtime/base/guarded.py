"""Runs a command under a guardian, a small process that ends it and all its descendants.

This is the host's side. The other is in `guardian.py`.
"""

from __future__ import annotations

import asyncio
import marshal
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from exeunt import _marks
from exeunt._forks import let_go_in_forks

_GUARDIAN = "exeunt._runtime.base.guardian"
# The guardian's code is sent over the socket, since in a zip archive it has no path to run.
_BOOT = """\
import marshal, sys
from posix import read
def take(size, data=b""):
    while len(data) < size: data += read(int(sys.argv[-1]), size - len(data)) or sys.exit(1)
    return data
exec(marshal.loads(take(int.from_bytes(take(4)))))
"""
_TO_ALL = 128  # as `guardian.TO_ALL`
_ORDER_TIMEOUT = 5.0  # for a guardian to take a command that the socket has no room for
_SWEEP = 1.0  # how long one search for a lost guardian's processes waits for them to end


def require_posix(feature: str) -> None:
    if os.name != "posix":
        raise NotImplementedError(
            f"{feature} needs Linux or macOS: on Windows, Exeunt cannot promise to end a process's "
            "descendants. Use OnThread() or run_in_thread(), or run under WSL."
        )


def interpreter() -> str:
    """The Python that runs guardians and workers."""
    if getattr(sys, "frozen", False) or "__compiled__" in globals() or not sys.executable:
        raise OSError(
            "This program is frozen or embedded, so it has no Python interpreter to start a "
            "process with. Use OnThread() or run_in_thread(), or ship it as a zipapp."
        )
    return sys.executable


def above_standard(descriptor: int) -> int:
    """Move a descriptor above 2. In a closed standard stream's place, `print` would write to it."""
    if descriptor > 2:
        return descriptor
    import fcntl

    try:
        return fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, 3)
    finally:
        os.close(descriptor)


def socket_pair() -> tuple[socket.socket, socket.socket]:
    """Two connected sockets, which are closed in any fork."""
    first, second = socket.socketpair()
    with first, second:
        pair = [socket.socket(fileno=above_standard(end.detach())) for end in (first, second)]
    for end in pair:
        let_go_in_forks(end, socket.socket.close)
    return pair[0], pair[1]


def describe_status(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    with suppress(ValueError):
        return f"was ended by {signal.Signals(-status).name}"
    return f"was ended by signal {-status}"


class Guarded:
    """A running command and its guardian. Used on the loop on which it was made.

    Args:
        changed: Called on each report from the guardian, and last when `gone` has become true.
    """

    def __init__(
        self,
        argv: Sequence[str | bytes | os.PathLike[str]],
        env: Mapping[str, str] | None,
        changed: Callable[[], object],
        pass_fds: Sequence[int] = (),
        **popen: Any,
    ) -> None:
        self.pid: int | None = None  # the command's, once it runs; `popen` is the guardian
        self.error: OSError | None = None  # why it could not be run
        self.status: int | None = None
        self.gone = False  # the command and all its descendants have ended
        self.signalled: dict[int, float] = {}  # when the guardian itself last got each signal
        self._done = False  # the guardian has said that nothing is left
        self._changed = changed
        self._program = argv[0]
        self._heard = b""
        self._loop = asyncio.get_running_loop()
        words = [os.fsencode(word) for word in argv]
        self._mark = _marks.new_mark()
        marks = f"{os.environ.get(_marks.VARIABLE, '')} {self._mark}".strip()
        variables = {**(os.environ if env is None else env), _marks.VARIABLE: marks}
        environment = {os.fsencode(name): os.fsencode(value) for name, value in variables.items()}
        if any(b"\0" in text for text in (*words, *environment, *environment.values())):
            raise ValueError("A command and its environment cannot hold a NUL. Remove it.")
        order = marshal.dumps((words, environment, list(pass_fds)))

        command = [interpreter(), "-I", "-S", "-c", _BOOT, _GUARDIAN, str(os.getpid())]
        orders = b"".join(len(part).to_bytes(4) + part for part in (_guardian_code(), order))

        self._control, theirs = socket_pair()
        try:
            with theirs:
                # In a session of its own, so that a Ctrl-C at the terminal reaches only the host.
                self.popen = subprocess.Popen(
                    [*command, str(theirs.fileno())],
                    pass_fds=(theirs.fileno(), *pass_fds),
                    start_new_session=True,
                    **popen,
                )
        except BaseException:
            self._control.close()
            raise
        let_go_in_forks(self, Guarded._close_pipes)
        self._control.settimeout(_ORDER_TIMEOUT)
        try:
            self._control.sendall(orders)
        except OSError:
            self.popen.kill()
        self._control.setblocking(False)
        self._loop.add_reader(self._control.fileno(), self._read)

    def describe_end(self) -> str:
        """What became of the command, to follow its name in a sentence."""
        if self.error is not None:
            return f"could not be run: {self.error}"
        if self.pid is None:
            return (
                f"was never run, since its guardian {describe_status(self.popen.returncode)}. "
                f"See that sys.executable, {sys.executable!r}, is a Python interpreter"
            )
        return "lost its guardian" if self.status is None else describe_status(self.status)

    def signal(self, number: int, *, descendants: bool = False) -> None:
        if not self.gone and self.popen.returncode is None:
            with suppress(OSError):  # it has finished
                self._control.send(bytes([number + _TO_ALL * descendants]))
            self.wake()

    def wake(self) -> None:
        """Send the guardian SIGCONT, in case something has suspended it."""
        self.popen.send_signal(signal.SIGCONT)

    def kill(self) -> None:
        self.signal(signal.SIGKILL, descendants=True)

    def _read(self) -> None:
        try:
            data = self._control.recv(4096)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        *lines, self._heard = (self._heard + data).split(b"\n")
        for word, number in map(bytes.split, lines):
            if word == b"pid":
                self.pid = int(number)
            elif word == b"status":
                self.status = int(number)
            elif word == b"signalled":
                self.signalled[int(number)] = self._loop.time()
            elif word == b"done":
                self._done = True
            else:
                self.error = OSError(int(number), os.strerror(int(number)), self._program)
        if self._done or not data:
            self._loop.remove_reader(self._control.fileno())
            self._control.close()
            self.popen.kill()  # it has nothing left to do, so the wait is only a moment
            self.popen.wait()
            self.gone = self._done
            if not self._done:
                self._begin_sweep()
        self._changed()

    def _begin_sweep(self) -> None:
        """Kill the processes that a killed guardian has left, by the mark in their environment."""
        if self.pid is not None:
            with suppress(OSError):
                os.killpg(self.pid, signal.SIGKILL)
        sweeper = threading.Thread(target=self._sweep, name="exeunt sweeper", daemon=True)
        try:
            sweeper.start()
        except RuntimeError:  # no thread can be started
            self.gone = not _marks.end_marked(self._mark, _SWEEP)

    def _sweep(self) -> None:
        while _marks.end_marked(self._mark, _SWEEP) and not self._loop.is_closed():
            pass
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._swept, threading.current_thread())

    def _swept(self, sweeper: threading.Thread) -> None:
        sweeper.join()
        self.gone = True
        self._changed()

    def _close_pipes(self) -> None:
        """Close the pipes in a fork, whose copy would keep the command's input from ending."""
        for pipe in (self.popen.stdin, self.popen.stdout, self.popen.stderr):
            if pipe is not None:
                pipe.close()


@cache
def _guardian_code() -> bytes:
    import pkgutil

    source = pkgutil.get_data(__package__, "guardian.py") or b""
    return marshal.dumps(compile(source, _GUARDIAN, "exec"))
