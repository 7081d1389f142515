"""Workloads with large payloads. Concurrent small tasks measure how long a payload blocks the server."""

import asyncio
import json
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

from bench import clients
from bench.model import Endpoint, LoadProfile, Measurement
from bench.timing import check_equal, make_synchronous, measure_calls

_PROBE_INTERVAL_SECONDS = 0.01


def _build_rows(row_count: int) -> list[dict[str, Any]]:
    return [{"id": index, "name": f"row {index:06}", "note": "word " * 10} for index in range(row_count)]


NESTED_ARGUMENTS = {
    "document": {"sections": [{"title": f"section {index}", "rows": _build_rows(11)} for index in range(10)]}
}
"""10 KB of JSON in five levels."""


@make_synchronous
async def measure_echo(
    endpoint: Endpoint, profile: LoadProfile, *, shape: Literal["text", "rows"], byte_count: int
) -> Measurement:
    """Send about `byte_count` bytes of JSON as the arguments, and receive them as the result."""
    value = _build_rows(byte_count // 100) if shape == "rows" else "word " * (byte_count // 5)

    def validate_response(response: bytes) -> None:
        check_equal("the result", clients.parse_result(response), value)

    arguments = {"value": value}
    return await _measure_with_probe(endpoint, profile, "SendMessage", f"echo_{shape}", arguments, validate_response)


@make_synchronous
async def measure_stream(endpoint: Endpoint, profile: LoadProfile, *, chunk_count: int) -> Measurement:
    """Receive a result that is streamed as `chunk_count` text chunks."""

    def validate_response(response: bytes) -> None:
        chunks, state = [], None
        for line in response.splitlines():
            if line.startswith(b"data:"):
                [event] = json.loads(line[5:])["result"].values()
                state = event.get("status", {}).get("state", state)
                chunks += [part["text"] for part in event.get("artifact", {}).get("parts", ())]
        check_equal("the state", state, "TASK_STATE_COMPLETED")
        check_equal("the text", "".join(chunks), "".join(f"{number} " for number in range(chunk_count)))

    method, arguments = "SendStreamingMessage", {"chunk_count": chunk_count}
    return await _measure_with_probe(endpoint, profile, method, "stream_numbers", arguments, validate_response)


async def _measure_with_probe(
    endpoint: Endpoint,
    profile: LoadProfile,
    method: str,
    skill: str,
    arguments: Any,
    validate_response: Callable[[bytes], None],
) -> Measurement:
    """Responses are validated afterwards, because parsing them here would add to the latency of the probe tasks."""
    arguments_json = json.dumps(arguments)
    responses: list[bytes] = []
    probe_latencies: list[float] = []
    async with clients.create_session(endpoint) as session:

        async def send_payload(_: int) -> None:
            responses.append(await clients.send_message(session, endpoint.url, skill, arguments_json, method))

        await clients.call_add(session, endpoint.url, 0, 0)  # excludes the server's cold start
        measurement = asyncio.create_task(measure_calls(send_payload, profile))
        while not measurement.done():
            operand, start_time = len(probe_latencies), time.perf_counter()
            check_equal("the sum", await clients.call_add(session, endpoint.url, operand, 1), operand + 1)
            probe_latencies.append(time.perf_counter() - start_time)
            await asyncio.sleep(_PROBE_INTERVAL_SECONDS)
    for response in responses:
        validate_response(response)
    return replace(measurement.result(), stall_ms=max(probe_latencies) * 1000)
