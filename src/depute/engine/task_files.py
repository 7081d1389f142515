"""The large files of an agent's tasks, in its `BlobStore`.

A file is a manifest, `TASK/files/SHA256-SIZE`, that lists its parts, `TASK/parts/SHA256`. A key thus determines its
content, and no task shares a blob with another. A job for each task finds its blobs again once the task is deleted.
"""

import asyncio
import hashlib
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from contextlib import aclosing
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial

from pydantic import ValidationError

from depute.clock import Clock, to_microseconds
from depute.engine.log.task_log import TaskLog
from depute.protocol.blobs import PART_BYTES, URN_PREFIX, BlobReference, Manifest
from depute.protocol.errors import InternalError, InvalidParams, TaskNotFound, TooLarge
from depute.protocol.models import TERMINAL_STATES
from depute.retry import call_with_retry
from depute.settings import Settings
from depute.storage.interfaces import Job, Storage

UPLOAD_EXPIRY_SECONDS = 3600.0
"""An upload that no task has accepted is deleted this long after its last part."""
_MAX_CHECK_INTERVAL_SECONDS = 3600.0
_DELETION_DELAY_SECONDS = 60.0
_JOB_KIND = "blobs"
_BATCH_SIZE = 100
_MIN_CHARGED_BYTES = 64 * 1024
"""What a smaller blob counts toward `max_upload_bytes`, which bounds the number of blobs too."""


@dataclass(slots=True)
class _PendingUpload:
    caller_id: str
    updated: datetime
    byte_count: int = 0
    names: set[str] = field(default_factory=set)

    def is_expired(self, now: datetime) -> bool:
        return (now - self.updated).total_seconds() > UPLOAD_EXPIRY_SECONDS


