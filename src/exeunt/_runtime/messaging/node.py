"""What a message needs of a node, once it has left the fast path."""

from __future__ import annotations

from contextvars import Context, ContextVar
from typing import TYPE_CHECKING, Any

from exeunt._runtime.kernel import BaseNode

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from exeunt._runtime.messaging.delivery import Tracer
    from exeunt._runtime.messaging.requests import Request

_SOON = 0.04


class MessageNode(BaseNode):
    """`main_node` is the one on which the process's system was made, and may be this one."""

    def __init__(
        self,
        loop: AbstractEventLoop,
        actor_context: Context,
        request_class: type[Request],
        propagate: tuple[ContextVar[Any], ...],
        main_node: MessageNode | None,
    ) -> None:
        simulation = getattr(loop, "_exeunt_simulation", None)
        super().__init__(loop, actor_context, request_class, simulation)
        self.main_node: MessageNode = main_node or self
        self.propagate = propagate  # the context variables that travel with each message
        self.tracer: Tracer | None = None  # only the main node has one
        self.forked = False  # this is a fork's copy, which nothing will ever run
        self.blocked: str | None = None  # why its thread has been given up on
        self.slow_answers = 0  # see `Request._wait_briefly`
        # The open streams of each task or thread that has read one, in the whole process.
        self.readers: dict[object, dict[Any, None]] = main_node.readers if main_node else {}
        self._sent_away: list[Request] = []

    def check_not_forked(self) -> None:
        if self.forked:
            raise RuntimeError(
                "This process is a fork, and the system that it inherited runs only in its parent. "
                "Make a new System() after the fork: under gunicorn, in each worker."
            )

    def is_blocked(self, cell: Any) -> bool:
        """Whether this node's thread has been too busy, for a whole grace, to kill `cell`."""
        raise NotImplementedError

    def start_clock_later(self, request: Request) -> None:
        """For a request to another process. Most are answered before they need an alarm.

        The delay is at most a hundredth of the timeout.
        """
        if request.timeout is None or request.timeout < 100 * _SOON:
            request.start_clock()
            return
        if not self._sent_away:
            self.alarms.after(_SOON, self._start_clocks)
        self._sent_away.append(request)

    def _start_clocks(self) -> None:
        requests, self._sent_away = self._sent_away, []
        for request in requests:
            request.start_clock()
