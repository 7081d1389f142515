"""Registering external agents: names, credentials, cards and restarts."""

import asyncio
import base64
import json
import logging
from contextlib import contextmanager

import pytest
from starlette.responses import JSONResponse, Response

from depute import (
    Agent,
    DeputeError,
    Limits,
    NeedsPerson,
    NoChoice,
    OutcomeUnknown,
    SyncNetwork,
    TaskFailed,
    UnknownSkill,
)
from depute.auth.card_signature import sign_card, verify_card
from depute.auth.signing import generate_key, get_public_jwk, load_key
from depute.errors import SetupError
from depute.protocol.delegation import get_task_info
from depute.protocol.errors import Forbidden
from support.cli import run_cli
from support.external_agents import (
    build_artifact_update,
    build_error_response,
    build_status_update,
    build_task,
    run_fake_agent,
)
from support.fixtures import create_network_fixture
from support.messages import build_send_params
from support.ports import reserve_port
from support.processes import run_server_process
from support.servers import HTTP, serve_agent, serve_network
from support.waiting import wait_until

pytestmark = pytest.mark.both_stores

CARD_PATH = "/.well-known/agent-card.json"
SECRET = "s3cret/value+1"
MESSAGE_ARGUMENTS = {"message": "go"}


def create_member_agent(name):
    agent = Agent(name, "One of ours.")
    agent.skill(lambda: "ours", name="do", description="Says whose it is.", effect="pure")
    return agent


server = create_network_fixture([create_member_agent("ledger")], card_refresh=0.2, patience=0.5)


@pytest.fixture
def network(server):
    with SyncNetwork(data=server.data) as network:
        yield network
        for entry in network.agents():
            if entry.is_external:
                network.unregister(entry.name)


@contextmanager
def run_completing_agent(**card):
    with run_fake_agent(**card) as peer:
        peer.script["SendMessage"] = {"task": build_task("COMPLETED", "theirs")}
        yield peer


def run_depute(server, *arguments, **options):
    return run_cli(*arguments, data=server.data, status=None, **options)


def get_directory_entries(network):
    return {entry.name: entry for entry in network.agents()}


def test_external_agent_is_registered_called_and_unregistered(server, network):
    skills = [{"id": "book.flight", "name": "Book a flight", "description": "Books flights."}]
    with run_completing_agent(name="Voyages Été", skills=skills) as peer:
        assert run_depute(server, "register", peer.url).stdout == "voyages-ete\n"
        assert network.rank("book a flight")[0].name == "voyages-ete.book_flight"
        with pytest.raises(NoChoice):
            network.choose("book a flight")
        assert [network.call("voyages-ete.book_flight", MESSAGE_ARGUMENTS, key="k") for _ in range(2)] == ["theirs"] * 2
        [sent_request] = peer.get_requests("SendMessage")
        message = json.loads(sent_request.state.body)["params"]["message"]
        assert (message["parts"], message["metadata"]) == ([{"text": "go"}], {"skillId": "book.flight"})
        assert not {"authorization", "depute-person"} & set(sent_request.headers)
        assert run_depute(server, "unregister", "voyages-ete").returncode == 0
    assert "voyages-ete" not in get_directory_entries(network)
    with pytest.raises(UnknownSkill):
        network.tool("voyages-ete.book_flight")


@pytest.mark.parametrize("text", ['{"amount": 3}', 'Explain {"message": "Not found"}', "Message: go"])
def test_text_message_is_forwarded_verbatim_and_gets_text_fallback(server, network, text):
    artifacts = [{"artifactId": "a", "parts": [{"data": {"n": 1}}]}]
    with run_fake_agent() as peer:
        peer.script["SendMessage"] = {"task": build_task("COMPLETED") | {"artifacts": artifacts}}
        path = f"/agents/{network.register(peer.url).name}"
        response = server.call_rpc("SendMessage", build_send_params("do", None, parts=[{"text": text}]), path=path)
        data, text_fallback = response["result"]["task"]["artifacts"][0]["parts"]
        assert data["data"] == json.loads(text_fallback["text"]) == {"n": 1}
        assert json.loads(peer.get_requests("SendMessage")[0].state.body)["params"]["message"]["parts"] == [
            {"text": text}
        ]


