"""Leases, fencing, commands and notifications between stores that share a PostgreSQL database."""

import asyncio
import itertools
import signal
import socket
import subprocess
import sys
from contextlib import AsyncExitStack, suppress

import asyncpg
import pytest

from depute.errors import SetupError
from depute.protocol.errors import Unavailable
from depute.settings import load_settings
from depute.storage.factory import open_storage
from depute.storage.interfaces import ConditionalWrite, Job, TaskOwnershipConflict, TaskQuery
from depute.storage.postgres.schema import MIGRATIONS
from support.postgres import Postgres
from support.storage import COMPLETED, WORKING, build_record, claim_active_ids, run_database_proxy
from support.waiting import wait_until

pytestmark = pytest.mark.system


@pytest.fixture
def url(postgres):
    return postgres.create_database()


@pytest.fixture
async def proxy(postgres, url):
    async with run_database_proxy(postgres, url) as proxy:
        yield proxy


@pytest.fixture
async def open_backend():
    async with AsyncExitStack() as stack:
        yield lambda url: stack.enter_async_context(open_storage(load_settings(database=url), "bank", ""))


@pytest.fixture
async def serve_commands(open_backend):
    async def start_serving(storage, handle_command, on_lease_lost):
        servers.append(asyncio.create_task(storage.coordinator.serve_commands(handle_command, on_lease_lost)))

    servers = []
    yield start_serving
    for server in servers:
        server.cancel()
    await asyncio.wait(servers)


def delete_first_lease(postgres, url):
    postgres.run_sql("DELETE FROM depute_bank.replicas WHERE id = 1", url)


async def wait_until_async(condition):
    async with asyncio.timeout(30):
        while not (value := await condition()):
            await asyncio.sleep(0.02)
    return value


# Leases


async def test_replica_with_an_expired_lease_is_fenced_and_acquires_a_new_lease(
    postgres, url, open_backend, serve_commands
):
    a, b, lease_lost = await open_backend(url), await open_backend(url), asyncio.Event()
    await serve_commands(a, None, lambda reason: lease_lost.set())
    await a.tasks.save(build_record("t"))
    await a.values.put("due", "key", b"a")
    await a.jobs.enqueue(job := Job("due", "key", b"a"))
    assert (await claim_active_ids(b), await b.jobs.claim_orphaned("due")) == ([], [])
    delete_first_lease(postgres, url)
    fenced_writes = (
        a.tasks.save(build_record("t", 2)),
        a.tasks.save(build_record("new")),
        a.values.delete("due", "key"),
        a.values.compare_and_set(ConditionalWrite("due", "key", b"a", b"b")),
    )
    fenced_writes += (
        a.jobs.enqueue(Job("due", "other", b"")),
        a.jobs.delete("due", "key"),
        a.tasks.reschedule("t", 1),
        a.tasks.save_with_write(build_record("t", 2), ConditionalWrite("due", "key", b"a", b"b")),
    )
    assert [
        isinstance(outcome, Unavailable) for outcome in await asyncio.gather(*fenced_writes, return_exceptions=True)
    ] == [True] * 8
    assert (await claim_active_ids(b), await b.jobs.claim_orphaned("due")) == (["t"], [job])
    assert await b.values.list_prefix("due") == {"key": b"a"}
    await lease_lost.wait()
    with pytest.raises(TaskOwnershipConflict):
        await a.tasks.save(build_record("t", 2))
    assert await a.tasks.load("new") is None
    await a.tasks.save(build_record("new"))


async def test_first_save_with_a_lost_response_can_be_claimed_once(proxy, open_backend):
    store, proxy.fault = await open_backend(proxy.url), "unanswered"
    with pytest.raises(Unavailable):
        await store.tasks.save(build_record("t", entries=b"doomed"))
    assert [await claim_active_ids(store), await claim_active_ids(store)] == [["t"], []]


async def test_failed_save_that_arrives_late_cannot_overwrite_a_later_save(proxy, open_backend):
    store, proxy.fault = await open_backend(proxy.url), "late"
    await store.tasks.save(build_record("t"))
    with pytest.raises(Unavailable):
        await store.tasks.save(build_record("t", 2, b"doomed"))
    await store.tasks.save(build_record("t", 2, b"the same and more"))
    proxy.release.set()
    await proxy.executed.wait()
    assert (await store.tasks.load("t")).batches == [b"first", b"the same and more"]


