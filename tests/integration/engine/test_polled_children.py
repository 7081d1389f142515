"""A parent that has no subscription to its waiting child, and keeps no snapshot of it between polls."""

import threading

import pytest

from depute import Agent, NeedsPerson, Runtime
from depute.engine.operations import child_monitor
from depute.protocol.delegation import get_waits
from depute.testing import running


@pytest.fixture
def parent_ended():
    return threading.Event()


@pytest.fixture
def network(monkeypatch, parent_ended):
    monkeypatch.setattr(child_monitor, "_MAX_UNREQUESTED_SUBSCRIPTIONS", 0)
    monkeypatch.setattr(child_monitor, "MIN_POLL_SECONDS", 0.02)
    parent, child = Agent("parent", "Delegates."), Agent("child", "Asks.")

    @child.skill(effect="pure")
    async def add(runtime: Runtime) -> int:
        """Use to add two integers that the caller provides."""
        return await runtime.ask_caller("First?", int) + await runtime.ask_caller("Second?", int)

    @parent.skill(effect="pure")
    async def forward(runtime: Runtime) -> int:
        """Use to delegate the addition."""
        try:
            return await runtime.delegate("child.add", returns=int)
        finally:
            parent_ended.set()

    with running(parent, child) as network:
        yield network


def test_a_polling_parent_forwards_answers_and_notices_the_end_of_its_child(network, parent_ended):
    parent = network.start("parent.forward")
    with pytest.raises(NeedsPerson):
        parent.wait()
    parent.answer(1)
    with pytest.raises(NeedsPerson) as second:
        parent.wait()
    [wait] = get_waits(second.value.task)
    assert wait.text == "Second?"

    network.attach(wait.task_id).answer(2)
    assert parent_ended.wait(20)
    assert parent.wait() == 3
