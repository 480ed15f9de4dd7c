from itertools import product

from exeunt import Failure, Killed, NoProc, Normal, Panic, Shutdown
from exeunt._rules import lifecycle
from exeunt._rules.lifecycle import NEW, SERVING, STOPPING, Force, Phase

PANIC = Panic(ValueError())
EVENTS = {
    "start": lifecycle.start,
    "stop": lambda life: lifecycle.stop(life, Shutdown()),
    "stop normally": lambda life: lifecycle.stop(life, lifecycle.NORMAL),
    "signal": lambda life: lifecycle.interrupt(life, Failure(1)),
    "other signal": lambda life: lifecycle.interrupt(life, Failure(2)),
    "kill": lifecycle.kill,
    "panic": lambda life: lifecycle.panic(life, PANIC),
    "advance": lambda life: lifecycle.advance(life) if 1 < life.phase < 6 else life,
}


def transitions():
    seen, unexplored = {NEW}, [NEW]
    while unexplored:
        life = unexplored.pop()
        for name, event in EVENTS.items():
            after = event(life)
            yield life, name, after
            if after not in seen:
                seen.add(after)
                unexplored.append(after)


def test_what_holds_after_every_possible_history():
    for before, event, after in transitions():
        assert after.phase >= before.phase and after.force >= before.force
        assert (after is before) == (after == before)
        if before.phase > STOPPING or before.force is Force.KILL:
            assert after.reason == before.reason
        elif event == "kill":
            assert after.reason == Killed()
        elif before.force:
            assert after.reason == before.reason
        if after.phase is STOPPING and before.phase is not STOPPING:
            assert not after.force
    assert {after.phase for _, _, after in transitions()} == set(Phase)


def test_which_of_two_causes_prevails():
    reasons = {"stop": Shutdown(), "panic": PANIC, "signal": Failure(1), "kill": Killed()}
    weakest_first = list(reasons)
    for first, second in product(reasons, repeat=2):
        winner = max(first, second, key=weakest_first.index)
        assert EVENTS[second](EVENTS[first](SERVING)).reason == reasons[winner]
    assert EVENTS["stop"](EVENTS["stop normally"](SERVING)).reason == Normal()


def test_the_grace_and_an_orphans_time():
    assert [lifecycle.grace(timeout) for timeout in (0, None, 0.5, 9)] == [5, 5, 0.5, 9]
    assert [lifecycle.orphan_timeout(timeout) for timeout in (0, None, 0.5, 9)] == [5, None, 5, 9]


def test_only_a_start_can_be_refused():
    refused = lifecycle.refuse(NEW)
    assert (refused.phase, refused.reason) == (Phase.PUBLISHED, NoProc())
    assert lifecycle.refuse(SERVING) is SERVING


def test_a_proxy_follows_its_actor_forward_only():
    exiting = lifecycle.follow_exiting(SERVING)
    assert (exiting.phase, exiting.reason) == (Phase.EXITING, None)
    assert lifecycle.follow_exiting(NEW) is NEW
    for life in (NEW, SERVING, exiting):
        dead = lifecycle.advance(lifecycle.follow_death(life, Killed()))
        assert (dead.phase, dead.reason) == (Phase.RELEASING, Killed())
        assert lifecycle.follow_death(dead, NoProc()) is dead is lifecycle.follow_exiting(dead)
