"""Agents that pass files on, and a way to make small files count as large."""

import hashlib
import random
from collections.abc import AsyncIterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from pydantic import BaseModel

from depute import Agent, File, Runtime

MAX_REQUEST_BYTES = 200_000
CONTENT = random.Random(1).randbytes(4_500_000)
"""Two parts."""
SHA256 = hashlib.sha256(CONTENT).hexdigest()
NAME = f"{SHA256}-{len(CONTENT)}"

front, back = Agent("front", "Passes files on."), Agent("back", "Processes files.")
rendered_sizes = []


class Report(BaseModel):
    title: str
    attachments: list[File]


@contextmanager
def lower_inline_limits():
    """Send files above 100 kB by reference. Servers also need `max_request_bytes=MAX_REQUEST_BYTES`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("depute.protocol.files._MAX_LOADED_BYTES", 100_000)
        patch.setattr("depute.engine.execution.artifacts._MAX_INLINE_BYTES", 100_000)
        for module in ("client.files", "engine.operations.delegate"):
            patch.setattr(f"depute.{module}.MAX_INLINE_ARGUMENT_BYTES", 100_000)
        yield


def create_file(content):
    """Return a file whose path no longer exists."""
    with TemporaryDirectory() as directory:
        (path := Path(directory, "data.bin")).write_bytes(content)
        return File.from_path(path)


def render_file(size: int) -> File:
    rendered_sizes.append(size)
    return create_file(CONTENT[:size])


@back.skill(effect="pure")
async def reverse(file: File, runtime: Runtime) -> File:
    """Use to reverse the bytes of a file."""
    return create_file(b"".join([chunk async for chunk in runtime.stream_file(file)])[::-1])


@back.skill(effect="pure")
def echo(file: File) -> File:
    """Use to return a file unchanged."""
    return file


@back.skill(effect="pure")
def build_report(size: int) -> Report:
    """Use to build a report with an attachment."""
    return Report(title="Q1", attachments=[File(name="q1.bin", content=CONTENT[:size])])


@back.skill(effect="pure")
async def stream_pages(count: int) -> AsyncIterator[File]:
    """Use to stream files of 60 kB."""
    for index in range(count):
        yield File(content=bytes([index]) * 60_000)


@back.skill(effect="consequential")
async def publish(file: File, runtime: Runtime) -> str:
    """Use to publish a file, and get its hash."""
    return hashlib.sha256(await runtime.read(file)).hexdigest()


@back.skill(effect="pure")
async def read_url(url: str, runtime: Runtime) -> int:
    """Use to count the bytes at a URL."""
    return len(await runtime.read(File(url=url)))


@front.skill(effect="pure")
async def reverse_twice(file: File, runtime: Runtime) -> File:
    """Use to reverse a file twice."""
    reversed_file = await runtime.delegate("back.reverse", {"file": file})
    return await runtime.delegate("back.reverse", {"file": reversed_file})


@front.skill(effect="pure")
async def review(file: File, runtime: Runtime) -> Report:
    """Use to collect files from an argument, a step and a child, and to return them after a question."""
    rendered = await runtime.step(render_file, 300_000)
    reversed_file = await runtime.delegate("back.reverse", {"file": create_file(CONTENT[:400_000])}, returns=File)
    title = await runtime.ask_caller("Which title?")
    return Report(title=title, attachments=[file, rendered, reversed_file])
