"""Deduplication of messages, idempotency keys, approvals and answers."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from depute import InvalidParams
from support.agents.durability_agents import (
    bank,
    build_rpc_request,
    effects,
    reset_state,
    resume_event,
    wait_until_paused,
)
from support.fixtures import create_agent_fixture
from support.messages import build_send_params
from support.servers import HTTP, serve_agent
from support.waiting import wait_until

pytestmark = pytest.mark.both_stores

reset_state_fixture = pytest.fixture(reset_state, autouse=True)


server = create_agent_fixture(bank)


def run_concurrently(*calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        return [item.result() for item in [pool.submit(item) for item in calls]]


def test_duplicate_messages_create_one_task_per_caller(server):
    params = build_send_params("pay", {"amount": 1})
    copies = run_concurrently(*[lambda: server.call_rpc("SendMessage", params)] * 16)
    [task_id] = {response["result"]["task"]["id"] for response in [*copies, server.call_rpc("SendMessage", params)]}
    assert effects["paid"] == 1
    other_caller_response = server.call_rpc("SendMessage", params, token=server.issue_token("bob"))
    changed_response = server.call_rpc(
        "SendMessage", build_send_params("pay", {"amount": 2}, messageId=params["message"]["messageId"])
    )
    assert (
        len({task_id, other_caller_response["result"]["task"]["id"], changed_response["result"]["task"]["id"]})
        == effects["paid"]
        == 3
    )


def test_idempotency_key_survives_client_and_server_restarts(tmp_path, connect):
    for _ in range(2):
        with serve_agent(bank, tmp_path) as server:
            assert connect(server).call("pay", {"amount": 1}, key="k") == effects["paid"] == 1
            with pytest.raises(InvalidParams, match="used before"):
                connect(server).call("pay", {"amount": 2}, key="k")


def test_concurrent_approvals_pay_once(server, connect):
    handle = wait_until_paused(connect(server).start("pay", {"amount": 11}))
    decision = {"digest": handle.waits[0].digest}
    responses = run_concurrently(*[lambda: server.post(decision, path=f"/tasks/{handle.id}:approve")] * 8)
    assert {response.status_code for response in responses} == {200}
    assert (handle.wait(for_people=True), effects["paid"]) == (11, 1)


def test_one_concurrent_answer_is_accepted_and_the_others_are_rejected(server, connect):
    handle = wait_until_paused(connect(server).start("ask"))
    names = [f"n{number}" for number in range(8)]
    responses = run_concurrently(
        *(lambda n=n: server.call_rpc("SendMessage", build_send_params("", n, taskId=handle.id)) for n in names)
    )
    [accepted] = [name for name, response in zip(names, responses, strict=True) if "result" in response]
    assert (handle.wait(for_people=True), effects) == (accepted, {f"heard {accepted}": 1})


def test_message_resent_after_a_lost_response_runs_once(server):
    params = build_send_params("book", {})
    headers = {"authorization": f"Bearer {server.local_token}", "a2a-version": "1.0"}
    with pytest.raises(httpx.ReadTimeout):
        HTTP.post(
            server.url,
            json=build_rpc_request("SendMessage", params),
            headers=headers,
            timeout=httpx.Timeout(30, read=0.1),
        )
    wait_until(lambda: effects["held book"])
    resume_event.set()
    assert server.call_rpc("SendMessage", params)["result"]["task"]["status"]["state"] == "TASK_STATE_COMPLETED"
    assert effects == {"held book": 1, "booked": 1}
