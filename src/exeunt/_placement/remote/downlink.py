"""The host's end of the channel to a worker."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from time import monotonic
from typing import Any, Protocol

from exeunt._placement import codec
from exeunt._placement.deadline import Deadline
from exeunt._placement.frames import Frame, Key
from exeunt._placement.heartbeat import Heartbeat
from exeunt._placement.remote import inheritance
from exeunt._placement.remote.backlog import Backlog
from exeunt._placement.remote.channel import Channel, Transport
from exeunt._placement.remote.proxy import Proxy
from exeunt._placement.remote.watchdog import ProcessWatchdog, Watched
from exeunt._rules.lifecycle import PUBLISHED, SETTLED, STARTING
from exeunt._rules.reasons import KILLED, NO_CONNECTION, ExitReason, Failure
from exeunt._runtime import (
    QUEUED,
    Cause,
    Cell,
    ChildRecord,
    DeadLetter,
    HandlerTable,
    Message,
    Node,
    Reply,
    RestartBuffer,
    Spec,
    Target,
    alarms,
    causes,
    delivery,
    log,
    seconds,
    signals,
    spawning,
    turns,
)

_EXIT_GRACE = 2.0  # for a worker that has no actor left
_POLL_INTERVAL = 0.005
_SMALLEST_SWEEP = 64


class Worker(Transport, Watched, Protocol):
    """A transport that owns the process at its other end. It ends by calling `Downlink.gone`."""

    kill_timeout: float  # if it is not known to be gone this long after a kill, it is stuck

    def dismiss(self) -> None:
        """Let the process exit."""

    def kill(self) -> None: ...


class RootProxy(Proxy):
    """The proxy of the actor that a worker is started for. Its start launches the worker."""

    __slots__ = ()

    channel: Downlink

    def __init__(
        self, channel: Downlink, spec: Spec[Any], parent: Cell | None, record: ChildRecord | None
    ) -> None:
        super().__init__(channel, spec, parent, record)
        self.announces = True
        self._early = []

    @staticmethod
    def interface_of(spec: Spec[Any]) -> HandlerTable:
        table: HandlerTable = spec._table.cls._exeunt_cell.interface_of(spec)
        return table

    def begin(self) -> None:
        assert self.start is not None and self.start.spec is not None
        spec, self.start.spec = self.start.spec, None
        turns.start_clock(self)
        self.channel.launch(self, spec)
        self._catch_up()

    def _catch_up(self) -> None:
        """Make the calls that were put off, now that it has a process or never will."""
        early, self._early = self._early, None
        for action in early or ():
            action()

    def relay(self, operation: Callable[..., object], args: tuple[Any, ...]) -> None:
        if self._early is None:
            super().relay(operation, args)
        elif operation is spawning.grant:
            operation(self)
        elif operation is spawning.refuse:
            self.detach()
            operation(self, *args)
            self._catch_up()
        elif operation is signals.kill:
            self.logs = True
            self.end(KILLED, Cause("killed", earlier=args[0]))
            self.detach()
            self._catch_up()
        else:
            self._early.append(partial(self.do, operation, *args))


class Downlink(Channel):
    """Runs one worker, from its launch until its process is gone.

    It keeps a proxy of every actor in the worker, so that each gets its exit if the worker is lost.

    Args:
        start: Starts the process, and returns the transport to it.
    """

    leads_to_worker = True

    def __init__(self, main_node: Node, limit: int, start: Callable[[Downlink], Worker]) -> None:
        super().__init__(main_node, limit)
        self.backlog = Backlog(self._take_back)
        self._start = start
        self._root: RootProxy
        self._worker: Worker | None = None
        self._watchdog: ProcessWatchdog | None = None
        self._heartbeat: Heartbeat | None = None
        self._actors: dict[Proxy, None] = {}  # those in the worker that have not settled
        self._buffers: dict[str, RestartBuffer] = {}  # kept for the worker's names
        self._sweep_buffers_at = _SMALLEST_SWEEP
        self._ending: tuple[ExitReason, Cause] | None = None  # if this end has decided it
        self._exit_alarm: alarms.Alarm | None = None
        self._overdue: Deadline | None = None  # set once the process has been killed
        self._dismiss_by = 0.0
        self._has_read_all = False  # the worker has echoed the `sync` after its last actor
        self.survey: dict[Key, Any] = {}
        self.surveyed_at = 0.0

    def launch(self, root: RootProxy, spec: Spec[Any]) -> None:
        main_node = self.main_node
        self._root = self.proxies[root.key] = main_node.known[root.key] = root
        self._actors[root] = None
        try:
            spec = Spec(
                spec._table, spec._args, spec._kwargs, replace(spec._settings, placement=None)
            )
            values = {
                var: value
                for var, value in main_node.actor_context.items()
                if var in main_node.propagate
            }
            setting = (
                main_node.propagate,
                values,
                main_node.tracer,
                main_node.inspector is not None,
            )
            payload = codec.pack((spec, *setting), f"The spec of {root}", self.limit)
            inherited = inheritance.gather()
            self.transport = self._worker = worker = self._start(self)
        except Exception as error:
            root.raised = panic = causes.capture(error)
            self._close(panic, causes.of_panic(panic, "its placement"))
            self._detach_proxies()
            return
        self._watchdog = ProcessWatchdog(worker, root, self._actors, self.kill)
        ping = partial(self.send, "ping")
        self._heartbeat = Heartbeat(main_node, self._actors, ping, self._give_up)
        main_node.workers[self] = None
        self.send("prepare", inherited)
        main_node.subscribers.on_wanted[self._want_dead_letters] = None
        if main_node.subscribers.wanted:
            self._want_dead_letters()
        for holder in main_node.names.holders.values():
            self._send_name(holder)
        main_node.names.followers.append(self._send_name)
        parent = self.export_cell(root.parent) if root.parent else None
        self.send("boot", root.key, parent, self.to_wire(payload))

    def gone(self, reason: ExitReason, what: str) -> None:
        """The process and its descendants have ended. `what` says how, for the actors' causes."""
        if self._overdue is not None:
            self._overdue.cancel()
        self._close(*self._ending or (reason, Cause("{}", what)))
        self._detach_proxies()

    def kill(self, why: Cause | None) -> None:
        why = why or Cause("it would not stop")
        self._ending = self._ending or (KILLED, Cause("killed with its process", earlier=why))
        self.end_worker()

    def end_worker(self) -> None:
        """Kill the process. If that cannot be seen to have worked, its actors are stuck."""
        if self._overdue is None and self._worker is not None and not self.closed:
            self._overdue = Deadline(self.main_node, self._worker.kill_timeout, self._leave_stuck)
            self._worker.kill()

    def end_broken(self, what: str) -> None:
        self._ending = self._ending or (Failure(what), Cause("lost: {}", what))
        self.end_worker()

    def expect_exit(self, proxy: Proxy, why: Cause | None) -> None:
        if self._watchdog is not None and not self.closed:
            self._watchdog.expect_exit(proxy, why)

    def is_alone(self, proxy: Proxy) -> bool:
        return all(other is proxy or other.dead for other in self._actors)

    def has_died(self, proxy: Proxy) -> None:
        if self._watchdog is not None:
            self._watchdog.cancel_kill_deadline(proxy)
        if self.backlog.entries:
            self.send("hurry")  # so that its callers there do not wait behind other turns

    def expect_settling(self, proxy: Proxy) -> None:
        if self._heartbeat is not None and not self.closed:
            self._heartbeat.watch(proxy)

    def has_settled(self, proxy: Proxy) -> bool:
        self._actors.pop(proxy, None)
        if self._actors or not proxy.announces:
            return super().has_settled(proxy)
        if self._exit_alarm is None:
            self._dismiss_by = self.main_node.loop.time() + proxy.grace
            self.send("sync")
            self.transport.flush()
            self._dismiss()
        return False

    def find_target(self, key: Any) -> Target | None:
        main_node = self.main_node
        return (
            main_node.names.route(main_node, key, None)
            if isinstance(key, str)
            else main_node.known.get(key)
        )

    def on_state(self, key: Key, state: Frame) -> None:
        # Hide `stuck`: a worker with a stuck actor is about to be killed, which ends that actor.
        super().on_state(key, (*state[:3], False))

    def on_born(self, cell_info: Frame, parent: Key | None) -> None:
        identity, _, state = cell_info
        proxy = self.import_cell(identity, False, (STARTING, False, None, False))
        assert isinstance(proxy, Proxy)
        proxy.parent, proxy.announces = self.proxies.get(parent) if parent else None, True
        self._actors[proxy] = None
        spawning.enter(proxy)
        self.on_state(proxy.key, state)

    def on_adopted(self, key: Key) -> None:
        if proxy := self.proxies.get(key):
            self.main_node.root.adopt(proxy)

    def on_buffer(self, key: Key) -> None:
        """An actor in the worker may be restarted, so buffer the messages for its name."""
        if proxy := self.proxies.get(key):
            if len(self._buffers) >= self._sweep_buffers_at:
                current = self.main_node.names.buffers
                self._buffers = {
                    n: buffer for n, buffer in self._buffers.items() if current.get(n) is buffer
                }
                self._sweep_buffers_at = max(_SMALLEST_SWEEP, 2 * len(self._buffers))
            self._buffers[proxy.settings.name or ""] = self.main_node.names.buffer_for(proxy)

    def on_give_up(self, name: str) -> None:
        if buffer := self._buffers.pop(name, None):
            buffer.give_up()

    def on_pass_up(self, name: str) -> None:
        if buffer := self._buffers.pop(name, None):
            self._pass_up(buffer)

    def on_lease(self, key: Key, timeout: float, why: str) -> None:
        if self._watchdog is not None and (proxy := self.proxies.get(key)):
            self._watchdog.lease(proxy, timeout, why)

    def on_end_lease(self, key: Key) -> None:
        if self._watchdog is not None and (proxy := self.proxies.get(key)):
            self._watchdog.end_lease(proxy)

    def on_killed(self, key: Key, why: str) -> None:
        """A thread of the worker has killed an actor whose own thread may be blocked."""
        if proxy := self.proxies.get(key):
            self.expect_exit(proxy, Cause("{}", why))

    def on_passed_on(self, key: Key) -> None:
        if self._watchdog is not None and (proxy := self.proxies.get(key)):
            self._watchdog.cancel_kill_deadline(proxy)

    def on_broken(self, what: str) -> None:
        """The worker is releasing what it can, and will then exit."""
        self._ending = self._ending or (Failure(what), Cause("lost: {}", what))
        alarms.cancel(self._exit_alarm)
        self._exit_alarm = self.main_node.alarms.after(_EXIT_GRACE, self.end_worker)

    def on_sync(self) -> None:
        self._has_read_all = True
        self._dismiss()

    def on_ending(self, key: Key) -> None:
        if proxy := self.proxies.get(key):
            self.expect_settling(proxy)

    def request_survey(self, patience: float, chosen: Key | None) -> None:
        self.send("survey", patience, chosen)

    def on_surveyed(self, survey: dict[Key, Any]) -> None:
        self.survey, self.surveyed_at = survey, monotonic()

    def on_telemetry(self, report: tuple[Any, ...]) -> None:
        if self.main_node.tracer is not None:
            self.main_node.tracer.receive(report)

    def on_pong(self) -> None:
        if self._heartbeat is not None:
            self._heartbeat.answered()

    def on_stuck(self, text: str) -> None:
        self.kill(Cause("{}", text))

    def on_event(self, wire: Any) -> None:
        packed = self.from_wire(wire)
        if not self.main_node.subscribers.active:
            return
        if isinstance(event := packed.load(self.main_node), str):
            log.warning("An event could not leave its process: %s. Give it plain data.", event)
        else:
            self.main_node.emit(event)

    def on_dead_letter(self, key: Key, method: str, why: Any, args: tuple[Any, ...]) -> None:
        if cell := self.main_node.known.get(key):
            self.main_node.emit(DeadLetter(cell.ref, cell.settings.name, method, why, args, {}))

    def on_log(self, fields: dict[str, Any]) -> None:
        logger = logging.getLogger(fields["name"])
        if logger.isEnabledFor(fields["levelno"]):
            logger.handle(logging.makeLogRecord(fields))

    def on_system(self, serial: int, method: str, wire: Any) -> None:
        """An actor in the worker has called `spawn` or `shutdown` on its system."""
        try:
            reply = getattr(self.main_node.system, method)(
                *self.from_wire(wire).load(self.main_node)
            )
        except Exception as error:
            reply = Reply(self.main_node)
            reply._fail(error)
        reply._join(partial(self.main_node.call, self._system_answered, serial, method, reply))

    def _system_answered(self, serial: int, method: str, reply: Reply[Any]) -> None:
        outcome = self._pack_outcome(reply._outcome[0], method)
        self.send("reply", serial, None, self.to_wire(outcome.packed), outcome.failed)

    def _dismiss(self) -> None:
        """Let the worker exit, now that no actor is left in it.

        This first waits, for up to the grace, until the worker has accounted for the messages that
        were on their way, and has sent any answers to requests that its actors had forwarded.
        """
        main_node = self.main_node
        alarms.cancel(self._exit_alarm)
        if (self.asked or not self._has_read_all) and main_node.loop.time() < self._dismiss_by:
            self._exit_alarm = main_node.alarms.after(_POLL_INTERVAL, self._dismiss)
        elif self._worker is not None:
            self._exit_alarm = main_node.alarms.after(_EXIT_GRACE, self.end_worker)
            self._worker.dismiss()

    def _want_dead_letters(self) -> None:
        """Tell the worker that dead letters now have a subscriber. Safe on any thread."""
        self.main_node.call(self.send, "subscribed")

    def _take_back(self, frame: Frame, proxy: Proxy, message: Message, why: delivery.Why) -> None:
        if (request := message[3]) is not None:
            if self.asked.pop(frame[5], None) is None:
                return  # it was given up on
            request.withdraw, request.stage = None, QUEUED
        if request is None or not request._outcome:
            proxy.take_back(message, why)

    def _send_name(self, cell: Cell) -> None:
        if cell is not self._root:
            self.send("name", self.export_cell(cell))

    def _give_up(self, cell: Cell, why: Cause) -> None:
        self.kill(why)

    def _leave_stuck(self) -> None:
        assert self._worker is not None
        what = f"not known to have ended {seconds(self._worker.kill_timeout)} after it was killed"
        self._close(*self._ending or (NO_CONNECTION, Cause("lost: its process is {}", what)))
        for proxy in list(self.proxies.values()):
            if proxy.announces:
                proxy.leave_stuck(f"(a process that is {what})")
            else:
                self.forget(proxy)
                proxy.detach()

    def _pass_up(self, buffer: RestartBuffer) -> None:
        if self._root.record is not None:
            self._root.record.keep(buffer)
        else:
            buffer.give_up()

    def _close(self, reason: ExitReason, cause: Cause) -> None:
        if self.closed:
            return
        self.close(clean=not self._actors)
        if self._heartbeat is not None and self._watchdog is not None:
            self._heartbeat.end()
            self._watchdog.close()
        self.backlog.clear()
        self.main_node.subscribers.on_wanted.pop(self._want_dead_letters, None)
        self.main_node.workers.pop(self, None)
        names = self.main_node.names
        if self._send_name in names.followers:
            names.followers.remove(self._send_name)
        alarms.cancel(self._exit_alarm)
        proxies = list(self.proxies.values())
        for proxy in proxies:
            if (
                proxy.announces
                and proxy is not self._root
                and proxy.settings.name
                and not proxy.dead
            ):
                self.on_buffer(proxy.key)
        for buffer in self._buffers.values():
            self._pass_up(buffer)

        asked, self.asked = self.asked, {}
        for request in asked.values():
            request.withdraw = None
            target = request.target
            if isinstance(target, Proxy) and target.life.phase < PUBLISHED:
                target.add_pending(request)
            else:  # its actor had forwarded it, and then ended
                delivery.fail(request, NO_CONNECTION, Cause("its process has ended"))
        # Together, so that no one who hears of one finds another of them still alive.
        for proxy in proxies:
            proxy.end(reason, cause)

    def _detach_proxies(self) -> None:
        for proxy in list(self.proxies.values()):
            self.forget(proxy)
            if proxy.life.phase is not SETTLED:
                proxy.detach()


def place(
    main_node: Node,
    spec: Spec[Any],
    parent: Cell | None,
    record: ChildRecord | None,
    limit: int,
    start: Callable[[Downlink], Worker],
) -> Cell:
    """The cell for a spec that is to run in a new worker, which `start` will start."""
    return RootProxy(Downlink(main_node, limit, start), spec, parent, record)
