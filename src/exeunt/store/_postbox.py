"""Sends and collects one store's mail, and finds the streams that need a host.

It runs on the writer thread. Mail is announced by the database's doorbell, which is fast but is not
heard by a store that is disconnected, and says nothing when an owner dies or a reminder falls due.
So twice a second a *sweep* asks the indexes what is waiting. An idle sweep writes nothing.
"""

from __future__ import annotations

import json
import os
import socket
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from exeunt.store import _lease
from exeunt.store._database import Arrival, Database, Row
from exeunt.store._errors import InboxFull, StoreError
from exeunt.store._lease import Lease
from exeunt.store._mail import INBOX_HOLDS, POST, Message, Note, checksum, read_messages

SWEEP_EVERY = 0.5
CLEAR_EVERY = 60.0
NOTES_LAST = 3600.0  # seconds, for a note whose recipient never reads it
PROCESSES = "\tprocesses"  # the stream whose items say which process each owner number is

_OVERDUE = 1.0  # seconds for which work may wait before its owner is probed
_WOKEN_AT_ONCE = 200
_READ_AHEAD = 32  # messages that are read with their arrivals
_NOTES_AT_ONCE = 100
_CLEARED_AT_ONCE = 500

_SEND_NOTE = (
    "INSERT INTO exeunt_notes (recipient, sender, stream, id, what, data, crc, sent)"
    " VALUES (?, ?, ?, ?, ?, ?, ?, ?)"
)
_WAITING = (
    "SELECT work.stream, owner, work.{time} FROM exeunt_{table} AS work"
    " LEFT JOIN exeunt_streams ON exeunt_streams.name = work.stream"
    " LEFT JOIN exeunt_states AS state ON state.stream = work.stream"
    " WHERE work.kind = ? AND work.{time} <= ? AND coalesce(state.version, 0) <= ?"
    " AND coalesce(owner, -1) NOT IN ({skipped}) ORDER BY work.{time} LIMIT {limit}"
)
# Each is a table, what identifies a row of it, and the column that says when the row is stale.
_PERISHABLE = (
    ("notes", "seq", "sent"),
    ("inbox", "seq", "deadline"),
    ("answers", "stream, key", "expires"),
)


@dataclass(slots=True)
class News:
    """What one collection found.

    Attributes:
        messages: Some of those that have arrived, by id.
        unhosted: Streams that have work waiting, and no living owner.
        has_more: There may be more of those than one sweep reports.
        next_due: When the next reminder of any stream is due, if a sweep has looked.
        departed: Those of `Addressee.callers` that have ended.
    """

    arrivals: list[Arrival] = field(default_factory=list)
    messages: dict[int, Message] = field(default_factory=dict)
    notes: list[Note] = field(default_factory=list)
    unhosted: list[str] = field(default_factory=list)
    has_more: bool = False
    next_due: float | None = None
    departed: list[int] = field(default_factory=list)


class Addressee(Protocol):
    """Who the mail is for. The writer thread reads its fields, and calls its methods.

    Attributes:
        kind, version: The streams that it can host. It takes none of a newer version.
        is_host: Whether it wants to hear of streams that have no owner.
        callers: The stores whose end it wants to hear of.
    """

    kind: str
    version: int
    is_host: bool
    callers: Counter[int]

    def now(self) -> float:
        """The time by which reminders are due, and keys expire."""

    def receive(self, news: News) -> None: ...


