"""The storage contract on both databases, PostgreSQL startup, and copying from SQLite to PostgreSQL."""

import asyncio
import random
import sys
from contextlib import AsyncExitStack

import pytest
from pydantic import SecretStr

from depute import Agent, Runtime, SyncNetwork
from depute.engine.log.task_log import STORED_STATES
from depute.errors import SetupError
from depute.protocol.models import OPEN_STATES
from depute.settings import load_settings
from depute.storage.factory import open_storage
from depute.storage.interfaces import ConditionalWrite, Job, StoredTask, TaskOwnershipConflict, TaskQuery
from depute.storage.postgres.copying import Source, copy_stores
from support.cli import run_cli
from support.external_agents import build_task, run_fake_agent
from support.ports import reserve_port
from support.servers import serve_agent, serve_network
from support.storage import COMPLETED, WORKING, build_record, claim_active_ids
from support.waiting import wait_until

UNUSUAL_TEXTS = ["nul\0here", "nul\0there", "".join(random.Random(1).choices("abcdefghijklmnopqrstuvwxyzé中", k=9000))]
system = pytest.mark.system


async def count_tasks(store, *states, **filters):
    return (await store.tasks.list_page(TaskQuery(states=list(states), limit=1, **filters)))[1]


@pytest.fixture
def url(postgres):
    return postgres.create_database()


@pytest.fixture
async def open_backend(tmp_path):
    async with AsyncExitStack() as stack:
        yield lambda url, name="bank": stack.enter_async_context(
            open_storage(load_settings(data=tmp_path, database=url), name, "tasks.db")
        )


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=system)])
def database_url(request):
    return request.getfixturevalue("url") if request.param == "postgres" else None


@pytest.fixture
async def store(database_url, open_backend):
    return await open_backend(database_url)


async def test_saves_append_batches_and_a_repeated_offset_replaces(store):
    last = build_record("t", 5, b"third", COMPLETED)
    for record in (build_record("t"), build_record("t", 2, b"short"), build_record("t", 2, b"longer"), last, last):
        await store.tasks.save(record)
    assert await store.tasks.load("t") == StoredTask(last.head, [b"first", b"longer", b"third"], None, False)
    assert await asyncio.gather(*map(store.tasks.measure_size, ["t", "absent"])) == [16, None]
    assert [await count_tasks(store, WORKING), await count_tasks(store, COMPLETED)] == [0, 1]
    for entries in (b"cleared", b"too late"):
        await store.tasks.amend(build_record("t", 6, entries, COMPLETED))
    assert (await store.tasks.load("t")).batches[3:] == [b"cleared"]


async def test_a_save_with_the_same_head_keeps_earlier_batches_and_updates_the_other_columns(store):
    first = build_record("t")
    second = first._replace(start=1, entries=b"second")
    for record in (first, second, second):
        await store.tasks.save(record)
    assert await store.tasks.load("t") == StoredTask(first.head, [b"first", b"second"], None, True)
    await store.tasks.save(first._replace(start=2, entries=b"third", wake_at=5, wait_label="timer"))
    assert await store.tasks.load("t") == StoredTask(first.head, [b"first", b"second", b"third"], 5, True)
    assert await count_tasks(store, WORKING) == 1


async def test_large_write_triggers_a_wal_checkpoint_during_concurrent_saves(open_backend, tmp_path):
    store, large = await open_backend(None), b"x" * 2_000_000
    await store.tasks.save(build_record("large", entries=large))
    await asyncio.gather(*(store.tasks.save(build_record(f"t{n}")) for n in range(300)))
    await asyncio.to_thread(wait_until, lambda: (tmp_path / "bank/tasks.db").stat().st_size > len(large))
    assert (await store.tasks.load("large")).batches == [large]
    assert await count_tasks(store, WORKING) == 301


