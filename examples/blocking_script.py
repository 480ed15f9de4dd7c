"""Actors in a program that has threads and no event loop."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from exeunt import Actor, System


class Tally(Actor):
    def __init__(self) -> None:
        self.words: Counter[str] = Counter()

    def count(self, line: str) -> None:
        self.words.update(line.split())

    def top(self, n: int) -> list[tuple[str, int]]:
        return self.words.most_common(n)


if __name__ == "__main__":
    with System() as system:
        tally = system.spawn(Tally.spec()).result()
        with ThreadPoolExecutor(4) as threads:
            for line in ["to be or not to be", "to sleep perchance to dream"] * 100:
                threads.submit(tally.tell, Tally.count, line)
        print(tally.ask(Tally.top, 2).result())
