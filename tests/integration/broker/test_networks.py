"""Importing another network: names, changes, keys, waits, outcomes and isolation."""

import asyncio
import json
import re
from contextlib import ExitStack, contextmanager

import pytest
from starlette.responses import JSONResponse, Response

from depute import (
    Agent,
    DeputeError,
    File,
    NeedsPerson,
    OutcomeUnknown,
    Runtime,
    SkillError,
    SyncNetwork,
    TaskFailed,
    TaskRejected,
)
from depute.protocol.delegation import DELEGATION_URI, get_task_info
from depute.protocol.errors import InvalidAgentResponse, ProtocolError
from depute_broker.external.networks import derive_prefix
from support import large_files
from support.cli import run_cli
from support.external_agents import build_task, run_fake_agent
from support.fixtures import create_network_fixture
from support.ports import reserve_port
from support.servers import HTTP, serve_agent, serve_network
from support.waiting import wait_until

CATALOG_PATH = "/.well-known/ai-catalog.json"
SETTINGS = {"card_refresh": 0.3, "drain": 0.01, "max_request_bytes": large_files.MAX_REQUEST_BYTES}

payments, online_printers = [], set()
bank, notes, shop = Agent("bank", "Pays."), Agent("notes", "Remembers."), Agent("shop", "Sells.")


@bank.skill
def pay(reference: str) -> str:
    """Pays after an approval."""
    payments.append(reference)
    return f"paid {reference}"


@bank.skill(approval=False)
def transfer(reference: str) -> int:
    """Pays immediately."""
    payments.append(reference)
    return payments.count(reference)


@bank.skill(approval=False)
def lose_response() -> None:
    """Cannot tell whether it has paid."""
    raise OutcomeUnknown("The provider did not respond.")


@bank.skill(approval=False)
async def transfer_and_fail(reference: str, runtime: Runtime) -> None:
    """Fails after an effect."""
    await runtime.delegate("bank.transfer", {"reference": reference})
    raise SkillError("The receipt was not printed.")


async def transfer_and_print(reference: str, runtime: Runtime) -> str:
    """Fails after an effect, until the printer is online."""
    await runtime.delegate("bank.transfer", {"reference": reference})
    if reference not in online_printers:
        raise SkillError("The printer is offline.")
    return "printed"


bank.skill(transfer_and_print, name="print_idempotent", effect="idempotent", approval=False)
bank.skill(transfer_and_print, name="print_consequential", approval=False)


@shop.skill(effect="idempotent", approval=False)
async def call_skill(skill: str, reference: str, runtime: Runtime) -> str:
    """Delegates to a skill."""
    return await runtime.delegate(skill, {"reference": reference})


@bank.skill(effect="idempotent", approval=False)
async def wait_for_settlement(runtime: Runtime) -> str:
    """Waits for a signal."""
    return await runtime.wait_for_signal("settled", returns=str)


@bank.skill(effect="pure")
async def reverse(file: File, runtime: Runtime) -> File:
    """Reverses the bytes of a file."""
    return large_files.create_file((await runtime.read(file))[::-1])


@shop.skill(effect="pure")
async def reverse_remotely(file: File, runtime: Runtime) -> File:
    """Passes a file to the other network."""
    return await runtime.delegate("acme-bank.reverse", {"file": file})


@bank.skill(effect="pure")
async def ask_both(runtime: Runtime) -> list[int]:
    """Asks two questions at once."""
    return await asyncio.gather(*(runtime.ask_caller(text, returns=int) for text in ("First?", "Second?")))


@bank.skill(effect="pure", sensitive=True)
async def read_balance(runtime: Runtime) -> int:
    """Reads private data, and then sleeps."""
    await runtime.sleep(3600)
    return 0


@notes.skill(effect="idempotent", approval=False)
async def append_note(text: str, runtime: Runtime) -> list[list[str]]:
    """Adds a note to the caller's memory and to its conversation."""
    await runtime.store.put("notes", text, True)
    conversation = await runtime.state.change("notes", lambda old: [*old, text], [])
    return [list(await runtime.store.list("notes")), conversation]


@bank.skill(effect="idempotent", approval=False)
async def forward_note(text: str, runtime: Runtime) -> list[list[str]]:
    """Adds a note through another agent."""
    return await runtime.delegate("notes.append_note", {"text": text})


@bank.skill(effect="pure")
async def bounce(count: int, step: int, runtime: Runtime) -> int:
    """Calls the first network back."""
    return await runtime.delegate("home-shop.bounce", {"count": count + step, "step": step})


