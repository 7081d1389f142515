"""Saves that SQLite stores in parts."""

import asyncio
import random
import sqlite3
from contextlib import closing

import pytest

from depute.protocol.errors import Unavailable
from depute.settings import load_settings
from depute.storage.factory import open_storage
from depute.storage.interfaces import ScanQuery
from depute.storage.read_only import open_task_reader
from depute.storage.sqlite.large_entries import PART_BYTES
from support.storage import COMPLETED, WORKING, build_record

FIRST, SECOND = (random.Random(seed).randbytes(3 * PART_BYTES + seed) for seed in (0, 1))


@pytest.fixture
def settings(tmp_path):
    return load_settings(data=tmp_path)


def execute_sql(settings, sql):
    with closing(sqlite3.connect(settings.data / "bank/tasks.db", isolation_level=None)) as connection:
        return connection.execute(sql).fetchall()


async def test_every_reader_gets_the_whole_entries(settings):
    async with open_storage(settings, "bank", "tasks.db") as store:
        for start, entries in [(0, FIRST), (2, b"small"), (3, FIRST), (3, SECOND)]:
            await store.tasks.save(build_record("t", start, entries))
    async with open_storage(settings, "bank", "tasks.db") as store, open_task_reader(settings, "bank") as reader:
        expected = [FIRST, b"small", SECOND]
        assert (await store.tasks.load("t")).batches == expected
        assert (await store.tasks.load_tail("t", 0))[1].batches == expected
        assert [tasks["t"].batches async for tasks in reader.iter_batches()] == [expected]
        assert await store.tasks.measure_size("t") >= sum(map(len, expected))
        changes = store.tasks.changes
        assert await changes.load_first_batch("t") == FIRST
        assert [row.first_batch for row in await changes.scan(ScanQuery(states=[WORKING], limit=9))] == [None]
        assert [row.first_batch for row, _ in (await changes.read_changes("", 9)).rows] == [None]


async def test_small_saves_commit_between_the_parts_which_no_reader_sees(settings):
    async with open_storage(settings, "bank", "tasks.db") as store:
        large_save = store.tasks.save(build_record("large", entries=FIRST * 9))
        for index in range(3):
            await store.tasks.save(build_record(f"small-{index}"))
            await store.tasks.delete_expired([COMPLETED], 5, 0, 10)
            assert await store.tasks.load("large") is None
        await large_save
        assert (await store.tasks.load("large")).batches == [FIRST * 9]


async def test_failed_save_keeps_the_earlier_one_and_its_retry_replaces_its_parts(settings):
    async with open_storage(settings, "bank", "tasks.db") as store:
        await store.tasks.save(build_record("t", entries=FIRST))
        with pytest.raises(Unavailable):  # the row violates a constraint after all parts were committed
            await store.tasks.save(build_record("t", 2, SECOND)._replace(head=None))
        assert (await store.tasks.load("t")).batches == [FIRST]
        await store.tasks.save(build_record("t", 2, SECOND))
        assert (await store.tasks.load("t")).batches == [FIRST, SECOND]
    assert execute_sql(settings, "SELECT sum(length(data)) FROM entry_parts") == [(len(FIRST + SECOND),)]


async def test_parts_of_an_interrupted_save_and_of_an_expired_task_are_erased(settings):
    async with open_storage(settings, "bank", "tasks.db") as store:
        await asyncio.gather(
            store.tasks.save(build_record("expired", entries=b"<secret>" * PART_BYTES, state=COMPLETED)),
            store.tasks.save(build_record("open", entries=FIRST)),
        )
    execute_sql(settings, "INSERT INTO entry_parts VALUES ('killed', zeroblob(17), 0, CAST('<secret>' AS BLOB))")
    async with open_storage(settings, "bank", "tasks.db") as store:
        await store.tasks.delete_expired([COMPLETED], 5, 0, 10)
        assert (await store.tasks.load("open")).batches == [FIRST]
    assert b"<secret>" not in (settings.data / "bank/tasks.db").read_bytes()


async def test_operation_on_a_closed_store_fails_instead_of_waiting(settings):
    async with open_storage(settings, "bank", "tasks.db") as store:
        pass
    for entries in (b"small", FIRST):
        with pytest.raises(Unavailable, match="closed"):
            await store.tasks.save(build_record("t", entries=entries))
