"""Replaces the URNs in the artifacts of a response by signed download URLs, which any A2A client can fetch."""

import hmac
import logging
import os
import re
from collections.abc import Awaitable, Callable
from typing import Any

from pydantic_core import from_json, to_json

from depute.clock import Clock
from depute.errors import DeputeError
from depute.protocol.blobs import URN_PATTERN, URN_PREFIX
from depute.protocol.errors import Forbidden
from depute.retry import call_with_retry
from depute.storage.interfaces import ConditionalWrite, KeyValueStore

logger = logging.getLogger("depute.tasks")

_URN_MARKER = URN_PREFIX.encode()
_PERIOD_SECONDS = 3600
"""A URL is the same throughout one period, and expires at the end of the next."""
_KEY_LOCATION = ("blobs", "link-key")
_KEY_RETRY_TIMEOUT = 10.0


class FileLinks:
    """Signs and verifies download URLs, with a key that the agent's replicas share through `values`."""

    def __init__(self, values: KeyValueStore, clock: Clock, get_public_url: Callable[[], Awaitable[str]]) -> None:
        self._values, self._clock, self._get_public_url = values, clock, get_public_url
        self._key: bytes | None = None

    async def add_links(self, body: bytes, get_base_url: Callable[[], str] | None = None) -> bytes:
        """Return the JSON `body` of an A2A result or event, with a URL in place of each URN in an artifact.

        Without `get_base_url`, which derives the agent's URL from an HTTP request, its public URL is used.
        """
        if _URN_MARKER not in body:
            return body
        key, document = await self._load_key(), from_json(body)
        try:
            base_url = to_json(get_base_url() if get_base_url else await self._get_public_url()).decode()[1:-1]
        except DeputeError as error:  # the result matters more than its URLs
            logger.warning("A large file gets no download URL: %s", error)
            return body
        expires = str((int(self._clock.now().timestamp()) // _PERIOD_SECONDS + 2) * _PERIOD_SECONDS)

        def link_artifacts(node: Any) -> None:
            def build_link(match: re.Match[str]) -> str:
                task_id, name = node.get("taskId") or node["id"], match["name"]
                signature = _compute_signature(key, task_id, name, expires)
                return f"{base_url}/blobs/{task_id}/{name}?expires={expires}&signature={signature}"

            for field, value in node.items():
                if field in ("artifact", "artifacts"):
                    node[field] = from_json(URN_PATTERN.sub(build_link, to_json(value).decode()))
                elif field in ("result", "task", "artifactUpdate", "tasks"):
                    for item in value if isinstance(value, list) else [value]:
                        link_artifacts(item)

        link_artifacts(document)
        return to_json(document)

    async def verify_link(self, task_id: str, name: str, expires: str, signature: str) -> None:
        """Raise Forbidden unless these are the fields of a URL from `add_links` that has not expired."""
        expected = _compute_signature(await self._load_key(), task_id, name, expires)
        if not hmac.compare_digest(signature.encode(), expected.encode()):
            raise Forbidden("The signature of the file's URL is invalid.")
        if int(expires) < self._clock.now().timestamp():
            raise Forbidden(f"The file's URL has expired. Read task {task_id} again to get a new one.")

    async def _load_key(self) -> bytes:
        async def get_or_create() -> bytes | None:
            if (key := await self._values.get(*_KEY_LOCATION)) is None:
                await self._values.compare_and_set(ConditionalWrite(*_KEY_LOCATION, None, os.urandom(32)))
            return key

        while self._key is None:
            self._key = await call_with_retry(get_or_create, _KEY_RETRY_TIMEOUT) or self._key
        return self._key


def _compute_signature(key: bytes, *fields: str) -> str:
    return hmac.digest(key, to_json(fields), "sha256").hex()[:32]