def test_register_and_unregister_require_approver(server, network):
    with run_completing_agent() as peer, SyncNetwork(server.url, token=server.issue_token("ada")) as ada:
        with pytest.raises(Forbidden):
            ada.register(peer.url)
        assert peer.requests == []
        with pytest.raises(Forbidden):
            ada.unregister(network.register(peer.url).name)
    with pytest.raises(DeputeError, match="own agents"):
        network.unregister("ledger")


def test_card_file_registers_agent_without_well_known_path(server, network, tmp_path):
    typed_skill = {
        "id": "do",
        "inputSchema": {"properties": {"n": {"type": "integer"}}},
        "inputModes": ["application/json"],
    }
    with run_completing_agent(
        skills=[typed_skill, {"id": "odd", "inputSchema": {"properties": {"n": {"type": "whole"}}}}]
    ) as peer:
        del peer.script[CARD_PATH]
        (tmp_path / "card.json").write_text(json.dumps(peer.card))
        assert "has no card" in run_depute(server, "register", peer.url).stderr
        run_depute(server, "register", tmp_path / "card.json")
        with pytest.raises(DeputeError, match="Bad arguments"):
            network.call("peer.do", {"n": "x"})
        assert network.call("peer.do", {"n": 3}) == network.call("peer.odd", {"n": 3}) == "theirs"
        parts = [
            json.loads(request.state.body)["params"]["message"]["parts"] for request in peer.get_requests("SendMessage")
        ]
        assert parts == [[{"data": {"n": 3}, "mediaType": "application/json"}], [{"text": '{"n":3}'}]]
    wait_until(lambda: not get_directory_entries(network)["peer"].up)
    with pytest.raises(TaskFailed, match=r"did not carry out.*Cannot connect"):
        network.call("peer.do", {"n": 3})


def test_name_conflicts_get_suffix_and_member_agents_take_precedence(server, network):
    with (
        run_completing_agent(name="Ledger") as first,
        run_completing_agent(name="ledger") as second,
        run_completing_agent(name="late") as third,
    ):
        names = [network.register(peer.url).name for peer in (first, second, first, third)]
        assert names == ["ledger-2", "ledger-3", "ledger-2", "late"]
        for conflicting_name in ("ledger", "ledger-3", "broker"):
            with pytest.raises(DeputeError, match="is taken"):
                network.register(first.url, name=conflicting_name)
        assert network.call("late.do", MESSAGE_ARGUMENTS) == "theirs"
        with serve_agent(create_member_agent("late"), server.data, broker=server.url):
            network.agents()
            assert (network.call("late.do"), network.call("late-2.do", MESSAGE_ARGUMENTS)) == ("ours", "theirs")


def test_external_agent_keeps_name_while_it_has_open_tasks(tmp_path, caplog):
    with run_fake_agent(name="tailor") as peer:
        question = build_task("INPUT_REQUIRED", text="which size?")
        peer.script |= {"SendMessage": {"task": question}, "GetTask": question}
        with serve_network([], tmp_path), SyncNetwork(data=tmp_path) as network:
            network.register(peer.url)
            with pytest.raises(NeedsPerson) as raised:
                network.call("tailor.do", MESSAGE_ARGUMENTS)
        task_id = raised.value.task.id
        with (
            pytest.raises(SetupError, match=f"without your agent tailor.*{task_id}"),
            serve_network([create_member_agent("tailor")], tmp_path),
        ):
            pass
        with (
            serve_network([], tmp_path) as server,
            SyncNetwork(data=tmp_path) as network,
            serve_agent(create_member_agent("tailor"), tmp_path, ready=False, broker=server.url),
        ):
            wait_until(lambda: any("cannot join" in line and task_id in line for line in caplog.messages))
            peer.script["SendMessage"] = {"task": build_task("COMPLETED", "large it is")}
            network.attach(task_id).answer("large")
            wait_until(
                lambda: (
                    {name: bool(entry.is_external) for name, entry in get_directory_entries(network).items()}
                    == {"tailor": False, "tailor-2": True}
                )
            )
            assert network.call("tailor.do") == "ours"
        assert len(peer.get_requests("SendMessage")) == 2


