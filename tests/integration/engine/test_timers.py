"""Durable timers, with a wall clock that the tests move."""

import asyncio
import math
import uuid
from datetime import UTC, datetime, timedelta

import pytest

from depute import Agent, DeputeError, Limits, NeedsPerson, Runtime, SyncNetwork, TaskCanceled, TaskFailed
from depute.clock import Clock
from depute.engine.recovery import MAX_ATTEMPTS
from depute.engine.registry import TaskRegistry
from depute.protocol.delegation import DELEGATION_URI, get_sleep, get_task_info
from depute.protocol.errors import Overloaded, UnsupportedOperation
from depute.protocol.models import TaskState
from depute.times import format_time
from support.cli import run_cli
from support.fixtures import create_network_fixture
from support.messages import build_send_params
from support.ports import reserve_port
from support.processes import run_server_process
from support.servers import Server, serve_agent
from support.waiting import wait_until

pytestmark = pytest.mark.both_stores

DAY = timedelta(days=1)
REPLAYABLE = {"effect": "idempotent", "approval": False}
INVALID_DELAYS = {
    "duration=-1 is out of range": -1,
    "duration=nan is out of range": math.nan,
    "duration=inf is out of range": math.inf,
    "duration=datetime.timedelta(days=999999999) is out of range": timedelta(days=999_999_999),
    "duration='3d' is not a duration": "3d",
    "duration=True is not a duration": True,
    "time=2030-01-01T00:00:00 has no time zone": datetime(2030, 1, 1),  # noqa: DTZ001
    "time=9999-01-01T00:00:00+00:00 is out of range": datetime(9999, 1, 1, tzinfo=UTC),
}

desk, office = Agent("desk", "Waits."), Agent("office", "Delegates.")
starts, effects, registries = [], [], []


async def remind(days: float, runtime: Runtime) -> float:
    """Return the days that have passed."""
    starts.append(runtime.task_id)
    started = await runtime.now()
    await runtime.sleep(days * DAY)
    await runtime.step(effects.append, runtime.task_id)
    return (await runtime.now() - started) / DAY


def remind_in_thread(days: float, runtime: Runtime) -> float:
    """Return the days that have passed."""
    starts.append(runtime.task_id)
    started = runtime.sync(runtime.now())
    runtime.sync(runtime.sleep_until(started + days * DAY))
    runtime.sync(runtime.step(effects.append, runtime.task_id))
    return (runtime.sync(runtime.now()) - started) / DAY


async def forward(skill: str, arguments: dict, runtime: Runtime) -> float:
    """Delegate to a skill."""
    return await runtime.delegate(skill, arguments)


async def ask(runtime: Runtime) -> str:
    """Ask with a timeout that exceeds `wait_expiry`."""
    try:
        return await runtime.ask_caller("Why?", timeout=30 * DAY)
    except TimeoutError as error:
        await runtime.sleep(DAY)
        return str(error)


for suffix, options in {"resident": REPLAYABLE, "evictable": REPLAYABLE | {"evictable": True}}.items():
    desk.skill(remind, name=f"async_{suffix}", **options)
    desk.skill(remind_in_thread, name=f"sync_{suffix}", **options)
    desk.skill(ask, name=f"ask_{suffix}", **options)
    office.skill(forward, name=f"forward_{suffix}", timeout=0.5, **options)
desk.skill(remind, name="exclusive", concurrency=1, **REPLAYABLE)
desk.skill(remind, name="consequential", approval=False)
desk.skill(remind, name="approved", effect="idempotent")


@desk.skill(effect="pure")
async def sleep_invalid(message: str, runtime: Runtime) -> None:
    """Sleep with an invalid argument."""
    await (runtime.sleep_until if message.startswith("time") else runtime.sleep)(INVALID_DELAYS[message])


@desk.skill(effect="pure", timeout=0.2)
async def hang_beside_timer(runtime: Runtime) -> None:
    """Run a step that never ends."""
    await asyncio.gather(runtime.sleep(DAY), runtime.step(asyncio.sleep, 1000))


