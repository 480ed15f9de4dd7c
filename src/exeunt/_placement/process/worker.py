"""A worker process: how it is started, and what it runs."""

from __future__ import annotations

import gc
import logging
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

from exeunt._forks import let_go_in_forks
from exeunt._placement import script
from exeunt._placement.process import os_signals
from exeunt._placement.process.shared_memory import SharedMemory, new_file
from exeunt._placement.process.stream import HostStream, WorkerStream
from exeunt._placement.remote import inheritance
from exeunt._placement.remote.uplink import Uplink, serve
from exeunt._rules.reasons import Failure
from exeunt._runtime import Guarded, alarms, describe_status, interpreter, socket_pair

if TYPE_CHECKING:
    from exeunt._placement.remote.downlink import Downlink

_PACKAGE_HOME = os.path.abspath(os.path.join(__file__, *[os.pardir] * 4))  # holds `exeunt/`
_BOOT = """\
import gc, sys
gc.disable()
sys.path += sys.argv[2:]
from exeunt._placement.process.worker import main
main(*map(int, sys.argv[1].split()))
"""
# A process closes its socket as it exits. One that closes it and stays is of no more use.
_EOF_GRACE = 1.0


class WorkerProcess(HostStream):
    """Starts a worker under a guardian, and is the host's transport to it."""

    kill_timeout = 5.0

    def __init__(
        self,
        channel: Downlink,
        env: Mapping[str, str | None] | None,
        cwd: str | os.PathLike[str] | None,
        memory_limit: int | None,
    ) -> None:
        variables = {**os.environ, **(env or {})}
        self._downlink = channel
        self._ended_by: int | None = None
        self._eof_alarm: alarms.Alarm | None = None
        with ExitStack() as passed, ExitStack() as kept:
            ends = []
            for _ in range(2):
                ours, theirs = socket_pair()
                ends += [kept.enter_context(ours), passed.enter_context(theirs)]
            frames, their_frames, reports, their_reports = ends
            file = passed.enter_context(new_file())
            memory = SharedMemory(file.fileno())
            kept.callback(memory.close)
            descriptors = [their_frames.fileno(), their_reports.fileno(), file.fileno()]
            if (tracker := inheritance.tracker_descriptor()) is not None:
                descriptors.append(tracker)
            flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
            numbers = " ".join(map(str, (channel.limit, memory_limit or 0, *descriptors)))
            path = (_PACKAGE_HOME, *inheritance.search_path())
            self._process = Guarded(
                [interpreter(), *flags, "-P", "-c", _BOOT, numbers, *path],
                {name: value for name, value in variables.items() if value is not None},
                self._changed,
                cwd=cwd,
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
            )
            kept.pop_all()
        super().__init__(frames, memory, channel, channel.backlog, self._hung_up)
        self._signals = os_signals.InHost(
            channel.main_node, self._process, memory, reports, self._end
        )
        let_go_in_forks(memory, SharedMemory.close)

    def dismiss(self) -> None:
        self.close()
        self._process.wake()

    def kill(self) -> None:
        self._process.kill()

    def interrupt(self, key: tuple[str, int], killed_for: str | None) -> None:
        self._signals.interrupt(key, killed_for)

    def _end(self, number: int) -> None:
        self._ended_by = number
        self._downlink.end_worker()

    def _hung_up(self) -> None:
        self._process.wake()
        self._eof_alarm = self._downlink.main_node.alarms.after(
            _EOF_GRACE, self._downlink.end_worker
        )

    def _changed(self) -> None:
        process = self._process
        if process.gone:
            self.read_the_rest()
            alarms.cancel(self._eof_alarm)
            self._signals.close()
            what = process.describe_end()
            if self._ended_by is not None and process.status == -signal.SIGKILL:
                what = describe_status(-self._ended_by)
            self._downlink.gone(Failure(f"its process {what}"), f"lost: its process {what}")
            self._shared.close()


def main(
    limit: int,
    memory_limit: int,
    frames: int,
    reports: int,
    memory: int,
    tracker: int | None = None,
) -> None:
    """The worker's entry point. After the limits, the arguments are inherited file descriptors."""
    if memory_limit:
        _limit_memory(memory_limit)
    for descriptor in (frames, reports, memory):
        os.set_inheritable(descriptor, False)
    shared_memory = SharedMemory(memory)
    os.close(memory)
    if tracker is not None:
        os.set_inheritable(tracker, False)
        inheritance.use_tracker(tracker)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]  # it may be killed
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # for its forks
    script.show_as_main()
    gc.freeze()
    gc.enable()

    def connect(uplink: Uplink) -> WorkerStream:
        hung_up = partial(uplink.end, "its host was gone")
        stream = WorkerStream(sock, shared_memory, uplink, hung_up)
        let_go_in_forks(uplink, _leave_to_parent)
        let_go_in_forks(sock, socket.socket.close)
        uplink.main_node.post(setattr, signals, "uplink", uplink)  # once it has its transport
        return stream

    with (
        socket.socket(fileno=frames) as sock,
        os_signals.InWorker(shared_memory, socket.socket(fileno=reports)) as signals,
    ):
        serve(partial(Uplink, limit, connect))


def _limit_memory(size: int) -> None:
    """Limit the writable memory. A limit on addresses would count what is only reserved."""
    import resource

    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (size if hard < 0 else min(size, hard), hard))


def _leave_to_parent(uplink: Uplink) -> None:
    """A fork, as by `multiprocessing`, must use neither the socket nor the shared memory."""
    uplink.closed = True
    logging.root.removeHandler(uplink.log_relay)  # so its warnings go to standard error
