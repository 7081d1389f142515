"""An effect that may have happened is reported, listed, and not repeated until a person clears it."""

import asyncio
import threading
from collections import Counter
from contextlib import suppress
from decimal import Decimal
from functools import partial

import pytest

from depute import Agent, OutcomeUnknown, Runtime, SkillError, TaskCanceled, TaskError, TaskFailed
from depute.protocol.delegation import get_task_info
from depute.protocol.errors import InternalError
from depute.protocol.models import TaskState
from depute.remote.agent_client import AgentClient
from support.agents.durability_agents import get_effects, wait_until_paused
from support.fixtures import create_network_fixture
from support.servers import serve_network
from support.waiting import wait_until

shop, bank = Agent("shop", "Orders."), Agent("bank", "Charges.")
coordinator = partial(shop.skill, effect="idempotent", approval=False, description="A test skill.")
consequential = partial(bank.skill, approval=False, description="A test skill.")
counts = Counter()
release = threading.Event()


@consequential()
async def charge(fault: str) -> str:
    counts["charges"] += 1
    if counts["charges"] == 1:
        if fault == "report":
            raise OutcomeUnknown("The provider did not respond")
        if fault == "decline":
            raise SkillError("Declined.")
        if fault == "hang":
            await asyncio.Event().wait()
    return "charged"


@consequential()
def charge_in_thread() -> str:
    counts["charges"] += 1
    release.wait(30)
    return "charged"


@consequential()
async def charge_in_parallel(mode: str) -> None:
    async def decline():
        await asyncio.sleep(0)
        raise SkillError("Declined.")

    async def gather_charges():
        await asyncio.gather(charge_task, decline())

    charge_task = asyncio.create_task(asyncio.sleep(0 if mode == "finished" else 1))
    if mode == "background":
        await decline()
    await (asyncio.create_task(gather_charges()) if mode == "nested" else gather_charges())


async def wait_for_charge():
    while not counts["charges"]:
        await asyncio.sleep(0.01)


async def abandon_after_charge(call):
    branch = asyncio.ensure_future(call)
    await asyncio.sleep(0)  # starts the call in a replay too, where the charge has happened already
    await wait_for_charge()
    branch.cancel()
    await asyncio.wait([branch])


@coordinator()
async def forward(skill: str, arguments: dict, runtime: Runtime) -> str:
    return await runtime.delegate(skill, arguments)


@coordinator()
async def retry(skill: str, arguments: dict, runtime: Runtime, abandon: bool = False) -> list[str]:
    outcomes = []
    if abandon:
        await abandon_after_charge(runtime.delegate(skill, arguments))
        release.set()
    while True:
        try:
            return [*outcomes, await runtime.delegate(skill, arguments)]
        except TaskError as error:
            outcomes.append(type(error).__name__)
        if len(outcomes) == 2:
            await runtime.ask_caller("Cleared?")


@coordinator()
async def interrupt(cause: str, runtime: Runtime, delegated: bool = False) -> str:
    async def fail() -> None:
        await wait_for_charge()
        raise SkillError("Out of stock.")

    call = runtime.delegate("bank.charge", {"fault": "hang"}) if delegated else runtime.step(charge, "hang")
    if cause == "sibling":
        await asyncio.gather(call, fail())
    await (abandon_after_charge(call) if cause == "skill" else call)
    return "ordered"


shop.skill(interrupt, name="overrun", timeout=0.5, effect="idempotent", approval=False, description="A test skill.")


@coordinator()
async def retry_step(runtime: Runtime) -> None:
    for _ in range(3):
        with suppress(OutcomeUnknown):
            await runtime.step(charge, "report")
    await runtime.ask_caller("Done?")


@consequential()
def pay(amount: Decimal, rate: float, currency: str = "EUR") -> None:
    counts[currency] += 1
    raise OutcomeUnknown("The provider did not respond")


@coordinator()
async def retry_in_other_notation(runtime: Runtime) -> None:
    for arguments in (
        {"amount": 5, "rate": 1},
        {"amount": "5.00", "rate": 1.0},
        {"amount": 5, "rate": 1, "currency": "EUR"},
        {"amount": 5, "rate": 1, "currency": "USD"},
    ):
        with suppress(OutcomeUnknown):
            await runtime.delegate("bank.pay", arguments)
        if arguments["amount"] == "5.00":
            await runtime.ask_caller("Continue?")


@pytest.fixture(autouse=True)
def reset_counts():
    counts.clear()
    release.clear()


server = create_network_fixture([shop, bank])


@pytest.fixture
def network(server, connect):
    yield (network := connect(server))
    clear_all(network)


def list_unknown_skills(network):
    return sorted(get_task_info(task).skill for task in network.unknown_outcomes()[0])


def clear_all(network):
    for task in network.unknown_outcomes()[0]:
        network.clear(task.id)
    assert not list_unknown_skills(network)


def test_a_skill_reports_its_own_unknown_outcome(network):
    handle = network.start("bank.charge", {"fault": "report"})
    with pytest.raises(OutcomeUnknown, match="The provider did not respond") as error:
        handle.wait()
    assert not isinstance(error.value, TaskFailed) and error.value.task.id == handle.id
    assert get_effects(handle) == [("bank.charge", "unknown")]
    assert list_unknown_skills(network) == ["bank.charge"]


