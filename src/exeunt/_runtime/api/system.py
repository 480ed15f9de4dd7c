"""The owner of all actors."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable
from contextvars import Context, ContextVar, copy_context
from functools import partial
from typing import Any, Self, TypeVar

from exeunt._rules.checks import check_name
from exeunt._runtime.api import snapshot
from exeunt._runtime.api.host import Host
from exeunt._runtime.api.snapshot import Snapshot
from exeunt._runtime.base.text import show
from exeunt._runtime.lifecycle import spawning
from exeunt._runtime.lifecycle.events import Event, Subscribers
from exeunt._runtime.lifecycle.names import TARGETS_TIMEOUT, Address
from exeunt._runtime.lifecycle.node import Node
from exeunt._runtime.lifecycle.ref import Ref
from exeunt._runtime.lifecycle.root import ShutdownReply
from exeunt._runtime.lifecycle.spec import Spec
from exeunt._runtime.messaging.delivery import Tracer
from exeunt._runtime.messaging.reply import Reply

A = TypeVar("A")


class System:
    """Runs actors, and stops them all at the end of its block.

    `async with System()` uses the running event loop. `with System()` runs one on a thread of its
    own. Every method is safe on any thread.

    Args:
        propagate: Context variables whose values travel with each message.
        inspect: Lets `exeunt tree`, `top` and `why` look into it, and watches for a blocked loop.
    """

    def __init__(self, *, propagate: Iterable[ContextVar[Any]] = (), inspect: bool = False) -> None:
        variables = tuple(propagate) if isinstance(propagate, Iterable) else (None,)
        if not all(isinstance(variable, ContextVar) for variable in variables):
            raise TypeError("propagate takes context variables. Write System(propagate=[var]).")
        self._propagate: tuple[Any, ...] = tuple(dict.fromkeys(variables))
        self._inspect = inspect
        self._tracer: Tracer | None = None
        self._subscribers = Subscribers()
        self._opened: Node | None = None
        self._host: Host | None = None

    def spawn(self, spec: Spec[A]) -> Reply[Ref[A]]:
        """Start an actor. The reply is done when its `on_start()` has returned.

        It fails with `NameTaken`, or with `StartError` once the failed actor has settled.
        """
        node = self._node
        if node.root.closing:
            raise node.root.refusal()
        return spawning.spawn(node, spec, None)

    def whereis(self, name: str, cls: Callable[..., A]) -> Ref[A] | None:
        """The living actor that has `name`. `cls`, a class or a protocol, types the ref."""
        check_name(name)
        cell = self._node.names.living(name)
        return cell.ref if cell else None

    def address(self, name: str, cls: Callable[..., A]) -> Address[A]:
        """Whichever actor has `name`, now or after any number of restarts."""
        check_name(name)
        node = self._node
        return Address(node.names.route(node, name, cls), TARGETS_TIMEOUT)

    def subscribe(self, callback: Callable[[Event], object]) -> Callable[[], None]:
        """Call `callback` with each event, on the system's loop. Returns a way to unsubscribe."""
        return self._subscribers.subscribe(callback)

    def emit(self, event: Event) -> None:
        """Give the subscribers an event of your own, in order with the runtime's."""
        if not isinstance(event, Event):
            raise TypeError(f"{show(event)} is not an event. Subclass exeunt.events.Event.")
        self._node.emit(event)

    def snapshot(self) -> Snapshot:
        """The tree of actors as it is now."""
        return snapshot.take(self._node.root.children)

    def shutdown(self) -> Reply[None]:
        """Stop every actor, newest first. Fails with `ShutdownIncomplete` if any is stuck."""
        node = self._node
        node.root.closing = True
        reply = ShutdownReply(node)
        node.call_urgently(node.root.shut_down, reply)
        return reply

    async def __aenter__(self) -> Self:
        self._opened = node = self._node_maker()()
        try:
            await asyncio.sleep(0)  # the root's task can notice a teardown only once it has begun
        except BaseException:
            node.root.shut_down(ShutdownReply(node))
            raise
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if self._opened is not None and self._opened.forked:
            return
        closing = self.shutdown()
        if isinstance(error, GeneratorExit) and self._node.loop.is_closed():
            return
        cancelled = error if isinstance(error, asyncio.CancelledError) else None
        interrupted = cancelled is not None or isinstance(error, KeyboardInterrupt)
        while True:
            try:
                await closing
                break
            except asyncio.CancelledError as cancellation:
                if interrupted:
                    self._node.root.kill_all("a second cancellation cut the shutdown short")
                cancelled, interrupted = cancellation, True
        if cancelled is not None and cancelled is not error:
            raise cancelled

    def __enter__(self) -> Self:
        self._host = host = Host(self._node_maker())
        try:
            self._opened = host.start()
        except KeyboardInterrupt:
            host.finish(interrupted=True)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        assert self._host is not None
        self._host.finish(interrupted=isinstance(error, KeyboardInterrupt))

    @property
    def _node(self) -> Node:
        if self._opened is None:
            raise RuntimeError(
                "The system has not been started. Write `async with System() as system`, "
                "or `with System() as system` in a program that has no event loop."
            )
        if self._opened.forked:
            self._opened.check_not_forked()
        return self._opened

    def _node_maker(self) -> Callable[[], Node]:
        if self._opened is not None:
            raise RuntimeError("A system can be entered only once. Make a new System().")
        return partial(self._make_node, copy_context())

    def _make_node(self, context: Context) -> Node:
        main_node = Node(self, context, self._propagate, self._subscribers)
        if self._tracer is not None:
            main_node.tracer = self._tracer
            main_node.tracer.attach(main_node)
        if self._inspect:
            from exeunt._runtime.inspection.server import open_on

            open_on(main_node)
        return main_node
