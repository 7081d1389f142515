"""One caller's waiting tasks take neither every thread, nor all capacity, nor the approver's list."""

import time

from depute import Agent, Runtime
from depute.engine import resources
from depute.protocol.delegation import DELEGATION_URI
from depute.settings import Settings
from support.messages import build_send_params
from support.servers import HTTP, serve_agent, serve_network
from support.waiting import wait_until

desk = Agent("desk", "Refunds.")
IMMEDIATELY = {"returnImmediately": True}


@desk.skill(approval=False)
def refund(runtime: Runtime) -> str:
    """Use to refund after a step and a question."""
    runtime.sync(runtime.step(time.time))
    return runtime.sync(runtime.ask_caller("Reason?"))


@desk.skill(effect="pure")
def ping() -> str:
    """Use to check the agent."""
    return "pong"


@desk.skill()
async def pay(memo: str) -> int:
    """Use to pay."""
    return len(memo)


@desk.skill(effect="pure")
async def confirm(text: str, runtime: Runtime) -> str:
    """Use to ask a question that quotes the text."""
    return await runtime.ask_caller(text)


def start_task(server, skill, arguments, token=None, configuration=None):
    params = build_send_params(skill, arguments, configuration=configuration)
    return server.call_rpc("SendMessage", params, token=token)["result"]["task"]


def list_ids(server, state):
    return {task["id"] for task in server.call_rpc("ListTasks", {"status": f"TASK_STATE_{state}"})["result"]["tasks"]}


def test_sync_tasks_beyond_a_callers_share_are_queued_without_starting(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "MAX_THREADS", 4)
    with serve_agent(desk, tmp_path, drain=0.01) as server:
        token = server.issue_token("eve")
        task_ids = [start_task(server, "refund", {}, token, IMMEDIATELY)["id"] for _ in range(7)]
        wait_until(lambda: list_ids(server, "INPUT_REQUIRED") == {*task_ids[:3]})
        assert start_task(server, "ping", {})["artifacts"][0]["parts"] == [{"text": "pong"}]
        server.call_rpc("CancelTask", {"id": task_ids[3]})
        server.call_rpc("SendMessage", build_send_params("", "damaged", taskId=task_ids[0]), token=token)
        wait_until(lambda: list_ids(server, "INPUT_REQUIRED") == {*task_ids[1:3], task_ids[4]})
    with serve_agent(desk, tmp_path, drain=0.01) as server:  # a started task would now have an unknown outcome
        wait_until(lambda: list_ids(server, "INPUT_REQUIRED") == {*task_ids[5:]})


def test_default_share_of_open_tasks_follows_a_lowered_total():
    assert Settings().resolve_caller_task_limits() == (15_000, 1_500_000)
    assert Settings(max_open_tasks=1000, max_evicted_tasks=400).resolve_caller_task_limits() == (750, 300)
    assert Settings(max_open_tasks=1000, max_open_per_caller=1000).resolve_caller_task_limits()[0] == 1000


def test_lists_omit_large_payloads_and_the_task_keeps_them(tmp_path):
    memo = "x" * 1_000_000
    with serve_network([desk], tmp_path) as broker:
        headers = {"authorization": f"Bearer {broker.local_token}", "a2a-version": "1.0"}

        def send_call(skill, arguments):
            return broker.post(build_send_params(skill, arguments), path="/agents/desk/message:send").json()["task"]

        small, large = (send_call("pay", {"memo": text})["id"] for text in ("rent", memo))
        send_call("confirm", {"text": memo})
        listing, inbox = (
            HTTP.get(broker.url + path, headers=headers) for path in ("/agents/desk/tasks", "/console/inbox")
        )
        assert max(len(listing.content), len(inbox.content)) < 50_000
        waits = {wait["taskId"]: wait for wait in inbox.json()["waits"]}
        assert len(waits) == 3 and waits[small]["arguments"] == {"memo": "rent"} and waits[small]["mayApprove"]
        assert waits[large]["abridged"] and not waits[large]["mayApprove"] and "digest" not in waits[large]
        task = HTTP.get(f"{broker.url}/agents/desk/tasks/{large}", headers=headers).json()
        [wait] = task["metadata"][DELEGATION_URI]["waits"]
        assert wait["arguments"] == {"memo": memo}
        assert broker.post({"digest": wait["digest"]}, path=f"/agents/desk/tasks/{large}:approve").status_code == 200
