"""What the audit log records, who may export it, and how long it keeps what."""

import asyncio
import csv
import json
import stat
import threading
from contextlib import ExitStack
from datetime import UTC, datetime
from functools import partial

import pytest

from depute import Agent, ApprovalPolicy, OutcomeUnknown, Runtime, SkillError, TaskError
from depute.protocol.delegation import get_task_info
from depute.protocol.errors import Unavailable
from depute.settings import load_settings
from depute.storage.factory import open_storage
from depute.storage.interfaces import AuditRow
from depute.storage.sqlite.tasks import SqliteTaskStore
from support.cli import run_cli
from support.databases import Databases
from support.servers import serve_agent, serve_network
from support.storage import build_record
from support.waiting import wait_until

pytestmark = pytest.mark.both_stores

bank, desk = Agent("bank", "Pays."), Agent("desk", "Asks.")


@bank.skill(approval=ApprovalPolicy(min_approvers=2, editable=["amount"]))
def pay(amount: int) -> int:
    """Use to pay."""
    return amount


@bank.skill(effect="idempotent", approval=False)
def note(text: str) -> None:
    """Use to note."""
    if text == "fail":
        raise SkillError("It failed.")


@bank.skill(effect="idempotent", approval=False, sensitive=True)
def diagnose(text: str) -> None:
    """Use to diagnose."""


@bank.skill(approval=False, timeout=0.01)
async def hang() -> None:
    """Use to time out."""
    await asyncio.Event().wait()


@desk.skill(effect="pure")
async def ask(runtime: Runtime) -> str:
    """Use to ask."""
    return await runtime.ask_caller("Why?")


@desk.skill(effect="pure")
def add(a: int, b: int) -> int:
    """Use to add."""
    return a + b


def export_rows(data, *options):
    return [json.loads(line) for line in run_cli("audit", "export", *options, data=data).stdout.splitlines()][:-1]


def wait_for_person(handle):
    wait_until(lambda: handle.refresh() and handle.waits)
    return handle


def test_a_retry_records_only_its_own_signals(tmp_path, connect):
    agent, attempts = Agent("bank", "Waits."), []

    def fail_once() -> None:
        attempts.append(len(attempts))
        if len(attempts) == 1:
            raise SkillError("It failed.")

    @agent.skill(effect="idempotent", approval=False)
    async def ship(runtime: Runtime) -> None:
        """Use to ship."""
        await runtime.wait_for_signal("paid")
        await runtime.step(fail_once)
        await runtime.wait_for_signal("delivered")

    with serve_agent(agent, tmp_path) as server:
        (failed := connect(server).start("ship")).send_signal("paid", 1)
        with pytest.raises(TaskError):
            failed.wait()
        (retry := failed.retry()).send_signal("delivered", 2)
        retry.wait()
        signals = [
            (row["task_id"], row["details"]["name"]) for row in export_rows(tmp_path) if row["action"] == "signal"
        ]
    assert signals == [(failed.id, "paid"), (retry.id, "delivered")]


@pytest.mark.sqlite_only
def test_a_retry_that_races_with_a_clear_is_recorded_before_its_effect(tmp_path, connect, monkeypatch):
    amend, has_raced = SqliteTaskStore.amend, threading.Event()

    async def amend_after_clear(store, record):
        if not has_raced.is_set():
            has_raced.set()
            await asyncio.to_thread(other.clear, record.id)
        await amend(store, record)

    monkeypatch.setattr(SqliteTaskStore, "amend", amend_after_clear)
    with serve_agent(bank, tmp_path) as server:
        other = connect(server)
        with pytest.raises(OutcomeUnknown):
            (failed := connect(server).start("hang")).wait()
        with pytest.raises(OutcomeUnknown):
            (retry := failed.retry(repeat_unknown=True)).wait()
        assert get_task_info(failed.refresh()).retried_as == retry.id
        actions = [(row["action"], row["task_id"]) for row in export_rows(tmp_path)]
    actions.remove(("clear", failed.id))
    assert actions == [("effect", failed.id), ("retry", failed.id), ("effect", retry.id)]


