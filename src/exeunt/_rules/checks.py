"""Argument checks. Each error names the mistake and the remedy."""

from __future__ import annotations

from collections.abc import Sequence

from exeunt._rules.reasons import ExitReason


def check_seconds(name: str, value: object, *, zero: bool = True, none: bool = False) -> None:
    if value is None and none:
        return
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        kind: type[Exception] = TypeError
    elif value > 0 or (zero and value == 0):
        return
    else:
        kind = ValueError
    least = "0 or more" if zero else "more than 0"
    raise kind(f"{name}={value!r} is not a duration. Give {least} seconds{_or_none(none)}.")


def check_count(name: str, value: object, *, least: int, none: bool = False) -> None:
    if value is None and none:
        return
    if isinstance(value, bool) or not isinstance(value, int):
        kind: type[Exception] = TypeError
    elif value >= least:
        return
    else:
        kind = ValueError
    raise kind(f"{name}={value!r} won't do. Give a whole number, {least} or more{_or_none(none)}.")


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if not any(isinstance(value, type(choice)) and value == choice for choice in choices):
        *others, last = map(repr, choices)
        raise ValueError(f"{name}={value!r} is unknown. Use {', '.join(others)} or {last}.")


def check_trap_exit(value: object) -> None:
    check_choice("trap_exit", value, ("orderly", True, False))


def check_name(name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"name={name!r} is not a name. Give a string.")
    if not name or not name.isprintable():
        raise ValueError(f"name={name!r} is not a name. Give one or more printable characters.")


def check_reason(reason: object) -> None:
    if isinstance(reason, ExitReason):
        return
    if isinstance(reason, type) and issubclass(reason, ExitReason):
        raise TypeError(f"{reason.__name__} is a class, not a reason. Write {reason.__name__}().")
    raise TypeError(
        f"{reason!r} is not an ExitReason. Use Normal(), Shutdown(detail) or Failure(detail)."
    )


def _or_none(allowed: bool) -> str:
    return ", or None for no limit" if allowed else ""
