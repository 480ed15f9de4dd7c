"""One actor, driven by the rules. Each public method is one atomic step."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from exeunt._rules.lifecycle import Phase
from exeunt._rules.reasons import NO_PROC, Panic

PANIC = Panic(ValueError("planted"))
SUPERVISOR = "sup"


class Signal(NamedTuple):
    source: str
    kind: str
    value: Any = None
    link: int | None = None


@dataclass(eq=False)
class Actor:
    """Every field but `edges` and `out` holds an immutable value, so a shallow copy will do."""

    rules: Any = field(repr=False)
    name: str
    trap: Any
    life: Any = None  # until it is spawned
    edges: Any = None
    code: str | None = None
    held: tuple[Signal, ...] = ()
    mailbox: tuple[Signal, ...] = ()
    request: int | None = None
    owed: frozenset[int] = frozenset()
    released: bool = False
    gone: bool = False  # its jobs and threads
    out: list[tuple[str, Signal]] = field(default_factory=list, repr=False)
    # History, which only the properties read.
    stops: int = 0
    doomed: bool = False
    cut_short: bool = False
    killed: bool = False
    answers: tuple[tuple[int, Any], ...] = ()
    heard: frozenset[tuple[str, str, Any]] = frozenset()
    hooked: frozenset[str] = frozenset()
    late: frozenset[tuple[str, Any]] = frozenset()
    fenced: frozenset[tuple[str, str]] = frozenset()

    @property
    def dead(self) -> bool:
        return self.life is not None and self.life.phase >= Phase.RELEASING

    @property
    def alive(self) -> bool:
        return self.life is not None and not self.dead

    def is_in(self, phase: Phase) -> bool:
        return self.life is not None and self.life.phase == phase

    # The runtime's steps.

    def spawn(self) -> None:
        self.life, self.code = self.rules.lifecycle.NEW, "on_start"

    def can_run(self) -> bool:
        if self.life is None or self.is_in(Phase.SETTLED):
            return False
        return bool(self.code or self.mailbox or self.life.phase > Phase.RUNNING)

    def run(self) -> None:
        if self.code:
            self._return()
        elif self.is_in(Phase.RUNNING):
            self._take()
        elif self.is_in(Phase.RELEASING) and not self.released:
            self.released = True
        else:
            self.gone |= self.is_in(Phase.PUBLISHED)
            self._advance()

    def receive(self, signal: Signal) -> None:
        source, kind, value, _ = signal
        edges = self.edges
        if kind == "ask" and self.dead:
            self.late |= {("ask", value)}
            self.answers += ((value, NO_PROC),)
        elif kind == "link":
            self.late |= {("link", source)} if self.dead and source not in edges.links else set()
            if not edges.accept_link(source):
                self._send(source, "notice", NO_PROC)
        elif kind == "monitor":
            self.late |= {("monitor", source)} if self.dead else set()
            if not edges.accept_monitor(source):
                self._send(source, "down", NO_PROC)
        elif kind == "unlink":
            edges.unlink(source)
            self._send(source, "unlinked")
        elif kind == "unlinked":
            edges.end_unlink(source)
        elif kind == "demonitor":
            edges.drop_monitor(source)
        elif kind == "down":
            if edges.demonitor(source):
                self.heard |= {("monitor", source, value)}
                self.mailbox += (signal,)
        elif kind == "exit" and self.rules.signals.is_kill(value, notice=False):
            self.kill()
        elif not self.dead:
            self._admit(signal._replace(link=edges.links.get(source) if kind == "notice" else None))

    def kill(self) -> None:
        self.killed |= self.alive
        self._force(self.rules.lifecycle.kill(self.life))

    # What its code can do. One that is idle does it in a timer's turn.

    def act(self, action: str, *args: Any) -> None:
        self.code = self.code or "turn"
        getattr(self, f"_{action}")(*args)

    def lift_fence(self, peer: str) -> None:
        self.fenced -= {("link", peer)}

    def _panic(self) -> None:
        self.doomed = True
        self.cut_short |= self.code == "on_start"
        self.life = self.rules.lifecycle.panic(self.life, PANIC)
        self.code = self.request = None

    def _send(self, to: str, kind: str, value: Any = None) -> None:
        self.out.append((to, Signal(self.name, kind, value)))

    def _link(self, peer: str) -> None:
        self.lift_fence(peer)
        if self.edges.link(peer):
            self._send(peer, "link")

    def _unlink(self, peer: str) -> None:
        self.fenced |= {("link", peer)}
        if self.edges.begin_unlink(peer):
            self._send(peer, "unlink")

    def _monitor(self, peer: str) -> None:
        if self.edges.monitor(peer):
            self._send(peer, "monitor")

    def _demonitor(self, peer: str) -> None:
        self.fenced |= {("monitor", peer)}
        if self.edges.demonitor(peer):
            self._send(peer, "demonitor")

    # Signals.

    def _admit(self, signal: Signal) -> None:
        if signal.kind in ("ask", "tell", "drain"):
            self.mailbox += (signal,)
            self.owed |= {signal.value} if signal.kind == "ask" else set()
        elif self.rules.lifecycle.holds_signals(self.life):
            self.held += (signal,)
        else:
            self._apply(signal)

    def _apply(self, signal: Signal) -> None:
        source, kind, reason, link = signal
        lifecycle, signals = self.rules.lifecycle, self.rules.signals
        if kind == "stop":
            self._stop(reason)
            return
        if kind == "notice":
            if not self.edges.take_notice(source, link):
                return
            self.heard |= {("link", source, reason)}
        sender = signals.Sender.PARENT if source == SUPERVISOR else signals.Sender.OTHER
        exiting = self.life.phase > Phase.RUNNING
        effect = signals.effect(self.trap, reason, sender, notice=kind == "notice", exiting=exiting)
        if effect.name == "INTERRUPT":
            self._force(lifecycle.interrupt(self.life, reason))
        elif effect.name in ("DRAIN", "QUEUE"):
            self.mailbox += (signal._replace(kind=effect.name.lower(), link=None),)

    def _stop(self, reason: Any) -> None:
        self.doomed = True
        self.life = self.rules.lifecycle.stop(self.life, reason)

    def _force(self, life: Any) -> None:
        self.doomed = True
        self.cut_short |= self.alive and not self.stops
        self.life = life

    # Turns and phases.

    def _take(self) -> None:
        message, self.mailbox = self.mailbox[0], self.mailbox[1:]
        if message.kind == "drain":
            self._stop(message.value)
        else:
            self.code = "turn"
            self.request = message.value if message.kind == "ask" else None
            self.hooked |= {message.source} if message.kind == "queue" else set()

    def _return(self) -> None:
        code, request, self.code, self.request = self.code, self.request, None, None
        if code == "on_start":
            self.life = self.rules.lifecycle.start(self.life)
            if self.is_in(Phase.RUNNING):
                self._send(SUPERVISOR, "started")
                held, self.held = self.held, ()
                for signal in held:
                    self._apply(signal)
        elif request is not None and not self.life.force:
            self.answers += ((request, "ok"),)
            self.owed -= {request}

    def _advance(self) -> None:
        self.life = self.rules.lifecycle.advance(self.life)
        reason = self.life.reason
        if self.is_in(Phase.STOPPING):
            self.code = "on_stop"
            self.stops += 1
        elif self.is_in(Phase.RELEASING):
            self.edges.close()
            self.answers += tuple((request, reason) for request in sorted(self.owed))
            self.held, self.mailbox, self.owed = (), (), frozenset()
        elif self.is_in(Phase.PUBLISHED):
            for kind, peers in zip(("notice", "down"), self.edges.publish(), strict=True):
                for peer in peers:
                    self._send(peer, kind, reason)
        elif self.is_in(Phase.SETTLED):
            self._send(SUPERVISOR, "settled")
