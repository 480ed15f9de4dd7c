"""Plays the scenarios of the OTP corpus on Exeunt, through the public API alone.

Reads one scenario a line from standard input, and writes one line of observations for each.
otp/README.md defines both formats. With `--uvloop` it runs on uvloop, and with `--seed=N`
under simulation.
"""

import asyncio
import json
import logging
import sys
from collections import Counter, defaultdict
from functools import partial

from exeunt import (
    Actor,
    ActorStopped,
    ChildError,
    DynamicSupervisor,
    Failure,
    Kill,
    Killed,
    NoProc,
    Normal,
    Panic,
    Shutdown,
    StartError,
    Supervisor,
    System,
)
from exeunt.events import ActorExited, ActorStarted
from exeunt.testing import idle, simulated_loop, virtual_loop

REASONS = {
    "normal": Normal(),
    "shutdown": Shutdown(),
    "kill": Kill(),
    "killed": Killed(),
    "noproc": NoProc(),
}
NAMES = {reason: name for name, reason in REASONS.items()} | {Shutdown("max_restarts"): "shutdown"}
PERIOD = 3600


def to_reason(name):
    if name.startswith("shutdown:"):
        return Shutdown(name.removeprefix("shutdown:"))
    return REASONS.get(name, Failure(name))


def from_reason(reason):
    match reason:
        case Panic():
            return "panic"
        case Failure(detail):
            return detail
        case Shutdown(detail) if reason not in NAMES:
            return f"shutdown:{detail}"
    return NAMES[reason]


class Crash(Exception):
    pass


class Worker(Actor):
    ask_timeout = None

    def __init__(self, play, description, supervised):
        self.play = play
        self.description = description
        self.supervised = supervised
        self.monitors = {}

    def on_start(self):
        self.id = self.play.enrol(self.description, self.ctx.ref)
        self._log("started", order="start")
        if self.play.generations[self.description["name"]] in self.description["init_crashes"]:
            raise Crash

    def on_stop(self, reason):
        self._log(f"stopped {from_reason(reason)}", order="stop")
        if self.description["terminate"] == "crash":
            raise Crash
        if self.description["terminate"] == "block":
            return self.play.gates[self.description["name"]].wait()
        return None

    def on_exit_signal(self, signal):
        self._log(
            f"exit {self.play.ids.get(signal.source, 'outside')} {from_reason(signal.reason)}"
        )

    def on_down(self, notice):
        self._log(f"down {self.play.ids[notice.source]} {from_reason(notice.reason)}")

    def message(self, tag):
        self._log(f"message {tag}")

    def call(self, step):
        self.message(step["tag"])
        if step["then"] == "crash":
            raise Crash
        if step["then"] == "stop":
            self.ctx.stop(to_reason(step["reason"]))
            return self.ctx.defer()
        return "reply"

    async def spawn(self, number, description):
        await self.play.report(number, self.ctx.spawn(self.play.spec(description)))

    async def block(self, step):
        await self.play.gates[step["gate"]].wait()

    def link(self, step):
        self.ctx.link(step["target"])

    def unlink(self, step):
        self.ctx.unlink(step["target"])

    def monitor(self, step):
        self.monitors[step["ref"]] = self.ctx.monitor(step["target"])

    def demonitor(self, step):
        if step["ref"] in self.monitors:
            self.ctx.demonitor(self.monitors[step["ref"]], flush=step["flush"])

    def trap(self, step):
        self.ctx.trap_exit = step["on"]

    def stop(self, step):
        self.ctx.stop(to_reason(step["reason"]))

    def crash(self, step):
        raise Crash

    def signal(self, step):
        self.ctx.exit(step["target"], to_reason(step["reason"]))

    def cast(self, step):
        step["target"].tell(Worker.message, step["tag"])

    def _log(self, text, order=None):
        self.play.actors[self.id]["log"].append(f"{self.play.step} {text}")
        if order and self.supervised:
            self.play.order.append(f"{self.play.step} {order} {self.id}")


class Enrolled:
    async def on_start(self):
        self.play.enrol(self.description, self.ctx.ref)
        await super().on_start()


class Static(Enrolled, Supervisor):
    def __init__(self, play, description):
        self.play, self.description = play, description
        super().__init__(
            *(play.child_spec(child) for child in description["children"]),
            strategy=description["strategy"],
            max_restarts=description["intensity"],
            period=PERIOD,
            auto_shutdown=description["auto_shutdown"],
        )


class Dynamic(Enrolled, DynamicSupervisor):
    def __init__(self, play, description):
        self.play, self.description = play, description
        super().__init__(max_restarts=description["intensity"], period=PERIOD)


