"""Three actors, their supervisor and the channels between them, and every step they can take."""

from collections.abc import Iterator
from copy import copy
from functools import cache
from itertools import product
from typing import Any, NamedTuple

from exeunt._rules.lifecycle import Phase
from exeunt._rules.reasons import NORMAL, SHUTDOWN, Failure, Kill
from verification.bounds import Bound
from verification.rules.actor import SUPERVISOR, Actor, Signal

NAMES = ("a", "b", "a2")
INDEX = {name: index for index, name in enumerate(NAMES)}
TRAPS = {"false": False, "true": True, "orderly": "orderly"}


class Supervisor(NamedTuple):
    life: Any
    knows: frozenset[tuple[str, str]] = frozenset()
    sent: frozenset[tuple[Any, str]] = frozenset()
    told: bool = False  # to shut down
    # History.
    ready: bool = False
    closing: bool = False


class World(NamedTuple):
    actors: tuple[Actor, ...]
    supervisor: Supervisor
    flight: tuple[tuple[tuple[str, str], Signal], ...]  # by channel, and within one in order
    budget: int
    asked: tuple[str, ...] = ()

    def __call__(self, name: str) -> Actor:
        return self.actors[INDEX[name]]

    def between(self, source: str, to: str) -> list[Signal]:
        return [signal for channel, signal in self.flight if channel == (source, to)]

    def post(self, *letters: tuple[str, Signal]) -> "World":
        flight = (*self.flight, *(((signal.source, to), signal) for to, signal in letters))
        return self._replace(flight=tuple(sorted(flight, key=lambda entry: entry[0])))


Step = tuple[object, World]  # what happened, and what follows


