"""Eviction of tasks that wait for approval, and of evictable skills that wait for input."""

import asyncio
import gc
import threading
from contextlib import AsyncExitStack, ExitStack, suppress

import anyio
import pytest

from depute import Agent, DefinitionError, Limits, NeedsPerson, Runtime, TaskCanceled, TaskRejected
from depute.engine.execution.task_execution import TaskExecution
from depute.protocol.delegation import get_waits
from depute.protocol.errors import Overloaded
from depute.protocol.models import TaskState
from support.messages import build_send_params
from support.servers import serve_agent, serve_network
from support.waiting import wait_until

pytestmark = pytest.mark.both_stores

TASK_COUNT = 6


@pytest.fixture
def bank():
    agent = Agent("bank", "Pays.")
    paid = []

    @agent.skill
    async def pay(claim: int) -> int:
        """Use to pay a claim."""
        paid.append(claim)
        return claim

    return agent, paid


async def start_waiting_tasks(network, skill="bank.pay"):
    """Start TASK_COUNT tasks that wait for input, and return their ids."""
    task_ids = []
    for claim in range(TASK_COUNT):
        with pytest.raises(NeedsPerson) as waiting:
            await network.call(skill, {"claim": claim}, key=str(claim))
        task_ids.append(waiting.value.task.id)
    return task_ids


def count_in_memory(task_ids):
    executions = [item for item in gc.get_objects() if type(item) is TaskExecution]
    return sum(execution.header.id in task_ids and not execution.writer.is_sealed for execution in executions)


async def test_evicted_tasks_can_be_approved_denied_and_canceled(bank, tmp_path):
    agent, paid = bank
    with serve_agent(agent, tmp_path) as server:
        async with server.create_network(limits=Limits(patience=0)) as network:
            task_ids = await start_waiting_tasks(network)
            wait_until(lambda: count_in_memory(task_ids) == 0)

            [wait] = get_waits((await network.tasks(limit=TASK_COUNT))[0][-1])
            request_options = {"path": f"/tasks/{task_ids[0]}:approve"}
            responses = await asyncio.gather(
                *(asyncio.to_thread(server.post, {"digest": wait.digest}, **request_options) for _ in range(4))
            )
            assert [response.status_code for response in responses] == [200] * 4
            assert await network.call("bank.pay", {"claim": 0}, key="0") == 0

            denied, canceled = await network.attach(task_ids[1]), await network.attach(task_ids[2])
            await denied.deny()
            await canceled.cancel()
            with pytest.raises(TaskRejected):
                await denied.wait()
            with pytest.raises(TaskCanceled):
                await canceled.wait()
            assert (await network.start("bank.pay", {"claim": 3}, key="3")).id == task_ids[3]
    assert paid == [0]


def start_tasks(server, skill, **arguments):
    return [
        server.call_rpc("SendMessage", build_send_params(skill, arguments))["result"]["task"]["id"]
        for _ in range(TASK_COUNT)
    ]


def send_answer(server, task_id, value):
    return server.call_rpc("SendMessage", build_send_params("", value, taskId=task_id))


@pytest.mark.parametrize("evictable", [True, False])
@pytest.mark.parametrize("is_async", [True, False])
async def test_started_function_is_evicted_only_if_evictable(bank, tmp_path, caplog, evictable, is_async):
    agent, paid = bank
    starts, cancellations = [], []

    async def ask(runtime: Runtime) -> str:
        starts.append(runtime.task_id)
        await runtime.step(paid.append, runtime.task_id)
        try:
            return await runtime.ask_caller("What for?")
        except asyncio.CancelledError, Exception:
            cancellations.append(runtime.task_id)
            raise

    def ask_in_thread(runtime: Runtime) -> str:
        return runtime.sync(ask(runtime))

    options = {"effect": "idempotent", "approval": False, "evictable": evictable}
    agent.skill(ask if is_async else ask_in_thread, name="ask", description="Pays, then asks.", **options)
    with serve_agent(agent, tmp_path) as server:
        task_ids = start_tasks(server, "ask")
        wait_until(lambda: count_in_memory(task_ids) == (0 if evictable else TASK_COUNT))
        for task_id in task_ids:
            assert send_answer(server, task_id, "lunch")["result"]["task"]["artifacts"][0]["parts"] == [
                {"text": "lunch"}
            ]
    gc.collect()
    assert (paid, cancellations, len(starts)) == (task_ids, [], TASK_COUNT * (2 if evictable else 1))
    assert "never retrieved" not in caplog.text


