"""What must hold of any program, beyond each actor's own ending."""

from collections import Counter, defaultdict
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

from exeunt._rules.lifecycle import SETTLED
from exeunt._runtime.lifecycle import spawning
from exeunt._runtime.lifecycle.cell import Cell
from exeunt.events import ActorExited, DeadLetter
from exeunt.testing._scheduler import SeededScheduler, SimulatedPanic
from tests.runtime.programs import Letter

NODE_LOST = "lost: its simulated node is gone"
STRIKES = ("struck by the simulation", "SimulatedPanic", NODE_LOST)


@contextmanager
def family_ties():
    """Yields each actor's parent, by ref, as they are spawned on any node."""
    parents, enter = {}, spawning.enter

    def entering(cell):
        if cell.parent is not None:
            parents[cell.ref] = cell.parent.ref
        enter(cell)

    with patch.object(spawning, "enter", entering):
        yield parents


@contextmanager
def struck_letters_counted():
    """A panic that is struck as a turn begins stands for that turn, so its message was handled."""
    turn_begins = SeededScheduler.turn_begins

    def counting(scheduler, cell, message):
        try:
            turn_begins(scheduler, cell, message)
        except SimulatedPanic:
            for letter in (one for one in message[1] if isinstance(one, Letter)):
                letter.program.handled[letter.number] += 1
            raise

    with patch.object(SeededScheduler, "turn_begins", counting):
        yield


def harmed_bystanders(program, events, parents):
    """Those that have ended, though nothing struck them or anything that they are tied to.

    A shelter restarts without limit, so nothing that befalls a child concerns it.
    """
    ended = [event.ref for event in events.of(ActorExited)]
    ties = defaultdict(list)
    for child, parent in parents.items():
        ties[parent].append(child)
        ties[child] += [parent] * (parent not in program.shelters)
    for one, other in program.links:
        ties[one].append(other)
        ties[other].append(one)
    by_the_seed = (ref for ref in ended if any(words in ref.explain() for words in STRIKES))
    doomed = list(reached := {*program.struck, *by_the_seed})
    for ref in doomed:
        doomed += (fresh := set(ties[ref]) - reached)
        reached |= fresh
    return [ref.explain() for ref in ended if ref not in reached]


def nodes_under(main_node):
    yield main_node
    for downlink in main_node.workers:
        yield from nodes_under(downlink._worker.uplink.main_node)


def alarms_of(node):
    heaps = {id(alarms): alarms._heap for alarms in (node.alarms, node.deadlines)}
    return [alarm[2] for heap in heaps.values() for alarm in heap if alarm[2] is not None]


def stray_deadlines(main_node):
    """The actors that have settled, and yet have an alarm or a lease on some node."""
    subjects = []
    for node in nodes_under(main_node):
        for callback in alarms_of(node):
            function, args = callback, ()
            if isinstance(callback, partial):
                function, args = callback.func, callback.args
            subjects += [*args, getattr(getattr(function, "__self__", None), "_cell", None)]
        subjects += [proxy for link in node.workers for proxy, _ in link._watchdog._deadlines]
        subjects += [*node.kill_alarms, *node.turn_alarms, *node.cancellers]
        subjects += node.uplink._leases if node.uplink else ()
    return [str(one) for one in subjects if isinstance(one, Cell) and one.life.phase is SETTLED]


def unaccounted_messages(program, events, lost_a_node):
    """Each message that was accepted must be handled or be a dead letter, and only once."""
    letters = (one for event in events.of(DeadLetter) for one in event.args[:1])
    outcomes = program.handled + Counter(one.number for one in letters if isinstance(one, Letter))
    accepted = [
        number
        for number, answer in enumerate(program.sent)
        if answer is True or getattr(answer, "_outcome", [])[:1] == [None]
    ]
    lost = [n for n in accepted if not outcomes[n] and not (lost_a_node and n in program.abroad)]
    return lost, [n for n, count in outcomes.items() if count > 1]


def misread_streams(program):
    """Each has one ending, after its items in order, and a generator that began is closed once."""
    return [
        reading
        for reading in program.readings
        if len(reading.endings) != 1
        or reading.items != list(range(len(reading.items)))
        or (reading.endings == [StopAsyncIteration] and len(reading.items) != reading.length)
        or (reading.opened, reading.closed) not in [(1, 1), *[(0, 0)] * (not reading.items)]
    ]
