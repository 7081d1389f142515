"""CSRF and DNS rebinding protection for servers that accept anonymous requests."""

import pytest

from depute import Agent
from support.messages import build_send_params
from support.servers import HTTP, serve_agent, serve_network

hosted_agent, remote_agent = Agent("hosted", "In the broker's process."), Agent("remote", "In its own server.")
for agent in (hosted_agent, remote_agent):
    agent.skill(lambda: "done", name="do", description="Does it.", effect="pure")

PUBLIC_URL = "https://agents.example.com"
CROSS_ORIGIN_HEADERS = [
    {"origin": "https://evil.example"},
    {"origin": "http://127.0.0.1:1"},
    {"origin": "null"},
    {"origin": "https://agents.example"},
    {"sec-fetch-site": "cross-site"},
    {"sec-fetch-site": "same-site"},
    {"host": "evil.example:8000", "origin": "http://evil.example:8000", "sec-fetch-site": "same-origin"},
    {"host": "127.0.0.1.evil.example", "x-forwarded-host": "localhost"},
]
ALLOWED_HEADERS = [
    {},
    {"content-type": "application/x-www-form-urlencoded"},  # curl's default
    {"host": "broker:8000"},
    {"host": "[::1]:8000"},
    {"host": "host.docker.internal"},
    {"host": "localhost:8000", "origin": "http://localhost:8000", "sec-fetch-site": "same-origin"},
    {"host": "agents.example.com"},
    {"origin": PUBLIC_URL},
]


@pytest.fixture(scope="module")
def endpoints(tmp_path_factory):
    """A token for each endpoint URL, and the broker's URL."""
    data_directory, standalone_directory = tmp_path_factory.mktemp("data"), tmp_path_factory.mktemp("alone")
    with (
        serve_network([hosted_agent], data_directory, anonymous=True, public_url=PUBLIC_URL) as broker,
        serve_agent(remote_agent, data_directory, broker=broker.url, anonymous=True),
        serve_agent(hosted_agent, standalone_directory, anonymous=True, public_url=PUBLIC_URL) as standalone,
    ):
        gateway_tokens = {f"{broker.url}/agents/{name}": broker.local_token for name in ("hosted", "remote")}
        yield gateway_tokens | {standalone.url: standalone.issue_token("ada")}, broker.url


def collect_statuses(endpoints, headers, *, with_token=False):
    def build_request(method, params):
        return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}

    legacy_params = {"message": {"messageId": "m", "role": "user", "parts": [{"kind": "data", "data": {}}]}}
    statuses = set()
    for url, token in endpoints[0].items():
        legacy_headers = headers | ({"authorization": f"Bearer {token}"} if with_token else {})
        v1_headers = legacy_headers | {"a2a-version": "1.0"}
        responses = [
            HTTP.post(url, json=build_request("SendMessage", build_send_params("do", {})), headers=v1_headers),
            HTTP.post(url, json=build_request("message/send", legacy_params), headers=legacy_headers),
            HTTP.post(f"{url}/message:send", json=build_send_params("do", {}), headers=v1_headers),
            HTTP.get(f"{url}/tasks", headers=v1_headers),
        ]
        if url.startswith(endpoints[1]):
            responses.append(HTTP.post(f"{endpoints[1]}/choose", json={"text": "do it"}, headers=legacy_headers))
        statuses |= {(response.status_code, "error" in response.json()) for response in responses}
    return statuses


@pytest.mark.parametrize("headers", CROSS_ORIGIN_HEADERS, ids=str)
def test_cross_origin_request_requires_token(endpoints, headers):
    assert collect_statuses(endpoints, headers) == {(403, True)}
    assert collect_statuses(endpoints, headers, with_token=True) == {(200, False)}


def test_anonymous_text_plain_body_is_rejected_without_origin(endpoints):
    assert collect_statuses(endpoints, {"content-type": "Text/Plain;charset=UTF-8"}) == {(200, True), (400, True)}


@pytest.mark.parametrize("headers", ALLOWED_HEADERS, ids=str)
def test_non_browser_and_same_origin_requests_need_no_token(endpoints, headers):
    assert collect_statuses(endpoints, headers) == {(200, False)}


def test_gateway_blocks_dns_rebinding_when_only_the_agent_allows_anonymous(tmp_path):
    with serve_network([], tmp_path) as broker, serve_agent(remote_agent, tmp_path, broker=broker.url, anonymous=True):
        url, rebinding_headers = f"{broker.url}/agents/remote", {"host": "evil.example", "a2a-version": "1.0"}
        assert [HTTP.get(f"{url}/{path}", headers=rebinding_headers).status_code for path in ("tasks", "healthz")] == [
            401,
            200,
        ]
