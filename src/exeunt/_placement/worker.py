"""A worker process: how it is started, and what it runs."""

from __future__ import annotations

import gc
import os
import signal
import socket
import subprocess
import sys
from functools import partial
from typing import IO, TYPE_CHECKING

from exeunt._placement.stream import SPOOL_SIZE, HostStream, WorkerStream
from exeunt._placement.uplink import Uplink, serve
from exeunt._rules.reasons import Failure
from exeunt._runtime.guarded import Guarded, describe_status

if TYPE_CHECKING:
    from exeunt._placement.downlink import Downlink

_PACKAGE_HOME = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
_BOOT = """\
import gc, sys
gc.disable()
sys.path.append(sys.argv.pop())
from exeunt._placement.worker import main
main()
"""
# A process closes its socket as it exits. One that closes it and stays is of no more use.
_EOF_GRACE = 1.0


class WorkerProcess(HostStream):
    """The starting end of the socket pair, and the process at the other."""

    def __init__(self, channel: Downlink) -> None:
        self._downlink = channel
        ours, theirs = socket.socketpair()
        try:
            with theirs, _shared_memory() as spool:
                spool.truncate(SPOOL_SIZE)
                descriptors = [theirs.fileno(), spool.fileno()]
                arguments = (*map(str, descriptors), str(channel.limit), _PACKAGE_HOME)
                self._process = Guarded(
                    [sys.executable, "-P", "-c", _BOOT, *arguments],
                    None,
                    self._changed,
                    pass_fds=descriptors,
                    stdin=subprocess.DEVNULL,
                )
                super().__init__(ours, spool.fileno(), channel, self._hung_up)
        except BaseException:
            ours.close()
            raise

    def dismiss(self) -> None:
        self.close()

    def kill(self) -> None:
        self._process.kill()

    def _hung_up(self) -> None:
        self._downlink.hub.alarms.after(_EOF_GRACE, self.kill)

    def _changed(self) -> None:
        process = self._process
        if process.gone:
            self.read_the_rest()
            what = describe_status(process.status) if process.pid else f"failed: {process.error}"
            self._downlink.gone(Failure(f"its process {what}"), f"lost: its process {what}")


def _shared_memory() -> IO[bytes]:
    if sys.platform == "linux" and hasattr(os, "memfd_create"):
        return open(os.memfd_create("exeunt"), "r+b", buffering=0)
    import tempfile  # it is slow to import, and every worker imports this module

    return tempfile.TemporaryFile()


def main() -> None:
    descriptor, spool, limit = map(int, sys.argv[1:])
    del sys.argv[1:]
    os.set_inheritable(descriptor, False)
    os.set_inheritable(spool, False)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]  # it may be killed
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a terminal's Ctrl-C does not come here
    gc.freeze()
    gc.enable()

    def connect(uplink: Uplink) -> WorkerStream:
        hung_up = partial(uplink.end, "its host was gone")
        return WorkerStream(socket.socket(fileno=descriptor), spool, uplink, hung_up)

    serve(limit, connect)