async def test_nul_and_long_keys_stay_distinct_and_fail_no_batch(store):
    records = [build_record(f"t{n}", owner=text, context=text) for n, text in enumerate(["plain", *UNUSUAL_TEXTS])]
    await asyncio.gather(*map(store.tasks.save, records))
    loaded = await asyncio.gather(*map(store.tasks.load, ["t0", *UNUSUAL_TEXTS]))
    assert [bool(record) for record in loaded] == [True, False, False, False]
    for record in records:
        for query in ({"owner": record.owner}, {"context_id": record.context_id}):
            assert await store.tasks.list_page(TaskQuery(states=[WORKING], limit=9, **query)) == ([record.head], 1)
        await store.values.put("notes", f"{record.owner} a", b"a")
        await store.values.put("notes", f"{record.owner} b", b"b")
    for record in records:
        assert list((await store.values.list_prefix("notes", f"{record.owner} ")).values()) == [b"a", b"b"]


async def test_concurrent_large_saves_are_all_stored(store):
    records = [build_record(f"t{n}", entries=bytes([n]) * 7_000_000) for n in range(7)]
    await asyncio.gather(*map(store.tasks.save, records))
    assert [(await store.tasks.load(record.id)).batches == [record.entries] for record in records] == [True] * 7


async def test_expiry_leaves_a_tombstone_and_deletes_the_tasks_values(store):
    for record in (
        build_record("old"),
        build_record("old", 2, state=COMPLETED),
        build_record("new", state=COMPLETED, updated=9),
        build_record("open"),
    ):
        await store.tasks.save(record)
    await store.values.put("hooks", "old", b"x", "old")
    assert not await store.tasks.delete_expired([COMPLETED], 5, 0, 10)
    assert await store.tasks.load("old") == StoredTask(build_record("old", state=COMPLETED).head, [], None, False)
    assert await store.tasks.measure_size("old") == 0
    assert (await store.values.list_prefix("hooks"), await count_tasks(store, WORKING, COMPLETED)) == ({}, 2)
    await store.tasks.delete_expired([COMPLETED], 5, 5, 10)
    assert await store.tasks.load("old") is None


async def test_compare_and_set_writes_only_when_the_expected_value_matches(store):
    steps = [
        (b"a", b"b"),
        (None, None),
        (None, b"a"),
        (None, b"b"),
        (None, None),
        (b"a", b""),
        (b"a", None),
        (b"", None),
    ]
    assert [await store.values.compare_and_set(ConditionalWrite("k", "key", *step)) for step in steps] == [
        0,
        1,
        1,
        0,
        0,
        1,
        0,
        1,
    ]
    assert await store.values.list_prefix("k") == {}
    assert (
        sum(
            await asyncio.gather(
                *(store.values.compare_and_set(ConditionalWrite("k", "key", None, b"%d" % n)) for n in range(9))
            )
        )
        == 1
    )


@pytest.mark.parametrize("expected", [None, b"old"])
@pytest.mark.parametrize("value", [None, b"new"])
async def test_save_with_write_stores_both_or_neither(store, expected, value):
    await store.tasks.save(build_record("t"))
    record = build_record("t", 1, b"second")._replace(wake_at=5, wait_label="timer")
    write = ConditionalWrite("state", "key", expected, value)
    await store.values.put("state", "key", b"other")
    assert not await store.tasks.save_with_write(record, write)
    assert (await store.tasks.load("t")).batches == [b"first"]
    assert await store.values.compare_and_set(ConditionalWrite("state", "key", b"other", expected))
    assert await store.tasks.save_with_write(record, write)
    assert await store.tasks.load("t") == StoredTask(record.head, [b"first", b"second"], 5, True)
    assert await store.values.get("state", "key") == value


