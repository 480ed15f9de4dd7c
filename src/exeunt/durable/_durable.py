"""The instances of one machine in one store."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack
from functools import partial
from typing import Any, Generic, Self, TypeVar, final
from weakref import WeakValueDictionary

from exeunt import ActorStopped, DynamicSupervisor, Ref, Shutdown, System
from exeunt.charts import Instance, Machine, Scope
from exeunt.durable._handle import Handle, check_scope
from exeunt.durable._owner import FLUSH_GRACE, Owner, Setup
from exeunt.durable._reentry import refuse_reentry
from exeunt.store import Store
from exeunt.store._values import check_bounds

C = TypeVar("C")


@final
class Durable(Generic[C]):
    """Keeps a machine's instances in a store: `async with Durable(system, machine, url)`.

    Args:
        on_effect: Called as `(effect, key)`, at least once for each effect and with the same key
            each time. Without it, effects stay in the outbox.
        checkpoint_every: Steps between checkpoints. A recovery replays fewer steps than this.
    """

    def __init__(
        self,
        system: System,
        machine: Machine[C],
        url: str,
        *,
        on_effect: Callable[[Any, str], object] | None = None,
        checkpoint_every: int = 100,
    ) -> None:
        if not isinstance(machine, Machine):
            raise TypeError(f"{machine!r:.200} is not a machine. Pass Machine(config, ...).")
        if not (on_effect is None or callable(on_effect)):
            raise TypeError("on_effect is not a function. Give one that takes (effect, key).")
        if type(checkpoint_every) is not int or checkpoint_every < 1:
            raise ValueError(f"checkpoint_every={checkpoint_every!r} is no count. Give 1 or more.")
        self._system = system
        self._setup = Setup(machine, Store(url), on_effect, checkpoint_every)
        self._supervisor: Ref[DynamicSupervisor] | None = None
        self._handles: WeakValueDictionary[Ref[Owner], Handle[C]] = WeakValueDictionary()

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(self._setup.store)
            self._supervisor = await self._system.spawn(DynamicSupervisor.spec())
            stack.push_async_callback(self._stop, self._supervisor)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, kind: object, error: object, trace: object) -> None:
        self._supervisor, self._setup.is_closing = None, True
        await self._stack.aclose()

    def open(
        self,
        id: str,
        *,
        input: Any = None,
        context: C | None = None,
        scope: Scope | None = None,
        take_over: bool = False,
    ) -> Coroutine[Any, Any, Handle[C]]:
        """Recover the instance `id`, or else start it with `input` and `context`.

        Raises `AlreadyOwned` if it is open elsewhere; with `take_over`, that owner is fenced off,
        and has up to 4 s to stop. Overdue timers run before any event.
        The scope's values are those of the start, of replays and of steps that have no caller.
        """
        refuse_reentry((self._setup.store, id))
        self._setup.store.stream(id, self._setup.kind)  # which checks the id
        check_bounds(input, "The input")
        check_bounds(context, "The context")
        machine, scope = self._setup.machine, check_scope(scope)
        machine = machine if context is None else machine.with_context(context)
        return self._open(id, partial(machine.start, input, scope=scope), scope, take_over)

    async def ids(self) -> list[str]:
        """The ids of this machine's stored instances. Only an open one's timers and effects run."""
        return await self._setup.store.names(self._setup.kind)

    async def _open(
        self, id: str, start: Callable[[], Instance[C]], scope: Scope, take_over: bool
    ) -> Handle[C]:
        spec = Owner.spec(self._setup, id).options(id=id, restart="temporary")
        while self._supervisor is not None:
            owner = await self._supervisor.ask(DynamicSupervisor.ensure_child, spec)
            try:
                journal = await owner.ask(Owner.open, start, scope, take_over)
                if not await owner.ask(Owner.keep):
                    await owner.wait_exit()
                    continue
            except asyncio.CancelledError:
                owner.tell(Owner.close, unless_kept=True)
                raise
            except ActorStopped as error:
                if error.may_have_run:
                    raise
                continue  # it was closing, or an earlier open had failed
            return self._handles.setdefault(owner, Handle((self._setup.store, id), owner, journal))
        raise RuntimeError("This Durable is not open. Use it inside its `async with`.")

    async def _stop(self, supervisor: Ref[DynamicSupervisor]) -> None:
        try:
            if supervisor.is_alive:
                children = await supervisor.ask(DynamicSupervisor.children)
                owners = [child.ref.with_timeout(FLUSH_GRACE) for child in children if child.ref]
                await asyncio.gather(*(o.ask(Owner.flush) for o in owners), return_exceptions=True)
        finally:
            await supervisor.stop(Shutdown())
