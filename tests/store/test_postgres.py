import asyncio
import traceback

import pytest

from exeunt.store import Store, StoreError, _postgres
from tests import postgres
from tests.store.stores import claimed, execute, held_up, on_postgres, tune, until

pytestmark = pytest.mark.usefixtures("actor_loop")


def ask(store, sql):
    return store._writer.submit("read", None, lambda: store._database.run(sql))


@on_postgres
async def test_all_who_wait_on_a_frozen_session_share_one_deadline(store_url, monkeypatch):
    tune(monkeypatch, heartbeat=600, term=600)
    async with Store(store_url) as store:
        stream = await claimed(store)
        with postgres.frozen(store_url):
            async with held_up(store):
                asked = [stream.write(put={"k": 1}), stream.items(), store.names("test")]
                asked = [*map(asyncio.ensure_future, asked), stream.write(put={"k": 2})]
                await asyncio.sleep(0)
            tune(monkeypatch, deadline=0.2)
            errors = await asyncio.gather(*asked, return_exceptions=True)
            assert len(set(errors)) == 1 and "has not answered in 0.2 s" in str(errors[0])
            tune(monkeypatch, deadline=600)
            await until(lambda: not store._writer._timeout_error)
            await stream.claim()  # on a new session, though the old one has the lock
            await stream.write(put={"k": 3})
        assert await stream.items() == {"k": 3}


@on_postgres
async def test_closing_gives_up_on_a_frozen_session(store_url, monkeypatch):
    store = await Store(store_url).__aenter__()
    await claimed(store)
    with postgres.frozen(store_url):
        tune(monkeypatch, deadline=0.2)
        await store.__aexit__(None, None, None)
        await until(lambda: not store._writer._thread.is_alive())


@on_postgres
async def test_a_schema_that_is_made_later_does_not_hide_the_tables(store_url):
    async with Store(store_url) as store:
        await (await claimed(store)).write(put={"k": 1})
    execute(store_url, "CREATE SCHEMA AUTHORIZATION exeunt")
    async with Store(store_url) as store:
        assert await (await claimed(store)).items() == {"k": 1}


@on_postgres
async def test_a_role_that_may_create_nothing_can_own_and_take_over(store_url, monkeypatch):
    tune(monkeypatch, heartbeat=0.05)
    async with Store(store_url):
        role = f"plain_{execute(store_url, 'SELECT current_database()')[0][0]}"
    execute(store_url, f"CREATE ROLE {role} LOGIN")
    execute(
        store_url, f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {role}"
    )
    url = store_url.replace("exeunt@", f"{role}@")
    async with Store(url) as first, Store(url) as second:
        await claimed(first)
        await (await claimed(second, take_over=True)).write(put={"k": 1})


@pytest.mark.parametrize("encoding", ["SQL_ASCII", "LATIN1"])
async def test_any_name_can_be_stored_in_any_encoding(postgres_url, encoding):
    options = f"ENCODING '{encoding}' LOCALE 'C' TEMPLATE template0"
    execute(postgres_url("postgres"), f"CREATE DATABASE {encoding} {options}")
    longest = "".join(chr(0x20000 + n * 151) for n in range(255))
    names = sorted(["plain", "café", "注文", longest])
    async with Store(postgres_url(encoding.lower())) as store:
        for name in names:
            stream = await claimed(store, name)
            await stream.write(record=(0, name), key=name, put={name: name})
            assert (await stream.find(name), await stream.items()) == (0, {name: name})
        assert await store.names("test") == names


@on_postgres
async def test_both_ends_are_set_to_notice_a_machine_that_has_vanished(store_url, postgres_url):
    [(database,)] = execute(store_url, "SELECT current_database()")
    execute(store_url, f"ALTER DATABASE {database} SET idle_session_timeout = '1h'")
    async with Store(store_url) as store:
        client = store._database._connection.info.get_parameters()
        server = dict(await ask(store, "SELECT name, source FROM pg_settings"))
        assert await ask(store, "SHOW idle_session_timeout") == [("0",)]
    names = ("keepalives_idle", "keepalives_interval", "keepalives_count", "tcp_user_timeout")
    assert [client[name] for name in names] == ["10", "3", "3", "20000"]
    # On a Unix socket their values read as 0.
    assert {server[f"tcp_{name.removeprefix('tcp_')}"] for name in names} == {"session"}


@on_postgres
async def test_a_standby_holds_no_row_while_it_waits_for_the_owners_lock(store_url, monkeypatch):
    monkeypatch.setitem(_postgres._SERVER, "lock_timeout", 600_000)
    waiting = "SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND NOT granted"
    async with Store(store_url) as standby:
        async with Store(store_url) as owner:
            await claimed(owner)
            taking = asyncio.create_task(claimed(standby))
            await until(lambda: execute(store_url, waiting))
            assert execute(store_url, "SELECT name FROM exeunt_streams FOR UPDATE SKIP LOCKED")
        assert (await taking).is_claimed


@pytest.mark.parametrize("password", ["SEC@RET?user=PW", "123/RET?user=PW"])
def test_a_password_that_reads_as_a_host_and_a_query_is_refused(password):
    with pytest.raises(ValueError, match="not valid"):
        Store(f"postgresql://me:{password}@dbhost/app")


@pytest.mark.parametrize("mark", [*"/@?#%&: ", "%zz", "%ff", "/?", "@?", "?/", "/@", "@/", "%2F"])
@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:{password}@/db?host={folder}",
        "postgresql://me:{password}@{quoted}/db",
        "postgresql:///db?host={folder}&password={password}",
        "postgresql://{quoted}?password={password}",
    ],
)
async def test_no_part_of_a_password_is_shown(tmp_path, caplog, url, mark):
    caplog.set_level("DEBUG")
    places = {"folder": tmp_path, "quoted": str(tmp_path).replace("/", "%2F")}
    url = url.format(password=mark.join(["98765", "hunter"]), **places)
    with pytest.raises((ValueError, StoreError)) as caught:
        await Store(url).__aenter__()
    shown, error = caplog.text + "".join(traceback.format_exception(caught.value)), caught.value
    while error is not None:
        shown, error = shown + repr(error), error.__cause__ or error.__context__
    assert "98765" not in shown and "hunter" not in shown