def test_every_action_is_recorded_once_with_its_actor_and_arguments(tmp_path, connect):
    data = tmp_path / "data"
    run_depute = partial(run_cli, data=data)
    with serve_network([bank, desk], data) as broker:
        ada = connect(broker, ada_token := broker.issue_token("ada"))
        bob, eve = (connect(broker, broker.issue_token(name, approver=True)) for name in ("bob", "eve"))
        paid = wait_for_person(ada.start("bank.pay", {"amount": 900}))
        bob.attach(paid.id).approve(arguments={"amount": 500}, comment="=1+1;=2+2")
        [wait] = (handle := eve.attach(paid.id)).waits
        handle.approve(wait), handle.wait(), handle.approve(wait)
        eve.attach(wait_for_person(ada.start("bank.pay", {"amount": 1})).id).deny(reason="No receipt")
        with pytest.raises(OutcomeUnknown):
            (unknown := ada.start("bank.hang")).wait()
        bob.clear(unknown.id), eve.clear(unknown.id)
        with pytest.raises(TaskError):
            (failed := ada.start("bank.note", {"text": "fail"})).wait()
        with pytest.raises(TaskError):
            bob.attach(failed.id).retry().wait()
        ada.call("bank.diagnose", {"text": "private"})
        ada.call("desk.add", {"a": 1, "b": 2})
        (answered := wait_for_person(ada.start("desk.ask"))).answer("Travel")
        answered.wait()
        middle = datetime.now(UTC).isoformat()
        (canceled := wait_for_person(ada.start("desk.ask"))).send_signal("go", {"speed": 3})
        bob.attach(canceled.id).cancel()

        rows = export_rows(data)
        assert [[row[name] for name in ("agent", "action", "actor", "outcome", "arguments")] for row in rows] == [
            ["bank", "edit", "person:bob", "", {"amount": 500}],
            ["bank", "approve", "person:bob", "", {"amount": 500}],
            ["bank", "approve", "person:eve", "", {"amount": 500}],
            ["bank", "effect", "person:ada", "completed", {"amount": 500}],
            ["bank", "deny", "person:eve", "", {"amount": 1}],
            ["bank", "effect", "person:ada", "unknown", {}],
            ["bank", "clear", "person:bob", "", {}],
            ["bank", "effect", "person:ada", "failed", {"text": "fail"}],
            ["bank", "retry", "person:bob", "", {"text": "fail"}],
            ["bank", "effect", "person:ada", "failed", {"text": "fail"}],
            ["bank", "effect", "person:ada", "completed", {"withheld": "sensitive"}],
            ["desk", "answer", "person:ada", "", {}],
            ["desk", "signal", "person:ada", "", {}],
            ["desk", "cancel", "person:bob", "", {}],
        ]
        assert [rows[index]["details"] for index in (0, 1, 4, 11, 12)] == [
            {"edits": [{"field": "amount", "old": 900, "new": 500}]},
            {"comment": "=1+1;=2+2"},
            {"comment": "No receipt"},
            {"question": "Why?", "value": "Travel"},
            {"name": "go", "value": {"speed": 3}},
        ]
        assert {row["requester"] for row in rows} == {"person:ada"} and rows[0]["task_id"] == paid.id
        assert export_rows(data, "--since", middle) == rows[-2:]
        assert export_rows(data, "--until", middle, "--agent", "desk") == rows[-3:-2]

        path = tmp_path / "audit.csv"
        assert (
            "Only an approver" in run_depute("audit", "export", "--output", path, "--token", ada_token, status=1).stderr
        )
        assert not path.exists()
        run_depute("audit", "export", "--output", path)
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        assert json.loads(list(csv.DictReader(path.open(encoding="utf-8-sig")))[1]["details"]) == rows[1]["details"]
        assert "intact: 14 records" in run_depute("audit", "verify", path, "--online").stderr
    with serve_network([bank, desk], other := tmp_path / "other") as broker:
        for _ in range(11):
            connect(broker).call("bank.note", {"text": "other"})
        export_rows(other)
        assert (
            "Record 11 of bank has another hash"
            in run_cli("audit", "verify", path, "--online", data=other, status=1).stderr
        )