def test_a_consequential_skill_cannot_be_evictable():
    with pytest.raises(DefinitionError, match="`evictable` replays the function"):
        Agent("bank", "Pays.").skill(lambda: None, name="pay", description="Pays.", evictable=True)


async def test_parallel_questions_are_evicted_together_and_keep_their_answers(bank, tmp_path):
    @bank[0].skill(effect="pure", evictable=True)
    async def ask(runtime: Runtime) -> list[str]:
        """Asks twice."""
        async with asyncio.TaskGroup() as group:
            questions = [group.create_task(runtime.ask_caller(text)) for text in ("First?", "Second?")]
        return [question.result() for question in questions]

    with serve_agent(bank[0], tmp_path) as server:
        async with server.create_network() as network:
            handle = await network.start("bank.ask")
            while len(handle.waits) < 2:
                await handle.refresh()
            for wait in reversed(handle.waits):
                wait_until(lambda: count_in_memory([handle.id]) == 0)
                await handle.answer(wait.text.lower(), wait)
            assert await handle.wait() == ["first?", "second?"]


async def test_repeated_reloads_do_not_count_as_a_crash_loop(bank, tmp_path):
    @bank[0].skill(effect="pure", evictable=True)
    async def ask(runtime: Runtime) -> int:
        """Asks."""
        return await runtime.ask_caller("How many?", int)

    with serve_agent(bank[0], tmp_path) as server:
        task_id = start_tasks(server, "ask")[0]
        for _ in range(10):
            wait_until(lambda: count_in_memory([task_id]) == 0)
            assert "Bad answer" in send_answer(server, task_id, "many")["error"]["message"]
        assert send_answer(server, task_id, 3)["result"]["task"]["status"]["state"] == TaskState.COMPLETED.value


async def test_subscription_survives_a_reload(bank, tmp_path):
    with serve_agent(bank[0], tmp_path) as server:
        async with server.create_network() as network:
            [task_id, *_] = await start_waiting_tasks(network)
            result = asyncio.create_task((await network.attach(task_id)).wait(for_people=True))
            await (await network.attach(task_id)).approve()
            assert await result == 0


async def test_evicted_tasks_count_toward_max_evicted_tasks_after_a_restart(bank, tmp_path):
    with serve_agent(bank[0], tmp_path) as server:
        async with server.create_network() as network:
            task_ids = await start_waiting_tasks(network)
    with serve_agent(bank[0], tmp_path, max_evicted_tasks=TASK_COUNT) as server:
        async with server.create_network(limits=Limits(patience=0)) as network:
            with pytest.raises(Overloaded, match="max_evicted_tasks"):
                await network.start("bank.pay", {"claim": -1})
            assert (await network.start("bank.pay", {"claim": 0}, key="0")).id == task_ids[0]


async def test_waits_of_evicted_tasks_expire_without_a_request(bank, tmp_path):
    with serve_agent(bank[0], tmp_path, wait_expiry=1) as server:
        async with server.create_network() as network:
            await start_waiting_tasks(network)
        wait_until(
            lambda: (
                server.call_rpc("ListTasks", {"status": TaskState.FAILED.value})["result"]["totalSize"] == TASK_COUNT
            )
        )


@pytest.fixture
def office():
    agent = Agent("office", "Has claims paid.")

    @agent.skill(effect="idempotent", approval=False, evictable=True)
    async def file(claim: int, runtime: Runtime) -> int:
        """Delegates the payment to the bank."""
        return await runtime.delegate("bank.pay", {"claim": claim})

    return agent


