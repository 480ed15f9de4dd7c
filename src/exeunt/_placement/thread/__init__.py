"""`OnThread`: a node on a thread of its own. Messages reach it by reference, with no channel."""

from exeunt._placement.thread.placement import OnThread

__all__ = ["OnThread"]
