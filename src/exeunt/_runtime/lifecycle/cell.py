"""The runtime's side of one actor: its state, and the door to its mailbox."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from contextvars import Context
from math import inf
from threading import Lock, get_ident
from typing import TYPE_CHECKING, Any, Protocol, TypeVarTuple

from exeunt._forks import let_go_in_forks
from exeunt._rules import lifecycle
from exeunt._rules.edges import Edges
from exeunt._rules.lifecycle import NEW, RUNNING, STARTING, Life
from exeunt._rules.reasons import NO_PROC, Panic
from exeunt._runtime.base import causes
from exeunt._runtime.base.causes import Cause
from exeunt._runtime.base.text import seconds
from exeunt._runtime.current import CURRENT
from exeunt._runtime.lifecycle.cleanup import Cleanup
from exeunt._runtime.lifecycle.events import DeadLetter
from exeunt._runtime.lifecycle.ref import Ref
from exeunt._runtime.lifecycle.waits import StartReply
from exeunt._runtime.messaging import delivery
from exeunt._runtime.messaging.handlers import Handler, HandlerTable
from exeunt._runtime.messaging.mailbox import BoundedMailbox, Limit

if TYPE_CHECKING:
    from exeunt._rules.signals import TrapExit
    from exeunt._runtime.base.alarms import Alarm
    from exeunt._runtime.lifecycle.names import RestartBuffer
    from exeunt._runtime.lifecycle.node import Node
    from exeunt._runtime.lifecycle.notices import Monitor
    from exeunt._runtime.lifecycle.placement import Packer
    from exeunt._runtime.lifecycle.spec import Spec
    from exeunt._runtime.messaging.handlers import Message
    from exeunt._runtime.messaging.requests import Request
    from exeunt._runtime.runner import Runner

Args = TypeVarTuple("Args")

_WATCHING = Lock()
let_go_in_forks(_WATCHING, lambda lock: lock.release() if lock.locked() else None)


class ChildRecord(Protocol):
    """A supervisor's record of a child. It hears of the exit in place of the parent's link."""

    restarts: int
    wanted: bool  # if the child ends, it may be replaced

    def keep(self, buffer: RestartBuffer) -> None:
        """Answer for `hold` until the child is back or given up. Safe on any thread."""

    def exited(self, cell: Cell) -> None:
        """Safe on any thread."""


class Cell:
    """Everything that most actors never use is `None` until it is needed."""

    __slots__ = (
        "actor",
        "adopted",
        "awaiting_name",
        "busy",
        "cause",
        "children",
        "cleanup",
        "cleanup_failure",
        "context",
        "dead",
        "edges",
        "fast_thread",
        "followers",
        "handlers",
        "held",
        "interface",
        "kill_alarm",
        "leased",
        "life",
        "mailbox",
        "node",
        "number",
        "origin",
        "packer",
        "parent",
        "pending",
        "queued",
        "raised",
        "record",
        "request",
        "runner",
        "serving",
        "settings",
        "start",
        "stuck",
        "table",
        "trap",
        "turn",
        "watchers",
    )

    # A proxy leaves it to the real actor's node to log its exit, and may not be ours to announce.
    logs = announces = True

    def __init__(
        self, node: Node, spec: Spec[Any], parent: Cell | None, record: ChildRecord | None
    ) -> None:
        self.node = node
        self.number = next(node.numbers)
        self.origin = node.origin
        self.table = kind = spec._table
        self.interface = self.interface_of(spec)  # whose messages it takes
        self.handlers = self.interface.handlers
        self.settings = settings = spec._settings
        self.actor: Any = None
        self.context: Context | None = node.actor_context.copy()
        self.context.run(CURRENT.set, self)

        # Scheduling.
        self.mailbox: deque[Message] | BoundedMailbox | None = None
        if settings.mailbox is not None:
            self.mailbox = BoundedMailbox(settings.mailbox, settings.overflow, self.discard)
        simple = settings.mailbox is None and settings.turn_timeout is None and not node.propagate
        self.fast_thread = node.thread if simple else 0
        self.packer: Packer | None = None
        self.queued = False  # it is in the scheduler's ready queue
        self.busy = False  # it is in a step or a turn, and will look for more work afterwards
        self.serving = False  # it is running and nothing is held: only the mailbox needs a look
        self.runner: Runner | None = None
        self.turn: Handler | None = None  # the running turn, or else the last one
        self.request: Request | None = None  # the running turn's
        self.pending: dict[Request, None] | None = None  # open requests whose turns are over

        # Its life.
        self.life: Life = NEW
        self.dead = False
        self.stuck: bool = False
        self.awaiting_name = settings.name is not None  # it may not start until it has its name
        self.leased = False
        self.start: StartReply | None = StartReply(self, spec)  # until the start has succeeded
        self.trap: TrapExit = (
            kind.cls.trap_exit if settings.trap_exit is None else settings.trap_exit
        )
        self.held: list[Callable[[], object]] | None = None
        self.kill_alarm: Alarm | None = None
        self.cause: Cause | None = None
        self.raised: Panic | None = None
        self.cleanup_failure: Panic | None = None
        self.watchers: dict[Callable[[], object], None] | None = None

        # Its relations.
        self.parent = parent
        self.adopted = False  # it has outlived its parent, and passed to the system
        self.record = record
        self.followers: list[Callable[[Cell], object]] | None = None  # proxies elsewhere
        self.children: dict[Cell, None] | None = None  # those that have not settled
        self.edges: Edges[Cell, Monitor] | None = None
        self.cleanup: Cleanup | None = None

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
        """How long a shutdown allows its own code. A supervisor only waits for its children."""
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

    def activity(self) -> str:
        """What it is doing, to follow its label in a sentence. Safe on any thread."""
        runner, turn, phase = self.runner, self.turn, self.life.phase
        since = runner.since if runner is not None and runner.turn is not None else None
        if since is not None and turn is not None:
            return f"has been in {turn.name}() for {seconds(self.node.loop.time() - since)}"
        if self.node.scheduler.current is self and turn is not None:
            return f"is in {turn.name}()"
        if phase is not RUNNING:
            return f"is {phase.name.lower()}"
        return f"has {queued} queued" if (queued := self.backlog_size()) else "is idle"

    def in_turn(self) -> bool:
        runner = self.runner
        return self.node.scheduler.current is self or bool(runner and runner.turn is not None)

    def backlog_size(self) -> int:
        return len(self.mailbox or ())

    def watch(self, callback: Callable[[], object]) -> None:
        """Call `callback` at publication, whenever it is found stuck, and at settling."""
        with _WATCHING:  # not posted, since a blocked node's watchers must hear of just that
            if self.watchers is None:
                self.watchers = {}
            self.watchers[callback] = None

    def unwatch(self, callback: Callable[[], object]) -> None:
        if (watchers := self.watchers) is not None:
            watchers.pop(callback, None)

    def add_pending(self, request: Request) -> None:
        """Keep a request to be failed at the death point, if nothing answers it first."""
        if self.pending is None:
            self.pending = {}
        self.pending[request] = None

    # The mailbox. `tell` and `ask` go round these where `express` lets them.

    def find(self, method: object) -> Handler:
        return self.interface.find(method)

    def resolve(self) -> Cell:
        return self

    def is_open(self) -> bool:
        return not self.dead

    def limit(self) -> Limit | None:
        return self.mailbox if isinstance(self.mailbox, BoundedMailbox) else None

    def admit(self, message: Message, promised: bool = False) -> bool:
        """Take a message from a sender."""
        handler, args, kwargs, request = message
        if request is not None:
            request.target = self
        if self.dead:
            self.discard(message, "dead")
            if request is not None:
                late = Cause("it had already ended", earlier=causes.cause_chain(self))
                delivery.fail(request, NO_PROC, late)
            return False
        if type(args) is not tuple and self.packer is None:
            opened = delivery.unpacked(self, message)
            return opened is not None and self.admit(opened, promised)
        if handler.invoke is not None:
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

    def enqueue(self, message: Message) -> None:
        """Queue a message whatever the capacity."""
        if not self.dead:
            if self.mailbox is None:
                self.mailbox = deque()
            self.mailbox.append(message)
            self.wake()

    def tell_self(self, method: Callable[..., object], *args: object) -> None:
        """Queue a turn of the runtime's own making, such as a supervisor's reaction to an exit."""
        self.do(Cell.enqueue, (Handler.like(method, method.__name__, method), args, None, None))

    def take_backlog(self) -> list[Message]:
        mailbox, self.mailbox = self.mailbox, None
        if not mailbox:
            return []
        backlog = list(mailbox)
        mailbox.clear()
        return backlog

    def discard(self, message: Message, why: delivery.Why) -> None:
        if self.node.subscribers.active:
            handler, args, kwargs = delivery.contents(self, message)
            name = self.settings.name
            self.node.emit(DeadLetter(self.ref, name, handler.name, why, args, kwargs))

    def wake(self) -> None:
        """See to it that the cell gets a step."""
        if self.busy or self.queued:
            return
        scheduler = self.node.scheduler
        runner = self.runner
        if runner is not None and not scheduler.resting:
            mailbox = self.mailbox
            if mailbox and mailbox[0][0].is_async:
                runner.resume()
                return
        self.queued = True
        scheduler.ready.append(self)
        if not scheduler.armed:
            scheduler.arm()

    begin = wake  # it has its parent and its name, and may start

    def hold(self, action: Callable[[], object]) -> None:
        """Keep a signal until the start is over (S4), or a late notice until the turn pauses."""
        if self.held is None:
            self.held = []
            if self.life.phase is not STARTING:
                self.node.post(self.apply_held)
        self.held.append(action)
        self.serving = False

    def apply_held(self) -> None:
        held, self.held = self.held, None
        if held is not None:
            for action in held:
                action()
            self.serving = self.life.phase is RUNNING
            self.wake()
