"""python -m verification [--deep] [model | rules]"""

import os
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import click

from verification import bounds, faults, tlc
from verification.rules import search
from verification.verdict import Verdict

# A title, the property that must be violated if any, and the exploration.
Check = tuple[str, str | None, Callable[[], Verdict]]


def checks(parts: tuple[str, ...], deep: bool) -> Iterator[Check]:
    explorers = {"model": tlc.check, "rules": search.check}
    for name, bound in (bounds.DEEP if deep else bounds.QUICK).items():
        for part in parts:
            yield f"{part}, {name}", None, partial(explorers[part], bound)
    if "model" in parts:
        for name, (broken, bound) in faults.IN_THE_MODEL.items():
            yield f"model with {name}", broken, partial(tlc.check, bound, name, broken)
    if "rules" in parts:
        for name, (broken, bound, change) in faults.IN_THE_RULES.items():
            yield f"rules with {name}", broken, partial(search.check, bound, change, broken)


def run(check: Check) -> tuple[bool, str]:
    title, expected, explore = check
    began = time.monotonic()
    verdict = explore()
    good = verdict.violated == expected
    found = f"violates {verdict.violated}" if verdict.violated else "holds"
    took = f"{verdict.states:,} states, {time.monotonic() - began:.0f} s"
    line = f"{'ok  ' if good else 'FAIL'} {title}: {found} ({took})"
    return good, line if good else f"{line}\n{verdict.counterexample}"


@click.command()
@click.option("--deep", is_flag=True, help="Use the larger bounds.")
@click.argument("parts", nargs=-1, type=click.Choice(["model", "rules"]))
def main(deep: bool, parts: tuple[str, ...]) -> None:
    """Check the TLA+ model, the real rules, and the faults that are planted in each."""
    parts = parts or ("model", "rules")
    if "model" in parts:
        tlc.find_jar()
    failures = 0
    with ProcessPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
        for good, line in pool.map(run, checks(parts, deep)):
            print(line, flush=True)
            failures += not good
    sys.exit(f"{failures} checks failed." if failures else 0)


if __name__ == "__main__":
    main()
