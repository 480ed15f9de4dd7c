"""Requests to the writer thread, and how a backlog of them is batched."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal

from exeunt.store._database import Row
from exeunt.store._lease import Claim
from exeunt.store._mail import Message, Note

Kind = Literal["read", "lookup", "write", "claim", "release", "close"]
Then = Callable[["asyncio.Future[Any]"], object]


@dataclass(slots=True, eq=False)
class Request:
    """One call that is queued for the writer thread.

    `work` is a read's function, a write's `Write`, or a claim's `take_over`. That of a lookup is a
    function and a key. The function takes a list of keys and returns a list of results, so that
    lookups which are waiting share their statements.
    """

    kind: Kind
    claim: Claim | None
    work: Any
    future: asyncio.Future[Any]
    then: Then | None = None  # like a callback of `future`, but without a trip round the loop


@dataclass(slots=True)
class Write:
    """What is committed together. Its statements may be run in any order.

    Attributes:
        needs_claim: It is refused unless the request's claim may write.
    """

    statements: Sequence[tuple[str, Row]] = ()
    messages: Sequence[Message] = ()
    notes: Sequence[Note] = ()
    needs_claim: bool = True


Answer = tuple[Request, Any]  # an exception is raised, and anything else is returned


def in_groups(requests: list[Request]) -> list[list[Request]]:
    """Batch requests into the fewest groups that keep each stream's order.

    A group's requests are of one kind, and share a commit.
    """
    if len(requests) == 1:
        return [requests]
    rounds: defaultdict[int, defaultdict[Kind, list[Request]]]
    rounds = defaultdict(lambda: defaultdict(list))
    last: dict[str, tuple[int, Kind | None]] = {}
    first = 0
    for request in requests:
        if request.claim is None:  # it concerns every stream, so nothing is reordered across it
            number = max(rounds, default=-1) + 1
            first, last = number + 1, {}
        else:
            number, kind = last.get(request.claim.name, (first, None))
            number += kind is not None and (kind != request.kind or kind == "claim")
            last[request.claim.name] = number, request.kind
        rounds[number][request.kind].append(request)
    return [group for number in sorted(rounds) for group in rounds[number].values()]


def resolve_futures(answers: Iterable[Answer]) -> None:
    """Resolve the requests' futures, with one wake-up of each loop. Safe on any thread."""
    for loop, some in groupby(answers, lambda answer: answer[0].future.get_loop()):
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(_resolve, list(some))


def _resolve(answers: list[Answer]) -> None:
    for request, outcome in answers:
        if request.future.done():
            continue
        if isinstance(outcome, Exception):
            request.future.set_exception(outcome)
        else:
            request.future.set_result(outcome)
        try:
            if request.then is not None:
                request.then(request.future)
        except Exception as error:  # which must not keep the others from their answers
            report = {"message": "A store's callback has failed", "exception": error}
            request.future.get_loop().call_exception_handler(report)
