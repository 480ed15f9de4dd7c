"""Checked by mypy and pyright, never run. They must object to exactly the lines marked wrong."""

from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Protocol, assert_type

from exeunt import (
    Actor,
    Address,
    ChildInfo,
    Deferred,
    Down,
    DynamicSupervisor,
    Exit,
    ExitReason,
    Job,
    Pool,
    Ref,
    Reply,
    ReplyStream,
    Spec,
    Supervisor,
    System,
    cancellable,
    concurrent,
    raises,
)
from exeunt.entities import Entities, Entity, EntityRef


class Account(Actor):
    ask_timeout = 10
    trap_exit = True

    def __init__(self, balance: int) -> None:
        self.balance = balance

    @raises(ValueError)
    def withdraw(self, amount: int) -> int:
        return amount

    async def owner(self) -> str:
        return ""

    def later(self) -> Deferred[float]:
        return self.ctx.defer()

    async def later_still(self) -> Deferred[bytes]:
        return self.ctx.defer()

    def maybe_later(self) -> Deferred[int] | int:
        return 1

    def forward(self, other: "Ref[Account]") -> Reply[str]:
        return other.ask(Account.owner)

    async def on_start(self) -> None:
        assert_type(await self.ctx.ref.ask(Account.withdraw, 1), int)
        assert_type(await self.ctx.spawn(Account.spec(1)), Ref[Account])
        assert_type(await self.ctx.run_in_thread(len, "abc"), int)
        assert_type(self.ctx.start_job(self.owner(), self._named), Job[str])
        self.ctx.tell_after(1, self.withdraw, 1)
        self.ctx.tell_after(1, self.withdraw, "one")  # wrong

    def on_stop(self, reason: ExitReason) -> None: ...
    async def on_exit_signal(self, signal: Exit) -> None: ...
    def on_down(self, notice: Down) -> None: ...
    def _named(self, job: Job[str]) -> None: ...


class Savings(Account): ...


class Clock(Actor):
    def tick(self) -> None: ...


class Withdrawable(Protocol):
    def withdraw(self, amount: int) -> int: ...


async def use(system: System) -> None:
    account = await system.spawn(Account.spec(100).options(name="account"))
    assert_type(account, Ref[Account])
    assert_type(await account.ask(Account.withdraw, 30), int)
    assert_type(await account.ask(Account.owner), str)
    assert_type(await account.ask(Account.later), float)
    assert_type(await account.ask(Account.later_still), bytes)
    assert_type(await account.ask(Account.maybe_later), int)
    assert_type(await account.ask(Account.forward, account), str)
    assert_type(account.with_timeout(1).ask(Account.withdraw, amount=1).result(), int)
    assert_type(account.send(Account.withdraw, 1), Reply[None])
    assert_type(await account.stop(), ExitReason)
    assert_type(system.address("account", Account), Address[Account])
    assert_type(Pool.spec(Account.spec(1), size=2), Spec[Account])

    wide: Ref[Withdrawable] = await system.spawn(Savings.spec(1))
    assert_type(await wide.ask(Withdrawable.withdraw, 1), int)
    assert_type(system.whereis("account", Withdrawable), Ref[Withdrawable] | None)

    supervisor = await system.spawn(Supervisor.spec(Account.spec(1), Clock.spec()))
    assert_type(await supervisor.ask(Supervisor.children), list[ChildInfo])
    assert_type(await supervisor.ask(Supervisor.start_child, Clock.spec()), Ref[Clock])
    dynamic = await system.spawn(DynamicSupervisor.spec(max_children=2))
    assert_type(await dynamic.ask(DynamicSupervisor.ensure_child, Clock.spec()), Ref[Clock])

    await account.ask(Account.withdraw, "thirty")  # wrong
    await account.ask(Account.withdraw)  # wrong
    await account.ask(Clock.tick)  # wrong
    account.tell(Account.withdraw, "thirty")  # wrong
    account.tell(Clock.tick)  # wrong
    await account.send(Clock.tick)  # wrong
    system.address("account", Account).tell(Clock.tick)  # wrong
    Account.spec("rich")  # wrong
    Account.spec()  # wrong
    Clock.spec(1)  # wrong
    Clock.spec().options(restart="always")  # wrong
    Supervisor.spec(Clock)  # wrong
    Supervisor.spec(strategy="one_for_two")  # wrong
    await system.spawn(Clock)  # wrong


