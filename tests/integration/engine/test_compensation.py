"""`runtime.add_compensation`. The simulation crashes compensations at every commit."""

import asyncio
import threading
from collections import defaultdict

import pytest

from depute import (
    Agent,
    OutcomeUnknown,
    RetryPolicy,
    Runtime,
    SkillError,
    TaskCanceled,
    TaskError,
    TaskFailed,
    TaskRejected,
)
from depute.protocol.delegation import get_task_info
from support.cli import run_cli
from support.servers import serve_network
from support.waiting import wait_until

pytestmark = pytest.mark.both_stores

EVENTS = defaultdict(list)
"""The effects, by order."""
REPLAYED = {}
GATES = defaultdict(threading.Event)
IDEMPOTENT = {"effect": "idempotent", "approval": False, "description": "A test skill."}
UNDONE = ["hold", "reserve", "release", "unhold"]

stock = Agent("stock", "Reserves goods.")


@stock.skill(**IDEMPOTENT)
def reserve(order: str, waits: bool = False) -> None:
    EVENTS[order].append("reserve")
    if waits:
        GATES[order].wait(30)


@stock.skill(**IDEMPOTENT)
@stock.skill(**IDEMPOTENT | {"approval": True, "name": "release_approved"})
async def release(order: str, fails: bool = False) -> None:
    if fails:
        raise SkillError("The warehouse is closed.")
    EVENTS[order].append("release")


@stock.skill(**IDEMPOTENT)
async def release_widely(order: str, fails: bool, runtime: Runtime) -> None:
    await runtime.map("stock.release", [{"order": order}] * 12)


@stock.skill(**IDEMPOTENT)
def release_flakily(order: str) -> None:
    EVENTS[order].append("attempt")
    if len(EVENTS[order]) % 2:
        raise SkillError("The warehouse is busy.")


@stock.skill(description="A test skill.")
async def charge() -> None:
    pass


def record(order, event):
    EVENTS[order].append(event)


def hold_until_released(order):
    record(order, "hold")
    GATES[order].wait(30)


