"""An actor runtime in which every ending is accounted for."""

from exeunt._placement.process import OnProcess
from exeunt._placement.thread import OnThread
from exeunt._rules.reasons import (
    ExitReason,
    Failure,
    Kill,
    Killed,
    NoConnection,
    NoProc,
    Normal,
    Panic,
    Shutdown,
)
from exeunt._rules.restart import Backoff
from exeunt._runtime.actor import Actor, raises
from exeunt._runtime.context import Context
from exeunt._runtime.errors import (
    ActorStopped,
    ActorStuck,
    AskTimeout,
    Deadlock,
    NameTaken,
    ShutdownIncomplete,
    StartError,
)
from exeunt._runtime.jobs import Job
from exeunt._runtime.names import Address
from exeunt._runtime.notices import Down, Exit, Monitor
from exeunt._runtime.processes import Process
from exeunt._runtime.ref import Ref
from exeunt._runtime.reply import Reply
from exeunt._runtime.requests import Deferred
from exeunt._runtime.running import run
from exeunt._runtime.snapshot import ActorInfo, Snapshot
from exeunt._runtime.spec import Spec
from exeunt._runtime.system import System
from exeunt._runtime.timers import Timer
from exeunt._supervision.child import ChildError, ChildInfo
from exeunt._supervision.dynamic import DynamicSupervisor
from exeunt._supervision.pool import Pool
from exeunt._supervision.supervisor import Supervisor

__all__ = [
    "Actor",
    "ActorInfo",
    "ActorStopped",
    "ActorStuck",
    "Address",
    "AskTimeout",
    "Backoff",
    "ChildError",
    "ChildInfo",
    "Context",
    "Deadlock",
    "Deferred",
    "Down",
    "DynamicSupervisor",
    "Exit",
    "ExitReason",
    "Failure",
    "Job",
    "Kill",
    "Killed",
    "Monitor",
    "NameTaken",
    "NoConnection",
    "NoProc",
    "Normal",
    "OnProcess",
    "OnThread",
    "Panic",
    "Pool",
    "Process",
    "Ref",
    "Reply",
    "Shutdown",
    "ShutdownIncomplete",
    "Snapshot",
    "Spec",
    "StartError",
    "Supervisor",
    "System",
    "Timer",
    "raises",
    "run",
]
