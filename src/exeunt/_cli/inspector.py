"""The client of a running program's inspection server."""

from __future__ import annotations

import json
import socket
from typing import Any

import click

from exeunt._runtime.inspection import folder
from exeunt._text import one_line

_TIMEOUT = 15


def ask(pid: int, **request: object) -> list[dict[str, Any]]:
    """Send a request to each system in process `pid`, and return their answers."""
    answers = []
    try:
        for path in sorted(folder().glob(f"{pid}-*.sock")):
            with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as lines:
                connection.settimeout(_TIMEOUT)
                try:
                    connection.connect(str(path))
                except (ConnectionRefusedError, FileNotFoundError):
                    continue  # its process was killed
                connection.sendall(
                    f"{json.dumps(request, ensure_ascii=False)}\n".encode(errors="replace")
                )
                answers.append(json.loads(lines.readline()))
    except TimeoutError:
        why = "It may be suspended, or in C code that holds the GIL."
        raise click.ClickException(f"Process {pid} did not answer in {_TIMEOUT} s. {why}") from None
    except (OSError, ValueError) as error:
        raise click.ClickException(f"Process {pid} cannot be inspected: {error}") from None
    if not answers:
        raise click.ClickException(
            f"No process {pid} of yours can be inspected. "
            "Start it with `exeunt run`, or give it System(inspect=True)."
        )
    for answer in answers:
        if "error" in answer:
            raise click.ClickException(one_line(answer["error"]))
    return answers


def activity(actor: dict[str, Any]) -> str:
    """Its turn, and then its concurrent calls. A program on an older release reports none."""
    doing = [f"{name}() x {count}" for name, count in (actor.get("calls") or {}).items()]
    if actor["turn"] is not None:
        turn = actor["turn"] + "()" * actor["turn"].isidentifier()
        blocking = f", blocking at {actor['line']}" if actor["line"] else ""
        doing.insert(0, f"{turn} for {actor['seconds']:.1f} s{blocking}")
    return ", ".join(doing)