class Chat(Actor):
    async def say(self, text: str) -> AsyncIterator[str]:
        yield text

    def count(self) -> Iterator[int]:
        yield 1

    @raises(ValueError)
    @concurrent
    async def follow(self, since: int) -> AsyncGenerator[bytes, None]:
        yield b""

    @concurrent(limit=8)
    @raises(ValueError)
    async def fetch(self, url: str) -> bytes:
        return b""

    @cancellable
    @concurrent
    async def search(self, query: str) -> list[str]:
        return [query]

    def names(self) -> list[str]:
        return []


def plain(self: Chat) -> int:
    return 1


async def use_calls(chat: Ref[Chat], address: Address[Chat]) -> None:
    assert_type(chat.stream(Chat.say, "hello"), ReplyStream[str])
    assert_type([item async for item in address.stream(Chat.follow, since=1)], list[bytes])
    async with chat.stream(Chat.count) as numbers:
        assert_type(await anext(numbers), int)
    with chat.with_timeout(None).stream(Chat.say, "hello") as words:
        assert_type(next(words), str)
    assert_type(await chat.ask(Chat.fetch, url="here"), bytes)
    assert_type(await chat.ask(Chat.search, "what"), list[str])

    chat.stream(Chat.say, 1)  # wrong
    chat.stream(Chat.follow)  # wrong
    chat.stream(Chat.fetch, "here")  # wrong
    chat.stream(Chat.names)  # wrong
    await chat.ask(Chat.fetch, 1)  # wrong
    await chat.ask(Chat.search)  # wrong
    concurrent(plain)  # wrong
    concurrent(limit=1)(plain)  # wrong
    cancellable(Chat.say)  # wrong


@dataclass
class Cart:
    items: list[str] = field(default_factory=list)


class Shopper(Entity[Cart]):
    def add(self, item: str) -> int:
        assert_type(self.state, Cart)
        assert_type(self.id, str)
        self.remind("nudge", timedelta(days=1), Shopper.nudge, 2)
        self.remind("nudge", 1, Shopper.nudge, "twice")  # wrong
        self.remind("nudge", "tomorrow", Shopper.nudge, 2)  # wrong
        self.state.items.append(7)  # wrong
        self.state = [item]  # wrong
        return 1

    async def nudge(self, times: int) -> list[str]:
        await self.save()
        return self.state.items

    async def browse(self) -> AsyncIterator[str]:
        yield "milk"


async def entities(system: System) -> None:
    async with Entities(system, Shopper.spec(), "sqlite:///state.db") as shoppers:
        assert_type(shoppers, Entities[Shopper])
        shopper = shoppers.get("u7").with_key("k").with_timeout(1)
        assert_type(shopper, EntityRef[Shopper])
        assert_type(await shopper.ask(Shopper.add, "milk"), int)
        assert_type(await shopper.ask(Shopper.nudge, times=1), list[str])
        assert_type(shopper.stream(Shopper.browse), ReplyStream[str])
        assert_type(await shoppers.peek("u7"), Cart | None)
        assert_type([id async for id in shoppers.ids()], list[str])
        await shopper.ask(Shopper.add, 7)  # wrong
        await shopper.send(Shopper.add)  # wrong
        shopper.stream(Shopper.add, "milk")  # wrong
        shoppers.get(7)  # wrong
    Entities(system, Supervisor.spec(), "sqlite:///state.db")  # wrong