@shop.skill(effect="pure", name="bounce")
async def bounce_back(count: int, step: int, runtime: Runtime) -> int:
    """Calls the other network."""
    return await runtime.delegate("acme-bank.bounce", {"count": count + step, "step": step})


@shop.skill(approval=False)
async def check_out(reference: str, runtime: Runtime) -> str:
    """Pays through the other network."""
    return await runtime.delegate("acme-bank.pay", {"reference": reference})


def create_agent(name, result="ours"):
    agent = Agent(name, "Returns a constant.")
    agent.skill(lambda: result, name="get", description="Returns the constant.", effect="pure")
    return agent


local_server = create_network_fixture([shop, create_agent("acme-notes")], **SETTINGS)
remote_server = create_network_fixture([bank, notes], **SETTINGS)


def connect(server, token=None):
    return SyncNetwork(server.url, token=token or server.local_token)


def list_names(server, prefix=""):
    entries = HTTP.get(f"{server.url}/directory").json()["agents"]
    return {entry["name"]: entry["up"] for entry in entries if entry["name"].startswith(prefix)}


def get_waits(handle, count=1):
    return wait_until(lambda: handle.refresh() and len(handle.waits) == count and handle.waits)


def attach_remote_task(remote, wait):
    return remote.attach(re.search(r"\(task (\S+)\)", wait.text)[1])


def get_result(handle):
    wait_until(lambda: handle.refresh() and not handle.waits)  # a read also hastens the proxy's next poll
    return handle.wait(for_people=True, timeout=30)


@pytest.fixture(scope="module")
def local(local_server, remote_server):
    with connect(local_server) as network:
        network.register(remote_server.url, prefix="acme", bearer=remote_server.issue_token("home"))
        yield network


@pytest.fixture(scope="module")
def remote(local_server, remote_server):
    with connect(remote_server) as network:
        network.register(local_server.url, prefix="home", bearer=local_server.issue_token("acme"))
        yield network


def test_command_imports_a_broker_and_removes_it(local_server, remote_server):
    token = remote_server.issue_token("home")
    with serve_network([], local_server.data.with_name("empty"), **SETTINGS) as server:
        registered = run_cli("register", remote_server.url, "--bearer", token, data=server.data)
        assert registered.stdout == "remote\n"
        assert "remote-bank, remote-notes" in registered.stderr
        assert run_cli("register", remote_server.url, "--bearer", token, data=server.data).stdout == "remote\n"
        assert run_cli("call", "remote-bank.transfer", "reference=cli", data=server.data).stdout == "1\n"
        assert "Unregister remote" in run_cli("unregister", "remote-bank", data=server.data, status=1).stderr
        run_cli("unregister", "remote", data=server.data)
        assert list_names(server) == {}


@pytest.mark.parametrize(
    ("options", "expected_error"),
    [
        ({"bearer": "not-a-token"}, "HTTP 401"),
        ({"name": "acme"}, "Use --prefix"),
        ({"prefix": "acme-bank"}, "is taken"),
        ({"prefix": "Acme"}, "prefix"),
        ({"api_key": "s3cret-value"}, "--api-key-header"),
    ],
)
def test_invalid_registration_changes_nothing(local, local_server, remote_server, options, expected_error):
    names = list_names(local_server)
    with pytest.raises(DeputeError, match=expected_error):
        local.register(remote_server.url, **options)
    assert list_names(local_server) == names


@pytest.mark.parametrize(
    ("host", "expected_prefix"),
    [("agents.acme.com", "acme"), ("payments:8000", "payments"), ("localhost", "remote"), ("[::1]:80", "remote")],
)
def test_default_prefix_comes_from_the_host(host, expected_prefix):
    assert derive_prefix(f"https://{host}/directory") == expected_prefix


def test_name_collision_keeps_the_local_agent(local):
    assert local.call("acme-notes.get") == "ours"
    assert local.tool("acme-notes-2.append_note").effect == "idempotent"


def test_networks_that_import_each_other_export_only_their_own_agents(local, remote, local_server, remote_server):
    again = local.register(remote_server.url, bearer=remote_server.issue_token("home"))
    assert (again.name, again.agents) == ("acme", ["acme-bank", "acme-notes-2"])
    assert list(list_names(remote_server)) == ["bank", "home-acme-notes", "home-shop", "notes"]


