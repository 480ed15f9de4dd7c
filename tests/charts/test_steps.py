"""A step is whole or absent, and every callback of it has its scope."""

import asyncio
import json
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from exeunt.charts import Raise, Scope, SendParent, SendTo, StepCancelled, StepFailed, cel
from tests.charts.making import a_to_b, build, chart, fail, say


def everywhere(hook, **more):
    """Calls `hook(place, step)` from each kind of callback, at the start and on GO."""

    def at(place, then=None):
        return lambda step: (hook(place, step), then and then(step))[1]

    child = build(
        chart(x={"entry": "entry", "on": {"HI": {"actions": "entry"}}}),
        actions={"entry": at("child")},
    )
    full = {
        "entry": ["reduce", "act", {"type": "sendTo", "params": {"to": "kid", "event": "HI"}}],
        "always": {"guard": "eventless", "target": "full"},
        "after": {"soon": "full"},
        "invoke": [{"id": "kid", "src": "kid"}, {"src": "job"}],
        "on": {"GO": {"target": "full", "reenter": True, "guard": "guard"}},
    }
    regions = {"left": {"initial": "full", "states": {"full": full}}, "right": {"exit": "act"}}
    return build(
        {"id": "m", "context": {"n": 0, "log": []}, "type": "parallel", "states": regions},
        guards={"guard": at("guard", bool), "eventless": at("eventless")},
        actions={"act": at("action", lambda step: "effect")},
        reducers={"reduce": at("reducer", lambda s: s.context["log"].append(1) or s.context)},
        children={"kid": at("factory", lambda step: child)},
        delays={"soon": at("delay", lambda step: 5)},
        services={"job": print},
        **more,
    )


PLACES = ["guard", "reducer", "action", "delay", "factory", "eventless", "child"]


def test_every_callback_gets_the_scope_that_middleware_passed_down():
    def tag(step, proceed):
        proceed(step.scope.child({"tagged": True}))

    seen = []
    machine = everywhere(lambda at, step: seen.append((at, step.scope.values)), middleware=[tag])
    instance = machine.start(scope=Scope({"who": "start"}))
    instance.fire("GO", scope=Scope({"who": "fire"}))
    assert instance.invocations[0].step.scope.values == {"who": "fire", "tagged": True}
    machine.restore(instance.snapshot(), scope=Scope({"who": "restore"}))
    assert {(place, values["who"]) for place, values in seen if values["tagged"]} == {
        *((place, "start") for place in PLACES[1:]),
        *((place, "fire") for place in PLACES),
        ("factory", "restore"),
    }


@pytest.mark.parametrize("how", ["failed", "cancelled"])
@pytest.mark.parametrize("place", PLACES)
def test_a_step_that_is_stopped_anywhere_changes_nothing(place, how):
    def hook(at, step):
        calls.append(at)
        if at == place and step.scope.values:
            scope.cancel() if how == "cancelled" else fail(step)

    calls, scope = [], Scope({"armed": True})
    instance = everywhere(hook).start()
    before = json.dumps(instance.snapshot())
    with pytest.raises(StepCancelled if how == "cancelled" else StepFailed) as caught:
        instance.fire("GO", scope=scope)
    assert (caught.value.trace.outcome, calls[-1]) == (how, place)
    assert json.dumps(instance.snapshot()) == before
    assert instance.fire("GO").effects == ["effect"]


def test_a_scope_that_has_expired_runs_nothing():
    instance = build(a_to_b(guard="fail"), guards={"fail": fail}).start()
    with pytest.raises(StepCancelled, match="expired") as caught:
        instance.fire("GO", scope=Scope(timeout=0))
    assert (caught.value.trace.outcome, caught.value.__cause__) == ("expired", None)


@pytest.mark.parametrize("error", [KeyError(), asyncio.CancelledError(), StepCancelled("other")])
@pytest.mark.parametrize("ends", [True, False])
def test_a_guard_that_fails_is_never_read_as_false(ends, error):
    def lookup(step):
        if ends:
            step.scope.cancel()
        raise error

    negated = {"type": "not", "params": {"guard": "lookup"}}
    config = chart(a={"on": {"GO": [{"guard": negated}, {"guard": "fallback"}]}})
    ran = []
    instance = build(config, guards={"lookup": lookup, "fallback": ran.append}).start()
    with pytest.raises(StepCancelled if ends else StepFailed, match="guard 'lookup'") as caught:
        instance.fire("GO")
    assert caught.value.__cause__ is error and ran == []


def test_a_start_settles_whatever_becomes_of_its_scope():
    def hook(place, step):
        step.scope.cancel()
        seen.add((step.scope.cancelled, step.scope.values["tenant"]))

    seen = set()
    hurry = [lambda step, proceed: proceed(step.scope.child(timeout=0))]
    instance = everywhere(hook, middleware=hurry).start(scope=Scope({"tenant": 7}, timeout=0))
    assert seen == {(False, 7)} and instance.initial_effects == ["effect"]


