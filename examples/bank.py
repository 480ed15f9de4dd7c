"""Accounts that cannot be overdrawn, however many transfers race."""

import asyncio

from exeunt import Actor, Ref, System, raises


class InsufficientFunds(Exception):
    pass


class Account(Actor):
    def __init__(self, balance: int) -> None:
        self._balance = balance

    def balance(self) -> int:
        return self._balance

    def deposit(self, amount: int) -> None:
        self._balance += amount

    @raises(InsufficientFunds)  # goes to the caller; the account lives on
    def withdraw(self, amount: int) -> None:
        if amount > self._balance:
            raise InsufficientFunds
        self._balance -= amount


async def transfer(source: Ref[Account], target: Ref[Account], amount: int) -> bool:
    try:
        await source.ask(Account.withdraw, amount)
    except InsufficientFunds:
        return False
    await target.ask(Account.deposit, amount)
    return True


async def main() -> None:
    async with System() as system:
        checking = await system.spawn(Account.spec(100))
        savings = await system.spawn(Account.spec(0))
        results = await asyncio.gather(*(transfer(checking, savings, 30) for _ in range(10)))
        print(sum(results), "of 10 transfers went through")
        print("balances:", await checking.ask(Account.balance), await savings.ask(Account.balance))


if __name__ == "__main__":
    asyncio.run(main())
