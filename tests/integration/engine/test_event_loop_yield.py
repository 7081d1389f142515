"""Races of a cancel, a duplicate send or a shutdown with `yield_to_event_loop` after a large payload."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from depute import Agent
from depute.concurrency import yield_to_event_loop
from depute.engine import admission
from depute.engine.execution import artifacts
from depute.protocol.delegation import DELEGATION_URI, derive_task_id
from support.messages import build_send_params
from support.servers import serve_agent
from support.waiting import wait_until

CALL_OPTIONS = {DELEGATION_URI: {"key": "k"}}
TASK_ID = derive_task_id("bank", "person:local", "k")


class Bank:
    """An agent whose `yield_to_event_loop` calls block until `release` is set."""

    def __init__(self, monkeypatch):
        self.agent, self.paid, self.pause_count, self.release = Agent("bank", "Pays."), [], 0, threading.Event()
        self._monkeypatch = monkeypatch

        @self.agent.skill(approval=False)
        async def pay() -> str:
            """Use to pay."""
            self.paid.append(1)
            return "paid"

        @self.agent.skill(effect="pure")
        async def idle() -> None:
            """Use to check whether new tasks are admitted."""

    def patch_yield(self, module):
        async def pause(_started_at):
            self.pause_count += 1
            while not self.release.is_set():
                await asyncio.sleep(0.005)

        self._monkeypatch.setattr(module, "yield_to_event_loop", pause)


@pytest.fixture
def bank(monkeypatch):
    return Bank(monkeypatch)


@pytest.fixture
def run_in_thread():
    with ThreadPoolExecutor() as threads:
        yield threads.submit


def send_payment(server):
    return server.call_rpc("SendMessage", build_send_params("pay", {}, metadata={"skillId": "pay", **CALL_OPTIONS}))


def get_state(response):
    return response["result"]["task"]["status"]["state"].removeprefix("TASK_STATE_")


@pytest.mark.parametrize(("seconds", "others_ran"), [(-1, False), (0.1, True)])
async def test_yields_to_the_event_loop_only_after_long_processing(seconds, others_ran):
    other = asyncio.create_task(asyncio.sleep(0))
    await yield_to_event_loop(time.perf_counter() - seconds)
    assert other.done() is others_ran
    await other


def test_duplicate_sends_that_yield_concurrently_create_one_task(bank, run_in_thread, tmp_path):
    bank.patch_yield(admission)
    with serve_agent(bank.agent, tmp_path) as server:
        sends = [run_in_thread(send_payment, server) for _ in range(2)]
        wait_until(lambda: bank.pause_count == 2)
        bank.release.set()
        assert [get_state(future.result()) for future in sends] == ["COMPLETED"] * 2
    assert bank.paid == [1]


def test_cancel_during_admission_prevents_execution(bank, run_in_thread, tmp_path):
    bank.patch_yield(admission)
    with serve_agent(bank.agent, tmp_path) as server:
        send = run_in_thread(send_payment, server)
        wait_until(lambda: bank.pause_count)
        server.call_rpc("CancelTask", {"id": TASK_ID, "metadata": CALL_OPTIONS})
        bank.release.set()
        assert get_state(send.result()) == "CANCELED"
    assert bank.paid == []


def test_cancel_after_the_function_returns_keeps_the_result(bank, run_in_thread, tmp_path):
    bank.patch_yield(artifacts)
    with serve_agent(bank.agent, tmp_path) as server:
        send = run_in_thread(send_payment, server)
        wait_until(lambda: bank.pause_count)
        assert "is completed" in server.call_rpc("CancelTask", {"id": TASK_ID})["error"]["message"]
        assert send.result()["result"]["task"]["artifacts"][0]["parts"] == [{"text": "paid"}]


@pytest.mark.parametrize(("drain", "state"), [(30, "COMPLETED"), (0.01, "FAILED")])
def test_shutdown_waits_for_a_result_until_the_drain_timeout_and_never_reruns(
    bank, run_in_thread, tmp_path, drain, state
):
    bank.patch_yield(artifacts)
    with ExitStack() as running:
        server = running.enter_context(serve_agent(bank.agent, tmp_path, drain=drain))
        run_in_thread(send_payment, server)
        wait_until(lambda: bank.pause_count)
        stopped = run_in_thread(running.pop_all().close)
        if state == "COMPLETED":
            non_blocking = {"returnImmediately": True}
            wait_until(
                lambda: (
                    "is stopping"
                    in str(server.call_rpc("SendMessage", build_send_params("idle", {}, configuration=non_blocking)))
                )
            )
            bank.release.set()
        stopped.result()
    with serve_agent(bank.agent, tmp_path) as server:
        assert get_state(send_payment(server)) == state
    assert bank.paid == [1]