class Postbox:
    """One store's end of the mail.

    Attributes:
        is_listening: `listen` has been called on the present connection.
    """

    def __init__(self, database: Database, lease: Lease, addressee: Addressee) -> None:
        self._db = database
        self._lease = lease
        self._addressee = addressee
        self.doorbell = database.doorbell()
        self.is_listening = False
        self.sweep_at = 0.0
        self._cleared_at = 0.0
        self._read_notes: set[int] = set()  # by `seq`; the next write of mail deletes them
        self._has_notes = False
        self._may_have_missed = False
        self._alive_until: dict[int, float] = {}  # saves asking about an owner for each request
        self._lapsed_at: dict[int, float] = {}
        self._next_due: float | None = None

    def listen(self) -> None:
        db = self._db
        self.doorbell.connected()
        db.set_clock()
        who = json.dumps({"host": socket.gethostname(), "pid": os.getpid()})
        with db.transaction():
            sql = "INSERT INTO exeunt_items VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING"
            db.run(sql, (PROCESSES, str(db.owner), who, checksum(who)))
        self.is_listening = self._may_have_missed = True
        self.sweep_at = 0

    def end(self) -> None:
        db = self._db
        with db.transaction():
            db.run("DELETE FROM exeunt_notes WHERE recipient = ?", (db.owner,))
            db.run(
                "DELETE FROM exeunt_items WHERE stream = ? AND key = ?", (PROCESSES, str(db.owner))
            )

    def clock_gap(self) -> float:
        """What to add to a `time.monotonic()` to get the database's time."""
        return self._db.time() - time.monotonic()

    def is_hosting(self, owner: int | None) -> bool:
        """Whether that owner is another store, and has its lease as far as is known."""
        if owner is None or owner == self._db.owner:
            return False
        now = time.monotonic()
        if self._alive_until.get(owner, 0) < now:
            if self._lease.liveness_of(owner) is not True or self._lease.is_suspended(owner):
                return False
            self._alive_until[owner] = now + SWEEP_EVERY
        return True

    # Sending.

    def outgoing(self, messages: list[Message]) -> Outgoing:
        return Outgoing(self, self._db, self._lease, messages)

    def delete_read_notes(self) -> None:
        """In a transaction. Call `sent` once that has committed."""
        self._db.run_for("DELETE FROM exeunt_notes WHERE seq IN ({})", self._read_notes)

    def sent(self, recipients: set[int], *, expects_more: bool) -> None:
        self._read_notes.clear()
        self._has_notes = self._has_notes or self._db.owner in recipients
        if expects_more:
            self.doorbell.expect()

    # Collecting.

    def is_due(self) -> bool:
        return self._has_notes or self.doorbell.is_due() or time.monotonic() >= self.sweep_at

    def sweep(self) -> None:
        """`collect`, with a sweep now."""
        self.sweep_at, self._next_due = 0, None
        self.collect()

    def collect(self) -> None:
        """Tell the addressee what is new. If this fails, the next sweep makes up for it."""
        news, has_missed = News(), self._may_have_missed
        is_sweep = time.monotonic() >= self.sweep_at
        if is_sweep:
            self.sweep_at = time.monotonic() + SWEEP_EVERY
        has_notes, self._has_notes, self._may_have_missed = self._has_notes, False, True
        arrivals, is_rung = self.doorbell.heard()
        if has_missed:
            arrivals = self._all_arrivals() + arrivals
        self._sort_out(arrivals, news)
        if has_notes or is_rung or has_missed:
            self._read_new_notes(news)
        self._may_have_missed = False
        try:
            if is_sweep:
                self._sweep(news)
        finally:
            if news != _NOTHING:
                self._addressee.receive(news)
        if news.messages or news.notes:
            self.doorbell.expect()
        if self._read_notes and (is_sweep or len(self._read_notes) >= _NOTES_AT_ONCE):
            with self._db.transaction():
                self.delete_read_notes()
            self._read_notes.clear()

    def _all_arrivals(self) -> list[Arrival]:
        if not self._lease.claims:
            return []
        sql = (
            "SELECT stream, id, exeunt_inbox.kind, owner FROM exeunt_inbox"
            " JOIN exeunt_streams ON name = stream WHERE owner = ? ORDER BY seq"
        )
        return [Arrival(*row) for row in self._db.run(sql, (self._db.owner,))]

    def _sort_out(self, arrivals: list[Arrival], news: News) -> None:
        """Keep the arrivals that concern this store, and read the first few of its own."""
        claims, ahead = self._lease.claims, defaultdict(list)
        kind = self._addressee.kind if self._addressee.is_host else None
        for arrival in arrivals:
            if arrival.stream in claims:
                news.arrivals.append(arrival)
                if len(news.arrivals) <= _READ_AHEAD:
                    ahead[arrival.stream].append(arrival.id)
            elif arrival.kind == kind and arrival.owner in (None, self._db.owner):
                news.unhosted.append(arrival.stream)
        for stream, ids in ahead.items():
            for message in read_messages(self._db, stream, ids, self.clock_gap()):
                news.messages[message.id] = message

    def _read_new_notes(self, news: News) -> None:
        read = self._read_notes
        sql = (
            "SELECT seq, crc, recipient, sender, stream, id, what, data FROM exeunt_notes"
            f" WHERE recipient = ? AND seq NOT IN (0{',?' * len(read)})"
            f" ORDER BY seq LIMIT {_NOTES_AT_ONCE}"
        )
        rows = self._db.run(sql, (self._db.owner, *read))
        self._has_notes = len(rows) == _NOTES_AT_ONCE
        for seq, crc, *cells in rows:
            read.add(seq)
            note = Note(*cells)
            news.notes.append(note if checksum(note.data) == crc else note._replace(what="damaged"))

    # Sweeping.

    def _sweep(self, news: News) -> None:
        db, addressee = self._db, self._addressee
        now = addressee.now()
        self._lease.stay_registered()
        if addressee.is_host:
            self._find_unhosted("inbox", "sent", db.time(), news)
            self._find_unhosted("reminders", "due", now, news)
            sql = "SELECT min(due) FROM exeunt_reminders WHERE kind = ? AND due > ?"
            [(due,)] = db.run(sql, (addressee.kind, now))
            if due != self._next_due:
                news.next_due = self._next_due = due
        callers = addressee.callers.keys() - {db.owner}
        self._lapsed_at = {one: at for one, at in self._lapsed_at.items() if one in callers}
        news.departed = [caller for caller in callers if self._has_departed(caller)]
        if abs(now - self._cleared_at) > CLEAR_EVERY and self._clear(now):
            self._cleared_at = now

    def _find_unhosted(self, table: str, column: str, now: float, news: News) -> None:
        """Each living owner that it comes upon is left out of the next try."""
        addressee, skipped = self._addressee, [self._db.owner]
        while True:
            marks = ",".join("?" * len(skipped))
            sql = _WAITING.format(table=table, time=column, skipped=marks, limit=_WOKEN_AT_ONCE)
            rows = self._db.run(sql, (addressee.kind, now, addressee.version, *skipped))
            oldest = {owner: since for _, owner, since in reversed(rows)}
            living = [owner for owner in oldest if self.is_hosting(owner)]
            for owner in living:
                if now - oldest[owner] > _OVERDUE:
                    self._lease.probe(owner)
            if not living or len(rows) < _WOKEN_AT_ONCE:
                news.has_more = news.has_more or len(rows) == _WOKEN_AT_ONCE
                news.unhosted += [stream for stream, owner, _ in rows if owner not in living]
                return
            skipped += living

    def _has_departed(self, caller: int) -> bool:
        liveness = self._lease.liveness_of(caller)
        if isinstance(liveness, bool):
            self._lapsed_at.pop(caller, None)
            return not liveness
        now = time.monotonic()
        return now - self._lapsed_at.setdefault(caller, now) > _lease.LONGEST_WAIT

    def _clear(self, now: float) -> bool:
        """Delete some of what has expired, or was left by the dead. Returns whether that is all."""
        db, is_all = self._db, True
        db.set_clock()
        # A stream that has begun keeps its row, whatever its deadline was.
        limits = (db.time() - NOTES_LAST, db.time() - NOTES_LAST, now)
        for (table, key, column), limit in zip(_PERISHABLE, limits, strict=True):
            stale = f"SELECT {key} FROM exeunt_{table} WHERE {column} < ?"
            stale += " AND started = 0" * (table == "inbox") + f" LIMIT {_CLEARED_AT_ONCE}"
            began = time.monotonic()
            while db.run(stale, (limit,)):
                with db.transaction():
                    sql = f"DELETE FROM exeunt_{table} WHERE {column} < ? AND ({key}) IN ({stale})"
                    db.run(sql, (limit, limit))
                if time.monotonic() - began > SWEEP_EVERY / 10:
                    is_all = False
                    break
        self._alive_until.clear()
        self._lease.clear_after_the_dead()
        keys = [
            key for (key,) in db.run("SELECT key FROM exeunt_items WHERE stream = ?", (PROCESSES,))
        ]
        if dead := [
            k for k in keys if int(k) != db.owner and self._lease.liveness_of(int(k)) is False
        ]:
            with db.transaction():
                db.run_for(
                    "DELETE FROM exeunt_items WHERE stream = ? AND key IN ({})", dead, PROCESSES
                )
        return is_all