@desk.skill(effect="pure", evictable=True)
async def race(runtime: Runtime) -> tuple[list[int], uuid.UUID]:
    """Return the order in which three timers fire."""
    order, identifier = [], await runtime.uuid4()
    effects.append(identifier)

    async def record_after(days):
        await runtime.sleep(days * DAY)
        order.append(days)

    await asyncio.gather(*map(record_after, (3, 1, 2)))
    return order, identifier


@pytest.fixture(scope="module", autouse=True)
def advance_clock():
    """A function that moves the wall clock of every agent, which is not notified."""
    offsets, initialize = [], TaskRegistry.__init__

    def record_registry(registry, resources):
        initialize(registry, resources)
        registries.append(registry)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Clock, "now", lambda clock: sum(offsets, datetime.now(UTC)))
        patch.setattr("depute.clock._MAX_CHECK_SECONDS", 0.02)
        patch.setattr(TaskRegistry, "__init__", record_registry)
        yield offsets.append
    registries.clear()


server = create_network_fixture([desk, office])


@pytest.fixture
def network(server, connect):
    return connect(server)


def wait_until_asleep(handle):
    return wait_until(lambda: get_sleep(handle.refresh()))


def is_in_memory(task_id):
    return any(task_id in registry.executions for registry in registries)


@pytest.mark.parametrize("skill", ["async_resident", "async_evictable", "sync_resident", "sync_evictable"])
def test_a_sleep_outlasts_wait_expiry_and_fires_once(network, advance_clock, skill):
    handle = network.start(f"desk.{skill}", {"days": 30})
    sleep, is_evictable = wait_until_asleep(handle), skill.endswith("evictable")
    wait_until(lambda: is_in_memory(handle.id) != is_evictable)
    timer = get_task_info(handle.task).steps[-1]
    assert (timer.operation, timer.due_at, timer.ended) == ("timer", sleep.until, None)
    assert handle.task.status.state is TaskState.WORKING
    advance_clock(29 * DAY)
    assert get_sleep(handle.refresh()) == sleep
    advance_clock(DAY)
    wait_until(lambda: handle.id in effects)  # no request reloads the task
    assert handle.wait() >= 30
    assert (effects.count(handle.id), starts.count(handle.id)) == (1, 1 + is_evictable)
    assert get_task_info(handle.task).sleep is None


@pytest.mark.parametrize("kind", ["resident", "evictable"])
def test_the_sleep_of_a_descendant_is_not_working_time(network, advance_clock, kind):
    inner = {"skill": "desk.async_evictable", "arguments": {"days": 3}}
    handle = network.start(f"office.forward_{kind}", {"skill": "office.forward_resident", "arguments": inner})
    wait_until_asleep(handle)
    wait_until(lambda: is_in_memory(handle.id) == (kind == "resident"))
    with pytest.raises(TimeoutError):
        handle.wait(timeout=0.6)  # longer than the timeout of both ancestors
    advance_clock(3 * DAY)
    assert handle.wait() >= 3


def test_a_timer_does_not_pause_the_timeout_of_a_working_branch(network):
    with pytest.raises(TaskFailed, match="ran past its timeout"):
        network.call("desk.hang_beside_timer")


def test_a_sleeping_task_holds_no_permit_and_can_be_canceled(network):
    first = network.start("desk.exclusive", {"days": 1})
    wait_until_asleep(first)
    assert network.call("desk.exclusive", {"days": 0}) < 1
    first.cancel()
    with pytest.raises(TaskCanceled):
        first.wait()
    assert first.id not in effects


def test_overdue_timers_fire_in_the_order_of_their_due_times(network, advance_clock):
    handle = network.start("desk.race")
    wait_until(lambda: not is_in_memory(handle.id))
    first_identifier = effects[-1]
    advance_clock(4 * DAY)
    assert handle.wait() == [[1, 2, 3], str(first_identifier)]


