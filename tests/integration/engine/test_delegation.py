"""Agents that delegate to each other behind a broker."""

import asyncio
import threading
from typing import Literal

import pytest

from depute import (
    Agent,
    DeputeError,
    InvalidParams,
    NeedsPerson,
    NoChoice,
    OutcomeUnknown,
    Runtime,
    TaskCanceled,
    TaskFailed,
    TaskRejected,
)
from depute.protocol.delegation import get_task_info
from depute.protocol.errors import Forbidden, TaskNotFound, UnsupportedOperation
from support.fixtures import create_network_fixture
from support.messages import build_send_params

pytestmark = pytest.mark.both_stores

front, middle, back = (Agent(name, "A test agent.") for name in ("front", "middle", "back"))
paid, active_calls = [], []
entered, release = threading.Event(), threading.Event()


async def relay(route: list[str], arguments: dict, runtime: Runtime) -> object:
    """Forwards a call along `route`."""
    return await runtime.delegate(route[0], {"route": route[1:], "arguments": arguments} if route[1:] else arguments)


front.skill(relay, effect="idempotent", approval=False)
middle.skill(relay, effect="idempotent", approval=False)
front.skill(relay, name="pure_relay", effect="pure")
front.skill(relay, name="relay_with_timeout", effect="idempotent", approval=False, timeout=1.5)


@front.skill(effect="idempotent", approval=False)
async def fan_out(skill: str, calls: list[dict], runtime: Runtime) -> list:
    """Fans out."""
    return await asyncio.gather(*(runtime.delegate(skill, arguments) for arguments in calls))


@front.skill(effect="pure")
async def misuse_delegate(kind: str, runtime: Runtime) -> str:
    """Calls `delegate` incorrectly, as `kind` specifies."""
    if kind == "keywords":
        return await runtime.delegate("back.double", number=4)
    unawaited = runtime.delegate("back.double", {"number": 4})
    return unawaited if kind == "returned" else f"It is {unawaited}"


@front.skill(effect="pure")
def choose_and_delegate(need: str, runtime: Runtime) -> int:
    """Delegates to the skill that `choose` selects."""
    return runtime.sync(runtime.delegate(runtime.sync(runtime.choose(need)), {"number": 4}))


@back.skill(effect="pure")
async def square(number: int) -> int:
    """Use to square a whole number."""
    return number * number


@back.skill(approval=lambda amount: amount > 10)
def pay(amount: int, payee: str = "Ada") -> int:
    """Use to pay money to a payee."""
    paid.append(amount)
    return amount


@back.skill(effect="pure", concurrency=1)
async def ask_size(item: str, runtime: Runtime) -> str:
    """Asks the caller for a size."""
    return await runtime.ask_caller(f"Which size of {item}?", Literal["small", "large"])


@back.skill(effect="pure")
async def get_caller(runtime: Runtime) -> list:
    """Returns the caller's identity and context."""
    return [runtime.caller.id, runtime.caller.person, dict(runtime.context)]


two_calls_overlapped = asyncio.Event()


@back.skill(effect="pure", concurrency=2)
async def count_active_calls() -> int:
    """Returns the count of concurrent calls."""
    active_calls.append(1)
    active_count = len(active_calls)
    if active_count == 2:
        two_calls_overlapped.set()
    await two_calls_overlapped.wait()  # on PostgreSQL, taking a permit can outlast a short call
    await asyncio.sleep(0.02)
    active_calls.pop()
    return active_count


@back.skill(approval=False)
async def hang() -> None:
    """Hangs."""
    entered.set()
    await asyncio.Event().wait()


@back.skill(approval=False)
def block_thread() -> str:
    """Blocks in a thread, which cannot be canceled."""
    entered.set()
    release.wait(30)
    return "done"


back.skill(block_thread, name="exceed_timeout", approval=False, timeout=0.1)


server = create_network_fixture([front, middle, back])


@pytest.fixture
async def network(server):
    for record in (paid, entered, release):
        record.clear()
    async with server.create_network() as network:
        yield network
    release.set()


