"""A value that a replay or a later task cannot restore gives an error or a blocked task, and never a wrong result."""

import sqlite3
import threading
from contextlib import closing
from functools import partial

import pytest

from depute import Agent, File, Runtime, TaskFailed
from depute.protocol.delegation import get_task_info
from support.agents.durability_agents import wait_until_paused
from support.servers import serve_agent
from support.waiting import wait_until

agent = Agent("bank", "Pays.")
skill = partial(agent.skill, effect="idempotent", approval=False, description="A test skill.")
payments = []


class Session:
    def __init__(self):
        self.lock, self.access_token = threading.Lock(), None

    def log_in(self):
        self.access_token = "secret-" + "token"


class ApiError(Exception):
    def __init__(self):
        self.request_headers = {"Authorization": "secret-" + "header", "Accept": "text/plain"}


def send_request():
    raise ApiError


@skill()
async def pay_next(runtime: Runtime) -> None:
    payees = iter(["ada", "bob"])
    await runtime.step(lambda: payments.append(next(payees)))
    await runtime.ask_caller("Continue?")
    await runtime.step(lambda: payments.append(next(payees)))


@skill()
async def call_service(runtime: Runtime) -> str:
    await runtime.step(Session().log_in)
    try:
        return await runtime.step(send_request)
    except ApiError as error:
        return error.request_headers["Accept"]


@skill()
async def store_value(value: int, runtime: Runtime) -> None:
    await runtime.store.put("accounts", "ada", value)


@skill()
async def store_reference(runtime: Runtime) -> None:
    await runtime.state.update(scan=File(url=f"urn:depute:blob:{'0' * 64}-50000000"))


@skill()
async def read_value(runtime: Runtime) -> int:
    return await runtime.store.get("accounts", "ada")


def test_a_step_does_not_get_an_iterator_that_the_replay_has_not_advanced(tmp_path, connect):
    with serve_agent(agent, tmp_path) as server:
        task_id = wait_until_paused(connect(server).start("pay_next")).id
    with serve_agent(agent, tmp_path) as server:
        handle = connect(server).attach(task_id)
        handle.answer("yes")
        wait_until(lambda: get_task_info(handle.refresh()).blocked)
        assert "call `next` outside the step" in get_task_info(handle.task).blocked.reason
    assert payments == ["ada"]


def test_credentials_and_file_references_are_not_stored(tmp_path, connect):
    with serve_agent(agent, tmp_path) as server:
        assert connect(server).call("call_service") == "text/plain"
        with pytest.raises(TaskFailed, match="no other task could read it"):
            connect(server).call("store_reference")
    stored = (tmp_path / "bank" / "tasks.db").read_bytes()
    assert b"text/plain" in stored
    assert b"secret-" not in stored


def test_a_changed_byte_in_the_store_is_an_error(tmp_path, connect):
    with serve_agent(agent, tmp_path) as server:
        connect(server).call("store_value", {"value": 123456})
    with closing(sqlite3.connect(path := tmp_path / "bank" / "tasks.db")) as connection:
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    path.write_bytes(path.read_bytes().replace(b'{"value":123456', b'{"value":923456'))
    with serve_agent(agent, tmp_path) as server, pytest.raises(TaskFailed, match="does not match its checksum"):
        connect(server).call("read_value")
