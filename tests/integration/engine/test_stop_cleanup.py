"""A stop for a restart runs no `except` or `finally` block of a skill. A cancellation does."""

import gc
import runpy
import signal

import pytest

from depute import SyncNetwork
from support.ports import reserve_port
from support.processes import run_server_process
from support.servers import Server, serve_agent
from support.waiting import wait_until

SKILLS = ["in_coroutine", "in_thread", "in_context_manager"]
AGENT_SOURCE = """
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

from depute import Agent, Runtime

agent = Agent("seats", "Books seats.")
skill = agent.skill(effect="idempotent", approval=False, description="A test skill.")


def record_cleanup(text):
    with Path(__file__).with_name("cleanups.txt").open("a") as file:
        print(text, file=file)


@contextmanager
def hold_seat(name):
    try:
        yield
    except BaseException:
        record_cleanup(f"{name}:except")
        raise
    finally:
        record_cleanup(f"{name}:finally")


@asynccontextmanager
async def hold_seat_async(name):
    with hold_seat(name):
        yield


@skill
async def in_coroutine(runtime: Runtime) -> str:
    with hold_seat("in_coroutine"):
        return await runtime.ask_caller("Book it?")


@skill
def in_thread(runtime: Runtime) -> str:
    with hold_seat("in_thread"):
        return runtime.sync(runtime.ask_caller("Book it?"))


@skill
async def in_context_manager(runtime: Runtime) -> str:
    async with hold_seat_async("in_context_manager"):
        return await runtime.ask_caller("Book it?")
"""


@pytest.fixture
def agent_path(tmp_path):
    (tmp_path / "cleanups.txt").touch()
    (path := tmp_path / "seats.py").write_text(AGENT_SOURCE)
    return path


def read_cleanups(agent_path):
    return sorted(agent_path.with_name("cleanups.txt").read_text().split())


def start_waiting_tasks(network):
    handles = [network.start(f"seats.{name}", {}) for name in SKILLS]
    wait_until(lambda: all(handle.refresh() and handle.waits for handle in handles))
    return handles


def test_a_restart_runs_each_finally_block_once_when_the_skill_returns(agent_path, tmp_path):
    agent, port = runpy.run_path(agent_path)["agent"], reserve_port()
    with serve_agent(agent, tmp_path / "data", port) as server:
        network = SyncNetwork(server.url, token=server.local_token)
        handles = start_waiting_tasks(network)
    gc.collect()
    assert read_cleanups(agent_path) == []
    with network, serve_agent(agent, tmp_path / "data", port):
        for handle in handles:
            handle.answer("yes")
            assert handle.wait() == "yes"
    assert read_cleanups(agent_path) == sorted(f"{name}:finally" for name in SKILLS)


def test_a_cancellation_runs_except_and_finally_blocks(agent_path, tmp_path, connect):
    with serve_agent(runpy.run_path(agent_path)["agent"], tmp_path / "data") as server:
        for handle in start_waiting_tasks(connect(server)):
            handle.cancel()
    assert read_cleanups(agent_path) == sorted(f"{name}:{block}" for name in SKILLS for block in ("except", "finally"))


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGINT])
def test_the_exit_of_the_process_runs_no_cleanup(agent_path, tmp_path, connect, stop_signal):
    port, data = reserve_port(), tmp_path / "data"
    with run_server_process("serve", agent_path, "--data", data, port=port) as process:
        start_waiting_tasks(connect(Server(f"http://127.0.0.1:{port}", data, "seats")))
        process.send_signal(stop_signal)
        process.wait(30)
    assert read_cleanups(agent_path) == []
