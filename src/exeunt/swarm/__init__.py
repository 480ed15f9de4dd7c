"""Teams of agents, with a handoff that stops the source first: see docs/swarm.md."""

from exeunt.swarm._agents import Agent, Command
from exeunt.swarm._swarm import Swarm
from exeunt.swarm._task import HandoffError, Retryable, SwarmError, Task
from exeunt.swarm._work import Inbox, Work

__all__ = [
    "Agent",
    "Command",
    "HandoffError",
    "Inbox",
    "Retryable",
    "Swarm",
    "SwarmError",
    "Task",
    "Work",
]