def build_relay_call(skill, **arguments):
    return "front.relay", {"route": ["middle.relay", skill], "arguments": arguments}


async def start_until_paused(network, skill, arguments, wait_count=1):
    handle = await network.start(skill, arguments)
    async for _ in handle.stream(for_people=True):
        if len(handle.waits) == wait_count:
            return handle
    raise AssertionError(handle.task)


async def test_chain_returns_its_result_and_task_tree(network):
    handle = await network.start(*build_relay_call("back.square", number=3))
    assert await handle.wait() == 9
    root = await network.tree(handle.id)
    [second] = root.children
    [third] = second.children
    assert [get_task_info(node.task).skill for node in (root, second, third)] == [
        "front.relay",
        "middle.relay",
        "back.square",
    ]
    assert get_task_info(third.task).parent == second.id


async def test_fan_out_of_identical_calls_creates_one_task_per_call(network):
    handle = await network.start("front.fan_out", {"skill": "back.pay", "calls": [{"amount": 1}] * 20})
    assert await handle.wait() == paid == [1] * 20
    assert [effect.outcome for effect in get_task_info(handle.task).effects] == ["completed"] * 20


async def test_user_identity_and_context_propagate_to_the_leaf(server):
    async with (
        server.create_network(server.issue_token("ada")) as ada,
        server.create_network(server.issue_token("bob")) as bob,
    ):
        handle = await ada.start(*build_relay_call("back.get_caller"), context={"team": "x"})
        assert await handle.wait() == ["agent:middle", "ada", {"team": "x"}]
        leaf = (await ada.tree(handle.id)).children[0].children[0]
        assert leaf.task.status.state.label == "completed"
        with pytest.raises(TaskNotFound):
            await bob.attach(leaf.id)


async def test_choose_selects_only_pure_skills(network):
    assert await network.call("front.choose_and_delegate", {"need": "square a number"}) == 16
    assert (await network.rank("pay money to a payee"))[0].name == "back.pay"
    with pytest.raises(NoChoice):
        await network.choose("pay money to a payee")
    with pytest.raises(TaskFailed, match="pay money"):
        await network.call("front.choose_and_delegate", {"need": "pay money to a payee"})


async def test_a_pure_skill_cannot_cause_an_effect(network):
    with pytest.raises(TaskFailed, match="only lead to pure"):
        await network.call("front.pure_relay", {"route": ["back.pay"], "arguments": {"amount": 1}})
    assert not paid


async def test_child_validation_error_propagates_to_the_root(network):
    with pytest.raises(TaskFailed, match=r"back\.square: number: "):
        await network.call(*build_relay_call("back.square", number="x"))


async def test_child_approval_surfaces_at_the_root_and_resumes_the_chain(server, network):
    async with server.create_network(server.issue_token("ada")) as ada:
        with pytest.raises(NeedsPerson) as pause:
            await ada.call(*build_relay_call("back.pay", amount=11))
        [wait] = pause.value.waits
        assert (wait.skill, wait.arguments, wait.chain) == (
            "back.pay",
            {"amount": 11, "payee": "Ada"},
            ["front.relay", "middle.relay"],
        )
        requester_handle = await ada.attach(pause.value.task.id)
        with pytest.raises(Forbidden):
            await requester_handle.approve()
        text_response = server.call_rpc(
            "SendMessage", build_send_params("", "yes", taskId=wait.task_id), path="/agents/back"
        )
        assert text_response["result"]["task"]["status"]["state"] == "TASK_STATE_AUTH_REQUIRED"
        handle = await network.attach(requester_handle.id)
        with pytest.raises(InvalidParams, match="digest"):
            await handle.approve(wait.model_copy(update={"digest": "other"}))
        assert not paid
        await asyncio.gather(handle.approve(wait), handle.approve(wait))
        assert [await requester_handle.wait(for_people=True)] == paid == [11]
        assert get_task_info((await ada.attach(wait.task_id)).task).approval.by == "local"
        with pytest.raises(UnsupportedOperation, match="approved"):
            await handle.deny(wait)


