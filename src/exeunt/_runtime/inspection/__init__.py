"""Looking into a running system from outside. None of it is loaded unless it is switched on.

It runs on threads of its own and only reads, since the loop may be the very thing that is stuck.
"""

from exeunt._runtime.inspection import server as door  # the tests of 0.1 import this name
from exeunt._runtime.inspection.loop_watchdog import LoopWatchdog
from exeunt._runtime.inspection.server import folder, open_on

__all__ = ["LoopWatchdog", "door", "folder", "open_on"]