_NOTHING = News()


class Outgoing:
    """The mail of one transaction."""

    def __init__(self, postbox: Postbox, db: Database, lease: Lease, all: list[Message]) -> None:
        self._postbox = postbox
        self._db = db
        self._lease = lease
        self._messages: list[Message] = []
        self._notes: list[Note] = []
        self._recipients: set[int] = set()
        self._sizes: Counter[str] = Counter()
        if streams := {message.stream for message in all}:
            sql = "SELECT stream, count(*) FROM exeunt_inbox WHERE stream IN ({}) GROUP BY stream"
            self._sizes.update(dict(db.run_for(sql, streams)))

    def admit(self, messages: Sequence[Message], notes: Sequence[Note]) -> StoreError | None:
        """Take all of one write's mail, or else refuse that write."""
        if messages and not self._lease.has_lock:  # an earlier message could still overtake these
            return StoreError(f"{self._db.label} has not yet ended a lost connection. Try again.")
        added = Counter(message.stream for message in messages) if messages else {}
        for stream, count in added.items():
            if self._sizes[stream] + count > INBOX_HOLDS:
                return inbox_full(stream)
        self._sizes.update(added)
        self._messages += messages
        self._notes += notes
        return None

    def write(self) -> None:
        db, gap = self._db, self._postbox.clock_gap()
        now = time.monotonic() + gap
        streams = {note.stream for note in self._notes if note.recipient is None}
        if db.can_lose_lock:  # a server, whose doorbell must be told of the owners
            streams.update(message.stream for message in self._messages)
        sql = "SELECT name, owner FROM exeunt_streams WHERE name IN ({})"
        owners: dict[str, int | None] = dict(db.run_for(sql, streams))
        db.run_many(POST, [_to_row(message, gap, now) for message in self._messages])
        rows = []
        for note in self._notes:
            to = owners.get(note.stream) if note.recipient is None else note.recipient
            if to is not None:
                rows.append((to, *note[1:], checksum(note.data), now))
                self._recipients.add(to)
        db.run_many(_SEND_NOTE, rows)
        self._postbox.delete_read_notes()
        arrivals = [Arrival(m.stream, m.id, m.kind, owners.get(m.stream)) for m in self._messages]
        self._postbox.doorbell.ring(arrivals, self._recipients - {db.owner})

    def committed(self) -> None:
        is_talking = bool(self._notes) or any(one.mode != "send" for one in self._messages)
        self._postbox.sent(self._recipients, expects_more=is_talking)


def inbox_full(stream: str) -> InboxFull:
    return InboxFull(
        f"The inbox of {label_of(stream)} has {INBOX_HOLDS:,} messages, which is all that it "
        "holds. Send more slowly, or see with `exeunt store` whether any process hosts it."
    )


def label_of(stream: str) -> str:
    """For messages. An entity's stream is named by its kind, a tab and its id."""
    kind, _, id = stream.rpartition("\t")
    return f"{kind} {id!r}".lstrip()


def _to_row(m: Message, clock_gap: float, now: float) -> Row:
    deadline = None if m.deadline is None else m.deadline + clock_gap
    head = (m.stream, m.id, m.kind, m.sender, m.mode, m.method, m.data, m.key, m.chain, deadline)
    return (*head, m.attempts, m.crashes, m.started, checksum(m.data), now)
