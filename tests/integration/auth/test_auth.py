"""Revocation, key rotation, token exchange and scopes."""

import json
import time
from pathlib import Path
from unittest.mock import patch

import pytest

from depute import Agent, DeputeError, Runtime, TaskFailed
from depute.auth.agent_identity import AgentIdentity
from depute.auth.issuer import Issuer
from depute.auth.keystore import edit_keystore, read_keystore
from depute.auth.signing import (
    ISSUER_AUDIENCE,
    JwtUse,
    create_claims,
    get_agent_audience,
    load_key,
    read_key_id,
    read_unverified_claims,
    sign_jwt,
)
from depute.auth.verifier import Verifier
from depute.protocol.card import CARD_PATH
from depute.protocol.delegation import PERSON_HEADER
from depute.protocol.errors import Unauthenticated
from depute.settings import Settings
from support.agents.durability_agents import wait_until_paused
from support.cli import run_cli
from support.external_agents import run_fake_agent
from support.messages import build_send_params
from support.servers import HTTP, serve_agent, serve_network
from support.waiting import wait_until

front, back = Agent("front", "Delegates."), Agent("back", "Answers.")
BACK_AUDIENCE = get_agent_audience("back")


@back.skill(effect="pure")
async def get_caller(runtime: Runtime) -> list[str | None]:
    """Returns the caller's id and the root user."""
    return [runtime.caller.id, runtime.caller.person]


back.skill(lambda: "secret", name="read_secret", description="Needs a scope.", effect="pure", scopes=["read"])


@front.skill(effect="pure")
async def delegate_to_back(skill: str, runtime: Runtime) -> list[str | None] | str:
    """Delegates to a skill of the back agent."""
    return await runtime.delegate(f"back.{skill}", {})


@front.skill(effect="pure")
async def delegate_after_input(runtime: Runtime) -> list[str | None]:
    """Waits for input, then delegates to the back agent."""
    await runtime.ask_caller("Now?")
    return await runtime.delegate("back.get_caller")


@back.skill(effect="pure")
async def delegate_to_front(runtime: Runtime) -> list[str | None]:
    """Delegates to the front agent."""
    return await runtime.delegate("front.delegate_after_input")


@pytest.fixture(autouse=True)
def _shorten_heartbeat_interval(monkeypatch):
    monkeypatch.setattr("depute.remote.member_directory.HEARTBEAT_SECONDS", 0.1)


def run_keys_command(data_directory, *arguments, input=""):
    return run_cli("keys", *arguments, data=data_directory, input=input).stdout


def accepts_token(server, token, path=""):
    return "result" in server.call_rpc("ListTasks", {}, token=token, path=path)


def call_skill(server, agent, skill, token, /, **arguments):
    """Return the skill's result, or None if the call is rejected or fails."""
    response = server.call_rpc(
        "SendMessage", build_send_params(skill, arguments), path=agent and f"/agents/{agent}", token=token
    )
    for artifact in response.get("result", {}).get("task", {}).get("artifacts", ()):
        return artifact["parts"][0].get("data") or artifact["parts"][0]["text"]
    return None


def exchange_token(data_directory, token):
    """Return the token that the gateway would forward to the back agent."""
    issuer = Issuer(data_directory / "broker")
    return issuer.exchange_token(
        Verifier(issuer, [ISSUER_AUDIENCE], Settings()).verify_authorization(f"Bearer {token}"), BACK_AUDIENCE, 600
    )


