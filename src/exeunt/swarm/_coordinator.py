"""The one actor that changes the task table. A turn may wait for the store, never for a member."""

from __future__ import annotations

import asyncio
import logging
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from exeunt import Actor, Deferred, Exit, ExitReason, Timer, raises
from exeunt.swarm._agents import Agent, Command
from exeunt.swarm._deadline import Deadline
from exeunt.swarm._handoffs import Handoffs
from exeunt.swarm._member import Member
from exeunt.swarm._orphans import end_survivors
from exeunt.swarm._runs import Runs
from exeunt.swarm._table import Run, TaskEntry, TaskTable
from exeunt.swarm._task import (
    LONGEST_NAME,
    LONGEST_TEXT,
    HandoffError,
    Limits,
    Outcome,
    SwarmError,
    Task,
    check_text,
)
from exeunt.swarm._task_store import TaskStore

log = logging.getLogger("exeunt")

MOST_SCHEDULES = 1000


@dataclass
class _Schedule:
    timer: Timer
    last: str


class Coordinator(Actor):
    trap_exit = True  # a member's crash fails its task, and nothing else
    ask_timeout = None

    def __init__(
        self,
        agents: Mapping[str, Agent | Command],
        limits: Limits,
        table: TaskTable,
        task_store: TaskStore,
    ) -> None:
        self._agents, self._limits, self._table, self._task_store = (
            agents,
            limits,
            table,
            task_store,
        )
        self._schedules: dict[str, _Schedule] = {}
        self._closed: Deferred[None] | None = None

    def on_start(self) -> None:
        self._runs = Runs(self.ctx, self._agents, self._limits, self._table, self._task_store)
        self._runs.changed = self._close_if_idle
        self._handoffs = Handoffs(self._runs)
        if self._task_store.is_persistent:
            self._task_store.on_lost = self._lose_store
            self._task_store.after_backlog = partial(self.ctx.tell_after, 0)
            self.ctx.start_job(self._task_store.retry_for_ever())
            if self._task_store.loss is not None:
                raise self._task_store.loss

    def on_exit_signal(self, signal: Exit, /) -> None:
        run = self._runs.members.pop(signal.source, None) if signal.source else None
        if run is not None and run.on_exit is not None:
            run.on_exit.reply(None)

    def on_stop(self, reason: ExitReason, /) -> None:
        """Kill the members that are left: stuck ones after `close`, or any if the system ends."""
        self._begin_closing()
        self._kill_members()

    # For the swarm.

    @raises(SwarmError)
    async def spawn(self, team: str, agent: str, text: str) -> Task:
        self._check_open()
        check_text("The team's name", team, LONGEST_NAME)
        check_text("The task", text, LONGEST_TEXT)
        self._runs.agent(agent)._check(text, None)
        at_once = self._table.admits_at_once(team)
        entry = self._table.new_entry(team, agent, text)
        await self._task_store.write((entry, self._runs.as_running(entry) if at_once else {}))
        self._table.add(entry)
        self._runs.place(entry)
        return entry.read()

    @raises(SwarmError)
    def status(self, id: str) -> Task:
        return self._table.find(id).read()

    @raises(SwarmError)
    def collect(self, team: str, deadline: Deadline) -> Deferred[list[Task]]:
        check_text("The team's name", team, LONGEST_NAME)
        return self._runs.waiters.for_team(team, deadline.left())

    @raises(SwarmError)
    async def handoff(
        self, id: str, to: str | None, note: str | None, deadline: Deadline
    ) -> Deferred[Task]:
        answer = self.ctx.defer()
        await self._handoffs.begin(id, to, note, deadline, answer)
        return answer

    @raises(SwarmError)
    async def cancel(self, id: str, deadline: Deadline) -> Deferred[Task]:
        entry = self._table.find(id)
        is_orphan = id in self._table.orphans
        if is_orphan and (
            self._seconds_until_dead([entry]) or await end_survivors(self.ctx, [entry])
        ):
            raise SwarmError(f"The task {id} may still be running for an earlier swarm. Try later.")
        self._handoffs.abort(entry, "it was cancelled.")
        if entry.run is not None:
            # Stop it first, so that a failing store cannot keep it running.
            self._runs.stop(entry, "cancel")
            entry.is_cancelled = True
            await self._task_store.write_or_defer(entry)
        elif not entry.is_final:
            await self._runs.finish(entry, "cancelled")
        elif not self._task_store.is_stored(entry):
            await self._task_store.write_or_defer(entry)
        read = partial(self._task_store.read_cancelled, entry)
        return self._runs.waiters.for_task(entry, read, deadline.left())

    @raises(SwarmError)
    async def send(self, id: str, text: str) -> None:
        self._check_open()
        entry = self._table.find(id)
        check_text("The message", text, self._limits.max_message_size)
        if entry.is_final:
            advice = f" Send it to its successor, {entry.successor}." * bool(entry.successor)
            raise SwarmError(f"The task {id} has finished.{advice}")
        if len(entry.inbox) >= self._limits.max_inbox:
            raise SwarmError(f"The inbox of {id} is full. Try again once it has read some.")
        self._task_store.check(
            inbox := (*entry.inbox, text), f"The inbox of {id}, with this message,"
        )
        await self._task_store.write((entry, {"inbox": inbox}))
        while entry.run is not None and entry.run.readers:
            entry.run.readers.pop(0).reply(entry.inbox[0])

    @raises(SwarmError)
    def inbox(self, id: str) -> list[str]:
        return list(self._table.find(id).inbox)

    @raises(SwarmError)
    async def schedule(self, team: str, agent: str, text: str, every: float) -> str:
        if len(self._schedules) >= MOST_SCHEDULES:
            raise SwarmError(f"There are {MOST_SCHEDULES:,} schedules already. End one.")
        first, id = await self.spawn(team, agent, text), f"every-{secrets.token_hex(8)}"
        timer = self.ctx.tell_every(every, self._tick, id, team, agent, text)
        self._schedules[id] = _Schedule(timer, first.id)
        return id

    @raises(SwarmError)
    def unschedule(self, id: str) -> None:
        if not isinstance(id, str) or id not in self._schedules:
            raise SwarmError(f"There is no schedule {id!r:.100}. Use the id that schedule gave.")
        self._schedules.pop(id).timer.cancel()

    def adopt_orphans(self) -> Deferred[list[Task]]:
        answer = self.ctx.defer()
        self.ctx.tell_after(
            self._seconds_until_dead(self._table.orphans.values()), self._adopt, answer
        )
        return answer

    async def close(self) -> Deferred[None]:
        """Stop every member. It serves them until each has settled or is stuck, then answers."""
        closed = self._closed = self._closed or self.ctx.defer()
        self._begin_closing()
        for entry in list(self._runs.live):
            self._runs.stop(entry, "close")
        if not self._task_store.is_persistent:
            for entry in [e for team in self._table.teams.values() for e in team.queue.values()]:
                await self._runs.finish(entry, "cancelled")
        self._close_if_idle()
        return closed

    # For members. A call may come from a task or a thread that has outlived its run: see `_run_of`.

    def emitted(self, id: str, attempt: int, text: str, answer: bool) -> None:
        if run := self._run_of(id, attempt):
            self._table.entries[id].output.add(text)
            if answer and run.member is not None and run.member.is_alive:
                run.member.tell(Member.acknowledge)

    def finished(self, id: str, attempt: int, outcome: Outcome) -> None:
        """Record a run's outcome, unless the run is being stopped by a cancel or by closing."""
        if (run := self._run_of(id, attempt)) and run.stop_for in (None, "handoff"):
            run.outcome, run.was_asked = (
                self._task_store.storable(outcome),
                run.stop_for is not None,
            )

    def peek(self, id: str, attempt: int, wait: bool) -> Deferred[str | None]:
        """The first unread message. It stays in the inbox until `taken`."""
        answer, run = self.ctx.defer(), self._run_of(id, attempt)
        if run is None or run.stop_for is not None:
            answer.reply(None)
        elif (entry := self._table.entries[id]).inbox:
            answer.reply(entry.inbox[0])
        elif wait:
            run.readers.append(answer)
            answer.on_abandon(partial(_discard, run.readers, answer))
        else:
            answer.reply(None)
        return answer

    async def taken(self, id: str, attempt: int) -> None:
        if self._run_of(id, attempt):
            entry = self._table.entries[id]
            entry.inbox = entry.inbox[1:]
            await self._task_store.write_or_defer(entry)

    @raises(SwarmError)
    async def hand_over(
        self, id: str, attempt: int, to: str | None, note: str | None, timeout: float
    ) -> Deferred[None]:
        """Begin a member's handoff of its own task.

        It is answered at the member's exit, and not at the commit, which waits for the calling code
        to end.
        """
        if (run := self._run_of(id, attempt)) is None:
            raise HandoffError(f"This run of the task {id} is over, so it can hand off nothing.")
        await self._handoffs.begin(id, to, note, Deadline(timeout), None)
        answer = run.on_exit = self.ctx.defer()
        if run.member not in self._runs.members:
            answer.reply(None)
        return answer

    def _run_of(self, id: str, attempt: int) -> Run | None:
        entry = self._table.entries.get(id)
        return entry.run if entry is not None and entry.attempts == attempt else None

    def _seconds_until_dead(self, orphans: Iterable[TaskEntry]) -> float:
        """Seconds until the members that an earlier swarm ran for these tasks must be dead."""
        now = asyncio.get_running_loop().time()
        ends = (self._task_store.opened_at + e.lingers for e in orphans if e.status == "running")
        return max(0, max(ends, default=now) - now)

    def _check_open(self) -> None:
        if self._runs.closing:
            raise SwarmError("The swarm is closing.")

    async def _tick(self, id: str, team: str, agent: str, text: str) -> None:
        schedule = self._schedules[id]
        last = self._table.latest_successor(schedule.last)
        if last is None or last.is_final:
            try:
                schedule.last = (await self.spawn(team, agent, text)).id
            except SwarmError as refusal:
                log.warning("The schedule %s has skipped a run: %s", id, refusal)

    async def _adopt(self, answer: Deferred[list[Task]]) -> None:
        orphans = [] if self._runs.closing else list(self._table.orphans.values())
        adopted: list[TaskEntry] = []
        running = await end_survivors(self.ctx, orphans)
        for entry in [one for one in orphans if one.is_cancelled and one not in running]:
            orphans.remove(entry)
            await self._runs.finish(entry, "cancelled")
        for entry in sorted(orphans, key=lambda entry: entry.seat):
            if entry in running or entry.agent not in self._agents:
                log.warning("The task %s may still be running, or its agent is unknown", entry.id)
                continue
            del self._table.orphans[entry.id]
            entry.status, entry.stuck_in, entry.mark = "pending", None, None
            entry.previous_output = str(entry.output) or entry.previous_output
            self._runs.place(entry)
            adopted.append(entry)
        for team in dict.fromkeys(entry.team for entry in adopted):
            await self._runs.fill(team)
        answer.reply([entry.read() for entry in adopted])

    def _begin_closing(self) -> None:
        self._table.is_closing = True
        while self._schedules:
            self._schedules.popitem()[1].timer.cancel()
        for entry in self._runs.live:
            self._handoffs.abort(entry, "the swarm is closing.")

    def _close_if_idle(self) -> None:
        if self._closed is not None and all(run.stuck for run in self._runs.live.values()):
            self._runs.waiters.release_all()
            self._closed.reply(None)

    def _lose_store(self) -> None:
        """Kill every member and this actor. It is no turn, as one may be awaiting the store."""
        log.error(
            "The swarm has lost its store, so it is ending every task: %s", self._task_store.loss
        )
        self._kill_members()
        self.ctx.ref.kill()

    def _kill_members(self) -> None:
        for run in list(self._runs.live.values()):
            if run.kill is not None:
                run.kill.cancel()
            if run.member is not None:
                run.member.kill()


def _discard(items: list[Any], item: object) -> None:
    if item in items:
        items.remove(item)
