"""Tools for testing actors. The pytest fixtures load by themselves: see docs/testing.md."""

from exeunt.testing._clock import virtual_loop
from exeunt.testing._lull import idle
from exeunt.testing._recorder import Recorder

__all__ = ["Recorder", "idle", "virtual_loop"]
