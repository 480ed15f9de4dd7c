"""`self.ctx`: an actor's way to the runtime."""

from __future__ import annotations

import inspect
import os
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from functools import partial
from subprocess import DEVNULL
from threading import get_ident
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar, final, overload

from exeunt._rules.checks import check_count, check_reason, check_seconds, check_trap_exit
from exeunt._rules.lifecycle import PUBLISHED, RELEASING, Phase
from exeunt._rules.reasons import NORMAL, ExitReason
from exeunt._rules.signals import TrapExit
from exeunt._runtime.base.causes import Cause, log
from exeunt._runtime.base.errors import ActorStopped
from exeunt._runtime.base.guarded import require_posix
from exeunt._runtime.base.text import show
from exeunt._runtime.calls import own_turn
from exeunt._runtime.kernel import Handler
from exeunt._runtime.lifecycle import explanations, links, signals, spawning
from exeunt._runtime.lifecycle.notices import Down, Exit, Monitor
from exeunt._runtime.lifecycle.ref import Ref, cell_of
from exeunt._runtime.lifecycle.spec import Spec
from exeunt._runtime.messaging.handlers import is_generator, mode_of
from exeunt._runtime.messaging.reply import Reply
from exeunt._runtime.messaging.requests import Deferred
from exeunt._runtime.owned import jobs, resources, tasks
from exeunt._runtime.owned.jobs import Job
from exeunt._runtime.owned.processes import Argv, Process, Stream
from exeunt._runtime.owned.threads import OwnedThread
from exeunt._runtime.owned.timers import Timer

if TYPE_CHECKING:
    from exeunt._runtime.api.system import System
    from exeunt._runtime.lifecycle.cell import Cell

A_co = TypeVar("A_co", covariant=True)
B = TypeVar("B")
T = TypeVar("T")
P = ParamSpec("P")

_SUSPENDS = inspect.CO_COROUTINE | inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR


