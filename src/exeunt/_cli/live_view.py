"""The screen of `exeunt top`. The program's strings go into `Text`, so none is read as markup."""

from __future__ import annotations

import asyncio
import time
from collections import Counter
from contextlib import suppress
from typing import Any, ClassVar

import click
from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import BindingType
from textual.containers import Horizontal, VerticalScroll
from textual.widgets import DataTable, Footer, Input, Static

from exeunt._cli.inspector import activity, ask
from exeunt._text import one_line, printable

ROWS = 200

_COLUMNS = {
    "actor": "Actor",
    "state": "State",
    "placement": "Placement",
    "mailbox": "Mailbox",
    "restarts": "Restarts",
    "seconds": "Running",
}
_PAUSE_FACTOR = 5  # wait this many times as long as an answer took, to spare the program


class Top(App[None]):
    ENABLE_COMMAND_PALETTE = False
    AUTO_FOCUS = "DataTable"
    CSS = """
    #summary { height: 1; background: $primary; padding: 0 1; }
    DataTable { height: 3fr; }
    Horizontal { height: 2fr; }
    VerticalScroll { border: round $primary; }
    Input { display: none; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        ("a", "sort('actor')", "By actor"),
        ("s", "sort('state')", "State"),
        ("p", "sort('placement')", "Placement"),
        ("m", "sort('mailbox')", "Mailbox"),
        ("r", "sort('restarts')", "Restarts"),
        ("t", "sort('seconds')", "Time"),
        ("slash", "find", "Find"),
        ("q", "quit", "Quit"),
    ]

    def __init__(self, pid: int) -> None:
        super().__init__()
        self._pid = pid
        self._sort, self._match = "seconds", ""
        self._chosen: str | None = None
        self._stale = asyncio.Event()

    def compose(self) -> ComposeResult:
        yield Static(id="summary")
        yield Input(placeholder="Part of an actor's name")
        yield DataTable(cursor_type="row")
        with Horizontal():
            for id, title in (("chosen", "Selected actor"), ("exits", "Recent exits")):
                with VerticalScroll() as pane:
                    pane.border_title = title
                    yield Static(id=id)
        yield Footer()

    def on_mount(self) -> None:
        for key, title in _COLUMNS.items():
            self.query_one(DataTable).add_column(title, key=key)
        self.run_worker(self._keep_fresh())

    def action_sort(self, key: str) -> None:
        self._sort, self._chosen = key, None
        self._stale.set()

    def action_find(self) -> None:
        self.query_one(Input).display = True
        self.query_one(Input).focus()

    def on_input_submitted(self, event: Input.Submitted) -> None:
        self._match, self._chosen = event.value[:200], None
        event.input.display = bool(event.value)
        self.query_one(DataTable).focus()
        self._stale.set()

    def on_data_table_header_selected(self, event: DataTable.HeaderSelected) -> None:
        self.action_sort(str(event.column_key.value))

    def on_data_table_row_highlighted(self, event: DataTable.RowHighlighted) -> None:
        if event.row_key.value != self._chosen:
            self._chosen = event.row_key.value
            self._stale.set()

    async def _keep_fresh(self) -> None:
        while True:
            self._stale.clear()
            began = time.monotonic()
            request = {"sort": self._sort, "match": self._match, "chosen": self._chosen}
            try:
                answers = await asyncio.to_thread(ask, self._pid, ask="top", limit=ROWS, **request)
            except click.ClickException as error:
                self._show("summary", error.message)
            else:
                if (self._sort, self._match) == (request["sort"], request["match"]):
                    self._draw(answers)
            with suppress(TimeoutError):
                await asyncio.wait_for(
                    self._stale.wait(), max(1, _PAUSE_FACTOR * (time.monotonic() - began))
                )

    def _draw(self, answers: list[dict[str, Any]]) -> None:
        states = sum((Counter(answer["states"]) for answer in answers), Counter[str]())
        actors = [actor for answer in answers for actor in answer["actors"]]
        counts = ", ".join(f"{count:,} {state}" for state, count in states.most_common())
        shown = f"{len(actors):,} shown, by {_COLUMNS[self._sort].lower()}"
        self._show("summary", f"Process {self._pid}: {counts or 'no actors'}. {shown}.")
        self._fill_table(actors)
        chosen = next((answer["chosen"] for answer in answers if answer["chosen"]), None)
        self._show("chosen", _describe(chosen) if chosen else "")
        exits = sorted((e for answer in answers for e in answer["exits"]), key=lambda e: -e["time"])
        lines = (f"{time.strftime('%X', time.localtime(e['time']))} {e['why']}" for e in exits)
        self._show("exits", "\n".join(map(one_line, lines)))

    def _fill_table(self, actors: list[dict[str, Any]]) -> None:
        """Redraw the rows, and keep the cursor on its actor wherever that has moved."""
        table: DataTable[Text] = self.query_one(DataTable)
        ids, scrolled = [actor["id"] for actor in actors], table.scroll_y
        with table.prevent(DataTable.RowHighlighted):
            table.clear()
            for actor in actors:
                cells = [*(str(actor[key]) for key in list(_COLUMNS)[:-1]), activity(actor)]
                table.add_row(*(Text(one_line(cell)) for cell in cells), key=actor["id"])
            if self._chosen in ids:
                table.scroll_y = table.scroll_target_y = scrolled
                table.move_cursor(row=ids.index(self._chosen), scroll=False)
            elif ids:
                self._chosen = ids[0]
                self._stale.set()

    def _show(self, id: str, text: str) -> None:
        self.query_one(f"#{id}", Static).update(Text(printable(text)))


def _describe(actor: dict[str, Any]) -> str:
    lines = [one_line(f"{actor['actor']}: {activity(actor) or 'idle'}")]
    if actor["waiting_on"]:
        lines.append(one_line(f"Waiting on {actor['waiting_on']}"))
    return "\n".join([*lines, actor["stack"] or ""])
