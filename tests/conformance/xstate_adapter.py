"""Plays the cases of the XState corpora on `exeunt.charts`, through its public API alone.

Reads one case a line from standard input, and writes one line of observations for each.
xstate/README.md defines both formats.
"""

import json
import sys

from exeunt.charts import ChartError, Machine, StepError


def log(step):
    tag, key = step.params["tag"], step.params.get("key")
    return tag if key is None else f"{tag}={step.context[key]}"


def inc(step):
    key = step.params["key"]
    return step.context | {key: step.context[key] + step.params["by"]}


VOCABULARY = {
    "actions": {"log": log},
    "reducers": {"inc": inc},
    "guards": {
        "lt": lambda step: step.context[step.params["key"]] < step.params["value"],
        "even": lambda step: step.context[step.params["key"]] % 2 == 0,
    },
}


class Host:
    """Keeps an instance's timers on a clock that stops at every deadline."""

    def __init__(self, machine):
        self.instance = machine.start()
        self.now, self.due, self.log = 0, {}, []
        self.carry_out(self.instance.initial_effects)

    def carry_out(self, effects):
        self.log += effects
        timers = self.instance.timers
        self.due = {t.token: self.due.get(t.token, self.now + t.milliseconds) for t in timers}

    def take(self, step):
        if "send" in step:
            self.carry_out(self.instance.fire(step["send"]).effects)
            return
        end = self.now + step["advance"]
        while self.due and self.due[token := min(self.due, key=self.due.get)] <= end:
            self.now = self.due[token]
            self.carry_out(self.instance.elapse(token).effects)
        self.now = end

    def observe(self):
        instance, log, self.log = self.instance, self.log, []
        seen = {"states": instance.states, "log": log, "context": instance.context}
        return seen | {"status": instance.status}

    def play(self, steps):
        observed = [self.observe()]
        for step in steps:
            self.take(step)
            observed.append(self.observe())
        return observed


def main():
    for case in map(json.loads, filter(str.strip, sys.stdin)):
        try:
            seen = {"observed": Host(Machine(case["machine"], **VOCABULARY)).play(case["steps"])}
        except (ChartError, StepError) as error:
            seen = {"observed": None, "error": str(error)}
        print(json.dumps({"id": case["id"], **seen}), flush=True)


if __name__ == "__main__":
    main()