async def test_a_hung_database_gives_a_retryable_error(proxy, open_backend, monkeypatch):
    store = await open_backend(proxy.url)
    with monkeypatch.context() as patch:
        patch.setattr("depute.storage.postgres.database._STATEMENT_TIMEOUT_SECONDS", 0.5)
        proxy.hangs = True
        failures = await asyncio.gather(
            store.tasks.save(build_record("t")), store.tasks.load("t"), return_exceptions=True
        )
    assert list(map(type, failures)) == [Unavailable, Unavailable]
    proxy.hangs = False
    await store.tasks.save(build_record("t"))


async def test_canceled_write_cannot_overwrite_a_later_write(proxy, open_backend):
    store, proxy.fault = await open_backend(proxy.url), "slow"
    abandoned = asyncio.create_task(store.values.put("notes", "key", b"doomed"))
    await proxy.intercepted.wait()
    abandoned.cancel()
    await asyncio.wait([abandoned])
    await store.values.put("notes", "key", b"later")
    proxy.release.set()
    await proxy.executed.wait()
    assert await store.values.list_prefix("notes") == {"key": b"later"}


async def test_failed_write_does_not_fail_concurrent_writes(proxy, open_backend):
    store, proxy.fault = await open_backend(proxy.url), "slow"
    concurrent_save = store.tasks.save(build_record("t", entries=b"doomed"))
    await proxy.intercepted.wait()
    proxy.fault = "dropped"
    with pytest.raises(Unavailable):
        await store.values.put("notes", "key", b"doomed")
    await store.values.put("notes", "key", b"again")
    proxy.release.set()
    await concurrent_save
    assert (await store.tasks.load("t")).batches == [b"doomed"]


async def test_retried_first_save_is_listed_under_its_new_context(proxy, open_backend):
    store, proxy.fault = await open_backend(proxy.url), "unanswered"
    with pytest.raises(Unavailable):
        await store.tasks.save(build_record("t", entries=b"doomed", context="first"))
    await store.tasks.save(retried := build_record("t", context="second"))
    assert await store.tasks.list_page(TaskQuery(states=[WORKING], limit=9, context_id="second")) == ([retried.head], 1)


async def test_a_committed_save_with_write_whose_response_was_lost_can_be_repeated(proxy, open_backend):
    storage = await open_backend(proxy.url)
    await storage.tasks.save(build_record("t"))
    arguments = build_record("t", 1, b"doomed"), ConditionalWrite("counters", "key", None, b"1")
    proxy.fault = "unanswered"
    with pytest.raises(Unavailable):
        await storage.tasks.save_with_write(*arguments)
    assert await storage.values.compare_and_set(ConditionalWrite("counters", "key", b"1", b"2"))
    assert await storage.tasks.save_with_write(*arguments)
    assert await storage.values.get("counters", "key") == b"2"
    assert (await storage.tasks.load("t")).batches == [b"first", b"doomed"]


async def test_a_replica_neither_runs_nor_changes_the_tasks_and_jobs_of_another(url, open_backend):
    owner, other = await open_backend(url), await open_backend(url)
    await owner.tasks.save(build_record("t")._replace(wake_at=5, wait_label="timer"))
    await owner.jobs.enqueue(Job("push", "key", b""))
    await other.tasks.reschedule("t", 1)
    for record in (build_record("t"), build_record("t", 1)):
        with pytest.raises(TaskOwnershipConflict):
            await other.tasks.save_with_write(record, ConditionalWrite("state", "key", None, b"1"))
    assert (await other.tasks.load("t"))[1:] == ([b"first"], 5, False)
    assert (await other.tasks.list_due(9, 9), await other.tasks.count_suspended()) == ([], {})
    assert (await other.jobs.list_due("push", 9, 9), await other.values.get("state", "key")) == ([], None)


async def test_each_orphan_is_claimed_by_exactly_one_successor(postgres, url, open_backend):
    first, *successors = [await open_backend(url) for _ in range(4)]
    task_ids = [f"t{n:04}" for n in range(3000)]
    await asyncio.gather(
        *(first.tasks.save(build_record(task_id)) for task_id in task_ids),
        first.tasks.save(build_record("ended", state=COMPLETED)),
    )
    delete_first_lease(postgres, url)
    claimed_batches = await asyncio.gather(*(claim_active_ids(successor) for successor in successors))
    assert sorted(task_id for batch in claimed_batches for task_id in batch) == task_ids


