"""Signals and callback URLs."""

import asyncio
from contextlib import suppress
from decimal import Decimal

import pytest
from pydantic import BaseModel

from depute import Agent, InvalidParams, Runtime, SyncNetwork
from depute.protocol.delegation import get_task_info
from depute.protocol.errors import Forbidden, UnsupportedOperation
from depute.protocol.signals import MAX_SIGNAL_BYTES
from support.cli import run_cli
from support.fixtures import create_network_fixture
from support.servers import HTTP, serve_agent, serve_network
from support.waiting import wait_until

pytestmark = pytest.mark.both_stores

REPLAYABLE = {"effect": "idempotent", "approval": False}

shop = Agent("shop", "Waits for payments.")
urls = {}


class Payment(BaseModel):
    amount: Decimal
    reference: str = ""


async def collect(count: int, runtime: Runtime) -> list[Payment]:
    """Wait for the signal `go`, and then for `count` payments."""
    await runtime.wait_for_signal("go")
    return [await runtime.wait_for_signal("paid", returns=Payment) for _ in range(count)]


def collect_in_thread(count: int, runtime: Runtime) -> list[Payment]:
    """Wait for the signal `go`, and then for `count` payments."""
    runtime.sync(runtime.wait_for_signal("go"))
    return [runtime.sync(runtime.wait_for_signal("paid", returns=Payment)) for _ in range(count)]


shop.skill(collect, name="resident", **REPLAYABLE)
shop.skill(collect, name="evictable", evictable=True, **REPLAYABLE)
shop.skill(collect_in_thread, name="threaded", evictable=True, **REPLAYABLE)
SKILLS = ["shop.resident", "shop.evictable", "shop.threaded"]


@shop.skill(evictable=True, **REPLAYABLE)
async def checkout(count: int, runtime: Runtime) -> list[Payment]:
    """Wait for `count` payments at a callback URL."""
    await runtime.wait_for_signal("go")
    urls[runtime.task_id] = await runtime.create_callback_url("paid")
    return [await runtime.wait_for_signal("paid", returns=Payment) for _ in range(count)]


@shop.skill(**REPLAYABLE)
async def poll(runtime: Runtime) -> list[str]:
    """Time out twice, and then receive a signal."""
    with suppress(TimeoutError):
        return [await runtime.wait_for_signal("note", timeout=0.01)]
    with suppress(TimeoutError):
        return [await asyncio.wait_for(runtime.wait_for_signal("note"), 0.01)]
    return ["timed out", await runtime.wait_for_signal("late")]


server = create_network_fixture([shop])


@pytest.fixture
def network(server, connect):
    return connect(server)


def list_signal_steps(handle):
    return [step for step in get_task_info(handle.refresh()).steps or () if step.operation == "signal"]


def wait_until_awaited(handle, name):
    wait_until(lambda: any(step.name == name and not step.ended for step in list_signal_steps(handle)))


def start_at_payment(network, skill, count=1):
    handle = network.start(skill, {"count": count})
    handle.send_signal("go")
    wait_until_awaited(handle, "paid")
    return handle


def list_amounts(handle):
    return [payment["amount"] for payment in handle.wait(timeout=20)]


@pytest.mark.parametrize("skill", SKILLS)
def test_early_signals_are_buffered_in_order_and_deduplicated_by_key(network, skill):
    handle = network.start(skill, {"count": 3})
    for amount, key in [("1", "a"), ("1", "a"), ("2", None), ("2", None)]:
        handle.send_signal("paid", Payment(amount=amount), key=key)
    with pytest.raises(InvalidParams, match="has this key and another value"):
        handle.send_signal("paid", Payment(amount="9"), key="a")
    handle.send_signal("go", key="last")
    assert list_amounts(handle) == ["1", "2", "2"]
    assert [step.sender for step in list_signal_steps(handle)] == ["person:local"] * 4

    handle.send_signal("go", key="last")  # the retry of a signal whose response was lost
    with pytest.raises(UnsupportedOperation, match="has ended"):
        handle.send_signal("go")


@pytest.mark.parametrize("skill", SKILLS)
def test_an_invalid_value_is_refused_by_field_and_the_task_waits_on(network, skill):
    handle = start_at_payment(network, skill)
    with pytest.raises(InvalidParams, match="amount"):
        handle.send_signal("paid", {"amount": "many"}, key="a")
    handle.send_signal("paid", {"amount": "5", "undeclared": True}, key="a")
    assert list_amounts(handle) == ["5"]


def test_an_invalid_early_signal_is_rejected_in_the_trace_and_frees_its_key(network):
    handle = network.start("shop.evictable", {"count": 1})
    handle.send_signal("paid", {"amount": []}, key="a")
    assert "Buffered" in list_signal_steps(handle)[-1].said
    handle.send_signal("go")
    wait_until_awaited(handle, "paid")
    assert list_signal_steps(handle)[-1].said.startswith("Rejected: Invalid signal 'paid': amount")
    handle.send_signal("paid", {"amount": "5"}, key="a")
    assert list_amounts(handle) == ["5"]


def test_a_wait_times_out(network):
    handle = network.start("shop.poll")
    wait_until_awaited(handle, "late")
    handle.send_signal("note", "too late")
    handle.send_signal("late", "received")
    assert handle.wait() == ["timed out", "received"]


