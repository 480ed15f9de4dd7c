"""Frames: the units that two processes exchange."""

from __future__ import annotations

from typing import Any, TypeAlias

# Plain data. The first item names the `on_` method of the channel that handles the rest.
Frame: TypeAlias = tuple[Any, ...]
# An actor's `origin` and `number`, which identify it in every process.
Key: TypeAlias = tuple[str, int]
# A pickled value in a frame: its size, its parts, and a description of each actor in it.
Wire: TypeAlias = tuple[int, tuple[Any, ...], list[Frame]]

FRAME_OVERHEAD = 100  # bytes, for all of a frame but its pickled values


def estimate_size(frame: Frame) -> int:
    """Roughly how many bytes the frame takes when it is sent."""
    size = FRAME_OVERHEAD
    for part in frame:
        if type(part) is tuple and len(part) == 3 and type(part[2]) is list:  # a `Wire`
            size += part[0]
    return size
