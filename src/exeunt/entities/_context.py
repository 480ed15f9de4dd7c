"""What an entity has for `self.ctx`."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

from exeunt import Context, _reflection, concurrent, raises
from exeunt._engine.call import TURN


class EntityContext:
    """An entity's `ctx`: the activation's, but each turn that it begins is a transaction."""

    _ctx: Context[Any]
    _cls: type
    _run: Callable[..., Awaitable[Any]]

    def __init__(self, ctx: Context[Any], cls: type, run: Callable[..., Awaitable[Any]]) -> None:
        vars(self).update(_ctx=ctx, _cls=cls, _run=run)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ctx, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._ctx, name, value)

    def tell_after(self, seconds: float, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._ctx.tell_after(seconds, self._as_turn(method), *args, **kwargs)

    def tell_every(self, seconds: float, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._ctx.tell_every(seconds, self._as_turn(method), *args, **kwargs)

    def start_job(self, awaitable: Any, then: Any = None) -> Any:
        with _outside_the_turn():
            return self._ctx.start_job(awaitable, then and self._as_turn(then))

    def listen(self, iterable: Any, method: Any, then: Any = None) -> Any:
        with _outside_the_turn():
            return self._ctx.listen(iterable, self._as_turn(method), then and self._as_turn(then))

    def _as_turn(self, method: Any) -> Any:
        name = getattr(method, "__name__", "turn")
        is_unbound = getattr(self._cls, name, None) is method
        if is_unbound or not callable(method):
            raise TypeError(f"{method!r:.200} is not a bound method. Pass one, such as self._tick.")
        if inspect.isgeneratorfunction(method) or inspect.isasyncgenfunction(method):
            return method  # for the runtime to refuse
        info = _reflection.describe_method(method, name)

        async def turn(*args: Any, **kwargs: Any) -> Any:
            return await self._run(method, info, args, kwargs)

        turn.__name__ = name
        if info.raises:
            raises(*info.raises)(turn)
        return concurrent(limit=info.limit)(turn) if info.is_concurrent else turn


@contextmanager
def _outside_the_turn() -> Iterator[None]:
    """A job copies the context, but is no part of the transaction that starts it."""
    token = TURN.set(None)
    try:
        yield
    finally:
        TURN.reset(token)