async def test_first_call_racing_with_unregister_is_not_lost(server):
    async def await_after_delay(seconds, awaitable):
        await asyncio.sleep(seconds)
        return await awaitable

    with run_fake_agent(name="tailor") as peer:
        question = build_task("INPUT_REQUIRED", text="which size?")
        peer.script |= {"SendMessage": {"task": question}, "GetTask": question, "CancelTask": build_task("CANCELED")}
        async with server.create_network(limits=Limits(patience=0)) as network:
            for step in range(12):  # each iteration delays the call by another 0.5 ms
                name = (await network.register(peer.url, name=f"tailor{step}")).name
                started, unregister_error = await asyncio.gather(
                    await_after_delay(step / 2000, network.start(f"{name}.do", MESSAGE_ARGUMENTS)),
                    network.unregister(name),
                    return_exceptions=True,
                )
                if unregister_error:
                    assert started.id in str(unregister_error)
                    await started.cancel()
                    await network.unregister(name)
                else:
                    assert isinstance(started, DeputeError)


def test_directory_clears_never_called_after_first_call(network):
    with run_completing_agent() as peer:
        name = network.register(peer.url).name
        assert get_directory_entries(network)[name].never_called
        network.call(f"{name}.do", MESSAGE_ARGUMENTS)
        assert not get_directory_entries(network)[name].never_called


def test_approval_requirement_blocks_call_until_approved(network):
    with run_completing_agent() as peer:
        handle = network.start(f"{network.register(peer.url, gate=True).name}.do", MESSAGE_ARGUMENTS)
        with pytest.raises(NeedsPerson):
            handle.wait()
        with pytest.raises(DeputeError, match=handle.id):
            network.unregister("peer")
        assert peer.get_requests("SendMessage") == []
        handle.approve()
        assert handle.wait() == "theirs"


def test_skill_selected_by_ranking_needs_approval_but_call_by_name_does_not(network):
    with run_completing_agent() as peer:
        name = network.register(peer.url).name
        [match] = [candidate for candidate in network.rank("do", limit=100) if candidate.agent == name]
        with pytest.raises(NeedsPerson, match="a ranking picked it") as raised:
            network.call(match, MESSAGE_ARGUMENTS)
        assert peer.get_requests("SendMessage") == []
        network.attach(raised.value.task.id).cancel()
        handle = network.start(match.name, MESSAGE_ARGUMENTS)
        assert (handle.wait(), get_task_info(handle.task).taint_labels) == ("theirs", ["untrusted"])


def build_api_key_scheme(location, name):
    return {"securitySchemes": {"key": {"type": "apiKey", "in": location, "name": name}}}


@pytest.mark.parametrize(
    ("options", "card", "extract_credential"),
    [
        (["--bearer", "env:KEY"], {}, lambda request: request.headers["authorization"].removeprefix("Bearer ")),
        (["--api-key", "@-"], build_api_key_scheme("header", "X-Key"), lambda request: request.headers["x-key"]),
        (["--api-key", SECRET], build_api_key_scheme("query", "key"), lambda request: request.query_params["key"]),
        (["--api-key", SECRET, "--api-key-header", "Own"], {}, lambda request: request.headers["own"]),
    ],
)
def test_credential_is_sent_to_agent_and_redacted_elsewhere(server, network, caplog, options, card, extract_credential):
    caplog.set_level(logging.DEBUG, "depute")
    with run_fake_agent(**card) as peer:
        peer.script["SendMessage"] = lambda request: build_error_response(
            -32602, f"{extract_credential(request)} is no good at {request.url}"
        )
        process = run_depute(server, "register", peer.url, *options, env={"KEY": SECRET}, input=f"{SECRET}\r\n")
        with pytest.raises(TaskFailed, match=r"\[redacted\] is no good") as raised:
            network.call("peer.do", MESSAGE_ARGUMENTS)
        assert extract_credential(peer.get_requests("SendMessage")[0]) == SECRET
    outputs = [
        process.stdout,
        process.stderr,
        caplog.text,
        raised.value.task.to_json().decode(),
        HTTP.get(f"{server.url}/directory").text,
    ]
    assert "s3cret" not in "".join(outputs)
    assert not [path for path in server.data.rglob("*") if path.is_file() and b"s3cret" in path.read_bytes()]
    assert (server.data / "broker").stat().st_mode & 0o077 == 0


