"""A batch with a progress bar (`pip install tqdm`), in which one input hangs in C code."""

import re
from concurrent.futures import as_completed

from tqdm import tqdm

from exeunt.futures import Executor, TaskTimeout


def is_words(line: str) -> bool:
    return re.fullmatch(r"(\w+\s?)*", line) is not None  # exponential on a near miss


def main() -> None:
    lines = [f"line number {number}" for number in range(199)]
    lines.insert(100, "a" * 60 + "!")
    checked = 0
    with Executor(timeout=2) as executor:
        inputs = {executor.submit(is_words, line): line for line in lines}
        for future in tqdm(as_completed(inputs), total=len(inputs)):
            try:
                checked += future.result()
            except TaskTimeout as error:
                tqdm.write(f"skipped {inputs[future]!r}: {error}")
    print(f"{checked} of {len(lines)} lines checked")


if __name__ == "__main__":
    main()
