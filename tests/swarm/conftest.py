import pytest

from tests.swarm.crew import Crew


@pytest.fixture
def loop_name():
    return "asyncio"


@pytest.fixture
def crew():
    return Crew()
