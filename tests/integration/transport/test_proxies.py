"""Outbound requests with HTTP_PROXY, HTTPS_PROXY and NO_PROXY set."""

import asyncio
import base64
import json
import os
import socket
import traceback
from contextlib import aclosing
from ipaddress import ip_address

import httpx
import pytest
import trustme

from depute import Agent, Limits, Network, Runtime
from depute.errors import DeputeError, SetupError, Unreachable
from depute.integrations.mcp.connection import McpConnection, open_http_transport
from depute.protocol.card import GRPC, AgentInterface
from depute.protocol.errors import InvalidParams
from depute.storage.blobs.object_store import open_blob_store
from depute.transport.grpc import GrpcBinding
from depute.transport.http import HttpClient
from depute.transport.outbound import create_httpx_client, get_user_agent
from depute.transport.proxies import ProxyScope, select_proxy
from depute.transport.ssrf import SsrfPolicy
from support.forward_proxy import run_forward_proxy
from support.header_echo import serve_header_echo
from support.messages import build_send_params
from support.ports import reserve_port
from support.servers import serve_agent, serve_network

DOCUMENTATION_ADDRESS = "203.0.113.7"
DNS_RECORDS = {"hook.example": DOCUMENTATION_ADDRESS, "inner.example": "127.0.0.1"}

adder, front = Agent("adder", "Adds."), Agent("front", "Delegates.")


@adder.skill(effect="pure")
async def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


@front.skill(effect="pure")
async def double(number: int, runtime: Runtime) -> int:
    """Doubles a number."""
    return await runtime.delegate("adder.add", {"a": number, "b": number})


