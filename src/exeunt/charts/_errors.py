"""Errors in configs and calls, and helpers that put users' values into messages."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable
from difflib import get_close_matches

from exeunt._text import one_line

_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 200
_MOST_CHOICES = 500  # comparing with more would make a refusal slow


class ChartError(ValueError):
    """A config or a snapshot is wrong. `place` says where, as in `states.cart.on.PAY.target`."""

    def __init__(self, message: str, place: str = "") -> None:
        super().__init__(f"{one_line(place)}: {message}" if place else message)
        self.place = place


class ReentrantStep(RuntimeError):
    """A durable handle was called from inside its own step, which would wait for itself."""


def brief(value: object) -> str:
    """A short `repr`, which does not walk the whole of a large or deep config."""
    return one_line(_BRIEF.repr(value))


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    close = get_close_matches(word[:100], list(choices)[:_MOST_CHOICES], 1, cutoff)
    return close[0] if close else None


def hint(word: str, choices: Iterable[str]) -> str:
    return f" Did you mean {brief(close)}?" if (close := nearest(word, choices)) else ""
