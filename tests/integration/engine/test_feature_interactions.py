"""Compensations, signals, schedules and retries in combination with each other, and with restarts."""

import asyncio
import threading
from datetime import timedelta

import pytest

from depute import Agent, NeedsPerson, Runtime, SkillError, TaskCanceled, TaskError, TaskFailed
from depute.protocol.delegation import get_task_info
from depute.protocol.errors import UnsupportedOperation
from depute.testing import running
from support.cli import run_cli
from support.waiting import wait_until

DAY = timedelta(days=1)
IDEMPOTENT = {"effect": "idempotent", "approval": False, "description": "A test skill."}

desk = Agent("desk", "Handles refunds.")
effects = []
is_replay_paused = threading.Event()
is_deployed = threading.Event()


def record(effect):
    effects.append(effect)


def record_renamed(effect):
    effects.append(effect)


async def record_and_hang(effect):
    record(effect)
    await asyncio.Future()


@desk.skill(description="A test skill.")
async def refund() -> None:
    record("child")


@desk.skill(**IDEMPOTENT, evictable=True)
async def child(wait: str, runtime: Runtime) -> None:
    async def undo():
        if wait == "approval":
            await runtime.delegate("desk.refund")
        else:
            await (runtime.sleep(DAY) if wait == "timer" else runtime.ask_caller("Undo it?"))
            record("child")

    runtime.add_compensation(undo)
    await runtime.sleep(30 * DAY)


@desk.skill(**IDEMPOTENT, evictable=True)
async def middle(wait: str, runtime: Runtime) -> None:
    await runtime.delegate("desk.child", {"wait": wait})


@desk.skill(**IDEMPOTENT, evictable=True)
async def parent(wait: str, runtime: Runtime) -> None:
    runtime.add_compensation(record, "parent")
    await asyncio.gather(runtime.delegate("desk.middle", {"wait": wait}), runtime.wait_for_signal("paid", timeout=DAY))


@desk.skill(**IDEMPOTENT, evictable=True)
async def hold(runtime: Runtime) -> None:
    state = runtime.state
    await runtime.store.put("holds", "seat", 1)
    runtime.add_compensation(runtime.store.delete, "holds", "seat")
    runtime.add_compensation(lambda: runtime.sync(state.update(is_released=True)))
    await runtime.sleep(DAY)
    raise SkillError("Sold out.")


@desk.skill(**IDEMPOTENT)
async def get_hold(runtime: Runtime) -> int | None:
    return await runtime.store.get("holds", "seat")


@desk.skill(**IDEMPOTENT)
async def rename(runtime: Runtime) -> None:
    async def undo_later():
        await runtime.sleep(DAY)

    runtime.add_compensation(undo_later)
    runtime.add_compensation(record_renamed if is_deployed.is_set() else record, "undone")
    raise SkillError("Sold out.")


@desk.skill(**IDEMPOTENT)
async def wait_for_payment(runtime: Runtime) -> str:
    return await runtime.wait_for_signal("paid", timeout=DAY)


@desk.skill(**IDEMPOTENT)
async def ask(location: str, runtime: Runtime) -> None:
    async def ask_in_step():
        record("started")
        await runtime.ask_caller("Go on?")

    if is_replay_paused.is_set():
        await record_and_hang("replaying")
    background = asyncio.create_task(runtime.step(record_and_hang, "started")) if location == "background" else None
    await (runtime.step(ask_in_step) if location == "enclosing" else runtime.ask_caller("Go on?"))
    assert background


@pytest.fixture(scope="module")
def network():
    with running(desk) as network:
        yield network


@pytest.fixture(autouse=True)
def reset_state():
    effects.clear()
    is_replay_paused.clear()
    is_deployed.clear()


def wait_for_error(handle, error_type):
    with pytest.raises(TaskError) as raised:
        handle.wait(timeout=20)
    assert type(raised.value) is error_type
    return raised.value


def list_outcomes(error):
    return [report.outcome for report in error.compensations]


@pytest.mark.parametrize(("wait", "is_canceled"), [("timer", False), ("approval", True), ("question", False)])
def test_a_parent_waits_for_the_compensations_of_its_descendants(network, wait, is_canceled):
    handle = network.start("desk.parent", {"wait": wait})
    network.advance_time(0)
    if is_canceled:
        handle.cancel()
    else:
        network.advance_time(DAY)
    assert get_task_info(handle.refresh()).compensating
    network.restart()
    network.advance_time(0)
    assert effects == []
    if wait != "timer":
        with pytest.raises(NeedsPerson):
            handle.wait(timeout=20)
        handle.approve() if wait == "approval" else handle.answer("yes")
    error = wait_for_error(handle, TaskCanceled if is_canceled else TaskFailed)
    assert effects == ["child", "parent"]
    assert list_outcomes(error) == ["completed", "completed"]
    assert not get_task_info(error.task).outcome_unknown


