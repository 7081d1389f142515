"""Retry policies, timeouts, and the retry of a failed task."""

import asyncio
from collections import defaultdict

import pytest

from depute import (
    Agent,
    DefinitionError,
    File,
    NeedsPerson,
    OutcomeUnknown,
    ProtocolError,
    RetryPolicy,
    Runtime,
    SkillError,
    SyncNetwork,
    TaskFailed,
    TaskRejected,
)
from depute.protocol.delegation import get_task_info
from depute.protocol.models import TaskState
from support.cli import run_cli
from support.large_files import CONTENT, MAX_REQUEST_BYTES, SHA256, create_file, lower_inline_limits
from support.servers import serve_network
from support.waiting import wait_until

pytestmark = pytest.mark.both_stores

POLICY = RetryPolicy(max_attempts=3, initial_interval=0.01)
front, back = Agent("front", "Coordinates."), Agent("back", "Works.")
IDEMPOTENT = {"effect": "idempotent", "approval": False, "description": "A test skill."}
keys_by_label = defaultdict(list)
"""The idempotency key of each call of `pay`."""


def pay(runtime, label, failure_count=0, error="connection") -> str:
    keys_by_label[label].append(runtime.idempotency_key)
    if len(keys_by_label[label]) <= failure_count:
        raise {
            "connection": ConnectionError("secret"),
            "unknown": OutcomeUnknown("The response was lost"),
            "rejected": SkillError("No", state="rejected"),
            "canceled": SkillError("No", state="canceled"),
        }[error]
    return label


@back.skill(name="pay_twice", **IDEMPOTENT)
@back.skill(name="pay_twice_with_retry", retry=POLICY, **IDEMPOTENT)
@back.skill(name="pay_twice_with_approval", description="A test skill.", scopes=["pay"])
async def pay_twice(label: str, runtime: Runtime, failure_count: int = 0, error: str = "connection") -> str:
    await runtime.step(pay, runtime, f"{label} first")
    return await runtime.step(pay, runtime, label, failure_count, error)


@back.skill(name="hang", **IDEMPOTENT)
@back.skill(name="hang_purely", effect="pure", description="A test skill.")
async def hang(label: str, runtime: Runtime) -> None:
    keys_by_label[label].append(None)
    await runtime.step(asyncio.sleep, 60)


@front.skill(**IDEMPOTENT)
async def retry_step(label: str, failure_count: int, runtime: Runtime, error: str = "connection") -> str:
    return await runtime.with_options(retry=POLICY).step(pay, runtime, label, failure_count, error)


@front.skill(**IDEMPOTENT)
def retry_step_in_thread(label: str, failure_count: int, runtime: Runtime) -> str:
    return runtime.sync(runtime.with_options(retry=POLICY).step(pay, runtime, label, failure_count))


@front.skill(**IDEMPOTENT)
async def retry_delegation(skill: str, arguments: dict, runtime: Runtime, timeout: float | None = None) -> str:
    return await runtime.with_options(retry=POLICY, timeout=timeout).delegate(skill, arguments)


@front.skill(name="time_out_step", **IDEMPOTENT)
@front.skill(name="time_out_pure_step", effect="pure", description="A test skill.")
async def time_out_step(runtime: Runtime) -> None:
    await runtime.with_options(retry=POLICY, timeout=0.01).step(asyncio.sleep, 60)


@front.skill(name="order", **IDEMPOTENT)
@front.skill(name="order_with_retry", retry=POLICY, **IDEMPOTENT)
async def order(label: str, runtime: Runtime, error: str = "connection") -> list:
    try:
        await runtime.step(pay, runtime, f"{label} handled", 1)
    except ConnectionError:
        await runtime.delegate("back.pay_twice", {"label": f"{label} fallback"})
    return [await runtime.delegate("back.pay_twice", {"label": label, "failure_count": 1, "error": error})]


@front.skill(name="fan_out", **IDEMPOTENT)
@front.skill(name="fan_out_with_retry", retry=POLICY, **IDEMPOTENT)
async def fan_out(label: str, runtime: Runtime) -> list:
    async def fail_immediately():
        return pay(runtime, label, 1)

    calls = runtime.step(fail_immediately), runtime.delegate("back.pay_twice", {"label": f"{label} sibling"})
    results = await asyncio.gather(*calls, return_exceptions=True)
    if isinstance(results[0], Exception):
        raise SkillError("A payment failed")
    return results