def test_only_a_caller_who_may_see_the_task_can_signal_it(server, network):
    handle = network.start("shop.resident", {"count": 0})
    body, path = {"name": "go", "key": "a"}, f"/agents/shop/tasks/{handle.id}:signal"
    assert server.post(body, path=path, token=server.issue_token("eve")).status_code == 404
    assert HTTP.post(server.url + path, json=body).status_code == 401
    assert server.post(body, path=path).status_code == 200


def test_a_callback_url_needs_no_token_and_expires_with_its_task(network):
    handle, other = start_at_payment(network, "shop.checkout", 3), start_at_payment(network, "shop.checkout")
    url = urls[handle.id]
    assert HTTP.post(url[:-1], json={"amount": "7"}).status_code == 404
    assert HTTP.post(url.replace(handle.id, other.id), json={"amount": "7"}).status_code == 404
    assert HTTP.get(url).status_code != 200
    assert HTTP.post(url, content=b"amount=7").status_code == 400
    assert HTTP.post(url, json="7" * MAX_SIGNAL_BYTES).status_code == 413
    assert "amount" in (refusal := HTTP.post(url, json={"amount": "many"})).text
    assert refusal.status_code == 400

    for headers in [{}, {"authorization": "Basic eDp5"}, {"idempotency-key": "a"}, {"idempotency-key": "a"}]:
        assert HTTP.post(url, json={"amount": "1"}, headers=headers).status_code == 200
    assert HTTP.post(url, json={"amount": "2"}).status_code == 200
    assert list_amounts(handle) == ["1", "1", "2"]
    assert list_signal_steps(handle)[-1].sender == "callback"
    assert url.rpartition("/")[2] not in handle.task.to_json().decode()
    assert HTTP.post(url, json={"amount": "2"}).status_code == 404


def test_the_requester_cannot_send_a_signal_that_has_a_callback_url(server, network):
    with SyncNetwork(server.url, token=server.issue_token("eve")) as requester:
        handle = requester.start("shop.checkout", {"count": 1})
        handle.send_signal("paid", {"amount": "1"})  # before the URL exists
        handle.send_signal("go")
        wait_until_awaited(handle, "paid")
        with pytest.raises(Forbidden, match="only at its callback URL"):
            handle.send_signal("paid", {"amount": "2"})
    network.attach(handle.id).send_signal("paid", {"amount": "3"})
    assert list_amounts(network.attach(handle.id)) == ["3"]


def test_signals_and_callback_urls_survive_a_restart(tmp_path):
    with serve_agent(shop, tmp_path) as server, SyncNetwork(server.url, token=server.local_token) as network:
        handle = start_at_payment(network, "shop.checkout", 2)
        assert HTTP.post(url := urls[handle.id], json={"amount": "1"}).status_code == 200
    port = int(server.url.rpartition(":")[2])
    with serve_agent(shop, tmp_path, port) as server, SyncNetwork(server.url, token=server.local_token) as network:
        assert [HTTP.post(url, json={"amount": amount}).status_code for amount in ("1", "x", "2")] == [200, 400, 200]
        assert list_amounts(network.attach(handle.id)) == ["1", "2"]


def test_a_callback_url_is_under_the_public_url_of_the_broker(tmp_path):
    with (
        serve_network([], tmp_path, public_url="https://depute.example.com") as broker,
        serve_agent(shop, tmp_path, broker=broker.url),
    ):
        arguments = {"skillId": "checkout"}
        message = {"messageId": "a", "role": "ROLE_USER", "parts": [{"data": {"count": 2}}], "metadata": arguments}
        request = {"message": message, "configuration": {"returnImmediately": True}}
        task_id = broker.call_rpc("SendMessage", request, path="/agents/shop")["result"]["task"]["id"]
        broker.post({"name": "go", "key": "a"}, path=f"/agents/shop/tasks/{task_id}:signal").raise_for_status()
        url = wait_until(lambda: urls.get(task_id))
        assert url.startswith(f"https://depute.example.com/agents/shop/callbacks/{task_id}/")
        url = url.replace("https://depute.example.com", broker.url)
        statuses = [HTTP.post(url, json={"amount": "1"}, headers={"webhook-id": key}).status_code for key in "aabc"]
        assert statuses[:3] == [200] * 3
        assert statuses[3] in (400, 404)  # the task is ending or has ended


def test_the_signal_command_parses_its_value_with_the_awaited_type(server, network):
    handle = network.start("shop.resident", {"count": 2})
    wait_until_awaited(handle, "go")
    early = run_cli("signal", handle.id, "paid", "amount=1", data=server.data)
    assert "buffered. It waits for: go." in " ".join(early.stderr.split())
    run_cli("signal", handle.id, "go", data=server.data)
    wait_until_awaited(handle, "paid")
    assert "amount" in run_cli("signal", handle.id, "paid", "reference=7", data=server.data, status=None).stderr
    run_cli("signal", handle.id, "paid", "amount=2.50", "reference=7", data=server.data)
    assert "from person:local" in run_cli("trace", handle.id, data=server.data).stdout
    assert handle.wait() == [{"amount": "1", "reference": ""}, {"amount": "2.50", "reference": "7"}]
