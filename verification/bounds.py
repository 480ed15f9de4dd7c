"""How far the model and the real rules are explored. Both use these."""

from dataclasses import dataclass

TRAPS = ("false", "true", "orderly")
GENTLE = ("ask", "stop", "drain", "panic", "tell", "signal", "link", "monitor", "shutdown")
ALL = (*GENTLE, "kill", "teardown")
ENDINGS = ("ask", "stop", "drain", "panic", "kill", "shutdown", "teardown")
EDGES = ("tell", "link", "monitor", "panic", "kill")


@dataclass(frozen=True)
class Bound:
    """Every behaviour with up to `budget` moves of these kinds. Lifecycle.tla has the terms."""

    budget: int
    moves: tuple[str, ...]
    traps: tuple[str, ...] = TRAPS
    warm: bool = True
    kill_on_timeout: bool = True


QUICK = {
    "one move": Bound(1, ALL),
    "endings": Bound(2, ENDINGS, ("orderly",)),
    "edges": Bound(2, EDGES, ("false",)),
    "starting": Bound(2, ALL, ("orderly",), warm=False),
    "link races": Bound(3, ("link", "panic"), ("true",)),
    "no kill": Bound(2, ("stop", "monitor", "shutdown"), warm=False, kill_on_timeout=False),
    "no kill, linked": Bound(2, ("link", "panic"), ("true",), kill_on_timeout=False),
}

DEEP = {
    "two moves": Bound(2, ALL),
    "starting": Bound(2, ALL, warm=False),
    "link races": Bound(4, ("link", "panic"), ("true",)),
    "no kill": Bound(2, GENTLE, ("orderly",), warm=False, kill_on_timeout=False),
}