@pytest.mark.parametrize(("step", "expected_error"), [(0, "is a loop"), (1, "at most 8 times")])
def test_delegation_loop_between_networks_ends(local, remote, step, expected_error):
    with pytest.raises(TaskFailed, match=expected_error):
        local.call("shop.bounce", {"count": 0, "step": step})


def test_keys_deduplicate_for_each_person_separately(local, local_server):
    for expected_count, person in enumerate(["ada", "bob"], 1):
        with connect(local_server, local_server.issue_token(person)) as network:
            results = [network.call("acme-bank.transfer", {"reference": "keys"}, key="same") for _ in range(2)]
            assert results == [expected_count] * 2


@pytest.mark.parametrize("skill", ["acme-notes-2.append_note", "acme-bank.forward_note"])
def test_people_share_no_memory_or_conversation(local, local_server, skill):
    def append_as(person, text):
        with connect(local_server, local_server.issue_token(person)) as network:
            return network.call(skill, {"text": text}, conversation="same")

    assert append_as("ada", "a1") == [["a1"], ["a1"]]
    assert append_as("bob", "b1") == [["b1"], ["b1"]]
    assert append_as("ada", "a2") == [["a1", "a2"], ["a1", "a2"]]


def test_parallel_questions_are_shown_and_answered(local):
    handle = local.start("acme-bank.ask_both")
    waits = {wait.text: wait for wait in get_waits(handle, 2)}
    with pytest.raises(ProtocolError):
        handle.answer("many", waits["Second?"])
    handle.answer(2, waits["Second?"])
    handle.answer(1, waits["First?"])
    assert get_result(handle) == [1, 2]


def test_only_the_remote_network_decides_its_approval(local, remote, local_server):
    handle = local.start("shop.check_out", {"reference": "approved"})
    [wait] = get_waits(handle)
    assert wait.text.startswith("Waiting for the other network")
    remote_task = attach_remote_task(remote, wait)
    decision = {"digest": remote_task.waits[0].digest}
    response = local_server.post(decision, path=f"/agents/acme-bank/tasks/{wait.task_id}:approve")
    assert "no pending approval of its own" in response.json()["error"]["message"]
    assert "approved" not in payments
    remote_task.approve()
    assert get_result(handle) == "paid approved"


def test_remote_denial_rejects_the_call(local, remote):
    handle = local.start("acme-bank.pay", {"reference": "denied"})
    attach_remote_task(remote, get_waits(handle)[0]).deny(reason="Too much")
    with pytest.raises(TaskRejected, match="Too much"):
        get_result(handle)


def test_cancel_reaches_the_remote_task_and_open_tasks_block_removal(local, remote):
    handle = local.start("acme-bank.pay", {"reference": "canceled"})
    remote_task = attach_remote_task(remote, get_waits(handle)[0])
    with pytest.raises(DeputeError, match=handle.id):
        local.unregister("acme")
    task = handle.cancel()
    assert (task.status.state.label, remote_task.refresh().status.state.label) == ("canceled", "canceled")
    assert not get_task_info(task).outcome_unknown
    assert local.call("acme-bank.transfer", {"reference": "after the refusal"}) == 1


def test_sleep_and_taint_labels_are_shown_locally(local):
    handle = local.start("acme-bank.read_balance")
    assert wait_until(lambda: get_task_info(handle.refresh()).sleep).until
    assert get_task_info(handle.cancel()).taint_labels == ["sensitive", "untrusted"]


@contextmanager
def import_fake_bank(local):
    with run_fake_agent() as peer:
        card = bank.card().with_base_url(peer.url).to_dict()
        entry = {"identifier": "bank", "type": "application/a2a-agent-card+json", "data": card}
        peer.script[CATALOG_PATH] = JSONResponse({"specVersion": "0.9", "entries": [entry]})
        local.register(peer.url, prefix="flaky")
        yield peer
        local.unregister("flaky")


def test_retry_of_a_locally_unknown_outcome_returns_the_remote_result(local):
    with import_fake_bank(local) as peer:
        peer.script["SendMessage"] = {"task": build_task("WORKING")}
        handle = local.start("flaky-bank.pay", {"reference": "untracked"})
        with pytest.raises(OutcomeUnknown):  # GetTask is not scripted yet
            handle.wait()
        peer.script["GetTask"] = build_task("COMPLETED", "paid")
        assert handle.retry(repeat_unknown=True).wait() == "paid"
        assert len(peer.get_requests("SendMessage")) == 1