def test_middleware_can_drop_retry_or_veto_a_step_but_not_hide_its_failure():
    def layer(step, proceed):
        if step.event.payload != "drop":
            try:
                proceed(step.scope)
            except StepFailed:
                if step.event.payload == "retry":
                    proceed(Scope({"fine": True}))
        if step.event.payload == "veto":
            raise PermissionError

    guards = {"fine": lambda step: step.event.payload == "veto" or step.scope.values["fine"]}
    instance = build(a_to_b(guard="fine"), guards=guards, middleware=[layer]).start()
    assert instance.fire("GO", "drop").trace.outcome == "ignored"
    for payload, cause in (("veto", PermissionError), ("hide", KeyError)):
        with pytest.raises(StepFailed) as caught:
            instance.fire("GO", payload)
        assert isinstance(caught.value.__cause__, cause) and instance.states == ["a"]
    instance.fire("GO", "retry")
    assert instance.states == ["b"]


def test_a_fire_from_a_callback_waits_for_the_commit_and_for_raised_events():
    def nest(step):
        assert instance.fire("Y", scope=Scope({"who": "inner"})) is None
        assert instance.fire("Y", scope=Scope(timeout=0)) is None
        if step.event.payload:
            fail(step)
        return Raise("X")

    def who(step):
        return step.event.type, step.scope.values["who"]

    config = chart(a={"on": {"GO": {"actions": "nest"}, "*": {"actions": "who"}}})
    instance = build(config, actions={"nest": nest, "who": who}).start()
    with pytest.raises(StepFailed):
        instance.fire("GO", "and fail")
    result = instance.fire("GO", scope=Scope({"who": "outer"}))
    assert result.effects == [("X", "outer"), ("Y", "inner")]
    assert [later.trace.outcome for later in result.later] == ["committed", "expired"]


def test_a_hundred_threads_take_a_transition_once():
    def fire(_):
        together.wait()
        return instance.fire("GO").effects

    instance, together = build(a_to_b(actions=say("once"))).start(), threading.Barrier(100)
    with ThreadPoolExecutor(100) as pool:
        assert [e for effects in pool.map(fire, range(100)) for e in effects] == ["once"]


def test_what_never_settles_is_refused():
    cycle = chart(a={"on": {"GO": "b"}}, b={"always": "c"}, c={"always": "b"})
    instance = build(cycle).start()
    with pytest.raises(StepFailed, match="10,000 microsteps"):
        instance.fire("GO")
    assert instance.states == ["a"]
    again = {"again": lambda step: instance.fire("GO")}
    instance = build(chart(a={"on": {"GO": {"actions": "again"}}}), actions=again).start()
    assert "the rest are dropped" in str(instance.fire("GO").later[-1])
    machine = build(chart(a={"invoke": {"src": "me"}}), children={"me": lambda step: machine})
    with pytest.raises(StepFailed, match="nested over 32"):
        machine.start()


def test_instances_share_no_params():
    def grow(step):
        step.params["items"].append(1)
        return step.params

    config = chart(a={"entry": {"type": "grow", "params": {"items": []}}})
    machine = build(config, reducers={"grow": grow})
    assert machine.start().context == machine.start().context == {"items": [1]}


def test_a_reducer_must_return_a_context():
    instance = build(a_to_b(actions="lose"), reducers={"lose": lambda step: None}).start()
    with pytest.raises(StepFailed, match="returned None, not the new context, a dict"):
        instance.fire("GO")


def test_a_stale_timer_or_result_never_fires_even_after_re_entry():
    busy = {"after": {5: "b"}, "invoke": {"src": "job", "onDone": "b"}}
    busy["on"] = {"AGAIN": {"target": "a", "reenter": True}}
    instance = build(chart(a=busy, b={}), services={"job": print}).start()
    [timer], [call] = instance.timers, instance.invocations
    instance.fire("AGAIN")
    for result in (instance.elapse(timer.token), instance.resolve(call.token, 1)):
        assert result.trace.outcome == "ignored" and instance.states == ["a"]
    instance.reject(instance.invocations[0].token, "why")
    assert (instance.status, instance.output, instance.timers) == ("error", "why", [])


def test_a_child_has_timers_and_mail_and_is_in_the_snapshot():
    waiting = {"after": {5: "z"}, "on": {"PING": {"actions": ["inc", "pong"]}}}
    pong = {"pong": lambda step: SendParent("PONG", step.event.payload)}
    child = build(chart(x=waiting, z={"type": "final"}), actions=pong)
    invoke = {"id": "kid", "src": "kid", "onDone": {"target": "b", "actions": "tell"}}
    on = {"GO": {"actions": "ping"}, "PONG": {"actions": "tell"}}
    actions = {"ping": lambda step: SendTo("kid", "PING", 7), "tell": lambda s: s.event.payload}
    config = chart(a={"invoke": invoke, "on": on}, b={"on": on})
    machine = build(config, children={"kid": child}, actions=actions)
    first = machine.start()
    assert first.fire("GO").effects == [7]
    instance = machine.restore(json.loads(json.dumps(first.snapshot())))
    assert instance.elapse(instance.timers[0].token).effects == [{"n": 1}]
    with pytest.raises(StepFailed, match="no child machine is running under the id 'kid'"):
        instance.fire("GO")


