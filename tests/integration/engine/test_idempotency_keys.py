"""Each step has its own idempotency key, and a shared key never drops an effect silently."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from uuid import UUID

import pytest

from depute import Agent, Runtime, TaskError, TaskFailed
from support.agents.durability_agents import wait_until_paused
from support.fixtures import create_agent_fixture
from support.servers import serve_agent

agent = Agent("payroll", "Pays.")
skill = partial(agent.skill, effect="idempotent", approval=False, description="A test skill.")
requests = []
"""The payee and key of each request to the provider."""


@dataclass
class Order:
    payee: str
    key: str


def transfer(payee: str, key: str) -> None:
    requests.append((payee, key))


def get_status(payee: str, key: str) -> str:
    transfer(payee, key)
    return "pending"


class Client:
    def post(self, url: str, key: str) -> None:
        transfer(url, key)


bank, mailer = Client(), Client()


@skill()
async def share_key_between_calls(route: str, runtime: Runtime) -> None:
    key = runtime.idempotency_key
    match route:
        case "lambdas":
            await runtime.step(lambda: transfer("ada", key))
            await runtime.step(lambda: transfer("bob", key))
        case "paths":
            await runtime.step(bank.post, "https://bank.example/ada", key)
            await runtime.step(bank.post, "https://bank.example/bob", key)
        case "clients":
            await runtime.step(bank.post, "/payments", key)
            await runtime.step(mailer.post, "/messages", key)
        case "hosts":
            await runtime.step(bank.post, "https://bank.example/payments", key)
            await runtime.step(bank.post, "https://mail.example/messages", key)
        case "lambda_hosts":
            await runtime.step(lambda: bank.post("https://bank.example/payments", key))
            await runtime.step(lambda: bank.post("https://mail.example/messages", key))
        case "lambda_functions":
            await runtime.step(lambda: transfer("ada", key))
            await runtime.step(lambda: get_status("ada", key))


@skill()
async def read_keys(runtime: Runtime) -> list[str]:
    def read_sync() -> str:
        return runtime.idempotency_key

    async def read_nested() -> list[str]:
        return [runtime.idempotency_key, await runtime.step(read_sync), runtime.idempotency_key]

    first, inner, last = await runtime.step(read_nested)
    assert first == last
    parallel = await asyncio.gather(runtime.step(read_sync), runtime.step(read_sync))
    return [runtime.task_id, runtime.idempotency_key, first, inner, *parallel, await runtime.step(read_sync)]


@skill()
async def retry(fault: str, runtime: Runtime) -> None:
    attempt_count = 0

    async def send(payee: str) -> None:
        transfer(payee, runtime.idempotency_key)

    async def pay(payee: str) -> None:
        nonlocal attempt_count
        attempt_count += 1
        await (runtime.step(send, payee) if fault == "nested" else send(payee))
        if len(requests) == 1:
            if fault == "timeout":
                await asyncio.Event().wait()
            raise ConnectionError

    with suppress(ConnectionError, TimeoutError):
        await asyncio.wait_for(runtime.step(pay, "ada"), 0.5)
    await runtime.ask_caller("Retry?")
    await runtime.step(pay, "ada")
    await runtime.step(pay, "ada")


@skill()
async def pay_by_closure(runtime: Runtime) -> None:
    def create_payment(payee):
        def pay() -> None:
            transfer(payee, runtime.idempotency_key)
            raise ConnectionError

        return pay

    for payee in ("ada", "ada", "bob"):
        with suppress(ConnectionError):
            await runtime.step(create_payment(payee))


@skill()
async def share_key(route: str, payees: list[str], runtime: Runtime) -> None:
    key = runtime.idempotency_key
    payload = {"key": key}
    for payee in payees:
        payload["payee"] = payee
        match route:
            case "argument":
                await runtime.step(transfer, payee, key=key)
            case "nested":
                await runtime.step(lambda batch: transfer(**vars(batch["orders"][0])), {"orders": [Order(payee, key)]})
            case "closure":
                await runtime.step(lambda: transfer(payee, key))  # noqa: B023
            case "mutated":
                await runtime.step(lambda: transfer(**payload))
            case "partial":
                await runtime.step(partial(transfer, key=key), payee)
            case "prefixed":
                await runtime.step(transfer, payee, f"payroll-{key}")
            case "truncated":
                await runtime.step(transfer, payee, f"pay-{key[:16]}")
            case "uuid":
                await runtime.step(transfer, payee, UUID(key))
            case "label":
                await runtime.step(lambda name, label: transfer(name, runtime.idempotency_key), payee, key[:8])
            case "poll":
                await runtime.step(get_status, payee, key)
            case "heartbeat":
                await asyncio.sleep(0.001)
                await runtime.step(transfer, payee, key)
            case "parallel":
                await asyncio.gather(*(runtime.step(get_status, payee, key) for _ in range(2)))
            case "mapping":
                await runtime.step(
                    lambda name, keys: transfer(name, keys[name]), payee, {name: key + name for name in payees}
                )
            case "derived":
                await runtime.step(transfer, payee, f"{key}-{payee}")


@pytest.fixture(autouse=True)
def clear_requests():
    requests.clear()


server = create_agent_fixture(agent)


def test_keys_of_tasks_and_steps_are_distinct(server, connect):
    keys = [key for _ in range(2) for key in connect(server).call("read_keys")]
    assert len(set(keys)) == len(keys) == 14


@pytest.mark.parametrize("fault", ["exception", "timeout", "nested"])
def test_a_retry_reuses_the_key_of_the_failed_attempt_after_a_restart(tmp_path, connect, fault):
    with serve_agent(agent, tmp_path) as server:
        task_id = wait_until_paused(connect(server).start("retry", {"fault": fault})).id
    with serve_agent(agent, tmp_path) as server:
        handle = connect(server).attach(task_id)
        handle.answer("yes")
        handle.wait()
    failed, retried, repeated = requests
    assert failed == retried != repeated


def test_a_step_with_another_closure_is_not_a_retry(server, connect):
    connect(server).call("pay_by_closure")
    failed, retried, other = (key for _, key in requests)
    assert failed == retried != other


@pytest.mark.parametrize(
    "route", ["argument", "nested", "closure", "mutated", "partial", "prefixed", "truncated", "uuid"]
)
def test_the_task_key_is_refused_for_a_second_call_with_other_arguments(server, connect, route):
    with pytest.raises(TaskFailed, match=r"Read runtime\.idempotency_key inside the step"):
        connect(server).call("share_key", {"route": route, "payees": ["ada", "bob"]})
    assert [payee for payee, _ in requests] == ["ada"]


@pytest.mark.parametrize("route", ["argument", "partial", "truncated", "parallel"])
def test_the_task_key_is_refused_for_an_identical_second_effect(server, connect, route):
    with pytest.raises(TaskError, match="an identical call that has not failed"):
        connect(server).call("share_key", {"route": route, "payees": ["ada", "ada"]})
    assert len(requests) <= 1


@pytest.mark.parametrize("route", ["lambdas", "paths"])
def test_the_task_key_is_refused_for_a_second_call_of_one_service(server, connect, route):
    with pytest.raises(TaskFailed, match="an earlier call with different arguments"):
        connect(server).call("share_key_between_calls", {"route": route})
    assert len(requests) == 1


@pytest.mark.parametrize("route", ["clients", "hosts", "lambda_hosts", "lambda_functions"])
def test_the_task_key_may_go_to_different_services(server, connect, route):
    connect(server).call("share_key_between_calls", {"route": route})
    assert len(requests) == 2


@pytest.mark.parametrize("route", ["poll", "heartbeat"])
def test_an_identical_call_may_poll_with_the_task_key(server, connect, route):
    connect(server).call("share_key", {"route": route, "payees": ["ada", "ada"]})
    assert len(requests) == 2


@pytest.mark.parametrize("route", ["derived", "mapping", "label"])
def test_a_derived_key_is_accepted(server, connect, route):
    connect(server).call("share_key", {"route": route, "payees": ["ada", "bob"]})
    assert len({key for _, key in requests}) == 2