def test_a_compensation_uses_the_store_and_state_that_the_skill_obtained(network):
    assert list_outcomes(wait_for_error(network.start("desk.hold"), TaskFailed)) == ["completed", "completed"]
    assert network.call("desk.get_hold") is None


def test_a_compensation_that_a_deploy_renames_does_not_run_twice(network):
    handle = network.start("desk.rename")
    network.advance_time(0)
    is_deployed.set()
    network.restart()
    assert list_outcomes(wait_for_error(handle, TaskFailed)) == ["completed", "completed"]
    assert effects == ["undone"]


def test_a_retry_after_a_signal_timeout_waits_again(network):
    failed = network.start("desk.wait_for_payment")
    wait_for_error(failed, TaskFailed)
    assert "WaitTimeout" in run_cli("trace", failed.id, data=network.data, env={"COLUMNS": "300"}).stdout
    retried = failed.retry()
    with pytest.raises(UnsupportedOperation, match=retried.id):
        failed.send_signal("paid", "late")
    retried.send_signal("paid", "late")
    assert retried.wait() == "late"


@pytest.mark.parametrize(("location", "is_unknown"), [("background", True), ("enclosing", True), ("none", False)])
def test_a_cancellation_during_a_replay_reports_a_step_that_ran_beside_a_question(network, location, is_unknown):
    handle = network.start("desk.ask", {"location": location})
    wait_until(lambda: handle.refresh() and handle.waits and bool(effects) == is_unknown)
    is_replay_paused.set()
    network.restart()
    wait_until(lambda: "replaying" in effects)
    assert bool(get_task_info(handle.cancel()).outcome_unknown) == is_unknown


def test_a_cancellation_reports_an_interrupted_step_that_the_replay_has_not_reached():
    agent = Agent("worker", "Has code between two steps.")

    @agent.skill(**IDEMPOTENT)
    async def work(runtime: Runtime) -> None:
        await runtime.uuid4()
        if is_replay_paused.is_set():
            await record_and_hang("replaying")
        await runtime.step(record_and_hang, "started")

    with running(agent) as network:
        handle = network.start("worker.work")
        wait_until(lambda: "started" in effects)
        is_replay_paused.set()
        network.restart()
        wait_until(lambda: "replaying" in effects)
        assert get_task_info(handle.cancel()).outcome_unknown


def test_a_cancellation_reports_an_interrupted_step_that_queues_for_a_permit():
    agent, is_permit_taken = Agent("queue", "Has one permit."), threading.Event()

    @agent.skill(**IDEMPOTENT, concurrency=1)
    async def work(is_holder: bool, runtime: Runtime) -> None:
        async def run_step():
            if is_replay_paused.is_set():
                await asyncio.to_thread(is_permit_taken.wait, 20)
            effects.append("queued")
            await runtime.step(record_and_hang, "started")

        if is_holder:
            await record_and_hang("holding")
        background = asyncio.create_task(run_step())
        await runtime.ask_caller("Go on?")
        await background

    with running(agent) as network:
        handle = network.start("queue.work", {"is_holder": False})
        wait_until(lambda: handle.refresh() and handle.waits and "started" in effects)
        is_replay_paused.set()
        network.restart()
        holder = network.start("queue.work", {"is_holder": True})
        wait_until(lambda: "holding" in effects)
        is_permit_taken.set()
        wait_until(lambda: effects.count("queued") == 2)
        assert get_task_info(handle.cancel()).outcome_unknown
        assert effects.count("started") == 1
        holder.cancel()


def test_a_failed_tick_that_has_delegated_is_retried_and_no_tick_overlaps_it():
    agent = Agent("reports", "Writes reports.")

    @agent.skill(**IDEMPOTENT)
    async def send(runtime: Runtime) -> str:
        if not is_deployed.is_set():
            raise SkillError("The mail server is down.")
        await runtime.sleep(2 * DAY)
        return runtime.caller.person

    @agent.skill(**IDEMPOTENT)
    async def write(runtime: Runtime) -> str:
        return await runtime.delegate("reports.send")

    agent.add_schedule(write, cron="0 2 * * *")
    with running(agent) as network:
        network.advance_time(DAY)
        [failed], _ = network.tasks(skill="reports.write")
        is_deployed.set()
        retried = network.retry(failed.id)
        network.advance_time(DAY)
        assert {task.id for task in network.tasks(skill="reports.write")[0]} == {failed.id, retried.id}
        assert retried.wait() == "schedule:reports.write"
