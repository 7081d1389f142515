"""`BlobStore` on obstore, which is imported when the first blob is used."""

import asyncio
import logging
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from depute.errors import SetupError
from depute.protocol.errors import Unavailable

if TYPE_CHECKING:
    from obstore.store import ObjectStore

logger = logging.getLogger("depute.store")

DIRECTORY_NAME = "blobs"
"""The default store's directory, beside an agent's SQLite file."""


class ObjectBlobStore:
    """Implements `BlobStore` on the result of `create_store`. `location` names it in the log."""

    def __init__(self, create_store: Callable[[], ObjectStore], location: str) -> None:
        self._create_store = create_store
        self._location = location

    @cached_property
    def _store(self) -> ObjectStore:
        return self._create_store()

    async def put(self, key: str, content: bytes) -> None:
        await self._run(self._put_object, key, content)

    async def get(self, key: str) -> bytes | None:
        return await self._run(self._get_object, key)

    async def list_keys(self, prefix: str) -> list[str]:
        return await self._run(self._list_objects, prefix)

    async def delete_prefix(self, prefix: str) -> None:
        await self._run(self._delete_objects, prefix)

    async def _run[**P, T](self, operation: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        from obstore.exceptions import BaseError

        try:
            return await asyncio.to_thread(operation, *args, **kwargs)
        except (BaseError, OSError) as error:
            logger.error("The blob store %s failed: %s", self._location, _describe_error(error))
            raise Unavailable("The agent's blob store failed. Its log has the cause. Retry later.") from error

    def _put_object(self, key: str, content: bytes) -> None:
        self._store.put(key, content, use_multipart=False)

    def _get_object(self, key: str) -> bytes | None:
        try:
            return self._store.get(key).bytes().to_bytes()
        except FileNotFoundError:
            return None

    def _list_objects(self, prefix: str) -> list[str]:
        return [item["path"] for item in self._store.list(prefix).collect()]

    def _delete_objects(self, prefix: str) -> None:
        if keys := self._list_objects(prefix):
            self._store.delete(keys)


class DirectoryBlobStore(ObjectBlobStore):
    """Keeps each blob in a file under `directory`, which is created on first use."""

    def __init__(self, directory: Path) -> None:
        super().__init__(self._create_local_store, str(directory))
        self._directory = directory.absolute()

    def _create_local_store(self) -> ObjectStore:
        from obstore.store import LocalStore

        self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        return LocalStore(self._directory)

    def _put_object(self, key: str, content: bytes) -> None:
        super()._put_object(key, content)  # an atomic rename, but no fsync
        path = self._directory / key
        new_directories = path.parents[: key.count("/") + 2] if os.name == "posix" else ()
        for entry in (path, *new_directories):
            descriptor = os.open(entry, os.O_RDWR if entry is path else os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def _delete_objects(self, prefix: str) -> None:
        with suppress(FileNotFoundError):  # a listing would omit the temporary file of an interrupted write
            shutil.rmtree(self._directory / prefix)


async def open_blob_store(url: str, name: str) -> ObjectBlobStore:
    """Return the store of the agent `name` under the s3:// or file:// `url`. Raises SetupError if it is unusable."""
    location = f"{url.rstrip('/')}/{name}"

    def create_s3_store() -> ObjectStore:
        from obstore.store import S3Store

        return S3Store.from_url(location, retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=10)})

    is_directory = urlsplit(url).scheme == "file"
    store = (
        DirectoryBlobStore(Path.from_uri(url) / name) if is_directory else ObjectBlobStore(create_s3_store, location)
    )
    try:
        await store.list_keys("startup-check/")
    except Unavailable as error:
        raise SetupError(f"Cannot use --blob-store {url}: {_describe_error(error.__cause__)}") from None
    return store


def _describe_error(error: BaseException | None) -> str:
    return str(error).partition("\n\n")[0]  # obstore appends a dump of the Rust error