@front.skill(**IDEMPOTENT)
async def confirm_and_pay(label: str, runtime: Runtime) -> list:
    url = await runtime.create_callback_url("done")
    values = [await runtime.ask_caller("Which account?"), await runtime.wait_for_signal("go")]
    await runtime.step(pay, runtime, label, 1)
    keys_by_label[f"{label} url"].append(url)
    return [*values, await runtime.ask_caller("Continue?"), await runtime.wait_for_signal("done")]


@front.skill(**IDEMPOTENT)
async def use_options(options: dict, runtime: Runtime) -> None:
    await runtime.with_options(**options).step(abs, 1)
    await runtime.with_options(**options).step(str, 1)


@front.skill(**IDEMPOTENT)
async def map_payments(label: str, retries: bool, runtime: Runtime) -> list:
    items = [{"label": f"{label} {index}", "failure_count": int(index == 2)} for index in range(6)]
    return await runtime.with_options(retry=POLICY if retries else None).map("back.pay_twice", items, max_concurrency=2)


@front.skill(name="reserve", **IDEMPOTENT)
@front.skill(name="reserve_with_slow_retry", retry=RetryPolicy(initial_interval=3600), **IDEMPOTENT)
async def reserve(label: str, runtime: Runtime) -> None:
    runtime.add_compensation(pay, runtime, f"{label} refund")
    await runtime.step(pay, runtime, label, 1)


@front.skill(**IDEMPOTENT)
async def measure_file(file: File, runtime: Runtime) -> int:
    await runtime.step(pay, runtime, "file", 1)
    return len(await runtime.read(file))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve_network([front, back], tmp_path_factory.mktemp("data"), max_request_bytes=MAX_REQUEST_BYTES) as server:
        yield server


@pytest.fixture(scope="module")
def network(server):
    with SyncNetwork(server.url, token=server.issue_token("ada", approver=True, scopes=["pay"])) as network:
        yield network


def count_calls_and_keys(label):
    return len(keys_by_label[label]), len(set(keys_by_label[label]))


def start_failing(network, skill, arguments, error=TaskFailed):
    handle = network.start(skill, arguments)
    with pytest.raises(error):
        handle.wait(timeout=20)
    return handle


def list_attempts(handle):
    return [(step.attempt, step.error) for step in get_task_info(handle.task).steps if step.attempt]


@pytest.mark.parametrize("skill", ["retry_step", "retry_step_in_thread"])
def test_each_attempt_of_a_step_has_the_same_key_and_is_traced(server, network, skill):
    handle = network.start(f"front.{skill}", {"label": skill, "failure_count": 2})
    assert handle.wait(timeout=20) == skill
    assert count_calls_and_keys(skill) == (3, 1)
    handle.refresh()
    assert list_attempts(handle) == [(1, "ConnectionError"), (2, "ConnectionError"), (3, None)]
    trace = run_cli("trace", handle.id, data=server.data).stdout
    assert "attempt 2  ConnectionError" in trace and "attempt 3" in trace and "secret" not in trace


def test_attempts_end_at_max_attempts(network):
    start_failing(network, "front.retry_step", {"label": "exhausted step", "failure_count": 9})
    start_failing(network, "back.pay_twice_with_retry", {"label": "exhausted skill", "failure_count": 9})
    assert count_calls_and_keys("exhausted step") == count_calls_and_keys("exhausted skill") == (3, 1)


@pytest.mark.parametrize("error", ["unknown", "rejected", "canceled"])
def test_no_policy_retries_an_unknown_outcome_a_rejection_or_a_cancellation(network, error):
    arguments = {"label": error, "failure_count": 9, "error": error}
    for skill, skill_arguments in {
        "front.retry_step": arguments,
        "back.pay_twice_with_retry": arguments,
        "front.retry_delegation": {"skill": "back.pay_twice", "arguments": arguments},
    }.items():
        keys_by_label[error].clear()
        start_failing(network, skill, skill_arguments, OutcomeUnknown if error == "unknown" else Exception)
        assert len(keys_by_label[error]) == 1, skill


def test_invalid_arguments_are_not_retried(network):
    handle = start_failing(network, "front.retry_delegation", {"skill": "back.pay_twice", "arguments": {}})
    handle.refresh()
    assert list_attempts(handle) == [(1, "InvalidParams")]


