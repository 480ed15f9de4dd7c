"""What a handler can declare. Each only marks the function, so they combine in any order."""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterable, Awaitable, Callable
from functools import partial
from typing import Any, TypeVar, overload

from exeunt._rules.checks import check_count
from exeunt._runtime.base.text import show
from exeunt._runtime.kernel import RAISES
from exeunt._runtime.messaging.handlers import MODE, Mode, innermost, mode_of

Method = TypeVar("Method", bound=Callable[..., Any])
Async = TypeVar("Async", bound=Callable[..., Awaitable[Any]])
AsyncOrStream = TypeVar("AsyncOrStream", bound=Callable[..., Awaitable[Any] | AsyncIterable[Any]])


def raises(*errors: type[Exception]) -> Callable[[Method], Method]:
    """Declare the errors that a handler hands to its caller. Any other ends the actor."""
    if not errors or not all(isinstance(e, type) and issubclass(e, Exception) for e in errors):
        raise TypeError("raises takes subclasses of Exception. Write @raises(ValueError).")

    def declare(handler: Method) -> Method:
        setattr(handler, RAISES, (*getattr(handler, RAISES, ()), *errors))
        return handler

    return declare


@overload
def concurrent(handler: AsyncOrStream, /) -> AsyncOrStream: ...
@overload
def concurrent(*, limit: int | None = None) -> Callable[[AsyncOrStream], AsyncOrStream]: ...
def concurrent(handler: Any = None, /, *, limit: int | None = None) -> Any:
    """Run an async handler or async generator beside the mailbox, so that turns run at its awaits.

    Calls over `limit` wait in order, and hold up no other handler.
    """
    check_count("limit", limit, least=1, none=True)
    if handler is None:
        return partial(concurrent, limit=limit)
    if not callable(handler):
        raise TypeError(
            f"{show(handler)} is no handler. Write @concurrent or @concurrent(limit=8)."
        )
    streams = _is(inspect.isasyncgenfunction, handler)
    if not (streams or _is(inspect.iscoroutinefunction, handler)):
        raise TypeError(
            f"{_name(handler)} is not async, so no other turn could run beside it. "
            "Write `async def`, and give blocking work to ctx.run_in_thread()."
        )
    mode = mode_of(handler) or Mode()
    setattr(handler, MODE, mode._replace(streams=streams, concurrent=True, limit=limit))
    return handler


def cancellable(handler: Async, /) -> Async:
    """Cancel an async handler when its caller cancels, times out or ends. That is no panic."""
    if _is(inspect.isasyncgenfunction, handler) or _is(inspect.isgeneratorfunction, handler):
        raise TypeError(
            f"{_name(handler)} is a generator, which is always closed when its reader leaves. "
            "Remove @cancellable."
        )
    if not _is(inspect.iscoroutinefunction, handler):
        raise TypeError(
            f"{_name(handler)} is not async, so it has no await at which to be cancelled. "
            "Write `async def`."
        )
    setattr(handler, MODE, (mode_of(handler) or Mode())._replace(cancellable=True))
    return handler


def _is(kind: Callable[[Any], bool], handler: Any) -> bool:
    """A plain wrapper is taken to return what the function beneath it does."""
    is_async = inspect.iscoroutinefunction(handler) or inspect.isasyncgenfunction(handler)
    return kind(handler if is_async else innermost(handler))


def _name(handler: object) -> str:
    return f"{handler.__qualname__}()" if inspect.isfunction(handler) else show(handler)