def test_protected_card_is_fetched_with_credentials(network):
    with run_completing_agent() as peer:
        peer.script[CARD_PATH] = lambda request: JSONResponse(peer.card, 200 if "x-key" in request.headers else 403)
        with pytest.raises(DeputeError, match=r"403.*needs credentials"):
            network.register(peer.url)
        assert network.register(peer.url, api_key=SECRET, api_key_header="X-Key").skills == ["do"]


def test_cross_origin_credentials_require_allow_origin(network):
    with run_completing_agent() as first, run_completing_agent() as second:
        first.card = second.card
        credentials = {"bearer": SECRET, "api_key": SECRET, "api_key_query": "key"}
        assert f"--allow-origin {second.url}" in network.register(first.url, **credentials).warnings[0]
        network.call("peer.do", MESSAGE_ARGUMENTS)
        assert network.register(first.url, **credentials, allow_origins=[second.url]).warnings == []
        network.call("peer.do", MESSAGE_ARGUMENTS)
        assert [("authorization" in request.headers, "key" in request.query_params) for request in second.requests] == [
            (False, False),
            (True, True),
        ]


def test_oauth_token_is_cached_and_refreshed(network):
    with run_completing_agent() as peer, run_fake_agent() as issuer:
        flows = {"clientCredentials": {"tokenUrl": f"{issuer.url}/token"}}
        peer.card["securitySchemes"] = {"oauth": {"type": "oauth2", "flows": flows}}
        client = {"client_id": "me", "client_secret": "hush-hush", "oauth_scopes": ["a", "b"]}
        with pytest.raises(DeputeError, match="Confirm that with --token-url"):
            network.register(peer.card, **client)
        assert issuer.requests == []
        client["token_url"] = f"{issuer.url}/token"
        issuer.script["/token"] = JSONResponse({"error": "invalid_client"}, 401)
        with pytest.raises(DeputeError, match="invalid_client"):
            network.register(peer.card, **client)

        lifetime_seconds, revoked = 3600, set()
        issuer.script["/token"] = lambda _: JSONResponse(
            {"access_token": f"t{len(issuer.requests)}", "expires_in": lifetime_seconds}
        )
        peer.script["SendMessage"] = lambda request: (
            Response(status_code=401)
            if request.headers["authorization"] in revoked
            else {"task": build_task("COMPLETED")}
        )

        def call_and_get_token():
            network.call("peer.do", MESSAGE_ARGUMENTS)
            return peer.get_requests("SendMessage")[-1].headers["authorization"]

        network.register(peer.card, **client)
        cached = call_and_get_token()
        assert call_and_get_token() == cached
        lifetime_seconds = 0
        revoked.add(cached)
        assert len({cached, call_and_get_token(), call_and_get_token()}) == 3
        grant = issuer.requests[-1]
        assert grant.state.body == b"grant_type=client_credentials&scope=a+b"
        assert base64.b64decode(grant.headers["authorization"].split()[1]) == b"me:hush-hush"


