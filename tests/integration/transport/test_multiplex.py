"""The multiplexed binding and in-process calls, observed through a TCP proxy and a raw WebSocket client."""

import asyncio
import json
import time
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from contextvars import ContextVar

import aiohttp
import httpx
import pytest

from depute import Agent, Network, Runtime
from depute.auth.issuer import Issuer
from depute.auth.keystore import edit_keystore
from depute.errors import Unreachable
from depute.protocol import multiplex as wire
from depute.protocol.card import CARD_PATH, MULTIPLEX
from depute.protocol.errors import AgentLost, RateLimited, TooLarge, Unauthenticated
from depute.remote.messages import build_call_message
from depute.remote.watchers.base import SendStatus
from depute.remote.watchers.factory import create_task_watcher
from depute.server import multiplex as server_module
from depute.server.serving import Listener, serve_app
from depute.transport.connections import ConnectionPool
from depute.transport.limits import Limits
from depute.transport.load_balancing import LoadBalancingTransport
from depute_broker.network import create_network_app
from support.messages import build_send_params

lab, front = Agent("lab", "Does small things."), Agent("front", "Delegates.")
events: dict[str, asyncio.Event] = {}
caller_variable = ContextVar("caller_variable", default="unset")


def get_event(name):
    return events.setdefault(name, asyncio.Event())


@lab.skill(effect="pure")
async def repeat(text: str, count: int = 1) -> str:
    """Repeats a text."""
    return text * count


@lab.skill(effect="pure")
async def hold(name: str) -> str:
    """Waits until the test releases it."""
    get_event(f"{name} started").set()
    await get_event(f"{name} released").wait()
    return name


@lab.skill(effect="pure")
async def count_up(count: int):
    """Streams numbered lines."""
    for number in range(count):
        yield f"{number:01000}\n"


@lab.skill(effect="pure")
async def mutate(items: list[int], runtime: Runtime) -> list:
    """Changes its argument, and reports its context."""
    items.append(0)
    return [caller_variable.get(), runtime.caller.id, runtime.caller.person]


@front.skill(effect="pure")
async def forward(runtime: Runtime) -> list:
    """Delegates with a context variable set."""
    caller_variable.set("leaked")
    items = [1]
    return [*await runtime.delegate("lab.mutate", {"items": items}), items]


class Proxy:
    """Forwards TCP connections to `port`, and counts the HTTP requests and upgrades in them."""

    def __init__(self, port):
        self.post_count = self.upgrade_count = 0
        self.upgrade_response = None
        self._port, self._writers = port, []

    @asynccontextmanager
    async def run(self):
        async with await asyncio.start_server(self._handle_connection, "127.0.0.1", 0) as self._server:
            self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
            try:
                yield self
            finally:
                self.drop_connections()

    def drop_connections(self, *, stop_listening=False):
        if stop_listening:
            self._server.close()
        for writer in self._writers:
            writer.transport.abort()

    async def _handle_connection(self, reader, writer):
        upstream_reader, upstream_writer = await asyncio.open_connection("127.0.0.1", self._port)
        self._writers += [writer, upstream_writer]

        async def copy_bytes(source, destination):
            with suppress(OSError):
                while data := await source.read(65536):
                    self.post_count += data.startswith(b"POST ") and not data.startswith(b"POST /task-changes")
                    if data.startswith(b"GET ") and b"websocket" in data:
                        self.upgrade_count += 1
                        if self.upgrade_response:
                            writer.write(self.upgrade_response)
                            continue
                    destination.write(data)
            destination.close()

        await asyncio.gather(copy_bytes(reader, upstream_writer), copy_bytes(upstream_reader, writer))


@asynccontextmanager
async def serve_lab(data, **options):
    """Yield a proxy in front of the agent, and a client that has made its first call, which uses HTTP."""
    listener = Listener("127.0.0.1", 0)
    async with (
        serve_app(lab.app(data=data, **{"drain": 0.01} | options), listener),
        Proxy(listener.port).run() as proxy,
    ):
        proxy.token = Issuer(data / "lab").issue_token("ada")
        async with Network(proxy.url, token=proxy.token) as network:
            await network.call("repeat", {"text": "a"})
            yield proxy, network


@pytest.fixture(autouse=True)
def _extend_timeouts(monkeypatch):
    """The tests count connections, which a slow handshake, a pause or a newly exchanged token would change."""
    monkeypatch.setattr("depute_broker.gateway._TOKEN_CACHE_SECONDS", 10**10)
    monkeypatch.setattr("depute.transport.multiplex.client._IDLE_SECONDS", 60)
    monkeypatch.setattr("depute.transport.multiplex.client._HANDSHAKE_WAIT_SECONDS", 30)


