"""What the runtime reports to the callbacks given to `system.subscribe`."""

from exeunt._runtime import (
    ActorExited,
    ActorStarted,
    ChildRestarted,
    DeadLetter,
    Event,
    LoopBlocked,
    Stuck,
)

__all__ = [
    "ActorExited",
    "ActorStarted",
    "ChildRestarted",
    "DeadLetter",
    "Event",
    "LoopBlocked",
    "Stuck",
]
