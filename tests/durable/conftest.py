import asyncio

import pytest

from exeunt.durable import Durable
from tests.charts.making import build
from tests.durable.orders import COUNTER
from tests.store.stores import released  # noqa: F401


@pytest.fixture
def actor_loop_factory():
    return asyncio.new_event_loop


@pytest.fixture
def durable(system, store_url):
    def make(config=COUNTER, on_effect=None, every=100, **tables):
        machine = build(config, **tables)
        return Durable(system, machine, store_url, on_effect=on_effect, checkpoint_every=every)

    return make