@pytest.fixture(scope="module")
async def agent(tmp_path_factory):
    async with serve_lab(tmp_path_factory.mktemp("data"), max_parts=2, max_request_bytes=500_000) as (proxy, _):
        yield proxy


@pytest.fixture
async def client(agent):
    """A proxy of its own, and a `Network` whose next call opens the WebSocket."""
    async with Proxy(agent._port).run() as proxy, Network(proxy.url, token=agent.token) as network:
        await network.call("repeat", {"text": "a"})
        yield proxy, network


@asynccontextmanager
async def open_socket(url, token, protocols=(wire.SUBPROTOCOL,), **options):
    headers = {"authorization": f"Bearer {token}"} if token else {}
    async with (
        aiohttp.ClientSession() as session,
        session.ws_connect(url, protocols=protocols, headers=headers, **options) as socket,
    ):
        yield socket


def encode_call(call_id, skill, data, **headers):
    body = {"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": build_send_params(skill, data)}
    payload = f"{json.dumps({'a2a-version': '1.0'} | headers)}\n{json.dumps(body)}"
    return wire.encode_record(wire.REQUEST, call_id, payload.encode())


async def read_until_finished(socket, call_id):
    """Return all records up to the last one of the call `call_id`."""
    records = []
    while not any(kind in (wire.END, wire.REFUSED) and number == call_id for kind, number, _ in records):
        records += wire.iter_records(await socket.receive_bytes())
    return records


async def test_concurrent_calls_and_streams_share_one_connection(client):
    proxy, network = client
    results = await asyncio.gather(*(network.call("repeat", {"text": str(number)}) for number in range(40)))
    assert results == list(map(str, range(40)))
    handle = await network.start("count_up", {"count": 1500})
    text = "".join([update.chunk async for update in handle.stream() if update.chunk])
    assert list(map(int, text.split())) == list(range(1500))
    assert await network.call("repeat", {"text": "ab", "count": 1_500_000}) == "ab" * 1_500_000
    assert (proxy.upgrade_count, proxy.post_count) == (1, 1)


async def test_large_request_uses_http_and_its_size_limit(client):
    proxy, network = client
    assert len(await network.call("repeat", {"text": "a" * 200_000})) == 200_000
    with pytest.raises(TooLarge):
        await network.call("repeat", {"text": "a" * 600_000})
    assert (proxy.upgrade_count, proxy.post_count) == (0, 3)


async def test_unread_large_response_holds_up_no_other_call(agent):
    async with open_socket(agent.url, agent.token) as socket:
        await socket.send_bytes(encode_call(1, "repeat", {"text": "a", "count": 5_000_000}))
        records = list(wire.iter_records(await socket.receive_bytes()))
        await socket.send_bytes(encode_call(2, "repeat", {"text": "small"}))
        records += await read_until_finished(socket, 2)
    assert b'"small"' in next(payload for kind, number, payload in records if (kind, number) == (wire.END, 2))
    assert [kind for kind, number, _ in records if number == 1] == [wire.HEAD, *[wire.DATA] * wire.WINDOW_CHUNKS]


@pytest.mark.parametrize("status", [b"403 Forbidden", b"200 OK", b"307 Temporary Redirect\r\nlocation: /elsewhere"])
async def test_refused_upgrade_falls_back_to_http_and_is_not_repeated(client, status):
    proxy, network = client
    proxy.upgrade_response = b"HTTP/1.1 %b\r\ncontent-length: 0\r\n\r\n" % status
    assert [await network.call("repeat", {"text": text}) for text in "abc"] == ["a", "b", "c"]
    assert (proxy.upgrade_count, proxy.post_count) == (1, 4)


async def test_calls_over_the_connection_limit_use_http(client, monkeypatch):
    monkeypatch.setattr(server_module, "MAX_OPEN_CALLS", 1)
    proxy, network = client
    held = asyncio.create_task(network.call("hold", {"name": "limit"}))
    await get_event("limit started").wait()
    assert await network.call("repeat", {"text": "a"}) == "a"
    get_event("limit released").set()
    assert (await held, proxy.post_count) == ("limit", 2)