async def test_a_repeated_save_with_write_applies_nothing_twice(store):
    await store.tasks.save(build_record("t"))
    record, write = build_record("t", 1, b"second"), ConditionalWrite("state", "key", None, b"1")
    assert await store.tasks.save_with_write(record, write)
    await store.values.delete("state", "key")  # the condition holds again
    assert await store.tasks.save_with_write(record, write)
    last = build_record("t", 2, b"third", COMPLETED), ConditionalWrite("state", "last", None, b"2", "t")
    assert [await store.tasks.save_with_write(*call) for call in (last, last, (record, write))] == [True] * 3
    assert await store.tasks.load("t") == StoredTask(last[0].head, [b"first", b"second", b"third"], None, False)
    assert (await store.values.list_prefix("state"), await count_tasks(store, COMPLETED)) == ({"last": b"2"}, 1)
    for unowned in (build_record("t", 3), build_record("unsaved")):
        with pytest.raises(TaskOwnershipConflict):
            await store.tasks.save_with_write(unowned, write)
    await store.tasks.delete_expired([COMPLETED], 5, 0, 10)
    assert await store.values.list_prefix("state") == {}


async def test_load_tail_starts_at_the_save_that_contains_the_index(store):
    saves = {0: b"a", 2: b"b", 5: b"c"}
    for start, entries in saves.items():
        await store.tasks.save(build_record("t", start, entries))
    for index, start in {0: 0, 1: 0, 2: 2, 4: 2, 5: 5, 9: 5}.items():
        batches = [entries for offset, entries in saves.items() if offset >= start]
        assert await store.tasks.load_tail("t", index) == (
            start,
            StoredTask(build_record("t").head, batches, None, True),
        )
    assert await store.tasks.load_tail("absent", 0) is None


async def test_suspended_tasks_are_listed_rescheduled_and_counted(store):
    tasks = store.tasks
    for task_id, owner, wake_at in (("late", "ada", 30), ("early", "ada", 10), ("hashed", UNUSUAL_TEXTS[2], 20)):
        await tasks.save(build_record(task_id, owner=owner)._replace(wake_at=wake_at, wait_label="timer"))
    await tasks.save(build_record("active"))
    await tasks.save(build_record("ended", state=COMPLETED)._replace(wake_at=1, wait_label="timer"))
    assert await tasks.count_suspended() == {("ada", "timer"): 2, (UNUSUAL_TEXTS[2], "timer"): 1}
    assert [await tasks.list_due(9, 9), await tasks.list_due(20, 9)] == [[], ["early", "hashed"]]
    await tasks.reschedule("late", 5)
    await tasks.reschedule("active", 1)
    assert await tasks.list_due(99, 2) == ["late", "early"]
    await tasks.save(build_record("late", 1))
    assert await tasks.list_due(99, 9) == ["early", "hashed"]


async def test_orphans_are_claimed_once_after_a_restart(database_url, tmp_path, open_backend):
    async with open_storage(load_settings(data=tmp_path, database=database_url), "bank", "tasks.db") as previous:
        suspended = build_record("suspended")._replace(wake_at=5, wait_label="timer")
        for record in (
            build_record("active"),
            suspended,
            build_record("ended", state=COMPLETED),
            build_record("unknown", state="OUTCOME_UNKNOWN"),
        ):
            await previous.tasks.save(record)
        await previous.jobs.enqueue(job := Job("push", "key", b"payload", 3))
    store = await open_backend(database_url)
    assert [await store.tasks.claim_orphaned() for _ in range(2)] == [(["active"], True), ([], False)]
    assert [await store.jobs.claim_orphaned(kind) for kind in ("other", "push", "push")] == [[], [job], []]
    assert (await store.tasks.list_due(5, 9), await store.jobs.list_due("push", 3, 9)) == (["suspended"], [job])


async def test_only_tasks_in_an_open_state_are_owned(store):
    await asyncio.gather(*(store.tasks.save(build_record(state, state=state)) for state in STORED_STATES))
    assert {state for state in STORED_STATES if (await store.tasks.load(state)).is_owned} == set(OPEN_STATES)


