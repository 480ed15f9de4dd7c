"""XState's algorithm: which states a set of transitions leaves and enters, and in what order.

None of that depends on the context, so it is worked out once, and kept with the configuration.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any, TypeAlias

from exeunt.charts._tree import Call, Edge, Node, Tree

History: TypeAlias = Mapping[Node, Sequence[Node]]
# The states that have transitions for an event, each after its descendants. With each go the index
# of its first descendant here, and its own.
Offers: TypeAlias = tuple[tuple[list[Edge], int, int], ...]

_MOST_KEPT = 500  # offers or plans, in one configuration
_MOST_CONFIGURATIONS = 5000

_order = attrgetter("order")


class Configuration:
    """A set of active states."""

    __slots__ = ("active", "eventless", "nodes", "offers", "paths", "plans")

    def __init__(self, active: frozenset[Node]) -> None:
        self.active = active
        self.nodes = sorted(active, key=_order)
        leaves = [node for node in self.nodes if not node.states]
        self.paths = sorted(leaf.path for leaf in leaves)
        chains = ([edge for node in leaf.lineage() for edge in node.always] for leaf in leaves)
        self.eventless = [chain for chain in chains if chain]
        self.offers: dict[str, Offers] = {}
        self.plans: dict[tuple[Edge, ...], Plan] = {}

    def offer(self, event: str) -> Offers:
        found: list[tuple[list[Edge], int, int]] = []
        for node in sorted(self.nodes, key=lambda node: (node.last, -node.order)):
            if edges := node.candidates(event):
                first = len(found)
                while first and found[first - 1][0][0].source in node:
                    first -= 1
                found.append((edges, first, len(found)))
        if len(self.offers) >= _MOST_KEPT:
            self.offers.clear()
        self.offers[event] = offers = tuple(found)
        return offers


class Plan:
    """One microstep: what to call, and what is active afterwards."""

    __slots__ = ("calls", "changes", "notes", "remembers", "target")

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.notes: list[tuple[str, str, Call | None]] = []  # for the trace
        self.remembers: dict[Node, list[Node]] = {}
        self.target: Configuration
        self.changes = False  # if not, `always` is not tried again

    def note(self, kind: str, name: str) -> None:
        self.notes.append((kind, name, None))

    def call(self, calls: Iterable[Call]) -> None:
        for call in calls:
            self.calls.append(call)
            self.notes.append((call.kind, call.name, call))
            self.changes |= call.kind == "reducer"

    def chore(self, name: str, *params: Any) -> None:
        """Have the engine's method of this name called."""
        self.calls.append(Call("chore", name, params))


class Planner:
    def __init__(self, tree: Tree) -> None:
        self._root = tree.root
        self._configurations: dict[frozenset[Node], Configuration] = {}
        self.nowhere = self.configuration(())
        self.start = (Edge(tree.root, "", "", None, [], True, [tree.root]),)

    def configuration(self, nodes: Iterable[Node]) -> Configuration:
        active, known = frozenset(nodes), self._configurations
        if (found := known.get(active)) is None:
            if len(known) >= _MOST_CONFIGURATIONS:
                for forgotten in list(known.values()):
                    forgotten.plans.clear()
                known.clear()
            found = known[active] = Configuration(active)
        return found

    def plan(self, source: Configuration, chosen: tuple[Edge, ...], history: History) -> Plan:
        plan, way = Plan(), _Way(self._root, source, history)
        edges = way.without_conflicts(chosen)
        left = sorted({node for edge in edges for node in way.exits(edge)}, key=_order)[::-1]
        for node in left:
            plan.remembers |= way.memories(node)
            _leave(plan, node)
        for edge in edges:
            plan.call(edge.actions)
        way.history = {**history, **plan.remembers}
        active = set(source.active).difference(left)
        for node, by_default in way.entries(edges):
            active.add(node)
            _enter(plan, node, by_default)
            if node.kind == "final" and _complete(plan, node, active):
                for last in sorted(active, key=_order, reverse=True):
                    _leave(plan, last)
        plan.target = self.configuration(active)
        plan.changes |= active != source.active or bool(plan.remembers)
        if not way.read_history and len(source.plans) < _MOST_KEPT:
            source.plans[chosen] = plan
        return plan