def test_call_with_a_lost_response_is_repeated_with_its_key(local):
    with import_fake_bank(local) as peer:
        responses = iter([Response(status_code=502), Response(status_code=503), {"task": build_task("COMPLETED", "1")}])
        peer.script["SendMessage"] = lambda _: next(responses)
        handle = local.start("flaky-bank.pay", {"reference": "lost"})
        assert handle.wait() == "1"
        messages = [json.loads(request.state.body)["params"]["message"] for request in peer.get_requests("SendMessage")]
        assert [message["metadata"][DELEGATION_URI]["key"] for message in messages] == [handle.id] * 3


def test_signing_key_is_required_of_every_card(local, local_server, remote_server):
    for server, expected_agents in [(local_server, []), (remote_server, ["signed-bank", "signed-notes"])]:
        keys = HTTP.get(f"{server.url}/.well-known/jwks.json").json()
        assert local.register(remote_server.url, prefix="signed", signing_keys=keys).agents == expected_agents
    local.unregister("signed")


def test_unknown_outcome_stays_unknown(local):
    with pytest.raises(OutcomeUnknown, match="The provider did not respond"):
        local.call("acme-bank.lose_response")


def test_failure_after_a_remote_effect_lists_an_effect(local):
    with pytest.raises(TaskFailed, match="not printed") as raised:
        local.call("acme-bank.transfer_and_fail", {"reference": "partial"})
    assert [effect.outcome for effect in get_task_info(raised.value.task).effects] == ["completed"]


@pytest.mark.parametrize("is_delegated", [False, True])
@pytest.mark.parametrize("skill", ["acme-bank.print_idempotent", "acme-bank.print_consequential"])
def test_retry_continues_the_remote_task_without_repeating_its_effect(local, skill, is_delegated):
    reference = f"{skill} {is_delegated}"
    if is_delegated:
        handle = local.start("shop.call_skill", {"skill": skill, "reference": reference})
    else:
        handle = local.start(skill, {"reference": reference})
    with pytest.raises(TaskFailed, match="printer is offline"):
        handle.wait()
    with pytest.raises(TaskFailed, match="printer is offline"):
        (handle := handle.retry()).wait()
    online_printers.add(reference)
    assert handle.retry().wait() == "printed"
    assert payments.count(reference) == 1


def test_only_the_remote_network_repeats_its_unknown_outcome(local):
    handle = local.start("acme-bank.lose_response")
    with pytest.raises(OutcomeUnknown):
        handle.wait()
    for repeat_unknown in (True, False):  # a refused retry still refers to the remote task
        with pytest.raises(TaskFailed, match=r"Task bank\.\w+ has an unknown outcome"):
            (handle := handle.retry(repeat_unknown=repeat_unknown)).wait()


@pytest.mark.parametrize("skill", ["acme-bank.reverse", "shop.reverse_remotely"])
def test_large_file_crosses_in_both_directions(local, local_server, skill):
    content = large_files.CONTENT[:300_000]
    with large_files.lower_inline_limits():
        result = local.call(skill, {"file": large_files.create_file(content)})
    assert result.url.startswith(f"{local_server.url}/agents/{skill.partition('.')[0]}/blobs/")
    assert b"".join(local.stream_file(result)) == HTTP.get(result.url).content == content[::-1]
    assert HTTP.get(result.url.replace("expires=", "expires=1")).status_code == 403


def test_open_tasks_outlast_a_rejected_token(tmp_path, remote, remote_server):
    token = remote_server.issue_token("temporary")
    with ExitStack() as stack:

        def start_local_network():
            server = stack.enter_context(serve_network([], tmp_path, **SETTINGS))
            return stack.enter_context(connect(server))

        local = start_local_network()
        local.register(remote_server.url, bearer=token)
        settlement, questions = local.start("remote-bank.wait_for_settlement"), local.start("remote-bank.ask_both")
        wait_until(lambda: get_task_info(settlement.refresh()).sleep)
        get_waits(questions, 2)
        run_cli("keys", "revoke", "token", token, data=remote_server.data)
        headers = {"authorization": f"Bearer {token}"}
        wait_until(lambda: HTTP.get(f"{remote_server.url}/directory", headers=headers).status_code == 401)
        with pytest.raises(InvalidAgentResponse, match="The broker's credentials for remote-bank were rejected"):
            questions.answer(1, questions.waits[0])

        stack.close()
        local = start_local_network()
        settlement = local.attach(settlement.id)
        with pytest.raises(TaskFailed, match="Register it again"):
            local.call("remote-bank.transfer", {"reference": "revoked"})
        local.register(remote_server.url, bearer=remote_server.issue_token("temporary"))
        [remote_task], _ = remote.tasks(skill="bank.wait_for_settlement")
        remote.attach(remote_task.id).send_signal("settled", "done")
        assert settlement.wait() == "done"
        questions = local.attach(questions.id)
        for wait in get_waits(questions, 2):
            questions.answer(1, wait)
        assert get_result(questions) == [1, 1]


