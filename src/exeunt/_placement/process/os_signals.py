"""Handles the operating system's signals to a worker process.

A SIGTERM or a SIGINT may be meant for the worker alone, or be one of those that a service manager
sends to every process at once. Only the host can tell. So the worker pauses and reports it, and the
host either ends the worker or resumes it, to stop it in order with the rest.

The host also sends a signal of its own, to interrupt code that blocks.
"""

from __future__ import annotations

import os
import pickle
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from math import inf
from typing import TYPE_CHECKING

from exeunt._forks import catching, let_go_in_forks
from exeunt._placement.process.shared_memory import LISTENING, RESUMES, SharedMemory
from exeunt._runtime import alarms

if TYPE_CHECKING:
    from exeunt._placement.remote.uplink import Uplink
    from exeunt._runtime import Guarded, Node

_INTERRUPT = signal.SIGRTMIN + 7 if sys.platform == "linux" else signal.SIGUSR2
_ENDING = (signal.SIGTERM, signal.SIGINT)
# Added to a signal's number in a report. A bare number says only that the signal has come.
_PAUSED = 0x40  # the worker is waiting for the host's decision
_HANDLED = 0x80  # its own code has a handler for it

_POLL_INTERVAL = 0.01
_MOST_POLLS = 30  # while waiting for the same signal to reach the host or the guardian
_TOGETHER = 1.0  # seconds within which a signal to the guardian counts as the same one
_LONGEST_PAUSE = 60.0
_LONGEST_CAUSE = 900  # characters, which must fit into the shared memory


class InHost:
    """Sends a worker its interrupts, and decides on the signals that it reports.

    Used on the main node.

    Args:
        reports: On it the worker writes the number of each signal that it gets.
        end: Ends the worker, as the signal with that number would have.
    """

    def __init__(
        self,
        main_node: Node,
        process: Guarded,
        shared: SharedMemory,
        reports: socket.socket,
        end: Callable[[int], object],
    ) -> None:
        self._main_node = main_node
        self._process = process
        self._shared = shared
        self._reports = reports
        self._end = end
        self._alarm: alarms.Alarm | None = None  # while a signal is being decided on
        self._seen: set[int] = set()  # the reports since it came
        reports.setblocking(False)
        main_node.loop.add_reader(reports.fileno(), self._read)

    def interrupt(self, key: tuple[str, int], killed_for: str | None) -> None:
        if self._shared.counts[LISTENING]:  # before that, the signal would end it
            request = pickle.dumps((key, killed_for and killed_for[:_LONGEST_CAUSE]))
            self._shared.interrupt[: len(request)] = request
            self._process.signal(_INTERRUPT)

    def close(self) -> None:
        alarms.cancel(self._alarm)
        self._stop_reading()

    def _stop_reading(self) -> None:
        if self._reports.fileno() >= 0:
            self._main_node.loop.remove_reader(self._reports.fileno())
            self._reports.close()

    def _read(self) -> None:
        try:
            numbers = self._reports.recv(4096)
        except BlockingIOError:
            return
        except OSError:
            numbers = b""
        if not numbers:
            self._stop_reading()
        for report in numbers:
            number = report - _PAUSED if report - _PAUSED in _ENDING else report
            if number in _ENDING and self._alarm is None:
                self._seen, since = {report}, self._main_node.loop.time() - _TOGETHER
                self._decide(number, since, _MOST_POLLS)
            self._seen.add(report)

    def _decide(self, number: int, since: float, polls: int) -> None:
        """Resume the worker if the signal went to every process, or end it after `polls` tries.

        A signal that the worker's own code handles is left to that code.
        """
        self._alarm, main_node = None, self._main_node
        if number + _HANDLED in self._seen and number + _PAUSED not in self._seen:
            return
        if main_node.root.closing or self._process.signalled.get(number, -inf) >= since:
            self._shared.counts[RESUMES] += 1
        elif polls:
            if number + _PAUSED not in self._seen:
                # The interrupt makes the worker report whether its code has a handler. It is sent
                # repeatedly, since Python runs the handlers of pending signals one after another.
                self._process.signal(_INTERRUPT)
            again = partial(self._decide, number, since, polls - 1)
            self._alarm = main_node.alarms.after(_POLL_INTERVAL, again)
        else:
            self._end(number)


class InWorker:
    """The worker's signal handlers, which are installed within the `with` block."""

    def __init__(self, shared: SharedMemory, reports: socket.socket) -> None:
        self.uplink: Uplink | None = None
        self._shared = shared
        self._reports = reports
        self._stack = ExitStack()
        self._resumes_used = 0

    def __enter__(self) -> InWorker:
        self._reports.setblocking(False)
        self._stack.enter_context(catching(_ENDING, self._pause))
        self._stack.enter_context(catching([_INTERRUPT], self._on_interrupt))
        self._ours = {number: signal.getsignal(number) for number in _ENDING}
        # This reports a signal even while C code keeps Python from running the handler.
        signal.set_wakeup_fd(self._reports.fileno(), warn_on_full_buffer=False)
        let_go_in_forks(self, InWorker._leave_to_parent)
        self._shared.counts[LISTENING] = 1
        return self

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        self._shared.counts[LISTENING] = 0
        self._stack.close()
        signal.signal(_INTERRUPT, signal.SIG_IGN)  # one may still be on its way
        self._leave_to_parent()

    def _leave_to_parent(self) -> None:
        if self._reports.fileno() >= 0:
            signal.set_wakeup_fd(-1)
            self._reports.close()

    def _report(self, number: int) -> None:
        with suppress(OSError):
            self._reports.send(bytes([number]))

    def _pause(self, number: int) -> None:
        """Block until the host resumes this worker. It may have already, if C code delayed this."""
        counts, deadline = self._shared.counts, time.monotonic() + _LONGEST_PAUSE
        used = self._resumes_used
        if counts[RESUMES] == used:
            self._report(number + _PAUSED)
        while counts[RESUMES] == used:
            began = time.monotonic()
            if began > deadline:
                signal.signal(number, signal.SIG_DFL)
                os.kill(os.getpid(), number)
            time.sleep(_POLL_INTERVAL)
            if self.uplink is not None:
                self.uplink.transport.excuse(time.monotonic() - began)
        self._resumes_used = counts[RESUMES]

    def _on_interrupt(self, number: int) -> None:
        """Report the handlers that the user's code has set, and raise if the host asks for it."""
        for ending, ours in self._ours.items():
            if signal.getsignal(ending) is not ours:
                self._report(ending + _HANDLED)
        try:
            key, killed_for = pickle.loads(self._shared.interrupt)
        except Exception:  # there is none yet, or the host is writing the next
            return
        frame = sys._getframe(2)  # the one that the signal has landed in, past the handlers' own
        if self.uplink is not None and (error := self.uplink.interruption(key, killed_for, frame)):
            raise error
