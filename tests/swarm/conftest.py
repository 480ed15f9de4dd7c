import pytest

from tests.store.stores import released  # noqa: F401
from tests.swarm.crew import Crew


@pytest.fixture
def loop_name():
    return "asyncio"


@pytest.fixture
def crew():
    return Crew()
