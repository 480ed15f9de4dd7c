import asyncio

import pytest

from tests.store.stores import released  # noqa: F401


@pytest.fixture
def actor_loop_factory():
    return asyncio.new_event_loop
