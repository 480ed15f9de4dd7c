"""The inspection server, on a Unix socket. A client sends one line of JSON, and gets one back."""

from __future__ import annotations

import atexit
import json
import os
import socket
import stat
import struct
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from exeunt._forks import let_go_in_forks
from exeunt._runtime.base.causes import log
from exeunt._runtime.inspection.answers import Answers
from exeunt._runtime.inspection.loop_watchdog import LoopWatchdog

if TYPE_CHECKING:
    from exeunt._runtime.lifecycle.node import Node

_LONGEST_REQUEST = 4096
_TIMEOUT = 2.0


def folder() -> Path:
    """Make and return the folder of this user's sockets. Raises unless it is private.

    It ignores `TMPDIR`, which a service and a shell may not share.
    """
    if sys.platform == "win32":
        raise OSError("Inspection needs a Unix socket, which Windows lacks.")
    path = Path(f"/tmp/exeunt-{os.getuid()}")
    path.mkdir(0o700, exist_ok=True)
    status = path.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise PermissionError(f"{path} is not a folder that is yours alone. Remove it.")
    return path


def open_on(main_node: Node) -> None:
    """Start inspection for a system. A failure is only logged, since the program can do without."""
    try:
        main_node.inspector = loop_watchdog = LoopWatchdog(main_node)
        main_node.on_close.append(loop_watchdog.close)
        answers = Answers(main_node, loop_watchdog)
        _remove_stale_sockets()
        server = InspectionServer(
            folder() / f"{os.getpid()}-{main_node.origin[:8]}.sock", answers.to
        )
    except (OSError, RuntimeError) as error:  # as when no thread can be started
        log.warning("This system cannot be inspected: %s", error)
    else:
        main_node.subscribers.subscribe(answers.note)
        main_node.on_close.append(server.close)


def _remove_stale_sockets() -> None:
    """Delete the sockets that killed programs have left behind."""
    for path in folder().glob("*.sock"):
        with suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            if time.time() - path.stat().st_mtime > _TIMEOUT:  # or it may be about to listen
                try:
                    probe.connect(str(path))
                except ConnectionRefusedError:
                    path.unlink()


class InspectionServer:
    """Serves one client at a time, so that inspection costs at most one busy thread."""

    def __init__(self, path: Path, answer: Callable[[dict[str, Any]], object]) -> None:
        self._path, self._answer, self._pid = path, answer, os.getpid()
        self._closed = False
        self._listener = socket.socket(socket.AF_UNIX)
        try:
            self._listener.bind(str(path))
            path.chmod(0o600)
            self._listener.listen()
        except OSError:
            self._listener.close()
            raise
        let_go_in_forks(self._listener, socket.socket.close)
        atexit.register(self._remove)  # a system that is stuck never closes
        self._thread = threading.Thread(target=self._serve, name="exeunt inspector", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed = True
        with suppress(OSError), socket.socket(socket.AF_UNIX) as waker:
            waker.settimeout(0.1)
            waker.connect(str(self._path))
        self._thread.join(0.5)
        self._remove()
        atexit.unregister(self._remove)

    def _remove(self) -> None:
        if os.getpid() == self._pid:
            self._path.unlink(missing_ok=True)

    def _serve(self) -> None:
        with self._listener:
            while not self._closed:
                try:
                    with self._listener.accept()[0] as client:
                        if not self._closed and _is_ours(client):
                            self._handle(client)
                except OSError:
                    threading.Event().wait(0.05)  # as when file descriptors have run out

    def _handle(self, client: socket.socket) -> None:
        client.settimeout(_TIMEOUT)
        with client.makefile("rb") as lines:
            line = lines.readline(_LONGEST_REQUEST)
        if not line:
            return
        try:
            answer = self._answer(json.loads(line))
        except Exception as error:
            answer = {"error": f"It could not answer: {error!r}"}
        client.sendall(f"{json.dumps(answer)}\n".encode())


def _is_ours(client: socket.socket) -> bool:
    """Whether the client is this user. Only Linux tells; elsewhere the folder's mode must do."""
    if sys.platform != "linux":
        return True
    credentials = client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
    return bool(struct.unpack("3i", credentials)[1] == os.getuid())