async def test_send_status_after_a_lost_connection(client):
    proxy, network = client
    agent_client, tool = await (await network.get_directory()).find_skill("hold")
    accepted, unknown, not_sent = (create_task_watcher(agent_client, 0) for _ in range(3))
    await accepted.send(build_call_message(tool, {"name": "accepted"}, None), block=False)
    sending = asyncio.create_task(unknown.send(build_call_message(tool, {"name": "unknown"}, None), block=True))
    await get_event("unknown started").wait()
    assert proxy.post_count == 1
    proxy.drop_connections(stop_listening=True)
    with pytest.raises(Unreachable, match="was lost"):
        await sending
    with pytest.raises(Unreachable, match="Cannot connect"):
        await not_sent.send(build_call_message(tool, {"name": "not sent"}, None), block=True)
    statuses = [watcher.send_status for watcher in (accepted, unknown, not_sent)]
    assert statuses == [SendStatus.ACCEPTED, SendStatus.UNKNOWN, SendStatus.NOT_SENT]


async def test_call_resumes_on_a_new_connection_after_a_loss(client):
    proxy, network = client
    call = asyncio.create_task(network.call("hold", {"name": "resumed"}))
    await get_event("resumed started").wait()
    proxy.drop_connections()
    get_event("resumed released").set()
    assert (await call, proxy.upgrade_count, proxy.post_count) == ("resumed", 2, 1)


async def test_read_timeout_applies_to_each_call(agent):
    async with Network(agent.url, token=agent.token, limits=Limits(idle=0.5, patience=0)) as network:
        await network.start("repeat", {"text": "a"})
        with pytest.raises(Unreachable, match="ReadTimeout"):
            await network.call("hold", {"name": "timeout"})


async def test_each_call_selects_its_own_replica(agent):
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "GetTask", "params": {"id": "lab.0"}}).encode()
    headers = {"authorization": f"Bearer {agent.token}", "a2a-version": "1.0"}
    async with Proxy(agent._port).run() as first, Proxy(agent._port).run() as second:
        transport = LoadBalancingTransport(ConnectionPool(Limits()), [first.url, second.url])
        exchanges = [await transport.open_exchange(first.url, headers, body, may_idle=False) for _ in range(50)]
        await transport.close()
    urls = [str(exchange.get_head().url) for exchange in exchanges if exchange]
    assert (len(urls), set(urls), first.upgrade_count, second.upgrade_count) == (48, {first.url, second.url}, 1, 1)


@pytest.mark.parametrize("fault", ["no token", "invalid token", "origin", "no subprotocol"])
async def test_handshake_is_rejected(agent, fault):
    token = {"no token": None, "invalid token": "invalid"}.get(fault, agent.token)
    options = {"origin": {"origin": "https://page.example"}, "no subprotocol": {"protocols": ()}}.get(fault, {})
    with pytest.raises(aiohttp.WSServerHandshakeError, match="403"):
        async with open_socket(agent.url, token, **options):
            pass


@pytest.mark.parametrize("headers", [{"host": "a"}, {"x-forwarded-for": "a"}, {"accept": "a\r\nb"}, {"accept": 1}])
async def test_call_with_a_connection_header_or_an_invalid_one_is_refused(agent, headers):
    async with open_socket(agent.url, agent.token) as socket:
        await socket.send_bytes(encode_call(1, "repeat", {"text": "a"}, **headers))
        assert await read_until_finished(socket, 1) == [(wire.REFUSED, 1, b"")]


@pytest.mark.parametrize("frame", [b"\x01\x00", encode_call(1, "repeat", {})[:-1], wire.encode_record(99, 1, b"")])
async def test_malformed_frame_closes_the_connection(agent, frame):
    async with open_socket(agent.url, agent.token) as socket:
        await socket.send_bytes(frame)
        assert ((await socket.receive()).type, socket.close_code) == (aiohttp.WSMsgType.CLOSE, 1002)


async def test_rate_limit_expiry_and_revocation_apply_to_an_open_connection(tmp_path, monkeypatch):
    async with serve_lab(tmp_path, max_rate=20) as (proxy, network):
        agent_client, tool = await (await network.get_directory()).find_skill("repeat")

        async def send_call():
            await create_task_watcher(agent_client, 0).send(build_call_message(tool, {"text": "a"}, None), block=True)

        results = await asyncio.gather(*(send_call() for _ in range(100)), return_exceptions=True)
        assert {type(result) for result in results} == {type(None), RateLimited}
        with monkeypatch.context() as patch:
            patch.setattr("depute.auth.verifier.time", type("Time", (), {"time": lambda: time.time() + 1e10}))
            with pytest.raises(Unauthenticated, match="expired"):
                await send_call()
        with edit_keystore(tmp_path / "lab") as keystore:
            keystore.revoke_subject("person:ada")
        with pytest.raises(Unauthenticated, match="revoked"):
            while True:  # the server reloads its keystore periodically
                await agent_client.list_unknown_outcomes()
                await asyncio.sleep(0.05)
        with pytest.raises(Unauthenticated, match="revoked"):
            await send_call()
        assert (proxy.upgrade_count, proxy.post_count) == (1, 1)


