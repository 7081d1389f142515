"""The migration from storage format 1 to format 2, on the fixtures that the released commit wrote."""

import asyncio
import json
import sqlite3
from contextlib import closing

import asyncpg
import pytest

from depute.settings import load_settings
from depute.storage.factory import open_storage
from depute.storage.interfaces import Job
from fixtures.format1.loader import restore_fixture

FORMAT_1_WRITES = [
    "SELECT FROM replicas WHERE id = 1 AND turn = 0 FOR KEY SHARE",  # the fence of every write
    "UPDATE replicas SET renewed = 0 WHERE id = 1",
    "INSERT INTO replicas (renewed) SELECT seconds FROM clock",
    "UPDATE mail SET taker = 1",
]
TOMBSTONE_HEAD = b'{"call":{"id":"old"},"status":{"message":"secret"}}'


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.system)])
def database_url(request, tmp_path):
    url = request.getfixturevalue("postgres").create_database() if request.param == "postgres" else None
    restore_fixture(tmp_path, url, {"broker": 1, "vault": 2, "peer": 3})
    return url


@pytest.mark.parametrize(
    ("name", "file", "namespace", "job_kind"),
    [
        ("bank", "tasks.db", "push-due", "push"),
        ("office", "tasks.db", "owed-cancels", "cancellation"),
        ("broker", "directory.db", "relays", "relay"),
    ],
)
async def test_jobs_and_tasks_survive_the_migration(database_url, tmp_path, name, file, namespace, job_kind):
    async def fetch_rows(sql, *parameters):
        if database_url is None:
            with closing(sqlite3.connect(tmp_path / name / file, isolation_level=None)) as connection:
                return connection.execute(sql.replace("$", "?"), parameters).fetchall()
        connection = await asyncpg.connect(database_url, server_settings={"search_path": f"depute_{name}"})
        try:
            return await connection.fetch(sql, *parameters)
        finally:
            await connection.close()

    documents = await fetch_rows("SELECT key, value FROM documents WHERE kind = $1", namespace)
    expected_jobs = [Job(job_kind, key.decode() if database_url else key, value) for key, value in documents]
    tasks = await fetch_rows("SELECT id, head, entries FROM tasks")
    await fetch_rows("INSERT INTO stubs VALUES ('old', 1, $1)", TOMBSTONE_HEAD)
    assert expected_jobs
    async with open_storage(load_settings(data=tmp_path, database=database_url), name, file) as storage:
        if database_url:
            await fetch_rows("UPDATE replicas SET renewed_at = -100 WHERE id < (SELECT max(id) FROM replicas)")
        async with asyncio.timeout(30):
            while not (jobs := await storage.jobs.claim_orphaned(job_kind)):
                await asyncio.sleep(0.05)
        assert sorted(jobs) == sorted(expected_jobs)
        assert await storage.values.list_prefix(namespace) == {}
        for task_id, head, entries in tasks:
            task = await storage.tasks.load(task_id)
            assert (task.head, task.batches[-1], task.wake_at) == (head, entries, None)
        assert json.loads((await storage.tasks.load("old")).head) == {"call": {"id": "old"}, "status": {}}
    if database_url is None:
        assert b'"message":"secret"' not in (tmp_path / name / file).read_bytes()


@pytest.mark.system
@pytest.mark.parametrize("database_url", ["postgres"], indirect=True)
async def test_a_format_1_replica_can_neither_write_nor_renew_its_lease(database_url):
    connection = await asyncpg.connect(database_url, server_settings={"search_path": "depute_bank"})
    try:
        statements = [await connection.prepare(sql) for sql in FORMAT_1_WRITES]
        for statement in statements:
            await statement.fetch()
        async with open_storage(load_settings(database=database_url), "bank", ""):
            for statement in statements:
                with pytest.raises((asyncpg.UndefinedColumnError, asyncpg.UndefinedTableError)):
                    await statement.fetch()
    finally:
        await connection.close()
