"""The actor that is one instance's only writer."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from exeunt import Actor, Deferred, ExitReason, Shutdown, Timer, raises
from exeunt._hosting import ActivityRunner, EndMethod, describe
from exeunt.charts import Instance, Machine, Result, Scope, StepError
from exeunt.durable._calls import CallTracker
from exeunt.durable._journal import Input, Journal, RecoveryError
from exeunt.durable._outbox import FIRST_RETRY, SLOWEST_RETRY, Outbox, log
from exeunt.durable._reentry import ReentryGuard
from exeunt.store import AlreadyOwned, Fenced, Store, StoreError
from exeunt.store._values import OverLimit, Unstorable, as_json

T = TypeVar("T")

FLUSH_GRACE = 5
REFUSALS = (StepError, StoreError, RecoveryError, TypeError, ValueError)

_RELEASE_WAITS = 3  # seconds; less than the runtime gives a release
_SLOWEST_RECOVERY = 2.0  # seconds between tries to reach the store


@dataclass
class Setup:
    """What the instances of one `Durable` share."""

    machine: Machine[Any]
    store: Store
    on_effect: Callable[[Any, str], object] | None
    checkpoint_every: int
    is_closing: bool = False

    @property
    def kind(self) -> str:
        return f"the machine {self.machine.id}"


class Owner(Actor):
    """Holds one instance's claim, takes its steps, and runs its timers, services and effects.

    Those run only while the store says that it has the claim. Two fields say whether it may take a
    step:

    - `_in_doubt`: after a `StoreError` it cannot know what is on disk, so it must recover first.
    - `_fenced`: the reason why it has no claim. Every step is refused until the next `open`.
    """

    ask_timeout = None

    def __init__(self, setup: Setup, id: str) -> None:
        self._setup = setup
        self._key = (setup.store, id)
        self._stream = setup.store.stream(id, setup.kind, self._claim_lost)
        self._journal = Journal(self._stream, id, setup.machine, setup.checkpoint_every)
        self._values: Mapping[str, Any] = {}
        self._in_doubt = False
        self._fenced: str | None = "It has not been opened."
        self._retry: Timer | None = None
        self._last_write: asyncio.Future[None] | None = None
        self._failing: set[str] = set()  # tokens whose steps the machine refuses
        self._kept = self._closing = self._ending = False
        self._recovered = False  # it has recovered, and has not set its timers since
        self._overdue: asyncio.Future[None] | None = None  # the last write of an overdue timer
        self._catching_up = False  # more overdue timers may follow that one

    def on_start(self) -> None:
        self.ctx.on_release(self._release)
        self._calls = calls = CallTracker(self.ctx)
        self._activities = ActivityRunner(self.ctx, self._ended, calls.call)
        self._outbox = Outbox(
            self.ctx, self._key[1], self._journal, calls, self._setup.on_effect, self._store_failed
        )

    async def on_stop(self, reason: ExitReason, /) -> None:
        self._ending = True
        await self._writes_done()

    @raises(*REFUSALS)
    async def open(self, start: Callable[[], Instance[Any]], scope: Scope, force: bool) -> Journal:
        journal = self._journal
        if self._closing or (self._fenced is None and not (force or self._in_doubt)):
            return journal
        self._values = scope.values
        try:
            with ReentryGuard(self._key):
                if not await self._recover(take_over=force):
                    pending = journal.begin(start())
                    await pending[0]
                    journal.commit(pending)
        except Exception:
            if self._fenced is not None:
                await self._stream.release()
            if journal.step < 0:
                self.ctx.stop()
            raise
        self._fenced = None
        return journal

    @raises(*REFUSALS)
    def fire(self, input: Input, scope: Scope, key: str | None) -> Any:
        """Take a step. The usual turn is plain, and the answer comes later, after the write."""
        answer = self.ctx.defer()
        if key is not None or self._in_doubt or self._fenced or self._overdue_tokens():
            return self._check_and_fire(input, scope, key, answer)
        self._take(input, scope, key, answer.reply, answer.fail)
        return answer

    @raises(*REFUSALS)
    async def at(self, step: int) -> Instance[Any]:
        with ReentryGuard(self._key):
            return await self._journal.at(step, Scope(self._values))

    @raises(*REFUSALS)
    async def checkpoint(self) -> None:
        await self._with_recovery(self._journal.checkpoint)

    @raises(*REFUSALS)
    def wait_for(self, state: str | None) -> Deferred[bool]:
        if self._fenced:
            raise Fenced(self._fenced)
        return self._activities.watch(self._journal.instance, state)

    async def keep(self) -> bool:
        """Confirm an `open` that is about to return. `False` means: it is closing, so try again."""
        self._kept = True
        await self._resume()
        return not self._closing

    def close(self, unless_kept: bool = False) -> Awaitable[None] | None:
        if unless_kept and self._kept:
            return self._resume()  # the `open` that was given up may have taken it back
        if not self._closing:
            self._closing = True
            self.ctx.start_job(self._flush_and_leave())
        return None

    async def _flush_and_leave(self) -> None:
        with suppress(TimeoutError):
            await self.ctx.ref.with_timeout(FLUSH_GRACE).ask(Owner.flush)
        self.ctx.ref.drain(Shutdown("closed"))

    async def flush(self) -> Deferred[None]:
        await self._writes_done()
        return self._outbox.idle()

    async def _writes_done(self) -> None:
        if self._last_write is not None:
            await asyncio.wait([self._last_write])

    def _release(self) -> Awaitable[object] | None:
        """Release the claim once every service and effect has returned, threads included.

        The actor waits at most `_RELEASE_WAITS` for that. The release then goes on without it.
        """

        async def release() -> None:
            if (drained := self._calls.drain()) is not None:
                await drained
            await self._stream.release()

        if self._setup.is_closing:  # which frees every claim at once
            return None
        self._releasing = asyncio.create_task(release())
        return asyncio.wait([self._releasing], timeout=_RELEASE_WAITS)

    async def _ended(
        self, how: EndMethod, token: str, value: Any, pause: float = FIRST_RETRY
    ) -> None:
        """Take the step of a timer or a service that has ended.

        There is no caller to tell of a failure, so the step is retried until its state is left.
        """
        self._failing.discard(token)
        if not self._awaits(token):
            await self._writes_done()  # the step that left its state may yet fail
        try:
            value = as_json(value, "The service's result")
        except Unstorable as error:
            how, value = "reject", self._unstorable(error)
        try:
            await self._with_recovery(self._recover_if_needed)
        except REFUSALS as error:
            self._try_later([how, token, value], pause, error)
        else:
            self._end_activity([how, token, value], pause)

    def _end_activity(self, input: Input, pause: float) -> None:
        """Take the step of a timer or a service, unless its state has been left."""
        how, token, _ = input
        try:
            if self._awaits(token):
                failed = partial(self._try_later, input, pause)
                self._take(input, Scope(self._values), None, None, failed)
        except REFUSALS as error:
            if how == "resolve" and isinstance(error, OverLimit):  # as part of the context, say
                self._end_activity(["reject", token, self._unstorable(error)], pause)
            else:
                self._failing.add(token)
                self._try_later(input, pause, error)

    def _unstorable(self, error: Unstorable) -> dict[str, str]:
        log.error("A service of %r has succeeded, but its result is lost. %s", self._key[1], error)
        return describe("UnstorableResult", error)

    def _try_later(self, input: Input, pause: float, error: Exception) -> None:
        if not self._fenced:
            text = "A step of %r failed, and is tried again in %g s"
            log.error(text, self._key[1], pause, exc_info=error)
            how, token, value = input
            longer = min(2 * pause, SLOWEST_RETRY)
            self.ctx.tell_after(pause, self._ended, how, token, value, longer)

    def _overdue_tokens(self) -> list[str]:
        if not (due := self._journal.due):
            return []
        now = time.time()
        tokens = [token for token in due if due[token] <= now and token not in self._failing]
        return sorted(tokens, key=due.__getitem__)

    async def _take_overdue(self) -> None:
        """Take the steps of overdue timers, so that no later event is handled before them.

        The loop runs between the steps, but they are all in one turn, so no event comes between.
        """
        if not (tokens := self._overdue_tokens()):
            return
        self._catching_up = True
        try:
            for number, token in enumerate(tokens):
                if number:
                    await asyncio.sleep(0)
                self._end_activity(["elapse", token, None], FIRST_RETRY)
        finally:
            self._catching_up = False
        if not (self._fenced or self._in_doubt):
            self._reconcile()  # their writes may all be done

    def _awaits(self, token: str) -> bool:
        tip = self._journal.tip
        return token in [t.token for t in tip.timers] + [i.token for i in tip.invocations]

    async def _check_and_fire(
        self, input: Input, scope: Scope, key: str | None, answer: Deferred[Result]
    ) -> Deferred[Result]:
        """The slow path of `fire`: recover, refuse a duplicate, and take overdue timers first."""

        async def is_new() -> bool:
            return key is None or await self._stream.find(key) is None

        if await self._with_recovery(is_new):
            await self._take_overdue()
            self._take(input, scope, key, answer.reply, answer.fail)
        else:
            answer.reply(Result(input[1], "duplicate", [], scope))
        return answer

    def _take(
        self,
        input: Input,
        scope: Scope,
        key: str | None,
        committed: Callable[[Result], object] | None,
        failed: Callable[[Exception], object],
    ) -> None:
        with ReentryGuard(self._key) as guard:
            result, pending = self._journal.take(input, scope, key)
            guard.keep_open()

        def written(write: asyncio.Future[None]) -> None:
            guard.end()
            if write is self._overdue:
                self._overdue = None
            if isinstance(error := write.exception(), Exception):
                self._store_failed(error)
                failed(error)
                return
            self._journal.commit(pending)
            if committed is not None:
                committed(result)
            self._reconcile()

        self._last_write = pending[0]
        if self._catching_up:
            self._overdue = self._last_write
        self._last_write.add_done_callback(written)

    async def _recover(self, *, take_over: bool) -> bool:
        await self._writes_done()
        known = self._journal.step
        await self._stream.claim(take_over=take_over)
        found = await self._journal.recover(Scope(self._values))
        if self._journal.step != known:
            self._activities.cancel()
        if not self._stream.is_claimed:
            raise StoreError(f"The claim on {self._key[1]!r} was lost as it was read. Try again.")
        self._in_doubt, self._recovered = False, True
        return found

    async def _resume(self) -> None:
        if not (self._fenced or self._in_doubt):
            await self._take_overdue()
        if not (self._fenced or self._in_doubt):
            self._reconcile()

    def _reconcile(self) -> None:
        """Start and stop timers, services and effects to match what is on disk.

        It does nothing until the steps of overdue timers are written, so that no service starts for
        a state that they leave.
        """
        if (
            self._stream.is_claimed
            and not (self._overdue or self._catching_up or self._ending)
            and self.ctx.ref.is_alive
        ):
            left = {}
            if self._recovered:
                now, self._recovered = time.time(), False
                left = {token: due - now for token, due in self._journal.due.items()}
            self._activities.reconcile(self._journal.instance, left)
            self._outbox.wake()

    async def _recover_if_needed(self) -> None:
        if self._fenced:
            raise Fenced(self._fenced)
        if self._in_doubt:
            with ReentryGuard(self._key):
                await self._recover(take_over=False)
            self._fenced = None  # another may have had it meanwhile, and let it go
            await self._resume()

    async def _with_recovery(self, work: Callable[[], Awaitable[T]]) -> T:
        try:
            await self._recover_if_needed()
            return await work()
        except StoreError as error:
            self._store_failed(error)
            raise

    def _claim_lost(self, error: StoreError) -> Awaitable[None] | None:
        """Pause timers, services and effects, and return what the next owner must wait for.

        It runs outside any turn, since a turn may be waiting for the store.
        """
        self._activities.pause()
        self._outbox.pause()
        if self.ctx.ref.is_alive:
            self._store_failed(error)
        return self._calls.drain()

    def _store_failed(self, error: Exception, pause: float = FIRST_RETRY) -> None:
        if isinstance(error, (Fenced, AlreadyOwned)):
            self._fenced = self._fenced or f"{error} Open it again to take it back."
            self._activities.cancel()
            self._activities.fail_watchers(error)
            self._outbox.pause()
        else:
            self._in_doubt = True
            self._retry = self._retry or self.ctx.tell_after(pause, self._try_again, pause)

    async def _try_again(self, pause: float) -> None:
        self._retry = None
        try:
            if not self._fenced:
                await self._recover_if_needed()
        except StoreError as error:
            if pause < _SLOWEST_RECOVERY:
                log.warning("%r cannot go on yet: %s", self._key[1], error)
            self._store_failed(error, min(2 * pause, _SLOWEST_RECOVERY))
