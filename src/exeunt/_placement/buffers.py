"""Memory for the large buffers that cross a channel out of band."""

from __future__ import annotations

import mmap
import sys

LARGE = 2**16  # bytes, from which a buffer is not copied into a pickle
_HUGE = 2**22


def allocate(size: int) -> memoryview:
    """Writable memory. Most of a huge copy's cost is page faults, so Linux takes those at once."""
    if size < _HUGE or sys.platform != "linux":
        return memoryview(bytearray(size))
    try:
        return memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE))
    except OSError:
        raise MemoryError from None


def snapshot(view: memoryview) -> memoryview:
    """A copy, which is read-only if `view` is."""
    copy = allocate(view.nbytes)
    copy[:] = view
    return copy.toreadonly() if view.readonly else copy