@pytest.mark.parametrize("kind", ["token", "person"])
def test_revocation_invalidates_cached_and_exchanged_tokens(tmp_path, kind):
    with (
        serve_network([], tmp_path) as broker,
        serve_agent(back, tmp_path, broker=broker.url) as agent,
        run_fake_agent() as external_agent,
    ):
        assert broker.post({"url": external_agent.url, "name": "external"}, path="/outside").status_code == 200
        token, second_token, bob_token = broker.issue_token("ada"), broker.issue_token("ada"), broker.issue_token("bob")
        exchanged_token = exchange_token(tmp_path, token)
        assert (
            accepts_token(broker, token, "/agents/back")
            and accepts_token(broker, token, "/agents/external")
            and accepts_token(agent, exchanged_token)
        )
        run_keys_command(tmp_path, "revoke", kind, "-" if kind == "token" else "ada", input=f"\ufeff{token}\r\n")
        wait_until(lambda: not accepts_token(agent, exchanged_token))
        assert not any(accepts_token(broker, token, f"/agents/{name}") for name in ("back", "external"))
        agent_token = AgentIdentity(tmp_path, "other").get_token(
            get_agent_audience("external")
        )  # the proxy verifies this token, not the gateway
        assert accepts_token(broker, agent_token, "/agents/external")
        assert accepts_token(broker, second_token, "/agents/back") == (kind == "token")
        assert accepts_token(broker, bob_token, "/agents/back") and accepts_token(
            broker, broker.issue_token("ada"), "/agents/back"
        )
        [published_subject] = read_unverified_claims(HTTP.get(f"{broker.url}/bulletin/back").json()["trust"])["trust"][
            "revoked"
        ]
        assert published_subject.startswith(kind) and published_subject != "person:ada"
        run_keys_command(tmp_path, "revoke", "agent", "other")
        wait_until(lambda: not accepts_token(broker, agent_token, "/agents/external"))
    with serve_agent(back, tmp_path, broker=broker.url, ready=False) as agent:  # the broker is stopped
        assert not accepts_token(agent, exchanged_token) and accepts_token(agent, exchange_token(tmp_path, bob_token))


def test_standalone_agent_supports_revocation_and_key_rotation(tmp_path):
    with serve_agent(back, tmp_path) as agent:
        ada, bob = agent.issue_token("ada"), agent.issue_token("bob")
        assert accepts_token(agent, ada)
        run_keys_command(tmp_path, "revoke", "token", ada)
        wait_until(lambda: not accepts_token(agent, ada))
        old_signatures = HTTP.get(agent.url + CARD_PATH).json()["signatures"]
        run_keys_command(tmp_path, "rotate")
        wait_until(lambda: len(HTTP.get(f"{agent.url}/.well-known/jwks.json").json()["keys"]) == 2)
        assert accepts_token(agent, bob)
        run_keys_command(tmp_path, "retire", read_key_id(bob), "--now")
        wait_until(lambda: not accepts_token(agent, bob))
        assert accepts_token(agent, agent.issue_token("bob"))
        wait_until(lambda: accepts_token(agent, agent.local_token))
        assert HTTP.get(agent.url + CARD_PATH).json()["signatures"][0]["protected"] != old_signatures[0]["protected"]


def test_calls_succeed_during_issuer_key_rotation(tmp_path, monkeypatch):
    def read_trust_cache(name):
        return json.loads((tmp_path / name / "trust.json").read_text())

    def call_until(condition):
        def call_and_check():
            token = broker.issue_token("ada")
            assert call_skill(broker, "front", "delegate_to_back", token, skill="get_caller") == ["agent:front", "ada"]
            return all(condition(name) for name in ("front", "back"))

        wait_until(call_and_check)

    with serve_network([front, back], tmp_path) as broker:
        old = broker.issue_token("bob")
        run_keys_command(tmp_path, "rotate")
        refused = run_cli("keys", "retire", read_key_id(old), data=tmp_path, status=1)
        assert "Agents may still need the key" in refused.stderr
        call_until(lambda name: len(read_trust_cache(name)["trust"]["keys"]) == 2)
        monkeypatch.setattr("depute.auth.keystore.PROPAGATION_SECONDS", 0)  # the new key signs immediately
        call_until(lambda name: read_key_id(*read_trust_cache(name)["certificates"].values()) != read_key_id(old))
        assert accepts_token(broker, old, "/agents/back")
        run_keys_command(tmp_path, "retire", read_key_id(old), "--now")
        call_until(lambda name: len(read_trust_cache(name)["trust"]["keys"]) == 1)
        assert not accepts_token(broker, old, "/agents/back")


def test_task_keeps_its_person_after_key_retirement_until_the_key_is_declared_compromised(tmp_path, connect):
    with serve_network([front, back], tmp_path) as broker:
        ada = connect(broker, token := broker.issue_token("ada"))
        task_id = wait_until_paused(ada.start("back.delegate_to_front")).id
        old_assertion = read_unverified_claims(broker.issue_token("ada", audience=BACK_AUDIENCE))["statement"]
        run_keys_command(tmp_path, "rotate")
        run_keys_command(tmp_path, "retire", read_key_id(token), "--now")
        for name in ("front", "back"):
            wait_until(lambda name=name: f"key:{read_key_id(token)}" in (tmp_path / name / "trust.json").read_text())
    with serve_network([front, back], tmp_path) as broker:
        assert not accepts_token(broker, token)
        handle = connect(broker).attach(task_id)  # another approver
        handle.answer("yes")
        assert handle.wait() == ["agent:front", "ada"]
    run_keys_command(tmp_path, "retire", read_key_id(token), "--compromised")
    authorization = f"Bearer {AgentIdentity(tmp_path, 'front').get_token(BACK_AUDIENCE)}"
    with pytest.raises(Unauthenticated, match="assertions are revoked"):
        Verifier(Issuer(tmp_path / "broker"), [BACK_AUDIENCE], Settings()).verify_authorization(
            authorization, old_assertion
        )


