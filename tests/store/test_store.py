import asyncio
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from exeunt.store import AlreadyOwned, Fenced, Store, StoreError, _sqlite
from tests import postgres

pytestmark = pytest.mark.usefixtures("actor_loop")


def execute(url, sql):
    if url.startswith("postgres"):
        return postgres.execute(url, sql)
    with closing(sqlite3.connect(url.removeprefix("sqlite:///"), isolation_level=None)) as db:
        return db.execute(sql).fetchall()


async def claimed(store, name="it", **options):
    await (stream := store.stream(name, "test")).claim(**options)
    return stream


async def test_what_is_written_is_read_back_whatever_its_text(store_url):
    name, odd = "'); DROP TABLE exeunt_records; -- %s ?", {"text": "\0\ud800é%s?"}
    async with Store(store_url) as store:
        stream = await claimed(store, name)
        writes = [stream.write(record=(n, odd), key=f"k{n}", put={"a": n}) for n in range(300)]
        writes += [
            stream.write(checkpoint=(298, "here"), delete=["a"]),
            stream.write(put={name: 1}),
        ]
        await asyncio.gather(*writes)
    async with Store(store_url) as store:
        stream = store.stream(name, "test")
        assert await stream.read() == ("here", {298: odd, 299: odd})
        assert await stream.read(1) == (None, {0: odd, 1: odd})
        assert (await stream.find("k7"), await stream.find("no")) == (7, None)
        assert (await stream.items(), await store.names("test")) == ({name: 1}, [name])


async def test_stores_that_open_together_agree_on_one_owner(store_url):
    async def contend():
        async with Store(store_url) as store:
            [outcome] = await asyncio.gather(claimed(store), return_exceptions=True)
            await together.wait()
        return type(outcome).__name__

    together = asyncio.Barrier(4)
    outcomes = await asyncio.gather(*(contend() for _ in range(4)))
    assert sorted(outcomes) == ["AlreadyOwned"] * 3 + ["Stream"]


async def test_a_stale_owner_is_fenced_off_and_spoils_no_one_elses_write(store_url):
    async with Store(store_url) as first, Store(store_url) as second:
        stale, other = await claimed(first), await claimed(first, "other")
        for store in (first, second):
            with pytest.raises(AlreadyOwned, match="take_over"):
                await claimed(store)
        heir = await claimed(second, take_over=True)
        refused, accepted = stale.write(record=(0, "stale")), other.write(record=(0, 0))
        with pytest.raises(Fenced):
            await refused
        await accepted
        await stale.release()
        await heir.write(record=(0, "heir"))
        await heir.release()
        assert await (await claimed(first)).read() == (None, {0: "heir"})


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("UPDATE exeunt_records SET data = '6' WHERE number = 1", "damaged: 1 of 'it' has changed"),
        ("DELETE FROM exeunt_records WHERE number = 1", "damaged: 'it' lacks a record"),
        ("UPDATE exeunt_format SET version = 2", "format 2.*Upgrade"),
    ],
)
async def test_damage_or_a_newer_format_is_an_error(store_url, change, words):
    async with Store(store_url) as store:
        stream = await claimed(store)
        await asyncio.gather(*(stream.write(record=(n, 5)) for n in range(3)))
    execute(store_url, change)
    with pytest.raises(StoreError, match=words):
        async with Store(store_url) as store:
            await store.stream("it", "test").read()


async def test_a_file_that_is_no_database_is_left_as_it_is(tmp_path):
    (path := tmp_path / "notes.db").write_text("my notes " * 100)
    for url, words in ((path, "is damaged"), (tmp_path / "no" / "x.db", "its folder exists")):
        with pytest.raises(StoreError, match=words):
            await Store(f"sqlite:///{url}").__aenter__()
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "my notes " * 100


async def test_a_locked_file_is_an_error_and_later_writes_cannot_pass_it(tmp_path, monkeypatch):
    monkeypatch.setattr(_sqlite, "_PATIENCE", 0.05)
    async with Store(f"sqlite:///{tmp_path}/s.db") as store:
        stream = await claimed(store)
        with closing(sqlite3.connect(tmp_path / "s.db", isolation_level=None)) as other:
            assert other.execute("PRAGMA journal_mode").fetchall() == [("wal",)]
            other.execute("BEGIN IMMEDIATE")
            with pytest.raises(StoreError, match="has been locked"):
                await stream.write(record=(0, 0))
        with pytest.raises(StoreError, match="must be again"):
            await stream.write(record=(1, 1))
    assert [path.name for path in Path(tmp_path).iterdir()] == ["s.db"]


@pytest.mark.parametrize(
    "url", ["state.db", "sqlite://", "sqlite:///:memory:", "x://u:secret@h", 7]
)
def test_a_wrong_url_is_refused_without_being_repeated(url):
    with pytest.raises(ValueError, match="Write sqlite:///state") as caught:
        Store(url)
    assert "secret" not in str(caught.value)
