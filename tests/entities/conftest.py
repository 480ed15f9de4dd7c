import asyncio
from contextlib import AsyncExitStack, asynccontextmanager

import pytest

from exeunt.entities import Entities
from tests.entities.bank import Account, World
from tests.store.stores import released  # noqa: F401


@pytest.fixture
def loop_name():
    return "asyncio"


@pytest.fixture
def actor_loop_factory():
    return asyncio.new_event_loop


@pytest.fixture
def world():
    return World()


@pytest.fixture
def bank(system, store_url, world):
    """Makes one more process's `Entities`, as far as the store can tell."""

    def make(cls=Account, options=None, **settings):
        spec = cls.spec(world).options(**options or {})
        world.accounts = Entities(system, spec, store_url, **{"kind": "Account"} | settings)
        return world.accounts

    return make


@pytest.fixture(params=["here", "elsewhere"])
def accounts(request, bank):
    """Entities that are hosted by their caller's process, or else by another."""

    @asynccontextmanager
    async def make(*args, **settings):
        async with AsyncExitStack() as stack:
            if request.param == "elsewhere":
                caller = await stack.enter_async_context(bank(*args, host=False))
            host = await stack.enter_async_context(bank(*args, **settings))
            yield caller if request.param == "elsewhere" else host

    return make
