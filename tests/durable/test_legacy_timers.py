"""The released version stored times without names, which must find their timers again."""

import pytest

from exeunt.charts import Delay
from exeunt.durable._legacy_timers import match_times


@pytest.mark.parametrize(
    ("lengths", "times"),
    [
        ({"remind": 5, "expire": 7}, [1, 7]),  # one is edited
        ({"remind": 6.5, "expire": 7}, [1, 7]),
        ({"remind": 1.3, "expire": 6.2}, [1, 7]),  # both have jitter
        ({"5000": 5, "7000": 7}, [1, 7]),
        ({"7000": 7, "1000": 1}, [7, 1]),  # they are moved
        ({"remind": 13, "expire": 7}, [7, 7]),  # which looks just like a move
        ({"expire": 6.2}, [7]),
        ({"remind": 1.3, "expire": 6.2, "more": 0.1}, [7, 7, 1]),
    ],
)
def test_no_timer_of_the_released_version_is_given_an_earlier_ones_time(lengths, times):
    timers = [
        Delay(str(token), f"xstate.after.{name}.m.wait", seconds * 1000)
        for token, (name, seconds) in enumerate(lengths.items(), 1)
    ]
    found = match_times({"1": 1001, "2": 1007}, timers, now=1004)
    assert [found[timer.token][1] - 1000 for timer in timers] == times