def create_shop(version=1):
    """Version 2 no longer fits the journal, version 3 adds other arguments, and version 4 has no saga skill."""
    shop = Agent("shop", "Takes orders.")

    async def order_goods(
        order: str, ending: str, runtime: Runtime, release: str = "release", fails: bool = False
    ) -> str:
        await runtime.step(record, order, "hold")
        runtime.add_compensation(lambda: record(order, "unhold"))
        await runtime.delegate("stock.reserve", {"order": order, "waits": ending == "race" or version == 2})
        runtime.add_compensation(f"stock.{release}", {"order": order} | ({} if version == 3 else {"fails": fails}))
        REPLAYED[order] = version > 1
        match ending:
            case "fail":
                raise SkillError("Out of boxes.")
            case "unknown":
                raise OutcomeUnknown("The payment timed out.")
            case "deny":
                await runtime.delegate("stock.charge")
            case "ask":
                await runtime.ask_caller("Ship it?")
            case "hang":
                await asyncio.Future()
            case "limit":
                await runtime.map("stock.reserve", [{"order": order}] * 300)
        return "shipped"

    if version != 4:
        shop.skill(order_goods, **IDEMPOTENT, name="saga")
    shop.skill(order_goods, **IDEMPOTENT, name="evictable", evictable=True)
    shop.skill(order_goods, **IDEMPOTENT, name="hurried", deadline=1)
    shop.skill(order_goods, **IDEMPOTENT | {"effect": "consequential"}, name="consequential")

    @shop.skill(**IDEMPOTENT, evictable=True)
    def in_thread(order: str, runtime: Runtime) -> None:
        runtime.sync(runtime.step(record, order, "hold"))
        runtime.add_compensation(record, order, event="unhold")
        runtime.sync(runtime.delegate("stock.reserve", {"order": order}))
        runtime.add_compensation(lambda: runtime.sync(runtime.delegate("stock.release", {"order": order})))
        runtime.sync(runtime.ask_caller("Ship it?"))

    @shop.skill(**IDEMPOTENT)
    async def parent(order: str, runtime: Runtime) -> None:
        runtime.add_compensation(record, order, "parent")
        await runtime.delegate("shop.evictable", {"order": order, "ending": "ask"})

    @shop.skill(**IDEMPOTENT)
    async def slow_hold(order: str, runtime: Runtime) -> None:
        await runtime.step(hold_until_released, order)
        runtime.add_compensation(record, order, "unhold")

    @shop.skill(**IDEMPOTENT)
    async def keys(order: str, runtime: Runtime) -> None:
        def record_key():
            record(order, runtime.idempotency_key)

        record_key()
        await runtime.step(record_key)
        runtime.add_compensation(record_key)
        runtime.add_compensation(record_key)
        runtime.add_compensation(lambda: {}["password=secret"])
        raise SkillError("Out of boxes.")

    @shop.skill(**IDEMPOTENT)
    async def waiting(order: str, operation: str, runtime: Runtime) -> None:
        async def confirm_refund():
            if operation == "signal":
                record(order, await runtime.wait_for_signal("refunded"))
            else:
                await (runtime.ask_caller("Refund it?") if operation == "question" else asyncio.Future())

        runtime.add_compensation(record, order, "unhold")
        runtime.add_compensation(confirm_refund)
        raise SkillError("Out of boxes.")

    @shop.skill(**IDEMPOTENT, evictable=True)
    async def retrying(order: str, runtime: Runtime) -> None:
        with_retry = runtime.with_options(retry=RetryPolicy(max_attempts=2, initial_interval=0.01))
        with_retry.add_compensation("stock.release_flakily", {"order": order})
        with_retry.add_compensation(release_flakily, order)
        await runtime.ask_caller("Ship it?")

    @shop.skill(**IDEMPOTENT)
    async def misuse(mistake: str, runtime: Runtime) -> None:
        match mistake:
            case "called":
                runtime.add_compensation(asyncio.sleep(0))
            case "signature":
                runtime.add_compensation(record, "order")
            case "keywords":
                runtime.add_compensation("stock.release", order="order")
            case "in_step":
                await runtime.step(lambda: runtime.add_compensation("stock.release"))

    @shop.skill(effect="pure", description="A test skill.")
    async def pure(runtime: Runtime) -> None:
        runtime.add_compensation("stock.release")

    return shop


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve_network([create_shop(), stock], tmp_path_factory.mktemp("data")) as server:
        yield server


@pytest.fixture
def network(server, connect):
    return connect(server)


@pytest.fixture
def order(request):
    return request.node.name


def start_waiting(network, skill, arguments):
    handle = network.start(skill, arguments)
    wait_until(lambda: handle.refresh() and handle.waits)
    return handle


def wait_for_error(handle, error_type=TaskError):
    with pytest.raises(error_type) as raised:
        handle.wait(for_people=True, timeout=30)
    return raised.value


def list_outcomes(error):
    return [report.outcome for report in error.compensations]


def list_unknown_ids(network):
    return [task.id for task in network.unknown_outcomes()[0]]


def test_a_completed_task_runs_no_compensation(network, order):
    handle = network.start("shop.saga", {"order": order, "ending": "return"})
    assert handle.wait() == "shipped"
    assert EVENTS[order] == ["hold", "reserve"]
    assert get_task_info(handle.task).compensations is None


@pytest.mark.parametrize(
    ("skill", "ending", "error_type", "text"),
    [
        ("saga", "fail", TaskFailed, "Out of boxes"),
        ("consequential", "fail", TaskFailed, "Out of boxes"),
        ("saga", "unknown", OutcomeUnknown, "The payment timed out"),
        ("saga", "limit", TaskFailed, "limit of 200 delegations"),
        ("hurried", "hang", TaskFailed, "ran past the deadline"),
    ],
)
def test_compensations_run_in_reverse_order_and_are_reported(network, order, skill, ending, error_type, text):
    handle = network.start(f"shop.{skill}", {"order": order, "ending": ending})
    error = wait_for_error(handle, error_type)
    assert text in error.reason
    assert EVENTS[order] == UNDONE
    assert list_outcomes(error) == ["completed", "completed"]
    assert error.compensations[0].name == "stock.release"
    assert "stock.reserve" in [effect.skill for effect in error.effects]
    steps = get_task_info(handle.refresh()).steps
    assert [step.kind for step in steps if step.operation == "compensation"] == ["delegate", "step"]