def test_assertion_under_compromised_key_is_renewed_or_rejected(tmp_path, connect):
    with serve_network([front, back], tmp_path) as broker:
        ada = connect(broker, token := broker.issue_token("ada"))
        renewed_id, stale_id = (wait_until_paused(ada.start("back.delegate_to_front")).id for _ in range(2))
        run_keys_command(tmp_path, "rotate")
        run_keys_command(tmp_path, "retire", read_key_id(token), "--now", "--compromised")
        for name in ("front", "back"):
            wait_until(lambda name=name: f"key:{read_key_id(token)}" in (tmp_path / name / "trust.json").read_text())
    with serve_network([front, back], tmp_path) as broker:
        renewed = connect(broker, broker.issue_token("ada")).attach(renewed_id)
        renewed.answer("yes")
        assert renewed.wait() == ["agent:front", "ada"]
        stale = connect(broker).attach(stale_id)  # an approver's token cannot renew ada's assertion
        stale.answer("yes")
        with pytest.raises(TaskFailed, match=r"on-behalf-of assertion .* retired issuer key"):
            stale.wait()


def test_agent_registers_after_missing_two_rotations(tmp_path):
    broker_directory, agent_directory = tmp_path / "home", tmp_path / "away"
    run_keys_command(broker_directory, "issue", "back")
    agent_directory.mkdir()
    (broker_directory / "back").rename(agent_directory / "back")
    for _ in range(2):
        run_keys_command(broker_directory, "rotate")
        run_keys_command(
            broker_directory, "retire", read_keystore(broker_directory / "broker").get_keys(None)[0].id, "--now"
        )
    with serve_network([], broker_directory) as broker, serve_agent(back, agent_directory, broker=broker.url):
        assert call_skill(broker, "back", "get_caller", broker.issue_token("ada")) == ["person:ada", "ada"]


def test_agent_key_rotation_and_agent_revocation(tmp_path):
    with serve_network([front], tmp_path) as broker, serve_agent(back, tmp_path, broker=broker.url) as agent:
        ada, old_key_token = broker.issue_token("ada"), AgentIdentity(tmp_path, "front").get_token(BACK_AUDIENCE)
        run_keys_command(tmp_path, "rotate", "front")
        listed_keys = json.loads(run_keys_command(tmp_path, "list", "--json"))["keys"]
        old, _ = [key["id"] for key in listed_keys if key["agent"] == "front"]
        assert accepts_token(agent, old_key_token)
        run_keys_command(tmp_path, "retire", old, "--now")
        wait_until(lambda: not accepts_token(agent, old_key_token))
        wait_until(lambda: call_skill(broker, "front", "delegate_to_back", ada, skill="get_caller"))

        current_token = AgentIdentity(tmp_path, "front").get_token(BACK_AUDIENCE)
        run_keys_command(tmp_path, "revoke", "agent", "front")
        wait_until(
            lambda: (
                not accepts_token(agent, current_token) and HTTP.get(f"{broker.url}/directory/front").status_code == 404
            )
        )
        run_keys_command(tmp_path, "issue", "front")  # as compose does at every start
        assert not accepts_token(
            agent, AgentIdentity(tmp_path, "front").get_token(BACK_AUDIENCE)
        ) and not accepts_token(broker, ada, "/agents/front")
        assert "revoked agent:front" in run_keys_command(tmp_path, "list")
        run_keys_command(tmp_path, "rotate", "front")
        wait_until(lambda: call_skill(broker, "front", "delegate_to_back", ada, skill="get_caller"))
        assert not accepts_token(agent, current_token)