async def test_a_denial_rejects_the_chain(network):
    handle = await network.start(*build_relay_call("back.pay", amount=11))
    await handle.deny(reason="too much")
    with pytest.raises(TaskRejected, match="too much"):
        await handle.wait()
    assert not paid


async def test_question_propagates_to_the_root_and_its_answer_is_validated(network):
    handle = await start_until_paused(network, *build_relay_call("back.ask_size", item="hat"))
    assert (handle.task.status.text, handle.waits[0].answer_schema["enum"]) == (
        "Which size of hat?",
        ["small", "large"],
    )
    with pytest.raises(InvalidParams, match="small"):
        await handle.answer("huge")
    await handle.answer(" large\n")
    assert await handle.wait() == "large"


async def test_answer_requires_a_wait_when_two_questions_are_open(network):
    # `ask_size` has concurrency=1, so both tasks can ask only if a waiting task releases its permit.
    handle = await start_until_paused(
        network, "front.fan_out", {"skill": "back.ask_size", "calls": [{"item": "hat"}, {"item": "cup"}]}, 2
    )
    with pytest.raises(DeputeError, match="Pass one of `waits`"):
        await handle.answer("small")
    for wait in handle.waits:
        await handle.answer("small" if "hat" in wait.text else "large", wait)
    assert await handle.wait() == ["small", "large"]


async def test_concurrency_is_limited(network):
    assert max(await asyncio.gather(*(network.call("back.count_active_calls") for _ in range(8)))) == 2


async def test_timeout_excludes_approval_waits_and_cancels_children(network):
    waiting = await start_until_paused(
        network, "front.relay_with_timeout", {"route": ["back.pay"], "arguments": {"amount": 11}}
    )
    with pytest.raises(OutcomeUnknown, match=r"timeout|deadline") as failure:
        await network.call("front.relay_with_timeout", {"route": ["back.hang"], "arguments": {}})
    [child] = (await network.tree(failure.value.task.id)).children
    assert child.task.status.state.label in ("canceled", "failed")
    await waiting.approve()  # it has been open for longer than its timeout
    assert await waiting.wait() == 11


async def test_cancellation_propagates_to_all_descendants(network):
    handle = await network.start(*build_relay_call("back.hang"))
    await asyncio.to_thread(entered.wait)
    await handle.cancel()
    with pytest.raises(TaskCanceled):
        await handle.wait()
    leaf = (await network.tree(handle.id)).children[0].children[0]
    assert leaf.task.status.state.label == "canceled"
    assert [(effect.task_id, effect.outcome) for effect in get_task_info(handle.task).effects] == [(leaf.id, "unknown")]


async def test_uncancelable_function_reports_its_actual_outcome(network):
    handle = await network.start("back.block_thread")
    await asyncio.to_thread(entered.wait)
    canceling = asyncio.create_task(handle.cancel())
    assert not (await asyncio.wait([canceling], timeout=0.2))[0]
    release.set()
    assert (await canceling).status.state.label == "completed"


async def test_function_that_exceeds_its_timeout_has_an_unknown_outcome(network):
    with pytest.raises(OutcomeUnknown, match="Outcome unknown") as failure:
        await network.call("back.exceed_timeout")
    assert get_task_info(failure.value.task).outcome_unknown


async def test_returned_coroutine_is_awaited(network):
    with pytest.raises(TaskFailed, match=r"There is no skill back\.double"):  # so the call was made
        await network.call("front.misuse_delegate", {"kind": "returned"})


@pytest.mark.parametrize(("kind", "hint"), [("formatted", "Put `await`"), ("keywords", "in one dict")])
async def test_delegate_misuse_fails_the_task_with_a_hint(network, kind, hint):
    with pytest.raises(TaskFailed, match=hint):
        await network.call("front.misuse_delegate", {"kind": kind})
