import asyncio
import json
import os

import pytest
from click.testing import CliRunner

from exeunt._cli import main
from tests.entities.bank import Account, count
from tests.store.stores import execute

ODD = "é'); -- %s ? \\"
ESCAPE = "\x1b[2J\x9b\u202e\n"


@pytest.fixture
def run(store_url):
    async def run(command, *arguments, status=0):
        done = await asyncio.to_thread(
            CliRunner().invoke, main, ["store", command, store_url, *arguments]
        )
        assert done.exit_code == status, done.output or done.exception
        return json.loads(done.stdout) if "--json" in arguments else done.output

    return run


async def test_it_shows_owners_state_reminders_and_messages_and_claims_nothing(
    bank, run, store_url, world
):
    async with bank(kind=ODD) as other:
        await other.get("a").ask(Account.add, 1)
    async with bank() as it:
        await it.get(ODD).ask(Account.do, "remind r 1000 add later")
        await it.get(ODD).ask(Account.add, ESCAPE)
        await it.get("a").send(Account.do, "wait g")
        await world.saw("g")
        claims = execute(store_url, "SELECT * FROM exeunt_streams ORDER BY name")
        rows = {(one["kind"], one["id"]): one for one in await run("ls", "--json")}
        assert rows.keys() == {("Account", "a"), ("Account", ODD), (ODD, "a")}
        assert (rows["Account", ODD]["owner"]["pid"], rows[ODD, "a"]["owner"]) == (
            os.getpid(),
            None,
        )
        assert rows["Account", "a"]["counts"] == {"messages": 1, "reminders": 0, "failed": 0}
        shown = await run("show", ODD, "--json")
        assert shown["state"] == {"lines": [ESCAPE]}
        assert shown["reminders"][0]["arguments"] == {"steps": ["add later"]}
        text = await run("show", ODD) + await run("ls") + await run("show", "Account", "a")
        assert text.replace("\n", "").isprintable() and r"\x9b\u202e" in text
        assert "reminder 'r' at 20" in text and 'do {"steps": ["wait g"]}' in text
        assert "Several kinds have 'a'" in await run("show", "a", status=1)
        assert "has no 'b'" in await run("show", "b", status=1)
        assert "no kind 'X'. It has 'Account'" in await run("ls", "--kind", "X", status=1)
        assert len(await run("ls", "--kind", ODD, "--json")) == 1
        assert "more than these 2" in await run("ls", "--limit", "2")
        assert execute(store_url, "SELECT * FROM exeunt_streams ORDER BY name") == claims
        world.gates["g"].set()


async def test_a_message_that_was_set_aside_can_be_retried_or_dropped(
    bank, run, store_url, world, events
):
    class Moody(Account):
        async def add(self, line: str) -> None:
            await self.save()
            if not world.gates["mended"].is_set():
                raise OSError(ESCAPE)
            super().add(line)

    events.expect_panic(OSError)
    async with bank(Moody) as it:
        for line in "xy":
            await it.get("a").with_key(line).send(Moody.add, line)
        await it.get("a").ask(Account.read)
        first, second = await run("failed", "--json")
        assert (first["id"], first["arguments"], first["error"]) == (
            "a",
            {"line": "x"},
            f"OSError: {ESCAPE}",
        )
        text = await run("failed", "--kind", "Account") + await run("show", "a")
        assert text.replace("\n", "").isprintable() and "raise OSError(ESCAPE)" in text
        world.gates["mended"].set()
        assert "Nothing was changed" in await run("failed", "--drop", "1", "--drop", "9", status=1)
        async with bank(kind="Other") as other:
            await other.get("a").ask(Account.add, 1)
        assert "of that kind" in await run("failed", "--kind", "Other", "--drop", "1", status=1)
        assert await run("failed", "--drop", str(first["number"])) == "Dropped 1.\n"
        assert await run("failed", "--retry", str(second["number"]), "--json") == {"retried": [2]}
        await world.saw("y")
        assert await it.get("a").ask(Account.read) == ["y"] and count(store_url, "failed") == 0


def test_it_makes_no_store(store_url, tmp_path):
    for url, words in ((store_url, "Check the URL"), ("state.db", "Write sqlite")):
        done = CliRunner().invoke(main, ["store", "ls", url])
        assert done.exit_code == 1 and words in done.output
    assert list(tmp_path.iterdir()) == []