def count_tasks(server, agent, state):
    return server.call_rpc("ListTasks", {"status": state.value}, path=f"/agents/{agent}")["result"]["totalSize"]


@pytest.mark.parametrize("restarted", [False, True])
async def test_evicted_parents_reload_when_their_children_finish(bank, office, tmp_path, restarted):
    agent, paid = bank
    with ExitStack() as running:
        server = running.enter_context(serve_network([agent, office], tmp_path))
        async with server.create_network() as network:
            task_ids = await start_waiting_tasks(network, "office.file")
        if restarted:
            running.close()
            server = running.enter_context(serve_network([agent, office], tmp_path))
        wait_until(lambda: count_in_memory(task_ids) == 0)
        async with server.create_network() as network:
            await (await network.attach(task_ids[0])).cancel()
            for child in (await network.tasks("bank", state=TaskState.AUTH_REQUIRED))[0]:
                await (await network.attach(child.id)).approve()
        wait_until(lambda: count_tasks(server, "office", TaskState.COMPLETED) == TASK_COUNT - 1)
        assert count_tasks(server, "bank", TaskState.CANCELED) == 1
    assert sorted(paid) == list(range(1, TASK_COUNT))


async def test_reloaded_parent_drops_a_resolved_child_wait(bank, office, tmp_path):
    agent, release = Agent("bank", "Pays."), threading.Event()

    @agent.skill
    def pay(claim: int) -> int:
        """Use to pay a claim, slowly."""
        release.wait(30)
        return claim

    with serve_network([agent, office], tmp_path) as server:
        async with server.create_network() as network:
            task_ids = await start_waiting_tasks(network, "office.file")
            wait_until(lambda: count_in_memory(task_ids) == 0)
            for child in (await network.tasks("bank", state=TaskState.AUTH_REQUIRED))[0]:
                await (await network.attach(child.id)).approve()
        try:
            wait_until(lambda: count_tasks(server, "office", TaskState.WORKING) == TASK_COUNT)
        finally:
            release.set()


async def test_get_task_does_not_fail_an_evicted_parent_whose_pure_child_is_offline(bank, office, tmp_path):
    agent = Agent("bank", "Pays.")

    @agent.skill(effect="pure")
    async def pay(claim: int, runtime: Runtime) -> int:
        """Use to ask what is due."""
        return await runtime.ask_caller("How much?", int)

    with serve_network([office], tmp_path, patience=0.3) as server:
        with serve_agent(agent, tmp_path, broker=server.url):
            async with server.create_network() as network:
                task_ids = await start_waiting_tasks(network, "office.file")
            wait_until(lambda: count_in_memory(task_ids) == 0)
        for task_id in task_ids:
            server.call_rpc("GetTask", {"id": task_id}, path="/agents/office")
        with pytest.raises(AssertionError):  # longer than the retry timeout
            wait_until(lambda: count_tasks(server, "office", TaskState.FAILED), 1.5)


async def test_answer_is_not_routed_to_an_abandoned_question(bank, tmp_path):
    @bank[0].skill(effect="pure")
    async def ask(runtime: Runtime) -> dict[str, str]:
        """Abandons one question after a timeout, and asks another."""
        with suppress(TimeoutError):
            return {"first": await asyncio.wait_for(runtime.ask_caller("First?"), 0.3)}
        return {"second": await runtime.ask_caller("Second?")}

    with serve_agent(bank[0], tmp_path) as server:
        task_ids = [
            server.call_rpc("SendMessage", build_send_params("ask", {}))["result"]["task"]["id"]
            for _ in range(TASK_COUNT)
        ]
        wait_until(lambda: str(server.call_rpc("ListTasks", {})).count("First?") == 0)
        responses = [server.call_rpc("SendMessage", build_send_params("", "x", taskId=item)) for item in task_ids]
        assert [item["error"] for item in responses if "error" in item] == []
        done = [item["result"]["task"] for item in responses]
        assert [task["artifacts"][0]["parts"][0]["data"] for task in done] == [{"second": "x"}] * TASK_COUNT


