import asyncio
import sqlite3
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

from exeunt.store import AlreadyOwned, Fenced, Store, StoreError, _sqlite, _writer
from tests.store.stores import (
    claimed,
    doubled,
    execute,
    full_disk,
    held_up,
    locked,
    nested,
    on_sqlite,
    record_statements,
    tune,
)

pytestmark = pytest.mark.usefixtures("actor_loop")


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


async def test_a_stale_owner_is_fenced_off_and_spoils_no_one_elses_write(store_url, monkeypatch):
    tune(monkeypatch, heartbeat=0.05)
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
        ("UPDATE exeunt_format SET version = 3", "format 3.*Upgrade"),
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


async def test_a_query_in_a_sqlite_url_is_refused_unless_that_file_is_there(tmp_path):
    url = f"sqlite:///{tmp_path}/s.db?timeout=30"
    with pytest.raises(ValueError, match=r"no query\. Remove '\?timeout=30'"):
        Store(url)
    assert not list(tmp_path.iterdir())
    (tmp_path / "s.db?timeout=30").touch()
    (tmp_path / "why?").mkdir()
    for there in (url, f"sqlite:///{tmp_path}/why?/s.db"):
        async with Store(there) as store:
            await claimed(store)


@on_sqlite
async def test_one_limit_holds_for_each_kind_of_value(store_url):
    (cycle := []).append(cycle)
    tall = nested(150)
    refused = [nested(201), nested(5000), doubled(), cycle, [tall, nested(60, [tall])]]
    refused += ["x" * 2**24, "😀" * 1_400_000, ["x" * 2**20] * 2**20, [10**4000] * 2**20]
    async with Store(store_url) as store:
        stream = await claimed(store)
        for value in refused:
            for part in ({"record": (0, value)}, {"checkpoint": (0, value)}, {"put": {"k": value}}):
                with pytest.raises(ValueError, match=r"over 200 deep|over the limit of 16,777,216"):
                    stream.write(**part)
        await stream.write(put=(most := {"deep": nested(200), "long": "x" * (2**24 - 2)}))
        assert await stream.items() == most


async def test_a_bad_write_fails_alone_and_the_rest_share_commits(store_url):
    async with Store(store_url) as store:
        streams = await asyncio.gather(*(claimed(store, str(n)) for n in range(64)))
        await streams[7].write(record=(0, "first"))
        with pytest.raises(ValueError, match="cannot number"):
            streams[0].write(record=(2**63, 0))
        statements = record_statements(store)
        async with held_up(store):
            writes = [stream.write(record=(0, "again")) for stream in streams]
            writes.append(streams[7].write(record=(1, "must not pass")))
        outcomes = await asyncio.gather(*writes, return_exceptions=True)
        assert [n for n, outcome in enumerate(outcomes) if outcome] == [7, 64]
        assert statements.count("COMMIT") < 10
        assert [(await streams[n].read())[1] for n in (6, 7)] == [{0: "again"}, {0: "first"}]


@on_sqlite
async def test_a_write_that_the_disk_has_no_room_for_fails_alone(store_url):
    async with Store(store_url) as store:
        large, small = await claimed(store), await claimed(store, "small")
        with full_disk(2**20):
            async with held_up(store):
                writes = large.write(put={"k": "x" * 2**21}), small.write(put={"k": 1})
            failed, stored = await asyncio.gather(*writes, return_exceptions=True)
        assert isinstance(failed, StoreError) and stored is None


async def test_a_key_that_is_put_and_deleted_is_gone_whoever_shares_the_commit(store_url):
    async with Store(store_url) as store:
        other, stream = await claimed(store, "other"), await claimed(store)
        async with held_up(store):
            writes = other.write(delete=["k"]), stream.write(put={"k": 1}, delete=["k"])
        await asyncio.gather(*writes)
        assert await stream.items() == {}


async def test_claims_writes_and_releases_share_commits_however_they_are_mixed(store_url):
    async with Store(store_url) as store, Store(store_url) as heir:
        streams = [store.stream(str(n), "test") for n in range(100)]
        statements, requests = record_statements(store), []
        async with held_up(store):
            for stream in streams:
                for ask in (stream.claim, stream.read, partial(stream.write, put={"k": 1})):
                    requests.append(asyncio.ensure_future(ask()))
                    await asyncio.sleep(0)
                requests.append(asyncio.ensure_future(stream.release()))
            await asyncio.sleep(0)
        await asyncio.gather(*requests)
        assert statements.count("COMMIT") == 3
        assert await (await claimed(heir, "99")).items() == {"k": 1}


async def test_a_long_stream_is_read_whole(store_url):
    async with Store(store_url) as store:
        stream, items = await claimed(store), {f"Key {n}": n for n in range(600)}
        await asyncio.gather(
            stream.write(put=items), *(stream.write(record=(n, n)) for n in range(450))
        )
        assert await stream.items() == items
        assert await stream.read(420) == (None, {n: n for n in range(421)})


@on_sqlite
async def test_those_who_queue_behind_a_locked_file_share_one_wait(store_url, monkeypatch):
    monkeypatch.setattr(_sqlite, "_PATIENCE", 0.1)
    monkeypatch.setattr(_writer, "_SLOW", 0.05)
    async with Store(store_url) as store:
        stream = await claimed(store)
        with locked(store_url):
            async with held_up(store):
                asked = [asyncio.ensure_future(stream.claim()) for _ in range(20)]
                reading = asyncio.ensure_future(stream.items())
                await asyncio.sleep(0)
            errors = await asyncio.gather(*asked, return_exceptions=True)
        assert len(set(errors)) == 1 and "has been locked" in str(errors[0])
        assert await reading == {}