class TaskFiles:
    """Writes, reads and deletes the files of tasks. Every method raises `Unavailable` if a store fails."""

    def __init__(self, storage: Storage, settings: Settings, clock: Clock) -> None:
        self._blobs, self._jobs, self._settings, self._clock = storage.blobs, storage.jobs, settings, clock
        self._tasks = storage.tasks
        self._check_interval = min(max(settings.retention, 1.0), _MAX_CHECK_INTERVAL_SECONDS)
        self._pending_uploads: dict[str, _PendingUpload] = {}
        """By task id: what this process has received within the upload expiry."""

    async def list_names(self, task_id: str) -> list[str]:
        """Return the `BlobReference.name` of each complete file of the task."""
        return [key.rpartition("/")[2] for key in await self._blobs.list_keys(f"{task_id}/files/")]

    async def receive_part(self, caller_id: str, task_id: str, sha256: str, content: bytes) -> None:
        """Store one part of an upload. Raises InvalidParams for a wrong `sha256`, and TooLarge above the quota."""
        if await _compute_sha256(content) != sha256:
            raise InvalidParams(f"The part's {len(content)} bytes do not have the SHA-256 hash {sha256[:64]}.")
        await self._reserve_upload(caller_id, task_id, sha256, len(content))
        await self._blobs.put(f"{task_id}/parts/{sha256}", content)

    async def receive_manifest(
        self, caller_id: str, task_id: str, reference: BlobReference, manifest: Manifest
    ) -> None:
        """Complete an upload. Raises InvalidParams unless the uploaded parts in `manifest` match `reference`."""
        if reference.size > (limit := self._settings.max_upload_bytes):
            raise TooLarge(f"The file has {reference.size} bytes (max_upload_bytes={limit}).")
        offsets, digest = range(0, reference.size, PART_BYTES), hashlib.sha256()
        if len(manifest.parts) != len(offsets):
            raise InvalidParams(f"A file of {reference.size} bytes has {len(offsets)} parts of {PART_BYTES} bytes.")
        for offset, sha256 in zip(offsets, manifest.parts, strict=True):
            part = await self._blobs.get(f"{task_id}/parts/{sha256}")
            if part is None or len(part) != (expected_bytes := min(PART_BYTES, reference.size - offset)):
                problem = "was not uploaded" if part is None else f"has {len(part)} bytes and not {expected_bytes}"
                raise InvalidParams(f"The part {sha256} {problem}.")
            await asyncio.to_thread(digest.update, part)
        if digest.hexdigest() != reference.sha256:
            raise InvalidParams(f"The parts do not have the SHA-256 hash {reference.sha256}.")
        await self._reserve_upload(caller_id, task_id, reference.name, len(content := manifest.to_json()))
        await self._blobs.put(f"{task_id}/files/{reference.name}", content)

    async def accept_uploads(self, task_id: str, references: Iterable[BlobReference]) -> None:
        """Put uploaded files under the task's retention. Raises InvalidParams if one of `references` is missing."""
        names = set(await self.list_names(task_id))
        if missing := [reference.urn for reference in references if reference.name not in names]:
            violation = f"{missing[0]} was not uploaded by this caller with this call's idempotency key"
            raise InvalidParams.from_violations("Nothing was run", {"url": violation})
        await self._schedule_check(task_id, self._check_interval)

    async def write_file(
        self, task_id: str, reference: BlobReference, parts: AsyncGenerator[bytes], retry_timeout: float
    ) -> None:
        """Store the file of a running task, unless it is there already. `parts` must verify `reference`."""
        key, manifest = f"{task_id}/files/{reference.name}", Manifest(parts=[])

        def retry[T](operation: Callable[[], Awaitable[T]]) -> Awaitable[T]:
            return call_with_retry(operation, retry_timeout)

        async with aclosing(parts):
            await retry(partial(self._schedule_check, task_id, self._check_interval))
            if await retry(partial(self._blobs.get, key)):
                return
            async for part in parts:
                manifest.parts.append(await _compute_sha256(part))
                await retry(partial(self._blobs.put, f"{task_id}/parts/{manifest.parts[-1]}", part))
        await retry(partial(self._blobs.put, key, manifest.to_json()))

    async def copy_files(self, source_task_id: str, target_task_id: str) -> None:
        """Give a task that continues another one its own copy of that task's files."""
        for name in await self.list_names(source_task_id):
            if reference := BlobReference.from_url(URN_PREFIX + name):
                parts = self.iter_parts(source_task_id, reference)
                await self.write_file(target_task_id, reference, parts, self._settings.patience)

    async def read_manifest(self, task_id: str, reference: BlobReference) -> Manifest:
        """Return a file's manifest. Raises TaskNotFound if the task has no such file."""
        if (content := await self._blobs.get(key := f"{task_id}/files/{reference.name}")) is None:
            raise TaskNotFound(
                f"Task {task_id} has no file {reference.urn}. A large file belongs to the task that received or "
                "created it, and reaches another task only as an argument or a result."
            )
        try:
            return Manifest.model_validate_json(content)
        except ValidationError:
            raise _build_damage_error(key) from None

    async def read_part(self, task_id: str, sha256: str) -> bytes:
        """Return the part with the hash `sha256`. Raises InternalError if it is missing or has other content."""
        part = await self._blobs.get(key := f"{task_id}/parts/{sha256}")
        if part is None or await _compute_sha256(part) != sha256:
            raise _build_damage_error(key)
        return part

    async def iter_parts(self, task_id: str, reference: BlobReference) -> AsyncGenerator[bytes]:
        """Yield a file's content. The exceptions are those of `read_manifest` and `read_part`."""
        retry_timeout = self._settings.patience
        manifest = await call_with_retry(partial(self.read_manifest, task_id, reference), retry_timeout)
        for sha256 in manifest.parts:
            yield await call_with_retry(partial(self.read_part, task_id, sha256), retry_timeout)

    async def delete_expired(self, load_task: Callable[[str], Awaitable[TaskLog | None]]) -> None:
        """Delete the blobs of deleted tasks, and the expired uploads."""
        await self._jobs.claim_orphaned(_JOB_KIND)
        now = self._clock.now()
        self._pending_uploads = {key: item for key, item in self._pending_uploads.items() if not item.is_expired(now)}
        while jobs := await self._jobs.list_due(_JOB_KIND, to_microseconds(now), _BATCH_SIZE):
            for job in jobs:
                try:
                    log = await load_task(job.key)
                except InternalError:  # a damaged task keeps its files, and must not delay the others
                    await self._schedule_check(job.key, self._check_interval)
                    continue
                if log and not log.is_tombstone:
                    await self._schedule_check(job.key, self._compute_check_delay(log))
                    continue
                for prefix in (f"{job.key}/files/", f"{job.key}/"):  # no manifest may outlive its parts
                    await self._blobs.delete_prefix(prefix)
                await self._jobs.delete(_JOB_KIND, job.key)

    def _compute_check_delay(self, log: TaskLog) -> float:
        if log.stored_state not in TERMINAL_STATES:
            return self._check_interval
        age = self._clock.now() - (log.get_last_status().status.timestamp or log.header.created)
        remaining_seconds = max(self._settings.retention - age.total_seconds(), 0)
        return min(self._check_interval, remaining_seconds + _DELETION_DELAY_SECONDS)

    async def _schedule_check(self, task_id: str, delay: float) -> None:
        await self._jobs.enqueue(Job(_JOB_KIND, task_id, b"", to_microseconds(self._clock.now()) + int(delay * 1e6)))

    async def _reserve_upload(self, caller_id: str, task_id: str, name: str, byte_count: int) -> None:
        await self._check_upload_quota(caller_id)
        upload = self._pending_uploads.setdefault(task_id, _PendingUpload(caller_id, self._clock.now()))
        if name not in upload.names:
            upload.names.add(name)
            upload.byte_count += max(byte_count, _MIN_CHARGED_BYTES)
        upload.updated = self._clock.now()
        await self._schedule_check(task_id, UPLOAD_EXPIRY_SECONDS)

    async def _check_upload_quota(self, caller_id: str) -> None:
        limit = self._settings.max_upload_bytes
        sizes = {key: item.byte_count for key, item in self._pending_uploads.items() if item.caller_id == caller_id}
        if sum(sizes.values()) <= limit + _MIN_CHARGED_BYTES:
            return
        for task_id in list(sizes):
            if await self._tasks.measure_size(task_id) is not None:  # some replica has accepted the call
                self._pending_uploads.pop(task_id, None)
                del sizes[task_id]
        if (used_bytes := sum(sizes.values())) > limit + _MIN_CHARGED_BYTES:
            raise TooLarge(
                f"This caller has uploaded {used_bytes} bytes that no task has accepted (max_upload_bytes={limit}). "
                "They expire after an hour."
            )


async def _compute_sha256(content: bytes) -> str:
    return (await asyncio.to_thread(hashlib.sha256, content)).hexdigest()


def _build_damage_error(key: str) -> InternalError:
    return InternalError(f"The blob {key} is missing or damaged. Restore the agent's blob store from a backup.")