def test_a_denial_runs_compensations(network, order):
    handle = start_waiting(network, "shop.saga", {"order": order, "ending": "deny"})
    handle.deny()
    wait_for_error(handle, TaskRejected)
    assert EVENTS[order] == UNDONE


@pytest.mark.parametrize("skill", ["saga", "evictable", "in_thread"])
def test_a_cancellation_runs_compensations(network, order, skill):
    handle = start_waiting(
        network, f"shop.{skill}", {"order": order} | ({} if skill == "in_thread" else {"ending": "ask"})
    )
    handle.cancel()
    assert list_outcomes(wait_for_error(handle, TaskCanceled)) == ["completed", "completed"]
    assert EVENTS[order] == UNDONE
    assert handle.id not in list_unknown_ids(network)


def test_a_parent_compensates_after_its_canceled_child_and_reports_both(network, order):
    handle = start_waiting(network, "shop.parent", {"order": order})
    handle.cancel()
    error = wait_for_error(handle, TaskCanceled)
    assert EVENTS[order] == [*UNDONE, "parent"]
    assert [report.task_id == handle.id for report in error.compensations] == [False, False, True]


def test_a_compensating_skill_waits_for_its_approval(network, order):
    handle = start_waiting(network, "shop.saga", {"order": order, "ending": "ask", "release": "release_approved"})
    assert get_task_info(handle.cancel()).compensating
    assert [wait.skill for wait in handle.waits] == ["stock.release_approved"]
    assert EVENTS[order] == ["hold", "reserve"]
    handle.approve()
    wait_for_error(handle, TaskCanceled)
    assert EVENTS[order] == UNDONE


def test_a_compensating_skill_gets_budget_after_the_limit(network, order):
    error = wait_for_error(network.start("shop.saga", {"order": order, "ending": "limit", "release": "release_widely"}))
    assert list_outcomes(error) == ["completed", "completed"]
    assert EVENTS[order].count("release") == 12


def test_a_failed_compensation_is_listed_until_cleared_and_the_rest_still_run(server, network, order):
    arguments = f"order={order}", "ending=fail", "fails=true"
    stderr = run_cli("call", "shop.saga", *arguments, data=server.data, status=1).stderr
    assert EVENTS[order] == ["hold", "reserve", "unhold"]
    assert "Out of boxes. Compensation stock.release failed, so an effect may remain." in stderr
    assert "The warehouse is closed." in stderr and "<lambda> completed." in stderr
    [task_id] = [task_id for task_id in list_unknown_ids(network) if task_id in stderr]
    trace = run_cli("trace", task_id, data=server.data, env={"COLUMNS": "300"}).stdout
    assert "compensation stock.release  failed" in trace and "Compensation stock.release failed." in trace
    network.clear(task_id)
    assert task_id not in list_unknown_ids(network)


def test_each_compensation_has_its_own_idempotency_key_and_hides_internal_errors(network, order):
    error = wait_for_error(network.start("shop.keys", {"order": order}), OutcomeUnknown)
    assert len(set(EVENTS[order])) == len(EVENTS[order]) == 4
    assert list_outcomes(error) == ["failed", "completed", "completed"]
    assert "secret" not in error.task.model_dump_json()


def test_compensations_use_the_retry_policy_of_their_runtime(network, order):
    handle = start_waiting(network, "shop.retrying", {"order": order})
    handle.cancel()
    assert list_outcomes(wait_for_error(handle, TaskCanceled)) == ["completed", "completed"]
    assert EVENTS[order] == ["attempt"] * 4


def test_a_compensation_receives_a_signal(network, order):
    handle = network.start("shop.waiting", {"order": order, "operation": "signal"})
    wait_until(lambda: get_task_info(handle.refresh()).sleep)
    handle.send_signal("refunded", "confirmed")
    wait_for_error(handle, TaskFailed)
    assert EVENTS[order] == ["confirmed", "unhold"]