def test_both_approvals_and_the_agent_list_survive_restarts(tmp_path):
    remote_data, local_data, port = tmp_path / "remote", tmp_path / "local", reserve_port()
    with ExitStack() as remote_stack, ExitStack() as local_stack:
        remote_server = remote_stack.enter_context(
            serve_network([bank, create_agent("old"), create_agent("kept")], remote_data, port, **SETTINGS)
        )
        local_server = local_stack.enter_context(serve_network([], local_data, **SETTINGS))
        local = local_stack.enter_context(connect(local_server))
        local.register(remote_server.url, prefix="acme", gate=True, bearer=remote_server.issue_token("home"))
        handle = local.start("acme-bank.pay", {"reference": tmp_path.name})
        with pytest.raises(NeedsPerson):
            handle.wait()
        path, decision = f"/agents/acme-bank/tasks/{handle.id}:approve", {"digest": handle.waits[0].digest}
        assert local_server.post(decision, path=path, token=remote_server.local_token).status_code == 401
        handle.approve()
        [wait] = wait_until(lambda: handle.refresh() and [wait for wait in handle.waits if not wait.digest])

        remote_stack.close()
        wait_until(lambda: not any(list_names(local_server).values()))
        local_stack.close()
        local_server = local_stack.enter_context(serve_network([], local_data, **SETTINGS))
        changed = create_agent("kept")
        changed.skill(lambda: 2, name="count", description="Counts.", effect="pure")
        remote_server = remote_stack.enter_context(
            serve_network([bank, create_agent("new"), changed], remote_data, port, **SETTINGS)
        )
        expected_names = dict.fromkeys(["acme-bank", "acme-kept", "acme-new"], True)
        wait_until(lambda: list_names(local_server) == expected_names)
        local, remote = (local_stack.enter_context(connect(server)) for server in (local_server, remote_server))
        assert (local.call("acme-kept.count"), local.call("acme-new.get")) == (2, "ours")
        handle = local.attach(handle.id)
        assert handle.waits == [wait]
        attach_remote_task(remote, wait).approve()
        assert get_result(handle) == f"paid {tmp_path.name}"
        assert get_task_info(handle.task).approval.granted
        assert payments.count(tmp_path.name) == 1


def test_removed_agent_keeps_its_open_tasks_and_unknown_outcomes(tmp_path):
    port = reserve_port()
    with (
        ExitStack() as stack,
        serve_network([], tmp_path / "local", **SETTINGS) as local_server,
        connect(local_server) as local,
    ):

        def restart_remote_network(agents, expected_names):
            stack.close()
            server = stack.enter_context(serve_network(agents, tmp_path / "remote", port, **SETTINGS))
            local.register(server.url, bearer=server.issue_token("home"))  # which synchronizes now
            assert list_names(local_server) == expected_names
            return server

        restart_remote_network([bank], {"remote-bank": True})
        resumed, canceled = (local.start("remote-bank.pay", {"reference": tmp_path.name}) for _ in range(2))
        [wait], _ = get_waits(resumed), get_waits(canceled)
        restart_remote_network([], {"remote-bank": False})
        assert get_task_info(canceled.cancel()).outcome_unknown
        assert resumed.refresh() and resumed.waits == [wait]

        with connect(restart_remote_network([bank], {"remote-bank": True})) as remote:
            attach_remote_task(remote, wait).approve()
        assert get_result(resumed) == f"paid {tmp_path.name}"
        restart_remote_network([], {"remote-bank": False})
        local.clear(canceled.id)
        wait_until(lambda: list_names(local_server) == {})


def test_call_to_a_stopped_remote_agent_fails_with_a_known_outcome(tmp_path, remote_server):
    with (
        serve_network([], tmp_path / "remote") as broker,
        serve_network([], tmp_path / "local", patience=0.1) as server,
    ):
        with serve_agent(bank, broker.data, broker=broker.url, drain=0.01), connect(server) as network:
            network.register(broker.url, bearer=broker.issue_token("home"))
        with connect(server) as network, pytest.raises(TaskFailed, match="bank is not running"):
            network.call("remote-bank.transfer", {"reference": "stopped"})


