"""Delegations to agents that are offline, or that stop during a call."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from depute import Agent
from support.agents.durability_agents import bank, effects, front, reset_state, resume_event, wait_until_paused
from support.messages import build_send_params
from support.ports import reserve_port
from support.servers import serve_agent, serve_network
from support.waiting import wait_until

pytestmark = pytest.mark.both_stores

reset_state_fixture = pytest.fixture(reset_state, autouse=True)


def create_weather_agent(name):
    agent = Agent(name, "Forecasts.")
    agent.skill(lambda: name, name="weather", effect="pure", description="Use to tell the weather.")
    return agent


def test_chosen_pure_skill_fails_over_to_another_agent(tmp_path, connect):
    with serve_network([front], tmp_path, patience=600) as broker, ExitStack() as north, ExitStack() as south:
        stacks, network = {"north": north, "south": south}, connect(broker, patience=600)
        for name, stack in stacks.items():
            stack.enter_context(serve_agent(create_weather_agent(name), tmp_path, broker=broker.url))
        handle, choice = (
            wait_until_paused(network.start("front.choose_and_delegate")),
            network.choose("tell the weather"),
        )
        assert handle.waits[0].text == choice.agent
        stacks.pop(choice.agent).close()
        handle.answer("go on")
        assert [handle.wait(timeout=20)] == [network.call(choice, timeout=20)] == list(stacks)


def test_parent_waits_for_a_child_that_restarts_during_the_call(tmp_path, connect):
    port = reserve_port()
    with serve_network([front], tmp_path, patience=0.1) as broker:
        with serve_agent(bank, tmp_path, port, broker=broker.url, drain=0.01):
            handle = connect(broker).start("front.relay", {"skill": "bank.book", "arguments": {}})
            wait_until(lambda: effects["held book"])
        with pytest.raises(TimeoutError):
            handle.wait(timeout=1.5)
        resume_event.set()
        with serve_agent(bank, tmp_path, port, broker=broker.url, drain=0.01):
            assert (handle.wait(), effects["booked"]) == ("booked", 1)


def test_drain_finishes_delegations_between_agents_that_stop_together(tmp_path, connect):
    port = reserve_port()
    with ThreadPoolExecutor() as pool, serve_network([front, bank], tmp_path, port) as broker:
        handle = connect(broker).start("front.pay_when_released")
        wait_until(lambda: effects["held pay_when_released"])

        def resume_when_draining():
            wait_until(
                lambda: (
                    "error"
                    in broker.call_rpc("SendMessage", build_send_params("count", {"to": 0}), path="/agents/bank")
                )
            )
            resume_event.set()

        pool.submit(resume_when_draining)
    with serve_network([front, bank], tmp_path, port):
        assert handle.wait() == effects["paid"] == 1


def test_approval_wait_survives_the_deadline_and_restarts_of_parent_and_child(tmp_path, connect):
    port, bank_port = reserve_port(), reserve_port()

    def assert_open_past_deadline():
        with pytest.raises(TimeoutError):
            claim.wait(for_people=True, timeout=2.2)

    with (
        serve_network([front], tmp_path, port, deadline=2) as broker,
        serve_agent(bank, tmp_path, bank_port, broker=broker.url),
    ):
        claim = wait_until_paused(
            connect(broker).start("front.relay", {"skill": "bank.pay", "arguments": {"amount": 11}})
        )
        [approval_wait] = claim.waits
        assert_open_past_deadline()
    with serve_network([front], tmp_path, port, deadline=2):
        assert_open_past_deadline()  # with the child still down
        with serve_agent(bank, tmp_path, bank_port, broker=broker.url):
            claim.approve(approval_wait)
            assert (claim.wait(for_people=True), effects["paid"]) == (11, 1)
