"""Backups of running servers, and the quarantine of what a restore brings back."""

import json
import sqlite3
import stat
import subprocess
import threading
import zipfile
from collections import Counter
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from bench.postgres import find_binary_directory

from depute import Agent, NeedsPerson, Runtime
from depute.auth.signing import get_agent_audience
from depute.protocol.delegation import get_task_info
from depute.protocol.errors import Forbidden, Unauthenticated, UnsupportedOperation
from depute.protocol.models import OPEN_STATES, TaskState
from fixtures.format1.loader import restore_fixture
from support.cli import run_cli
from support.ports import reserve_port
from support.servers import HTTP, run_http_server, serve_agent, serve_network
from support.waiting import wait_until

effects = Counter()
bank, desk = Agent("bank", "Pays."), Agent("desk", "Handles claims.")


@pytest.fixture(autouse=True)
def _reset_effects():
    effects.clear()


def count_effect(name: str) -> None:
    effects[name] += 1


@bank.skill
def pay(amount: int, runtime: Runtime) -> str:
    """Use to pay."""
    count_effect(f"pay {amount}")
    return f"{amount} for {runtime.caller.person}"


@bank.skill(effect="idempotent")
async def ship(runtime: Runtime) -> None:
    """Use to ship after a signal."""
    await runtime.step(count_effect, "reserve")
    runtime.add_compensation(count_effect, "release")
    await runtime.wait_for_signal("go")
    await runtime.step(count_effect, "ship")


@desk.skill(effect="idempotent", approval=False)
async def claim(amount: int, runtime: Runtime) -> str:
    """Use to claim."""
    await runtime.ask_caller("Why?")
    return await runtime.delegate("bank.pay", {"amount": amount})


def wait_for_person(handle):
    def has_waits():
        handle.refresh()
        return handle.waits

    wait_until(has_waits)
    return handle


def start_shipment(network):
    reserved_count = effects["reserve"]
    wait_for_person(handle := network.start("bank.ship")).approve()
    wait_until(lambda: effects["reserve"] > reserved_count and get_task_info(handle.refresh()).sleep)
    return handle


def get_block(network, handle):
    return get_task_info(network.attach(handle.id).task).blocked


def list_actions(data):
    rows = map(json.loads, run_cli("audit", "export", "--agent", "bank", data=data).stdout.splitlines())
    return [row["action"] for row in rows][:-1]


def test_a_restored_task_has_no_effect_until_an_approver_reviews_it(tmp_path, connect):
    data, backup, port = tmp_path / "data", tmp_path / "backup.zip", reserve_port()
    run_depute = partial(run_cli, data=data)
    with serve_network([bank, desk], data, port) as broker:
        network, old_token = connect(broker), broker.issue_token("ada")
        direct_token = broker.issue_token("ada", audience=get_agent_audience("bank"))
        payment = wait_for_person(network.start("bank.pay", {"amount": 5}))
        question = wait_for_person(connect(broker, old_token).start("desk.claim", {"amount": 7}))
        resumed, canceled = start_shipment(network), start_shipment(network)
        [approval_wait] = payment.waits
        run_depute("backup", backup)
        assert "Another process is using" in run_depute("restore", backup, status=1).stderr
        payment.approve()
        payment.wait()
        (data / "bank/notes.txt").write_text("written after the backup")
    assert stat.S_IMODE(backup.stat().st_mode) == 0o600
    assert {path.name for path in tmp_path.iterdir()} == {"data", "backup.zip"}

    report = run_depute("restore", backup).stderr
    assert "4 open tasks (bank: 3, desk: 1)" in report and "Idempotency keys" in report
    assert [path.read_text() for path in data.glob(".restore/*/bank/notes.txt")] == ["written after the backup"]
    with serve_network([bank, desk], data, port) as broker:
        network, ada = connect(broker), connect(broker, broker.issue_token("ada"))
        for token in (old_token, direct_token):
            with pytest.raises(Unauthenticated):
                connect(broker, token).attach(question.id)
        assert "may have been given and acted on" in get_block(network, payment).reason
        assert run_depute("tasks", "--state", "blocked").stdout.count("restored from a backup") == 4
        metrics = HTTP.get(f"{broker.url}/metrics", headers={"authorization": f"Bearer {broker.local_token}"}).text
        assert 'depute_blocked_tasks{agent="bank"} 3' in metrics
        assert list_actions(data)[2:] == ["approve", "effect", "restore", *["quarantine"] * 3]
        with pytest.raises(UnsupportedOperation, match="no pending approval"):
            network.attach(payment.id).approve(approval_wait)
        for operation in ("retry", "cancel"):
            with pytest.raises(Forbidden, match="approver"):
                getattr(ada.attach(question.id), operation)()
        network.attach(resumed.id).send_signal("go", None)

        for handle in (payment, canceled):
            task = network.attach(handle.id).cancel()
            assert (task.status.state, get_task_info(task).outcome_unknown) == (TaskState.CANCELED, True)
        assert effects == {"pay 5": 1, "reserve": 2}

        run_depute("retry", resumed.id, "--no-wait")
        resumed = wait_for_person(network.attach(resumed.id))
        assert "restored from a backup" in resumed.waits[0].text and not effects["ship"]
        resumed.approve()
        resumed.wait()
        question = wait_for_person(network.attach(question.id).retry())
        question.answer("Travel")
        with pytest.raises(NeedsPerson):
            question.wait()
        question.approve()
        assert question.wait() == "7 for ada"
    assert effects == {"pay 5": 1, "reserve": 2, "ship": 1, "pay 7": 1}


