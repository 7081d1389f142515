"""The removal of expired tasks from PostgreSQL's table files, by a role without special privileges."""

import asyncio
from contextlib import AsyncExitStack

import asyncpg
import pytest

from depute.settings import load_settings
from depute.storage.factory import open_storage
from support.storage import COMPLETED, WORKING, build_record

pytestmark = pytest.mark.system

READ_TABLE_FILES = """
    SELECT string_agg(pg_read_binary_file(pg_relation_filepath(oid)), '') FROM pg_class
    WHERE relnamespace = 'depute_bank'::regnamespace AND relkind = 'r'
"""
COUNT_VACUUMS = "SELECT vacuum_count FROM pg_stat_user_tables WHERE relid = 'depute_bank.tasks'::regclass"


@pytest.fixture
async def environment(postgres):
    """A store with expired and retained tasks, and a superuser's connection to its database."""
    url = postgres.create_database()
    async with AsyncExitStack() as stack:
        stack.push_async_callback((superuser := await asyncpg.connect(url)).close)
        role = await superuser.fetchval("SELECT 'owner_' || md5(current_database())")
        await superuser.execute(f"CREATE ROLE {role}; CREATE SCHEMA depute_bank AUTHORIZATION {role}")
        settings = load_settings(database=f"{url}?options=-c%20role%3D{role}")
        store = await stack.enter_async_context(open_storage(settings, "bank", ""))
        assert await superuser.fetchval("SELECT tableowner FROM pg_tables WHERE tablename = 'tasks'") == role
        for start, state in enumerate([WORKING, COMPLETED]):
            records = [
                build_record(f"task-{index}", start, b"<expired>" if index % 2 else b"<retained>", state)._replace(
                    updated=1 if index % 2 else 9
                )
                for index in range(100)
            ]
            await asyncio.gather(*map(store.tasks.save, records))
        yield store, superuser


async def read_table_files(connection):
    await connection.execute("CHECKPOINT")
    return await connection.fetchval(READ_TABLE_FILES)


async def test_expired_entries_leave_the_table_files(environment):
    store, superuser = environment
    assert b"<expired>" in await read_table_files(superuser)
    await store.tasks.delete_expired([COMPLETED], 5, 0, 200)
    content = await read_table_files(superuser)
    assert (b"<expired>" in content, b"<retained>" in content) == (False, True)
    assert (await store.tasks.load("task-0")).batches == [b"<retained>"] * 2


async def test_a_table_that_a_backup_holds_is_rewritten_in_a_later_round(environment, monkeypatch):
    store, superuser = environment
    async with superuser.transaction():
        await superuser.execute("LOCK depute_bank.log IN ACCESS SHARE MODE")
        await store.tasks.delete_expired([COMPLETED], 5, 0, 200)
    assert b"<expired>" in await read_table_files(superuser)
    monkeypatch.setattr("depute.storage.postgres.erasure._MIN_INTERVAL_SECONDS", 0)
    await store.tasks.delete_expired([COMPLETED], 5, 0, 200)
    assert b"<expired>" not in await read_table_files(superuser)


async def test_a_large_table_is_vacuumed_without_a_rewrite(environment, monkeypatch):
    store, superuser = environment
    monkeypatch.setattr("depute.storage.postgres.erasure.MAX_REWRITTEN_BYTES", 0)
    file_node = await superuser.fetchval(sql := "SELECT pg_relation_filenode('depute_bank.tasks')")
    await store.tasks.delete_expired([COMPLETED], 5, 0, 200)
    assert (await superuser.fetchval(sql), await superuser.fetchval(COUNT_VACUUMS)) == (file_node, 1)
