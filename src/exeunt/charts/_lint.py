"""What is probably wrong with a chart. It takes every guard to be sometimes true."""

from __future__ import annotations

from collections.abc import Iterator

from exeunt.charts._errors import ChartError, show
from exeunt.charts._parse import parse
from exeunt.charts._tree import Call, Edge, Node, Tree, matches


def lint(config: object) -> list[ChartError]:
    found: list[ChartError] = []
    tree = parse(config, found)
    shadows = dict(pair for node in tree.nodes for pair in _shadowed(node))
    for edge, earlier in shadows.items():
        why = f"Shadowed transition: {show(earlier.place)} always comes first."
        found.append(ChartError(why, edge.place))
    reached = _reachable(tree, shadows)
    for node in tree.nodes:
        if node.kind != "history" and node not in reached and node.parent in reached:
            found.append(ChartError("Unreachable state: nothing leads here.", node.place))
    unknown = {error.place for error in found}
    for node in _dead_ends(tree, shadows, unknown):
        if node in reached:
            why = "Dead end: nothing leads on from here. If that is meant, make it final."
            found.append(ChartError(why, node.place))
    return found


def _shadowed(node: Node) -> Iterator[tuple[Edge, Edge]]:
    """A wildcard is tried after the exact descriptor, so neither can shadow the other."""
    for edges in (*node.on.values(), node.always):
        first: dict[object, Edge] = {}
        for edge in edges:
            if earlier := first.get(None) or first.get(_identity(edge.guard)):
                yield edge, earlier
            first.setdefault(_identity(edge.guard), edge)
    if leaving := next((edge for edge in node.always if _always_leaves(edge)), None):
        yield from ((edge, leaving) for edges in node.on.values() for edge in edges)
    elif node.kind == "compound":
        for event, edges in node.on.items():
            takers = [_sure_taker(child, event) for child in node.children]
            if all(takers) and takers[0] is not None:
                yield from ((edge, takers[0]) for edge in edges)


def _identity(guard: Call | None) -> object:
    return guard and (guard.name, repr(guard.params))


def _always_leaves(edge: Edge) -> bool:
    source = edge.source
    stays = any(e.guard and not _leaves(e) for e in source.always[: source.always.index(edge)])
    return edge.guard is None and _leaves(edge) and not stays and not source.states


def _leaves(edge: Edge) -> bool:
    return any(t is not edge.source and edge.source not in t for t in edge.targets)


def _sure_taker(node: Node, event: str) -> Edge | None:
    keys = [event] if event in node.on else [key for key in ("*",) if matches(key, event)]
    return next((edge for key in keys for edge in node.on.get(key, ()) if not edge.guard), None)


def _reachable(tree: Tree, shadows: dict[Edge, Edge]) -> set[Node]:
    reached: set[Node] = set()
    targeted: set[Node] = set()
    todo = [[tree.root]]
    while todo:
        targets = todo.pop()
        on_the_way = {node for target in targets for node in target.lineage()}
        for node in on_the_way:
            if node in targets and node not in targeted:
                targeted.add(node)
                todo.append(node.children if node.kind == "parallel" else node.defaults)
            elif node.kind == "parallel":
                todo += ([c] for c in node.children if c not in on_the_way and c not in targeted)
            if node not in reached:
                reached.add(node)
                todo += (edge.targets for edge in node.edges if edge not in shadows)
    return reached


def _dead_ends(tree: Tree, shadows: dict[Edge, Edge], unknown: set[str]) -> Iterator[Node]:
    """A region may rest while another goes on. A transition with an unknown target is a way on."""
    alive: set[Node] = set()
    for node in tree.nodes:
        live = [e for e in node.edges if e not in shadows and not e.event.startswith(_DONE)]
        mistaken = any({e.place, f"{e.place}.target"} & unknown for e in live)
        if mistaken or any(edge.targets or edge.actions for edge in live) or node.parent in alive:
            alive.add(node)
        elif node.kind == "atomic" and all(above.kind != "parallel" for above in node.lineage()):
            yield node


_DONE = "xstate.done.state."
