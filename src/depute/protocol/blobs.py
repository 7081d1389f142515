"""The wire forms of a file that travels by reference. docs/reference/protocol.md describes the endpoints."""

import re
from typing import Annotated, NamedTuple, Self

from pydantic import Field

from depute.protocol.base import Model

PART_BYTES = 4 * 1024 * 1024
"""The size of every part of a file but the last."""
BASE_URL_HEADER = "depute-base-url"
"""The gateway sends the URL at which its caller reaches the agent."""
URN_PREFIX = "urn:depute:blob:"

NAME_PATTERN = r"[0-9a-f]{64}-(?:0|[1-9][0-9]{0,14})"
URN_PATTERN = re.compile(rf"{URN_PREFIX}(?P<name>{NAME_PATTERN})")
LINK_PATTERN = re.compile(
    rf"https?://[\w.:\[\]-]{{1,260}}(?:/[\w.~%@+-]{{0,200}}){{0,16}}?/blobs/(?P<task_id>[\w.-]{{1,200}})"
    rf"/(?P<name>{NAME_PATTERN})\?expires=[0-9]+&signature=[0-9a-f]{{32}}"
)
"""A signed download URL, which replaces a URN in the artifacts of a response."""


class BlobReference(NamedTuple):
    """The content address of a file. It grants nothing: it resolves only among the files of one task."""

    sha256: str
    size: int

    @classmethod
    def from_name(cls, name: str) -> Self:
        """Parse a `name` that matches `NAME_PATTERN`."""
        sha256, _, size = name.partition("-")
        return cls(sha256, int(size))

    @classmethod
    def from_url(cls, url: object) -> Self | None:
        """Return the reference in `url`, or None if it is not a blob's URN."""
        match = URN_PATTERN.fullmatch(url) if isinstance(url, str) else None
        return cls.from_name(match["name"]) if match else None

    @property
    def name(self) -> str:
        """The path segment that identifies the file."""
        return f"{self.sha256}-{self.size}"

    @property
    def urn(self) -> str:
        """The value of `File.url` in messages and task logs."""
        return URN_PREFIX + self.name


class Manifest(Model):
    """The SHA-256 hashes of a file's parts, in order."""

    parts: Annotated[list[Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]], Field(fail_fast=True)]


class UploadStatus(Model):
    """An agent's limits, and the names of the `files` that it holds for one idempotency key."""

    max_request_bytes: int
    max_upload_bytes: int
    files: list[str]


def get_base64_length(byte_count: int) -> int:
    """Return the size of `byte_count` bytes inside a JSON message."""
    return (byte_count + 2) // 3 * 4
