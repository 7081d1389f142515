"""The size of a task's stored log, and a log that this release cannot decode."""

import asyncio
import sqlite3
from contextlib import closing

import pytest

from depute import Agent, Runtime, SyncNetwork
from depute.protocol.errors import InternalError
from depute.storage.checksums import append_checksum
from support.ports import reserve_port
from support.servers import serve_agent, serve_network
from support.waiting import wait_until

office, bank = Agent("office", "Coordinates."), Agent("bank", "Pays.")
skill = office.skill(effect="idempotent", approval=False, description="A test skill.")


@bank.skill
async def pay(claim: int) -> int:
    """Use to pay a claim."""
    return claim


@skill
async def pay_claims(count: int, runtime: Runtime) -> int:
    return len(await asyncio.gather(*(runtime.delegate("bank.pay", {"claim": claim}) for claim in range(count))))


@skill
async def write_state(padding_length: int, runtime: Runtime) -> None:
    await runtime.state.update(page=1, padding="x" * padding_length)


@skill
async def read_state(count: int, runtime: Runtime) -> int:
    return sum([await runtime.state.get("page") for _ in range(count)])


@skill
async def ask_question(runtime: Runtime) -> str:
    return await runtime.ask_caller("Continue?")


@skill
async def get_amount() -> int:
    return 7_000_001


def open_database(data):
    return closing(sqlite3.connect(data / "office" / "tasks.db", autocommit=True))


def measure_log_bytes(data, task_id):
    sql = """
        SELECT length(entries) + (SELECT total(length(log.entries)) FROM log WHERE task = number)
        FROM tasks WHERE id = ?
    """
    with open_database(data) as database:
        return database.execute(sql, [task_id]).fetchone()[0]


def test_the_log_of_a_fan_out_with_approvals_grows_linearly(tmp_path, connect):
    def run_fan_out(count):
        handle = network.start("office.pay_claims", {"count": count})
        wait_until(lambda: handle.refresh() and len(handle.waits) == count)
        for wait in handle.waits:
            handle.approve(wait)
        assert handle.wait() == count
        return handle.id

    with serve_network([office, bank], tmp_path) as server:
        network = connect(server)
        small_id, large_id = run_fan_out(8), run_fan_out(32)
    assert measure_log_bytes(tmp_path, large_id) < 5 * measure_log_bytes(tmp_path, small_id)


def test_a_read_of_one_field_does_not_journal_the_other_fields(tmp_path, connect):
    with serve_agent(office, tmp_path) as server:
        network = connect(server)
        network.call("office.write_state", {"padding_length": 100_000}, conversation="large")
        handle = network.start("office.read_state", {"count": 20}, conversation="large")
        assert handle.wait() == 20
    assert measure_log_bytes(tmp_path, handle.id) < 20 * 500


def test_a_changed_digit_in_the_file_is_an_error_and_not_a_wrong_result(tmp_path, connect):
    with serve_agent(office, tmp_path) as server:
        assert connect(server).call("office.get_amount", {}, key="first") == 7_000_001
    path = tmp_path / "office" / "tasks.db"
    path.write_bytes(path.read_bytes().replace(b"7000001", b"9000001"))
    with serve_agent(office, tmp_path) as server, pytest.raises(InternalError, match=r"checksum.*tasks\.db"):
        connect(server).call("office.get_amount", {}, key="first")


def test_a_log_with_an_unknown_event_is_refused_and_other_tasks_resume(tmp_path):
    port = reserve_port()
    with serve_agent(office, tmp_path, port) as server:
        network = SyncNetwork(server.url, token=server.local_token)
        handles = damaged, intact = [network.start("office.ask_question", {}) for _ in range(2)]
        wait_until(lambda: all(handle.refresh() and handle.waits for handle in handles))
    select = "SELECT entries FROM tasks WHERE id = ?"
    with open_database(tmp_path) as database:
        entries = database.execute(select, [damaged.id]).fetchone()[0].rstrip()
        entries = append_checksum(entries[:-1] + b',{"future_event":{}}]')
        database.execute("UPDATE tasks SET entries = ? WHERE id = ?", [entries, damaged.id])
    with network, serve_agent(office, tmp_path, port):
        with pytest.raises(InternalError, match=r"cannot be decoded at \d+\.future_event"):
            damaged.refresh()
        intact.answer("yes")
        assert intact.wait() == "yes"
    with open_database(tmp_path) as database:
        assert database.execute(select, [damaged.id]).fetchone()[0] == entries
