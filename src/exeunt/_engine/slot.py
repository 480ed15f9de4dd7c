"""One stream's life in this process: claimed, loaded, started, stopped and released."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from exeunt import ActorStopped, ActorStuck, NoConnection, Ref, Shutdown, Spec, StartError
from exeunt._engine import rows
from exeunt._engine.backlog import Delivery
from exeunt._engine.call import Call
from exeunt._engine.deadlocks import watch_for_deadlock
from exeunt._engine.turns import FIRST_RETRY, Turns, has_expired, log, message_of
from exeunt.store import AlreadyOwned, Fenced, StoreError
from exeunt.store._errors import InboxFull
from exeunt.store._lease import Claim
from exeunt.store._mail import DELETE, INBOX_HOLDS, Message, inbox_full, label_of

if TYPE_CHECKING:
    from exeunt._engine.router import Router

_LATE = 0.001  # seconds, so that rounding cannot make a timer early


class Route(NamedTuple):
    """How a message reaches its handler.

    Attributes:
        deliver: Given the actor's ref and the delivery, returns the open request.
        may_cancel: Closing that request cancels the handler.
    """

    deliver: Callable[[Any, Delivery], Any]
    is_concurrent: bool
    may_cancel: bool


class Kind(Protocol):
    """What the engine needs of the layer above it."""

    name: str
    version: int
    shutdown_timeout: float | None

    def spec(self, turns: Turns, stored: rows.StoredState | None) -> Spec[Any]:
        """An activation. It calls `turns.attach`, and reports each delivery's end to `turns`."""

    def route(self, message: Message) -> Route | TypeError: ...


