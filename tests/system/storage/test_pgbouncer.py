"""The store and whole servers behind the real PgBouncer, in session and in transaction mode."""

import asyncio
import runpy
from contextlib import AsyncExitStack

import asyncpg
import pytest
from pydantic import SecretStr

from depute import Agent, Runtime
from depute.errors import SetupError
from depute.protocol.errors import Unavailable
from depute.settings import load_settings
from depute.storage.factory import open_storage
from depute.storage.interfaces import PermitClaim, TaskOwnershipConflict
from depute.storage.postgres.database import PostgresDatabase
from depute.storage.postgres.restoring import release_restored_schemas
from support.cli import run_cli
from support.paths import ROOT
from support.postgres import run_pgbouncer
from support.servers import serve_network
from support.storage import COMPLETED, build_record, claim_active_ids
from support.waiting import wait_until

pytestmark = pytest.mark.system
# Both modes run the same code, so the slow tests use only the stricter one.
transaction_mode_only = pytest.mark.parametrize("pooler_port", ["transaction"], indirect=True)

desk = Agent("desk", "Asks questions.")


@desk.skill(effect="pure")
async def ask_name(topic: str, runtime: Runtime) -> str:
    """Asks for a name."""
    return f"{topic}: {await runtime.ask_caller('Name?')}"


@pytest.fixture(scope="module", params=["session", "transaction"])
def pooler_port(postgres, request):
    with run_pgbouncer(postgres, request.param) as port:
        yield port


@pytest.fixture
def direct_url(postgres):
    return postgres.create_database()


@pytest.fixture
def url(postgres, direct_url, pooler_port):
    return direct_url.replace(f":{postgres.port}/", f":{pooler_port}/")


@pytest.fixture
async def open_backend(url):
    async with AsyncExitStack() as stack:
        yield lambda: stack.enter_async_context(open_storage(load_settings(database=url), "bank", ""))


async def test_settings_hold_in_every_statement_and_leak_to_no_other_client(postgres, direct_url, url):
    for setting in ("synchronous_commit = off", "default_transaction_isolation = serializable"):
        postgres.run_sql(f"ALTER DATABASE {direct_url.rpartition('/')[2]} SET {setting}")
    names = ["synchronous_commit", "transaction_isolation", "idle_in_transaction_session_timeout", "search_path"]
    sql = "SELECT array_agg(current_setting(name)) FROM unnest($1::text[]) AS name"
    database = PostgresDatabase(SecretStr(url), "bank")
    results = await asyncio.gather(*(database.fetch_rows(sql, names) for _ in range(12)))
    assert [rows[0][0] for rows in results] == [["on", "read committed", "10s", "depute_bank"]] * 12
    other_client = await asyncpg.connect(url, statement_cache_size=0)
    for _ in range(4):
        assert await other_client.fetchval(sql, names) == ["off", "serializable", "0", '"$user", public']
        assert await other_client.fetchval("SELECT count(*) FROM pg_prepared_statements") == 0
    await other_client.close()
    database.close()


async def test_exhausted_session_pool_is_named(postgres, monkeypatch, caplog):
    with run_pgbouncer(postgres, "session", pool_size=1) as port:
        url = SecretStr(postgres.get_url().replace(f":{postgres.port}/", f":{port}/"))
        connection = await (database := PostgresDatabase(url, "bank")).connect_at_startup()
        monkeypatch.setattr("depute.storage.postgres.pooler._SESSION_TIMEOUT_SECONDS", 0.1)
        monkeypatch.setattr("depute.storage.postgres.database._STATEMENT_TIMEOUT_SECONDS", 0.1)
        for waiting_database in (database, PostgresDatabase(url, "other")):
            with pytest.raises(SetupError, match="raise default_pool_size"):
                await waiting_database.connect_at_startup()
        with pytest.raises(Unavailable):
            await database.fetch_rows("SELECT 1")
        assert "raise default_pool_size" in caplog.text
        connection.terminate()


