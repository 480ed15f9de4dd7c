"""The runtime's side of one actor: its life, its relations, and who is let into its mailbox."""

from __future__ import annotations

from asyncio import current_task
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from math import inf
from threading import Lock, get_ident
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, TypeVarTuple

from exeunt._forks import let_go_in_forks
from exeunt._rules import lifecycle
from exeunt._rules.edges import Edges
from exeunt._rules.lifecycle import RUNNING, STARTING
from exeunt._rules.reasons import NO_PROC, Panic
from exeunt._runtime.base.causes import Cause
from exeunt._runtime.base.text import seconds
from exeunt._runtime.kernel import QUEUED, BaseCell, Handler
from exeunt._runtime.lifecycle import explanations, turns
from exeunt._runtime.lifecycle.cleanup import Calls, Cleanup
from exeunt._runtime.lifecycle.events import DeadLetter
from exeunt._runtime.lifecycle.notices import Exit, Monitor
from exeunt._runtime.lifecycle.ref import Ref
from exeunt._runtime.lifecycle.waits import StartReply
from exeunt._runtime.messaging import delivery
from exeunt._runtime.messaging.handlers import HandlerTable
from exeunt._runtime.messaging.mailbox import BoundedMailbox, Limit

if TYPE_CHECKING:
    from exeunt._rules.signals import TrapExit
    from exeunt._runtime.lifecycle.names import RestartBuffer
    from exeunt._runtime.lifecycle.node import Node
    from exeunt._runtime.lifecycle.signals import Signal
    from exeunt._runtime.lifecycle.spec import Spec
    from exeunt._runtime.messaging.delivery import Packer
    from exeunt._runtime.messaging.handlers import Message
    from exeunt._runtime.messaging.requests import Request

Args = TypeVarTuple("Args")

_WATCHING = Lock()
let_go_in_forks(_WATCHING, lambda lock: lock.release() if lock.locked() else None)


class ChildRecord(Protocol):
    """A supervisor's record of a child. It hears of the exit in place of the parent's link."""

    restarts: int
    wanted: bool  # if the child ends, it may be replaced

    def keep(self, buffer: RestartBuffer) -> None:
        """Keep `buffer` until the child is back or given up. Safe on any thread."""

    def exited(self, cell: Cell) -> None:
        """The child's exit has been published. Safe on any thread."""


