"""The two kinds of agent: a function, and a command."""

from __future__ import annotations

import asyncio
import codecs
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from subprocess import DEVNULL, PIPE
from typing import Any, Literal

from exeunt import Actor
from exeunt.swarm._task import Retryable, SwarmError, Tail, check_wait
from exeunt.swarm._work import Work

_READ_AT_ONCE = 2**16  # bytes; it reads no lines, so no more need be buffered
_LONGEST_ARGUMENT = 120_000  # bytes; Linux takes 131,072
_SHOWN_IN_ERROR = 2000


@dataclass(frozen=True)
class Agent:
    """A function of a `Work`, async or blocking, with options. Its return value is the result.

    Args:
        shutdown_timeout: Seconds from asking it to stop until it is killed.
    """

    function: Callable[[Work], object]
    _: KW_ONLY
    placement: Any = None
    shutdown_timeout: float = 5

    def __post_init__(self) -> None:
        function = self.function
        lazy = inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)
        if lazy or not callable(function):
            raise TypeError(f"{function!r:.200} is not an agent. Give a function or a Command.")
        _check_options(self)

    @property
    def _run(self) -> Callable[[Work], object]:
        return self.function

    def _check(self, text: str, note: str | None) -> None:
        """Raise `SwarmError` if this agent could not be given the task. A function takes any."""


@dataclass(frozen=True)
class Command:
    """A program, never run through a shell. Its standard output is the result.

    Args:
        input: Whether it gets the task on standard input, or as one last argument.
        retry_on: The exit statuses that are retryable. Any but 0 is a failure.
        env: Variables to add to its environment.
        shutdown_timeout: Seconds from SIGTERM to SIGKILL, for it and all its descendants.
    """

    argv: Sequence[str]
    _: KW_ONLY
    input: Literal["stdin", "argument"] = "stdin"
    retry_on: Sequence[int] = ()
    cwd: str | os.PathLike[str] | None = None
    env: Mapping[str, str] | None = field(default=None, repr=False)
    placement: Any = None
    shutdown_timeout: float = 5

    def __post_init__(self) -> None:
        if not (_all_are((str, os.PathLike), self.argv) and self.argv):
            raise TypeError("argv is not a command. Give a list, such as ['my-agent', '--print'].")
        if self.input not in ("stdin", "argument"):
            raise ValueError(f"input={self.input!r} is not known. Give 'stdin' or 'argument'.")
        if not _all_are(int, self.retry_on):
            raise TypeError("retry_on is not a list of exit statuses. Give one, such as [75].")
        env = {} if self.env is None else self.env
        if not (isinstance(env, Mapping) and _all_are(str, [*env, *env.values()])):
            raise TypeError("env is not a table of strings. Give each value as a string.")
        _check_options(self)

    def _check(self, text: str, note: str | None) -> None:
        if self.input == "stdin":
            return
        if text.startswith("-") and self.argv[-1] != "--":
            raise SwarmError("The agent would take a task that begins with '-' for an option.")
        prompt = _prompt(text, note, "")
        if b"\0" in prompt or len(prompt) > _LONGEST_ARGUMENT - 1000:
            raise SwarmError(
                "The agent takes its task as an argument: it is too long, or has a NUL."
            )

    async def _run(self, work: Work) -> str:
        prompt = _prompt(work.task, work.note, work.previous_output)
        argv: list[Any] = list(self.argv)
        if as_argument := self.input == "argument":
            room = _LONGEST_ARGUMENT - len(_prompt(work.task, work.note, " "))
            kept = work.previous_output.encode(errors="replace")[-room:].decode(errors="ignore")
            argv.append(os.fsdecode(_prompt(work.task, work.note, kept.replace("\0", ""))))
        # Released after the process, so that what it prints on SIGTERM is still read.
        readers: list[asyncio.Task[None]] = []
        work.ctx.on_release(lambda: asyncio.gather(*readers))
        options: dict[str, Any] = {"cwd": self.cwd, "env": {**os.environ, **(self.env or {})}}
        options |= {"stdin": DEVNULL if as_argument else PIPE, "stdout": PIPE, "stderr": PIPE}
        try:
            process = await work.ctx.start_process(argv, limit=_READ_AT_ONCE, **options)
        except OSError as error:
            raise CommandFailed(f"It could not be started: {error}") from None
        # Released before the process, which must not be held up as it ends.
        work.ctx.on_release(work._output.drain)
        output, errors = Tail(), Tail()
        readers.append(asyncio.create_task(_read(process.stdout, output, work)))
        readers.append(asyncio.create_task(_read(process.stderr, errors)))
        if process.stdin is not None:
            process.stdin.write(prompt)
            process.stdin.close()
        status = await process.wait()
        await asyncio.wait(readers)
        if status == 0:
            return str(output)
        how = f"exited with status {status}" if status > 0 else f"was ended by signal {-status}"
        failure = Retryable if status in self.retry_on else CommandFailed
        said = str(errors).strip() or str(output).strip()
        raise failure(f"It {how}. {said[-_SHOWN_IN_ERROR:]}".strip())


class CommandFailed(Exception):
    pass


def _prompt(text: str, note: str | None, output: str) -> bytes:
    if note:
        text += f"\n\nA note from the handoff:\n{note}"
    if output:
        text += f"\n\nThe output so far:\n{output}"
    return text.encode(errors="replace")


async def _read(stream: asyncio.StreamReader | None, tail: Tail, work: Work | None = None) -> None:
    assert stream is not None
    decoder, data = codecs.getincrementaldecoder("utf-8")("replace"), b"?"
    while data:
        data = await stream.read(_READ_AT_ONCE)
        if text := decoder.decode(data, final=not data):
            tail.add(text)
            if work is not None:
                work.emit(text)
                await work._output.wait_for_room()


def _all_are(kind: Any, items: object) -> bool:
    return isinstance(items, (list, tuple)) and all(isinstance(item, kind) for item in items)


def _check_options(agent: Agent | Command) -> None:
    check_wait("shutdown_timeout", agent.shutdown_timeout, least=0.001)
    Actor.spec().options(placement=agent.placement)