@pytest.mark.parametrize(
    "arguments",
    [
        {"skill": "bank.charge", "arguments": {"fault": "report"}},
        {"skill": "bank.charge", "arguments": {"fault": "hang"}, "abandon": True},
        {"skill": "shop.forward", "arguments": {"skill": "bank.charge", "arguments": {"fault": "report"}}},
    ],
    ids=["reported", "abandoned", "escaped from a parent"],
)
def test_a_repeat_is_sent_only_after_the_first_call_is_cleared(tmp_path, connect, arguments):
    with serve_network([shop, bank], tmp_path) as server:
        task_id = wait_until_paused(connect(server).start("shop.retry", arguments)).id
    with serve_network([shop, bank], tmp_path) as server:
        clear_all(network := connect(server))
        assert counts["charges"] == 1
        handle = network.attach(task_id)
        handle.answer("yes")
        assert handle.wait() == ["OutcomeUnknown", "OutcomeUnknown", "charged"]
        assert (counts["charges"], list_unknown_skills(network)) == (2, [])


def test_a_repeat_is_recognized_by_value_also_after_a_restart(tmp_path, connect):
    with serve_network([shop, bank], tmp_path) as server:
        task_id = wait_until_paused(connect(server).start("shop.retry_in_other_notation")).id
    with serve_network([shop, bank], tmp_path) as server:
        handle = connect(server).attach(task_id)
        handle.answer("yes")
        handle.wait()
    assert counts == {"EUR": 1, "USD": 1}


def test_a_plain_failure_can_be_retried(network):
    arguments = {"skill": "bank.charge", "arguments": {"fault": "decline"}}
    assert network.call("shop.retry", arguments) == ["TaskFailed", "charged"]


def test_a_repeat_returns_the_result_of_an_abandoned_call_that_completed(network):
    arguments = {"skill": "bank.charge_in_thread", "arguments": {}, "abandon": True}
    assert network.call("shop.retry", arguments) == ["charged"]
    assert (counts["charges"], list_unknown_skills(network)) == (1, [])


def test_a_call_whose_response_was_lost_is_not_sent_again(network, monkeypatch):
    send = AgentClient.send_message

    async def lose_response(remote, request):
        event = await send(remote, request)
        if remote.name == "bank":
            raise InternalError("The proxy failed.")
        return event

    monkeypatch.setattr(AgentClient, "send_message", lose_response)
    arguments = {"skill": "bank.charge", "arguments": {"fault": "none"}}
    assert network.call("shop.retry", arguments) == ["OutcomeUnknown", "charged"]
    assert counts["charges"] == 1


@pytest.mark.parametrize("delegated", [False, True], ids=["step", "delegation"])
@pytest.mark.parametrize(
    ("cause", "error", "state"),
    [
        ("sibling", OutcomeUnknown, TaskState.FAILED),
        ("timeout", OutcomeUnknown, TaskState.FAILED),
        ("cancel", TaskCanceled, TaskState.CANCELED),
        ("skill", None, TaskState.COMPLETED),
    ],
)
def test_an_interrupted_effect_is_an_unknown_outcome(network, cause, error, state, delegated):
    skill = "shop.overrun" if cause == "timeout" else "shop.interrupt"
    handle = network.start(skill, {"cause": cause, "delegated": delegated})
    if cause == "cancel":
        wait_until(lambda: counts["charges"])
        handle.cancel()
    if error:
        with pytest.raises(error):
            handle.wait()
    else:
        assert handle.wait() == "ordered"
    interrupted_skill = "bank.charge" if delegated else skill
    assert (interrupted_skill, "unknown") in get_effects(handle)
    assert interrupted_skill in list_unknown_skills(network)
    for listed_state in (TaskState.FAILED, TaskState.CANCELED, TaskState.COMPLETED):
        task_ids = [task.id for task in network.tasks("shop", state=listed_state)[0]]
        assert (handle.id in task_ids) == (listed_state is state)


@pytest.mark.parametrize(
    ("mode", "error"),
    [("running", OutcomeUnknown), ("nested", OutcomeUnknown), ("finished", TaskFailed), ("background", TaskFailed)],
)
def test_a_failed_gather_with_a_running_coroutine_is_an_unknown_outcome(network, mode, error):
    with pytest.raises(error, match="Declined"):
        network.call("bank.charge_in_parallel", {"mode": mode})


def test_a_step_that_reported_an_unknown_outcome_is_not_run_again(tmp_path, connect):
    with serve_network([shop], tmp_path) as server:
        task_id = wait_until_paused(connect(server).start("shop.retry_step")).id
    with serve_network([shop], tmp_path) as server:
        handle = (network := connect(server)).attach(task_id)
        handle.answer("yes")
        handle.wait()
        assert (counts["charges"], list_unknown_skills(network)) == (1, ["shop.retry_step"])
        assert get_effects(handle).count(("shop.retry_step", "unknown")) == 1
