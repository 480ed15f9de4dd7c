"""Work grows no faster than the chart, and no shape of data makes a copy endless."""

from collections import OrderedDict, defaultdict, deque
from dataclasses import dataclass
from functools import partial
from threading import Lock
from typing import Any

import pytest

from exeunt.charts import ChartError, Machine, State, StepFailed, cel
from exeunt.charts._lint import lint
from tests.charts.making import a_to_b, build, chart
from tests.counting import lines_run

FINAL = {"type": "final"}


def act(type, **params):
    return {"type": type, "params": params}


def region(a=None, b=None, target="b", **more):
    return {
        "initial": "a",
        "states": {"a": {"on": {"X": target}, **(a or {})}, "b": b or {}, **more},
    }


def with_history(n):
    inner = {"initial": "x", "states": {"x": {}, "h": {"type": "history", "history": "deep"}}}
    return region(inner, {"always": "a.h"})


def with_child(n):
    invoke = {"invoke": {"id": f"kid{n}", "src": "kid"}}
    send = act("sendTo", to=f"kid{n}", event="X")
    return region(invoke | {"exit": send}, invoke | {"entry": send})


REGIONS = {
    "plain": lambda n: region(),
    "timers": lambda n: region({"after": {5: "b"}}, {"after": {5: "a"}}),
    "services": lambda n: region({"invoke": {"src": "job"}}, {"invoke": {"src": "job"}}),
    "children": with_child,
    "history": with_history,
    "always": lambda n: region(b={"always": "c"}, c={}),
    "final": lambda n: region(b=FINAL),
    "onDone": lambda n: region(b=region(b=FINAL, a={"always": "b"}) | {"onDone": "c"}, c=FINAL),
    "one raised event": lambda n: region(b={"entry": act("raise", event="Y"), "on": {"Y": "a"}}),
    "a raised event each": lambda n: region(
        b={"entry": act("raise", event=f"Y{n}"), "on": {f"Y{n}": "c"}}, c={"after": {5: "a"}}
    ),
    "conflicts": lambda n: region(target="#out" if n % 2 else "b"),
}


def regions(kind, count):
    states = {f"r{n}": REGIONS[kind](n) for n in range(count)}
    on = {f"Y{n}": {} for n in range(count)}
    always = {"guard": {"type": "in", "params": {"state": "out"}}}
    config = chart(all={"type": "parallel", "states": states, "on": on}, out={"id": "out"})
    return config | ({"always": always} if kind == "a raised event each" else {})


def costs(kind, count):
    def measure(name, work, *arguments):
        made = []
        found[name] = lines_run(lambda: made.append(work(*arguments)))
        return made[0]

    found, config = {}, regions(kind, count)
    kid = build(chart(a={"on": {"X": {"actions": act("sendParent", event="HI")}}}))
    measure("lint", lint, config)
    machine = measure(
        "parse", partial(build, services={"job": print}, children={"kid": kid}), config
    )
    instance = measure("start", machine.start)
    assert measure("step", instance.fire, "X").trace.outcome == "committed"
    instance = measure("restore", machine.restore, measure("snapshot", instance.snapshot))
    measure("elapse", instance.elapse, next((timer.token for timer in instance.timers), "none"))
    return found


@pytest.mark.parametrize("kind", REGIONS)
def test_four_times_the_regions_is_four_times_the_work(kind):
    few, many = costs(kind, 40), costs(kind, 160)
    assert {name: many[name] / few[name] for name in few if many[name] > 4.2 * few[name]} == {}


def test_sixteen_hundred_regions_finish_in_one_step():
    states = {f"r{n}": REGIONS["onDone"](n) for n in range(1600)}
    instance = build({"type": "parallel", "states": states}).start()
    lines_run(partial(instance.fire, "X"), at_most=2000 * 1600)
    assert instance.status == "done" and len(instance.states) == 1600


@dataclass
class Box:
    value: Any = None


