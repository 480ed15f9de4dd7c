"""These tests use real processes and real time, and leave no process, descriptor or thread."""

import asyncio
import threading

import pytest

from tests.futures.calls import Board
from tests.placement.machine import descendants, descriptors


@pytest.fixture
def actor_loop_factory():
    return asyncio.new_event_loop


@pytest.fixture(autouse=True)
def nothing_is_left(request):
    before = descendants(), descriptors(), set(threading.enumerate())
    yield
    if not request.node.get_closest_marker("ray"):
        assert descendants() <= before[0]
        assert descriptors() <= before[1]
        assert set(threading.enumerate()) <= before[2]


@pytest.fixture
def board(tmp_path):
    return Board(tmp_path)
