"""`OnProcess`: a worker in a child process, reached through a socket pair and shared memory."""

from exeunt._placement.process.placement import OnProcess

__all__ = ["OnProcess"]