class Steps:
    def __init__(self, rules: Any, bound: Bound) -> None:
        self._rules = rules
        self._bound = bound
        self._actors: dict[object, Actor] = {}  # one object for each state, so `is` can compare
        self._transition = cache(self._make_transition)

    def beginnings(self) -> Iterator[World]:
        bound = self._bound
        for *traps, linked in product(bound.traps, bound.traps, {False, bound.warm}):
            actors = tuple(
                Actor(self._rules, name, TRAPS[trap], edges=self._rules.edges.Edges())
                for name, trap in zip(NAMES, [*traps, traps[0]], strict=True)
            )
            supervisor = Supervisor(self._rules.lifecycle.NEW)
            world = self._do(World(actors, supervisor, (), bound.budget), "a", "spawn")
            if bound.warm:
                world = self._do(self._rest(world), "b", "act", "monitor", "a")
                world = self._rest(self._do(world, "a", "act", "link", "b") if linked else world)
            yield world

    def of_runtime(self, world: World) -> Iterator[Step]:
        for actor in world.actors:
            if actor.can_run():
                yield (actor.name, "runs"), self._do(world, actor.name, "run")
        last = None
        for index, (channel, signal) in enumerate(world.flight):
            if channel != last:
                last, to = channel, channel[1]
                rest = world._replace(flight=world.flight[:index] + world.flight[index + 1 :])
                if to == SUPERVISOR:
                    knows = world.supervisor.knows | {(signal.kind, signal.source)}
                    yield (to, "gets", signal), _with(rest, knows=knows)
                else:
                    yield (to, "gets", signal), self._do(rest, to, "receive", signal)
        for after in self._supervise(world):
            yield (SUPERVISOR, "runs"), after

    def moves(self, world: World) -> Iterator[Step]:
        if not world.budget:
            return
        world, kinds = world._replace(budget=world.budget - 1), self._bound.moves
        for actor in world.actors:
            if actor.code or actor.is_in(Phase.RUNNING):
                for kind, action in self._actions(world, actor):
                    if kind in kinds:
                        yield (actor.name, *action), self._act(world, actor.name, action)
            outside = {"ask": len(world.asked), "stop": NORMAL, "drain": NORMAL, "kill": Kill()}
            for kind, value in outside.items():
                if kind in kinds and actor.alive:
                    signal = Signal("outside", "exit" if kind == "kill" else kind, value)
                    asked = world.asked + (actor.name,) * (kind == "ask")
                    yield (kind, actor.name), world._replace(asked=asked).post((actor.name, signal))
        if "shutdown" in kinds and not world.supervisor.told:
            yield "shutdown", _with(world, told=True)
        if "teardown" in kinds and not world.supervisor.life.force:
            for actor in world.actors:
                world = self._do(world, actor.name, "kill") if actor.alive else world
            life = self._rules.lifecycle.kill(world.supervisor.life)
            yield "teardown", _with(world, life=life, closing=True)

    def _actions(self, world: World, actor: Actor) -> Iterator[tuple[str, tuple[Any, ...]]]:
        yield "panic", ("panic",)
        for peer in (p.name for p in world.actors if p is not actor and p.life is not None):
            yield "tell", ("send", peer, "tell")
            yield "signal", ("send", peer, "exit", Failure("signal"))
            yield "signal", ("send", peer, "exit", SHUTDOWN)
            yield "link", ("unlink" if peer in actor.edges.links else "link", peer)
            if peer in actor.edges.watching:
                yield "monitor", ("demonitor", peer)
            elif ("monitor", peer) not in {*actor.fenced, *(heard[:2] for heard in actor.heard)}:
                yield "monitor", ("monitor", peer)

    def _act(self, world: World, name: str, action: tuple[Any, ...]) -> World:
        if action[0] == "link" and all(s.kind != "unlink" for s in world.between(action[1], name)):
            world = self._do(world, action[1], "lift_fence", name)
        return self._do(world, name, "act", *action)

    def _supervise(self, world: World) -> Iterator[World]:
        lifecycle = self._rules.lifecycle
        life, knows, sent, told, _, closing = world.supervisor
        if life.phase <= Phase.RUNNING and not world.supervisor.ready and not closing:
            if ("started", "a") in knows and world("b").life is None:
                yield self._do(world, "b", "spawn")
            if ("started", "b") in knows:
                yield _with(world, life=lifecycle.start(life), ready=True)
            if any(("settled", x) in knows and ("started", x) not in knows for x in "ab"):
                yield _with(world, life=lifecycle.interrupt(life, SHUTDOWN), closing=True)
        if told and not closing and not lifecycle.holds_signals(life):
            yield _with(world, life=lifecycle.stop(life, SHUTDOWN), closing=True)
        ended = {("started", "a"), ("settled", "a")} <= knows and world("a2").life is None
        if life.phase == Phase.RUNNING and ended:
            reason = world("a").life.reason
            if self._rules.restart.should_restart("permanent", reason, cleanup_failed=False):
                yield self._do(world, "a2", "spawn")
        left = [x for x in ("b", "a2", "a") if world(x).life and ("settled", x) not in knows]
        if closing and left:
            reasons = [SHUTDOWN, Kill()][: 1 + self._bound.kill_on_timeout]
            for reason in [r for r in reasons if (r, left[0]) not in sent][:1]:
                after = _with(world, sent=sent | {(reason, left[0])})
                yield after.post((left[0], Signal(SUPERVISOR, "exit", reason)))

    def _rest(self, world: World) -> World:
        while step := next(self.of_runtime(world), None):
            world = step[1]
        return world

    def _do(self, world: World, name: str, *call: Any) -> World:
        index = INDEX[name]
        actor, out = self._transition(world.actors[index], call)
        actors = (*world.actors[:index], actor, *world.actors[index + 1 :])
        world = World(actors, *world[1:])
        return world.post(*out) if out else world

    def _make_transition(self, before: Actor, call: tuple[Any, ...]) -> tuple[Actor, list[Any]]:
        actor, edges = copy(before), copy(before.edges)
        for slot in edges.__slots__:
            setattr(edges, slot, copy(getattr(edges, slot)))
        actor.edges, actor.out = edges, []
        getattr(actor, call[0])(*call[1:])
        fields = [v for key, v in vars(actor).items() if key not in ("rules", "edges", "out")]
        state = (*fields, *(repr(getattr(edges, slot)) for slot in edges.__slots__))
        return self._actors.setdefault(state, actor), actor.out


def _with(world: World, **changes: Any) -> World:
    return world._replace(supervisor=world.supervisor._replace(**changes))