async def test_drain_delivers_a_large_result(tmp_path):
    listener, name = Listener("127.0.0.1", 0), "d" * 100_000
    async with Proxy(listener.port).run() as proxy:
        async with serve_app(lab.app(data=tmp_path), listener):
            network = Network(proxy.url, token=Issuer(tmp_path / "lab").issue_token("ada"), limits=Limits(patience=0))
            await network.call("repeat", {"text": "a"})
            call = asyncio.create_task(network.call("hold", {"name": name}))
            await get_event(f"{name} started").wait()
            asyncio.get_running_loop().call_later(0.05, get_event(f"{name} released").set)
        async with network:
            assert (await call == name, proxy.post_count) == (True, 1)


async def test_card_declares_the_binding_only_under_the_own_server(agent, tmp_path):
    def list_bindings(response):
        return [interface["protocolBinding"] for interface in response.json()["supportedInterfaces"]]

    async with httpx.AsyncClient(trust_env=False) as http:
        assert list_bindings(await http.get(agent.url + CARD_PATH)) == ["JSONRPC", "HTTP+JSON", "JSONRPC", MULTIPLEX]
    app = lab.app(data=tmp_path, public_url="http://localhost")
    async with app.router.lifespan_context(app), httpx.AsyncClient(transport=httpx.ASGITransport(app)) as http:
        assert list_bindings(await http.get(f"http://localhost{CARD_PATH}")) == ["JSONRPC", "HTTP+JSON", "JSONRPC"]


async def test_gateway_multiplexes_and_hosted_agents_share_no_socket_object_or_context(tmp_path):
    listener, clients = Listener("127.0.0.1", 0), []
    app = create_network_app([front, lab], listener, data=tmp_path, embeddings="off", drain=0.01)

    def record_clients(lab_app):
        async def handle_request(scope, receive, send):
            clients.append((scope.get("client"), caller_variable.get()))
            await lab_app(scope, receive, send)

        return handle_request

    app.state.service.hosted_apps["lab"].add_middleware(record_clients)
    async with serve_app(app, listener) as service, Proxy(listener.port).run() as proxy:
        await service.wait_until_ready()
        async with Network(proxy.url, token=Issuer(tmp_path / "broker").issue_token("ada")) as network:
            results = [await network.call("front.forward") for _ in range(3)]
    assert results == [["unset", "agent:front", "ada", [1]]] * 3
    assert clients == [(None, "unset")] * 3
    assert (proxy.upgrade_count, proxy.post_count) == (1, 1)


async def test_gateway_multiplexes_to_a_member_and_reports_a_lost_call(tmp_path):
    broker, member = Listener("127.0.0.1", 0), Listener("127.0.0.1", 0)
    async with (
        serve_app(create_network_app([], broker, data=tmp_path, embeddings="off"), broker),
        Proxy(member.port).run() as proxy,
        serve_app(lab.app(data=tmp_path, broker=broker.url, public_url=proxy.url, drain=0.01), member) as service,
        Network(broker.url, token=Issuer(tmp_path / "broker").issue_token("ada"), limits=Limits(patience=0)) as network,
    ):
        await service.wait_until_ready()
        for count in (1, 2, 300_000):
            assert await network.call("lab.repeat", {"text": "a", "count": count}) == "a" * count
        handle = await network.start("lab.count_up", {"count": 3})
        assert len("".join([update.chunk async for update in handle.stream() if update.chunk]).split()) == 3
        call = asyncio.create_task(network.call("lab.hold", {"name": "gateway"}))
        await get_event("gateway started").wait()
        assert (proxy.upgrade_count, proxy.post_count) == (1, 1)
        proxy.drop_connections()
        with pytest.raises(AgentLost):
            await call


async def test_connection_limit_counts_websockets_and_their_calls(tmp_path):
    async with serve_lab(tmp_path, max_connections=4) as (proxy, _), AsyncExitStack() as stack:
        oldest = await stack.enter_async_context(open_socket(proxy.url, proxy.token))
        await oldest.send_bytes(b"".join(encode_call(number, "hold", {"name": "full"}) for number in range(5)))
        assert await read_until_finished(oldest, 4) == [(wire.REFUSED, 4, b"")]
        get_event("full released").set()
        for _ in range(5):
            await stack.enter_async_context(open_socket(proxy.url, proxy.token))
        assert {message.type async for message in oldest} <= {aiohttp.WSMsgType.BINARY}
        assert oldest.close_code == aiohttp.WSCloseCode.ABNORMAL_CLOSURE