def test_plan_path_runs_guards_under_an_empty_scope():
    def enough(step):
        return step.context["n"] == 2 and not step.scope.values and not step.scope.cancelled

    on = {"ADD": {"actions": "inc", "guard": "few"}, "GO": {"target": "b", "guard": "enough"}}
    guards = {"enough": enough, "few": lambda step: step.context["n"] < 5}
    machine = build(chart(a={"on": on}, b={}, island={}), guards=guards)
    assert (machine.plan_path("b"), machine.plan_path("island")) == (["ADD", "ADD", "GO"], None)


def test_an_expression_sees_the_scope_and_its_errors_are_not_false():
    text = "scope.values.tenant == 7 && context.n + event.payload > params.least"
    config = a_to_b(guard={"type": "big", "params": {"least": 10}})
    instance = build(config, guards={"big": cel(text)}).start()
    scope = Scope({"tenant": 7, "connection": object()})
    assert instance.fire("GO", 10, scope=scope).trace.outcome == "ignored"
    with pytest.raises(StepFailed, match="tenant"):
        instance.fire("GO", 11)
    assert instance.fire("GO", 11, scope=scope).trace.outcome == "committed"
    with pytest.raises(StepFailed, match="gave 0"):
        build(config, guards={"big": cel("context.n")}).start().fire("GO")
    with pytest.raises(ValueError, match="not a CEL expression"):
        cel("1 +")


def test_results_and_errors_can_cross_to_another_process():
    instance = build(a_to_b(actions=["inc", "fail", "inc"]), actions={"fail": fail}).start()
    with pytest.raises(StepFailed) as caught:
        instance.fire("GO")
    error = pickle.loads(pickle.dumps(caught.value))
    assert list(error.trace) == [("exit", "a"), ("reducer", "inc"), ("action", "fail")]
    result = pickle.loads(pickle.dumps(instance.fire("OTHER", scope=Scope({"a": 1}, 60))))
    assert (result.trace.outcome, result.scope.values) == ("ignored", {"a": 1})


async def is_paid(step):
    return False


class IsPaid:
    async def __call__(self, step):
        return False


class Promise:
    def __await__(self):
        yield


@pytest.mark.parametrize("callback", [lambda step: is_paid(step), IsPaid(), lambda step: Promise()])
@pytest.mark.parametrize(
    ("table", "config"),
    [
        ("guards", a_to_b(guard="it")),
        ("guards", a_to_b(guard={"type": "not", "params": {"guard": "it"}})),
        ("guards", chart(a={"on": {"GO": "b"}}, b={"always": {"guard": "it", "target": "a"}})),
        ("reducers", a_to_b(actions="it")),
        ("delays", chart(a={"on": {"GO": "b"}}, b={"after": {"it": "a"}})),
        ("children", chart(a={"on": {"GO": "b"}}, b={"invoke": {"src": "it"}})),
    ],
)
def test_an_awaitable_from_a_callback_fails_the_step(table, config, callback):
    instance = build(config, **{table: {"it": callback}}).start()
    with pytest.raises(StepFailed, match=r"'it' returned an awaitable.*Await it in a service"):
        instance.fire("GO")
    assert instance.states == ["a"]


def test_an_awaitable_from_middleware_fails_the_step_and_is_closed():
    def layer(step, proceed):
        return coroutine if step.event.type == "GO" else proceed(step.scope)

    coroutine = is_paid(None)
    with pytest.raises(StepFailed, match="middleware 'layer' returned an awaitable"):
        build(a_to_b(), middleware=[layer]).start().fire("GO")
    assert coroutine.cr_frame is None


def test_a_generator_from_a_guard_is_not_true():
    instance = build(a_to_b(guard="it"), guards={"it": lambda step: (x for x in ())}).start()
    with pytest.raises(StepFailed, match="returned a generator"):
        instance.fire("GO")


def test_an_action_cannot_be_async_but_its_effect_may_be_an_awaitable():
    with pytest.raises(TypeError, match="is async"):
        build(a_to_b(actions="it"), actions={"it": IsPaid()})
    effect = Promise()
    instance = build(a_to_b(actions="it"), actions={"it": lambda step: effect}).start()
    assert instance.fire("GO").effects == [effect]


def test_what_a_later_step_has_fired_is_dropped_if_it_fails():
    def nest(step):
        instance.fire(step.params)
        if step.params == "LOST":
            fail(step)

    first = [{"type": "nest", "params": event} for event in ("BAD", "KEPT")]
    on = {"GO": {"actions": first}, "BAD": {"actions": {"type": "nest", "params": "LOST"}}}
    instance = build(chart(a={"on": on}), actions={"nest": nest}).start()
    assert [later.trace.event for later in instance.fire("GO").later] == ["BAD", "KEPT"]