def test_a_retried_delegation_continues_the_failed_child(server, network):
    arguments = {"skill": "back.pay_twice", "arguments": {"label": "child", "failure_count": 2}}
    handle = network.start("front.retry_delegation", arguments)
    assert handle.wait(timeout=20) == "child"
    assert (count_calls_and_keys("child first"), count_calls_and_keys("child")) == ((1, 1), (3, 1))
    assert "attempt 3" in run_cli("trace", handle.id, data=server.data).stdout


def test_a_timeout_is_an_unknown_outcome_unless_the_call_is_pure(network):
    handles = [
        start_failing(network, "front.time_out_step", {}, OutcomeUnknown),
        start_failing(network, "front.time_out_pure_step", {}),
    ]
    for skill, error in (("hang", OutcomeUnknown), ("hang_purely", TaskFailed)):
        arguments = {"skill": f"back.{skill}", "arguments": {"label": skill}, "timeout": 0.1}
        handles.append(start_failing(network, "front.retry_delegation", arguments, error))
    for handle in handles:
        handle.refresh()
    timeouts = [(number, "CallTimeout") for number in (1, 2, 3)]
    assert [list_attempts(handle) for handle in handles] == [[(1, "OutcomeUnknown")], timeouts] * 2
    assert {child.task.status.state for child in network.tree(handles[3].id).children} == {TaskState.CANCELED}


@pytest.mark.parametrize("is_automatic", [True, False])
def test_a_retry_of_the_task_repeats_only_the_unhandled_failure(network, is_automatic):
    label = f"order {is_automatic}"
    if is_automatic:
        handle = network.start("front.order_with_retry", {"label": label})
    else:
        handle = (failed := start_failing(network, "front.order", {"label": label})).retry()
        assert network.retry(failed.id).id == handle.id != failed.id
        assert failed.refresh().status.state is TaskState.FAILED
        assert (get_task_info(failed.task).retried_as, get_task_info(handle.task).retry_of) == (handle.id, failed.id)
    assert handle.wait(timeout=20) == [label]
    assert [len(keys_by_label[f"{label} {name}"]) for name in ("handled", "fallback", "first")] == [1, 1, 1]
    assert count_calls_and_keys(label) == (2, 1)


@pytest.mark.parametrize("is_automatic", [True, False])
def test_a_retry_of_the_task_keeps_the_results_of_parallel_calls(network, is_automatic):
    label = f"parallel {is_automatic}"
    if is_automatic:
        handle = network.start("front.fan_out_with_retry", {"label": label})
    else:
        handle = start_failing(network, "front.fan_out", {"label": label}).retry()
    assert handle.wait(timeout=20) == [label, f"{label} sibling"]
    assert (count_calls_and_keys(label), count_calls_and_keys(f"{label} sibling")) == ((2, 1), (1, 1))


@pytest.mark.parametrize("is_automatic", [True, False])
def test_only_the_failed_item_of_a_map_is_retried(network, is_automatic):
    arguments = {"label": (label := f"map {is_automatic}"), "retries": is_automatic}
    if is_automatic:
        handle = network.start("front.map_payments", arguments)
    else:
        handle = start_failing(network, "front.map_payments", arguments).retry()
    assert handle.wait(timeout=20) == [f"{label} {index}" for index in range(6)]
    assert [len(keys_by_label[f"{label} {index}"]) for index in range(6)] == [1, 1, 2, 1, 1, 1]
    assert {len(keys_by_label[f"{label} {index} first"]) for index in range(6)} == {1}


def test_a_retry_can_read_the_large_file_of_the_failed_task(network):
    with lower_inline_limits():
        failed = start_failing(network, "front.measure_file", {"file": create_file(CONTENT)})
        assert SHA256 in str(network.attach(failed.id).task.history)  # it was sent by reference
        assert failed.retry().wait(timeout=20) == len(CONTENT)


def test_a_compensated_task_is_not_retried(network):
    with pytest.raises(ProtocolError, match="its compensations have run"):
        start_failing(network, "front.reserve", {"label": "undone"}).retry()


