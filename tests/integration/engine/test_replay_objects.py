"""Exceptions, client objects and timers in a replay after a restart."""

import asyncio
import errno
import re
import subprocess
import sys
import threading
from base64 import b64decode
from collections import Counter
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import httpx
import pytest
from pydantic import BaseModel, ValidationError

from depute import Agent, Runtime, SyncNetwork
from depute.protocol.delegation import get_task_info
from support.ports import reserve_port
from support.servers import run_http_server, serve_agent
from support.waiting import wait_until

TOKEN = "token-that-must-not-be-stored"
MISSING_PATH = "/nonexistent/invoice.pdf"

step_counts = Counter()


class PaymentRequiredHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(402)
        self.send_header("retry-after", "7")
        self.end_headers()
        self.wfile.write(b'{"code": "card_declined"}')

    def log_message(self, *args):
        pass


class Order(BaseModel):
    count: int


class ProviderClient:
    """Its attributes change with use, and a restart resets them."""

    def __init__(self, name):
        self.name, self.request_count, self.token, self.lock = name, 0, None, threading.Lock()

    def charge(self, amount: int) -> str:
        step_counts[self.name] += 1
        self.request_count += 1
        self.token = self.token or f"token {step_counts.total()}"
        return f"charged {amount}"


def raise_error(kind, url):
    step_counts[kind] += 1
    match kind:
        case "http":
            httpx.get(url, headers={"authorization": f"Bearer {TOKEN}"}, trust_env=False).raise_for_status()
        case "process":
            subprocess.run([sys.executable, "-Sc", "print(end='out'); 1 / 0"], check=True, capture_output=True)
        case "validation":
            Order(count="many")
        case "group":
            raise ExceptionGroup("two failures", [KeyError("sku"), OSError(errno.EPIPE, "closed")])
        case "os":
            Path(MISSING_PATH).read_bytes()


def describe_error(error):
    match error:
        case httpx.HTTPStatusError(response=response):
            return [response.status_code, response.json(), response.headers["retry-after"], error.request.method]
        case subprocess.CalledProcessError():
            return [error.returncode, error.stdout.decode(), b"ZeroDivisionError" in error.stderr]
        case ValidationError():
            return [[line["type"], *line["loc"], line["input"]] for line in error.errors()]
        case ExceptionGroup():
            return [error.message, *map(describe_error, error.exceptions)]
        case OSError():
            return [type(error).__name__, error.errno, error.filename]
    return repr(error)


EXPECTED_ERRORS = {
    "http": [402, {"code": "card_declined"}, "7", "GET"],
    "process": [1, "out", True],
    "validation": [["int_parsing", "count", "many"]],
    "group": ["two failures", "KeyError('sku')", ["BrokenPipeError", errno.EPIPE, None]],
    "os": ["FileNotFoundError", errno.ENOENT, MISSING_PATH],
}


def create_agent():
    agent, shared_client = Agent("shop", "Sells."), ProviderClient("shared")
    skill = agent.skill(effect="idempotent", approval=False, description="A test skill.")

    @skill
    async def catch_error(kind: str, url: str, runtime: Runtime) -> list:
        with pytest.raises(Exception) as caught:
            await runtime.step(raise_error, kind, url)
        await runtime.ask_caller("Continue?")
        return describe_error(caught.value)

    @skill
    async def catch_local_error(runtime: Runtime) -> int:
        class Declined(Exception):
            def __init__(self, *, code):
                super().__init__("declined")
                self.code = code

        def decline():
            step_counts["local class"] += 1
            raise Declined(code=51)

        with pytest.raises(Declined) as caught:
            await runtime.step(decline)
        await runtime.ask_caller("Continue?")
        return caught.value.code

    @skill
    async def charge_twice(is_shared: bool, runtime: Runtime) -> list:
        client = shared_client if is_shared else ProviderClient("local")
        receipts = [await runtime.step(client.charge, amount) for amount in (1, 2)]
        await runtime.ask_caller("Continue?")
        return [*receipts, await runtime.step(client.charge, 3)]

    @skill
    async def race_with_timeout(runtime: Runtime) -> bool:
        released = asyncio.Event()

        async def wait_for_release():
            await released.wait()

        slow_step = asyncio.create_task(runtime.step(wait_for_release))
        done, _ = await asyncio.wait([slow_step], timeout=0.05)
        released.set()
        await slow_step
        await runtime.ask_caller("Continue?")
        return bool(done)

    return agent


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tmp_path_factory.mktemp("data")


@pytest.fixture(scope="module")
def handles(data):
    """Tasks that were waiting at their question when the agent was restarted."""
    port, provider = reserve_port(), HTTPServer(("127.0.0.1", 0), PaymentRequiredHandler)
    url = f"http://127.0.0.1:{provider.server_port}/"
    calls = {kind: ("catch_error", {"kind": kind, "url": url}) for kind in EXPECTED_ERRORS}
    calls |= {name: ("charge_twice", {"is_shared": name == "shared"}) for name in ("shared", "local")}
    calls |= {name: (name, {}) for name in ("catch_local_error", "race_with_timeout")}
    step_counts.clear()
    with run_http_server(provider), serve_agent(create_agent(), data, port) as server:
        network = SyncNetwork(server.url, token=server.local_token)
        handles = {name: network.start(f"shop.{skill}", arguments) for name, (skill, arguments) in calls.items()}
        wait_until(lambda: all(handle.refresh() and handle.waits for handle in handles.values()))
    with network, serve_agent(create_agent(), data, port):
        yield handles


def finish_task(handle):
    handle.answer("yes")
    return handle.wait(timeout=20)


@pytest.mark.parametrize("kind", EXPECTED_ERRORS)
def test_an_exception_keeps_its_attributes(handles, kind):
    assert finish_task(handles[kind]) == EXPECTED_ERRORS[kind]
    assert step_counts[kind] == 1


def test_the_credentials_of_a_failed_request_are_not_stored(handles, data):
    stored = b"".join(path.read_bytes() for path in data.rglob("tasks.db*"))
    assert b"HTTPStatusError" in stored
    assert TOKEN.encode() not in stored
    assert TOKEN.encode() not in b"".join(map(b64decode, re.findall(rb'"base64":"([\w+/=]+)"', stored)))


def test_an_exception_class_defined_in_the_skill_is_caught_again(handles):
    assert finish_task(handles["catch_local_error"]) == 51
    assert step_counts["local class"] == 1


@pytest.mark.parametrize("name", ["shared", "local"])
def test_a_client_with_a_counter_and_a_cached_token_does_not_block_the_replay(handles, name):
    assert finish_task(handles[name]) == ["charged 1", "charged 2", "charged 3"]
    assert step_counts[name] == 3


def test_a_timeout_that_preceded_a_result_precedes_it_again(handles):
    handle = handles["race_with_timeout"]
    assert finish_task(handle) is False
    assert [step.kind for step in get_task_info(handle.refresh()).steps] == ["step", "ask"]
