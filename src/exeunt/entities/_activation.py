"""The actor in which one entity runs, and which makes each of its turns a transaction."""

from __future__ import annotations

import asyncio
import inspect
import json
import math
import time
from collections.abc import AsyncIterable, Callable
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any

from exeunt import Actor, Context, Down, Exit, ExitReason, _reflection, concurrent, raises
from exeunt._engine.backlog import Delivery
from exeunt._engine.call import TURN, Outcome, Turn
from exeunt._engine.rows import StoredState
from exeunt._engine.turns import Change, Turns, log, message_of
from exeunt._reflection import HandlerInfo
from exeunt.entities._entity import When
from exeunt.entities._errors import encode_error
from exeunt.entities._handlers import Handler
from exeunt.store._errors import InboxFull
from exeunt.store._mail import Message
from exeunt.store._postbox import label_of
from exeunt.store._stream import check_name
from exeunt.store._values import LARGEST, Unstorable, too_large

if TYPE_CHECKING:
    from exeunt.entities._kind import EntityKind


class ReadOnly(RuntimeError):
    """A `@concurrent` handler has tried to change what is stored."""


# These fail the request, and undo its turn, but are no panic.
_REFUSALS = (Unstorable, InboxFull, ReadOnly)


@dataclass(slots=True, eq=False)
class _Reading(Turn):
    """A concurrent call. It has its own copy of the committed state, made when it first looks."""

    of: Transaction | None = None
    state: Any = None
    source: str | None = None  # the committed JSON that the copy was made from
    baseline: str = ""  # the copy's own JSON, in which a set may have another order


class Transaction:
    """An entity's state, and what its open turn has yet to commit. It is the entity's `Home`.

    Invariant: between turns, and once the last commit is done, `_state` is what `_committed`
    decodes to. Only a job that changes the state outside a turn breaks that, until the next commit.
    """

    def __init__(self, kind: EntityKind, turns: Turns) -> None:
        self._kind = kind
        self._turns = turns
        self.id = turns.stream.partition("\t")[2]
        self._reminders: dict[str, Delivery | None] = {}
        self._delivery: Delivery | None = None
        self._is_stored = False  # under this version

    def load(self, stored: StoredState | None, initial: Callable[[], Any]) -> None:
        kind = self._kind
        # A copy, in case `initial` gives every entity the same object.
        self._state = kind.state.encode(initial())[1] if stored is None else kind.load(stored)
        self._baseline = self._committed = kind.state.dump(self._state)
        self._is_stored = stored is not None and stored.version == kind.version

    # For the entity.

    def get_state(self) -> Any:
        turn = TURN.get()
        if type(turn) is not _Reading or turn.of is not self:
            return self._state
        if turn.source is not self._committed:
            self.check_unchanged(turn)
            turn.source, turn.state = self._committed, self._kind.state.decode(self._committed)
            turn.baseline = self._kind.state.dump(turn.state)
        return turn.state

    def set_state(self, state: Any) -> None:
        if type(turn := TURN.get()) is _Reading and turn.of is self:
            raise self._read_only("assign to its state")
        self._state = state

    def remind(self, name: str, when: When, method: Any, args: Any, kwargs: Any) -> None:
        turns, handler = self._turns, self._kind.handler_for(method, stream=False)
        self._open_turn("set a reminder")
        data, _ = handler.encode_call(args, kwargs)
        message = Message(turns.stream, 0, self._kind.name, 0, "send", handler.name, data)
        due = turns.router.now() + max(0, _seconds_until(when))
        self._reminders[check_name(name, "a reminder's name")] = Delivery(
            0, message, due, reminder=name
        )

    def forget(self, name: str) -> None:
        self._open_turn("forget a reminder")
        self._reminders[check_name(name, "a reminder's name")] = None

    async def save(self) -> None:
        await self._turns.changes_stored()
        turn = self._open_turn("save")
        await self._turns.save(self.change(turn, undo_on_failure=False), self._delivery)

    # For the activation.

    def begin(self, delivery: Delivery | None, *, is_concurrent: bool) -> Turn:
        turns = self._turns
        place, chain = turns.router.database.place, delivery and message_of(delivery).chain
        if is_concurrent:
            return _Reading(place, chain or None, None, of=self)
        self._delivery = delivery
        turn = turns.turn = Turn(place, f"{chain}\n{turns.stream}" if chain else turns.stream, [])
        return turn

    def end(self, turn: Turn) -> None:
        turn.is_open = False
        if self._turns.turn is turn:
            self._turns.turn = self._delivery = None

    def change(self, turn: Turn, *, undo_on_failure: bool = True) -> Change:
        """Take what the turn has done. Raises `Unstorable` for a state that would not come back."""
        codec, reminders, sends = self._kind.state, self._reminders, turn.sends
        assert sends is not None
        data: str | None
        data, _ = codec.encode(self._state)  # even the same JSON may hide a subclass, say
        if data == self._baseline and (self._is_stored or not any(reminders.values())):
            data = None
        change = Change(self._settle if undo_on_failure else self._saved, data, reminders, sends)
        self._reminders, turn.sends = {}, []
        return change

    def undo(self, turn: Turn) -> None:
        if type(turn) is not _Reading:
            self._reminders, turn.sends = {}, []
            self._restore()

    def check_unchanged(self, turn: _Reading) -> None:
        try:
            is_same = turn.source is None or self._kind.state.dump(turn.state) == turn.baseline
        except Unstorable:
            is_same = False
        if not is_same:
            raise self._read_only("change its state")

    def _settle(self, change: Change, is_stored: bool) -> None:
        if not is_stored:
            self._restore()
        elif change.state is not None:
            self._baseline = self._committed = change.state
            self._is_stored = True

    def _saved(self, change: Change, is_stored: bool) -> None:
        turn = self._turns.turn
        if is_stored:
            self._settle(change, True)
        if turn is None:  # it was cancelled meanwhile, and undone to the commit before this one
            self._restore()
        elif not is_stored:  # the turn may catch the error, and go on
            self._reminders = change.reminders | self._reminders
            turn.sends = [*change.sends, *(turn.sends or ())]

    def _restore(self) -> None:
        self._state = self._kind.state.decode(self._committed)
        self._baseline = self._kind.state.dump(self._state)

    def _open_turn(self, what: str) -> Turn:
        turn = TURN.get()
        if type(turn) is _Reading and turn.of is self:
            raise self._read_only(what)
        if turn is None or turn is not self._turns.turn:
            raise RuntimeError(
                f"{label_of(self._turns.stream)} can {what} only in a turn. From a job, do that in "
                "the method that is given as its `then`."
            )
        return turn

    def _read_only(self, what: str) -> ReadOnly:
        return ReadOnly(
            f"A @concurrent handler of {label_of(self._turns.stream)} tried to {what}, which only "
            "a turn may do. Remove @concurrent, or send the change to another handler."
        )


