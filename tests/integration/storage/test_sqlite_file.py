"""Damaged SQLite files, interrupted creation, checkpoints, and erasure of expired data."""

import asyncio
import itertools
import random
import re
import shutil
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing

import httpx
import pytest

from depute import Agent
from depute.errors import SetupError
from depute.protocol.errors import Unavailable
from depute.settings import load_settings
from depute.storage.factory import open_storage
from depute.storage.sqlite import verification
from depute.storage.sqlite.file import MAX_VERIFIED_BYTES
from support.storage import COMPLETED, build_record

PAGE_BYTES = 4096


def open_sqlite(data_directory):
    return open_storage(load_settings(data=data_directory), "bank", "tasks.db")


def read_all_files(data_directory):
    # In another process, because closing a file releases this process's POSIX locks on it.
    return subprocess.check_output(["cat", *data_directory.glob("bank/tasks.db*")])


@pytest.fixture
async def path(tmp_path):
    """A closed database with 200 tasks."""
    async with open_sqlite(tmp_path) as store:
        await asyncio.gather(
            *(store.tasks.save(build_record(f"task-{index}", entries=b"x" * 500)) for index in range(200))
        )
    return tmp_path / "bank/tasks.db"


@pytest.fixture
def without_integrity_check(monkeypatch):
    monkeypatch.setattr("depute.storage.sqlite.file.MAX_VERIFIED_BYTES", 0)


@pytest.fixture
def verification_gate(monkeypatch):
    """Delays the background check until the returned event is set, and lists the tables that it checks."""

    def find_damage(connection, table, original=verification.find_damage):
        checked_tables.append(table)
        event.wait(30)
        return original(connection, table)

    event, checked_tables = threading.Event(), []
    monkeypatch.setattr(verification, "find_damage", find_damage)
    return event, checked_tables


def get_balance() -> int:
    """Return the balance."""
    return 0


async def wait_for_verification():
    for thread in threading.enumerate():
        if thread.name == "depute-verification":
            await asyncio.to_thread(thread.join)


def overwrite_root_page(path, name, fill_byte):
    with closing(sqlite3.connect(path)) as connection:
        [(page_number,)] = connection.execute("SELECT rootpage FROM sqlite_schema WHERE name = ?", [name])
    with path.open("r+b") as file:
        file.seek((page_number - 1) * PAGE_BYTES)
        file.write(fill_byte * PAGE_BYTES)


async def assert_refused(path):
    content = path.read_bytes() if path.exists() else None
    for _ in range(2):
        with pytest.raises(SetupError, match=re.escape(f"{path} is damaged")):
            async with open_sqlite(path.parent.parent):
                pass
    assert (path.read_bytes() if path.exists() else None) == content


@pytest.mark.usefixtures("without_integrity_check")
@pytest.mark.parametrize("length", [0, 1, 100, PAGE_BYTES, -PAGE_BYTES, -1])
async def test_a_truncated_file_is_refused(path, length):
    path.write_bytes(path.read_bytes()[:length])
    await assert_refused(path)


@pytest.mark.parametrize("length", [None, 0, PAGE_BYTES], ids=["deleted", "empty", "short"])
async def test_a_damaged_file_is_refused_and_its_wal_is_kept(path, tmp_path, length):
    async with open_sqlite(tmp_path) as store:
        await store.tasks.save(build_record("uncheckpointed"))
        shutil.copytree(path.parent, tmp_path / "killed/bank")
    path, wal_path = tmp_path / "killed/bank/tasks.db", tmp_path / "killed/bank/tasks.db-wal"
    if length is None:
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:length])
    await assert_refused(path)
    assert b"uncheckpointed" in wal_path.read_bytes()


async def test_a_changed_index_key_is_refused_at_start(path):
    path.write_bytes(path.read_bytes().replace(b"task-150", b"task-15X", 1))
    await assert_refused(path)


@pytest.mark.parametrize("fill_byte", [b"\0", b"\xff"])
@pytest.mark.parametrize("name", ["tasks", "sqlite_autoindex_tasks_1"])
async def test_a_corrupt_page_is_reported_at_start_or_else_when_read(path, tmp_path, request, name, fill_byte):
    overwrite_root_page(path, name, fill_byte)
    await assert_refused(path)
    request.getfixturevalue("without_integrity_check")
    async with open_sqlite(tmp_path) as store:
        with pytest.raises(Unavailable, match=r"tasks\.db"):
            await store.tasks.load("task-7")


CRASH_DURING_CREATION = """
import os, pathlib, sqlite3, sys
from depute.storage.sqlite.file import open_write_connection

def connect(*arguments, original=sqlite3.connect, **options):
    connection = original(*arguments, **options)
    connection.set_trace_callback(lambda sql: sys.argv[2] in sql and os._exit(9))
    return connection

sqlite3.connect = connect
open_write_connection(pathlib.Path(sys.argv[1])).__enter__()
"""


@pytest.mark.parametrize("statement", ["cell_size_check", "COMMIT", "journal_mode = WAL", "secure_delete"])
async def test_a_crash_during_creation_does_not_prevent_the_next_start(tmp_path, statement):
    command = [sys.executable, "-c", CRASH_DURING_CREATION, tmp_path / "bank/tasks.db", statement]
    assert subprocess.run(command).returncode == 9
    async with open_sqlite(tmp_path) as store:
        await store.tasks.save(build_record("task"))
        assert (await store.tasks.load("task")).batches == [b"first"]


