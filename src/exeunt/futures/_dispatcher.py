"""The actor that starts and replaces an executor's workers, and shares out its queue."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from math import inf
from time import perf_counter
from types import FunctionType
from typing import Any

from exeunt import Actor, ActorStopped, ActorStuck, Exit, OnProcess, Ref, StartError
from exeunt.futures._errors import broken, unwrap
from exeunt.futures._future import CallFuture
from exeunt.futures._pickles import Job, TooLarge, small_job
from exeunt.futures._slot import Slot
from exeunt.futures._worker import CallWorker

_KILL_GRACE = 0.01  # from a kill to SIGKILL
_BATCH_SECONDS = 0.004  # of work, by the time that the same function has just taken
_LARGEST_BATCH = 60  # which fits in a stream's window
_MOST_FAILED_STARTS = 5  # in a row, while no worker is ready
_LONGEST_TRANSFER = 1.0  # that other large calls wait for


@dataclass
class Plan:
    """What an executor's threads share with its dispatcher.

    They append to `queue`, or set one of the first fields, and then wake it.
    """

    size: int
    placement: Any
    initializer: Callable[..., object] | None
    initargs: tuple[Any, ...]
    max_tasks: int | None
    retire_above: int | None
    queue: deque[CallFuture] = field(default_factory=deque)
    is_closing: bool = False
    cancels_queue: bool = False
    failure: Callable[[], BaseException] | None = None  # makes the error of a broken executor
    wants_waking: bool = False  # the dispatcher could do something about one more call
    on_end: Callable[[], object] = tuple

    # The dispatcher writes these.
    dispatcher: Ref[Dispatcher] | None = None
    loop: asyncio.AbstractEventLoop | None = None
    calls: int = 0  # that have been run
    # What it leaves behind if it is stopped, until its workers are gone.
    stranded: list[CallFuture] = field(default_factory=list)
    when_gone: list[Callable[[], object]] = field(default_factory=list)


class Dispatcher(Actor):
    """Each worker has a job of its own, `_live`, which takes its batches from the queue.

    A worker is first a *spare*: a process that has not run the initializer. It becomes *active*
    when there is a place for it. Spares are started for the queue's sake, and for active workers
    that are about to end, so that a timeout or a retirement does not leave a place empty.
    """

    trap_exit = True

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._starting = 0
        self._slots: set[Slot] = set()
        self._active: set[Slot] = set()  # until their processes are gone
        self._warming: set[Slot] = set()  # active, but in the initializer
        self._serving: set[Slot] = set()  # active, and not on their way out
        # What each waits on: whether to go on, or to retire.
        self._spares: dict[Slot, asyncio.Future[bool]] = {}
        self._idle: dict[Slot, asyncio.Future[bool]] = {}
        self._failed_starts = 0
        self._most_active = 0  # which it keeps up, so that a call need not wait for a start
        self._pace: tuple[object, float] = (None, inf)  # the last function, and a call's seconds
        self._kind: object = None  # the function of the batch that has just been made
        self._transfer = asyncio.Lock()  # large calls are copied one at a time
        self._transferring: tuple[Slot, asyncio.TimerHandle] | None = None

    def on_start(self) -> None:
        self._plan.loop = self._loop = asyncio.get_running_loop()
        self.ctx.on_release(self._plan.on_end)
        self.ctx.on_release(self._kill_workers)
        self._plan.dispatcher = self._ref = self.ctx.ref
        self.adjust()

    def on_exit_signal(self, signal: Exit) -> None:
        for waits in (self._spares, self._idle):
            for slot in [slot for slot in waits if slot.ref == signal.source]:
                waits.pop(slot).set_result(False)

    def adjust(self) -> None:
        """Bring the workers into line with the queue and the size."""
        plan, queue, idle, spares = self._plan, self._plan.queue, self._idle, self._spares
        if plan.failure is not None or not self._ref.is_alive:
            self.ctx.stop()
            return
        if plan.cancels_queue:
            self._cancel_unbegun()
        while queue and (queue[0]._is_doomed or queue[0]._is_unwanted):
            queue.popleft()
        plan.wants_waking = True  # first, so that a call that is submitted from now on wakes it
        while idle and len(self._serving) > plan.size:
            self._serving.remove(slot := next(iter(idle)))
            idle.pop(slot).set_result(False)
        unserved = len(queue)
        while idle and unserved:
            idle.popitem()[1].set_result(True)
            unserved -= 1
        if unserved or (self._missing() and not plan.is_closing):
            self._add_workers(unserved)
        elif not queue and (spares or plan.is_closing):
            self._shed_workers()

    def stop_call(self, future: CallFuture, stopped: Callable[[], object]) -> None:
        slot = next((slot for slot in self._active if future in slot.batch), None)
        if slot is not None and slot.stop(future):
            slot.when_gone.append(stopped)
        else:
            stopped()

    def _cancel_unbegun(self) -> None:
        """The queue, and the calls that workers have been given and have not begun."""
        while self._plan.queue:
            self._plan.queue.popleft()._withdraw_soon()
        for slot in self._active:
            slot.take_back()

    def _missing(self) -> int:
        """How many of the workers that it has had are gone, or are about to be."""
        staying = sum(not (slot.is_ending_soon or slot.is_spent) for slot in self._active)
        return max(0, min(self._most_active, self._plan.size) - staying)

    def _add_workers(self, unserved: int) -> None:
        plan, active = self._plan, self._active
        short = 0 if plan.is_closing else self._missing()
        while self._spares and len(active) < plan.size and (short or len(self._warming) < unserved):
            slot, promoted = self._spares.popitem()
            for group in (active, self._warming, self._serving):
                group.add(slot)
            self._most_active, short = max(self._most_active, len(self._serving)), max(0, short - 1)
            promoted.set_result(True)
        places = plan.size - len(active)
        if isinstance(plan.placement, OnProcess):  # on a cluster, a spare would hold resources
            places += sum(slot.is_ending_soon or slot.is_spent for slot in active)
        wanted = min(places, max(short, unserved - len(self._warming)))
        for _ in range(wanted - len(self._spares) - self._starting):
            self._starting += 1
            self.ctx.start_job(self._live())
        if wanted >= places and not self._idle:
            plan.wants_waking = False

    def _shed_workers(self) -> None:
        """The queue is empty. At a shutdown, end once no call can come back to it."""
        while self._spares and len(self._active) >= self._plan.size:
            self._spares.popitem()[1].set_result(False)
        if self._plan.is_closing and not any(slot.batch for slot in self._active):
            for waits in (self._spares, self._idle):
                while waits:
                    waits.popitem()[1].set_result(False)
            if not self._slots:
                self.ctx.stop()

    # One worker's life.

    async def _live(self) -> None:
        if (slot := await self._start()) is None:
            return
        try:
            self._spares[slot] = promoted = self._loop.create_future()
            self._loop.call_soon(self.adjust)
            if await promoted and await self._warm_up(slot):
                await self._serve(slot)
            self._serving.discard(slot)
            slot.is_spent = True
            self.adjust()
            slot.ref.stop()
            with suppress(ActorStuck):
                await slot.ref.wait_settled()
        except BaseException:
            self._plan.stranded += slot.batch
            self._plan.when_gone += slot.when_gone
            raise
        finally:
            slot.close()
        if slot in self._active and not (slot.calls or slot.is_killed):
            self._most_active -= 1  # or one that always dies would be started for ever
        for group in (self._slots, self._active):
            group.discard(slot)
        for stopped in slot.when_gone:
            stopped()
        self.adjust()

    async def _start(self) -> Slot | None:
        plan = self._plan
        spec = CallWorker.spec().options(placement=plan.placement, shutdown_timeout=_KILL_GRACE)
        try:
            self._slots.add(slot := Slot(self, await self.ctx.spawn(spec)))
        except (StartError, ActorStuck) as error:
            self._starting -= 1
            self._failed_to_start(error)
            return None
        self._starting -= 1
        return slot

    async def _warm_up(self, slot: Slot) -> bool:
        plan = self._plan
        try:
            if isinstance(plan.placement, OnProcess):
                await slot.share_tickets()
            if plan.initializer is not None:
                await slot.ref.ask(CallWorker.initialize, plan.initializer, plan.initargs)
        except Exception as error:
            self._warming.discard(slot)
            self._serving.discard(slot)
            if isinstance(error, ActorStopped) and not slot.ref.is_alive:
                self._failed_to_start(error)
            else:
                cause = unwrap(error, "initializer")
                self._break(f"Its initializer failed with {cause!r}{cause.__cause__ or ''}", cause)
            return False
        self._warming.discard(slot)
        self._failed_starts = 0
        return True

    def _failed_to_start(self, error: Exception) -> None:
        self._failed_starts += 1
        if self._failed_starts >= _MOST_FAILED_STARTS and not self._serving - self._warming:
            self._break(f"Its workers cannot start: {error}", error)
        else:
            self._starting += 1  # which keeps the place, so as not to try again at once
            self.ctx.tell_after(min(0.01 * 2 ** min(self._failed_starts, 10), 5), self._try_again)

    def _try_again(self) -> None:
        self._starting -= 1
        self.adjust()

    def _break(self, why: str, cause: BaseException) -> None:
        self._plan.failure = lambda: broken(f"The executor is broken. {why}", cause)
        self.ctx.stop()

    def _kill_workers(self) -> None:
        """At the dispatcher's end. Some may still be starting, and so have no slot."""
        me = self.ctx.ref
        for actor in self.ctx.system.snapshot():
            if actor.parent == me:
                actor.ref.kill()

    # Its batches.

    async def _serve(self, slot: Slot) -> None:
        plan = self._plan
        while slot.ref.is_alive and not slot.is_spent and len(self._serving) <= plan.size:
            futures, jobs, is_large = self._next_batch(slot)
            if not futures:
                self._idle[slot] = woken = self._loop.create_future()
                self.adjust()
                if not await woken:
                    return
                continue
            kind, began, calls = self._kind, perf_counter(), slot.calls
            slot.is_ending_soon = calls + len(futures) == plan.max_tasks
            if plan.queue and (self._idle or slot.is_ending_soon or len(self._active) < plan.size):
                self._loop.call_soon(self.adjust)
            await slot.run(futures, jobs, is_large=is_large)
            if count := slot.calls - calls:
                plan.calls += count
                self._pace = kind, (perf_counter() - began) / count
            if slot.calls == plan.max_tasks or (plan.retire_above and await self._is_bloated(slot)):
                return

    def _next_batch(self, slot: Slot) -> tuple[list[CallFuture], list[Job], bool]:
        """The next call, and while it is small and quick, some more of the same function."""
        plan, queue = self._plan, self._plan.queue
        futures: list[CallFuture] = []
        jobs: list[Job] = []
        function, most = None, 1
        while queue and len(futures) < most and not plan.cancels_queue:
            future = queue.popleft()
            if (call := future._claim()) is None:
                continue
            if futures and call[0] is not function:
                self._give_back(future)
                break
            self._kind = _kind_of(call[0])
            try:
                job = future._job = future._job or small_job(*call)
                is_large = False
            except TooLarge:
                job, is_large = None, True
            if job is None:
                if not futures:
                    return [future], [(call[0], call[1:])], is_large
                self._give_back(future)
                break
            if not futures and queue and slot.takes_batches and not plan.retire_above:
                function, (kind, seconds) = call[0], self._pace
                if kind == self._kind:
                    share = len(queue) // len(self._serving) + 1
                    left = (plan.max_tasks or inf) - slot.calls
                    most = int(min(_BATCH_SECONDS / seconds, _LARGEST_BATCH, share, left))
            futures.append(future)
            jobs.append(job)
        return futures, jobs, False

    async def _is_bloated(self, slot: Slot) -> bool:
        with suppress(ActorStopped):
            return await slot.ref.ask(CallWorker.resident_bytes) > (self._plan.retire_above or inf)
        return True

    def _give_back(self, future: CallFuture) -> None:
        if future._release():
            self._plan.queue.appendleft(future)

    # For the slots.

    def put_back(self, futures: Iterable[CallFuture]) -> None:
        for future in reversed(list(futures)):
            self._give_back(future)
        self.adjust()

    async def wait_to_send(self, slot: Slot) -> None:
        await self._transfer.acquire()
        self._transferring = slot, self._loop.call_later(_LONGEST_TRANSFER, self.has_arrived, slot)

    def has_arrived(self, slot: Slot) -> None:
        if self._transferring is not None and self._transferring[0] is slot:
            self._transferring[1].cancel()
            self._transferring = None
            self._transfer.release()


def _kind_of(function: object) -> object:
    """What stands for a function in `_pace`, without keeping its data alive."""
    return id(function.__code__ if type(function) is FunctionType else function)
