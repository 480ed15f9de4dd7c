"""The swarm's tasks and teams in memory, with each team's slots and queue. It does no I/O."""

from __future__ import annotations

import asyncio
import secrets
from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from exeunt import Deferred, Ref, Timer
from exeunt.swarm._deadline import Deadline
from exeunt.swarm._task import UNFINISHED, Limits, Outcome, Status, SwarmError, Tail, Task

MOST_TEAMS = 1000  # that have unfinished tasks

_READ = [one.name for one in fields(Task)]


@dataclass(slots=True, eq=False)
class Run:
    """One launch of a task, from before its member exists until that member has settled."""

    member: Ref[Any] | None = None
    outcome: Outcome | None = None
    stop_for: Literal["handoff", "cancel", "close"] | None = None  # why it is being stopped
    was_asked: bool = False  # it had been asked to stop when its outcome came
    begun: bool = False
    halted_for: Literal["cancel", "close"] | None = None  # set by `halt`, ahead of `stop_for`
    kill: asyncio.TimerHandle | None = None
    stuck: bool = False
    readers: list[Deferred[str | None]] = field(default_factory=list)  # of its inbox
    on_exit: Deferred[None] | None = None  # its own call of `handoff`, answered at its exit


@dataclass(slots=True, eq=False)
class HandoffClaim:
    """A handoff under way. Its successor is not in the table yet, so dropping this aborts it."""

    successor: TaskEntry
    answer: Deferred[Task] | None
    deadline: Deadline
    timer: Timer | None = None


@dataclass(slots=True, eq=False)
class TaskEntry:
    """The swarm's mutable record of one task. `_items` stores its fields by name."""

    id: str
    team: str
    agent: str
    text: str
    number: int
    seat: int  # its slot or place in line, which passes to a successor
    status: Status = "pending"
    result: Any = None
    error: str | None = None
    output: Tail = field(default_factory=Tail)
    attempts: int = 0
    note: str | None = None
    predecessor: str | None = None
    successor: str | None = None
    previous_output: str = ""
    inbox: tuple[str, ...] = ()
    lingers: float = 0  # seconds for which its run can outlive the swarm's hold on the store
    stuck_in: list[Any] | None = None  # the computer and process where it outlived its swarm
    mark: str | None = None  # of the process whose swarm launched its run
    handoffs: int = 0  # that members have made, in the chain that led to it
    is_cancelled: bool = False  # it is not to run again, even if its swarm dies before it settles
    run: Run | None = None
    claim: HandoffClaim | None = None

    @property
    def is_final(self) -> bool:
        return self.status not in UNFINISHED

    @property
    def truncated(self) -> bool:
        return self.output.is_truncated

    def read(self) -> Task:
        values = [getattr(self, name) for name in _READ]
        values[_READ.index("output")] = str(self.output)
        return Task(*values)


@dataclass(slots=True, eq=False)
class Team:
    entries: dict[str, TaskEntry] = field(default_factory=dict)
    slots: set[int] = field(default_factory=set)
    queue: OrderedDict[int, TaskEntry] = field(default_factory=OrderedDict)
    unfinished: int = 0


class TaskTable:
    """Every task and team that the swarm knows.

    Once it is loaded, only the coordinator changes it. `Swarm` also reads it directly, to answer a
    call whose timeout passes while the coordinator is busy, and uses `is_closing` and `halt` to act
    ahead of the coordinator's mailbox.
    """

    def __init__(self, limits: Limits) -> None:
        self.entries: dict[str, TaskEntry] = {}
        self.teams: dict[str, Team] = {}
        self.orphans: dict[str, TaskEntry] = {}  # unfinished, and from an earlier swarm
        self.is_closing = False  # once set, calls that are still in the mailbox add no work
        # Stops a task's member, or with `None` every member, without waiting for a turn.
        self.halt: Callable[[TaskEntry | None], object] = lambda entry: None
        self._limits = limits
        self._finished: deque[TaskEntry] = deque()
        self._busy_teams = 0
        self._number = 0

    def find(self, id: str) -> TaskEntry:
        if not isinstance(id, str) or id not in self.entries:
            raise SwarmError(f"There is no task {id!r:.100}. Use the id that spawn gave.")
        return self.entries[id]

    def read_team(self, name: str) -> list[Task]:
        team = self.teams.get(name)
        return [entry.read() for entry in list(team.entries.values())] if team else []

    def new_entry(self, team: str, agent: str, text: str, seat: int | None = None) -> TaskEntry:
        """Make an entry, which is not in the table until `add`."""
        self._number += 1
        return TaskEntry(
            secrets.token_hex(8), team, agent, text, self._number, seat or self._number
        )

    def has_slot(self, name: str) -> bool:
        team = self.teams.get(name)
        return team is None or len(team.slots) < self._limits.max_team_size

    def admits_at_once(self, name: str) -> bool:
        """Whether a new task gets a slot. Raises if it cannot even queue."""
        team = self.teams.get(name) or Team()
        if not team.unfinished and self._busy_teams >= MOST_TEAMS:
            raise SwarmError(f"{MOST_TEAMS:,} teams are at work already. Use one of those.")
        at_once = self.has_slot(name) and not team.queue
        if not at_once and len(team.queue) >= self._limits.max_queue:
            raise SwarmError(f"The team {name!r} and its queue of {len(team.queue):,} are full.")
        return at_once

    def add(self, entry: TaskEntry) -> None:
        team = self.teams.get(entry.team) or self.teams.setdefault(entry.team, Team())
        self.entries[entry.id] = team.entries[entry.id] = entry
        self._number = max(self._number, entry.number)
        if entry.is_final:
            self._finished.append(entry)
        else:
            self._busy_teams += not team.unfinished
            team.unfinished += 1

    def seat(self, entry: TaskEntry) -> None:
        """Give it the slot or the place in line that its status calls for."""
        team = self.teams[entry.team]
        if entry.status == "running":
            team.queue.pop(entry.seat, None)
            team.slots.add(entry.seat)
        else:
            team.queue[entry.seat] = entry

    def unseat(self, entry: TaskEntry) -> None:
        team = self.teams[entry.team]
        team.queue.pop(entry.seat, None)
        team.slots.discard(entry.seat)

    def next_in_line(self, name: str) -> TaskEntry | None:
        team = self.teams.get(name)
        return next(iter(team.queue.values()), None) if team and self.has_slot(name) else None

    def retire(self, entry: TaskEntry) -> TaskEntry | None:
        """Note that a task is final. Returns the oldest finished task, if that is now forgotten."""
        team = self.teams[entry.team]
        team.unfinished -= 1
        self._busy_teams -= not team.unfinished
        self.orphans.pop(entry.id, None)
        self._finished.append(entry)
        if len(self._finished) <= self._limits.max_history:
            return None
        oldest = self._finished.popleft()
        del self.entries[oldest.id], self.teams[oldest.team].entries[oldest.id]
        if not self.teams[oldest.team].entries:
            del self.teams[oldest.team]
        return oldest

    def latest_successor(self, id: str) -> TaskEntry | None:
        """The task that this one has become, through any number of handoffs."""
        entry = self.entries.get(id)
        while entry is not None and entry.successor is not None:
            entry = self.entries.get(entry.successor)
        return entry
