import pytest

from exeunt import Backoff, Killed, Normal, Shutdown
from exeunt._rules.restart import Intensity, next_backoff, restart_group, should_restart


@pytest.mark.parametrize(
    ("restart", "expected"),
    [("permanent", "yyyy"), ("transient", "nnyy"), ("temporary", "nnnn")],
)
def test_restart_type_crossed_with_reason(restart, expected):
    ends = [(Normal(), False), (Shutdown(1), False), (Killed(), False), (Normal(), True)]
    got = (should_restart(restart, reason, cleanup_failed=failed) for reason, failed in ends)
    assert "".join("ny"[answer] for answer in got) == expected


@pytest.mark.parametrize(
    ("strategy", "group"), [("one_for_one", "b"), ("one_for_all", "abc"), ("rest_for_one", "bc")]
)
def test_who_restarts_with_a_child(strategy, group):
    assert restart_group(strategy, ["a", "b", "c"], "b") == list(group)


def test_intensity_forgets_restarts_older_than_the_period():
    intensity = Intensity(2, 10)
    assert [intensity.allows(time) for time in (0, 6, 11, 16)] == [True, True, True, False]


def test_backoff_doubles_to_its_maximum_and_resets_after_a_long_run():
    backoff = Backoff(1, 5, reset_after=30)
    assert [next_backoff(backoff, last, 1) for last in (0, 1, 2, 4, 5)] == [1, 2, 4, 5, 5]
    assert (next_backoff(backoff, 4, 30), next_backoff(backoff, 4, None)) == (1, 5)
