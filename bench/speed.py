"""Operations per CPU-second, as multiples of a hand-written actor measured in the same run."""

import importlib
import importlib.util
import json
import sys
from statistics import median

from bench.measure import bytes_kept, cpu_seconds, in_fresh_process, print_table

ROUNDS = 15
PEER_ROUNDS = 3
YARDSTICK = "handwritten"
PEERS = ["pykka", "xoscar", "casty"]
IDLE_ACTORS = 20_000

# Its title, its number of operations, and Exeunt's target.
WORKLOADS = {
    "ask_plain": ("ask, plain", 30_000, 4),
    "ask_async": ("ask, async", 20_000, 0.7),
    "tell": ("tell", 100_000, 0.9),
    "ring": ("ring of 1,000", 30_000, 4),
    "spawn": ("spawn + ask + stop", 5_000, 1),
}


def measure(contender: str) -> list[str]:
    """Each round is the contender and then the yardstick, so that both meet the same noise."""
    modules = [importlib.import_module(f"bench.contenders.{c}") for c in (contender, YARDSTICK)]
    cells = []
    for name, (_, count, _) in WORKLOADS.items():
        if not hasattr(modules[0], name):
            cells.append("-")
            continue
        rounds = [
            [count / cpu_seconds(getattr(module, name)(count)) for module in modules]
            for _ in range(1 + (PEER_ROUNDS if contender in PEERS else ROUNDS))
        ][1:]  # the first lets the interpreter specialise
        ratio, rate = median(a / b for a, b in rounds), median(a for a, _ in rounds)
        cells.append(f"{ratio:.2f} ({rate / 1000:,.0f}k/s)")
    return cells


def idle_size(contender: str) -> str:
    workload = importlib.import_module(f"bench.contenders.{contender}").idle
    return f"{bytes_kept(workload(IDLE_ACTORS)) / IDLE_ACTORS:,.0f} B"


def main(peers: list[str]) -> None:
    contenders = [YARDSTICK, "exeunt", *filter(importlib.util.find_spec, peers)]
    rows = [
        [c, *in_fresh_process("bench.speed", c), "-" if c in peers else idle_size(c)]
        for c in contenders
    ]
    rows.insert(2, ["exeunt's target", *(str(row[2]) for row in WORKLOADS.values()), "under 1 KB"])
    print(f"Python {sys.version.split()[0]}, median of {ROUNDS} rounds ({PEER_ROUNDS} for peers)\n")
    print_table(["", *(row[0] for row in WORKLOADS.values()), "idle actor"], rows)


if __name__ == "__main__":
    match sys.argv[1:]:
        case []:
            main(PEERS)
        case ["--no-peers"]:
            main([])
        case [contender]:
            print(json.dumps(measure(contender)))