@pytest.fixture(autouse=True)
def _isolate_network(monkeypatch):
    """Remove the proxy variables, resolve names from `DNS_RECORDS`, and allow only connections to loopback."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    getaddrinfo, connect = socket.getaddrinfo, socket.socket.connect

    def resolve_host(host, port, *_, **__):
        name = host.decode() if isinstance(host, bytes) else host
        return getaddrinfo(DNS_RECORDS.get(name, name), port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)

    def connect_to_loopback(self, address):
        assert self.family == socket.AF_UNIX or ip_address(address[0]).is_loopback
        return connect(self, address)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_host)
    monkeypatch.setattr(socket.socket, "connect", connect_to_loopback)


@pytest.fixture
def proxy(monkeypatch):
    with run_forward_proxy() as proxy:
        for name in ("HTTP_PROXY", "HTTPS_PROXY"):
            monkeypatch.setenv(name, proxy.url.replace("//", "//ada:p%40ssword@"))
        yield proxy


@pytest.fixture
async def http():
    yield (http := HttpClient(Limits()))
    await http.close()


def list_request_lines(proxy):
    return [head.partition(" HTTP/")[0] for head in proxy.heads]


def assert_identified(head):
    assert f"user-agent: {get_user_agent()}" in head.lower()
    assert f"Basic {base64.b64encode(b'ada:p@ssword').decode()}" in head


@pytest.mark.parametrize(
    ("no_proxy", "url", "is_direct"),
    [
        ("", "http://a.example", False),
        ("*", "http://a.example", True),
        ("b.example, A.example", "http://a.example", True),
        ("a.example", "http://sub.a.example.", True),
        (".a.example", "http://a.example", True),
        ("*.a.example", "http://sub.a.example", True),
        ("a.example", "http://nota.example", False),
        ("a.example:80", "http://a.example", True),
        ("a.example:81", "http://a.example", False),
        ("https://a.example", "http://a.example", False),
        ("10.0.0.0/8", "http://10.1.2.3", True),
        ("10.0.0.0/8,2.3", "http://11.1.2.3", False),
        ("fd00::/8", "http://[fd00::1]", True),
        ("[fd00::1]:81", "http://[fd00::1]:81", True),
        ("", "http://localhost:8000", True),
        ("", "http://127.0.0.1:8000", True),
    ],
)
def test_no_proxy_matches_domains_networks_and_ports(monkeypatch, no_proxy, url, is_direct):
    monkeypatch.setenv("ALL_PROXY", "proxy.example:3128")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert (select_proxy(httpx.URL(url)) is None) == is_direct


@pytest.mark.parametrize("host", ["broker", "172.18.0.2", "[fd00::1]", "ledger.default.svc.cluster.local", "localhost"])
def test_private_hosts_of_a_network_are_reached_directly(proxy, host):
    assert select_proxy(url := httpx.URL(f"http://{host}:8000"))
    assert select_proxy(url, ProxyScope.PUBLIC_HOSTS) is None


@pytest.mark.parametrize("value", ["socks5://ada:secret@127.0.0.1:1", "http://ada:secret@127.0.0.1:port"])
async def test_unsupported_proxy_url_is_named_without_its_password(http, monkeypatch, value):
    monkeypatch.setenv("ALL_PROXY", value)
    with pytest.raises(Unreachable, match="ALL_PROXY must have the form") as raised:
        await http.request_json("GET", "http://a.example/", {})
    assert not raised.value.sent
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_request_passes_through_proxy(http, proxy, certificate_authority, scheme):
    with serve_header_echo(certificate_authority.issue_cert("a.example") if scheme == "https" else None) as server:
        url = f"{scheme}://a.example:{server.server_port}/"
        headers = await http.request_json("POST", url, {"authorization": "token"}, b"{}")
        async with create_httpx_client() as client:
            other_headers = (await client.get(url.replace("//", "//user:password@"))).json()
    assert headers["user-agent"] == other_headers["user-agent"] == get_user_agent()
    assert other_headers["authorization"] == f"Basic {base64.b64encode(b'user:password').decode()}"
    assert len(proxy.heads) == 2
    assert_identified(proxy.heads[0])
    if scheme == "https":
        assert "token" not in proxy.heads[0]
        assert "proxy-authorization" not in headers


@pytest.mark.parametrize(
    ("scheme", "status", "is_sent"),
    [
        *(("https", status, False) for status in (403, 407, 502, None)),
        *(("http", status, False) for status in (403, 407)),
        ("http", 502, True),
        ("http", None, True),
    ],
)
async def test_proxy_refusal_is_not_sent(http, proxy, scheme, status, is_sent):
    proxy.refusal = b"HTTP/1.1 %d No\r\ncontent-length: 0\r\n\r\n" % status if status else b""
    with pytest.raises(Unreachable) as raised:
        await http.request_json("POST", f"{scheme}://a.example/", {}, b"{}")
    assert raised.value.sent == is_sent
    assert is_sent or f"{proxy.url} ({scheme.upper()}_PROXY)" in str(raised.value)
    assert "ssword" not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    ("scheme", "response_head", "is_sent", "expected_message"),
    [  # the responses of Squid 5.7 and tinyproxy 1.11
        ("http", "503 Service Unavailable\r\nX-Squid-Error: ERR_CONNECT_FAIL 111", False, "server is running"),
        ("http", "502 Bad Gateway\r\nX-Squid-Error: ERR_ZERO_SIZE_OBJECT 0", True, "502"),
        ("http", "500 Unable to connect\r\nServer: tinyproxy/1.11.1", False, "server is running"),
        ("http", "503 Could not retrieve all the headers\r\nServer: tinyproxy/1.11.1", True, "was lost"),
        ("http", "401 Unauthorized\r\nServer: tinyproxy/1.11.1", False, "valid USER:PASSWORD"),
        ("https", "401 Unauthorized\r\nServer: tinyproxy/1.11.1", False, "valid USER:PASSWORD"),
    ],
)
async def test_error_page_of_proxy_is_not_attributed_to_server(
    http, proxy, scheme, response_head, is_sent, expected_message
):
    proxy.refusal = f"HTTP/1.1 {response_head}\r\ncontent-length: 0\r\n\r\n".encode()
    with pytest.raises(Unreachable, match=expected_message) as raised:
        await http.request_json("POST", f"{scheme}://a.example/", {}, b"{}")
    assert raised.value.sent == is_sent


async def test_stopped_proxy_is_named_instead_of_the_server(monkeypatch):
    monkeypatch.setenv("http_proxy", f"127.0.0.1:{reserve_port()}")
    with pytest.raises(Unreachable, match=r"HTTP_PROXY.*NO_PROXY\.$") as raised:
        async with Network("http://a.example", token="token") as network:
            await network.cards()
    assert not raised.value.sent


async def test_certificate_error_names_the_fix(certificate_authority):
    expected_hints = {
        "set SSL_CERT_FILE": trustme.CA().issue_cert("127.0.0.1"),
        "Use a host name that the certificate lists": certificate_authority.issue_cert("other.example"),
        "does not serve TLS": None,
    }
    for hint, certificate in expected_hints.items():
        with serve_header_echo(certificate) as server, pytest.raises(Unreachable, match=hint) as raised:
            async with Network(f"https://127.0.0.1:{server.server_port}") as network:
                await network.cards()
        assert "depute up" not in str(raised.value)


async def test_plain_request_to_tls_port_suggests_https():
    with (
        serve_header_echo(trustme.CA().issue_cert("127.0.0.1")) as server,
        pytest.raises(Unreachable, match="use https://"),
    ):
        async with Network(f"http://127.0.0.1:{server.server_port}") as network:
            await network.cards()


async def test_local_network_sends_nothing_to_proxy(proxy, tmp_path):
    with serve_network([front], tmp_path) as broker, serve_agent(adder, tmp_path, broker=broker.url):
        for options in ({"data": tmp_path}, {"url": broker.url, "token": broker.issue_token("ada")}):
            async with Network(**options) as network:
                assert await network.call("front.double", {"number": 4}) == 8
                assert await network.call("adder.add", {"a": 1, "b": 2}) == 3
    assert proxy.heads == []


async def test_delegation_and_websocket_to_public_host_pass_through_proxy(proxy, tmp_path):
    port = reserve_port()
    with (
        serve_network([], tmp_path) as broker,
        serve_agent(adder, tmp_path, port, broker=broker.url, public_url=f"http://adder.example:{port}"),
        serve_agent(front, tmp_path, broker=broker.url),
    ):
        async with broker.create_network() as network:
            while not (upgrades := [head for head in proxy.heads if "upgrade: websocket" in head.lower()]):
                assert await network.call("front.double", {"number": 4}) == 8
            assert await network.call("front.double", {"number": 5}) == 10
    assert f"POST http://adder.example:{port}" in list_request_lines(proxy)
    assert_identified(upgrades[0])


async def test_proxy_connects_to_the_validated_address(proxy, certificate_authority):
    with serve_header_echo(certificate_authority.issue_cert("hook.example")) as server:
        authority = f"hook.example:{server.server_port}"
        async with aclosing(SsrfPolicy(DOCUMENTATION_ADDRESS).stream_content(f"https://{authority}/", 1000)) as chunks:
            headers = json.loads(b"".join([chunk async for chunk in chunks]))
    assert (headers["host"], headers["user-agent"]) == (authority, get_user_agent())
    assert list_request_lines(proxy) == [f"CONNECT {DOCUMENTATION_ADDRESS}:{server.server_port}"]


async def test_proxy_resolves_only_allowed_host_names(proxy):
    with serve_header_echo() as server:
        for host, error_type in (("inner.example", InvalidParams), ("unresolved.example", Unreachable)):
            with pytest.raises(error_type, match="--allow-hosts"):
                async with SsrfPolicy("").request("GET", f"http://{host}:{server.server_port}/"):
                    pass
        assert (proxy.heads, server.request_count) == ([], 0)
        url = f"http://unresolved.example:{server.server_port}/"
        async with SsrfPolicy("unresolved.example").request("GET", url) as response:
            assert response.status_code == 200
    assert list_request_lines(proxy) == [f"GET {url}"]


async def test_mcp_client_uses_proxy(http, proxy):
    async def get_credentials(_):
        return {}

    proxy.refusal = b"HTTP/1.1 403 Forbidden\r\ncontent-length: 0\r\n\r\n"
    connection = McpConnection(open_http_transport("https://mcp.example/mcp", http, get_credentials))
    with pytest.raises(DeputeError, match="proxy refused"):
        await asyncio.wait_for(connection.describe(), 30)
    await connection.close()
    assert_identified(proxy.heads[0])


async def test_grpc_client_uses_proxy(http, proxy, tmp_path):
    with serve_agent(adder, tmp_path, anonymous=True, grpc_port=(port := reserve_port())):
        interface = AgentInterface(url=f"grpc://127.0.0.1:{port}", protocol_binding=GRPC, protocol_version="1.0")
        params = build_send_params("add", {"a": 1, "b": 2})
        response = await GrpcBinding(http, interface).call("SendMessage", params, {})
    assert response["task"]["status"]["state"] == "TASK_STATE_COMPLETED"
    assert list_request_lines(proxy)[0] == f"CONNECT 127.0.0.1:{port}"
    assert base64.b64encode(b"ada:p@ssword").decode() in proxy.heads[0]


async def test_blob_store_uses_proxy(proxy, monkeypatch):
    proxy.refusal = b"HTTP/1.1 403 Forbidden\r\ncontent-length: 0\r\n\r\n"
    variables = {"ACCESS_KEY_ID": "a", "SECRET_ACCESS_KEY": "b", "ALLOW_HTTP": "true"}
    for name, value in {**variables, "ENDPOINT_URL": f"http://127.0.0.1:{reserve_port()}"}.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    with pytest.raises(SetupError, match="403"):
        await open_blob_store("s3://bucket", "adder")
    assert "user-agent: " in proxy.heads[0].lower()
