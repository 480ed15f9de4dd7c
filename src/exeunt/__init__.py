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
from exeunt._runtime.api.actor import Actor, raises
from exeunt._runtime.api.context import Context
from exeunt._runtime.api.running import run
from exeunt._runtime.api.snapshot import ActorInfo, Snapshot
from exeunt._runtime.api.system import System
from exeunt._runtime.base.errors import (
    ActorStopped,
    ActorStuck,
    AskTimeout,
    Deadlock,
    NameTaken,
    ShutdownIncomplete,
    StartError,
)
from exeunt._runtime.lifecycle.names import Address
from exeunt._runtime.lifecycle.notices import Down, Exit, Monitor
from exeunt._runtime.lifecycle.ref import Ref
from exeunt._runtime.lifecycle.spec import Spec
from exeunt._runtime.messaging.reply import Reply
from exeunt._runtime.messaging.requests import Deferred
from exeunt._runtime.owned.jobs import Job
from exeunt._runtime.owned.processes import Process
from exeunt._runtime.owned.timers import Timer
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
