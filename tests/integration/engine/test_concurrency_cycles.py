"""Skills with `concurrency=1` that delegate to each other do not deadlock."""

import asyncio
import threading

import pytest

from depute import Agent, Runtime
from support.servers import serve_network

pytestmark = pytest.mark.both_stores


def create_agent(name, other_name, barrier):
    agent = Agent(name, "Forwards calls.")

    @agent.skill(effect="idempotent", approval=False, concurrency=1)
    async def forward(hop_count: int, runtime: Runtime) -> list[str]:
        """Use to forward a call to the other agent."""
        if not hop_count:
            return [name]
        await asyncio.to_thread(barrier.wait, 20)
        return [name, *await runtime.delegate(f"{other_name}.forward", {"hop_count": hop_count - 1})]

    return agent


def serve_agents(data, barrier):
    return serve_network([create_agent("a", "b", barrier), create_agent("b", "a", barrier)], data)


def test_a_call_may_return_to_the_skill_that_holds_the_permit(tmp_path, connect):
    with serve_agents(tmp_path, threading.Barrier(1)) as server:
        assert connect(server).start("a.forward", {"hop_count": 2}).wait(timeout=20) == ["a", "b", "a"]


def test_two_tasks_that_hold_their_permits_may_call_each_other(tmp_path, connect):
    with serve_agents(tmp_path, threading.Barrier(2)) as server:
        network = connect(server)
        handles = [network.start(f"{name}.forward", {"hop_count": 1}) for name in "ab"]
        assert [handle.wait(timeout=20) for handle in handles] == [["a", "b"], ["b", "a"]]