def test_a_backward_jump_delays_a_timer(network, advance_clock):
    handle = network.start("desk.async_resident", {"days": 0.3 / 86_400})
    wait_until(lambda: len(get_task_info(handle.refresh()).steps or ()) > 1)
    advance_clock(-DAY)
    is_already_fired = get_task_info(handle.refresh()).steps[1].ended is not None
    if not is_already_fired:
        with pytest.raises(TimeoutError):
            handle.wait(timeout=0.5)
    advance_clock(DAY)
    handle.wait()
    timer = get_task_info(handle.refresh()).steps[1]
    assert timer.ended >= timer.due_at


@pytest.mark.parametrize("kind", ["resident", "evictable"])
def test_a_question_times_out_durably(network, advance_clock, kind):
    answered, ignored = (network.start(f"desk.ask_{kind}") for _ in range(2))
    for handle in (answered, ignored):
        with pytest.raises(NeedsPerson):
            handle.wait()
    [question] = ignored.waits
    advance_clock(29 * DAY)
    answered.answer("Because.")
    assert answered.wait() == "Because."
    advance_clock(DAY)
    wait_until_asleep(ignored)
    with pytest.raises(UnsupportedOperation):
        ignored.answer("Too late.", question)
    advance_clock(DAY)
    assert ignored.wait() == "The question was not answered within its timeout: Why?"


def test_a_consequential_skill_may_sleep_only_briefly(network):
    assert network.call("desk.consequential", {"days": 0.01 / 86_400}) > 0
    with pytest.raises(TaskFailed, match=r'cannot sleep for 259200 s.*effect="idempotent"'):
        network.call("desk.consequential", {"days": 3})


def test_an_invalid_delay_is_named(network):
    for message in INVALID_DELAYS:
        with pytest.raises(TaskFailed) as failure:
            network.call("desk.sleep_invalid", {"message": message})
        assert message in str(failure.value)


def test_timers_survive_a_restart_and_do_not_delay_the_drain(tmp_path, advance_clock):
    with serve_agent(desk, tmp_path, drain=1000) as server, SyncNetwork(server.url, token=server.local_token) as client:
        handles = [client.start(f"desk.{skill}", {"days": 3}) for skill in ("exclusive", "async_evictable")]
        sleeps = [*map(wait_until_asleep, handles)]
    with serve_agent(desk, tmp_path) as server, SyncNetwork(server.url, token=server.local_token) as client:
        handles = [client.attach(handle.id) for handle in handles]
        assert [get_sleep(handle.task) for handle in handles] == sleeps
        advance_clock(3 * DAY)
        wait_until(lambda: all(handle.id in effects for handle in handles))
        assert [(handle.wait() >= 3, effects.count(handle.id)) for handle in handles] == [(True, 1)] * 2


def test_a_delayed_start_is_approved_first_and_takes_no_memory(network, advance_clock):
    start_at = Clock().now() + 30 * DAY
    handle = network.start("desk.approved", {"days": 0}, start_at=start_at)
    handle.approve()
    assert wait_until_asleep(handle).until == start_at
    wait_until(lambda: not is_in_memory(handle.id))
    advance_clock(29 * DAY)
    assert get_sleep(handle.refresh()) and handle.id not in starts
    advance_clock(DAY)
    wait_until(lambda: handle.id in effects)
    handle.wait()
    assert starts.count(handle.id) == 1


def test_a_start_time_does_not_replace_an_approval(network):
    with pytest.raises(NeedsPerson):
        network.call("desk.approved", {"days": 0}, start_at=Clock().now() - DAY)


def test_a_start_time_is_not_sent_unless_it_is_valid_and_supported(server, network, monkeypatch):
    with pytest.raises(DeputeError, match="start_at=2030-01-01T00:00:00 has no time zone"):
        network.start("desk.race", start_at=datetime(2030, 1, 1))  # noqa: DTZ001
    params = build_send_params("race", {})
    params["message"]["metadata"][DELEGATION_URI] = {"startAt": "9999-12-31T23:59:59-10:00"}
    assert "is out of range" in server.call_rpc("SendMessage", params, path="/agents/desk")["error"]["message"]
    monkeypatch.setattr("depute.remote.agent_client.DELAYED_START_PARAMETER", "absentFromTheCard")
    with pytest.raises(DeputeError, match="desk does not support start_at"):
        network.start("desk.race", start_at=Clock().now() + DAY)


