"""Skipped time, scripted signals and restarts in `depute.testing`."""

import asyncio
from contextlib import suppress
from datetime import timedelta

import pytest

from depute import Agent, Runtime
from depute.testing import running

DAY = timedelta(days=1)
REPLAYABLE = {"effect": "idempotent", "approval": False}

shop, bank = Agent("shop", "Sells."), Agent("bank", "Settles payments.")
effects = []


def charge(key):
    effects.append(key)


@bank.skill(evictable=True, **REPLAYABLE)
async def settle(days: int, runtime: Runtime) -> str:
    """Wait for a confirmation for `days` days."""
    with suppress(TimeoutError):
        return await runtime.wait_for_signal("confirmed", timeout=days * DAY)
    return "unconfirmed"


@shop.skill(evictable=True, **REPLAYABLE)
async def order(runtime: Runtime) -> tuple[str, int]:
    """Charge, sleep for three days and wait for the bank. Return its result, and the days that have passed."""
    started = await runtime.now()
    await runtime.step(charge, runtime.task_id)
    await runtime.sleep(3 * DAY)
    status = await runtime.delegate("bank.settle", {"days": 2})
    return status, (await runtime.now() - started).days


@shop.skill(**REPLAYABLE)
async def race(runtime: Runtime) -> str:
    """Return whether a child that takes one day ends before a timer of two days."""
    timer = asyncio.create_task(runtime.sleep(2 * DAY))
    await runtime.delegate("bank.settle", {"days": 1})
    await runtime.step(asyncio.sleep, 0.05)
    return "child" if timer.cancel() else "timer"


@shop.skill(**REPLAYABLE)
async def hold(runtime: Runtime) -> None:
    """Wait for a signal without a timeout."""
    await runtime.wait_for_signal("released")


@pytest.fixture(scope="module")
def network():
    with running(shop, bank) as network:
        yield network


@pytest.fixture(autouse=True)
def clear_effects():
    effects.clear()


def test_sleeps_and_timeouts_are_skipped_in_the_whole_tree(network):
    started = network.now()
    assert network.call("shop.order") == ["unconfirmed", 5]
    assert (network.now() - started).days == 5


def test_time_is_not_skipped_while_a_parent_has_yet_to_react_to_its_child(network):
    assert network.call("shop.race") == "child"


def test_a_scripted_signal_reaches_the_descendant_that_waits_for_it(network):
    assert network.call("shop.order", signals={"confirmed": "paid"}) == ["paid", 3]


def test_an_unscripted_or_unused_signal_fails_the_test(network):
    with pytest.raises(AssertionError, match=r"Add signals=\{'released'"):
        network.call("shop.hold")
    with pytest.raises(AssertionError, match="never asked for: 'shipped'"):
        network.call("bank.settle", {"days": 1}, signals={"shipped": None})


def test_advance_time_fires_only_the_timers_that_are_due(network):
    early, late = network.start("bank.settle", {"days": 1}), network.start("bank.settle", {"days": 3})
    network.advance_time(2 * DAY)
    assert early.refresh().status.state.label == "completed"
    network.restart()
    late.send_signal("confirmed", "paid")
    assert [early.wait(), late.wait()] == ["unconfirmed", "paid"]


@pytest.mark.parametrize(
    ("options", "charge_count"),
    [
        ({"restart_during": "charge"}, 2),
        ({"restart_after": "charge"}, 1),
        ({"restart_during": ["sleep", "confirmed"], "restart_after": "bank.settle"}, 1),
    ],
)
def test_a_restart_takes_place_at_the_chosen_call(network, options, charge_count):
    assert network.call("shop.order", signals={"confirmed": "paid"}, **options) == ["paid", 3]
    assert len(effects) == charge_count


def test_a_restart_point_that_is_not_reached_fails_the_test(network):
    with pytest.raises(AssertionError, match="No restart took place at 'refund'"):
        network.call("bank.settle", {"days": 1}, restart_after="refund")


@pytest.mark.anyio
async def test_advance_time_runs_each_tick_of_a_schedule():
    agent = Agent("ledger", "Keeps books.")

    @agent.skill(**REPLAYABLE)
    async def close_day(runtime: Runtime) -> None:
        """Record the tick."""
        effects.append(runtime.scheduled_time)

    agent.add_schedule("close_day", cron="0 2 * * *", timezone="UTC")
    async with running(agent) as network:
        await network.advance_time(3 * DAY)
    assert [(time.hour, time - effects[0]) for time in effects] == [(2, 0 * DAY), (2, DAY), (2, 2 * DAY)]
