"""Journal replay after a restart."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from datetime import date
from decimal import Decimal
from functools import partial
from types import SimpleNamespace

import pytest

from depute import Agent, Runtime, SyncNetwork, UnknownSkill
from depute.protocol.delegation import get_task_info
from depute.protocol.models import TaskState
from support.ports import reserve_port
from support.servers import serve_network
from support.waiting import wait_until

pytestmark = pytest.mark.both_stores

front, back = Agent("front", "Coordinates."), Agent("back", "Works.")
replayable_skill = front.skill(effect="idempotent", approval=False, description="A test skill.")
effects = Counter()
environment = SimpleNamespace(restarted=False)


def pay(who: str) -> str:
    effects[who] += 1
    return f"receipt {who}"


back.skill(pay, approval=False, description="Pays.")


@back.skill(effect="pure")
def double(number: int) -> int:
    """Use to double a whole number."""
    effects["double"] += 1
    return 2 * number


class Declined(Exception):
    def __init__(self, code):
        super().__init__("declined")
        self.code = code


class Account:
    def __init__(self, who):
        self.who = who

    def pay(self) -> str:
        return pay(self.who)


@replayable_skill
async def reorder_branches(runtime: Runtime) -> dict:
    async def run_branch(who, delay):
        await asyncio.sleep(0.1 - delay if environment.restarted else delay)
        return who, [await runtime.step(partial(pay, who)), await runtime.delegate("back.pay", {"who": who * 2})]

    receipts = dict(await asyncio.gather(run_branch("a", 0), run_branch("b", 0.1)))
    await runtime.ask_caller("Go on?")
    return receipts


@replayable_skill
async def repeat_identical_calls(runtime: Runtime) -> list:
    receipts = await asyncio.gather(*(runtime.delegate("back.pay", {"who": "equal"}) for _ in range(3)))
    await runtime.ask_caller("Go on?")
    return [*receipts, await runtime.delegate("back.pay", {"who": "equal"})]


@replayable_skill
async def nest_calls(runtime: Runtime) -> list:
    async def run_outer_step(who, asks) -> str:
        receipt = await runtime.delegate("back.pay", {"who": who})
        return await runtime.ask_caller("Go on?") if asks else receipt

    return [await runtime.step(run_outer_step, "inner", False), await runtime.step(run_outer_step, "halfway", True)]


@replayable_skill
async def ask_and_choose(runtime: Runtime) -> list:
    first = await runtime.ask_caller("First?")
    doubled = await runtime.delegate(await runtime.choose("double a whole number"), {"number": 2})
    return [first, doubled, await runtime.ask_caller("Go on?")]


@replayable_skill
async def return_typed_value(runtime: Runtime) -> str:
    def quote() -> tuple[Decimal, date]:
        effects["quote"] += 1
        return Decimal("0.10"), date(2025, 1, 2)

    value = await runtime.step(quote)
    await runtime.ask_caller("Go on?")
    return repr(value)


@replayable_skill
async def catch_errors(runtime: Runtime) -> list:
    def charge():
        effects["charge"] += 1
        raise Declined(51)

    caught = []
    try:
        await runtime.step(charge)
    except Declined as error:
        caught.append([str(error), error.code])
    try:
        await runtime.delegate("late.pay", {"who": "late"})
    except UnknownSkill:
        caught.append("absent")
    await runtime.ask_caller("Go on?")
    return caught


@replayable_skill
async def abandon_step(runtime: Runtime) -> str:
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(runtime.step(asyncio.sleep, 60), 0.05)
    return await runtime.ask_caller("Go on?")


@replayable_skill
async def call_bound_methods(runtime: Runtime) -> list:
    async def run_branch(who, is_late):
        if is_late and not environment.restarted:
            await runtime.step(asyncio.sleep, 0)
            await asyncio.Event().wait()
        if is_late:
            await runtime.step(asyncio.sleep, 0)
        else:
            await asyncio.sleep(0.1)
        receipt = await runtime.step(Account(who).pay)
        await runtime.ask_caller("Go on?")
        return receipt

    return await asyncio.gather(run_branch("eve", True), run_branch("fay", False))


@replayable_skill
async def change_step(change: str, runtime: Runtime) -> str:
    if not (environment.restarted and change == "dropped"):
        await runtime.step(pay, f"{change} anew" if environment.restarted else change)
    return await runtime.ask_caller("Go on?")


@front.skill(effect="pure", description="A test skill.")
async def yield_letters(before: str, after: str, runtime: Runtime) -> AsyncIterator[str]:
    for letter in after if environment.restarted else before:
        yield letter
    await runtime.ask_caller("Go on?")


@front.skill(effect="pure", description="A test skill.")
async def yield_numbers(runtime: Runtime) -> AsyncIterator[int]:
    if not environment.restarted:
        yield 1
    await runtime.ask_caller("Go on?")


late_agent = Agent("late", "Joins after the restart.")
late_agent.skill(pay, approval=False, description="Pays.")

REPLAYED_TEXTS = ["abc", "abcd", "axc", "xbc", "ab", ""]
SKILLS_WITHOUT_ARGUMENTS = [
    "reorder_branches",
    "repeat_identical_calls",
    "nest_calls",
    "ask_and_choose",
    "return_typed_value",
    "catch_errors",
    "abandon_step",
]
CALLS = {
    **{name: (name, {}) for name in [*SKILLS_WITHOUT_ARGUMENTS, "call_bound_methods", "yield_numbers"]},
    **{change: ("change_step", {"change": change}) for change in ("dropped", "altered")},
    **{after: ("yield_letters", {"before": "abc", "after": after}) for after in REPLAYED_TEXTS},
}


def wait_until_asked(handle, text="Go on?"):
    wait_until(lambda: handle.refresh().status.text == text)


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    """Each of CALLS, paused at its question, after a restart."""
    data, port = tmp_path_factory.mktemp("data"), reserve_port()
    environment.restarted = False
    effects.clear()
    with serve_network([front, back], data, port) as server:
        network = SyncNetwork(server.url, token=server.local_token)
        handles = {name: network.start(f"front.{skill}", arguments) for name, (skill, arguments) in CALLS.items()}
        handles["ask_and_choose"].answer("one")
        for handle in handles.values():
            wait_until_asked(handle)
    environment.restarted = True
    with network, serve_network([front, back, late_agent], data, port):
        yield handles


def finish_task(handle):
    handle.answer("yes")
    return handle.wait()


def test_parallel_branches_get_their_own_results_in_any_order(tasks):
    assert finish_task(tasks["reorder_branches"]) == {
        "a": ["receipt a", "receipt aa"],
        "b": ["receipt b", "receipt bb"],
    }
    assert [effects[who] for who in ("a", "aa", "b", "bb")] == [1, 1, 1, 1]


def test_identical_calls_are_journaled_separately(tasks):
    assert finish_task(tasks["repeat_identical_calls"]) == ["receipt equal"] * 4
    assert effects["equal"] == 4


def test_nested_calls_are_not_repeated_in_finished_or_unfinished_steps(tasks):
    assert finish_task(tasks["nest_calls"]) == ["receipt inner", "yes"]
    assert effects["inner"] == effects["halfway"] == 1


def test_answers_and_choices_are_replayed(tasks):
    assert finish_task(tasks["ask_and_choose"]) == ["one", 4, "yes"]
    assert effects["double"] == 1
    assert [step.kind for step in get_task_info(tasks["ask_and_choose"].refresh()).steps].count("choose") == 1


def test_replayed_value_keeps_its_type(tasks):
    assert finish_task(tasks["return_typed_value"]) == repr((Decimal("0.10"), date(2025, 1, 2)))
    assert effects["quote"] == 1


def test_journaled_exceptions_are_reraised_after_the_environment_changes(tasks):
    assert finish_task(tasks["catch_errors"]) == [["declined", 51], "absent"]
    assert (effects["charge"], effects["late"]) == (1, 0)


def test_abandoned_step_causes_no_replay_mismatch(tasks):
    assert finish_task(tasks["abandon_step"]) == "yes"


def test_bound_methods_of_different_instances_get_their_own_results(tasks):
    handle = tasks["call_bound_methods"]
    wait_until(lambda: handle.refresh() and len(handle.waits) == 2)
    for wait in handle.waits:
        handle.answer("yes", wait)
    assert handle.wait() == ["receipt eve", "receipt fay"]
    assert (effects["eve"], effects["fay"]) == (1, 1)


def wait_until_blocked(handle):
    blocked = wait_until(lambda: get_task_info(handle.refresh()).blocked)
    assert (handle.task.status.state, handle.waits, blocked.task_id) == (TaskState.WORKING, [], handle.id)
    return blocked


def test_a_step_with_changed_arguments_is_not_run(tasks):
    assert "no longer fits the code" in wait_until_blocked(tasks["altered"]).reason
    assert (effects["altered"], effects["altered anew"]) == (1, 0)


def test_a_dropped_step_blocks_the_task_until_it_is_canceled(tasks):
    assert wait_until_blocked(tasks["dropped"]).entry == "step `pay`"
    assert tasks["dropped"].cancel().status.state is TaskState.CANCELED


@pytest.mark.parametrize("after", REPLAYED_TEXTS)
def test_replayed_generator_skips_matching_chunks_and_replaces_diverging_ones(tasks, after):
    handle = tasks[after]
    handle.answer("yes")
    chunks = [update for update in handle.stream() if not update.state]
    text = ""
    for update in chunks:
        text = update.chunk if update.replaces else text + update.chunk
    assert text == handle.wait() == after
    assert any(update.replaces for update in chunks) == (not after.startswith("abc"))


def test_replayed_generator_without_chunks_clears_the_earlier_output(tasks):
    assert finish_task(tasks["yield_numbers"]) == []


@pytest.mark.parametrize(("name", "reason"), [("other", "without the skill"), ("ask", "skill has changed")])
def test_removed_or_changed_skill_blocks_the_task_until_rollback(tmp_path, name, reason):
    async def old(count: int, runtime: Runtime) -> str:
        return await runtime.ask_caller("Go on?")

    async def new(text: str) -> str:
        return text

    before, after, port = Agent("desk", "Asks."), Agent("desk", "Asks."), reserve_port()
    before.skill(old, name="ask", effect="pure", description="Asks.")
    after.skill(new, name=name, effect="pure", description="Asks.")
    with serve_network([before], tmp_path, port) as server:
        network = SyncNetwork(server.url, token=server.local_token)
        wait_until_asked(handle := network.start("desk.ask", {"count": 1}))
    with serve_network([after], tmp_path, port):
        assert reason in wait_until_blocked(handle).reason
    with network, serve_network([before], tmp_path, port):
        wait_until_asked(handle)
        assert finish_task(handle) == "yes"