async def test_jobs_are_replaced_deleted_and_listed_by_due_time(store):
    jobs = [Job("push", key, b"payload", due_at) for key, due_at in zip(UNUSUAL_TEXTS, (30, 20, 10), strict=True)]
    for job in (jobs[0]._replace(payload=b"replaced", due_at=0), *jobs, Job("other", UNUSUAL_TEXTS[2], b"")):
        await store.jobs.enqueue(job)
    assert await store.jobs.list_due("push", 20, 9) == [jobs[2], jobs[1]]
    assert await store.jobs.list_due("push", 99, 1) == [jobs[2]]
    await store.jobs.delete("push", UNUSUAL_TEXTS[2])
    assert await store.jobs.list_due("push", 99, 9) == [jobs[1], jobs[0]]
    assert await store.jobs.list_due("other", 0, 9) == [Job("other", UNUSUAL_TEXTS[2], b"")]


async def test_get_matches_a_whole_key_and_list_prefix_every_extension(store):
    keys = ["ab", "ab\U0010ffff!", "b"]
    for key in keys:
        await store.values.put("notes", key, key.encode())
    assert [await store.values.get("notes", key) for key in ("a", "ab")] == [None, b"ab"]
    assert (list(await store.values.list_prefix("notes", "ab")), await store.values.get("other", "ab")) == (
        keys[:2],
        None,
    )


async def test_a_tombstone_keeps_no_content_and_a_pure_task_leaves_none(store):
    head = b'{"call":{"id":"t","statement":"s"},"status":{"message":"s"},"standing":{"waits":["s"],"approval":1}}'
    await store.tasks.save(build_record("t", state=COMPLETED)._replace(head=head))
    await store.tasks.save(build_record("pure", state=COMPLETED)._replace(leaves_tombstone=False))
    assert [await store.tasks.delete_expired([COMPLETED], 5, 0, 1) for _ in range(3)] == [True, True, False]
    assert (await store.tasks.load("t")).head == b'{"call":{"id":"t"},"status":{},"standing":{"approval":1}}'
    assert await store.tasks.load("pure") is None


async def test_a_tombstone_keeps_no_comment_or_edit(store):
    head = b'{"standing":{"approval":{"by":"ada","decisions":["s"],"editedArguments":{"s":1}}}}'
    await store.tasks.save(build_record("t", state=COMPLETED)._replace(head=head))
    await store.tasks.delete_expired([COMPLETED], 5, 0, 10)
    assert (await store.tasks.load("t")).head == b'{"standing":{"approval":{"by":"ada"}}}'


async def test_a_command_reaches_the_owner_and_its_save_is_notified(store):
    async def handle_command(task_id, command):
        await store.tasks.save_with_write(
            build_record(task_id, 1, command), ConditionalWrite("state", "key", None, b"1")
        )
        return b"response"

    await store.tasks.save(build_record("t"))
    server = asyncio.create_task(store.coordinator.serve_commands(handle_command, print))
    with store.coordinator.watch_task("t") as saved:
        assert await asyncio.create_task(store.coordinator.send_command("t", b"cancel")) == b"response"
        await asyncio.wait_for(saved.wait(), 30)
        saved.clear()
        await store.tasks.save(build_record("t", 2, b"last"))
        await asyncio.wait_for(saved.wait(), 30)
    server.cancel()
    assert (await store.tasks.load("t")).batches == [b"first", b"cancel", b"last"]


@pytest.mark.parametrize(
    "url", ["mysql://u:hunter2@h/d", "postgresql://u:hunter2/x@h/d", "postgres://u:x@hunter2@h/d", "hunter2"]
)
def test_invalid_url_error_omits_the_password(url):
    with pytest.raises(SetupError, match="database: the URL must have the form") as rejection:
        load_settings(database=url)
    assert "hunter2" not in f"{rejection.value} {load_settings(database='postgresql://u:hunter2@h/d')!r}"


