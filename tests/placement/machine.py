"""What the operating system says is there."""

import asyncio
import os
import signal
from contextlib import contextmanager, suppress
from pathlib import Path


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


@contextmanager
def suspended(*pids):
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in filter(is_running, pids):
            os.kill(pid, signal.SIGCONT)


def descendants(pid=None):
    """Zombies too, since they have not been reaped."""
    found = set()
    for listing in Path(f"/proc/{pid or os.getpid()}/task").glob("*/children"):
        with suppress(OSError):
            for child in map(int, listing.read_text().split()):
                found |= {child, *descendants(child)}
    return found


def descriptors():
    """Sockets and pipes only: a loop's own come and go with the test's fixtures."""
    found = set()
    for link in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            found.add(os.readlink(link))
    return {name for name in found if name.startswith(("socket:", "pipe:"))}


async def ended(*pids, within):
    """For a process that is not ours, which nothing but looking can tell us about."""
    async with asyncio.timeout(within):
        while any(map(is_running, pids)):
            await asyncio.sleep(0.01)
