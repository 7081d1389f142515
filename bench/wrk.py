"""Generates load with wrk. add.lua validates every response."""

import json
import shutil
import statistics
import subprocess
import time
import uuid
from contextlib import suppress
from pathlib import Path
from string import Template
from typing import Any, Literal, NamedTuple

import httpx

from bench.model import BenchmarkError, Endpoint, LoadProfile, Measurement

_SCRIPT_PATH = Path(__file__).with_name("add.lua")

_OPERANDS = {"a": "$a", "b": "$b"}
_CALL_ID = "call-$sequence"
# The last state, because a stream contains several.
_A2A_STATE_PATTERN = '.*"state":%s*"([^"]+)"'
# A2A 0.3 wraps a number in an object.
_A2A_SUM_PATTERN = '"artifacts?":.-"data":[{"value:%s]*([^,}]+)'

Binding = Literal["JSON-RPC", "HTTP+JSON", "0.3"]


class _Exchange(NamedTuple):
    """A request, in which add.lua replaces `$sequence`, `$a` and `$b`, and the Lua patterns that check its response."""

    url: str
    headers: dict[str, str]
    body: dict[str, Any]
    state_pattern: str
    completed_state: str
    sum_pattern: str
    idempotency_key: str = ""


def _run_wrk(*arguments: str) -> subprocess.CompletedProcess[str]:
    if not shutil.which("wrk"):
        raise BenchmarkError("wrk is not installed: run `apt install wrk` or `brew install wrk`")
    return subprocess.run(["wrk", *arguments], capture_output=True, text=True, errors="replace")


def get_version() -> str:
    return _run_wrk("--version").stdout.split()[1]


def _create_key_template() -> str:
    return f"{uuid.uuid4().hex[:7]}-$sequence"  # the random prefix keeps keys unique across runs on one server


def measure_send(
    endpoint: Endpoint,
    profile: LoadProfile,
    *,
    binding: Binding = "JSON-RPC",
    method: str = "SendMessage",
    skill: str = "add",
    extra_arguments: dict[str, Any] | None = None,
) -> Measurement:
    """Measure an A2A `skill` that returns a + b. Raises BenchmarkError on any invalid response or socket error."""
    part = {"data": _OPERANDS | (extra_arguments or {})}
    message = {"messageId": _create_key_template(), "role": "ROLE_USER", "parts": [part]}
    message["metadata"] = {"skillId": skill}
    params: dict[str, Any] = {"message": message}
    url, headers, completed_state = endpoint.url, endpoint.headers, "TASK_STATE_COMPLETED"
    if binding == "0.3":
        message |= {"kind": "message", "role": "user", "parts": [{"kind": "data", **part}]}
        method, params["configuration"] = "message/send", {"blocking": True}
        headers["a2a-version"], completed_state = "0.3", "completed"
    body = {"jsonrpc": "2.0", "id": _CALL_ID, "method": method, "params": params}
    if binding == "HTTP+JSON":
        url, body = f"{url}/message:send", {"message": {"contextId": _CALL_ID, **message}}
    return _measure(_Exchange(url, headers, body, _A2A_STATE_PATTERN, completed_state, _A2A_SUM_PATTERN), profile)


def measure_restate_call(
    endpoint: Endpoint, profile: LoadProfile, *, skill: str = "add", extra_arguments: dict[str, Any] | None = None
) -> Measurement:
    """As `measure_send`, for the handler `skill`. The idempotency key makes Restate deduplicate, as Depute does."""
    url, body = f"{endpoint.url}/{skill}", {"id": _CALL_ID, **_OPERANDS, **(extra_arguments or {})}
    exchange = _Exchange(url, {}, body, _A2A_STATE_PATTERN, "completed", '"sum":%s*(%d+)', _create_key_template())
    return _measure(exchange, profile)


def measure_mcp_call(endpoint: Endpoint, profile: LoadProfile) -> Measurement:
    """As `measure_send`, for the adder's tool at the MCP endpoint of the broker whose gateway has `endpoint`."""
    url = f"{endpoint.url.partition('/agents/')[0]}/mcp"
    version, tool_name = "2026-07-28", "adder__add"
    headers = endpoint.headers | {"accept": "application/json, text/event-stream", "mcp-protocol-version": version}
    headers |= {"mcp-method": "tools/call", "mcp-name": tool_name}
    metadata = {"io.modelcontextprotocol/protocolVersion": version, "io.modelcontextprotocol/clientCapabilities": {}}
    params = {"name": tool_name, "arguments": _OPERANDS, "_meta": metadata}
    body = {"jsonrpc": "2.0", "id": _CALL_ID, "method": "tools/call", "params": params}
    return _measure(_Exchange(url, headers, body, '"isError":%s*(%l+)', "false", '"text":%s*"(%d+)"'), profile)


def _send_first_request(url: str, headers: dict[str, str], template: str) -> None:
    """A server imports modules and opens connections at its first request, which can outlast the warm-up."""
    body = Template(template).substitute(sequence=0, a=0, b=0)
    with suppress(httpx.TransportError):  # wrk reports a server that fails
        httpx.post(url, content=body, headers=headers, timeout=60, trust_env=False, verify=False)


def _measure(exchange: _Exchange, profile: LoadProfile) -> Measurement:
    warmup, duration = profile.warmup_seconds, profile.duration_seconds
    headers = exchange.headers | {"content-type": "application/json"}
    template = json.dumps(exchange.body, separators=(",", ":")).replace('"$a"', "$a").replace('"$b"', "$b")
    _send_first_request(exchange.url, headers, template)
    result = _run_wrk(
        *("--threads=1", f"--connections={profile.connections}", f"--duration={warmup + duration}", "--timeout=30"),
        *(f"--header={name}: {value}" for name, value in headers.items()),
        *(f"--script={_SCRIPT_PATH}", exchange.url, "--", template, exchange.idempotency_key),
        *(exchange.state_pattern, exchange.completed_state, exchange.sum_pattern),
        *map(str, (time.CLOCK_MONOTONIC, warmup, duration)),
    )
    if result.returncode:
        raise BenchmarkError(f"wrk exited with status {result.returncode}: {result.stderr.strip()}")
    summary = json.loads(result.stdout.splitlines()[-1])
    if summary["invalid_count"]:
        raise BenchmarkError(f"{summary['invalid_count']} invalid responses; the first: {result.stderr!r}")
    if summary["socket_errors"]:
        raise BenchmarkError(f"{summary['socket_errors']} socket errors")
    latencies_ms = [microseconds / 1000 for microseconds in summary["latencies_us"]]
    if len(latencies_ms) < 2:
        raise BenchmarkError(f"{len(latencies_ms)} responses in {duration} s, but 2 are required: increase --duration")
    percentiles = statistics.quantiles(latencies_ms, n=100, method="inclusive")
    return Measurement(len(latencies_ms) / duration, median_ms=percentiles[49], p99_ms=percentiles[98])