async def test_missing_postgres_extra_is_named_in_the_error(open_backend, monkeypatch):
    monkeypatch.setitem(sys.modules, "asyncpg", None)
    with pytest.raises(SetupError, match=r"depute\[postgres\]"):
        await open_backend("postgresql://127.0.0.1/none")


@system
async def test_authentication_error_omits_the_password(postgres, url, open_backend):
    with pytest.raises(SetupError, match="authentication failed") as rejection:
        await open_backend(url.replace(postgres.password, "hunter2"))
    assert "hunter2" not in str(rejection.value)


@system
async def test_replicas_start_concurrently_and_a_newer_format_is_rejected(postgres, url, open_backend):
    names = ["bank", "bank", "bank", "a-b", "a_b", "x" * 62 + "a", "x" * 62 + "b"]
    stores = await asyncio.gather(*(open_backend(url, name) for name in names))
    assert [
        await replica.values.compare_and_set(ConditionalWrite("k", "key", None, b"mine")) for replica in stores
    ] == [
        1,
        0,
        0,
        1,
        1,
        1,
        1,
    ]
    postgres.run_sql("INSERT INTO depute_bank.migrations VALUES (99)", url)
    with pytest.raises(SetupError, match="format 99"):
        await open_backend(url)


@system
async def test_exactly_one_of_two_concurrent_first_saves_succeeds(url, open_backend):
    a, b = await open_backend(url), await open_backend(url)
    records = [build_record(f"t{n}", owner=f"o{n % 7}") for n in range(2000)]
    results = await asyncio.gather(
        *map(a.tasks.save, records), *map(b.tasks.save, reversed(records)), return_exceptions=True
    )
    pairs = zip(results[:2000], reversed(results[2000:]), strict=True)
    assert {frozenset(map(type, pair)) for pair in pairs} == {frozenset({type(None), TaskOwnershipConflict})}
    assert await count_tasks(a, WORKING) == 2000


@system
async def test_task_counts_persist_after_their_connections_close(postgres, url, open_backend):
    for n in range(3):
        async with open_storage(load_settings(database=url), "bank", "") as store:
            await store.tasks.save(build_record(f"t{n}"))
    store = await open_backend(url)
    while postgres.run_sql("SELECT count(*) FROM depute_bank.counts", url) != "1":
        await store.tasks.delete_expired([COMPLETED], 0, 0, 10)
    assert await count_tasks(store, WORKING) == 3


# Copying from SQLite

front, bank = Agent("front", "Coordinates."), Agent("bank", "Pays.")
paid = []


@front.skill(effect="idempotent", approval=False)
async def claim(runtime: Runtime) -> int:
    """Delegates."""
    return await runtime.delegate("bank.pay", {"amount": 11})


@bank.skill(approval=lambda amount: amount > 10)
def pay(amount: int) -> int:
    """Pays."""
    paid.append(amount)
    return amount


def run_database_copy(source, url):
    return run_cli("database", "copy", source, url, status=None, in_process=False)


@system
def test_copied_network_resumes_on_postgres(tmp_path, url):
    port = reserve_port()
    with (
        serve_network([front, bank], tmp_path, port) as server,
        SyncNetwork(server.url, token=server.local_token) as network,
    ):
        token, waiting = server.local_token, network.start("front.claim")
        network.call("bank.pay", {"amount": 1}, key="k", conversation="long" * 60)
        [approval_wait] = wait_until(lambda: waiting.refresh() and waiting.waits)
        assert "Stop it first" in run_database_copy(tmp_path, url).stderr
    first_copy = run_database_copy(tmp_path, url)
    assert first_copy.returncode == 0 and "bank, with 2 tasks" in first_copy.stderr
    second_copy = run_database_copy(tmp_path / "bank", url)
    assert second_copy.returncode == 1 and "has data of bank already" in second_copy.stderr
    with (
        serve_network([front, bank], tmp_path / "elsewhere", port, database=url),
        SyncNetwork(server.url, token=token) as network,
    ):
        assert network.call("bank.pay", {"amount": 1}, key="k", conversation="long" * 60) == 1
        waiting = network.attach(waiting.id)
        waiting.approve(approval_wait)
        assert (waiting.wait(for_people=True), paid) == (11, [1, 11])


