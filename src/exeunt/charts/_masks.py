"""Sets of states as bit masks. A state's bit is its index in document order.

A step in many regions takes many microsteps, and each changes a few states among thousands. Even
for the largest chart a mask is about a kilobyte, so a microstep costs only what it changes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from exeunt.charts._tree import Node, Tree


def mask_of(nodes: Iterable[Node]) -> int:
    mask = 0
    for node in nodes:
        mask |= 1 << node.order
    return mask


def below(node: Node) -> int:
    """The mask of a state's descendants."""
    return (2 << node.last) - (2 << node.order)


class Masks:
    """The masks that the planner needs for one tree, each computed once."""

    def __init__(self, tree: Tree) -> None:
        self._nodes = tree.nodes
        self._listeners: dict[str, list[Node]] = defaultdict(list)
        self._listening: dict[str, int] = {}
        self._finals: dict[Node, tuple[int, int]] = {}
        self.leaves = mask_of(node for node in tree.nodes if not node.states)
        self.with_always = mask_of(node for node in tree.nodes if node.always)
        # For each state with `always`: the leaves for which it is the nearest such state.
        self.always_leaves: dict[Node, int] = defaultdict(int)
        for node in tree.nodes:
            for descriptor in node.on:
                self._listeners[descriptor].append(node)
            if self.with_always and not node.states:
                nearest = next((above for above in node.lineage() if above.always), None)
                if nearest is not None:
                    self.always_leaves[nearest] |= 1 << node.order

    def nodes(self, mask: int) -> list[Node]:
        """The states in a mask, in document order."""
        found = []
        while mask:
            found.append(node := self._nodes[mask.bit_length() - 1])
            mask ^= 1 << node.order
        return found[::-1]

    def listening(self, descriptors: Iterable[str]) -> int:
        """The states that have a transition under any of these."""
        mask = 0
        for descriptor in descriptors:
            if descriptor in self._listeners:
                if descriptor not in self._listening:
                    self._listening[descriptor] = mask_of(self._listeners[descriptor])
                mask |= self._listening[descriptor]
        return mask

    def is_done(self, parallel: Node, active: int) -> bool:
        finals, regions = self._finals_of(parallel)
        return (active & finals).bit_count() >= regions

    def _finals_of(self, node: Node) -> tuple[int, int]:
        """The final states that count toward `node` being done, and how many must be active."""
        if node.kind != "parallel":
            return mask_of(n for n in node.children or [node] if n.kind == "final"), 1
        if node not in self._finals:
            finals, regions = zip(*map(self._finals_of, node.children), strict=True)
            self._finals[node] = sum(finals), sum(regions)
        return self._finals[node]