def wrapped(wrap, times):
    value = []
    for _ in range(times):
        value = wrap(value)
    return value


def cycle():
    value = {}
    value["self"] = (value,)
    return value


SHAPES = {
    "doubled lists": lambda: wrapped(lambda v: [v, v], 40),
    "doubled tuples": lambda: wrapped(lambda v: (v, v), 40),
    "doubled records": lambda: wrapped(lambda v: Box({"a": v, "b": v}), 40),
    "doubled deques": lambda: wrapped(lambda v: deque([v, v]), 40),
    "wide": lambda: wrapped(lambda v: [v] * 500, 4),
    "deep lists": lambda: wrapped(lambda v: [v], 2000),
    "deep tuples": lambda: wrapped(lambda v: (v,), 2000),
    "deep ordered dicts": lambda: wrapped(lambda v: OrderedDict(a=v), 2000),
    "a cycle": cycle,
}
REMEDY = "refer to it by a key|Refer to that part by a key|Flatten it"


@pytest.mark.parametrize("context", [{}, Box()], ids=["dict", "dataclass"])
@pytest.mark.parametrize("shape", SHAPES)
def test_what_cannot_be_unfolded_wedges_no_instance_and_is_refused_by_a_snapshot(shape, context):
    def keep(step):
        return type(context)(value=step.event.payload)

    def work():
        instance.fire("GO", value)
        assert instance.invocations[0].step.event.payload is not value
        with pytest.raises(TypeError, match=REMEDY):
            instance.snapshot()
        instance.fire("BACK")

    config, value = a_to_b(actions="keep"), SHAPES[shape]()
    config["states"]["b"]["invoke"] = {"src": "job"}
    instance = build(
        config, context=context, reducers={"keep": keep}, services={"job": print}
    ).start()
    lines_run(work, at_most=3_000_000)
    assert instance.states == ["a"]


@pytest.mark.parametrize("shape", SHAPES)
def test_it_is_refused_in_a_config_a_restore_an_expression_and_a_search(shape):
    def work():
        with pytest.raises(ChartError, match=REMEDY):
            build(a_to_b() | {"meta": value})
        with pytest.raises(StepFailed):
            machine.start().fire("GO", value)
        if "deep" not in shape:
            with pytest.raises(ChartError, match=REMEDY):
                machine.restore(machine.start().snapshot() | {"context": {"v": value}})
            with pytest.raises(ChartError, match=REMEDY):
                machine.with_context({"v": value}).plan_path("b")

    value, machine = SHAPES[shape](), build(a_to_b(guard="g"), guards={"g": cel("true")})
    lines_run(work, at_most=3_000_000)


@pytest.mark.parametrize("awkward", [cycle(), defaultdict(list, lock=Lock())])
def test_a_failed_step_changes_nothing_in_a_context_that_keeps_its_shape(awkward):
    def spoil(step):
        step.context["pair"][0].value.append(1)
        step.context["awkward"].clear()
        raise KeyError

    context = {"awkward": awkward, "pair": (Box([]),)}
    instance = build(a_to_b(actions="spoil"), context=context, actions={"spoil": spoil}).start()
    with pytest.raises(StepFailed, match="KeyError"):
        instance.fire("GO")
    assert instance.context["pair"] == (Box([]),) and instance.context["awkward"]


def test_a_row_that_stands_in_many_places_becomes_many_rows():
    grid = (
        build(a_to_b(), context={"grid": [[0] * 1000] * 1000}).start().snapshot()["context"]["grid"]
    )
    assert len(set(map(id, grid))) == 1000


def test_a_typed_chart_that_is_too_deep_or_too_often_shared_is_refused():
    def nest(keys, depth):
        state = State()
        for _ in range(depth):
            state = State(initial="a", states=dict.fromkeys(keys, state))
        return state

    for keys, depth in (("a", 2000), ("ab", 40)):
        with pytest.raises(ChartError, match=r"too deeply|over 10,000 states"):
            Machine(nest(keys, depth))