def test_stale_or_foreign_trust_bundle_is_not_applied(tmp_path):
    issuer = Issuer(tmp_path / "broker")
    identity, token = AgentIdentity(tmp_path, "back"), issuer.issue_token("ada", audience=BACK_AUDIENCE)
    issuer.refresh_keys()
    stale_bundle = issuer.get_trust_bundle("back")
    run_keys_command(tmp_path, "revoke", "person", "ada")
    issuer.refresh_keys()
    identity.apply_trust_bundle(issuer.get_trust_bundle("back"))
    identity = AgentIdentity(tmp_path, "back")
    identity.apply_trust_bundle(stale_bundle)
    with edit_keystore((other_issuer := Issuer(tmp_path / "other_issuer")).directory) as other_keystore:
        other_keystore.rotate_issuer_key()
    other_issuer.refresh_keys()
    with pytest.raises(Unauthenticated, match="not signed by the issuer that enrolled"):
        identity.apply_trust_bundle(other_issuer.get_trust_bundle("back"))
    with pytest.raises(Unauthenticated, match="revoked"):
        Verifier(identity, [BACK_AUDIENCE], Settings()).verify_authorization(f"Bearer {token}")


def test_restored_backup_does_not_reinstate_retired_key(tmp_path):
    issuer = Issuer(tmp_path / "broker")
    identity, certified_by_old_key = (
        AgentIdentity(tmp_path, "back"),
        AgentIdentity(tmp_path, "other").get_token(BACK_AUDIENCE),
    )
    old = issuer.key_id
    run_keys_command(tmp_path, "rotate")
    backup = (keystore_path := tmp_path / "broker/issuer.json").read_bytes()
    run_keys_command(tmp_path, "retire", old, "--now")
    issuer.refresh_keys()
    identity.apply_trust_bundle(issuer.get_trust_bundle("back"))
    keystore_path.write_bytes(backup)
    run_keys_command(tmp_path, "revoke", "person", "ada")
    with patch("depute.auth.keystore.PROPAGATION_SECONDS", 0):
        issuer.refresh_keys()
    identity.apply_trust_bundle(issuer.get_trust_bundle("back"))
    assert identity.trust_state.version == issuer.keystore.version
    with pytest.raises(Unauthenticated, match="retired"):
        Verifier(identity, [BACK_AUDIENCE], Settings()).verify_authorization(f"Bearer {certified_by_old_key}")


def test_unreadable_key_file_is_reloaded_once_readable(tmp_path):
    issuer = Issuer(tmp_path / "broker")
    identity, token = AgentIdentity(tmp_path, "back"), issuer.issue_token("ada")
    issuer.refresh_keys()
    identity.refresh_keys()
    old = identity.key_revision
    run_keys_command(tmp_path, "revoke", "person", "ada")
    run_keys_command(tmp_path, "rotate", "back")
    for key_holder in issuer, identity:  # as after `sudo depute keys ...`, until the files' owner is corrected
        with patch.object(Path, "open", side_effect=PermissionError(13, "Denied")), pytest.raises(DeputeError):
            key_holder.refresh_keys()
        key_holder.refresh_keys()
    assert identity.key_revision != old
    with pytest.raises(Unauthenticated, match="revoked"):
        Verifier(issuer, [ISSUER_AUDIENCE], Settings()).verify_authorization(f"Bearer {token}")


@pytest.mark.system
def test_broker_replicas_share_keystore_changes(tmp_path, postgres):
    url = postgres.create_database()
    with (
        serve_network([], tmp_path / "one", database=url) as first_replica,
        serve_network([back], tmp_path / "two", database=url) as second_replica,
    ):
        tokens = [first_replica.issue_token(name) for name in ("ada", "bob", "cy")]
        assert all(accepts_token(second_replica, token, "/agents/back") for token in tokens)
        run_keys_command(first_replica.data, "revoke", "person", "ada")
        run_keys_command(second_replica.data, "revoke", "person", "bob")
        run_keys_command(first_replica.data, "rotate")
        wait_until(
            lambda: read_keystore(first_replica.data / "broker") == read_keystore(second_replica.data / "broker")
        )
        wait_until(
            lambda: [accepts_token(second_replica, token, "/agents/back") for token in tokens] == [False, False, True]
        )
        run_keys_command(second_replica.data, "retire", read_key_id(tokens[2]), "--now")
        wait_until(lambda: first_replica.post({}, path="/choose", token=tokens[2]).status_code == 401)
        wait_until(lambda: accepts_token(second_replica, first_replica.issue_token("cy"), "/agents/back"))


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    data_directory = tmp_path_factory.mktemp("data")
    with (
        serve_network([front], data_directory, anonymous=True) as broker,
        serve_agent(back, data_directory, broker=broker.url, anonymous=True) as agent,
    ):
        yield broker, agent


