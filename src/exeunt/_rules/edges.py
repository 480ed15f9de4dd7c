"""One actor's ends of its links and monitors (S5, S6).

Each end is changed by its owner alone. A notice takes effect only if the receiver's end is still
there when it is applied, and that is what makes `unlink` and `demonitor` fences.
"""

from __future__ import annotations

from typing import Generic, TypeVar

Peer = TypeVar("Peer")
Watch = TypeVar("Watch")


class Edges(Generic[Peer, Watch]):
    __slots__ = ("_made", "_unlinking", "closed", "links", "watched_by", "watching")

    def __init__(self) -> None:
        # Links are numbered, so that the notice of one cannot pass for that of a later one.
        self.links: dict[Peer, int] = {}
        self.watching: dict[Watch, None] = {}
        self.watched_by: dict[Watch, None] = {}
        self.closed = False
        self._made = 0
        self._unlinking: list[Peer] = []

    def link(self, peer: Peer) -> bool:
        """Add this end of a link, unless the actor is dead. Linking twice makes one link."""
        if self.closed:
            return False
        if peer not in self.links:
            self._made += 1
            self.links[peer] = self._made
        return True

    def accept_link(self, peer: Peer) -> bool:
        """`peer` has linked. If that crossed an unlink, the unlink will undo it there too.

        A link that both made at once stands even on a dead actor, whose notice is still to come.
        """
        if peer in self.links:
            return True
        return not self.closed if peer in self._unlinking else self.link(peer)

    def begin_unlink(self, peer: Peer) -> bool:
        """Remove this end. If there was one, `peer` must be told, and will acknowledge."""
        linked = self.unlink(peer)
        if linked:
            self._unlinking.append(peer)
        return linked

    def end_unlink(self, peer: Peer) -> None:
        if peer in self._unlinking:
            self._unlinking.remove(peer)

    def unlink(self, peer: Peer) -> bool:
        return self.links.pop(peer, None) is not None

    def take_notice(self, peer: Peer, number: int | None) -> bool:
        """Use up the link that had this number when its notice arrived, if it still stands."""
        return self.links.get(peer) == number and self.unlink(peer)

    def monitor(self, watch: Watch) -> bool:
        """Add the watcher's end of a monitor, unless the actor is dead."""
        return self._add(self.watching, watch)

    def demonitor(self, watch: Watch) -> bool:
        """Remove the watcher's end. A monitor's notice does this too, so it fires only once."""
        if watch not in self.watching:
            return False
        del self.watching[watch]
        return True

    def accept_monitor(self, watch: Watch) -> bool:
        """Add the watched end of a monitor, unless the actor is dead."""
        return self._add(self.watched_by, watch)

    def drop_monitor(self, watch: Watch) -> None:
        self.watched_by.pop(watch, None)

    def close(self) -> list[Watch]:
        """The death point. Returns the monitors that this actor had on others."""
        self.closed = True
        watching, self.watching = self.watching, {}
        return list(watching)

    def publish(self) -> tuple[dict[Peer, int], dict[Watch, None]]:
        """Give up the links and monitors that must be told of the death."""
        told = self.links, self.watched_by
        self.links, self.watched_by = {}, {}
        return told

    def _add(self, table: dict[Watch, None], watch: Watch) -> bool:
        if not self.closed:
            table[watch] = None
        return not self.closed