def cancel_during_reservation(handle, order, event):
    """The reservation runs in a thread, so it completes although the task is canceled."""
    wait_until(lambda: event in EVENTS[order])
    threading.Timer(0.5, GATES[order].set).start()  # `cancel` returns only after the thread has ended
    handle.cancel()
    return wait_for_error(handle, TaskCanceled)


def test_a_step_that_completes_as_the_task_is_canceled_is_reported(network, order):
    error = cancel_during_reservation(network.start("shop.slow_hold", {"order": order}), order, "hold")
    assert [(effect.skill, effect.outcome) for effect in error.effects] == [("shop.slow_hold", "completed")]


def test_a_delegation_that_completes_as_a_saga_is_canceled_is_listed(network, order):
    handle = network.start("shop.saga", {"order": order, "ending": "race"})
    error = cancel_during_reservation(handle, order, "reserve")
    assert (error.compensations[0].name, list_outcomes(error)) == ("stock.reserve", ["missing", "completed"])
    assert handle.id in list_unknown_ids(network)


@pytest.mark.parametrize(
    ("mistake", "text"),
    [
        ("called", "not a coroutine"),
        ("signature", "missing a required argument: 'event'"),
        ("keywords", "go in one dict"),
        ("in_step", "inside a step"),
    ],
)
def test_a_misuse_is_explained(network, mistake, text):
    assert text in wait_for_error(network.start("shop.misuse", {"mistake": mistake}), TaskFailed).reason


def test_a_pure_skill_has_no_compensations(network):
    assert "is pure" in wait_for_error(network.start("shop.pure"), TaskFailed).reason


@pytest.mark.sqlite_only
@pytest.mark.parametrize(
    ("skill", "version", "outcomes", "events"),
    [
        ("consequential", 1, ["completed", "not_run"], UNDONE[:3]),
        ("saga", 2, ["completed", "completed"], UNDONE),
        ("saga", 3, ["completed", "not_run", "completed"], UNDONE),
        ("saga", 4, ["completed", "not_run"], UNDONE[:3]),
    ],
    ids=["consequential", "blocked", "other arguments", "skill removed"],
)
def test_a_restart_drops_no_compensation_silently(tmp_path, connect, order, skill, version, outcomes, events):
    with serve_network([create_shop(), stock], tmp_path) as server:
        task_id = start_waiting(connect(server), f"shop.{skill}", {"order": order, "ending": "ask"}).id
    with serve_network([create_shop(version), stock], tmp_path) as server:
        handle = (network := connect(server)).attach(task_id)
        if version in (2, 4):
            wait_until(lambda: get_task_info(handle.refresh()).blocked)
        elif version == 3:
            wait_until(lambda: REPLAYED.pop(order, None))
        handle.cancel()
        assert list_outcomes(wait_for_error(handle)) == outcomes
        assert EVENTS[order] == events
        assert (task_id in list_unknown_ids(network)) == ("not_run" in outcomes)


@pytest.fixture(scope="module")
def expiring_server(tmp_path_factory):
    with serve_network([create_shop(), stock], tmp_path_factory.mktemp("data"), wait_expiry=0.2, deadline=2) as server:
        yield server


@pytest.mark.sqlite_only
def test_an_expired_wait_runs_compensations(expiring_server, connect, order):
    handle = connect(expiring_server).start("shop.evictable", {"order": order, "ending": "ask"})
    assert "The wait expired" in wait_for_error(handle, TaskFailed).reason
    assert EVENTS[order] == UNDONE


@pytest.mark.sqlite_only
@pytest.mark.parametrize(("operation", "text"), [("question", "The wait expired"), ("hang", "ran past its deadline")])
def test_a_compensation_that_does_not_end_is_stopped(expiring_server, connect, monkeypatch, order, operation, text):
    monkeypatch.setattr("depute.engine.execution.compensation._MIN_DEADLINE_SECONDS", 0)
    handle = connect(expiring_server).start("shop.waiting", {"order": order, "operation": operation})
    error = wait_for_error(handle, OutcomeUnknown)
    assert list_outcomes(error) == ["unknown", "completed"]
    assert text in error.compensations[0].reason
    assert EVENTS[order] == ["unhold"]
