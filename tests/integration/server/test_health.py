"""The health check fails when a background loop has ended."""

import asyncio
import threading

import pytest

from depute import Agent
from depute.engine.jobs.maintenance import Maintenance
from depute.ranking.async_chooser import AsyncChooser
from depute.remote.member_directory import MemberDirectory
from support.messages import build_send_params
from support.servers import HTTP, serve_network
from support.waiting import wait_until

agent = Agent("maths", "Calculates.")


@agent.skill(effect="pure")
def double(number: int) -> int:
    """Use to double a number."""
    return 2 * number


@pytest.mark.parametrize(
    ("owner", "method_name", "error", "expected_message"),
    [
        (MemberDirectory, "maintain_registration", KeyError(), "of maths has failed (heartbeat)"),
        (Maintenance, "run", KeyError(), "of maths has failed (task engine)"),
        (AsyncChooser, "run_indexer", KeyError(), "of broker has failed (skill indexer)"),
        (AsyncChooser, "run_indexer", None, "of broker has failed (skill indexer)"),
    ],
)
def test_ended_loop_fails_the_health_check_but_not_requests(
    tmp_path, monkeypatch, owner, method_name, error, expected_message
):
    run_loop, should_end = getattr(owner, method_name), threading.Event()

    async def run_until_fault(*args, **kwargs):
        task = asyncio.create_task(run_loop(*args, **kwargs))
        try:
            await asyncio.to_thread(should_end.wait, 30)
        finally:
            task.cancel()
        if error:
            raise error

    monkeypatch.setattr(owner, method_name, run_until_fault)
    with serve_network([agent], tmp_path, embeddings="off") as server:
        health_url = f"{server.url}/healthz"
        assert HTTP.get(health_url).status_code == 200

        should_end.set()
        wait_until(lambda: HTTP.get(health_url).status_code == 503)
        assert expected_message in HTTP.get(health_url).text
        response = server.call_rpc("SendMessage", build_send_params("double", {"number": 2}), path="/agents/maths")
        assert response["result"]["task"]["status"]["state"] == "TASK_STATE_COMPLETED"
