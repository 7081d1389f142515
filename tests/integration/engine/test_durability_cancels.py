"""Cancellations and deadlines propagate to all descendants, and the terminal task lists its effects."""

import asyncio
import threading

import pytest

from depute import Agent, Limits, OutcomeUnknown, Runtime, TaskCanceled, TaskFailed
from depute.protocol.delegation import DELEGATION_URI, derive_task_id, get_task_info
from support.agents.durability_agents import (
    bank,
    effects,
    front,
    get_effects,
    get_state,
    reset_state,
    wait_until_paused,
)
from support.fixtures import create_agent_fixture
from support.ports import reserve_port
from support.servers import serve_agent, serve_network
from support.waiting import wait_until

pytestmark = pytest.mark.both_stores

reset_state_fixture = pytest.fixture(reset_state, autouse=True)


server = create_agent_fixture(bank)


def test_cancellation_of_an_offline_child_is_delivered_after_a_parent_restart(tmp_path, connect, monkeypatch):
    monkeypatch.setattr("depute.engine.service._CANCEL_TIMEOUT", 0.5)
    port, bank_port = reserve_port(), reserve_port()
    with serve_network([front], tmp_path, port, drain=0.01) as broker:
        network = connect(broker)
        with serve_agent(bank, tmp_path, bank_port, broker=broker.url, drain=0.01):
            handle = wait_until_paused(network.start("front.relay", {"skill": "bank.pay", "arguments": {"amount": 11}}))
            child_id = handle.waits[0].task_id
        assert handle.cancel().status.state.label == "working"  # not canceled, while the child could still pay
    with serve_network([front], tmp_path, port), serve_agent(bank, tmp_path, bank_port, broker=broker.url, drain=0.01):
        with pytest.raises(TaskCanceled):
            handle.wait(for_people=True)
        assert (get_state(network.attach(child_id)), effects["paid"]) == ("canceled", 0)


def test_deadline_cancels_an_offline_child(tmp_path, connect, monkeypatch):
    monkeypatch.setattr("depute.engine.execution.child_cancellation._CHILD_CANCEL_TIMEOUT", 0.1)
    port, bank_port = reserve_port(), reserve_port()
    with serve_network([front], tmp_path, port, drain=0.01) as broker:
        network = connect(broker)
        with serve_agent(bank, tmp_path, bank_port, broker=broker.url, drain=0.01):
            handle = network.start("front.relay_with_timeout", {"skill": "bank.book", "arguments": {}})
            wait_until(lambda: effects["held book"])
        with pytest.raises(OutcomeUnknown, match="ran past its timeout"):
            handle.wait()
        [effect] = get_task_info(handle.task).effects
        assert (effect.skill, effect.outcome) == ("bank.book", "unknown")
    with serve_network([front], tmp_path, port), serve_agent(bank, tmp_path, bank_port, broker=broker.url, drain=0.01):
        child = network.attach(effect.task_id)
        wait_until(lambda: get_state(child) in ("canceled", "failed"))
    assert not effects["booked"]


def test_send_after_its_cancellation_starts_no_task(server, connect):
    task_id = derive_task_id("bank", "person:local", "late")
    canceled = server.call_rpc("CancelTask", {"id": task_id, "metadata": {DELEGATION_URI: {"key": "late"}}})
    assert canceled["result"]["status"]["state"] == "TASK_STATE_CANCELED"
    with pytest.raises(TaskCanceled):
        connect(server).call("pay", {"amount": 1}, key="late")
    assert not effects


def test_abandoned_delegation_is_canceled_and_not_resent_on_replay(tmp_path, connect):
    port = reserve_port()
    with serve_network([front, bank], tmp_path, port) as broker:
        network = connect(broker)
        handle = network.start("front.abandon_payment")
        wait_until(lambda: handle.refresh().status.text == "Another plan?")
        child = network.attach(get_task_info(handle.task).steps[0].task_id)
        wait_until(lambda: get_state(child) == "canceled")
    with serve_network([front, bank], tmp_path, port):
        handle.answer("none")
        assert handle.wait() == "none"
        assert [task.id for task in network.tasks("bank")[0]] == [child.id]
    assert not effects


def test_effect_with_an_invalid_result_is_still_listed(tmp_path, connect):
    with serve_network([front, bank], tmp_path) as broker:
        handle = connect(broker).start("front.relay", {"skill": "bank.return_wrong_type", "arguments": {}})
        with pytest.raises(TaskFailed, match="ran, but its result"):
            handle.wait()
        assert get_effects(handle) == [("bank.return_wrong_type", "completed")]


async def test_step_interrupted_by_shutdown_after_a_cancel_is_listed_as_unknown(tmp_path):
    agent, entered, release = Agent("slow", "Is slow."), threading.Event(), threading.Event()

    @agent.skill(effect="idempotent", approval=False)
    async def work(runtime: Runtime) -> None:
        """Takes two steps."""
        await runtime.step(entered.set)
        await runtime.step(release.wait, 30)

    try:
        with serve_agent(agent, tmp_path, drain=0.1) as server:
            async with server.create_network(limits=Limits(patience=0)) as network:
                handle = await network.start("slow.work")
                while not get_task_info(await handle.refresh()).steps:
                    pass
                with pytest.raises(TimeoutError):  # the thread cannot be stopped, so the cancel is still waiting
                    await asyncio.wait_for(handle.cancel(), 0.5)
        with serve_agent(agent, tmp_path) as server:
            async with server.create_network() as network:
                with pytest.raises(TaskCanceled) as canceled:
                    await (await network.attach(handle.id)).wait()
        assert [effect.outcome for effect in get_task_info(canceled.value.task).effects] == ["unknown"]
    finally:
        release.set()


@pytest.mark.parametrize("asks", [False, True], ids=["sleeping", "asking"])
def test_function_cleanup_finishes_before_the_task_is_canceled(tmp_path, connect, asks):
    agent = Agent("idle", "Waits.")

    @agent.skill(effect="pure")
    async def wait(runtime: Runtime) -> None:
        """Waits for ever."""
        effects["began"] += 1
        try:
            await (runtime.ask_caller("Who?") if asks else asyncio.Event().wait())
        finally:
            await asyncio.sleep(0.05)  # slow cleanup
            effects["stopped"] += 1

    with serve_agent(agent, tmp_path) as server:
        handle = connect(server).start("wait")
        wait_until(lambda: effects["began"] and (not asks or wait_until_paused(handle)))
        assert (handle.cancel().status.state.label, effects["stopped"]) == ("canceled", 1)
        assert get_state(handle) == "canceled"
