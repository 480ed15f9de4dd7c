"""`exeunt store`."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click

from exeunt._engine.survey import Operator, Record, Survey
from exeunt._text import one_line, printable, table
from exeunt.store import Store, StoreError

T = TypeVar("T")

_url = click.argument("url")
_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_kind = click.option("--kind", help="Only this kind.")
_NUMBER = click.IntRange(1, 2**63 - 1)


@click.group()
def store() -> None:
    """Look into a store, such as sqlite:///state.db, without claiming anything."""


@store.command()
@_url
@_kind
@click.option("--limit", type=_NUMBER, default=1000, show_default=True, help="The most to list.")
@_json
def ls(url: str, kind: str | None, limit: int, as_json: bool) -> None:
    """List kinds and ids, with their owners and what is waiting for them."""
    rows = _survey(url, lambda it: it.listing(_stored_kind(it, kind), min(limit + 1, 2**62)))
    if as_json:
        click.echo(json.dumps(rows[:limit], indent=2))
    else:
        header = ("KIND", "ID", "OWNER", "UPDATED", "MESSAGES", "REMINDERS", "FAILED")
        cells = [
            (one["kind"], one["id"], _owner(one), one["updated"] or "-", *one["counts"].values())
            for one in rows[:limit]
        ]
        _print_table(header, cells, "The store is empty.")
    if len(rows) > limit:
        click.echo(f"There are more than these {limit:,}. Raise --limit, or give --kind.", err=True)


@store.command()
@_url
@click.argument("names", nargs=-1, required=True, metavar="[KIND] ID")
@_kind
@_json
def show(url: str, names: tuple[str, ...], kind: str | None, as_json: bool) -> None:
    """Print one id's owner, state, reminders and messages."""
    if len(names) > 2:
        raise click.UsageError("Give an id, or a kind and an id. Quote one that has spaces.")
    kind, id = (kind, *names)[-2:]
    assert id is not None

    def find(survey: Survey) -> list[Record]:
        stored = _stored_kind(survey, kind)
        kinds = survey.kinds().values() if stored is None else [stored]
        return [one for kind in kinds if (one := survey.details(kind, id)) is not None]

    found = _survey(url, find) if id.isprintable() else []
    if not found:
        raise click.ClickException(f"The store has no {id!r}. `exeunt store ls` lists its ids.")
    if len(found) > 1:
        kinds = ", ".join(sorted(repr(one["kind"]) for one in found))
        raise click.ClickException(f"Several kinds have {id!r}: {kinds}. Give one with --kind.")
    click.echo(json.dumps(found[0], indent=2) if as_json else _details(found[0]))


@store.command()
@_url
@_kind
@click.option("--retry", type=_NUMBER, multiple=True, help="Put that one back in its inbox.")
@click.option("--drop", type=_NUMBER, multiple=True, help="Delete that one.")
@_json
def failed(
    url: str, kind: str | None, retry: tuple[int, ...], drop: tuple[int, ...], as_json: bool
) -> None:
    """List the messages that were set aside, or retry or drop some by their numbers."""
    if retry and drop:
        raise click.UsageError("Give --retry or --drop, and not both.")
    if numbers := sorted({*retry, *drop}):
        _survey(
            url,
            lambda it: it.resolve(numbers, _stored_kind(it, kind), retry=bool(retry)),
            sends=True,
        )
        done = "retried" if retry else "dropped"
        text = f"{done.title()} {', '.join(map(str, numbers))}."
        click.echo(json.dumps({done: numbers}) if as_json else text)
        return
    rows = _survey(url, lambda it: it.failed(kind and "kind", _stored_kind(it, kind)))
    if as_json:
        click.echo(json.dumps(rows, indent=2))
        return
    cells = [
        (one["number"], one["kind"], one["id"], one["failed"], _call(one, 60), one["error"][:200])
        for one in rows
    ]
    _print_table(("NUMBER", "KIND", "ID", "FAILED", "CALL", "ERROR"), cells, "None is set aside.")


def _survey(url: str, look: Callable[[Survey], T], *, sends: bool = False) -> T:
    async def run() -> T:
        opened = Store(url)
        opened._database.may_upgrade = False  # which would lock out the program that uses it
        opened._addressee = Operator() if sends else None
        async with opened:
            found: T = await opened._writer.submit("read", None, lambda: look(Survey(opened)))
            return found

    try:
        return asyncio.run(run())
    except (StoreError, ValueError, ImportError) as error:
        raise click.ClickException(one_line(str(error))) from None


def _stored_kind(survey: Survey, kind: str | None) -> str | None:
    if kind is not None and kind not in (kinds := survey.kinds()):
        known = ", ".join(map(repr, sorted(kinds))) or "none"
        raise ValueError(f"The store has no kind {kind!r}. It has {known}.")
    return None if kind is None else kinds[kind]


def _details(one: Record) -> str:
    lines = [f"{one['kind']} {one['id']!r}", f"owner: {_owner(one)}"]
    if one["version"] is not None:
        lines.append(f"state, version {one['version']}, updated {one['updated']}:")
        state = json.dumps(one["state"], indent=2, ensure_ascii=False)
        lines += [f"  {line}" for line in state.split("\n")]
    lines += [f"reminder {r['name']!r} at {r['due']}: {_call(r)}" for r in one["reminders"]]
    lines += [f"{m['mode']} of {m['sent']}: {_call(m)}" for m in one["messages"]]
    if more := one["counts"]["messages"] - len(one["messages"]):
        lines.append(f"and {more:,} more messages")
    for failure in one["failed"]:
        lines.append(f"set aside as {failure['number']} at {failure['failed']}: {_call(failure)}")
        why = printable(failure["traceback"] or failure["error"])
        lines += [f"  {line}" for line in why.split("\n")]
    return "\n".join(map(one_line, lines))


def _owner(one: Record) -> str:
    if one["owner"] is None:
        return "-"
    return "yes" if one["owner"]["pid"] is None else "{host}:{pid}".format_map(one["owner"])


def _call(one: Record, longest: int = 1000) -> str:
    arguments = json.dumps(one["arguments"], ensure_ascii=False)
    return f"{one['method']} {arguments[:longest]}{'...' * (len(arguments) > longest)}"


def _print_table(header: Sequence[str], rows: Sequence[Sequence[Any]], if_empty: str) -> None:
    cells = [[one_line(str(cell)) for cell in row] for row in (header, *rows)]
    click.echo(table(cells) if rows else if_empty)
