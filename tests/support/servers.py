"""Real servers for tests, each on a thread of this process."""

import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
from anyio.from_thread import start_blocking_portal

from depute import Network
from depute.auth.data_directory import BROKER_NAME, find_local_access
from depute.auth.issuer import Issuer
from depute.server.serving import Listener, serve_app
from depute_broker.network import create_network_app
from support.databases import Databases


@dataclass
class Server:
    """A running agent or broker: its URL, its data directory, and the name of its token issuer."""

    url: str
    data: Path
    issuer_name: str

    @property
    def local_token(self):
        """The local user's token, which has the approver role."""
        return find_local_access(self.data, url=self.url).token

    def issue_token(self, name, **claims):
        return Issuer(self.data / self.issuer_name).issue_token(name, **claims)

    def create_network(self, token=None, **options):
        return Network(self.url, token=token or self.local_token, **options)

    def post(self, body, *, path="", token=None, headers=None):
        headers = {"authorization": f"Bearer {token or self.local_token}", "a2a-version": "1.0", **(headers or {})}
        content = body if isinstance(body, bytes | str) else json.dumps(body)
        return HTTP.post(self.url + path, content=content, headers={"content-type": "application/json", **headers})

    def call_rpc(self, method, params, **options):
        """Send one JSON-RPC request and return the decoded response."""
        return self.post({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}, **options).json()

    def collect_events(self, method, params, **options):
        """Read a streaming method until it closes, and return the result of each event."""
        response = self.post({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}, **options)
        return [json.loads(line[5:])["result"] for line in response.text.split("\n") if line.startswith("data:")]


HTTP = httpx.Client(timeout=30, trust_env=False)


@contextmanager
def serve_on_thread(app, listener, ready=True):
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(serve_app(app, listener)) as service:
        if ready:
            portal.call(service.wait_until_ready)
        yield


@contextmanager
def serve_agent(agent, data, port=0, ready=True, **options):
    """Serve one agent and yield its `Server`. With `ready=False`, do not wait until it has joined its broker."""
    listener = Listener("127.0.0.1", port)
    options.setdefault("database", Databases.get_url(data))
    with serve_on_thread(agent.app(data=data, **options), listener, ready):
        yield Server(listener.url, data, agent.name)


@contextmanager
def serve_network(agents, data, port=0, **options):
    """Serve a broker with `agents`, as `depute up` does, and yield its `Server`."""
    listener = Listener("127.0.0.1", port)
    options.setdefault("database", Databases.get_url(data))
    with serve_on_thread(create_network_app(agents, listener, data=data, **options), listener):
        yield Server(listener.url, data, BROKER_NAME)


@contextmanager
def run_http_server(server):
    """Run an `http.server` on a thread, and stop it on exit so that it never polls a reused file descriptor."""
    with server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def is_healthy(url):
    try:
        return HTTP.get(f"{url}/healthz").status_code == 200
    except httpx.TransportError:
        return False