class Cell(BaseCell):
    """One actor, from its spawn until it has settled. A `Ref` keeps it for the exit reason.

    Only its node's thread changes it, except where a field says otherwise. Whatever most actors
    never use is `None` until it is needed, since there may be millions.
    """

    __slots__ = (
        "adopted",
        "cause",
        "children",
        "cleanup",
        "cleanup_failure",
        "edges",
        "followers",
        "origin",
        "parent",
        "raised",
        "record",
        "settings",
        "start",
        "stuck",
        "table",
        "watchers",
    )

    node: Node
    request: Request | None

    # What a pool's cell and a proxy change.
    uses_mailbox: ClassVar[bool] = True  # ordinary messages go into the kernel's mailbox
    is_remote: ClassVar[bool] = False
    packer: Packer | None = None
    # A proxy leaves it to the real actor's node to log its exit, and may not be ours to announce.
    logs = announces = True

    def __init__(
        self, node: Node, spec: Spec[Any], parent: Cell | None, record: ChildRecord | None
    ) -> None:
        self.origin = node.origin
        self.table = table = spec._table
        self.settings = settings = spec._settings
        mailbox, timed, is_usual = None, settings.turn_timeout is not None, self.uses_mailbox
        if is_usual and settings.mailbox is not None:
            mailbox = BoundedMailbox(settings.mailbox, settings.overflow, self.discard)
        handlers = (table if is_usual else self.interface).handlers
        fast = is_usual and mailbox is None and not node.propagate
        BaseCell.__init__(
            self, node, next(node.numbers), handlers, mailbox, fast, timed, self.is_remote
        )

        self.start: StartReply | None = StartReply(self, spec)  # until the start has succeeded
        self.cause: Cause | None = None  # why it is exiting
        self.raised: Panic | None = None  # by its own code, so its exit logs the traceback
        self.cleanup_failure: Panic | None = None
        self.stuck: bool = False  # the main node sets this too, while this one's thread is blocked
        self.watchers: dict[Callable[[], object], None] | None = None  # changed by any thread

        self.parent = parent
        self.adopted = False  # it has outlived its parent, and passed to the system
        self.record = record
        # These report its life to its proxies in other processes. The main node replaces the list.
        self.followers: list[Callable[[Cell], object]] | None = None
        self.children: dict[Cell, None] | None = None  # those that have not settled
        self.edges: Edges[Cell, Monitor] | None = None
        self.cleanup: Cleanup | None = None

    # The kernel's hooks.
    advance = turns.advance
    turn_began = turns.turn_began
    turn_ended = turns.turn_ended
    task_cancelled = turns.task_cancelled
    crashed = turns.crashed

    cancel_turn = turns.cancel_turn
    wake = BaseCell.schedule  # something has changed that it must act on
    begin = BaseCell.schedule  # it has its parent and its name, and may start

    @property
    def trap(self) -> TrapExit:
        trap = self.settings.trap_exit
        return self.table.cls.trap_exit if trap is None else trap

    @trap.setter
    def trap(self, value: TrapExit) -> None:
        self.settings = replace(self.settings, trap_exit=value)

    @property
    def interface(self) -> HandlerTable:
        """Whose messages it takes. For a pool, that is its workers'."""
        return self.table

    @staticmethod
    def interface_of(spec: Spec[Any]) -> HandlerTable:
        return spec._table

    def __str__(self) -> str:
        place = self.origin.partition(":")[2]
        return f"{self.settings.name or self.table.cls.__name__}#{place}{self.number}"

    @property
    def key(self) -> tuple[str, int]:
        """The same for this actor in every process, and for no other."""
        return self.origin, self.number

    def do(self, operation: Callable[[Cell, *Args], object], *args: *Args) -> None:
        """Apply `operation` to this actor, on its own node. Safe on any thread."""
        if self.node.thread == get_ident():
            operation(self, *args)
        else:
            self.node.call_urgently(operation, self, *args)

    def report(self) -> None:
        """Tell the followers that its life has moved on."""
        for follower in list(self.followers or ()):
            follower(self)

    @property
    def ref(self) -> Ref[Any]:
        return Ref(self, self.interface.cls.ask_timeout)

    @property
    def ask_timeout(self) -> float | None:
        timeout: float | None = self.interface.cls.ask_timeout
        return timeout

    @property
    def class_name(self) -> str:
        return str(self.interface.cls.__name__)

    @property
    def grace(self) -> float:
        return lifecycle.grace(self.settings.shutdown_timeout)

    @property
    def patience(self) -> float:
        """Seconds that its own code may take at a shutdown. A supervisor has no such code."""
        if (timeout := self.settings.shutdown_timeout) is not None:
            return timeout + self.grace
        return 0 if self.table.cls._exeunt_settings.shutdown_timeout is None else inf

    def expect_end(self) -> None:
        """It has been told to end, so its node must not stay blocked. Safe on any thread."""
        if self.node.watchdog is not None:
            self.node.watchdog.expect_end(self)

    def need_edges(self) -> Edges[Cell, Monitor]:
        """Its links and monitors. Until it has a table, its one link is to its parent."""
        if self.edges is None:
            self.edges = Edges()
            if self.dead:
                self.edges.close()
            elif self.parent is not None:
                self.edges.link(self.parent)
        return self.edges

    def need_cleanup(self) -> Cleanup:
        if self.cleanup is None:
            self.cleanup = Cleanup(self)
        return self.cleanup

    @property
    def calls(self) -> Calls | None:
        return None if (cleanup := self.cleanup) is None else cleanup.calls

    def expect_exit(self, timeout: float = inf) -> None:
        """An exit has been requested, perhaps with a kill to follow. No stream may hold it up."""
        cleanup, until = self.need_cleanup(), self.node.deadlines.now() + timeout / 2
        cleanup.readers_until = min(until, cleanup.readers_until or inf)
        if cleanup.calls is not None:
            cleanup.calls.exit_requested()

    # What it is doing. These are safe on any thread.

    def activity(self) -> str:
        """To follow its label in a sentence."""
        runner, turn, phase = self.runner, self.turn, self.life.phase
        since = runner.since if runner is not None and runner.coroutine is not None else None
        if turn is not None and (since is not None or self.in_turn()):
            name = f"the stream {turn.name}()" if self.stream_name() else f"{turn.name}()"
            if since is None:
                return f"is in {name}"
            return f"has been in {name} for {seconds(self.node.loop.time() - since)}"
        doing = [f"is {phase.name.lower()}"] if phase is not RUNNING else []
        if running := self.running_calls():
            calls = (f"{n:,} call{'s' * (n > 1)} of {name}()" for name, n in running.items())
            doing.append(f"is running {', '.join(calls)}")
        if phase is RUNNING and (queued := self.waiting_count()):
            doing.append(f"has {queued} queued")
        if name := self.stream_name():
            doing.append(f"is held up by the stream {name}()")
        return " and ".join(doing) or "is idle"

    def waiting_count(self) -> int:
        """Its backlog, and the calls that wait under a limit."""
        return self.backlog_size() + (calls.waiting_count() if (calls := self.calls) else 0)

    def running_calls(self) -> Counter[str]:
        return calls.running_counts() if (calls := self.calls) else Counter()

    def stream_name(self) -> str:
        """The handler of the stream that holds its turn, if any."""
        stream = calls.streaming() if (calls := self.calls) else None
        return "" if stream is None else stream.name

    def holds_up(self, stream: Request, request: Request) -> bool:
        """Whether `stream` holds its turn, with `request` in the mailbox behind it."""
        is_queued = request.stage == QUEUED and request not in (self.pending or ())
        return is_queued and (calls := self.calls) is not None and calls.streaming() is stream

    def is_in_call(self) -> bool:
        """Whether the running task is one of its concurrent calls."""
        return (calls := self.calls) is not None and current_task() in calls.tasks()

    def in_turn(self) -> bool:
        runner = self.runner
        return self.node.current is self or bool(runner and runner.coroutine is not None)

    def describe_signal(self, signal: Signal) -> Exit:
        return Exit(signal.source.ref if signal.source else None, signal.reason)

    def watch(self, callback: Callable[[], object]) -> None:
        """Call `callback` at publication, whenever it is found stuck, and at settling."""
        with _WATCHING:  # not posted: a watcher must also hear that the node is blocked
            if self.watchers is None:
                self.watchers = {}
            self.watchers[callback] = None

    def unwatch(self, callback: Callable[[], object]) -> None:
        if (watchers := self.watchers) is not None:
            watchers.pop(callback, None)

    # As a target of messages. The fast path of `tell` and `ask` goes round these.

    def find(self, method: object, stream: bool = False) -> Handler:
        return self.interface.find(method, stream)

    def resolve(self) -> Cell:
        return self

    def is_open(self) -> bool:
        return not self.dead

    def limit(self) -> Limit | None:
        return self.mailbox if isinstance(self.mailbox, BoundedMailbox) else None

    def admit(self, message: Message, promised: bool = False) -> bool:
        """Take a message from a sender. Returns whether it was accepted."""
        handler, args, kwargs, request = message
        if request is not None:
            request.target = self
        if self.dead:
            self.discard(message, "dead")
            if request is not None:
                late = Cause("it had already ended", earlier=explanations.cause_chain(self))
                delivery.fail(request, NO_PROC, late)
            return False
        if type(args) is not tuple and self.packer is None:
            opened = delivery.unpacked(self, message)
            return opened is not None and self.admit(opened, promised)
        if not handler.is_ordinary:
            self.enqueue(message)
            return True
        if isinstance(limit := self.limit(), BoundedMailbox):
            admitted = limit.offer(message, promised)
            self.wake()
            return admitted
        if request is None or not request.is_send:
            self.enqueue(message)
        elif request._finish(None):
            self.enqueue((handler, args, kwargs, None))
        return True

    def tell_self(self, method: Callable[..., object], *args: object) -> None:
        """Queue a turn of the runtime's own making, such as a supervisor's reaction to an exit."""
        self.do(Cell.enqueue, (Handler.like(method, method.__name__, method), args, None, None))

    def discard(self, message: Message, why: delivery.Why) -> None:
        if self.node.subscribers.active:
            handler, args, kwargs = delivery.contents(self, message)
            name = self.settings.name
            self.node.emit(DeadLetter(self.ref, name, handler.name, why, args, kwargs))

    def hold(self, action: Callable[[], object]) -> None:
        """Keep a signal until the start is over (S4), or a late notice until the turn pauses."""
        if self.held is None and self.life.phase is not STARTING:
            self.node.post(self.apply_held)
        self.add_held(action)

    def apply_held(self) -> None:
        if self.held is not None:
            for action in self.take_held():
                action()
            self.wake()
