"""python -m bench.pictures: draws the chart of docs/benchmarks.md, and a picture of `top`."""

import asyncio
import logging
import os
import re
from contextlib import suppress
from pathlib import Path

from exeunt import Actor, ActorStopped, OnProcess, OnThread, Pool, Supervisor, System
from exeunt._cli.live_view import Top

DOCS = Path(__file__).parents[1] / "docs"
COLOURS = {
    "compiled": "#2563eb",
    "interpreted": "#93c5fd",
    "handwritten": "#94a3b8",
    "pykka": "#f59e0b",
    "xoscar": "#10b981",
}
LEFT, UNIT, BAR = 150, 40, 13


def chart() -> str:
    lines = (DOCS / "benchmarks.md").read_text(encoding="utf-8").splitlines()
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]
    titles = next(row for row in rows if "idle actor" in row)[1:-1]
    figures = {row[0]: row[1:-1] for row in reversed(rows) if row[0] in COLOURS}  # the first table
    parts, y = [], 44
    for index, (name, colour) in enumerate(COLOURS.items()):
        x = LEFT + index * 120
        parts.append(f'<path d="M{x} 14h11v11h-11z" fill="{colour}"/>')
        parts.append(f'<text x="{x + 16}" y="24">{name}</text>')
    for column, title in enumerate(titles):
        parts.append(f'<text x="{LEFT - 10}" y="{y + 30}" text-anchor="end">{title}</text>')
        for name, colour in COLOURS.items():
            if (figure := figures[name][column].split()[0]) != "-":
                width = round(float(figure) * UNIT)
                parts.append(f'<path d="M{LEFT} {y}h{width}v{BAR - 1}h-{width}z" fill="{colour}"/>')
                parts.append(f'<text x="{LEFT + width + 5}" y="{y + 10}">{figure}</text>')
                y += BAR
        y += BAR
    size = f'viewBox="0 0 760 {y}" font-family="sans-serif" font-size="12"'
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size}><path d="M0 0h760v{y}H0z" fill="#fff"/>'
    )
    return "\n".join([opening, *parts, "</svg>\n"])


class Worker(Actor):
    ask_timeout = None

    async def checkout(self) -> None:
        await self.ctx.system.address("db", Worker).ask(Worker.migrate)

    async def migrate(self) -> None:
        await asyncio.sleep(60)

    def fetch(self) -> None:
        raise ConnectionResetError("the feed hung up")


async def screenshot() -> str:
    worker = Worker.spec().options(shutdown_timeout=0)
    places = {"db": OnProcess(), "cache": OnThread(), "feed": None, "api": None}
    children = [worker.options(name=name, placement=place) for name, place in places.items()]
    tree = Supervisor.spec(*children, Pool.spec(worker, size=2).options(name="indexers"))
    async with System(inspect=True) as system:
        await system.spawn(tree.options(name="app"))
        for _ in range(2):
            with suppress(ActorStopped):
                await system.address("feed", Worker).ask(Worker.fetch)
        for _ in range(13):
            system.address("api", Worker).tell(Worker.checkout)
        async with (app := Top(os.getpid())).run_test(size=(110, 24)) as pilot:
            await pilot.press("m")
            await pilot.pause(2.5)
            picture = app.export_screenshot(title="exeunt top")
    return re.sub(r"@font-face \{.*?\}", "", picture, flags=re.DOTALL)  # which name a web host


if __name__ == "__main__":
    logging.disable()
    (DOCS / "speed.svg").write_text(chart(), encoding="utf-8")
    (DOCS / "top.svg").write_text(asyncio.run(screenshot()), encoding="utf-8")