class Slot:
    """Exists while this process holds a stream's claim, or is finding out whether it can.

    `run` does all that must wait. In between it is *parked*, and only then does `_advance` hand
    deliveries to the actor directly, so the two never work at once.

    Attributes:
        turns: Is there while the claim is held.
    """

    def __init__(self, router: Router, stream: str) -> None:
        self._router = router
        self.stream = stream
        self.turns: Turns | None = None
        self._waiting: dict[Call, None] = {}  # in order, until it is known where they go
        self._is_wanted = False  # the store may have work for it
        self._parked: asyncio.Future[None] | None = None
        self._leaving: Shutdown | None = None
        self._suspects_crash = False
        self._alarm: asyncio.TimerHandle | None = None
        self._alarm_is_for = 0.0
        self._killer: asyncio.TimerHandle | None = None
        self._doing = "is being claimed"

    # For the router.

    def accept(self, call: Call) -> None:
        router, message = self._router, call.message
        turns = None if self.turns is None or self.turns.loss else self.turns
        call.withdraw, call.explain = self._withdraw, self._explain
        if len(self._waiting if turns is None else turns.backlog.queue) >= INBOX_HOLDS:
            call.fail(inbox_full(self.stream))
        elif turns is None:
            self._waiting[call] = None
        elif message.mode == "send":
            delivery = turns.backlog.add_stored(message.id, message, router.now())
            delivery.is_posting = delivery.is_own = True
            router.post(call, partial(self._posted, turns, delivery))
        else:
            turns.backlog.add(delivery := Delivery(message.id, message, router.now(), call))
            watch_for_deadlock(turns, delivery)
            self._advance()

    def want(self) -> None:
        self._is_wanted = self.turns is None

    def arrived(self, id: int, message: Message | None, *, is_own: bool = False) -> None:
        if (turns := self.turns) is None:
            self._is_wanted = True
        elif id not in turns.backlog.known:
            delivery = turns.backlog.add_stored(id, message, self._router.now())
            delivery.is_own = is_own
            watch_for_deadlock(turns, delivery)
            self._advance()

    def put_away(self, why: str) -> None:
        self._leaving = Shutdown(why)
        self.wake()

    def close(self) -> None:
        """Refuse the calls that have not begun, but for those that a running turn needs."""
        queued = [one.call for one in self.turns.backlog.queue.values()] if self.turns else []
        for call in (*self._waiting, *queued):
            if call is not None and not self._router.is_served_while_closing(call):
                self._withdraw(call)
                call.fail(self._router.closing_error(call, may_have_run=False))
        if self.turns is not None:
            self._kill_later(self.turns)
        self.wake()

    def wake(self) -> None:
        parked, self._parked = self._parked, None
        if parked is not None and not parked.done():
            parked.set_result(None)

    async def run(self) -> None:
        router = self._router
        try:
            while self._waiting or (self._is_wanted and router.is_host):
                self._is_wanted = False
                await self._visit()
        finally:
            router.forget(self)

    # The claim.

    async def _visit(self) -> None:
        """Host the stream until there is no more reason to, or else pass the calls on."""
        router, stopped = self._router, self._router.loop.create_future()

        def lost(error: StoreError) -> asyncio.Future[None]:
            turns.lose(error)
            return stopped

        claim = Claim(self.stream, router.kind, lost, on_demand=True)
        turns = Turns(router, claim, self._advance)
        claim.loop = router.loop
        try:
            self._doing = "is being claimed"
            if await self._take(claim):
                await self._hold(turns)
        except StoreError as error:
            turns.loss = turns.loss or error
            for call in self._take_waiting():
                call.fail(error)
        finally:
            stopped.set_result(None)
            router.claim_is_settled(self, is_won=False)
        if claim.epoch is not None:
            with suppress(StoreError):
                await router.submit("release", claim)
            if (reminder := turns.backlog.next_reminder()) is not None and not turns.loss:
                router.expect_reminder(reminder.due)
        if turns.loss and not (isinstance(turns.loss, Fenced) or router.is_closing):
            self._doing = f"cannot go on, since {turns.loss}"
            await asyncio.sleep(FIRST_RETRY)

    async def _take(self, claim: Claim) -> bool:
        router, where = self._router, "is in another process"
        is_elsewhere, version = await router.look_up(router.lookups.owners, self.stream, claim)
        if version > router.version:
            where = f"is stored under version {version}, which is newer than this process's"
        elif not is_elsewhere:
            with suppress(AlreadyOwned):
                await router.submit("claim", claim, False)
                router.claim_is_settled(self, is_won=True)
                return True
        router.found_elsewhere(self.stream)
        for call in self._take_waiting():
            router.post(call, where=where)
        return False

    async def _hold(self, turns: Turns) -> None:
        router, backlog = self._router, turns.backlog
        self._doing, self._is_wanted, self._leaving = "is being loaded", False, None
        try:
            # This goes to the store before any of the sends that are waiting.
            reading = router.look_up(router.lookups.backlogs, self.stream, turns.claim)
            self.turns = turns
            for call in self._take_waiting():
                self.accept(call)
            ages, reminders = await reading
            now = router.now()
            backlog.put_first(
                backlog.known.get(id) or Delivery(id, None, now - age) for id, age in ages
            )
            for name, due, message in reminders:
                backlog.set_reminder(name, Delivery(0, message, due, reminder=name))
            first = backlog.first(now)
            self._suspects_crash = (
                turns.claim.follows_crash and first is not None and not first.call
            )
            while turns.loss is None and await self._step(turns):
                pass
        except StoreError as error:
            turns.lose(error)
        finally:
            self._set_alarm(None)
        if turns.actor is not None:
            await self._stop_actor(turns)
        await _writes_done(turns)
        self.turns = None
        self._hand_back(turns)

    def _hand_back(self, turns: Turns) -> None:
        """The claim is ending, so the calls that are left must be routed again.

        One that a later message of this process's is stored behind would lose its place, and fails.
        """
        router, is_overtaken, calls = self._router, False, []
        if turns.loss and not isinstance(turns.loss, Fenced):
            log.warning(
                "%s is put away, and will be read again: %s", label_of(self.stream), turns.loss
            )
        for delivery in reversed(turns.backlog.queue.values()):
            is_overtaken = is_overtaken or delivery.is_own
            if (call := delivery.call) is None:
                self._is_wanted = self._is_wanted or turns.loss is None
            elif turns.loss and not isinstance(turns.loss, Fenced):
                call.fail(turns.loss)
            elif router.is_closing and not router.is_served_while_closing(call):
                call.fail(router.closing_error(call, may_have_run=False))
            elif is_overtaken:
                text = (
                    f"{label_of(self.stream)} has left this process. The request changed nothing."
                )
                call.fail(ActorStopped(text, reason=NoConnection()))
            elif not call.is_over:
                calls.append(call)
        self._waiting = dict.fromkeys((*reversed(calls), *self._waiting))

    # While the claim is held.

    async def _step(self, turns: Turns) -> bool:
        """Do the next thing that must wait. Returns whether to keep the claim."""
        is_wanted_out = self._leaving is not None or self._is_closing(turns)
        if turns.actor is not None and (is_wanted_out or not turns.actor.is_alive):
            await self._stop_actor(turns)
            return True
        self._leaving = None
        first = None if self._is_closing(turns) else turns.backlog.first(self._router.now())
        if first is None and turns.actor is None and not turns.running:
            return False
        if first is not None and self._may_start(turns, first):
            if not self._is_prepared(turns, first):
                await self._prepare(turns, first)
                return True
            if turns.actor is None:
                await self._start_actor(turns, first)
                return True
        self._parked = parked = self._router.loop.create_future()
        if turns.actor is not None or first is not None:
            self._advance()
        await parked
        return True

    def _advance(self) -> None:
        """Hand over what is ready, and wake `run` for anything else."""
        turns, router = self.turns, self._router
        if turns is None or self._parked is None:
            router.residents.mark_busy(self)
            return None
        while turns.current is None or turns.loss or router.is_closing:
            if turns.loss or (self._is_closing(turns) and (turns.actor or not turns.running)):
                return self.wake()
            first = None if self._is_closing(turns) else turns.backlog.first(router.now())
            if first is None and turns.actor is None and not turns.running:
                return self.wake()
            if first is None or not self._may_start(turns, first):
                break
            if turns.actor is None or not self._is_prepared(turns, first):
                router.residents.mark_busy(self)
                return self.wake()
            self._deliver(turns, first)
        if turns.running or turns.backlog.queue or turns.turn is not None:
            router.residents.mark_busy(self)
        else:
            router.residents.mark_idle(self)
        if turns.current is None and (turns.backlog.reminders or turns.resume_at):
            self._keep_time(turns)
        return None

    def _is_closing(self, turns: Turns) -> bool:
        """While the router closes, a stream runs only as far as the last call of a running turn."""
        router = self._router
        return router.is_closing and not any(
            one.call is not None and router.is_served_while_closing(one.call)
            for one in turns.backlog.known.values()
        )

    def _may_start(self, turns: Turns, first: Delivery) -> bool:
        if turns.resume_at and turns.resume_at <= self._router.loop.time():
            turns.resume_at = 0
        if turns.current is not None or first.is_posting or turns.resume_at:
            return False
        key = None if first.message is None else first.message.key
        return key is None or all(message_of(one).key != key for one in turns.running)

    def _is_prepared(self, turns: Turns, first: Delivery) -> bool:
        message = first.message
        return not (
            message is None
            or message.started
            or message.is_damaged
            or message.method == DELETE
            or (message.key is not None and not first.is_new)
            or self._suspects_crash
            or has_expired(first)
            or isinstance(self._router.layer.route(message), TypeError)
        )

    async def _prepare(self, turns: Turns, first: Delivery) -> None:
        """Do one thing that `_is_prepared` has found missing, or else end the delivery."""
        router, message = self._router, first.message
        if message is None:
            await self._read_messages(turns)
        elif has_expired(first):
            turns.start(first)
            turns.drop(first)
        elif message.started:
            turns.start(first)
            turns.fail(first, turns.cut_short())
        elif message.is_damaged:
            turns.start(first)
            turns.fail(first, router.database.damaged("a message has changed"), is_final=True)
        elif self._suspects_crash:
            self._suspects_crash = False
            if first.call is None:
                turns.count_crash(first)
                await _writes_done(turns)
        elif message.method == DELETE and turns.actor is not None:
            self._leaving = Shutdown("deleted")
        elif message.method == DELETE:
            turns.start(first)
            if turns.begin(first):
                turns.delete(first)
        elif message.key is not None and not first.is_new:
            key = (self.stream, message.key)
            answer = await router.look_up(router.lookups.answers, key, turns.claim)
            if answer is not None and answer.expires <= router.now():
                answer = None
            first.is_new = answer is None
            if answer is not None and turns.backlog.first(router.now()) is first:
                turns.start(first)
                turns.repeat(first, answer)
        elif isinstance(error := router.layer.route(message), TypeError):
            turns.start(first)
            turns.fail(first, error, is_final=True)

    async def _read_messages(self, turns: Turns) -> None:
        router, unread = self._router, turns.backlog.unread()
        wanted = [(self.stream, delivery.id) for delivery in unread]
        found = await router.look_up(router.lookups.messages, wanted, turns.claim)
        for delivery in unread:
            delivery.message = found.get(delivery.id)
            if delivery.message is None:  # it has been withdrawn, or was announced twice
                turns.backlog.forget(delivery)

    def _deliver(self, turns: Turns, delivery: Delivery) -> None:
        router, call = self._router, delivery.call
        route = router.layer.route(message_of(delivery))
        assert isinstance(route, Route)
        turns.start(delivery, is_concurrent=route.is_concurrent)
        delivery.may_cancel = route.may_cancel
        context = router.context if call is None else call.context
        delivery.reply = context.copy().run(route.deliver, turns.actor, delivery)

    def _keep_time(self, turns: Turns) -> None:
        router = self._router
        if turns.resume_at:
            self._set_alarm(turns.resume_at, turns.resume_at - router.loop.time())
        elif not turns.backlog.queue and (reminder := turns.backlog.next_reminder()) is not None:
            self._set_alarm(reminder.due, reminder.due - router.now())

    def _set_alarm(self, moment: float | None, seconds: float = 0) -> None:
        if self._alarm is not None and moment != self._alarm_is_for:
            self._alarm.cancel()
            self._alarm = None
        if self._alarm is None and moment is not None:
            self._alarm_is_for = moment
            self._alarm = self._router.loop.call_later(max(0, seconds) + _LATE, self._ring)

    def _ring(self) -> None:
        self._alarm = None
        self._advance()

    # The actor.

    async def _start_actor(self, turns: Turns, first: Delivery) -> None:
        router, self._doing = self._router, "is starting"
        turns.has_begun_any = False
        collecting = router.catch_up(turns.claim)
        reading = router.look_up(router.lookups.states, self.stream, turns.claim)
        for collected in collecting:
            with suppress(StoreError):
                await collected
        stored = await reading
        if stored is not None and stored.is_damaged:
            damage = router.database.damaged(f"the state of {label_of(self.stream)} has changed")
            return self._fail_first(turns, first, damage)
        if stored is not None and stored.version > router.version:
            raise Fenced(f"{label_of(self.stream)} has been stored under a newer version.")
        if turns.loss or self._is_closing(turns):
            return None
        try:
            await router.spawn(self, router.layer.spec(turns, stored))
            turns.has_started = True
        except StartError as error:
            turns.actor = None
            self._spare()
            await _writes_done(turns)
            text = f"{label_of(self.stream)} could not start: {error}"
            self._fail_first(turns, first, ActorStopped(text, reason=error.reason))
        self._doing = "is waiting for its turn"
        return None

    async def _stop_actor(self, turns: Turns) -> None:
        router, actor, self._doing = self._router, turns.actor, "is stopping"
        assert actor is not None
        was_asked = actor.is_alive
        router.residents.remove(self)
        self._kill_later(turns)
        if turns.loss:
            turns.lose(turns.loss)  # it may have started since
        reason = await actor.stop(self._leaving or Shutdown())
        await _writes_done(turns)
        turns.actor = None
        turns.actor_ended(reason, actor.explain())
        if not (was_asked or turns.has_begun_any) and (first := turns.backlog.first(router.now())):
            text = f"{label_of(self.stream)} ended as soon as it had started: {actor.explain()}"
            self._fail_first(turns, first, ActorStopped(text, reason=reason))
        while True:
            try:
                await actor.wait_settled()
                break
            except ActorStuck:
                self._doing = "has ended, but some of its code is still running"
                if router.is_closing:
                    raise
        self._spare()
        self._doing = "is waiting to try a failed message again"

    def _kill_later(self, turns: Turns) -> None:
        timeout = self._router.layer.shutdown_timeout
        if self._killer is None and timeout is not None and turns.actor is not None:
            self._killer = self._router.loop.call_later(timeout, self._kill, turns.actor, timeout)

    def _spare(self) -> None:
        if self._killer is not None:
            self._killer.cancel()
            self._killer = None

    def _kill(self, actor: Ref[Any], timeout: float) -> None:
        if actor.is_alive:
            text = "%s has not stopped in its shutdown_timeout of %g s, so it is killed"
            log.warning(text, label_of(self.stream), timeout)
            actor.kill()

    def _fail_first(self, turns: Turns, delivery: Delivery, error: Exception) -> None:
        is_first = turns.backlog.first(self._router.now()) is delivery
        if is_first and not (turns.loss or turns.current) and delivery.message is not None:
            turns.start(delivery)
            turns.fail(delivery, error)

    # Calls.

    def _take_waiting(self) -> list[Call]:
        calls, self._waiting = list(self._waiting), {}
        return calls

    def _posted(self, turns: Turns, delivery: Delivery, error: BaseException | None) -> None:
        delivery.is_posting = False
        if isinstance(error, InboxFull):
            turns.backlog.forget(delivery)
        elif error is not None:
            delivery.message = None  # it may or may not be there
        if turns is not self.turns:
            self._router.wake(self.stream)
        self._advance()

    def _withdraw(self, call: Call) -> bool:
        self._waiting.pop(call, None)
        turns = self.turns
        if turns is None or (delivery := turns.backlog.known.get(call.message.id)) is None:
            return False
        has_begun = delivery.has_begun
        turns.cancel(delivery)
        return has_begun

    def _explain(self) -> str:
        turns = self.turns
        if turns is not None and turns.current is not None and turns.current.has_begun:
            return f"is in {message_of(turns.current).method}()"
        if turns is not None and turns.resume_at:
            return "is waiting to try a failed message again"
        return self._doing


async def _writes_done(turns: Turns) -> None:
    """Wait for its writes, and for what their callbacks do."""
    while (write := turns.last_write) is not None:
        await asyncio.wait([write])
        if write is turns.last_write:
            turns.last_write = None
