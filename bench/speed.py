"""Operations per CPU-second, as multiples of a hand-written actor measured in the same run."""

import importlib
import importlib.util
import json
import sys
from statistics import median

from bench.measure import bytes_kept, cpu_seconds, in_fresh_process, print_table

ROUNDS = 7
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


def measure(contender: str) -> dict[str, float]:
    module = importlib.import_module(f"bench.contenders.{contender}")
    rates = {}
    for name, (_, count, _) in WORKLOADS.items():
        if workload := getattr(module, name, None):
            cpu_seconds(workload(count // 10))  # lets the interpreter specialise
            rates[name] = count / cpu_seconds(workload(count))
    return rates


def idle_size(contender: str) -> str:
    workload = importlib.import_module(f"bench.contenders.{contender}").idle
    return f"{bytes_kept(workload(IDLE_ACTORS)) / IDLE_ACTORS:,.0f} B"


def main(peers: list[str]) -> None:
    contenders = [YARDSTICK, "exeunt", *filter(importlib.util.find_spec, peers)]
    rounds = [{c: in_fresh_process("bench.speed", c) for c in contenders} for _ in range(ROUNDS)]

    def cell(contender: str, name: str) -> str:
        if name not in rounds[0][contender]:
            return "-"
        rate = median(one[contender][name] for one in rounds)
        ratio = median(one[contender][name] / one[YARDSTICK][name] for one in rounds)
        return f"{ratio:.2f} ({rate / 1000:,.0f}k/s)"

    rows = [
        [c, *(cell(c, name) for name in WORKLOADS), "-" if c in peers else idle_size(c)]
        for c in contenders
    ]
    rows.insert(2, ["exeunt's target", *(str(row[2]) for row in WORKLOADS.values()), "under 1 KB"])
    print(f"Python {sys.version.split()[0]}, stock asyncio, median of {ROUNDS} rounds\n")
    print_table(["", *(row[0] for row in WORKLOADS.values()), "idle actor"], rows)


if __name__ == "__main__":
    match sys.argv[1:]:
        case []:
            main(PEERS)
        case ["--no-peers"]:
            main([])
        case [contender]:
            print(json.dumps(measure(contender)))