async def test_unrenewed_lease_expires_after_ten_seconds_of_the_lease_clock(postgres, url, open_backend):
    successor = await open_backend(url)
    for number, age in ((8, 0), (9, 10)):
        await successor.tasks.save(build_record(f"t{number}"))
        insert_replica = f"INSERT INTO replicas OVERRIDING SYSTEM VALUE SELECT {number}, 0, seconds - {age} FROM clock"
        postgres.run_sql(
            f"SET search_path = depute_bank; {insert_replica}; UPDATE tasks SET replica = {number} WHERE replica = 1",
            url,
        )
    assert await wait_until_async(lambda: claim_active_ids(successor)) == ["t9"]


async def test_lease_renewal_survives_an_error_in_the_lease_lost_callback(
    postgres, url, open_backend, caplog, serve_commands
):
    store = await open_backend(url)
    await serve_commands(store, None, lambda reason: 1 / 0)
    for _ in range(2):
        postgres.run_sql("DELETE FROM depute_bank.replicas", url)
        await asyncio.to_thread(wait_until, lambda: postgres.run_sql("TABLE depute_bank.replicas", url), 10)
    assert "ZeroDivisionError" in caplog.text


_LISTENER = """
import asyncio, sys
from depute.settings import load_settings
from depute.storage.factory import open_storage

async def main():
    async with open_storage(load_settings(database=sys.argv[1]), "bank", ""):
        await asyncio.Event().wait()

asyncio.run(main())
"""


def test_frozen_replica_does_not_block_notification_queue_cleanup(postgres, url):
    """PostgreSQL retains notifications for the slowest listener, and a full queue fails every save."""
    backends = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND "
    with subprocess.Popen([sys.executable, "-c", _LISTENER, url]) as replica:
        try:
            wait_until(
                lambda: postgres.run_sql(backends + "query LIKE '%WITH tick%' AND pid != pg_backend_pid()", url) == "1"
            )
            replica.send_signal(signal.SIGSTOP)
            postgres.run_sql(
                "SELECT count(pg_notify('depute_bank', n || repeat('x', 7000))) FROM generate_series(1, 3000) n", url
            )
            wait_until(lambda: postgres.run_sql(backends + "wait_event = 'ClientWrite'", url) == "1")
            wait_until(lambda: postgres.run_sql(backends + "wait_event = 'ClientWrite'", url) == "0")
        finally:
            replica.kill()


async def test_startup_retries_a_starting_server_whose_host_has_two_addresses(open_backend, monkeypatch):
    def resolve_two_addresses(host, port, *arguments, **options):
        lookups.append(host)
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (f"127.0.0.{n}", port)) for n in (2, 1)]

    lookups = []
    with Postgres() as server:
        server.stop()
        monkeypatch.setattr(socket, "getaddrinfo", resolve_two_addresses)
        starting = asyncio.create_task(
            asyncio.to_thread(lambda: wait_until(lambda: len(lookups) > 1, 5) and server.start())
        )
        async with open_storage(
            load_settings(database=server.get_url().replace("127.0.0.1", "localhost")), "bank", ""
        ) as store:
            await store.tasks.save(build_record("t"))
        await starting


async def test_migration_blocked_by_a_frozen_replica_hits_the_lock_timeout(url, open_backend, monkeypatch):
    """Every other replica's statements queue behind it for as long as it waits."""
    await open_backend(url)
    monkeypatch.setattr("depute.storage.postgres.schema.MIGRATIONS", [*MIGRATIONS, "ALTER TABLE tasks ADD more text"])
    frozen = await asyncpg.connect(url)
    try:
        await frozen.prepare("DELETE FROM depute_bank.tasks")  # locks the table until it is executed
        with pytest.raises(SetupError, match="lock timeout"):
            await asyncio.wait_for(open_backend(url), 15)
    finally:
        await frozen.close()
    await open_backend(url)


# Commands


def build_command_handler(response):
    async def handle_command(task_id, command):
        return response

    return handle_command