async def ask_with_timeout(runtime: Runtime) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(2):
            await runtime.ask_caller("What for?")


async def ask_with_wait_for(runtime: Runtime) -> None:
    with suppress(TimeoutError):
        await asyncio.wait_for(runtime.ask_caller("What for?"), 2)


def ask_from_sync_function(runtime: Runtime) -> None:
    runtime.sync(ask_with_wait_for(runtime))


async def ask_with_watchdog(runtime: Runtime) -> None:
    with suppress(ExceptionGroup):
        async with asyncio.TaskGroup() as group:
            group.create_task(asyncio.wait_for(asyncio.Event().wait(), 2))
            await runtime.ask_caller("What for?")


async def ask_with_cancel_scope(runtime: Runtime) -> None:
    with anyio.move_on_after(2):
        await runtime.ask_caller("What for?")


async def ask_with_exit_stack(runtime: Runtime) -> None:
    with suppress(TimeoutError):
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(asyncio.timeout(2))
            await runtime.ask_caller("What for?")


async def ask_with_lock(runtime: Runtime) -> None:
    with threading.Lock():
        await runtime.ask_caller("What for?")


async def test_task_holding_a_lock_is_not_evicted(bank, tmp_path):
    bank[0].skill(ask_with_lock, effect="pure", description="Asks.")
    with serve_agent(bank[0], tmp_path) as server:
        task_ids = [
            server.call_rpc("SendMessage", build_send_params("ask_with_lock", {}))["result"]["task"]["id"]
            for _ in range(TASK_COUNT)
        ]
        assert count_in_memory(task_ids) == TASK_COUNT


async def ask_with_watchdog_list(runtime: Runtime) -> None:
    async def cancel_after_delay(stop):
        await asyncio.sleep(2)
        stop()

    watchdogs = [asyncio.create_task(cancel_after_delay(asyncio.current_task().cancel))]
    with suppress(asyncio.CancelledError):
        await runtime.ask_caller("What for?")
    await watchdogs[0]


async def test_task_with_its_own_timer_is_not_evicted(bank, tmp_path):
    skills = [ask_with_timeout, ask_with_wait_for, ask_from_sync_function, ask_with_watchdog]
    skills += [ask_with_cancel_scope, ask_with_exit_stack, ask_with_watchdog_list]
    for skill in skills:
        bank[0].skill(skill, effect="pure", description="Asks, and soon gives up.")
    with serve_agent(bank[0], tmp_path) as server:
        for skill in skills * 5:
            server.call_rpc("SendMessage", build_send_params(skill.__name__, {}))
        completed = {"status": TaskState.COMPLETED.value}
        wait_until(lambda: server.call_rpc("ListTasks", completed)["result"]["totalSize"] == len(skills) * 5, 10)


async def test_answer_is_accepted_while_no_concurrency_permit_is_free(bank, tmp_path):
    busy, release, non_blocking = threading.Event(), threading.Event(), {"returnImmediately": True}

    @bank[0].skill(effect="pure", concurrency=1)
    def ask(hold_permit: bool, runtime: Runtime) -> str:
        """Asks, or holds the only concurrency permit."""
        if hold_permit:
            busy.set()
            return str(release.wait(30))
        return runtime.sync(runtime.ask_caller("What for?"))

    with serve_agent(bank[0], tmp_path) as server:
        task_ids = [
            server.call_rpc("SendMessage", build_send_params("ask", {"hold_permit": False}))["result"]["task"]["id"]
            for _ in range(TASK_COUNT)
        ]
        server.call_rpc("SendMessage", build_send_params("ask", {"hold_permit": True}, configuration=non_blocking))
        wait_until(busy.is_set)
        response = server.call_rpc(
            "SendMessage", build_send_params("", "lunch", taskId=task_ids[0], configuration=non_blocking)
        )
        release.set()
        assert "error" not in response