async def test_concurrent_migrations_takeover_and_fencing(postgres, direct_url, open_backend):
    first, second = await asyncio.gather(open_backend(), open_backend())
    await first.tasks.save(build_record("t"))
    with pytest.raises(TaskOwnershipConflict):
        await second.tasks.save(build_record("t", 1, b"stolen"))
    postgres.run_sql("DELETE FROM depute_bank.replicas WHERE id = (SELECT replica FROM depute_bank.tasks)", direct_url)
    assert await claim_active_ids(second) == ["t"]
    with pytest.raises((Unavailable, TaskOwnershipConflict)):
        await first.tasks.save(build_record("t", 1, b"late"))
    await second.tasks.save(build_record("t", 1, b"second"))
    assert (await first.tasks.load("t")).batches == [b"first", b"second"]


async def test_saves_commands_and_permits_wake_the_other_replica(open_backend, monkeypatch):
    async def handle_command(task_id, command):
        return command.upper()

    monkeypatch.setattr("depute.storage.postgres.coordinator._POLL_INTERVAL_SECONDS", 600)
    owner, reader = await open_backend(), await open_backend()
    await owner.tasks.save(build_record("t"))
    with reader.coordinator.watch_task("t") as saved:
        for start in (1, 2):
            await owner.tasks.save(build_record("t", start))
            await saved.wait()
            saved.clear()
    command_server = asyncio.create_task(owner.coordinator.serve_commands(handle_command, lambda _: None))
    assert [await reader.coordinator.send_command("t", command) for command in (b"a", b"b")] == [b"A", b"B"]
    command_server.cancel()
    claims = [PermitClaim(1, False, False)]
    assert [await store.permits.sync_claims("pay", 1, claims) for store in (owner, reader)] == [[1], []]
    with reader.permits.watch_grants("pay") as granted:
        await owner.permits.sync_claims("pay", 1, [])
        await granted.wait()


@transaction_mode_only
async def test_erasure_skips_a_locked_table_until_a_later_round(direct_url, open_backend, monkeypatch):
    monkeypatch.setattr("depute.storage.postgres.erasure._MIN_INTERVAL_SECONDS", 0)
    monkeypatch.setattr("depute.storage.postgres.erasure._ROUNDS_PER_DELETION", 1)
    store, superuser = await open_backend(), await asyncpg.connect(direct_url)
    await store.tasks.save(build_record("t", state=COMPLETED))
    file_node = await superuser.fetchval(sql := "SELECT pg_relation_filenode('depute_bank.log')")
    async with superuser.transaction():
        await superuser.execute("LOCK depute_bank.log IN ACCESS SHARE MODE")
        await store.tasks.delete_expired([COMPLETED], 5, 0, 200)
    assert await superuser.fetchval(sql) == file_node
    await store.tasks.delete_expired([COMPLETED], 5, 0, 200)
    assert await superuser.fetchval(sql) != file_node
    await superuser.close()


@transaction_mode_only
async def test_quarantine_recognizes_a_running_replica(url, open_backend):
    await open_backend()
    with pytest.raises(SetupError, match="Stop every replica"):
        await release_restored_schemas(SecretStr(url), [])


@transaction_mode_only
def test_network_is_copied_replicated_indexed_and_quarantined(url, tmp_path, connect):
    with serve_network([desk], tmp_path) as server:
        task_id = connect(server).start("desk.ask_name", {"topic": "walrus"}).id
    run_cli("database", "copy", tmp_path, url, data=tmp_path)
    with serve_network([desk], tmp_path, database=url) as first:
        wait_until(lambda: connect(first).attach(task_id).waits)
        with serve_network([desk], tmp_path, database=url) as second:
            network = connect(second)
            (question := network.attach(task_id)).answer("Ada")
            assert question.wait() == "walrus: Ada"
            wait_until(lambda: [task.id for task in network.tasks(search="walrus")[0]] == [task_id])
            network.start("desk.ask_name", {"topic": "seal"})
    assert "1 open task" in run_cli("database", "quarantine", url, data=tmp_path).stderr


@transaction_mode_only
async def test_example_ledger_keeps_its_payments_in_its_schema(postgres, direct_url, url):
    postgres.run_sql("CREATE SCHEMA depute_ledger", direct_url)
    execute_on_postgres = runpy.run_path(ROOT / "agents/ledger.py")["execute_on_postgres"]
    sql = "INSERT INTO payments VALUES ($1, '', '', '', '', '', '5', 'EUR', '') RETURNING amount"
    assert [tuple(row) for row in await execute_on_postgres(SecretStr(url), sql, "claim")] == [("5",)]
    assert postgres.run_sql("SELECT claim_key FROM depute_ledger.payments", direct_url) == "claim"
