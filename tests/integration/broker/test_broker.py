"""The directory and the gateway, with agents that run in servers separate from the broker."""

import asyncio
from contextlib import ExitStack

import pytest

from depute import Agent, Runtime, SyncNetwork, TaskFailed
from depute.auth.agent_identity import AgentIdentity
from depute.auth.signing import ISSUER_AUDIENCE, get_agent_audience
from depute.errors import SetupError
from depute.protocol.errors import Unavailable
from depute.transport.limits import Limits
from support.messages import build_send_params
from support.ports import reserve_port
from support.servers import HTTP, serve_agent, serve_network
from support.waiting import wait_until

maths, boss = Agent("maths", "Calculates."), Agent("boss", "Delegates.")


@maths.skill(effect="pure")
async def square(number: int) -> int:
    """Use to square a whole number."""
    return number * number


@maths.skill(effect="pure")
async def forever(runtime: Runtime) -> None:
    """Never ends."""
    runtime.write("begun")
    await asyncio.Event().wait()


@boss.skill(effect="pure")
async def work(runtime: Runtime) -> int:
    """Has it done."""
    return await runtime.delegate(await runtime.choose("square a number"), {"number": 3})


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    data_directory = tmp_path_factory.mktemp("data")
    with serve_network([], data_directory) as broker, serve_agent(maths, data_directory, broker=broker.url) as agent:
        yield broker, agent


def test_gateway_forwards_stream_events_without_buffering(servers):
    with SyncNetwork(data=servers[0].data) as network:
        handle = network.start("maths.forever")
        assert any(update.text == "begun" for update in handle.stream())
        assert handle.cancel().status.state.label == "canceled"


def test_cards_are_public_and_use_gateway_url(servers):
    broker, agent = servers
    card = HTTP.get(f"{broker.url}/agents/maths/.well-known/agent-card.json").json()
    assert card["supportedInterfaces"][0]["url"] == f"{broker.url}/agents/maths"
    assert agent.url not in HTTP.get(f"{broker.url}/directory").text
    assert "Did you mean maths" in broker.post({}, path="/agents/math").json()["error"]["message"]


def test_token_is_valid_only_for_its_audience(servers):
    broker, agent = servers
    body = {"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": build_send_params("square", {"number": 2})}
    other_identity = AgentIdentity(broker.data, "other")
    assert agent.post(body, token=broker.local_token).status_code == 401
    assert agent.post(body, token=other_identity.get_token(get_agent_audience("boss"))).status_code == 401
    assert (
        broker.post(body, path="/agents/maths", token=broker.issue_token("ada", audience="agent:maths")).status_code
        == 401
    )
    assert "result" in agent.post(body, token=other_identity.get_token(get_agent_audience("maths"))).json()


def test_registration_requires_the_agents_own_token(servers):
    broker, _ = servers
    registration = {"address": "http://127.0.0.1:9", "card": maths.card().to_dict()}
    for token in (broker.local_token, AgentIdentity(broker.data, "other").get_token(ISSUER_AUDIENCE)):
        headers = {"authorization": f"Bearer {token}"}
        assert HTTP.put(f"{broker.url}/directory/maths", json=registration, headers=headers).status_code == 403


def test_missing_agent_key_error_names_the_issue_command(servers, tmp_path):
    with (
        pytest.raises(SetupError, match="depute keys issue maths"),
        serve_agent(maths, tmp_path, broker=servers[0].url),
    ):
        pass


def test_directory_tracks_liveness_and_survives_broker_restart(tmp_path):
    with serve_network([], tmp_path) as broker, SyncNetwork(data=tmp_path, limits=Limits(patience=0)) as network:
        with serve_agent(maths, tmp_path, broker=broker.url):
            assert network.choose("square a number").name == "maths.square"
        assert [(entry.name, entry.up) for entry in network.agents()] == [("maths", False)]
        assert network.rank("square a number") == []
        with pytest.raises(Unavailable, match="maths is not running"):
            network.call("maths.square", {"number": 2})
    with serve_network([], tmp_path), SyncNetwork(data=tmp_path) as network:
        assert [card.name for card in network.cards()] == ["maths"]


def test_delegation_uses_cached_directory_during_broker_outage(tmp_path):
    with ExitStack() as stack:
        with serve_network([], tmp_path, reserve_port()) as broker:
            stack.enter_context(serve_agent(maths, tmp_path, broker=broker.url))
            with serve_agent(boss, tmp_path, broker=broker.url):
                token = broker.issue_token("ada", audience=get_agent_audience("boss"))
                assert "maths" in wait_until((tmp_path / "boss/directory.json").read_text)
        restarted_agent = stack.enter_context(serve_agent(boss, tmp_path, broker=broker.url, ready=False))
        with SyncNetwork(restarted_agent.url, token=token) as network:
            assert network.call("boss.work") == 9


@pytest.mark.parametrize("cached_skills", [(), ("first", "second")], ids=["no match", "uncertain match"])
def test_stale_directory_cache_reports_connection_error_instead_of_no_choice(tmp_path, cached_skills):
    geometry = Agent("geometry", "Calculates.")
    for name in cached_skills:
        geometry.skill(lambda: 9, name=name, description="Use to square a number.", effect="pure")
    with ExitStack() as stack:
        with serve_network([], tmp_path, reserve_port()) as broker:
            if cached_skills:
                stack.enter_context(serve_agent(geometry, tmp_path, broker=broker.url))
            with serve_agent(boss, tmp_path, broker=broker.url):
                token = broker.issue_token("ada", audience=get_agent_audience("boss"))
                if cached_skills:
                    wait_until(lambda: "geometry" in (tmp_path / "boss/directory.json").read_text())
            stack.enter_context(serve_agent(maths, tmp_path, broker=broker.url))
        restarted_agent = stack.enter_context(
            serve_agent(boss, tmp_path, broker=broker.url, ready=False, patience=0.01)
        )
        # The error is transient: a longer retry timeout would keep retrying it.
        with (
            SyncNetwork(restarted_agent.url, token=token) as network,
            pytest.raises(TaskFailed, match="Cannot connect"),
        ):
            network.call("boss.work")
