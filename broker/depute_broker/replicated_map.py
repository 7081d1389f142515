"""An in-memory copy of one namespace of the key-value store, which any replica of the broker may change."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from depute.broker_api import ConditionalWrite, Storage
from depute.protocol.models import generate_id

_MAX_SINGLE_READS = 20
_FULL_RELOAD_INTERVAL_SECONDS = 60.0
"""A writer may crash between writing a value and its version, so all values are reloaded periodically."""


class ReplicatedMap:
    """Each write also stores a small version token, so that `sync` detects changes without reading the values.

    Args:
        storage: The broker's storage.
        namespace: The namespace of the values.
        on_change: Called with the key and the new value, or None after a deletion, for local and remote changes.
    """

    def __init__(self, storage: Storage, namespace: str, on_change: Callable[[str, bytes | None], None]) -> None:
        self.entries: dict[str, bytes] = {}
        self._storage, self._namespace, self._on_change = storage, namespace, on_change
        self._versions_namespace = f"{namespace} stamps"
        self._versions: dict[str, bytes] = {}
        self._written_keys: set[str] = set()
        self._failed_keys: set[str] = set()
        """The keys of writes that raised, but may have changed the stored value."""
        self._next_full_reload_at = 0.0

    async def sync(self) -> None:
        """Load the changes of other replicas. Calls must not overlap."""
        while self._failed_keys:
            key = self._failed_keys.pop()
            with self._track_failure(key):
                await self._publish_change(key, await self._read_value(key))
        self._written_keys.clear()
        versions = await self._storage.values.list_prefix(self._versions_namespace)
        keys = {key for key, _ in versions.items() ^ self._versions.items()}
        if len(keys) > _MAX_SINGLE_READS or time.monotonic() >= self._next_full_reload_at:
            values: dict[str, bytes | None] = {**await self._storage.values.list_prefix(self._namespace)}
            keys, self._next_full_reload_at = {*values, *self.entries}, time.monotonic() + _FULL_RELOAD_INTERVAL_SECONDS
        else:
            values = {key: await self._read_value(key) for key in keys}
        for key in keys - self._written_keys:  # a concurrent local write may be newer than the value that was read
            self._apply_change(key, values.get(key))
        self._versions = versions | dict.fromkeys(self._written_keys, b"")

    async def put(self, key: str, value: bytes | None) -> None:
        """Store `value`, or delete `key` if it is None."""
        with self._track_failure(key):
            await self._write_value(self._namespace, key, value)
            await self._publish_change(key, value)

    async def update(
        self, key: str, transform: Callable[[bytes | None], bytes | None], *, in_thread: bool = False
    ) -> None:
        """Apply `transform` to the stored value with compare-and-set, retrying on conflict. None means no value.

        Args:
            in_thread: Whether to run `transform` off the event loop.
        """
        while True:
            old = await self._read_value(key)
            new = await asyncio.to_thread(transform, old) if in_thread else transform(old)
            with self._track_failure(key):
                if await self._storage.values.compare_and_set(ConditionalWrite(self._namespace, key, old, new)):
                    return await self._publish_change(key, new)

    @contextmanager
    def _track_failure(self, key: str) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._failed_keys.add(key)
            raise

    async def _read_value(self, key: str) -> bytes | None:
        return await self._storage.values.get(self._namespace, key)

    async def _write_value(self, namespace: str, key: str, value: bytes | None) -> None:
        values = self._storage.values
        await (values.delete(namespace, key) if value is None else values.put(namespace, key, value))

    async def _publish_change(self, key: str, value: bytes | None) -> None:
        self._written_keys.add(key)
        self._versions[key] = b""  # forces a reload, in case another replica wrote the key concurrently
        self._apply_change(key, value)
        await self._write_value(self._versions_namespace, key, None if value is None else generate_id().encode())

    def _apply_change(self, key: str, value: bytes | None) -> None:
        if value != self.entries.get(key):
            if value is None:
                del self.entries[key]
            else:
                self.entries[key] = value
            self._on_change(key, value)
