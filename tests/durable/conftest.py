import asyncio

import pytest


@pytest.fixture
def actor_loop_factory():
    return asyncio.new_event_loop
