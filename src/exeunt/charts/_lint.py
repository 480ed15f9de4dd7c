"""Finds likely mistakes in a chart. It assumes that every guard is sometimes true."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import takewhile

from exeunt.charts._errors import ChartError, brief
from exeunt.charts._parse import parse
from exeunt.charts._tree import Call, Edge, Node, Tree

_DONE = "xstate.done.state."


def lint(config: object) -> list[ChartError]:
    found: list[ChartError] = []
    tree = parse(config, found)
    shadows = dict(pair for node in tree.nodes for pair in _shadowed(node))
    for edge, earlier in shadows.items():
        why = f"Shadowed transition: {brief(earlier.place)} always comes first."
        found.append(ChartError(why, edge.place))
    reached = _reachable(tree, shadows)
    for node in tree.nodes:
        if node.kind != "history" and node not in reached and node.parent in reached:
            found.append(ChartError("Unreachable state: nothing leads here.", node.place))
    unknown = {error.place for error in found}
    for node in _dead_ends(tree, shadows, unknown):
        if node in reached:
            why = "Dead end: nothing leads on from here, and the machine is not done."
            found.append(ChartError(why, node.place))
    return found


def _shadowed(node: Node) -> Iterator[tuple[Edge, Edge]]:
    """Pairs of a transition that can never be taken, and the one that always comes first.

    A wildcard is tried after the exact descriptor, so neither can shadow the other.
    """
    for edges in (*node.on.values(), node.always):
        first: dict[object, Edge] = {}
        for edge in edges:
            if earlier := first.get(None) or first.get(_identity(edge.guard)):
                yield edge, earlier
            first.setdefault(_identity(edge.guard), edge)
    delays = sorted((d.params, e) for e, d in node.delays.items() if d.params is not None)
    soonest = None
    for _, event in delays:
        if soonest is not None:
            yield from ((edge, soonest) for edge in node.on.get(event, ()))
        elif not node.states:
            soonest = _sure_exit(node.on.get(event, []))
    if not node.states and (leaving := _sure_exit(node.always)):
        yield from ((edge, leaving) for edges in node.on.values() for edge in edges)
    elif node.kind == "compound":
        for event, edges in node.on.items():
            takers = (_sure_taker(child, event) for child in node.children)
            if (taker := next(takers)) and all(takers):
                yield from ((edge, taker) for edge in edges)


def _identity(guard: Call | None) -> object:
    return guard and (guard.name, repr(guard.params))


def _sure_exit(edges: list[Edge]) -> Edge | None:
    """The first unguarded transition, if it and all before it leave their state."""
    return next((edge for edge in takewhile(_leaves, edges) if edge.guard is None), None)


def _leaves(edge: Edge) -> bool:
    return any(t is not edge.source and edge.source not in t for t in edge.targets)


def _sure_taker(node: Node, event: str) -> Edge | None:
    edges = node.on.get(event if event in node.on else "*", ())
    return next((edge for edge in edges if not edge.guard), None)


def _reachable(tree: Tree, shadows: dict[Edge, Edge]) -> set[Node]:
    reached: set[Node] = set()
    targeted: set[Node] = set()
    pending = [[tree.root]]
    unentered = {node: node.children for node in tree.nodes}  # regions, as far as by default
    while pending:
        targets = set(pending.pop())
        on_the_way = {node for target in targets for node in target.lineage()}
        for node in on_the_way:
            if node in targets and node not in targeted:
                targeted.add(node)
                pending.append(node.children if node.kind == "parallel" else node.defaults)
            elif node.kind == "parallel":
                pending += ([c] for c in unentered[node] if c not in on_the_way)
                unentered[node] = [c for c in unentered[node] if c in on_the_way]
            if node not in reached:
                reached.add(node)
                edges = (e for e in node.edges if not _is_on_done(e) or _can_finish(node))
                pending += (edge.targets for edge in edges if edge not in shadows)
    return reached


def _dead_ends(tree: Tree, shadows: dict[Edge, Edge], unknown: set[str]) -> Iterator[Node]:
    """The states from which nothing leads on, though the machine is not done.

    A region is no dead end while another can go on. A transition with an unknown target counts as a
    way on.
    """

    def goes_on(node: Node, *, when_done: bool) -> bool:
        edges = [e for e in node.edges if e not in shadows and _is_on_done(e) == when_done]
        return any(
            e.targets or e.actions or {e.place, f"{e.place}.target"} & unknown for e in edges
        )

    settled: set[Node] = set()  # nothing at or below these is a dead end, or it has been reported
    for node in tree.nodes:
        parent, below = node.parent, tree.nodes[node.order : node.last + 1]
        if parent in settled or goes_on(node, when_done=False):
            settled.add(node)
        elif node.kind == "parallel":
            settled.add(node)
            if not (_can_finish(node) or any(goes_on(n, when_done=False) for n in below)):
                yield node
        elif node.kind == "atomic":
            yield node
        elif node.kind == "final" and parent and parent.parent:
            heard = any(_DONE + parent.id in above.on for above in parent.lineage())
            if not heard:
                yield node


def _is_on_done(edge: Edge) -> bool:
    return edge.event == _DONE + edge.source.id


def _can_finish(node: Node) -> bool:
    if node.kind == "parallel":
        return all(map(_can_finish, node.children))
    return node.kind == "final" or any(child.kind == "final" for child in node.children)
