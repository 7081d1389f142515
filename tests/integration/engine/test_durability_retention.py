"""Wait expiry and retention: finished tasks are deleted, and unknown outcomes are retained."""

from functools import partial

import pytest

from depute import InvalidParams, OutcomeUnknown, ResultDeleted, TaskFailed
from depute.protocol.delegation import get_task_info
from depute.protocol.errors import Forbidden, TaskNotFound, UnsupportedOperation
from support.agents.durability_agents import bank, effects, front, get_state, reset_state, wait_until_paused
from support.cli import run_cli
from support.ports import reserve_port
from support.servers import serve_agent, serve_network
from support.waiting import wait_until

pytestmark = pytest.mark.both_stores

reset_state_fixture = pytest.fixture(reset_state, autouse=True)


def test_wait_expiry_includes_downtime_and_propagates_to_the_parent(tmp_path, connect):
    port = reserve_port()
    with serve_network([front, bank], tmp_path, port) as broker:
        network = connect(broker)
        claim = wait_until_paused(network.start("front.relay", {"skill": "bank.pay", "arguments": {"amount": 11}}))
        [approval_wait], question = claim.waits, wait_until_paused(network.start("bank.ask"))
    with serve_network([front, bank], tmp_path, port, wait_expiry=0.01):
        for handle, action in ((claim, "approved"), (question, "answered")):
            with pytest.raises(TaskFailed, match=f"expired: nobody {action}"):
                handle.wait(for_people=True)
        with pytest.raises(UnsupportedOperation, match="ended"):
            claim.approve(approval_wait)
    assert not effects


def list_task_ids(network):
    return {task.id for task in network.tasks()[0]}


def test_retention_deletes_tasks_and_tombstones_prevent_repeated_effects(tmp_path, connect):
    port = reserve_port()
    with serve_agent(bank, tmp_path, port, retention=0.5) as server:
        network = connect(server)
        waiting, unknown = wait_until_paused(network.start("ask")), network.start("exceed_timeout")
        paid, pure = network.start("pay", {"amount": 11}, key="k"), network.start("count", {"to": 1}, key="p")
        paid.approve()
        assert (paid.wait(), pure.wait()) == (11, [[0, "x"]])
        wait_until(lambda: list_task_ids(network) == {waiting.id, unknown.id})
        with pytest.raises(TaskNotFound):
            paid.refresh()
        with pytest.raises(ResultDeleted) as deleted:
            network.call("pay", {"amount": 11}, key="k")
        assert (get_task_info(deleted.value.task).approval.by, effects["paid"]) == ("local", 1)
        with pytest.raises(InvalidParams, match="used before"):
            network.call("pay", {"amount": 12}, key="k")
        assert network.call("count", {"to": 1}, key="p") == [[0, "x"]]
        network.clear(unknown.id)
        wait_until(lambda: list_task_ids(network) == {waiting.id})
    with serve_agent(bank, tmp_path, port, retention=0.01, key_retention=0.01):
        wait_until(lambda: not get_task_info(network.start("pay", {"amount": 11}, key="k").task).deleted)
        waiting.answer("me")
        assert waiting.wait() == "me"


def test_unknown_outcome_is_always_listed_until_an_approver_clears_it(tmp_path, connect):
    run_depute = partial(run_cli, data=tmp_path)

    with serve_network([front, bank], tmp_path) as broker:
        ada, approver = connect(broker, broker.issue_token("ada")), connect(broker)
        unknown = ada.start("bank.exceed_timeout")
        with pytest.raises(OutcomeUnknown):
            unknown.wait()
        newer = ada.start("bank.pay", {"amount": 1})
        assert [task.id for task in ada.unknown_outcomes()[0]] == [unknown.id]
        assert connect(broker, broker.issue_token("bob")).unknown_outcomes() == ([], {})
        output = run_depute("tasks", "--limit", "1")
        assert newer.id in output.stdout and unknown.id in output.stdout and "OUTCOME UNKNOWN" in output.stdout
        assert f"depute clear {unknown.id}" in output.stderr
        with pytest.raises(Forbidden):
            ada.clear(unknown.id)
        with pytest.raises(UnsupportedOperation, match="nothing to clear"):
            approver.clear(newer.id)
        assert run_depute("clear", unknown.id).returncode == 0
        assert get_task_info(approver.clear(unknown.id)).cleared_by == "local"
        assert approver.unknown_outcomes() == ([], {})
        output = run_depute("tasks")
        assert unknown.id in output.stdout and "UNKNOWN" not in output.stdout and not output.stderr


def test_expired_questions_free_capacity_for_new_tasks(tmp_path, connect):
    with serve_agent(bank, tmp_path, max_open_tasks=10, wait_expiry=0.3) as server:
        network = connect(server)
        abandoned = [network.start("ask") for _ in range(30)]
        wait_until(lambda: all(get_state(handle) == "failed" for handle in abandoned))