class Activation(Actor):
    """`EntityKind` subclasses it, with a handler for each of the entity's.

    A delivery's turn ends when its commit has begun, and the slot delivers nothing more until that
    is done. Any other turn, such as a hook's or a timer's, first waits for that commit, and then
    for its own.
    """

    ask_timeout = None

    def __init__(self, kind: EntityKind, turns: Turns, stored: StoredState | None) -> None:
        self._kind = kind
        self._turns = turns
        self._stored = stored
        self._entity = kind.cls(*kind.recipe.args, **kind.recipe.kwargs)
        self._transaction = self._entity._exeunt_home = Transaction(kind, turns)

    async def on_start(self) -> None:
        self._turns.attach(self.ctx)
        _reflection.lend_context(self._entity, _Context(self, self.ctx))
        stored, self._stored = self._stored, None
        self._transaction.load(stored, self._entity.initial_state)
        await self._run_hook("on_start")

    async def on_stop(self, reason: ExitReason, /) -> None:
        await self._run_hook("on_stop", reason)

    async def on_exit_signal(self, signal: Exit, /) -> None:
        await self._run_hook("on_exit_signal", signal)

    async def on_down(self, notice: Down, /) -> None:
        await self._run_hook("on_down", notice)

    async def _run_hook(self, name: str, *args: object) -> None:
        hook = getattr(self._entity, name)
        await self._run_aside(hook, HandlerInfo(name, hook), args, {})

    async def _run_aside(
        self, function: Any, info: HandlerInfo, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """Run a turn that the runtime has begun by itself."""
        turns, transaction = self._turns, self._transaction
        if not info.is_concurrent:
            await turns.changes_stored()
        turn = transaction.begin(None, is_concurrent=info.is_concurrent)
        token = TURN.set(turn)
        turns.changed()
        try:
            result = function(*args, **kwargs)
            if inspect.isawaitable(result):
                result = await result
            if type(turn) is _Reading:
                transaction.check_unchanged(turn)
            else:
                await turns.save(transaction.change(turn), None)
            return result
        except BaseException:
            transaction.undo(turn)
            raise
        finally:
            TURN.reset(token)
            transaction.end(turn)
            turns.changed()

    async def _deliver(self, handler: Handler, delivery: Delivery) -> None:
        turns, transaction, info = self._turns, self._transaction, handler.info
        if turns.is_storing and not info.is_concurrent:  # a turn was cancelled in its `save`
            await turns.changes_stored()
        if not turns.begin(delivery):
            return
        call, message = delivery.call, message_of(delivery)
        try:
            arguments = None if call is None else call.arguments
            if call is not None:
                call.arguments = None  # the handler may change them, and yet be run again
            if arguments is None:
                arguments = handler.decode_call(message.data)
        except TypeError as error:
            turns.fail(delivery, error, is_final=True)
            return
        turn = transaction.begin(delivery, is_concurrent=info.is_concurrent)
        token = TURN.set(turn)
        change, failure = None, None
        try:
            try:
                result = handler.call(self._entity, arguments)
                if info.streams:
                    outcome = await self._produce(handler, delivery, result)
                else:
                    if inspect.isawaitable(result):
                        result = await result
                    is_wanted = message.mode != "send" or message.key is not None
                    outcome = (
                        Outcome("value", *handler.result.encode(result)) if is_wanted else _NONE
                    )
            except info.raises as error:
                if turns.loss is not None or isinstance(error, _REFUSALS):
                    raise
                failure = error
            if failure is not None or delivery.is_cancelled:
                transaction.undo(turn)
            elif type(turn) is _Reading:
                transaction.check_unchanged(turn)
            else:
                change = transaction.change(turn)
        except _REFUSALS as error:
            transaction.undo(turn)
            transaction.end(turn)
            turns.fail(delivery, error)
            return
        except BaseException as error:
            transaction.undo(turn)
            delivery.has_panicked = not isinstance(error, asyncio.CancelledError)
            if delivery.is_cancelled and not delivery.has_panicked:
                transaction.end(turn)
                turns.drop(delivery)
            raise
        finally:
            TURN.reset(token)
            transaction.end(turn)
        if delivery.is_cancelled:
            turns.drop(delivery)
        elif failure is None:
            turns.commit(change, delivery, outcome)
        else:
            turns.commit(None, delivery, self._declared(handler, message, failure))

    async def _produce(self, handler: Handler, delivery: Delivery, items: Any) -> Outcome:
        kept: list[str] | None = None if message_of(delivery).key is None else []
        size = 0

        async def emit(item: Any) -> None:
            nonlocal size
            data, copy = handler.result.encode(item)
            if kept is not None:
                kept.append(data)
                if (size := size + len(data)) > LARGEST:
                    raise too_large("What a stream with a key has yielded")
            await self._turns.emit(delivery, data, copy)

        try:
            if isinstance(items, AsyncIterable):
                async for item in items:
                    await emit(item)
            else:
                for item in items:
                    await emit(item)
        finally:
            if inspect.isasyncgen(items):
                await items.aclose()
            elif inspect.isgenerator(items):
                items.close()
        return Outcome("end", "" if kept is None else json.dumps(kept))

    def _declared(self, handler: Handler, message: Message, error: Exception) -> Outcome:
        if message.mode == "send":
            text = "%s() of %s raised a declared error, and has no caller to give it to"
            log.warning(text, handler.name, label_of(message.stream), exc_info=error)
        data = encode_error(error)
        return Outcome("error", data, handler.decode_error(data))


class _Context:
    """An entity's `ctx`: the activation's, but each turn that it begins is a transaction."""

    __slots__ = ("_activation", "_ctx")

    _activation: Activation
    _ctx: Context[Any]

    def __init__(self, activation: Activation, ctx: Context[Any]) -> None:
        object.__setattr__(self, "_activation", activation)
        object.__setattr__(self, "_ctx", ctx)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ctx, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._ctx, name, value)

    def tell_after(self, seconds: float, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._ctx.tell_after(seconds, self._as_turn(method), *args, **kwargs)

    def tell_every(self, seconds: float, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._ctx.tell_every(seconds, self._as_turn(method), *args, **kwargs)

    def start_job(self, awaitable: Any, then: Any = None) -> Any:
        return self._ctx.start_job(awaitable, then and self._as_turn(then))

    def listen(self, iterable: Any, method: Any, then: Any = None) -> Any:
        return self._ctx.listen(iterable, self._as_turn(method), then and self._as_turn(then))

    def _as_turn(self, method: Any) -> Any:
        name, activation = getattr(method, "__name__", "turn"), self._activation
        is_unbound = getattr(activation._kind.cls, name, None) is method
        if is_unbound or not callable(method):
            raise TypeError(f"{method!r:.200} is not a bound method. Pass one, such as self._tick.")
        if inspect.isgeneratorfunction(method) or inspect.isasyncgenfunction(method):
            return method  # for the runtime to refuse
        info = _reflection.describe_method(method, name)

        async def turn(*args: Any, **kwargs: Any) -> Any:
            return await activation._run_aside(method, info, args, kwargs)

        turn.__name__ = name
        if info.raises:
            raises(*info.raises)(turn)
        return concurrent(limit=info.limit)(turn) if info.is_concurrent else turn


_NONE = Outcome("value", "null")


def _seconds_until(when: object) -> float:
    if isinstance(when, datetime):
        if when.utcoffset() is None:
            raise ValueError(
                f"{when!r} has no time zone, so it means another moment on each machine. "
                "Write datetime.now(UTC) + ..., or give seconds."
            )
        return when.timestamp() - time.time()
    if isinstance(when, timedelta):
        return when.total_seconds()
    if isinstance(when, bool) or not isinstance(when, int | float):
        raise TypeError(f"{when!r:.100} is no time. Give seconds, a timedelta or a datetime.")
    if not math.isfinite(when):
        raise ValueError(f"A reminder cannot be due in {when} seconds. Give a finite number.")
    return when
