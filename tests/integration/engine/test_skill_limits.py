"""`@agent.skill(deadline=, max_delegations=)`, alone, under an operator's cap, and in a tree."""

import asyncio
from datetime import timedelta

import pytest

from depute import Agent, DefinitionError, Runtime, TaskFailed
from depute.engine.execution import task_execution
from depute.engine.service import TaskService
from depute.protocol.errors import TaskNotFound
from depute.testing import running

agent = Agent("limits", "Tests the limits of one skill.")
skill = {"effect": "pure", "description": "A test skill."}


@agent.skill(**skill)
async def echo(index: int) -> int:
    return index


@agent.skill(**skill, name="fan_out_default")
@agent.skill(**skill, name="fan_out_narrow", max_delegations=2)
@agent.skill(**skill, name="fan_out_wide", max_delegations=300)
async def fan_out(count: int, runtime: Runtime) -> int:
    return len(await asyncio.gather(*(runtime.delegate("limits.echo", {"index": index}) for index in range(count))))


@agent.skill(**skill, name="forward_default")
@agent.skill(**skill, name="forward_narrow", max_delegations=3, deadline=600)
@agent.skill(**skill, name="forward_long", deadline=timedelta(hours=6))
async def forward(name: str, arguments: dict, runtime: Runtime) -> float:
    return await runtime.delegate(f"limits.{name}", arguments)


@agent.skill(**skill, name="time_default")
@agent.skill(**skill, name="time_long", deadline=timedelta(hours=3))
async def get_remaining_minutes(runtime: Runtime) -> int:
    return round(runtime._execution.remaining_seconds / 600) * 10


@agent.skill(**skill, deadline=0.05)
async def hang() -> None:
    await asyncio.Future()


@pytest.fixture(scope="module")
def network():
    with running(agent) as network:
        yield network


def test_a_skill_may_exceed_the_defaults(network):
    assert network.call("limits.fan_out_wide", {"count": 201}) == 201
    assert network.call("limits.time_long") == 180


async def test_a_grant_request_waits_for_a_pure_parent_that_crashed_before_its_first_commit(monkeypatch):
    monkeypatch.setattr(task_execution, "_FIRST_SAVE_SECONDS", 1000)
    tree, has_started, has_restarted = Agent("tree", "Delegates twice."), asyncio.Event(), asyncio.Event()
    was_rejected, grant_budget = asyncio.Event(), TaskService.grant_budget

    @tree.skill(**skill)
    async def root(runtime: Runtime) -> int:
        return await runtime.delegate("tree.branch")

    @tree.skill(**skill)
    async def branch(runtime: Runtime) -> int:
        await runtime.step(int)  # it stores this task
        has_started.set()
        await has_restarted.wait()
        return sum(await asyncio.gather(*(runtime.delegate("limits.echo", {"index": index}) for index in range(10))))

    async def record_rejection(*arguments):
        try:
            return await grant_budget(*arguments)
        except TaskNotFound:
            was_rejected.set()
            raise

    monkeypatch.setattr(TaskService, "grant_budget", record_rejection)
    async with running(tree, agent) as network, network.connect_as("ada") as client:
        first_call = asyncio.create_task(client.call("tree.root", key="order-1"))
        await has_started.wait()
        first_call.cancel()
        await network.restart()
        has_restarted.set()
        await was_rejected.wait()
        assert await client.call("tree.root", key="order-1") == 45


def test_a_skill_may_lower_the_defaults(network):
    with pytest.raises(TaskFailed, match="limit of 2 delegations"):
        network.call("limits.fan_out_narrow", {"count": 3})
    with pytest.raises(TaskFailed, match=r"ran past the deadline of 0\.05 s"):
        network.call("limits.hang")


@pytest.mark.parametrize(
    ("parent", "child", "minutes"),
    [("default", "long", 60), ("narrow", "long", 10), ("long", "long", 180), ("long", "default", 60)],
)
def test_a_child_has_the_lower_of_its_own_deadline_and_its_parents(network, parent, child, minutes):
    assert network.call(f"limits.forward_{parent}", {"name": f"time_{child}", "arguments": {}}) == minutes


@pytest.mark.parametrize(("parent", "child", "limit"), [("narrow", "wide", 3), ("default", "narrow", 2)])
def test_a_child_has_the_lower_of_its_own_budget_and_its_parents(network, parent, child, limit):
    with pytest.raises(TaskFailed, match=f"limit of {limit} delegations"):
        network.call(f"limits.forward_{parent}", {"name": f"fan_out_{child}", "arguments": {"count": 3}})


def test_explicit_settings_cap_a_skill():
    with running(agent, deadline="1h", max_delegations=4) as network:
        assert network.call("limits.time_long") == 60
        with pytest.raises(TaskFailed, match="limit of 4 delegations"):
            network.call("limits.fan_out_wide", {"count": 5})


@pytest.mark.parametrize(
    ("option", "value"),
    [("deadline", 0), ("deadline", "1h"), ("deadline", float("nan")), ("max_delegations", 0), ("max_delegations", 1.5)],
)
def test_an_invalid_limit_is_rejected(option, value):
    with pytest.raises(DefinitionError, match=f"`{option}` must be .* not {value!r}"):
        Agent("invalid", "Has an invalid limit.").skill(echo, **skill, **{option: value})
