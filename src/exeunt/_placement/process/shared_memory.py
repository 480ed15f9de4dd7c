"""Memory that a worker process shares with its host.

Each can read it while the other is blocked, and the host can after the worker has died.
"""

from __future__ import annotations

import mmap
import os
import sys
from typing import IO

from exeunt._runtime import above_standard

SIZE = 1 << 16
_INTERRUPT_START, _BATCH_START = 64, 4096

# Indexes into `counts`. The worker writes these:
WRITTEN = 0  # how many bytes it had given to the socket before the batch
LENGTH = 1  # of the batch
WAITED = 2  # microseconds for which it has waited for the host, in all
LISTENING = 3  # 1 once its signal handlers are in place
# And the host these:
CONTROLS = 4  # how many frames that are not messages it had queued, when the socket was last full
RESUMES = 5  # how often it has told the worker to go on after a SIGTERM or a SIGINT
READING = 6  # 1 while it is busy with this worker's frames


class SharedMemory:
    """One mapping of the shared file. Each part has a single writer, so there is no lock.

    Attributes:
        counts: The counters above.
        interrupt: The host's latest request to interrupt an actor, pickled.
        batch: Frames that the worker has sent, but has yet to write to the socket.
    """

    def __init__(self, descriptor: int) -> None:
        self._memory = memoryview(mmap.mmap(descriptor, SIZE))
        self.counts = self._memory[:_INTERRUPT_START].cast("Q")
        self.interrupt = self._memory[_INTERRUPT_START:_BATCH_START]
        self.batch = self._memory[_BATCH_START:]

    def close(self) -> None:
        for view in (self.counts, self.interrupt, self.batch, self._memory):
            view.release()  # the last closes the map, and its descriptor


def new_file() -> IO[bytes]:
    if sys.platform == "linux" and hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("exeunt")
    else:
        import tempfile  # it is slow to import, and every worker imports this module

        descriptor, path = tempfile.mkstemp()
        os.unlink(path)
    file = open(above_standard(descriptor), "r+b", buffering=0)  # noqa: SIM115
    file.truncate(SIZE)
    return file
