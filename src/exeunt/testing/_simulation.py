"""The public functions of seeded simulation. `_scheduler` makes the choices."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from exeunt import Actor
from exeunt.testing._clock import virtual_loop
from exeunt.testing._scheduler import FaultRates, SeededScheduler, scheduler_of


def simulated_loop(
    seed: int, loop_factory: Callable[[], asyncio.AbstractEventLoop] = asyncio.new_event_loop
) -> asyncio.AbstractEventLoop:
    """A `virtual_loop` on which `seed` chooses the order in which actors run.

    The same seed gives the same run, as long as the program uses no thread, process or input.
    """
    if type(seed) is not int:
        raise TypeError(f"{seed!r} is not a seed. Give a whole number.")
    loop = virtual_loop(loop_factory)
    vars(loop).update(_exeunt_simulation=SeededScheduler(seed))
    return loop


@contextmanager
def strikes(
    *,
    kills: float = 0.0,
    panics: float = 0.0,
    among: type[Any] | tuple[type[Any], ...] = Actor,
    losses: float = 0.0,
) -> Iterator[None]:
    """Within the block, let the seed kill actors, make them panic, and lose simulated nodes.

    Args:
        kills: The chance, at each step of any actor, that some actor is killed.
        panics: The chance that a turn ends in `SimulatedPanic`, as it begins and at each `await`.
        among: The classes of the actors that may be struck.
        losses: The chance, at each step of any actor, that an `OnSimulatedNode` is lost.
    """
    for name, chance in (("kills", kills), ("panics", panics), ("losses", losses)):
        if type(chance) not in (int, float) or not 0 <= chance <= 1:
            raise ValueError(f"{name}={chance!r} is not a chance. Give a number from 0 to 1.")
    classes = among if isinstance(among, tuple) else (among,)
    if not classes or not all(isinstance(c, type) and issubclass(c, Actor) for c in classes):
        raise TypeError(f"among={among!r} is not a class of actor. Give one, or a tuple of them.")
    scheduler = scheduler_of(asyncio.get_running_loop(), "strikes()")
    outer, scheduler.rates = scheduler.rates, FaultRates(kills, panics, classes, losses)
    try:
        yield
    finally:
        scheduler.rates = outer
