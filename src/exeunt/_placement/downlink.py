"""The channel to a worker process, at the end that started it."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import Any, Protocol

from exeunt._placement import codec
from exeunt._placement.channel import Channel, Frame, Key, Transport
from exeunt._placement.proxy import Proxy
from exeunt._placement.vigil import Vigil
from exeunt._rules.lifecycle import PUBLISHED, SETTLED, STARTING
from exeunt._rules.reasons import KILLED, NO_CONNECTION, ExitReason
from exeunt._runtime import alarms, causes, delivery, signals, spawning
from exeunt._runtime.causes import Cause
from exeunt._runtime.cell import Cell, Ward
from exeunt._runtime.handlers import Kind
from exeunt._runtime.names import Hold
from exeunt._runtime.node import Node
from exeunt._runtime.ref import Target
from exeunt._runtime.reply import Reply
from exeunt._runtime.spec import Spec

_EXIT_GRACE = 2.0  # for a worker that has no actor left
_LOOK_EVERY = 0.005


class Worker(Transport, Protocol):
    """A transport that owns the process at its other end. It ends by calling `Downlink.gone`."""

    def dismiss(self) -> None:
        """Let the process exit."""

    def kill(self) -> None: ...


class Placed(Proxy):
    """The proxy of the actor that a process is started for."""

    __slots__ = ()

    channel: Downlink

    def __init__(
        self, channel: Downlink, spec: Spec[Any], parent: Cell | None, ward: Ward | None
    ) -> None:
        super().__init__(channel, spec, parent, ward)
        self.announces = True
        self._early = []

    @staticmethod
    def model_of(spec: Spec[Any]) -> Kind:
        kind: Kind = spec._kind.cls._exeunt_cell.model_of(spec)
        return kind

    def begin(self) -> None:
        assert self.start is not None and self.start.spec is not None
        spec, self.start.spec = self.start.spec, None
        early, self._early = self._early, None
        spawning.start_clock(self)
        self.channel.launch(self, spec)
        for action in early or ():
            action()

    def relay(self, operation: Callable[..., object], args: tuple[Any, ...]) -> None:
        if self._early is None:
            super().relay(operation, args)
        elif operation is spawning.grant:
            operation(self)
        elif operation is spawning.refuse:
            self.let_go()
            operation(self, *args)
        elif operation is signals.kill:
            self.logs = True
            self.end(KILLED, Cause("killed", earlier=args[0]))
            self.let_go()
        else:
            self._early.append(partial(self.do, operation, *args))


class Downlink(Channel):
    """Keeps a proxy of every actor in the worker, so that each is accounted for if it is lost."""

    def __init__(self, hub: Node, limit: int, start: Callable[[Downlink], Worker]) -> None:
        super().__init__(hub, limit)
        self._start = start
        self._root: Placed
        self._worker: Worker | None = None
        self._population: set[Proxy] = set()
        self._holds: dict[str, Hold] = {}
        self._leases: dict[Key, alarms.Alarm] = {}
        self._killed_for: Cause | None = None
        self._exit_alarm: alarms.Alarm | None = None
        self.survey: dict[Key, Any] = {}
        self.surveyed_at = 0.0
        ping = partial(self.send, "ping")
        self._vigil = Vigil(hub, self._population, ping, lambda _, why: self.kill(why))

    def launch(self, root: Placed, spec: Spec[Any]) -> None:
        hub = self.hub
        self._root = self.proxies[root.key] = hub.known[root.key] = root
        self._population.add(root)
        try:
            spec = Spec(
                spec._kind, spec._args, spec._kwargs, replace(spec._settings, placement=None)
            )
            values = {
                var: value for var, value in hub.actor_context.items() if var in hub.propagate
            }
            setting = (hub.propagate, values, hub.tracer, hub.lookout is not None)
            cargo = codec.pack((spec, *setting), f"The spec of {root}", self.limit)
            self.transport = self._worker = self._start(self)
        except Exception as error:
            root.raised = panic = causes.capture(error)
            self._close(panic, causes.of_panic(panic, "its placement"))
            return
        hub.outposts[self] = None
        self.send("prepare", [os.path.abspath(entry) for entry in sys.path], _log_levels())
        for holder in hub.names.holders.values():
            self._send_name(holder)
        hub.names.followers.append(self._send_name)
        parent = self.introduce(root.parent) if root.parent else None
        self.send("boot", root.key, parent, self.to_wire(cargo))

    def gone(self, reason: ExitReason, what: str) -> None:
        """The process and its descendants are no more. `what` says what became of it."""
        if self._killed_for is not None:
            self._close(KILLED, Cause("killed with its process", earlier=self._killed_for))
        else:
            self._close(reason, Cause("{}", what))

    def kill(self, why: Cause | None) -> None:
        if self._killed_for is None and self._worker is not None and not self.closed:
            self._killed_for = why or Cause("it would not stop")
            self._worker.kill()

    def expect_exit(self, proxy: Proxy, why: Cause | None) -> None:
        cause = Cause("{} did not stop", str(proxy), earlier=why)
        alarm = self.hub.alarms.after(proxy.grace, partial(self._kill_unless_dead, proxy, cause))
        proxy.watch(partial(alarms.cancel, alarm))

    def expect_settling(self, proxy: Proxy) -> None:
        if not self.closed:
            self._vigil.keep(proxy)

    def has_settled(self, proxy: Proxy) -> bool:
        self._population.discard(proxy)
        if self._population or not proxy.announces:
            return super().has_settled(proxy)
        if self._exit_alarm is None:
            self._dismiss(self.hub.loop.time() + proxy.grace)
        return False

    def find_target(self, key: Any) -> Target | None:
        hub = self.hub
        return hub.names.route(hub, key, None) if isinstance(key, str) else hub.known.get(key)

    def on_state(self, key: Key, state: Frame) -> None:
        # What is stuck in a worker is about to be ended with it.
        super().on_state(key, (*state[:3], False))

    def on_born(self, introduction: Frame, parent: Key | None) -> None:
        identity, _, state = introduction
        proxy = self.meet(identity, False, (STARTING, False, None, False))
        assert isinstance(proxy, Proxy)
        proxy.parent, proxy.announces = self.proxies.get(parent) if parent else None, True
        self._population.add(proxy)
        spawning.enter(proxy)
        self.on_state(proxy.key, state)

    def on_adopted(self, key: Key) -> None:
        if proxy := self.proxies.get(key):
            self.hub.root.adopt(proxy)

    def on_hold(self, key: Key) -> None:
        if proxy := self.proxies.get(key):
            self._holds = {n: h for n, h in self._holds.items() if self.hub.names.holds.get(n) is h}
            self._holds[proxy.settings.name or ""] = self.hub.names.hold_for(proxy)

    def on_give_up(self, name: str) -> None:
        if hold := self._holds.pop(name, None):
            hold.give_up()

    def on_pass_up(self, name: str) -> None:
        if hold := self._holds.pop(name, None):
            self._pass_up(hold)

    def on_lease(self, key: Key, seconds: float, wire: Any) -> None:
        if key not in self._leases:
            self._leases[key] = self.hub.alarms.after(seconds, partial(self._lease_over, key, wire))

    def on_end_lease(self, key: Key) -> None:
        alarms.cancel(self._leases.pop(key, None))

    def on_ending(self, key: Key) -> None:
        if proxy := self.proxies.get(key):
            self.expect_settling(proxy)

    def request_survey(self, patience: float, chosen: Key | None) -> None:
        self.send("survey", patience, chosen)

    def on_surveyed(self, survey: dict[Key, Any]) -> None:
        self.survey, self.surveyed_at = survey, monotonic()

    def on_telemetry(self, report: tuple[Any, ...]) -> None:
        if self.hub.tracer is not None:
            self.hub.tracer.receive(report)

    def on_pong(self) -> None:
        self._vigil.answered()

    def on_stuck(self, text: str) -> None:
        self.kill(Cause("{}", text))

    def on_event(self, wire: Any) -> None:
        packed = self.from_wire(wire)
        if self.hub.subscribers.active:
            self.hub.emit(packed.load(self.hub))

    def on_log(self, fields: dict[str, Any]) -> None:
        logger = logging.getLogger(fields["name"])
        if logger.isEnabledFor(fields["levelno"]):
            logger.handle(logging.makeLogRecord(fields))

    def on_system(self, serial: int, method: str, wire: Any) -> None:
        """An actor in the worker has called `spawn` or `shutdown` on its system."""
        try:
            reply = getattr(self.hub.system, method)(*self.from_wire(wire).load(self.hub))
        except Exception as error:
            reply = Reply(self.hub)
            reply._fail(error)
        reply._join(partial(self.hub.call, self._system_answered, serial, method, reply))

    def _system_answered(self, serial: int, method: str, reply: Reply[Any]) -> None:
        sealed = self._seal(reply._outcome[0], method)
        self.send("reply", serial, None, self.to_wire(sealed.packed), sealed.failed)

    def _dismiss(self, deadline: float) -> None:
        """No actor is left, but an answer that one has forwarded must still come this way."""
        hub = self.hub
        if self.asked and hub.loop.time() < deadline:
            self._exit_alarm = hub.alarms.after(_LOOK_EVERY, partial(self._dismiss, deadline))
        elif self._worker is not None:
            self._exit_alarm = hub.alarms.after(_EXIT_GRACE, partial(self.kill, None))
            self._worker.dismiss()

    def _send_name(self, cell: Cell) -> None:
        if cell is not self._root:
            self.send("name", self.introduce(cell))

    def _lease_over(self, key: Key, wire: Any) -> None:
        why = self.from_wire(wire).load(self.hub)
        self.kill(Cause("in {}, {}", str(self.proxies.get(key, "it")), str(why)))

    def _kill_unless_dead(self, proxy: Proxy, why: Cause) -> None:
        if not proxy.dead:
            self.kill(why)

    def _pass_up(self, hold: Hold) -> None:
        if self._root.ward is not None:
            self._root.ward.keep(hold)
        else:
            hold.give_up()

    def _close(self, reason: ExitReason, cause: Cause) -> None:
        if self.closed:
            return
        self.close(clean=not self._population)
        self._vigil.end()
        self.hub.outposts.pop(self, None)
        names = self.hub.names
        if self._send_name in names.followers:
            names.followers.remove(self._send_name)
        for alarm in (self._exit_alarm, *self._leases.values()):
            alarms.cancel(alarm)
        proxies = list(self.proxies.values())
        for proxy in proxies:
            if (
                proxy.announces
                and proxy is not self._root
                and proxy.settings.name
                and not proxy.dead
            ):
                self.on_hold(proxy.key)
        for hold in self._holds.values():
            self._pass_up(hold)

        asked, self.asked = self.asked, {}
        for request in asked.values():
            request.withdraw = None
            target = request.target
            if isinstance(target, Proxy) and target.life.phase < PUBLISHED:
                target.owe(request)
            else:  # its actor had forwarded it, and then ended
                delivery.fail(request, NO_CONNECTION, Cause("its process has ended"))
        # Together, so that no one who hears of one finds another of them still alive.
        for proxy in proxies:
            proxy.end(reason, cause)
        for proxy in proxies:
            self.forget(proxy)
            if proxy.life.phase is not SETTLED:
                proxy.let_go()


def _log_levels() -> dict[str, int]:
    loggers = list(logging.root.manager.loggerDict.items())
    levels = {name: lg.level for name, lg in loggers if isinstance(lg, logging.Logger) and lg.level}
    return {"": logging.root.level, **levels}


def place(
    hub: Node,
    spec: Spec[Any],
    parent: Cell | None,
    ward: Ward | None,
    limit: int,
    start: Callable[[Downlink], Worker],
) -> Cell:
    return Placed(Downlink(hub, limit, start), spec, parent, ward)
