"""`runtime.map`. The simulation crashes maps at every commit."""

import asyncio
from collections import Counter
from typing import Any

import pytest
from pydantic import BaseModel

from depute import Agent, OutcomeUnknown, RetryPolicy, Runtime, SkillError, TaskCanceled, TaskFailed
from depute.protocol.delegation import Progress, get_task_info
from support.cli import run_cli
from support.servers import serve_network
from support.waiting import wait_until

pytestmark = pytest.mark.both_stores

COUNTS = Counter()
IDEMPOTENT = {"effect": "idempotent", "approval": False, "description": "A test skill."}
agent = Agent("batch", "Processes items.")


class Square(BaseModel):
    value: int


@agent.skill(**IDEMPOTENT)
async def square(number: int, action: str = "") -> Square:
    COUNTS.update(started=1, running=1)
    COUNTS["peak"] = max(COUNTS["peak"], COUNTS["running"])
    try:
        await asyncio.sleep({"hang": 60, "slow": 0.2, "unknown": 0.2}.get(action, 0))
    finally:
        COUNTS["running"] -= 1
    COUNTS[action] += 1
    if action == "fail" or (action == "flaky" and COUNTS[action] == 1):
        raise SkillError(f"{number} is unreadable.")
    if action == "unknown":
        raise OutcomeUnknown("The response was lost.")
    return Square(value=number**2)


@agent.skill(**IDEMPOTENT, max_delegations=220)
async def run_map(items: Any, runtime: Runtime, options: dict | None = None) -> list:
    results = await runtime.map("batch.square", items, returns=Square, **options or {})
    return [result.reason if isinstance(result, TaskFailed) else result.value for result in results]


@agent.skill(**IDEMPOTENT)
def run_map_in_thread(items: list[dict], runtime: Runtime) -> list:
    return runtime.sync(runtime.map("batch.square", items))


@agent.skill(**IDEMPOTENT)
async def run_map_with_retry(items: list[dict], runtime: Runtime) -> list:
    return await runtime.with_options(retry=RetryPolicy(initial_interval=0.01)).map("batch.square", items)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve_network([agent], tmp_path_factory.mktemp("data")) as server:
        yield server


@pytest.fixture
def network(server, connect):
    COUNTS.clear()
    return connect(server)


def build_items(*actions):
    return [{"number": index, "action": action} for index, action in enumerate(actions)]


def test_a_map_as_large_as_its_budget_keeps_its_order_and_has_a_bounded_snapshot(network):
    items = build_items(*["slow", "fail", "", ""] + ["", "fail", "", ""] * 54)
    handle = network.start("batch.run_map", {"items": items, "options": {"return_exceptions": True}})
    assert handle.wait() == [f"{index} is unreadable." if index % 4 == 1 else index**2 for index in range(220)]
    info = get_task_info(handle.refresh())
    assert info.progress == Progress(done=220, total=220, failed=55)
    assert Counter(step.state and step.state.label for step in info.steps) == {None: 1, "completed": 50, "failed": 50}
    assert info.updates < 110


def test_max_concurrency_bounds_the_calls_in_flight(network):
    network.call("batch.run_map", {"items": build_items(*["slow"] * 4), "options": {"max_concurrency": 2}})
    assert COUNTS["peak"] == 2


def test_a_failure_starts_no_more_items_and_lets_those_in_flight_end(network):
    with pytest.raises(TaskFailed, match="1 is unreadable") as raised:
        network.call("batch.run_map", {"items": build_items("slow", "fail", "", ""), "options": {"max_concurrency": 2}})
    assert COUNTS["started"] == 2
    assert [effect.outcome for effect in raised.value.effects] == ["completed"]


def test_an_unknown_outcome_takes_precedence_over_a_failure(network):
    with pytest.raises(OutcomeUnknown, match="The response was lost"):
        network.call("batch.run_map", {"items": build_items("fail", "unknown")})


def test_progress_shows_while_an_item_hangs_and_a_cancellation_stops_a_plain_def(network):
    handle = network.start("batch.run_map_in_thread", {"items": build_items("", "hang", "")})
    wait_until(lambda: get_task_info(handle.refresh()).progress == Progress(done=2, total=3, failed=0))
    handle.cancel()
    with pytest.raises(TaskCanceled):
        handle.wait()
    assert COUNTS["running"] == 0


def test_items_use_the_retry_policy_of_their_runtime(network):
    assert network.call("batch.run_map_with_retry", {"items": build_items("", "flaky")}) == [{"value": 0}, {"value": 1}]
    assert COUNTS["started"] == 3


def test_an_empty_map_returns_an_empty_list(network):
    assert network.call("batch.run_map_in_thread", {"items": []}) == []


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ({"items": build_items(*[""] * 221)}, "limit of 220 delegations .* A map has 221 items"),
        ({"items": [{"number": 1}, 2]}, r"items\[1\] must be a dict or a model"),
        ({"items": {"number": 1}}, "`items` must be a list"),
        ({"items": build_items(""), "options": {"max_concurrency": 0}}, "`max_concurrency` must be .* not 0"),
    ],
)
def test_invalid_arguments_send_nothing(network, arguments, text):
    with pytest.raises(TaskFailed, match=text):
        network.call("batch.run_map", arguments)
    assert COUNTS["started"] == 0


def test_the_command_line_shows_a_bar(server):
    items = 'items=[{"number": 1, "action": "slow"}, {"number": 2}]'
    assert "[####################] 2 of 2" in run_cli("call", "batch.run_map_in_thread", items, data=server.data).stderr
