"""Carries out what `_rules` decides. docs/architecture.md is the theory of operation.

Each package imports only from those below it:

    api                  What users call: Actor, Context, System
    owned | inspection   Jobs, timers, threads and resources | the view from outside
    calls                Streams, and handlers that overlap or can be cancelled
    lifecycle            Start, signals, links, names and exit
    messaging            A message's slow paths: other threads, bounded mailboxes, late answers
    kernel               The hot path: tell, ask, the ready queue and the turns
    base                 What knows of no actor

The rest of Exeunt imports the runtime only from here, and from `inspection`.
"""

from exeunt._runtime.api.actor import Actor
from exeunt._runtime.api.context import Context
from exeunt._runtime.api.decorators import cancellable, concurrent, raises
from exeunt._runtime.api.host import end_untracked, keep_from_forks, serve_until
from exeunt._runtime.api.running import run, run_tree
from exeunt._runtime.api.snapshot import ActorInfo, Snapshot
from exeunt._runtime.api.system import System
from exeunt._runtime.base import alarms, causes
from exeunt._runtime.base.causes import Cause, log
from exeunt._runtime.base.errors import (
    ActorStopped,
    ActorStuck,
    AskTimeout,
    Copyable,
    Deadlock,
    Ended,
    StartAborted,
    StartError,
)
from exeunt._runtime.base.guarded import (
    Guarded,
    above_standard,
    describe_status,
    interpreter,
    require_posix,
    socket_pair,
)
from exeunt._runtime.base.interrupts import Interrupted, is_safe_at, waits_for_actor_code
from exeunt._runtime.base.text import seconds, show, thread_stack
from exeunt._runtime.kernel import BEGUN, CURRENT, DEFERRED, IS_COMPILED, QUEUED, Failed, Handler
from exeunt._runtime.lifecycle import exits, explanations, links, signals, spawning, turns
from exeunt._runtime.lifecycle.cell import Args, Cell, ChildRecord
from exeunt._runtime.lifecycle.errors import NameTaken, ShutdownIncomplete
from exeunt._runtime.lifecycle.events import (
    ActorExited,
    ActorStarted,
    ChildRestarted,
    DeadLetter,
    Event,
    LoopBlocked,
    Stuck,
    Subscribers,
)
from exeunt._runtime.lifecycle.names import Address, Names, RestartBuffer, Route
from exeunt._runtime.lifecycle.node import Node
from exeunt._runtime.lifecycle.notices import Down, Exit, Monitor
from exeunt._runtime.lifecycle.placement import Placement
from exeunt._runtime.lifecycle.ref import Ref
from exeunt._runtime.lifecycle.root import walk
from exeunt._runtime.lifecycle.signals import Signal
from exeunt._runtime.lifecycle.spec import Settings, Spec, check_id, check_spec
from exeunt._runtime.lifecycle.waits import SettledWait, SpawnReply, StartReply, stuck_error
from exeunt._runtime.messaging import delivery
from exeunt._runtime.messaging.delivery import Packer, Parcel, Target, Why
from exeunt._runtime.messaging.handlers import FENCE, Description, HandlerTable, Message, Mode
from exeunt._runtime.messaging.mailbox import BoundedMailbox, Limit
from exeunt._runtime.messaging.reply import Observer, Reply
from exeunt._runtime.messaging.requests import Deferred, Request
from exeunt._runtime.messaging.streams import ReplyStream
from exeunt._runtime.owned.jobs import Job
from exeunt._runtime.owned.processes import Process
from exeunt._runtime.owned.timers import Timer

__all__ = [
    "BEGUN",
    "CURRENT",
    "DEFERRED",
    "FENCE",
    "IS_COMPILED",
    "QUEUED",
    "Actor",
    "ActorExited",
    "ActorInfo",
    "ActorStarted",
    "ActorStopped",
    "ActorStuck",
    "Address",
    "Args",
    "AskTimeout",
    "BoundedMailbox",
    "Cause",
    "Cell",
    "ChildRecord",
    "ChildRestarted",
    "Context",
    "Copyable",
    "DeadLetter",
    "Deadlock",
    "Deferred",
    "Description",
    "Down",
    "Ended",
    "Event",
    "Exit",
    "Failed",
    "Guarded",
    "Handler",
    "HandlerTable",
    "Interrupted",
    "Job",
    "Limit",
    "LoopBlocked",
    "Message",
    "Mode",
    "Monitor",
    "NameTaken",
    "Names",
    "Node",
    "Observer",
    "Packer",
    "Parcel",
    "Placement",
    "Process",
    "Ref",
    "Reply",
    "ReplyStream",
    "Request",
    "RestartBuffer",
    "Route",
    "Settings",
    "SettledWait",
    "ShutdownIncomplete",
    "Signal",
    "Snapshot",
    "SpawnReply",
    "Spec",
    "StartAborted",
    "StartError",
    "StartReply",
    "Stuck",
    "Subscribers",
    "System",
    "Target",
    "Timer",
    "Why",
    "above_standard",
    "alarms",
    "cancellable",
    "causes",
    "check_id",
    "check_spec",
    "concurrent",
    "delivery",
    "describe_status",
    "end_untracked",
    "exits",
    "explanations",
    "interpreter",
    "is_safe_at",
    "keep_from_forks",
    "links",
    "log",
    "raises",
    "require_posix",
    "run",
    "run_tree",
    "seconds",
    "serve_until",
    "show",
    "signals",
    "socket_pair",
    "spawning",
    "stuck_error",
    "thread_stack",
    "turns",
    "waits_for_actor_code",
    "walk",
]