def test_the_cli_delays_a_start_and_shows_due_times(server, network):
    def run_depute(*arguments, **options):
        return run_cli(*arguments, "--url", server.url, data=server.data, **options)

    start_at = format_time(Clock().now() + DAY)
    delayed_id = run_depute("call", "desk.consequential", "days=0", "--start-at", start_at, "--no-wait").stdout.strip()
    sleeping = network.start("desk.async_evictable", {"days": 3})
    due_at = format_time(wait_until_asleep(sleeping).until)
    rows = {line.split()[0]: line for line in run_depute("tasks").stdout.splitlines()}
    assert f"starts at {start_at}" in rows[delayed_id] and f"sleeping until {due_at}" in rows[sleeping.id]
    assert f"timer sleep  not finished  due {due_at}" in run_depute("trace", sleeping.id).stdout
    for text, message in {"soon": "neither a delay nor a time", "2030-01-01T09:00": "has no time zone"}.items():
        assert message in run_depute("call", "desk.race", "--start-at", text, status=2).stderr


def test_a_proxy_sleeps_with_the_task_of_another_network(network, tmp_path, advance_clock):
    with serve_agent(desk, tmp_path) as external:
        network.register(external.url, name="remote", bearer=external.local_token)
        handle = network.start("remote.race", start_at=Clock().now() + DAY)
        while not get_sleep(handle.refresh()):
            if handle.waits:
                handle.approve()
        start_sleep = get_sleep(handle.task)
        advance_clock(DAY)
        wait_until(lambda: get_sleep(handle.refresh()) not in (None, start_sleep))
        advance_clock(3 * DAY)
        assert handle.wait()[0] == [1, 2, 3]
        network.unregister("remote")


def test_resident_and_evicted_tasks_have_separate_limits(tmp_path):
    with (
        serve_agent(desk, tmp_path, max_open_per_caller=2, max_evicted_tasks=4) as server,
        SyncNetwork(server.url, token=server.local_token, limits=Limits(patience=0)) as client,
    ):

        def start_delayed():
            return client.start("desk.race", start_at=Clock().now() + DAY)

        for _ in range(3):
            start_delayed()
        resident, _ = (client.start("desk.async_resident", {"days": 1}) for _ in range(2))
        with pytest.raises(Overloaded, match="max_open_per_caller"):
            start_delayed()
        resident.cancel()
        start_delayed()
        with pytest.raises(Overloaded, match="max_evicted_tasks=4"):
            start_delayed()


_SLEEPER_SOURCE = """
from depute import Agent, Runtime

agent = Agent("sleeper", "Sleeps.")


@agent.skill(effect="pure")
async def sleep(runtime: Runtime) -> None:
    "Sleep for a day."
    with open("runs", "a") as runs:
        runs.write("x")
    await runtime.sleep(86_400)
"""


@pytest.mark.sqlite_only
def test_a_sleeping_task_is_not_blamed_for_crashes(tmp_path):
    (tmp_path / "sleeper.py").write_text(_SLEEPER_SOURCE)
    port, sleeps = reserve_port(), []
    server = Server(f"http://127.0.0.1:{port}", tmp_path / ".depute", "sleeper")
    for run_count in range(1, MAX_ATTEMPTS + 2):
        with (
            run_server_process("serve", "sleeper.py", port=port, cwd=tmp_path),
            SyncNetwork(server.url, token=server.local_token) as client,
        ):
            sleeps.append(wait_until_asleep(client.start("sleeper.sleep", key="only")))
            wait_until(lambda: len((tmp_path / "runs").read_text()) == run_count)  # noqa: B023
    assert sleeps == sleeps[:1] * len(sleeps)
