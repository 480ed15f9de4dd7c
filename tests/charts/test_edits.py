"""A snapshot is restored by a machine whose chart has been edited since."""

import json

import pytest

from exeunt.charts import ChartError
from tests.charts.making import build, chart

MONTH = 30 * 86_400_000
SERVICES = {"charge": print, "refund": repr, "audit": len}


def stored(instance):
    return json.loads(json.dumps(instance.snapshot()))


def as_released(snapshot):
    """Without what version 0.1.0 did not write."""
    kept = [{k: v for k, v in s.items() if k not in ("src", "input")} for s in snapshot["running"]]
    return {key: value for key, value in snapshot.items() if key != "over"} | {"running": kept}


def waiting(*delays, **more):
    after = {delay: {} for delay in delays}
    return build(chart(a={"after": after, **more}), delays={"soon": 7, "late": 8})


def timers(instance):
    return {timer.milliseconds: timer.event.split(".")[2] for timer in instance.timers}


@pytest.mark.parametrize("written", [dict, as_released])
@pytest.mark.parametrize(
    ("before", "after", "kept"),
    [
        ([2000, MONTH], [MONTH], {MONTH: MONTH}),
        ([2000, MONTH], [2000], {2000: 2000}),
        ([2000, MONTH], [MONTH, 2000], {2000: 2000, MONTH: MONTH}),
        ([2000, MONTH], [5, 2000, MONTH], {2000: 2000, MONTH: MONTH}),
        ([2000, MONTH], [MONTH, 3000], {2000: 3000, MONTH: MONTH}),
        ([2000, MONTH], [3000, 4000], {}),
        ([2000, MONTH], [3000], {}),
        ([2000], [3000, 4000], {}),
        ([2000], [], {}),
        (["soon", "late"], ["late"], {8: "late"}),
        (["soon", "late"], ["late", 9], {7: 9, 8: "late"}),
    ],
)
def test_a_timer_is_matched_by_its_delay_and_only_a_lone_one_is_edited(
    before, after, kept, written
):
    instance = waiting(*after).restore(written(stored(waiting(*before).start())))
    assert timers(instance) == {length: str(delay) for length, delay in kept.items()}


@pytest.mark.parametrize("written", [dict, as_released])
def test_timers_outlast_a_new_id_for_their_state(written):
    snapshot = written(stored(waiting(1.5, 1, "soon").start()))
    instance = waiting("soon", 1, 1.5, id="x.y").restore(snapshot)
    assert {timer.milliseconds: timer.event for timer in instance.timers} == {
        1.5: "xstate.after.1.5.x.y",
        1: "xstate.after.1.x.y",
        7: "xstate.after.soon.x.y",
    }


def test_a_delay_that_has_fired_is_not_given_the_timer_of_another():
    instance = waiting(2000, MONTH).start()
    instance.elapse(instance.timers[0].token)
    for snapshot in (stored(instance), as_released(stored(instance))):
        assert timers(waiting(2000).restore(snapshot)) == {}
    assert timers(waiting(2000, 5000).restore(stored(instance))) == {MONTH: "5000"}


def test_a_childs_timers_are_matched_in_the_same_way():
    def parent(child):
        return build(chart(a={"invoke": {"src": "kid"}}), children={"kid": child})

    snapshot = stored(parent(waiting(2000, MONTH)).start())
    assert timers(parent(waiting(MONTH)).restore(snapshot)) == {MONTH: str(MONTH)}


def invoking(*invokes, **tables):
    invokes = [{"src": one} if isinstance(one, str) else one for one in invokes]
    return build(chart(a={"invoke": invokes}), **(tables or {"services": SERVICES}))


def calls(instance):
    return {call.token: (call.service, call.step.params) for call in instance.invocations}


ANN, BOB = ({"src": "charge", "input": {"who": who}} for who in ("ann", "bob"))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (["charge", "refund"], ["refund", "charge"]),
        (["charge"], ["refund", "charge"]),
        (["charge", "charge"], ["audit", "charge", "charge"]),
        ([ANN, BOB], [BOB, ANN]),
        ([ANN], [BOB, ANN]),
    ],
)
def test_an_invoke_that_has_moved_is_still_itself(before, after):
    instance = invoking(*before).start()
    assert calls(invoking(*after).restore(stored(instance))) == calls(instance)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (["charge"], ["refund"]),
        (["charge", "refund"], ["refund", "audit"]),
        ([{"id": "job", "src": "charge"}], [{"id": "job", "src": "refund"}]),
        ([{"id": "job", "src": "charge"}], [{"id": "other", "src": "charge"}]),
        ([ANN, BOB], [BOB]),
    ],
)
def test_an_invoke_that_has_gone_is_refused_and_not_taken_for_another(before, after):
    with pytest.raises(ChartError, match=r"\(of 'charge'\) running, which the machine no longer"):
        invoking(*after).restore(stored(invoking(*before).start()))


def test_an_invoke_that_is_over_is_not_run_again_in_place_of_another():
    instance = invoking(ANN, BOB).start()
    instance.resolve("1")
    with pytest.raises(ChartError, match="no longer invokes"):
        invoking(ANN).restore(stored(instance))
    assert calls(invoking(BOB).restore(stored(instance))) == calls(instance)


def test_the_input_of_a_lone_invoke_can_be_edited_and_need_not_be_json():
    snapshot = stored(invoking(ANN | {"input": {1: object(), "a": {2}}}).start())
    assert calls(invoking("audit", BOB).restore(snapshot)) == {"1": (print, BOB["input"])}


def test_a_released_snapshot_has_its_invokes_matched_by_id():
    instance = (machine := invoking("charge", ANN)).start()
    assert calls(machine.restore(as_released(stored(instance)))) == calls(instance)


@pytest.mark.parametrize("hosted", [False, True])
@pytest.mark.parametrize("written", [dict, as_released])
def test_a_child_is_not_taken_for_a_service_or_for_another_machine(written, hosted):
    snapshot = written(stored(invoking("kid", children={"kid": waiting()}).start()))
    other = build(chart(a={}) | {"id": "other"})
    for tables in ({"services": {"kid": print}}, {"children": {"kid": other}}):
        with pytest.raises(ChartError, match="no longer invokes"):
            invoking("kid", **tables).restore(snapshot, host_children=hosted)


def test_a_history_of_regions_that_have_become_alternatives_is_refused():
    def machine(**kind):
        inside = {"x": {}, "y": {}, "h": {"type": "history"}}
        return build(chart(a={**kind, "states": inside, "on": {"OUT": "b"}}, b={}))

    instance = machine(type="parallel").start()
    instance.fire("OUT")
    with pytest.raises(ChartError, match="can no longer be entered"):
        machine(initial="x").restore(stored(instance))
