"""Lists the longest event loop stalls of a large payload, by thread CPU time, which other processes do not affect."""

import asyncio
import json
import tempfile
import time
import traceback
from asyncio.events import Handle
from pathlib import Path
from time import sleep
from typing import Annotated, Any
from unittest.mock import patch

import httpx
import typer

from bench.servers.adder import agent
from depute import offloading
from depute.server.lifecycle import run_service
from depute.server.serving import tune_garbage_collector


def _describe_callback(handle: Any) -> str:
    """Return where the asyncio task of `handle` has suspended, or else the name of its callback."""
    if not isinstance(task := getattr(handle._callback, "__self__", None), asyncio.Task):
        return str(getattr(handle._callback, "__qualname__", type(handle._callback).__name__))
    frames = [entry.frame for entry in graph.call_stack] if (graph := asyncio.capture_call_graph(task)) else []
    return " < ".join(f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" for frame in frames[1:4]) or "(ended)"


async def _measure_stalls(byte_count: int, directory: Path) -> list[tuple[float, str]]:
    rows = [{"id": index, "name": f"row {index:06}", "note": "word " * 10} for index in range(byte_count // 100)]
    message = {"role": "ROLE_USER", "parts": [{"data": {"value": rows}}], "metadata": {"skillId": "echo_rows"}}
    envelope = {"jsonrpc": "2.0", "id": 1, "method": "SendMessage"}
    bodies = [
        json.dumps(envelope | {"params": {"message": message | {"messageId": name}}})
        for name in ("warm-up", "measured")
    ]
    del rows, message
    app, stalls, run_handle = agent.app(data=directory, anonymous=True, public_url="http://localhost"), [], Handle._run

    def record_pause(seconds: float) -> None:
        """The offloading thread may hold the GIL for as long as it computes between two pauses."""
        if (resumed_at := offloading._current_thread.resumed_at) is not None:
            stalls.append((time.thread_time() - resumed_at, f"thread: {traceback.extract_stack(limit=3)[0].name}"))
        sleep(seconds)

    def run_timed(handle: Handle) -> None:
        started_at = time.thread_time()
        run_handle(handle)
        if (seconds := time.thread_time() - started_at) > 0.003:
            stalls.append((seconds, _describe_callback(handle)))

    async with run_service(app.state.service), httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
        tune_garbage_collector()
        with patch.object(Handle, "_run", run_timed), patch.object(time, "sleep", record_pause):
            for body in bodies:
                stalls.clear()
                response = await client.post("http://localhost/", content=body, headers={"a2a-version": "1.0"})
                await asyncio.sleep(0.1)
                if b"TASK_STATE_COMPLETED" not in response.content[:1000]:
                    raise RuntimeError(f"The call failed: {response.text[:500]}")
    return stalls


def main(byte_count: Annotated[int, typer.Option(min=100, help="The size of the rows.")] = 8_000_000) -> None:
    """Echo rows through an agent in this process, and print each stall, in order, with the line that ended it."""
    with tempfile.TemporaryDirectory() as directory:
        for seconds, location in asyncio.run(_measure_stalls(byte_count, Path(directory))):
            typer.echo(f"{seconds * 1000:7.1f} ms  {location}")


if __name__ == "__main__":
    typer.run(main)
