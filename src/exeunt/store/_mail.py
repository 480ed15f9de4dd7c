"""What processes write to each other: messages for streams, and notes for other stores."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple
from zlib import crc32

from exeunt.store._database import Database

INBOX_HOLDS = 10_000

Mode = Literal["send", "ask", "stream", "delete"]

_COLUMNS = (
    "stream, id, kind, sender, mode, method, data, key, chain, deadline, attempts, crashes, started"
)
POST = f"INSERT INTO exeunt_inbox ({_COLUMNS}, crc, sent) VALUES ({', '.join('?' * 15)})"


@dataclass(slots=True)
class Message:
    """A row of an inbox. It stays there until the turn that handles it commits.

    Attributes:
        id: Chosen by the sender, and unique.
        sender: The owner number of the store that gets the answer, unless `mode` is "send".
        data: The arguments, as JSON.
        chain: The streams whose turns are waiting for it, one on each line.
        deadline: The `time.monotonic()` after which it is not run. It is stored by the database's
            clock, so that the machines' clocks need not agree.
        attempts: How often its handler has failed.
        crashes: How often a process has died while it was next in line.
        started: Its turn has committed or streamed something, so it must not be run again.
        is_damaged: `data` does not match its checksum.
    """

    stream: str
    id: int
    kind: str
    sender: int
    mode: Mode
    method: str
    data: str
    key: str | None = None
    chain: str | None = None
    deadline: float | None = None
    attempts: int = 0
    crashes: int = 0
    started: int = 0
    is_damaged: bool = False


class Note(NamedTuple):
    """Says something about the message `id` to one store: an answer, an item, or that its caller
    has left. With no `recipient`, it goes to whoever has the stream.
    """

    recipient: int | None
    sender: int
    stream: str
    id: int
    what: str
    data: str = ""


def checksum(data: str) -> int:
    return crc32(data.encode())


def read_messages(db: Database, stream: str, ids: list[int], clock_gap: float) -> list[Message]:
    """Those of these messages that are still there. `clock_gap` is from `Postbox.clock_gap`."""
    marks = ",".join("?" * len(ids))
    sql = f"SELECT {_COLUMNS}, crc FROM exeunt_inbox WHERE stream = ? AND id IN ({marks})"
    messages = []
    for *cells, crc in db.run(sql, (stream, *ids)):
        messages.append(message := Message(*cells))
        message.is_damaged = checksum(str(message.data)) != crc
        if message.deadline is not None:
            message.deadline -= clock_gap
    return messages