@system
async def test_copy_is_complete_and_atomic(tmp_path, url, open_backend):
    ids = ["open", "ended", "deleted", "suspended"]
    for name in ("bank", "front"):
        async with open_storage(load_settings(data=tmp_path), name, "tasks.db") as store:
            for item in (
                build_record("open"),
                build_record("open", 1, b"large" * 300_000),
                build_record("open", 2, b"more"),
                build_record("ended", entries=b"large" * 300_000, state=COMPLETED, updated=9),
                build_record("deleted", state=COMPLETED),
            ):
                await store.tasks.save(item)
            await store.values.put("hooks", "ended", b"x", "ended")
            await store.tasks.save(
                build_record("suspended", owner=UNUSUAL_TEXTS[0])._replace(wake_at=7, wait_label="timer")
            )
            await store.jobs.enqueue(job := Job("push", "key", b"payload", 3))
            await store.tasks.delete_expired([COMPLETED], 5, 0, 10)
            saved = [await store.tasks.load(item) for item in ids]
    sources = [Source(name, tmp_path / name / "tasks.db", {}) for name in ("bank", "front")]
    conflicting_store = await open_backend(url, "front")
    await conflicting_store.values.put("notes", "key", b"x")
    with pytest.raises(SetupError, match="has data of front"):
        await copy_stores(sources, SecretStr(url))
    await conflicting_store.values.delete("notes", "key")
    assert await copy_stores(sources, SecretStr(url)) == [3, 3]
    store = await open_backend(url)
    assert (await claim_active_ids(store), await count_tasks(store, WORKING, COMPLETED)) == (["open"], 3)
    assert [await store.tasks.load(item) for item in ids] == saved
    assert await store.tasks.count_suspended() == {(UNUSUAL_TEXTS[0], "timer"): 1}
    assert await store.jobs.claim_orphaned("push") == [job]
    assert await store.values.list_prefix("hooks") == {"ended": b"x"}


@system
def test_external_agent_tasks_are_separate_from_a_local_agent_of_the_same_name(tmp_path, url):
    with run_fake_agent(name="bank") as peer:
        peer.script["SendMessage"] = {"task": build_task("COMPLETED", "theirs")}
        with serve_network([front], tmp_path), SyncNetwork(data=tmp_path) as network:
            assert network.call(f"{network.register(peer.url).name}.do", {"message": "go"}, key="k") == "theirs"
        assert run_database_copy(tmp_path, url).returncode == 0
        with serve_network([front], tmp_path, database=url), SyncNetwork(data=tmp_path) as network:
            assert network.call("bank.do", {"message": "go"}, key="k") == "theirs"
        assert len(peer.get_requests("SendMessage")) == 1
        with serve_network([front, bank], tmp_path, database=url), SyncNetwork(data=tmp_path) as network:
            assert network.tasks("bank")[0] == []


@system
def test_keys_that_differ_from_the_databases_are_rejected(tmp_path, url):
    with serve_agent(bank, tmp_path / "a", database=url), serve_agent(bank, tmp_path / "b"):
        pass
    with pytest.raises(SetupError, match="other keys"), serve_agent(bank, tmp_path / "b", database=url):
        pass


def test_copy_without_a_source_database_reports_an_error(tmp_path):
    rejection = run_database_copy(tmp_path, "postgresql://u:hunter2@127.0.0.1/none")
    assert rejection.returncode == 2 and "no tasks.db" in rejection.stderr and "hunter2" not in rejection.stderr
