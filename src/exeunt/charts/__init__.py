"""Statecharts whose steps are all-or-nothing. Nothing here does I/O: see docs/charts.md."""

from exeunt.charts._cel import cel
from exeunt.charts._errors import ChartError, ReentrantStep
from exeunt.charts._machine import Instance, Machine
from exeunt.charts._scope import Scope
from exeunt.charts._step import Delay, Event, Invocation, Raise, SendParent, SendTo, Step
from exeunt.charts._trace import Result, StepCancelled, StepError, StepFailed, Trace
from exeunt.charts._typed import Assign, Invoke, State, Transition

__all__ = [
    "Assign",
    "ChartError",
    "Delay",
    "Event",
    "Instance",
    "Invocation",
    "Invoke",
    "Machine",
    "Raise",
    "ReentrantStep",
    "Result",
    "Scope",
    "SendParent",
    "SendTo",
    "State",
    "Step",
    "StepCancelled",
    "StepError",
    "StepFailed",
    "Trace",
    "Transition",
    "cel",
]