@pytest.mark.system
def test_replicas_share_a_network(tmp_path, postgres, remote_server):
    database = postgres.create_database()
    with (
        serve_network([], tmp_path / "one", database=database, **SETTINGS) as first,
        serve_network([], tmp_path / "two", database=database, **SETTINGS) as second,
        connect(first) as first_network,
        connect(second) as second_network,
    ):
        first_network.register(remote_server.url, bearer=remote_server.issue_token("home"))
        for network in (second_network, first_network):
            assert network.call("remote-bank.transfer", {"reference": "replicas"}, key="once") == 1
        assert list(list_names(first)) == list(list_names(second)) == ["remote-bank", "remote-notes"]
        second_network.unregister("remote")
        wait_until(lambda: list_names(first) == list_names(second) == {})


def test_catalog_lists_own_agents_and_can_be_imported(local, local_server, remote_server):
    response = HTTP.get(local_server.url + CATALOG_PATH)
    catalog = response.json()
    assert (response.headers["content-type"], catalog["specVersion"]) == ("application/ai-catalog+json", "0.9")
    assert {entry["type"] for entry in catalog["entries"]} == {"application/a2a-agent-card+json"}
    assert [HTTP.get(entry["url"]).json()["name"] for entry in catalog["entries"]] == ["acme-notes", "shop"]
    assert HTTP.get(response.url, headers={"if-none-match": response.headers["etag"]}).status_code == 304
    local.register(remote_server.url + CATALOG_PATH, prefix="listed", bearer=remote_server.issue_token("home"))
    assert local.call("listed-bank.transfer", {"reference": "catalog"}) == 1
    local.unregister("listed")


@pytest.mark.parametrize("path", ["/agents/shop", "/agents/shop/", "/agents/acme-bank"])
def test_get_of_an_agent_url_returns_its_card(local, local_server, path):
    expected_card = HTTP.get(f"{local_server.url}{path.rstrip('/')}/.well-known/agent-card.json")
    assert HTTP.get(local_server.url + path).headers["etag"] == expected_card.headers["etag"]


def test_third_party_catalog_is_read_leniently_and_only_at_allowed_origins(local):
    def build_entry(identifier, media_type="application/a2a-agent-card+json", **fields):
        return {"identifier": identifier, "type": media_type, **fields}

    with run_fake_agent() as peer, run_fake_agent() as other_host:
        peer.script["SendMessage"] = {"task": build_task("COMPLETED", "theirs")}
        card = HTTP.get(f"{peer.url}/.well-known/agent-card.json").json()
        other_card = HTTP.get(f"{other_host.url}/.well-known/agent-card.json").json()
        request_count = len(other_host.requests)
        nested = {"specVersion": "0.9", "entries": [build_entry("nested", data=card | {"name": "Nested"})]}
        entries = [
            build_entry("versioned", version="1.10.0", data=card | {"name": "Newest"}),
            build_entry("versioned", version="1.9.0", data=card | {"name": "Older"}),
            build_entry("relative", url="agent-card.json"),
            build_entry("inline", "application/ai-catalog+json", data=nested),
            build_entry("circular", "application/ai-catalog+json", url=CATALOG_PATH),
            build_entry("dataset", "text/csv", url="/data.csv"),
            build_entry("foreign-card", url=f"{other_host.url}/.well-known/agent-card.json"),
            build_entry("foreign-endpoint", data=other_card),
            build_entry("broken", data={"name": "Broken"}),
            {"type": 3},
        ]
        peer.script[CATALOG_PATH] = JSONResponse({"specVersion": "1.0", "entries": entries})
        registration = local.register(peer.url, prefix="vendor")
        assert registration.agents == ["vendor-nested", "vendor-newest", "vendor-peer"]
        subjects = sorted(warning.split()[0] for warning in registration.warnings)
        assert subjects == ["Entry", "broken", "foreign-card", "foreign-endpoint"]
        assert len(other_host.requests) == request_count
        assert local.call("vendor-nested.do", {"message": "go"}) == "theirs"
        local.unregister("vendor")
        peer.script[CATALOG_PATH] = JSONResponse({"specVersion": "2.0", "entries": []})
        with pytest.raises(DeputeError, match=r"specVersion='2\.0'"):
            local.register(peer.url + CATALOG_PATH)