def test_card_is_refreshed_with_etag(network):
    with run_completing_agent() as peer:

        def card(request):
            etag = f'"{len(peer.card["skills"])}"'
            is_unmodified = request.headers.get("if-none-match") == etag
            return Response(status_code=304) if is_unmodified else JSONResponse(peer.card, headers={"etag": etag})

        peer.script[CARD_PATH] = card
        network.call(f"{network.register(peer.url).name}.do", MESSAGE_ARGUMENTS)
        wait_until(lambda: peer.get_requests(CARD_PATH)[-1].headers.get("if-none-match") == '"1"')
        peer.card["skills"].append({"id": "more"})
        wait_until(lambda: len(get_directory_entries(network)["peer"].card.skills) == 2)
        assert network.call("peer.more", MESSAGE_ARGUMENTS) == "theirs"
        for response, is_up in ((503, False), (404, True)):
            peer.script[CARD_PATH] = Response(status_code=response)
            wait_until(lambda is_up=is_up: get_directory_entries(network)["peer"].up == is_up)
        assert network.call("peer.more", MESSAGE_ARGUMENTS) == "theirs"


def test_pinned_key_is_verified_on_every_card_fetch(server, network, tmp_path, caplog):
    key = generate_key()
    (tmp_path / "key.json").write_text(json.dumps(get_public_jwk(key)))
    with run_completing_agent() as peer:
        rejected_process = run_depute(server, "register", peer.url, "--signing-key", tmp_path / "key.json")
        assert "not signed" in rejected_process.stderr
        peer.card = sign_card(peer.card, load_key(key))
        assert run_depute(server, "register", peer.url, "--signing-key", tmp_path / "key.json").returncode == 0
        peer.card = peer.card | {"description": "Changed."}
        wait_until(lambda: "was changed after it was signed" in caplog.text)
    published = HTTP.get(f"{server.url}/agents/peer{CARD_PATH}").json()
    assert published["description"] == "A peer."
    verify_card(published, HTTP.get(f"{server.url}/.well-known/jwks.json").json())


def test_tasks_resume_after_broker_crash_without_resending(tmp_path):
    port, streaming_card = reserve_port(), {"capabilities": {"streaming": True}}
    with (
        run_fake_agent(**streaming_card) as working_peer,
        run_fake_agent(**streaming_card) as unresponsive_peer,
        run_fake_agent() as paused_peer,
        run_fake_agent() as unused_peer,
    ):
        working_peer.script["SendStreamingMessage"] = [
            build_artifact_update("a", False),
            build_status_update("WORKING", "begun"),
            1000,
        ]
        unresponsive_peer.script["SendStreamingMessage"] = [1000]
        question = build_task("INPUT_REQUIRED", text="which size?")
        paused_peer.script |= {"SendMessage": {"task": question}, "GetTask": question}
        with run_server_process("broker", "--data", tmp_path, port=port), SyncNetwork(data=tmp_path) as network:
            names = [
                network.register(peer.url, bearer=SECRET).name
                for peer in (working_peer, unresponsive_peer, paused_peer, unused_peer)
            ]
            handles = [network.start(f"{name}.do", MESSAGE_ARGUMENTS) for name in names[:3]]
            assert any(update.text == "begun" for update in handles[0].stream())
            assert any(update.text == "which size?" for update in handles[2].stream())
            wait_until(lambda: unresponsive_peer.get_requests("SendStreamingMessage"))
            ids = [handle.id for handle in handles]
        working_peer.script["GetTask"] = build_task("COMPLETED", "abc")
        paused_peer.script["SendMessage"] = {"task": build_task("COMPLETED", "large it is")}
        with run_server_process("broker", "--data", tmp_path, port=port), SyncNetwork(data=tmp_path) as network:
            assert network.attach(ids[0]).wait() == "abc"
            with pytest.raises(OutcomeUnknown, match="Outcome unknown"):
                network.attach(ids[1]).wait()
            assert run_cli("answer", ids[2], "large", data=tmp_path).stdout == "large it is\n"
            assert len(network.tasks()[0]) == 3
        assert [len(peer.get_requests("SendStreamingMessage")) for peer in (working_peer, unresponsive_peer)] == [1, 1]
        assert working_peer.get_requests("GetTask")[0].headers["authorization"] == f"Bearer {SECRET}"
        assert not (tmp_path / "broker/outside" / names[3] / "tasks.db").exists()