def test_timers_webhooks_and_missed_ticks_wait_for_the_review(tmp_path, connect):
    agent, data, backup, posts, ticks = Agent("bank", "Waits."), tmp_path / "data", tmp_path / "backup.zip", [], []

    @agent.skill(effect="idempotent", approval=False)
    async def remind(runtime: Runtime) -> None:
        """Use to remind."""
        await runtime.sleep(1)
        await runtime.step(count_effect, "remind")

    @agent.skill(effect="pure")
    async def report(runtime: Runtime) -> None:
        """Use to report."""
        ticks.append(runtime.scheduled_time)

    class Webhook(BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(self.rfile.read(int(self.headers["content-length"])))
            self.send_response(204)
            self.end_headers()

    agent.add_schedule(report, cron="* * * * * *", overlap="allow", missed="all")
    with run_http_server(HTTPServer(("127.0.0.1", 0), Webhook)) as webhook:
        with serve_agent(agent, data, allow_hosts="127.0.0.1") as server:
            handle = connect(server).start("remind")
            config = {"taskId": handle.id, "url": f"http://127.0.0.1:{webhook.server_port}/"}
            assert "result" in server.call_rpc("CreateTaskPushNotificationConfig", config)
            run_cli("backup", backup, data=data)
            wait_until(lambda: ticks and any(b"COMPLETED" in post for post in posts))
        restored_at = datetime.now(UTC)
        run_cli("restore", backup, data=data)
        posts.clear(), ticks.clear()
        with serve_agent(agent, data, allow_hosts="127.0.0.1") as server:
            wait_until(lambda: ticks)  # by now the timer is overdue, and every background loop has run
            assert (effects["remind"], posts, min(ticks) > restored_at) == (1, [], True)
            connect(server).attach(handle.id).retry().wait()
            wait_until(lambda: any(b"COMPLETED" in post for post in posts))


def test_a_backup_under_load_holds_every_acknowledged_task_and_kept_tokens_stay_revoked(tmp_path, connect):
    agent, data, backup, is_done = Agent("bank", "Adds."), tmp_path / "data", tmp_path / "b.zip", threading.Event()

    @agent.skill(effect="idempotent", approval=False)
    def record(index: int) -> None:
        """Use to record."""
        count_effect(f"record {index}")

    def send_calls():
        while not is_done.is_set():
            network.call("record", {"index": len(sent)}, key=str(len(sent)))
            sent.append(len(sent))

    with serve_agent(agent, data) as server:
        network, sent = connect(server), []
        kept_token, revoked_token = server.issue_token("ada"), server.issue_token("eve")
        (data / "bank/blobs/empty").mkdir(parents=True)
        (data / "bank/blobs/upload").write_bytes(blob := b"SQLite format 3\0 is only what this file begins with")
        (thread := threading.Thread(target=send_calls)).start()
        try:
            wait_until(lambda: len(sent) > 10)
            acknowledged = list(sent)
            run_cli("backup", backup, data=data, in_process=False)
        finally:
            is_done.set()
            thread.join()
        run_cli("keys", "revoke", "token", revoked_token, data=data)
    (data / "bank/tasks.db").write_bytes(b"damaged")
    assert "No backup was written" in run_cli("backup", backup, data=data, status=1).stderr
    run_cli("restore", backup, "--keep-tokens", data=data)
    assert (data / "bank/blobs/upload").read_bytes() == blob and (data / "bank/blobs/empty").is_dir()
    with serve_agent(agent, data) as server:
        network = connect(server)
        for index in acknowledged:
            network.call("record", {"index": index}, key=str(index))
        assert set(effects.values()) == {1}
        connect(server, kept_token).call("record", {"index": -1})
        with pytest.raises(Unauthenticated, match="revoked"):
            connect(server, revoked_token).call("record", {"index": -2})


def test_a_backup_of_format_1_is_restored_although_one_task_is_damaged(tmp_path, monkeypatch):
    data, backup = tmp_path / "data", tmp_path / "backup.zip"
    data.mkdir()
    restore_fixture(data, None, {"broker": 1, "vault": 2, "peer": 3})

    def list_open_tasks():
        with closing(sqlite3.connect(data / "bank/tasks.db")) as connection:
            return {
                row[0]: row[1]
                for row in connection.execute("SELECT id, head, state FROM tasks")
                if row[2] in OPEN_STATES
            }

    damaged_id, *intact_ids = list_open_tasks()
    with closing(sqlite3.connect(data / "bank/tasks.db")) as connection, connection:
        connection.execute("UPDATE tasks SET entries = x'00' WHERE id = ?", (damaged_id,))
    monkeypatch.setattr("depute.engine.quarantine._PAGE_SIZE", 2)
    run_cli("backup", backup, data=data)
    run_cli("restore", backup, data=data)
    quarantined_ids = [task_id for task_id, head in list_open_tasks().items() if b'"restored":true' in head]
    assert sorted(quarantined_ids) == sorted(intact_ids) and len(intact_ids) > 2


def rewrite_archive(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    change(members)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def change_manifest(path, **fields):
    def change(members):
        members["depute-backup.json"] = json.dumps(json.loads(members["depute-backup.json"]) | fields)

    rewrite_archive(path, change)


KEY_MEMBER = "data/broker/issuer.json"


@pytest.mark.parametrize(
    ("damage", "expected_error"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-30]), "truncated or damaged"),
        (lambda path: rewrite_archive(path, lambda members: members.update({KEY_MEMBER: b"{}"})), "SHA-256"),
        (lambda path: rewrite_archive(path, lambda members: members.pop(KEY_MEMBER)), "damaged at broker/issuer.json"),
        (lambda path: change_manifest(path, directories=["../escaped"]), "outside the data directory"),
        (lambda path: change_manifest(path, format=2), "Upgrade Depute"),
        (lambda path: path.unlink(), "No such file"),
    ],
)
def test_a_damaged_backup_changes_nothing(tmp_path, damage, expected_error):
    data, backup = tmp_path / "data", tmp_path / "backup.zip"
    run_cli("keys", "issue", "bank", data=data)
    assert "holds no current tasks" in run_cli("backup", backup, data=data).stderr
    files = {path: path.read_bytes() for path in data.rglob("*.json")}
    damage(backup)
    assert expected_error in run_cli("restore", backup, data=data, status=1).stderr
    assert {path: path.read_bytes() for path in data.rglob("*.json")} == files