def test_records_outlive_their_tasks_under_their_own_retention(tmp_path, connect):
    data, path = tmp_path / "data", tmp_path / "audit.jsonl"

    def run_until_deleted(text, **options):
        with serve_agent(bank, data, retention=0.01, **options) as server:
            call = partial(connect(server).start, "note", {"text": text}, key=text)
            wait_until(lambda: get_task_info(call().task).deleted)
            run_cli("audit", "export", "--output", path, data=data)
            return export_rows(data), run_cli("audit", "verify", path).stdout

    rows, _ = run_until_deleted("first secret", audit_retention="1d")
    assert [row["arguments"] for row in rows] == [{"text": "first secret"}]
    rows, summary = run_until_deleted("second secret")
    assert [(row["actor"], row["arguments"]) for row in rows] == [("person:local", None)] * 2
    assert "records 1 to 2 (2 with erased arguments)" in summary
    assert "records 3 to 3" in run_until_deleted("third", audit_retention=0.01)[1]
    assert not any(b" secret" in file.read_bytes() for file in data.rglob("tasks.db*"))


@pytest.mark.sqlite_only
def test_a_save_that_commits_but_reports_a_failure_is_recorded_once(tmp_path, connect, monkeypatch):
    save_batch, failed = SqliteTaskStore._save_batch, threading.Event()

    async def fail_after_commit(store, records):
        results = await save_batch(store, records)
        if not failed.is_set() and any(record.audit for record in records):
            failed.set()
            raise Unavailable("The connection was lost.")
        return results

    monkeypatch.setattr(SqliteTaskStore, "_save_batch", fail_after_commit)
    with serve_agent(bank, tmp_path) as server:
        connect(server).call("note", {"text": "x" * 40_000})
        [row] = export_rows(tmp_path)
    assert failed.is_set() and row["arguments"]["text"]["omitted_bytes"] == 40_000


async def test_the_store_adds_only_the_new_entries_of_a_repeated_save_and_one_row_for_each_number(tmp_path):
    async with open_storage(
        load_settings(data=tmp_path, database=Databases.get_url(tmp_path)), "a", "tasks.db"
    ) as store:
        for start, audit in [(0, b"1\n"), (0, b"1\n"), (0, b"1\n2\n"), (1, None), (1, b"3\n"), (2, b"3\n")]:
            await store.tasks.save(build_record("task", start)._replace(audit=audit))
        batches = await store.audit.list_pending(await store.audit.get_last_batch_id())
        assert [entry for batch in batches for entry in batch.entries] == [b"1", b"2", b"3", b"3"]
        rivals = [[AuditRow(number, 0, 0, name, None) for number in (1, 2)] for name in (b"first", b"second")]
        await asyncio.gather(*(store.audit.append_rows(rows, [batches[index].id]) for index, rows in enumerate(rivals)))
        assert await store.audit.list_rows(range(1, 9)) in rivals
        assert len(await store.audit.list_pending(batches[-1].id)) == len(batches) - 1


@pytest.mark.system
def test_replicas_share_one_chain_that_continues_the_copied_one(postgres, tmp_path, connect):
    url, directories = postgres.create_database(), [tmp_path / "first", tmp_path / "second"]
    with serve_agent(bank, directories[0], database=None) as server:
        connect(server).call("note", {"text": "chained"})
        export_rows(directories[0])
        connect(server).call("note", {"text": "pending"})
    run_cli("database", "copy", directories[0], url)
    with ExitStack() as stack:
        replicas = [connect(stack.enter_context(serve_agent(bank, data, database=url))) for data in directories]
        handles = [replicas[index % 2].start("note", {"text": str(index)}) for index in range(250)]
        for handle in handles:
            handle.wait()
        run_cli("audit", "export", "--output", path := tmp_path / "audit.jsonl", data=directories[1])
        assert "records 1 to 252" in run_cli("audit", "verify", path, "--online", data=directories[0]).stdout
    texts = [json.loads(line)["arguments"]["text"] for line in path.read_text().splitlines()[:-1]]
    assert texts[:2] == ["chained", "pending"] and sorted(map(int, texts[2:])) == list(range(250))