async def test_only_the_connection_that_commits_runs_checkpoints(path, tmp_path, monkeypatch):
    def connect(*arguments, original=sqlite3.connect, **options):
        connection = original(*arguments, **options)
        connection.set_trace_callback(lambda sql: statements.append((connection, sql[:80])))
        return connection

    statements = []
    monkeypatch.setattr(sqlite3, "connect", connect)
    async with open_sqlite(tmp_path) as store:
        await store.tasks.save(build_record("large", entries=b"x" * 2_000_000, state=COMPLETED))
        await store.tasks.delete_expired([COMPLETED], 5, 0, 10)
    writers = {connection for connection, sql in statements if "INSERT" in sql}
    assert len(writers) == 1
    assert {connection for connection, sql in statements if "wal_checkpoint" in sql} == writers


async def test_expired_entries_are_erased_from_a_large_file_and_its_wal_while_tasks_are_saved(tmp_path):
    async def save_task(index, marker):
        for start in range(3):
            entries = marker * generator.choice([1, 5, 20, 60, 150, 900])
            state = COMPLETED if start == 2 else "TASK_STATE_WORKING"
            updated = 1 if marker == b"<expired>" else 9
            await store.tasks.save(build_record(f"task-{index}", start, entries, state, updated=updated))
            saved_batches.setdefault(f"task-{index}", []).append(entries)

    async def delete_expired():
        while await store.tasks.delete_expired([COMPLETED], 5, 0, 200):
            pass

    generator, saved_batches, indexes = random.Random(1), {}, itertools.count()
    async with open_sqlite(tmp_path) as store:
        for _ in range(3):
            # Overflow pages whose content resembles the header of a leaf page.
            await store.tasks.save(build_record(f"large-{next(indexes)}", entries=b"\x0d\0\0\0\x01\x0f" * 1_500_000))
            markers = [b"<retained>", b"<expired>", b"<expired>"] * 300
            await asyncio.gather(*(save_task(next(indexes), marker) for marker in markers))
        assert b"<expired>" in read_all_files(tmp_path)
        deletion = asyncio.create_task(delete_expired())
        while not deletion.done():
            await asyncio.gather(*(save_task(next(indexes), b"<retained>") for _ in range(10)))
        await deletion
        assert read_all_files(tmp_path).count(b"<expired>") == 0
        await asyncio.gather(*(save_task(next(indexes), b"<retained>") for _ in range(200)))
    assert (tmp_path / "bank/tasks.db").stat().st_size > MAX_VERIFIED_BYTES
    assert read_all_files(tmp_path).count(b"<expired>") == 0
    with closing(sqlite3.connect(tmp_path / "bank/tasks.db")) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    async with open_sqlite(tmp_path) as store:
        retained = {task_id: batches for task_id, batches in saved_batches.items() if b"<retained>" in batches[0]}
        assert [task.batches for task in await asyncio.gather(*map(store.tasks.load, retained))] == [*retained.values()]
        assert (await store.tasks.load("large-0")).batches == [b"\x0d\0\0\0\x01\x0f" * 1_500_000]


@pytest.mark.usefixtures("without_integrity_check")
@pytest.mark.parametrize("damage", ["page", "index key"])
async def test_damage_in_a_large_file_is_found_in_the_background(path, tmp_path, damage, verification_gate):
    backup = path.read_bytes()
    if damage == "page":
        overwrite_root_page(path, "tasks_by_context", b"\xff")
    else:
        path.write_bytes(backup.replace(b"task-150", b"task-15X", 1))
    agent = Agent("bank", "Keeps accounts.")
    agent.skill(get_balance)
    app = agent.app(data=tmp_path)
    async with app.router.lifespan_context(app), httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
        assert (await client.get("http://127.0.0.1/healthz")).status_code == 200
        verification_gate[0].set()
        await wait_for_verification()
        response = await client.get("http://127.0.0.1/healthz")
        assert (response.status_code, "bank/tasks.db is damaged" in response.text) == (503, True)
        with pytest.raises(Unavailable, match=r"bank/tasks\.db is damaged"):
            await app.state.service.storage.tasks.save(build_record("new"))
    with pytest.raises(SetupError, match=re.escape(f"{path} is damaged")):
        await open_sqlite(tmp_path).__aenter__()
    for file in path.parent.glob("tasks.db*"):
        file.unlink()
    path.write_bytes(backup)
    async with open_sqlite(tmp_path) as store:
        await wait_for_verification()
        assert await store.tasks.load("task-150")


@pytest.mark.usefixtures("without_integrity_check")
async def test_a_background_check_that_lets_the_wal_grow_is_retried(
    path, tmp_path, monkeypatch, caplog, verification_gate
):
    wal_written, checked_tables = verification_gate
    for name, value in {"_MAX_WAL_BYTES": 1000, "_RETRY_SECONDS": 0, "_PROGRESS_INSTRUCTIONS": 10}.items():
        monkeypatch.setattr(verification, name, value)
    caplog.set_level("INFO", "depute.store")
    async with open_sqlite(tmp_path) as store:
        await store.tasks.save(build_record("new"))
        wal_written.set()
        await wait_for_verification()
        store.check_health()
    assert checked_tables.count("tasks") > 1
    assert "passed its integrity check" in caplog.text


async def test_free_pages_of_a_file_written_without_secure_delete_are_erased(path, tmp_path):
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.executescript("PRAGMA secure_delete = OFF; PRAGMA application_id = 0")
        connection.execute("INSERT INTO documents VALUES ('notes', 'key', ?, NULL)", [b"<expired>" * 9000])
        connection.execute("DELETE FROM documents")
    assert b"<expired>" in read_all_files(tmp_path)
    async with open_sqlite(tmp_path) as store:
        assert read_all_files(tmp_path).count(b"<expired>") == 0
        assert await store.tasks.load("task-7")