@pytest.mark.parametrize("marker", [b"SELECT task_id, command", b"doomed"], ids=["reading", "replying"])
async def test_command_is_answered_after_the_owner_loses_a_connection(url, proxy, open_backend, marker, serve_commands):
    owner, sender = await open_backend(proxy.url), await open_backend(url)
    await owner.tasks.save(build_record("t"))
    proxy.fault, proxy.marker = "dropped", marker
    await serve_commands(owner, build_command_handler(b"doomed"), print)
    assert await sender.coordinator.send_command("t", b"cancel") == b"doomed"
    assert proxy.intercepted.is_set()


async def test_command_is_answered_by_the_successor_not_the_fenced_replica(postgres, url, open_backend, serve_commands):
    stale, successor = await open_backend(url), await open_backend(url)
    stale_received, successor_received, stale_has_replied = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def handle_on_stale(task_id, command):
        stale_received.set()
        await successor_received.wait()
        stale_has_replied.set()
        return b"stale"

    async def handle_on_successor(task_id, command):
        successor_received.set()
        await stale_has_replied.wait()
        await asyncio.wait([pending_command], timeout=0.5)
        return b"successor"

    await stale.tasks.save(build_record("t"))
    await serve_commands(stale, handle_on_stale, print)
    await serve_commands(successor, handle_on_successor, print)
    pending_command = asyncio.create_task(successor.coordinator.send_command("t", b"cancel"))
    await stale_received.wait()
    delete_first_lease(postgres, url)
    assert await claim_active_ids(successor) == ["t"]
    assert await pending_command == b"successor"


async def test_fenced_replica_claims_no_command_until_it_has_a_new_lease(postgres, url, open_backend, serve_commands):
    stale, sender, received_commands = await open_backend(url), await open_backend(url), []

    async def handle_command(task_id, command):
        received_commands.append(command)
        return b"stale"

    await sender.tasks.save(build_record("t", state=COMPLETED))  # any replica may handle its commands
    await asyncio.to_thread(postgres.run_sql, "ALTER TABLE depute_bank.replicas ADD CHECK (id < 3)", url)
    delete_first_lease(postgres, url)
    await serve_commands(stale, handle_command, print)
    pending_command = asyncio.create_task(sender.coordinator.send_command("t", b"cancel"))
    await asyncio.wait([pending_command], timeout=1.5)
    await serve_commands(sender, build_command_handler(b"live"), print)
    assert (await pending_command, received_commands) == (b"live", [])


# Notifications


async def test_save_notifies_other_replicas_across_a_database_restart():
    async def save_and_check_notified():
        with suppress(Unavailable):
            await writer.tasks.save(build_record("t", next(starts)))
        return saved.is_set()

    starts = itertools.count(1)
    with Postgres() as server:
        settings = load_settings(database=server.get_url())
        async with open_storage(settings, "bank", "") as writer, open_storage(settings, "bank", "") as reader:
            with reader.coordinator.watch_task("t") as saved, reader.coordinator.watch_task("other") as other:
                await wait_until_async(save_and_check_notified)
                await asyncio.to_thread(server.restart)
                saved.clear()
                await wait_until_async(save_and_check_notified)
            assert not other.is_set()


async def test_a_large_takeover_claims_the_tasks_that_are_due_soonest(postgres, url, open_backend, monkeypatch):
    monkeypatch.setattr("depute.storage.postgres.tasks._MAX_CLAIMED_TASKS", 1)  # one statement for each round
    first, second = await open_backend(url), await open_backend(url)
    records = [build_record(f"t{index}")._replace(wake_at=index, wait_label="timer") for index in range(1200, 0, -1)]
    await asyncio.gather(*map(first.tasks.save, [*records, build_record("active")]))
    delete_first_lease(postgres, url)
    command = "INSERT INTO depute_bank.commands (task_id, command, expires) VALUES ('t1200', '', now())"
    postgres.run_sql(command, url)

    assert await second.tasks.claim_orphaned() == (["active"], True)
    assert await second.tasks.list_due(9999, 9999) == ["t1200"]
    assert await second.tasks.claim_orphaned() == ([], True)
    assert await second.tasks.list_due(9999, 9999) == [*(f"t{index}" for index in range(1, 501)), "t1200"]
    assert await second.tasks.get_next_wake_at(500) == 1200