def test_exchanged_token_keeps_expiry_and_has_one_audience(network):
    broker, agent = network
    original = broker.issue_token("ada", lifetime=60, approver=True)
    exchanged_token = exchange_token(broker.data, original)
    assert read_unverified_claims(exchanged_token)["exp"] == read_unverified_claims(original)["exp"]
    assert accepts_token(agent, exchanged_token) and not accepts_token(broker, exchanged_token, "/agents/front")
    assert broker.post({}, path="/choose", token=exchanged_token).status_code == 401


def test_agent_cannot_forge_permissions_or_assertion(network):
    broker, agent = network
    valid_token = AgentIdentity(broker.data, "other").get_token(BACK_AUDIENCE)
    agent_key = load_key(json.loads((broker.data / "other" / "membership.json").read_text())["key"])
    claims = create_claims(JwtUse.TOKEN, "ada", 60)
    claims.aud, claims.approver, claims.scopes = BACK_AUDIENCE, True, ["read"]
    assert not accepts_token(agent, sign_jwt(claims, agent_key))
    claims.certificate = read_unverified_claims(valid_token)["certificate"]
    inflated_token = sign_jwt(claims, agent_key)
    assert call_skill(agent, "", "get_caller", broker.issue_token("ada", audience=BACK_AUDIENCE))
    assert agent.call_rpc("ListTasks", {}, token=inflated_token)["result"]["tasks"] == []
    assert call_skill(agent, "", "get_caller", inflated_token) == ["agent:other", None] and not call_skill(
        agent, "", "read_secret", inflated_token
    )

    valid_assertion = read_unverified_claims(broker.issue_token("ada", audience=BACK_AUDIENCE))["statement"]
    assert read_unverified_claims(valid_assertion)["exp"] > time.time() + 399 * 86400
    issuer_key = load_key(read_keystore(broker.data / "broker").get_signing_key().jwk)
    for assertion, expected_status in {
        valid_assertion: 200,
        "": 401,
        "not-a-jwt": 401,
        sign_jwt(create_claims(JwtUse.ASSERTION, "ada", 60), agent_key): 401,
        sign_jwt(create_claims(JwtUse.ASSERTION, "ada", -1), issuer_key): 401,
    }.items():
        assert agent.post({}, token=valid_token, headers={PERSON_HEADER: assertion}).status_code == expected_status
    assert not accepts_token(agent, valid_assertion)
    assert HTTP.post(agent.url, json={}, headers={PERSON_HEADER: valid_assertion}).status_code == 401  # not anonymous


def test_user_name_cannot_impersonate_agent_or_anonymous_caller(network):
    broker, agent = network
    anonymous_options = {"token": "-", "headers": {"authorization": ""}}
    task = agent.call_rpc("SendMessage", build_send_params("get_caller", {}), **anonymous_options)["result"]["task"]
    assert "result" in agent.call_rpc("GetTask", {"id": task["id"]}, **anonymous_options)
    for name in ("anonymous", "anonymous:anonymous"):
        assert "error" in agent.call_rpc(
            "GetTask", {"id": task["id"]}, token=broker.issue_token(name, audience=BACK_AUDIENCE)
        )
    registration = {"address": agent.url, "card": back.card().to_dict()}
    for token in (
        broker.issue_token("back"),
        broker.issue_token("agent:back"),
        AgentIdentity(broker.data, "other").get_token(ISSUER_AUDIENCE),
    ):
        headers = {"authorization": f"Bearer {token}"}
        assert HTTP.put(f"{broker.url}/directory/back", json=registration, headers=headers).status_code == 403


def test_scopes_are_checked_against_direct_caller(network):
    broker, _ = network
    unscoped_token, scoped_token = broker.issue_token("ada"), broker.issue_token("ada", scopes=["read"])
    skills = HTTP.get(f"{broker.url}/agents/back{CARD_PATH}").json()["skills"]
    assert skills[1]["securityRequirements"] == [{"schemes": {"bearer": {"list": ["read"]}}}]
    assert [call_skill(broker, "back", "read_secret", token) for token in (unscoped_token, scoped_token)] == [
        None,
        "secret",
    ]
    assert not call_skill(broker, "front", "delegate_to_back", scoped_token, skill="read_secret")
    run_keys_command(broker.data, "issue", "front", "--scope", "read")
    wait_until(lambda: call_skill(broker, "front", "delegate_to_back", unscoped_token, skill="read_secret") == "secret")
