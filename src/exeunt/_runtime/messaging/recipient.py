"""The typed face of `tell`, `ask`, `send` and `stream`, and their way off the fast path."""

from __future__ import annotations

from collections.abc import AsyncIterable, Callable, Coroutine, Iterator
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    NoReturn,
    ParamSpec,
    Self,
    TypeVar,
    overload,
)

from exeunt._rules.checks import check_seconds
from exeunt._runtime.kernel import BaseRecipient, Handler
from exeunt._runtime.messaging import delivery
from exeunt._runtime.messaging.delivery import Target
from exeunt._runtime.messaging.reply import Reply
from exeunt._runtime.messaging.requests import Deferred, Request
from exeunt._runtime.messaging.streams import ReplyStream, StreamRequest

A_co = TypeVar("A_co", covariant=True)
P = ParamSpec("P")
R = TypeVar("R")


class Recipient(BaseRecipient, Generic[A_co]):
    """What a `Ref` and an `Address` have in common. Every method is safe on any thread."""

    __slots__ = ()

    if TYPE_CHECKING:  # the kernel has the code

        def tell(
            self, method: Callable[Concatenate[A_co, P], Any], /, *args: P.args, **kwargs: P.kwargs
        ) -> bool:
            """Queue a message. Returns `False` if the actor is dead or full."""

        # mypy cannot see through the unions when a handler returns nothing but a Deferred.
        @overload
        def ask(
            self,
            method: Callable[Concatenate[A_co, P], Coroutine[Any, Any, Deferred[R]]],
            /,
            *args: P.args,
            **kwargs: P.kwargs,
        ) -> Reply[R]: ...
        @overload
        def ask(
            self,
            method: Callable[Concatenate[A_co, P], Coroutine[Any, Any, Deferred[R] | R]],
            /,
            *args: P.args,
            **kwargs: P.kwargs,
        ) -> Reply[R]: ...
        @overload
        def ask(
            self,
            method: Callable[Concatenate[A_co, P], Deferred[R]],
            /,
            *args: P.args,
            **kwargs: P.kwargs,
        ) -> Reply[R]: ...
        @overload
        def ask(
            self,
            method: Callable[Concatenate[A_co, P], Deferred[R] | R],
            /,
            *args: P.args,
            **kwargs: P.kwargs,
        ) -> Reply[R]: ...
        def ask(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Reply[Any]:
            """Queue a request. The reply is the handler's result."""

    def send(
        self, method: Callable[Concatenate[A_co, P], Any], /, *args: P.args, **kwargs: P.kwargs
    ) -> Reply[None]:
        """`tell` with backpressure: the reply is done once the message has been admitted."""
        return self._request(method, args, kwargs, True)

    def stream(
        self,
        method: Callable[Concatenate[A_co, P], AsyncIterable[R] | Iterator[R]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> ReplyStream[R]:
        """Queue a request to a generator handler, plain or async, whose items come as it yields."""
        target, timeout = self._aim()
        handler = target.find(method, True)
        stream: ReplyStream[R] = ReplyStream(StreamRequest(target, handler.name, timeout))
        delivery.deliver(target, (handler, args, kwargs, stream._request))
        return stream

    def with_timeout(self, seconds: float | None) -> Self:
        """The same actor, with another deadline for each answer or item. `None` waits for good."""
        check_seconds("timeout", seconds, none=True)
        return type(self)(self._destination, seconds)

    @property
    def _destination(self) -> Target:
        raise NotImplementedError

    def _aim(self) -> tuple[Target, float | None]:
        """Where the next message goes, and its timeout if it is a request."""
        return self._target, self._timeout

    def _tell(self, method: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        target, _ = self._aim()
        return delivery.deliver(target, (_handler(target, method), args, kwargs, None))

    def _request(
        self, method: object, args: tuple[Any, ...], kwargs: dict[str, Any], is_send: bool
    ) -> Request:
        target, timeout = self._aim()
        handler = _handler(target, method)
        request = Request(target, handler.name, timeout, is_send)
        delivery.deliver(target, (handler, args, kwargs, request))
        return request

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Recipient):
            return NotImplemented
        return bool(self._destination.key == other._destination.key)

    def __hash__(self) -> int:
        # Not the origin, which is random: a simulation must replay.
        return hash(self._destination.key[1])

    def __str__(self) -> str:
        return str(self._destination)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._destination}>"

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"{self!r} can travel only in a message. To store it, store its name.")


def _handler(target: Target, method: Any) -> Handler:
    try:
        return target.handlers[method.__name__]
    except (KeyError, AttributeError):
        return target.find(method)
