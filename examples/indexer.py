"""A supervised pool indexes the definitions in a folder of Python files.

    python examples/indexer.py [FOLDER]      # by default, the standard library

The workers are processes, and catch nothing. One that meets a broken file crashes, some are killed
in mid-file on purpose, and one hangs in a loop until its turn_timeout. The pool replaces them, and
the caller learns from each failed request what to do.
"""

import ast
import asyncio
import logging
import sys
import sysconfig
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import click

from exeunt import Actor, ActorStopped, Killed, OnProcess, Panic, Pool, Ref, Supervisor, System
from exeunt.events import ActorExited, Event

WORKERS = 4
MISHAPS = ["hang", *["kill"] * 5]
SKIPPED_FOLDERS = {"site-packages", "test", "__pycache__", ".venv", ".git"}
BROKEN_FILES = {
    "unclosed.py": b"def half(:\n",
    "python2.py": b"print 'hello'\n",
    "latin1.py": b"name = '\xe9'\n",
}

Definitions = list[tuple[int, str]]


def definitions(source: bytes, path: Path) -> Definitions:
    kinds = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
    nodes = ast.walk(ast.parse(source, path.name))
    return sorted((node.lineno, node.name) for node in nodes if isinstance(node, kinds))


class Parser(Actor):
    ask_timeout = 60

    def on_start(self) -> None:
        warnings.simplefilter("ignore")  # about the files being parsed

    async def parse(self, path: Path, mishap: str | None) -> Definitions:
        source = path.read_bytes()
        if mishap == "kill":
            await self.ctx.system.address("saboteur", Saboteur).ask(Saboteur.strike, self.ctx.ref)
        while mishap == "hang":
            pass
        return definitions(source, path)


class Saboteur(Actor):
    def strike(self, victim: Ref[Parser]) -> None:
        victim.kill()


async def index_with_actors(
    paths: list[Path], advance: Callable[[int], None]
) -> tuple[dict[Path, Definitions], list[str]]:
    """The index, and a report of how it was made."""
    index: dict[Path, Definitions] = {}
    failures: list[str] = []
    exits: list[ActorExited] = []
    mishaps = dict(zip(paths[:: max(1, len(paths) // len(MISHAPS))], MISHAPS, strict=False))

    def note_exit(event: Event) -> None:
        if isinstance(event, ActorExited) and event.reason.is_abnormal:
            exits.append(event)

    async def index_files(files: Iterator[Path]) -> None:
        for path in files:
            while path not in index:
                try:
                    index[path] = await parsers.ask(Parser.parse, path, mishaps.pop(path, None))
                except ActorStopped as error:
                    if isinstance(error.reason, Panic):  # the file is at fault
                        failures.append(f"  {path.name!r}: {error.reason.type_name}")
                        break
                    if error.reason != Killed():  # or else the worker was unlucky: try again
                        raise
            advance(1)

    async with System() as system:
        system.subscribe(note_exit)
        worker = Parser.spec().options(placement=OnProcess(), turn_timeout=3, shutdown_timeout=1)
        pool = Pool.spec(worker, size=WORKERS, max_restarts=None)
        tree = Supervisor.spec(
            Saboteur.spec().options(name="saboteur"), pool.options(name="parsers")
        )
        await system.spawn(tree.options(name="indexer"))
        parsers = system.address("parsers", Parser)
        files = iter(paths)
        await asyncio.gather(*(index_files(files) for _ in range(2 * WORKERS)))
        snapshot = system.snapshot()

    ends = Counter(type(event.reason) for event in exits)
    return index, [
        f"\nThe tree:\n{snapshot}",
        f"\nWhy actors ended ({ends[Panic]} panics, {ends[Killed]} kills):",
        *(f"  {event.ref.explain()}" for event in exits),
        f"\nFiles that could not be indexed ({len(failures)}):",
        *sorted(failures),
    ]


def index_in_sequence(paths: list[Path]) -> dict[Path, Definitions]:
    index = {}
    for path in paths:
        try:
            index[path] = definitions(path.read_bytes(), path)
        except Exception:
            continue
    return index


@click.command()
@click.argument(
    "folder",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    default=sysconfig.get_path("stdlib"),
)
def main(folder: Path) -> None:
    """Index the functions and classes in FOLDER, through crashes and kills."""
    logging.disable()  # the report at the end tells of every exit
    warnings.simplefilter("ignore")  # about the files being parsed
    found = sorted(folder.rglob("*.py"))
    paths = [path for path in found if not SKIPPED_FOLDERS & set(path.relative_to(folder).parts)]
    with tempfile.TemporaryDirectory() as scratch:
        for number, (name, source) in enumerate(BROKEN_FILES.items(), 1):
            Path(scratch, name).write_bytes(source)
            paths.insert(len(paths) * number // 4, Path(scratch, name))
        with click.progressbar(length=len(paths), label="Indexing", show_pos=True) as bar:
            index, report = asyncio.run(index_with_actors(paths, bar.update))
        click.echo("\n".join(report))
        if index != index_in_sequence(paths):
            sys.exit("\nThe index differs from a sequential one.")
    count = sum(map(len, index.values()))
    click.echo(
        f"\n{count:,} definitions in {len(index):,} files. The index equals a sequential one."
    )


if __name__ == "__main__":
    main()
