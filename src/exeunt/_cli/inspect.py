"""`exeunt tree`, `exeunt why` and `exeunt top`."""

from __future__ import annotations

import json
import time
from typing import Any

import click

from exeunt._cli.inspector import activity, ask
from exeunt._text import one_line, printable, table

_DEEPEST_INDENT = 40

_pid = click.argument("pid", type=click.IntRange(1))


@click.command()
@_pid
@click.option("--json", "as_json", is_flag=True, help="Print a list of actors, parents first.")
def tree(pid: int, as_json: bool) -> None:
    """Print the actors of a running program, on all its nodes."""
    actors = [actor for answer in ask(pid, ask="tree") for actor in answer["actors"]]
    if as_json:
        click.echo(json.dumps(actors))
        return
    rows = [("ACTOR", "STATE", "PLACEMENT", "MAILBOX", "RESTARTS", "RUNNING"), *map(_row, actors)]
    click.echo(table(rows))


@click.command()
@_pid
@click.argument("name")
def why(pid: int, name: str) -> None:
    """Print the causes of an actor's last exit. NAME is its name, its label or its class."""
    answers = ask(pid, ask="why", name=name[:1000])
    exits = [answer["exit"] for answer in answers if answer["exit"]]
    if not exits:
        alive = any(answer["alive"] for answer in answers)
        what = (
            "is alive, and no exit of it is" if alive else "is not known, or its exit is no longer"
        )
        raise click.ClickException(f"{name!r} {what} in the history.")
    last = max(exits, key=lambda exit: exit["time"])
    click.echo(time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(last["time"])))
    click.echo(one_line(last["why"]).replace(" ← ", "\n  ← "))
    if last["traceback"]:
        click.echo(f"\n{printable(last['traceback'])}")


@click.command()
@_pid
def top(pid: int) -> None:
    """Watch a running program's actors."""
    try:
        from exeunt._cli.live_view import Top
    except ImportError:
        advice = 'Install it, in a clone, with: pip install ".[top]"'
        raise click.ClickException(f"This needs the extra 'top'. {advice}") from None
    ask(pid, ask="top", sort="mailbox", limit=0)
    Top(pid).run()


def _row(actor: dict[str, Any]) -> tuple[str, ...]:
    label = "  " * min(actor["depth"], _DEEPEST_INDENT) + actor["actor"]
    cells = [actor[key] for key in ("state", "placement", "mailbox", "restarts")]
    return tuple(one_line(str(cell)) for cell in (label, *cells, activity(actor)))