def test_a_cancellation_between_attempts_compensates_and_has_a_known_outcome(network):
    handle = network.start("front.reserve_with_slow_retry", {"label": "delayed"})
    wait_until(lambda: get_task_info(handle.refresh()).sleep)
    assert not keys_by_label["delayed refund"]
    task = handle.cancel()
    assert (task.status.state, get_task_info(task).outcome_unknown) == (TaskState.CANCELED, None)
    assert len(keys_by_label["delayed"]) == len(keys_by_label["delayed refund"]) == 1


def test_a_retry_keeps_answers_signals_and_callback_urls(server, network):
    handle = network.start("front.confirm_and_pay", {"label": "inputs"})
    handle.send_signal("go", 1)
    handle.answer("savings")
    with pytest.raises(TaskFailed):
        handle.wait(timeout=20)
    (handle := handle.retry()).answer("yes")
    assert server.post(2, path=keys_by_label["inputs url"][0].removeprefix(server.url)).is_success
    assert handle.wait(timeout=20) == ["savings", 1, "yes", 2]


def test_an_unknown_outcome_is_repeated_only_after_an_approver_confirms(server, network):
    with SyncNetwork(server.url, token=server.issue_token("ada")) as requester:
        failed = start_failing(requester, "front.order", {"label": "lost", "error": "unknown"}, OutcomeUnknown)
        with pytest.raises(ProtocolError, match="only an approver"):
            failed.retry(repeat_unknown=True)
    options = ["--url", server.url, "--token", server.issue_token("ada", approver=True)]
    assert "--repeat-unknown" in run_cli("retry", failed.id, *options, status=1).stderr
    assert count_calls_and_keys("lost") == (1, 1)
    assert "lost" in run_cli("retry", failed.id, "--repeat-unknown", *options).stdout
    assert (count_calls_and_keys("lost first"), count_calls_and_keys("lost")) == ((1, 1), (2, 1))
    assert get_task_info(network.attach(failed.id).task).cleared_by == "ada"


def test_a_retry_needs_the_scopes_and_a_new_approval(server, network):
    handle = network.start("back.pay_twice_with_approval", {"label": "approved", "failure_count": 1})
    handle.approve()
    with pytest.raises(TaskFailed):
        handle.wait(timeout=20)
    with SyncNetwork(server.url, token=server.issue_token("ada")) as other, pytest.raises(ProtocolError, match="scope"):
        other.retry(handle.id)
    handle = handle.retry()
    with pytest.raises(NeedsPerson):
        handle.wait(timeout=20)
    handle.approve()
    assert handle.wait(timeout=20) == "approved"
    assert (count_calls_and_keys("approved first"), count_calls_and_keys("approved")) == ((1, 1), (2, 1))


def test_a_refused_retry_says_why(server, network):
    failed = start_failing(network, "front.order", {"label": "refused"})
    completed_child, failed_child = network.tree(failed.id).children
    rejected = start_failing(
        network, "back.pay_twice", {"label": "x", "failure_count": 1, "error": "rejected"}, TaskRejected
    )
    ada = server.issue_token("ada", approver=True)
    for task_id, token, expected in [
        (completed_child.id, ada, "it is completed"),
        (rejected.id, ada, "it is rejected"),
        (failed_child.id, ada, f"Retry the root task, {failed.id}"),
        (failed.id, server.issue_token("bob", approver=True), "on behalf of ada"),
        (failed.id, server.issue_token("bob"), "There is no task"),
    ]:
        with SyncNetwork(server.url, token=token) as client, pytest.raises(ProtocolError, match=expected):
            client.retry(task_id)
    assert count_calls_and_keys("refused") == (1, 1)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"retry": 3}, "retry=3 is invalid"),
        ({"timeout": 0}, "timeout=0 is out of range"),
        ({"name": ""}, "name='' is invalid"),
        ({"name": "shared"}, "already identifies another function"),
    ],
)
def test_an_invalid_option_is_named(network, options, expected):
    with pytest.raises(TaskFailed, match=expected):
        network.call("front.use_options", {"options": options})


@pytest.mark.parametrize(
    ("retry", "expected"), [(POLICY, "would repeat a consequential"), (3, "must be a RetryPolicy")]
)
def test_an_invalid_skill_retry_is_refused_at_import(retry, expected):
    with pytest.raises(DefinitionError, match=expected):
        Agent("other", "Pays.").skill(pay_twice, retry=retry, description="Pays.")
