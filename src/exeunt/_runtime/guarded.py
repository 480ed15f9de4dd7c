"""The host's side of a command that runs under a guardian."""

from __future__ import annotations

import asyncio
import marshal
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from exeunt import _marks

_GUARDIAN = os.path.join(os.path.dirname(__file__), "guardian.py")
_TO_ALL = 128


def require_posix(feature: str) -> None:
    if os.name != "posix":
        raise NotImplementedError(
            f"{feature} needs Linux or macOS: on Windows, Exeunt cannot promise to end a process's "
            "descendants. Use OnThread() or run_in_thread(), or run under WSL."
        )


def describe_status(status: int | None) -> str:
    if status is None:
        return "lost its guardian"
    if status >= 0:
        return f"exited with status {status}"
    with suppress(ValueError):
        return f"was ended by {signal.Signals(-status).name}"
    return f"was ended by signal {-status}"


class Guarded:
    """Calls `changed` as the command starts and ends, and last when nothing of it is left."""

    def __init__(
        self,
        argv: Sequence[str | bytes | os.PathLike[str]],
        env: Mapping[str, str] | None,
        changed: Callable[[], object],
        pass_fds: Sequence[int] = (),
        **popen: Any,
    ) -> None:
        self.pid: int | None = None
        self.error: OSError | None = None
        self.status: int | None = None
        self.gone = False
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

        self._control, theirs = socket.socketpair()
        try:
            with theirs:
                # In a session of its own, so that a Ctrl-C at the terminal reaches only the host.
                self.popen = subprocess.Popen(
                    [sys.executable, "-I", "-S", _GUARDIAN, str(os.getpid()), str(theirs.fileno())],
                    pass_fds=(theirs.fileno(), *pass_fds),
                    start_new_session=True,
                    **popen,
                )
        except BaseException:
            self._control.close()
            raise
        self._tell(len(order).to_bytes(4, "big") + order)
        self._loop.add_reader(self._control.fileno(), self._read)

    def signal(self, number: int, *, descendants: bool = False) -> None:
        self._tell(bytes([number + _TO_ALL * descendants]))

    def kill(self) -> None:
        self.signal(signal.SIGKILL, descendants=True)

    def _tell(self, data: bytes) -> None:
        with suppress(OSError):  # it has finished
            self._control.sendall(data)

    def _read(self) -> None:
        try:
            data = self._control.recv(4096)
        except OSError:
            data = b""
        *lines, self._heard = (self._heard + data).split(b"\n")
        for word, number in map(bytes.split, lines):
            if word == b"pid":
                self.pid = int(number)
            elif word == b"status":
                self.status = int(number)
            else:
                self.error = OSError(int(number), os.strerror(int(number)), self._program)
        if not data:
            self._loop.remove_reader(self._control.fileno())
            self._control.close()
            # The socket closed as the guardian exited, so this does not wait.
            if self.popen.wait() != 0 and self.pid is not None:
                with suppress(OSError):
                    os.killpg(self.pid, signal.SIGKILL)
            self.gone = True
        self._changed()