class Play:
    """One run of one scenario."""

    def __init__(self, system):
        self.system = system
        self.step = 0
        self.gates = defaultdict(asyncio.Event)
        self.generations = Counter()
        self.ids = {}
        self.latest = {}
        self.started = set()
        self.dynamic = set()
        self.tasks = []
        self.actors, self.results, self.order = {}, {}, []
        system.subscribe(self.observe)

    def spec(self, description, supervised=False):
        if "strategy" in description:
            spec = (Dynamic if "template" in description else Static).spec(self, description)
        else:
            spec = Worker.spec(self, description, supervised).options(trap_exit=description["trap"])
        return spec.options(start_timeout=None, shutdown_timeout=None)

    def child_spec(self, description):
        shutdown = description["shutdown"]
        named = {"brutal_kill": 0, "infinity": None}
        return self.spec(description, supervised=True).options(
            id=description["name"],
            restart=description["restart"],
            significant=description["significant"],
            shutdown_timeout=named[shutdown] if shutdown in named else shutdown / 1000,
        )

    def enrol(self, description, ref):
        name = description["name"]
        self.generations[name] += 1
        id = self.ids[ref] = f"{name}.{self.generations[name]}"
        self.actors[id] = {"log": [], "final": "alive"}
        if "template" in description:
            self.dynamic.add(ref)
        return id

    def observe(self, event):
        match event:
            case ActorStarted(ref):
                self.started.add(ref)
                self.latest[self.ids[ref].rpartition(".")[0]] = ref
            case ActorExited(ref, reason) if ref in self.ids:
                final = from_reason(reason) if ref in self.started else "start_failed"
                self.actors[self.ids[ref]]["final"] = f"{self.step} {final}"

    async def report(self, number, reply, describe=lambda answer: "ok"):
        try:
            outcome = describe(await reply)
        except StartError:
            outcome = "error start_failed"
        except ChildError as error:
            outcome = f"error {error.kind}"
        except ActorStopped as error:
            outcome = f"exit {from_reason(error.reason)}"
        self.results[str(number)] = f"{self.step} {outcome}"

    def perform(self, number, step):
        self.step = number
        roles = [role for role in ("actor", "target", "from", "parent") if role in step]
        if any(step[role] not in self.latest for role in roles):
            return
        step = step | {role: self.latest[step[role]] for role in roles}
        if "parent" in step:
            step["parent"].tell(Worker.spawn, number, step["spec"])
        elif commanded := step.get("actor") or step.get("from"):
            commanded.tell(getattr(Worker, step["op"]), step)
        elif request := self.from_outside(step["op"], step.get("target"), step):
            self.tasks.append(asyncio.create_task(self.report(number, *request)))

    def from_outside(self, op, target, step):
        """Carry out a step. If it has a result, return its reply and a way to describe that."""
        match op:
            case "spawn":
                return (self.system.spawn(self.spec(step["spec"])),)
            case "signal":
                target.exit(to_reason(step["reason"]))
            case "cast":
                target.tell(Worker.message, step["tag"])
            case "release":
                self.gates[step["gate"]].set()
            case "call":
                return target.ask(Worker.call, step), str
            case "drain":
                late, asked = not target.is_alive, to_reason(step["reason"])

                def describe(reason):
                    name = "noproc" if late else from_reason(reason)
                    return "ok" if name == step["reason"] and not late else f"exit {name}"

                return target.drain(asked), describe
            case "start_child":
                return (target.ask(Supervisor.start_child, self.child_spec(step["spec"])),)
            case "which_children":
                return target.ask(Supervisor.children), self.describe_children
            case _:
                child = step["child"]
                key = self.latest.get(child) if target in self.dynamic else child
                return (target.ask(getattr(Supervisor, op), key),)
        return None

    def describe_children(self, children):
        names = sorted(
            self.ids[child.ref] if child.ref else f"{child.id}.none" for child in children
        )
        return " ".join(["children", *names])

    async def clear_away(self):
        for task in self.tasks:
            task.cancel()
        for actor in self.system.snapshot():
            actor.ref.kill()


async def run(scenario):
    async with System() as system:
        play = Play(system)
        for number, step in enumerate(scenario["steps"]):
            play.perform(number, step)
            # Each shutdown timeout is 100 ms, and an orphan is spared for 5 s.
            await asyncio.sleep(0.99)
            await idle()
        seen = {"actors": play.actors, "results": play.results, "order": play.order}
        line = json.dumps({"id": scenario["id"], **seen})
        await play.clear_away()
    return line


def main():
    logging.disable()
    factory = asyncio.new_event_loop
    if "--uvloop" in sys.argv:
        import uvloop

        factory = uvloop.new_event_loop
    seeds = [int(word.removeprefix("--seed=")) for word in sys.argv if word.startswith("--seed=")]
    make_loop = partial(simulated_loop, seeds[0]) if seeds else virtual_loop
    for line in filter(str.strip, sys.stdin):
        with asyncio.Runner(loop_factory=lambda: make_loop(factory)) as runner:
            print(runner.run(run(json.loads(line))), flush=True)


if __name__ == "__main__":
    main()
