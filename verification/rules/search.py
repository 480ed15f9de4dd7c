"""A breadth-first search of every reachable state, so a counterexample is a shortest one."""

from collections import deque
from collections.abc import Callable
from functools import cache
from typing import Any

from verification.bounds import Bound
from verification.rules import loading, properties
from verification.rules.world import Steps, World
from verification.verdict import Verdict


def check(bound: Bound, change: tuple[str, str] | None = None, only: str | None = None) -> Verdict:
    """Check `only` that property, or else all."""

    def checker(table: dict[str, Any]) -> Callable[..., str | None]:
        chosen = [item for item in table.items() if only in (None, item[0])]
        return lambda *args: next((name for name, holds in chosen if not holds(*args)), None)

    of_actor = cache(checker(properties.OF_AN_ACTOR))
    of_actors_step = cache(checker(properties.OF_AN_ACTORS_STEP))
    of_state, of_step = checker(properties.OF_A_STATE), checker(properties.OF_A_STEP)
    at_rest = checker(properties.AT_REST)

    steps = Steps(loading.load(change), bound)
    way_to: dict[World, tuple[World, object] | None] = dict.fromkeys(steps.beginnings())
    frontier = deque(way_to)

    def counterexample(name: str, world: World, *events: object) -> Verdict:
        last = world
        while way := way_to[world]:
            world, events = way[0], (way[1], *events)
        return Verdict(len(way_to), name, "\n".join(map(str, (*events, *last.actors))))

    while frontier:
        world = frontier.popleft()
        following = list(steps.of_runtime(world))
        broken = of_state(world) or next(filter(None, map(of_actor, world.actors)), None)
        if broken := broken or (None if following else at_rest(world)):
            return counterexample(broken, world)
        for event, after in (*following, *steps.moves(world)):
            broken = next(filter(None, map(of_actors_step, world.actors, after.actors)), None)
            if broken := broken or of_step(world, after):
                return counterexample(broken, world, event)
            if way_to.setdefault(after, way := (world, event)) is way:
                frontier.append(after)
    return Verdict(len(way_to))