def test_a_backup_replaces_no_other_file_and_an_interrupted_restore_stops_servers(tmp_path, monkeypatch):
    data, backup = tmp_path / "data", tmp_path / "backup.zip"
    assert "no tasks or keys" in run_cli("backup", backup, data=data, status=1).stderr
    with serve_agent(bank, data):
        run_cli("backup", backup, data=data)
    (other := tmp_path / "thesis.txt").write_text("text")
    assert "is not a backup" in run_cli("backup", other, data=data, status=1).stderr
    assert "inside the data directory" in run_cli("backup", data / "b.zip", data=data, status=1).stderr
    rename = type(data).rename

    def fail_second_rename(path, target):
        if "staging" in path.parts:
            raise OSError(5, "Input/output error")
        return rename(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(type(data), "rename", fail_second_rename)
        run_cli("restore", backup, data=data, status=1)
    with pytest.raises(Exception, match="was interrupted"), serve_agent(bank, data):
        pass
    run_cli("restore", backup, data=data)
    with serve_agent(bank, data):
        assert len(list(data.glob(".restore/replaced-*/bank/tasks.db"))) == 1


@pytest.mark.system
def test_a_database_from_pg_dump_is_quarantined(postgres, tmp_path, connect):
    url, restored_url, dump, port = (
        postgres.create_database(),
        postgres.create_database(),
        tmp_path / "d",
        reserve_port(),
    )
    data, programs = tmp_path / "data", find_binary_directory()
    with serve_network([bank, desk], data, port, database=url) as broker:
        old_token = broker.issue_token("ada")
        question = wait_for_person(connect(broker, old_token).start("desk.claim", {"amount": 7}))
        payment = wait_for_person(connect(broker).start("bank.pay", {"amount": 5}))
        subprocess.run([programs / "pg_dump", "--format=custom", f"--file={dump}", url], check=True)
        assert "Stop every replica" in run_cli("database", "quarantine", url, data=data, status=1).stderr
        payment.approve()
        payment.wait()
    assert "Restore it first" in run_cli("database", "quarantine", restored_url, data=data, status=1).stderr
    subprocess.run([programs / "pg_restore", "--single-transaction", f"--dbname={restored_url}", dump], check=True)
    assert "2 open tasks" in run_cli("database", "quarantine", restored_url, data=data).stderr
    with ExitStack() as stack:
        # A broker that starts removes the hosted agents that it does not host, so this one must start first.
        replica = stack.enter_context(serve_network([], tmp_path / "replica", database=restored_url))
        broker = stack.enter_context(serve_network([bank, desk], data, port, database=restored_url))
        for server in (broker, replica):
            with pytest.raises(Unauthenticated):
                connect(server, old_token).attach(question.id)
        network = connect(broker)
        assert get_block(network, payment).is_restored
        network.attach(payment.id).cancel()
        question = wait_for_person(network.attach(question.id).retry())
        question.answer("Travel")
        with pytest.raises(NeedsPerson):
            question.wait()
        question.approve()
        assert question.wait() == "7 for ada"
        assert list_actions(data) == ["restore", "quarantine", "cancel", "effect", "approve", "effect"]
    assert effects == {"pay 5": 1, "pay 7": 1}
