"""Short ways to write a chart."""

from exeunt.charts import Machine


def chart(**states):
    return {"id": "m", "context": {"n": 0}, "initial": next(iter(states)), "states": states}


def a_to_b(**edge):
    return chart(a={"on": {"GO": {"target": "b", **edge}}}, b={"on": {"BACK": "a"}})


def build(config, **tables):
    """`inc` adds one to `n`, and `say` has its params as its effect."""
    reducers = {"inc": lambda step: step.context | {"n": step.context["n"] + 1}}
    reducers |= tables.pop("reducers", {})
    actions = {"say": lambda step: step.params} | tables.pop("actions", {})
    return Machine(config, reducers=reducers, actions=actions, **tables)


def say(what):
    return {"type": "say", "params": what}


def fail(step):
    raise KeyError("oops")