class _Way:
    """The geometry of one microstep."""

    def __init__(self, root: Node, source: Configuration, history: History) -> None:
        self._root = root
        self._source = source
        self._domains: dict[Edge, Node | None] = {}
        self.history = history
        self.read_history = False

    def without_conflicts(self, chosen: tuple[Edge, ...]) -> list[Edge]:
        """Of two that leave the same state the earlier wins, unless the later is from within it."""
        kept: dict[Edge, set[Node]] = {}
        for edge in chosen:
            exits = self.exits(edge)
            rivals = [other for other in kept if not exits.isdisjoint(kept[other])]
            if all(edge.source in rival.source for rival in rivals):
                for rival in rivals:
                    del kept[rival]
                kept[edge] = exits
        return list(kept)

    def exits(self, edge: Edge) -> set[Node]:
        if not edge.targets:
            return set()
        domain = self._domain(edge)
        return {node for node in self._source.nodes if domain is None or node in domain}

    def memories(self, node: Node) -> dict[Node, list[Node]]:
        def remembered(history: Node) -> list[Node]:
            below = [active for active in self._source.nodes if active in node]
            return [a for a in below if (not a.states if history.deep else a.parent is node)]

        return {h: remembered(h) for h in node.states.values() if h.kind == "history"}

    def entries(self, edges: list[Edge]) -> list[tuple[Node, bool]]:
        """The states to enter, each with whether it goes on to its `initial`."""
        entered: list[tuple[Node, bool]] = []
        for edge in (edge for edge in edges if edge.targets):
            domain = self._domain(edge)
            wanted = {n for target in self._resolve(edge.targets) for n in target.lineage()}
            stack = [domain or self._root]
            while stack:
                node = stack.pop()
                by_default = node.kind == "compound" and wanted.isdisjoint(node.states.values())
                if by_default:
                    wanted.update(n for t in self._resolve(node.defaults) for n in t.lineage())
                stack += (c for c in node.children if node.kind == "parallel" or c in wanted)
                if node is not domain:
                    entered.append((node, by_default))
        return sorted(entered, key=lambda entry: entry[0].order)

    def _domain(self, edge: Edge) -> Node | None:
        """The state within which all is left and entered anew. `None` if the root is, too."""
        if edge not in self._domains:
            source, targets = edge.source, self._resolve(edge.targets)
            domain: Node | None = source
            if edge.reenter or not all(t is source or t in source for t in targets):
                above = (n for n in source.lineage() if all(t in n for t in (source, *targets)))
                domain = next(above, None if edge.reenter else self._root)
            self._domains[edge] = domain
        return self._domains[edge]

    def _resolve(self, targets: list[Node]) -> list[Node]:
        resolved: list[Node] = []
        for target in targets:
            if target.kind == "history":
                self.read_history = True
                resolved += self.history.get(target) or target.defaults
            else:
                resolved.append(target)
        return resolved


def _leave(plan: Plan, node: Node) -> None:
    plan.note("exit", node.path or node.id)
    plan.call(node.exit)
    if node.delays or node.invokes:
        plan.chore("abandon", node)


def _enter(plan: Plan, node: Node, by_default: bool) -> None:
    plan.note("enter", node.path or node.id)
    plan.call(node.entry)
    for event in node.delays:
        plan.chore("arm", node, event)
    for id, call in node.invokes.items():
        plan.note("invoke", call.name)
        plan.chore("invoke", node, id)
    if by_default:
        plan.call(node.initial_actions)


def _complete(plan: Plan, final: Node, active: set[Node]) -> bool:
    """Raise the done events that entering `final` brings. Returns whether the machine is done."""
    above = final.parent
    if above is not None and above.kind == "compound":
        plan.chore("raise_event", f"xstate.done.state.{above.id}", final.output)
        above = above.parent
    while above is not None and above.kind == "parallel" and _is_done(above, active):
        plan.chore("raise_event", f"xstate.done.state.{above.id}", None)
        above = above.parent
    if above is None:
        plan.chore("finish", final)
    return above is None


def _is_done(node: Node, active: set[Node]) -> bool:
    if node.kind == "compound":
        return any(child.kind == "final" and child in active for child in node.children)
    if node.kind == "parallel":
        return all(_is_done(child, active) for child in node.children)
    return node.kind == "final" and node in active
