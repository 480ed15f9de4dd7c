"""Tools for testing actors. The pytest fixtures load by themselves: see docs/testing.md."""

from exeunt.testing._clock import virtual_loop
from exeunt.testing._idle import idle
from exeunt.testing._placement import OnSimulatedNode
from exeunt.testing._recorder import Recorder
from exeunt.testing._scheduler import SimulatedPanic
from exeunt.testing._simulation import simulated_loop, strikes

__all__ = [
    "OnSimulatedNode",
    "Recorder",
    "SimulatedPanic",
    "idle",
    "simulated_loop",
    "strikes",
    "virtual_loop",
]
