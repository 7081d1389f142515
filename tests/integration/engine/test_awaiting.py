"""A missing `await` fails its task, and the detection has no false positives."""

import asyncio
import inspect

import pydantic_ai
import pytest
from langchain_core.runnables import RunnableLambda
from pydantic_ai.models.test import TestModel

from depute import Agent, Runtime, TaskFailed
from depute.protocol.delegation import get_task_info
from support.fixtures import create_network_fixture

agent = Agent("desk", "Calls its runtime in many ways.")
pure = agent.skill(effect="pure", description="A test skill.")


@pure
async def return_one() -> int:
    return 1


@pure
async def cancel_immediately(runtime: Runtime) -> int:
    asyncio.create_task(runtime.delegate("desk.return_one")).cancel()
    return 1


@pure
async def cancel_gather(runtime: Runtime) -> int:
    gathered = asyncio.gather(runtime.delegate("desk.return_one"), runtime.state.get("x"), return_exceptions=True)
    gathered.cancel()
    return 1


@pure
async def close_coroutine(runtime: Runtime) -> int:
    runtime.delegate("desk.return_one").close()
    return 1


@pure
def call_from_sync_function(runtime: Runtime) -> int:
    runtime.sync(runtime.state.update(x=runtime.sync(runtime.delegate("desk.return_one"))))
    return runtime.sync(runtime.state.get("x"))


@pure
async def inspect_methods(runtime: Runtime) -> int:
    calls = runtime.delegate, runtime.step, runtime.ask_caller, runtime.state.update, runtime.store.put
    return int(all(map(inspect.iscoroutinefunction, calls)))


@pure
async def call_as_runnable(runtime: Runtime) -> int:
    return await RunnableLambda(runtime.delegate).ainvoke("desk.return_one")


@pure
async def call_as_tool(runtime: Runtime) -> int:
    await pydantic_ai.Agent(TestModel(), tools=[runtime.store.put]).run("Go")
    return len(await runtime.store.list("a"))


@agent.skill(approval=False)
async def omit_await(call: str, runtime: Runtime) -> None:
    """Calls a runtime method without `await`."""
    calls = {
        "step": lambda: runtime.step(print),
        "state.update": lambda: runtime.state.update(x=1),
        "store.put": lambda: runtime.store.shared.put("a", "b", 1),
    }
    calls[call]()


server = create_network_fixture([agent])


@pytest.mark.parametrize(
    "skill",
    [
        "cancel_immediately",
        "cancel_gather",
        "close_coroutine",
        "call_from_sync_function",
        "inspect_methods",
        "call_as_runnable",
        "call_as_tool",
    ],
)
def test_correctly_awaited_or_canceled_calls_complete(server, connect, skill):
    assert connect(server).call(f"desk.{skill}") == 1


@pytest.mark.parametrize("call", ["step", "state.update", "store.put"])
def test_missing_await_error_names_the_call_and_reports_a_completed_effect(server, connect, call):
    with pytest.raises(TaskFailed, match=f"`runtime.{call}` without awaiting") as failure:
        connect(server).call("desk.omit_await", {"call": call})
    assert [effect.outcome for effect in get_task_info(failure.value.task).effects] == ["completed"]