@final
class Context(Generic[A_co]):
    """What an actor can do beyond answering. From a thread, use only `ref`, `system` and `stop`."""

    __slots__ = ("_cell",)

    def __init__(self, cell: Cell) -> None:
        self._cell = cell

    @property
    def ref(self) -> Ref[A_co]:
        """This actor."""
        return self._cell.ref

    @property
    def system(self) -> System:
        """The system that this actor belongs to."""
        system: System = self._cell.node.system
        return system

    @property
    def trap_exit(self) -> TrapExit:
        """What exit signals do to this actor. It is read when one arrives, and can be set."""
        return self._cell.trap

    @trap_exit.setter
    def trap_exit(self, value: TrapExit) -> None:
        check_trap_exit(value)
        self._here().trap = value

    # Other actors.

    def spawn(self, spec: Spec[B]) -> Reply[Ref[B]]:
        """Start a linked child. The reply fails with `StartError` or `NameTaken`."""
        cell = self._owning(RELEASING)
        return spawning.spawn(cell.node, spec, cell)

    def link(self, ref: Ref[Any]) -> None:
        """Tie two fates together. If `ref` is dead, this actor gets a `NoProc` notice."""
        links.link(self._here(), cell_of(ref))

    def try_link(self, ref: Ref[Any]) -> Reply[bool]:
        """Like `link`, but if `ref` is dead the reply is `False`, and nothing else happens."""
        verdict: Reply[bool] = Reply(self._cell.node)
        links.link(self._here(), cell_of(ref), verdict)
        return verdict

    def unlink(self, ref: Ref[Any]) -> None:
        """Remove the link. It has no further effect, but an `Exit` already queued stays."""
        links.unlink(self._here(), cell_of(ref))

    def monitor(self, ref: Ref[Any]) -> Monitor:
        """Have `on_down` called, once, when `ref` has ended."""
        return links.monitor(self._here(), cell_of(ref))

    def demonitor(self, monitor: Monitor, flush: bool = False) -> None:
        """Remove the monitor. A `Down` that is already queued stays, unless flushed."""
        if not isinstance(monitor, Monitor):
            raise TypeError(f"{show(monitor)} is no monitor. Pass what ctx.monitor() returned.")
        if monitor._watcher is not self._here():
            raise ValueError(f"{monitor!r} is another actor's. Let that actor remove it.")
        links.demonitor(monitor, flush=flush)

    def exit(self, ref: Ref[Any], reason: ExitReason) -> None:
        """Send `ref` an exit signal from this actor."""
        check_reason(reason)
        cell, target = self._cell, cell_of(ref)
        cause = Cause("exit({}) from {}", reason, str(cell))
        target.do(signals.receive, signals.Signal(cell, reason, cause))

    def stop(self, reason: ExitReason = NORMAL) -> None:
        """End this actor once the running turn is over. The backlog is dropped; `on_stop` runs."""
        check_reason(reason)
        cell = self._cell
        cell.node.call(signals.stop, cell, reason, Cause("stopped itself with {}", reason))

    # What the actor owns.

    def tell_after(
        self, seconds: float, method: Callable[P, Any], /, *args: P.args, **kwargs: P.kwargs
    ) -> Timer:
        """Run `method`, such as `self._tick`, as a turn after `seconds`."""
        check_seconds("seconds", seconds)
        handler = self._turn_for(method)
        return Timer(self._here(), seconds, handler, partial(method, *args, **kwargs), repeat=False)

    def tell_every(
        self, seconds: float, method: Callable[P, Any], /, *args: P.args, **kwargs: P.kwargs
    ) -> Timer:
        """Run `method` as a turn every `seconds`. At most one tick waits in the mailbox."""
        check_seconds("seconds", seconds, zero=False)
        handler = self._turn_for(method)
        return Timer(self._here(), seconds, handler, partial(method, *args, **kwargs), repeat=True)

    def start_job(
        self, awaitable: Awaitable[T], then: Callable[[Job[T]], Any] | None = None
    ) -> Job[T]:
        """Run `awaitable` beside the mailbox, and afterwards `then(job)` as a turn.

        Without `then`, a job that fails is this actor's panic.
        """
        if not inspect.isawaitable(awaitable):
            raise TypeError(f"{show(awaitable)} is not awaitable. Write start_job(self._work()).")
        try:
            cell = self._owning(RELEASING)
            handler = None if then is None else self._turn_for(then)
        except BaseException:
            tasks.discard(awaitable)
            raise
        return Job(cell, awaitable, f"the job {_name(awaitable)}()", handler)

    def listen(
        self,
        iterable: AsyncIterable[T] | Iterable[T],
        method: Callable[[T], Any],
        then: Callable[[Job[None]], Any] | None = None,
    ) -> Job[None]:
        """A job that runs `method(item)` as a turn for each item, taking one at a time.

        A blocking iterable is read on a thread of its own.
        """
        if not isinstance(iterable, (AsyncIterable, Iterable)):
            raise TypeError(f"{show(iterable)} is not iterable. Pass a generator or a stream.")
        cell, handler = self._owning(RELEASING), self._turn_for(method)
        after = None if then is None else self._turn_for(then)
        what = f"the job that feeds {handler.name}()"
        return Job(cell, jobs.feed(cell, iterable, handler), what, after)

    def run_in_thread(
        self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> Reply[T]:
        """Call `function` on a new thread. This actor does not settle until it has returned."""
        if not callable(function) or inspect.iscoroutinefunction(function):
            raise TypeError(
                f"run_in_thread takes a blocking function, not {show(function)}. "
                "For a coroutine, use start_job()."
            )
        thread = OwnedThread(self._owning(PUBLISHED), f"the thread {_name(function)}()")
        reply = thread.call(partial(function, *args, **kwargs))
        thread.dismiss()
        return reply

    async def start_process(
        self,
        argv: Argv,
        *,
        stdin: Stream = DEVNULL,
        stdout: Stream = None,
        stderr: Stream = None,
        cwd: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
        limit: int = 16 * 2**20,
    ) -> Process:
        """Run a command, never through a shell. It and its descendants end with this actor.

        The streams are as in `subprocess`, so `PIPE` gives one to read or write. `limit` is the
        longest line that `readline()` takes, in bytes. Twice that is buffered for a stream.
        """
        require_posix("start_process")
        if isinstance(argv, (str, bytes)) or not isinstance(argv, Sequence) or not argv:
            raise TypeError(f"{show(argv)} is not a command. Give a list, such as ['ls', '-l'].")
        check_count("limit", limit, least=1)
        streams = {"stdin": stdin, "stdout": stdout, "stderr": stderr}
        process = Process(self._owning(RELEASING), argv, env, limit, cwd=cwd, **streams)
        await process._open()
        return process

    @overload
    async def enter(self, context_manager: AbstractAsyncContextManager[T]) -> T: ...
    @overload
    async def enter(self, context_manager: AbstractContextManager[T]) -> T: ...
    async def enter(self, context_manager: Any) -> Any:
        """Enter a context manager, and leave it when this actor ends, even by a kill.

        After an abnormal exit the manager sees `ActorStopped`, so a transaction rolls back.
        """
        cell = self._owning(RELEASING)
        if isinstance(context_manager, AbstractAsyncContextManager):
            return await resources.AsyncResource(cell, context_manager)
        if isinstance(context_manager, AbstractContextManager):
            return resources.enter(cell, context_manager)
        raise TypeError(f"{show(context_manager)} is no context manager. Use on_release().")

    def on_release(self, callback: Callable[[], object]) -> None:
        """Call `callback`, plain or async, when this actor ends, even by a kill."""
        name = self._turn_for(callback).name
        resources.on_release(self._owning(PUBLISHED), callback, name)

    def defer(self) -> Deferred[Any]:
        """An answer to give later. Return it from the handler, which frees the mailbox."""
        return Deferred(self._here(), self._turn_for)

    # The runtime's side.

    def _here(self) -> Cell:
        cell = self._cell
        if cell.node.thread != get_ident():
            cell.node.check_not_forked()
            raise RuntimeError(
                f"The ctx of {cell} was used from another thread. From there, tell ctx.ref instead."
            )
        return cell

    def _owning(self, until: Phase) -> Cell:
        """The cell, if it is early enough in its life to answer for one more thing."""
        cell = self._here()
        if cell.life.phase >= until:
            assert cell.life.reason is not None
            message = f"{cell} has ended, so it can start nothing: {explanations.cause_chain(cell)}"
            raise ActorStopped(message, reason=cell.life.reason)
        return cell

    def _turn_for(self, method: Callable[..., object]) -> Handler:
        cell, name = self._cell, _name(method)
        owner = getattr(method, "__self__", None)
        unbound = owner is None and inspect.getattr_static(cell.table.cls, name, None) is method
        foreign = getattr(owner, "_exeunt_ctx", self) not in (self, cell)
        if not callable(method) or unbound or foreign:
            raise TypeError(
                f"{show(method)} is not a bound method of {cell}. Pass one, such as self._tick, "
                "without calling it."
            )
        if type(method) is MethodType and _is_plain(method.__func__):  # the usual, and faster
            return Handler(name, method, False, ())
        if is_generator(method):
            raise TypeError(f"{name}() is a generator, so it would never run. Use listen().")
        return own_turn(Handler.like(method, name, None), mode_of(method), method)

    def _unhandled(self, notice: Exit | Down, hook: str) -> None:
        log.warning("%s has no %s(), so it dropped %s", str(self._cell), hook, show(notice))


def _name(code: object) -> str:
    code = getattr(code, "func", code)  # a partial
    return str(getattr(code, "__name__", type(code).__name__))


def _is_plain(function: object) -> bool:
    """Whether it is neither async nor a generator, and no decorator has marked it."""
    return type(function) is FunctionType and not (
        function.__code__.co_flags & _SUSPENDS or function.__dict__
    )
