"""Guards written in the Common Expression Language."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from datetime import datetime, timedelta
from typing import Any

from exeunt._text import one_line
from exeunt.charts._copies import check_bounded, is_record
from exeunt.charts._errors import ChartError, brief
from exeunt.charts._step import Step
from exeunt.charts._values import flatten

LONGEST = 10_000

_SCALARS = (type(None), bool, int, float, str, bytes, datetime, timedelta)
_UNKNOWN_TO_CEL = object()


def cel(expression: str) -> Callable[[Step[Any]], bool]:
    """A guard that evaluates `expression`, such as `"context.total > params.limit"`.

    It sees `context`, `event`, `params` and `scope`. An error, or a result that is not a boolean,
    fails the step. It needs the extra `cel`.
    """
    if not isinstance(expression, str) or len(expression) > LONGEST:
        raise ChartError(f"{brief(expression)} is not a string of up to {LONGEST:,} characters.")
    return _Expression(expression)


class _Expression:
    def __init__(self, text: str) -> None:
        try:
            from cel_expr_python import cel as library
        except ImportError:
            advice = 'Install it, in a clone, with: pip install ".[cel]"'
            raise ImportError(f"cel() needs the extra 'cel'. {advice}") from None
        self._text, self._types = text, library.Type
        names = dict.fromkeys(("context", "event", "params", "scope"), library.Type.DYN)
        self._environment = library.NewEnv(variables=names)
        try:
            self._program = self._environment.compile(text)
        except RuntimeError as error:
            why = one_line(str(error).partition("\n")[0])
            raise ChartError(f"{brief(text)} is not a CEL expression: {why}") from None

    def __call__(self, step: Step[Any]) -> bool:
        scope = {"values": step.scope.values, "cancelled": step.scope.cancelled}
        data = {"context": step.context, "event": step.event._asdict(), "params": step.params}
        check_bounded(data := {**data, "scope": scope})
        result = self._program.eval(data=_convert(data))
        # The library returns an error as a value, which would read as true.
        if result.type() != self._types.BOOL:
            raise ValueError(f"{self._text} gave {result.value()}")
        return bool(result.value())

    def __reduce__(self) -> tuple[Any, ...]:
        return cel, (self._text,)


def _convert(value: Any) -> Any:
    """Convert a value to CEL's types, leaving out each key whose value has none.

    One such value would otherwise make everything beside it unreadable too.
    """
    if is_record(value):
        value = flatten(value)
    if isinstance(value, Mapping):
        pairs = ((key, _convert(item)) for key, item in value.items())
        return {key: item for key, item in pairs if item is not _UNKNOWN_TO_CEL}
    if isinstance(value, (list, tuple, set, frozenset)):
        items = [_convert(item) for item in value]
        return _UNKNOWN_TO_CEL if _UNKNOWN_TO_CEL in items else items
    return value if isinstance(value, _SCALARS) else _UNKNOWN_TO_CEL
