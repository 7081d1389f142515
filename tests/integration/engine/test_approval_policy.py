"""One finance policy with four identities, through Python and the CLI."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from types import SimpleNamespace

import pytest

from depute import InvalidParams, NeedsPerson, ProtocolError, TaskFailed, TaskRejected, WithApproval
from depute.auth.issuer import Issuer
from depute.auth.signing import ISSUER_AUDIENCE, JwtUse, create_claims
from depute.protocol.delegation import DELEGATION_URI, get_task_info
from depute.protocol.errors import Forbidden, TaskNotFound
from support.agents.policy_agents import FINANCE_POLICY, create_ledger, create_office
from support.cli import run_cli
from support.messages import build_send_params
from support.servers import HTTP, serve_agent, serve_network
from support.waiting import wait_until

pytestmark = pytest.mark.both_stores

IDENTITIES = {
    "rita": {"scopes": ["finance"]},  # the requester, who works in finance herself
    "fay": {"scopes": ["finance"]},
    "finn": {"scopes": ["finance"]},
    "gus": {"approver": True},
}


@pytest.fixture(scope="module")
def ledger():
    return create_ledger()


@pytest.fixture(scope="module")
def server(tmp_path_factory, ledger):
    with serve_network([ledger, create_office()], tmp_path_factory.mktemp("data")) as server:
        yield server


@pytest.fixture
def connect_all(connect):
    return lambda server: SimpleNamespace(
        **{name: connect(server, server.issue_token(name, **claims)) for name, claims in IDENTITIES.items()}
    )


@pytest.fixture
def users(server, connect_all):
    return connect_all(server)


def start_waiting(network, skill, arguments=None, **options):
    handle = network.start(skill, arguments, **options)
    with pytest.raises(NeedsPerson):
        handle.wait()
    return handle


def start_payment(network, amount, payee="acme", **options):
    return start_waiting(network, "ledger.pay", {"payee": payee, "amount": amount}, **options)


def test_a_small_amount_needs_no_approval(users):
    result = users.rita.call("ledger.pay", {"payee": "acme", "amount": 500}, returns=WithApproval[str])
    assert (result.value, result.approval, result.edited_arguments) == ("paid 500", None, None)


def test_only_a_holder_of_the_scope_other_than_the_requester_approves(users):
    handle = start_payment(users.rita, 501)
    with pytest.raises(Forbidden, match=r"rita requested this task.*allow_requester=False"):
        handle.approve()
    for decide in (users.gus.attach(handle.id).approve, users.gus.attach(handle.id).deny):
        with pytest.raises(Forbidden, match="the scope finance"):
            decide()
    assert users.fay.attach(handle.id).approve(comment="Matches the order") is None
    assert handle.wait() == "paid 501"
    [decision] = get_task_info(handle.task).approval.decisions
    assert (decision.by, decision.comment) == ("fay", "Matches the order")


def test_a_large_amount_needs_two_different_people(server, users, connect):
    handle = start_payment(users.rita, 10_001)
    oidc_claims = create_claims(JwtUse.TOKEN, "oidc:fay", 60)  # as the gateway issues it for an OIDC user
    oidc_token = Issuer(server.data / "broker")._sign_token(oidc_claims, False, ["finance"], ISSUER_AUDIENCE)
    tokens = [server.issue_token(name, scopes=["finance"]) for name in ("fay", "fay", "Fay")]
    for index, token in enumerate([*tokens, oidc_token]):
        remaining = connect(server, token).attach(handle.id).approve(comment=f"attempt {index}")
        assert (len(remaining.policy.approved_by), remaining.policy.min_approvers) == (1, 2)
    users.finn.attach(handle.id).approve()
    assert handle.wait() == "paid 10001"


def test_concurrent_approvals_both_count(users):
    handle = start_payment(users.rita, 10_002)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda network: network.attach(handle.id).approve(handle.waits[0]), [users.fay, users.finn]))
    assert handle.wait() == "paid 10002"


def test_an_edit_voids_earlier_approvals_and_the_caller_learns_what_ran(users, ledger):
    handle = start_payment(users.rita, 20_000, "edited", key="invoice-7")
    [original] = handle.waits
    users.fay.attach(handle.id).approve(original)
    for _ in range(2):  # a retry changes nothing
        remaining = users.finn.attach(handle.id).approve(original, arguments={"amount": "15000"}, comment="Discount")
    assert (remaining.policy.approved_by, remaining.arguments["amount"]) == (["finn"], "15000")
    assert [(item.by, item.voided) for item in remaining.policy.decisions] == [("fay", True), ("finn", None)]
    with pytest.raises(InvalidParams, match="an approver has edited"):
        users.fay.attach(handle.id).approve(original)
    users.fay.attach(handle.id).approve()

    assert handle.wait() == "paid 15000"
    assert handle.edited_arguments == {"payee": "edited", "amount": "15000"}
    retry = users.rita.start("ledger.pay", {"payee": "edited", "amount": 20_000}, key="invoice-7")
    assert (retry.id, retry.wait(), retry.edited_arguments) == (handle.id, "paid 15000", handle.edited_arguments)
    assert [amount for payee, amount in ledger.config if payee == "edited"] == [Decimal(15_000)]
    with pytest.raises(ProtocolError, match="already"):  # a late edit must not look accepted
        users.finn.attach(handle.id).approve(remaining, arguments={"amount": "1"})


@pytest.mark.parametrize("amount", [10_000, 400])
def test_the_policy_applies_to_the_amount_that_runs(users, amount):
    handle = start_payment(users.rita, 20_000)
    assert users.fay.attach(handle.id).approve(arguments={"amount": amount}) is None
    assert handle.wait() == f"paid {amount}"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"amount": "9000.01"}, "may only be decreased"),
        ({"amount": -1}, "Bad arguments.*amount"),
        ({"amount": "much"}, "Bad arguments.*amount"),
        ({"amount": 100, "payee": "fay"}, "payee: It cannot be edited"),
        ({"tip": 1}, "tip: It cannot be edited"),
    ],
)
def test_an_invalid_edit_changes_nothing(users, edit, message):
    handle = start_payment(users.rita, 9000)
    with pytest.raises(InvalidParams, match=message):
        users.fay.attach(handle.id).approve(arguments=edit)
    assert users.rita.attach(handle.id).waits == handle.waits


def test_nested_edits_custom_rules_and_scopes_that_follow_the_arguments(server, users, connect):
    both, travel, other = (
        connect(server, server.issue_token(name, scopes=scopes))
        for name, scopes in [("bo", ["finance", "travel"]), ("tia", ["travel"]), ("tom", ["travel"])]
    )
    handle = start_waiting(users.rita, "ledger.reimburse", {"claim": {"totalCents": 160, "payee": "ada"}})
    reference = handle.waits[0].arguments["claim"]["reference"]
    for network in (users.fay, travel):  # one of two scopes is not enough
        with pytest.raises(TaskNotFound):
            network.attach(handle.id)
    both.attach(handle.id).approve(arguments={"claim": {"totalCents": 90}})
    with pytest.raises(InvalidParams, match="from 160 to 50"):  # it is above half of 90, but not of the request
        travel.attach(handle.id).approve(arguments={"claim": {"totalCents": 50}})
    travel.attach(handle.id).approve(arguments={"claim": {"payee": "eve"}})
    other.attach(handle.id).approve()
    assert handle.wait() == {"totalCents": 90, "payee": "eve", "reference": reference}


def test_the_retry_of_an_edited_task_needs_a_new_approval_and_reports_the_edit(users):
    handle = start_payment(users.rita, 900, "flaky")
    users.fay.attach(handle.id).approve(arguments={"amount": 300})
    with pytest.raises(TaskFailed, match="The bank is closed"):
        handle.wait()
    retry = handle.retry()
    users.fay.attach(retry.id).approve()
    assert (retry.wait(for_people=True), retry.edited_arguments) == ("paid 300", {"payee": "flaky", "amount": 300})


def test_a_retry_does_not_reset_the_limit_of_an_edit(tmp_path, connect_all):
    ledger = create_ledger(replace(FINANCE_POLICY, editable={"amount": lambda old, new: new >= old / 2}))
    with serve_agent(ledger, tmp_path) as server:
        users = connect_all(server)
        handle = start_payment(users.rita, 4000, "flaky")
        users.fay.attach(handle.id).approve(arguments={"amount": 2000})
        with pytest.raises(TaskFailed):
            handle.wait()
        retry = users.fay.attach(handle.retry().id)
        with pytest.raises(InvalidParams, match="from 4000 to 1000"):
            retry.approve(arguments={"amount": 1000})
        retry.approve(arguments={"amount": 2500})
        assert retry.wait(for_people=True) == "paid 2500"


def test_an_edit_that_waits_for_a_second_person_is_found_by_its_new_value(users):
    handle = start_payment(users.rita, 31_415)
    users.fay.attach(handle.id).approve(arguments={"amount": 27_182})
    assert [[task.id for task in users.finn.tasks(search=text)[0]] for text in ("31415", "27182")] == [[handle.id]] * 2


def test_one_denial_ends_the_task(users):
    handle = start_payment(users.rita, 10_003)
    users.fay.attach(handle.id).approve()
    users.finn.attach(handle.id).deny(reason="Duplicate")
    with pytest.raises(TaskRejected, match=r"finn denied ledger\.pay: Duplicate"):
        handle.wait()


def test_a_scope_grants_only_the_tasks_that_name_it(users):
    payment, unscoped = start_payment(users.rita, 600), start_waiting(users.rita, "ledger.close_books")
    with pytest.raises(TaskNotFound):
        users.fay.attach(unscoped.id)
    handle = users.fay.attach(payment.id)
    for operation in (handle.cancel, handle.retry, lambda: handle.send_signal("paid", True)):
        with pytest.raises(Forbidden, match="only reading, approving and denying"):
            operation()
    with pytest.raises(Forbidden, match="approver's token"):
        unscoped.approve()
    with pytest.raises(InvalidParams, match="no editable fields"):
        users.gus.attach(unscoped.id).approve(arguments={"year": 1})


def test_lists_and_the_inbox_show_a_scope_holder_those_tasks_alone(server, users, connect):
    tina = connect(server, server.issue_token("tina", scopes=["travel", "other"]))
    own = tina.start("ledger.close_books")
    arguments = {"claim": {"totalCents": 77, "payee": "lisbon"}}
    trip = start_waiting(users.rita, "ledger.reimburse", arguments)
    start_waiting(
        users.rita, "ledger.reimburse", {"claim": {"totalCents": 777, "payee": "lisbon"}}
    )  # needs finance too
    start_waiting(users.rita, "office.order", {"payee": "lisbon", "amount": 900})
    salary = start_waiting(users.rita, "ledger.pay_salary", {"payee": "oslo", "amount": 900})
    tina.attach(trip.id).approve()

    def get_json(name, path, scopes):
        headers = {"authorization": f"Bearer {server.issue_token(name, scopes=scopes)}", "a2a-version": "1.0"}
        return HTTP.get(server.url + path, headers=headers).json()

    listed = get_json("tina", "/agents/ledger/tasks?status=TASK_STATE_AUTH_REQUIRED&pageSize=1", ["travel"])
    assert (listed["totalSize"], [task["id"] for task in listed["tasks"]]) == (2, [trip.id])
    found = get_json("tina", "/console/tasks?search=lisbon", ["travel"])
    assert (found["total"], [task["id"] for task in found["tasks"]]) == (1, [trip.id])
    assert [task["id"] for task in get_json("fay", "/console/tasks?search=oslo", ["finance"])["tasks"]] == [salary.id]
    assert get_json("tina", "/console/tasks?search=oslo", ["travel"])["total"] == 0
    inbox = get_json("tina", "/console/inbox", ["travel"])
    assert {wait["taskId"]: (wait["mayApprove"], wait["hasApproved"]) for wait in inbox["waits"]} == {
        own.id: (False, False),
        trip.id: (True, True),
    }
    [wait] = get_json("rita", f"/console/tasks/{salary.id}", ["finance"])["waits"]
    assert (wait["mayApprove"], wait["mayDeny"], wait["policy"]["editable"]) == (False, True, {"amount": "decrease"})
    assert get_json("tina", "/console/inbox", [])["total"] == 1


def test_a_forced_approval_follows_the_policy(server, users):
    params = build_send_params("pay", {"payee": "acme", "amount": 5})
    params["message"]["metadata"][DELEGATION_URI] = {"marks": ["untrusted", "sensitive"]}
    task_id = server.call_rpc("SendMessage", params, path="/agents/ledger/", token=server.issue_token("rita"))[
        "result"
    ]["task"]["id"]
    for network in (users.gus, users.rita):
        with pytest.raises(Forbidden):
            network.attach(task_id).approve()
    users.fay.attach(task_id).approve()
    assert users.rita.attach(task_id).wait() == "paid 5"


def test_a_failing_policy_runs_nothing(users, ledger):
    for amount in (600, 5000):
        with pytest.raises(TaskFailed, match="internal error"):
            users.rita.call("ledger.refund", {"amount": amount})
    handle = start_waiting(users.rita, "ledger.refund", {"amount": 1500})
    with pytest.raises(ProtocolError, match=r"Nothing was approved\. The approval policy of ledger\.refund failed"):
        users.fay.attach(handle.id).approve(arguments={"amount": 600})
    assert users.rita.attach(handle.id).waits == handle.waits
    assert "refund" not in dict(ledger.config)


def test_an_answer_records_who_gave_it_at_every_level(server, users):
    handle = start_waiting(users.rita, "office.classify")
    users.gus.attach(handle.id).answer("CC-7")
    assert handle.wait(for_people=True) == "CC-7"
    tree = users.rita.tree(handle.id)
    answers = [get_task_info(node.task).answers for node in (tree, *tree.children)]
    assert [(answer.by, answer.via) for [answer] in answers] == [("person:gus", None), ("person:gus", "agent:office")]

    direct = start_waiting(users.rita, "ledger.get_cost_center")
    params = build_send_params("", "CC-8", taskId=direct.id)
    params["message"]["metadata"] = {DELEGATION_URI: {"answeredBy": "person:fay"}}
    server.call_rpc("SendMessage", params, path="/agents/ledger/", token=server.issue_token("rita"))
    assert [answer.by for answer in get_task_info(direct.refresh()).answers] == ["person:rita"]


def test_the_cli_shows_and_enforces_the_policy(server):
    def run_as(name, *arguments, status=0):
        token = server.issue_token(name, **IDENTITIES[name])
        return run_cli(*arguments, "--url", server.url, "--token", token, status=status, env={"COLUMNS": "300"})

    assert (
        "required depending on amount; 1 or more approvers (depending on amount) with the scope finance; "
        "not the requester; may decrease amount"
    ) in " ".join(run_as("rita", "cards").stdout.split())
    started = run_as("rita", "call", "office.order", "payee=acme", "amount=20000", "--json", status=3)
    assert "2 approvals needed" in started.stderr
    root = json.loads(started.stdout)
    child_id = root["metadata"][DELEGATION_URI]["waits"][0]["taskId"]
    assert "another user must approve" in run_as("rita", "approve", child_id, status=1).stderr
    assert "--scope finance" in run_as("gus", "approve", child_id, status=1).stderr
    assert "may only be decreased" in run_as("fay", "approve", child_id, "amount=20001", status=2).stderr
    assert "no task" in run_as("fay", "approve", root["id"], status=1).stderr

    partial = run_as("fay", "approve", child_id, "amount=12000.50", "--comment", "Less [b]tax[/b]", status=3).stderr
    assert "1 more approval needed; approved so far by fay" in partial
    assert 'fay approved, amount "20000" -> "12000.50": Less [b]tax[/b]' in partial
    completed = run_as("finn", "approve", child_id)
    assert completed.stdout == "paid 12000.50\n"
    assert '"amount":"12000.50"' in completed.stderr

    wait_until(lambda: "completed" in run_as("rita", "trace", root["id"]).stdout.splitlines()[0])
    result = run_as("rita", "result", root["id"])
    assert result.stdout == "paid 12000.50, edited to {'payee': 'acme', 'amount': '12000.50'}\n"
    assert "An approver edited ledger.pay" in result.stderr and "12000.50" in result.stderr
    assert "Less [b]tax[/b]" in run_as("rita", "trace", root["id"]).stdout


async def count_approvers_async(amount):
    await asyncio.sleep(0)
    return 3


def test_decisions_survive_restarts_and_each_deploy_applies_to_waiting_tasks(tmp_path, connect, connect_all):
    with serve_agent(create_ledger(), tmp_path) as server:
        users = connect_all(server)
        edited, moved = start_payment(users.rita, 20_000).id, start_payment(users.rita, 700).id
        users.fay.attach(edited).approve(arguments={"amount": 15_000})
        delayed = start_payment(users.rita, 800, start_at=datetime.now(UTC) + timedelta(days=1)).id
        users.fay.attach(delayed).approve()

    with serve_agent(create_ledger(replace(FINANCE_POLICY, scopes=lambda amount: 1 / 0)), tmp_path) as server:
        users = connect_all(server)
        blocked = wait_until(lambda: get_task_info(users.rita.attach(edited).task).blocked)
        assert "approval policy of ledger.pay failed" in blocked.reason

    with serve_agent(create_ledger(replace(FINANCE_POLICY, min_approvers=count_approvers_async)), tmp_path) as server:
        users = connect_all(server)
        for task_id in (edited, delayed):
            wait_until(lambda task_id=task_id: users.finn.attach(task_id).waits)
            assert users.finn.attach(task_id).approve().policy.approved_by == ["fay", "finn"]

    with serve_agent(ledger := create_ledger(replace(FINANCE_POLICY, scopes=["treasury"])), tmp_path) as server:
        tess, theo = (connect(server, server.issue_token(name, scopes=["treasury"])) for name in ("tess", "theo"))
        token = server.issue_token("tess", scopes=["treasury"])
        # No other request reloads these tasks, so the new holders depend on the refresh at the start.
        for task_id in (moved, edited):
            wait_until(lambda task_id=task_id: "result" in server.call_rpc("GetTask", {"id": task_id}, token=token))
        with pytest.raises(TaskNotFound):
            connect_all(server).fay.attach(moved)
        assert tess.attach(edited).approve().policy.approved_by == ["tess"]
        theo.attach(edited).approve()
        assert (theo.attach(edited).wait(), ledger.config) == ("paid 15000", [("acme", 15_000)])
