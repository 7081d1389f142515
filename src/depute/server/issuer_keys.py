"""Loads a server's token issuer, reloads its keys when they change, and replicates them through the database."""

import asyncio
import logging
from datetime import timedelta
from functools import partial
from pathlib import Path

from depute.auth.data_directory import LOCAL_ACCESS_FILE, LocalAccess, read_private_file, write_private_file
from depute.auth.issuer import Issuer
from depute.auth.keystore import KEYSTORE_FILE, Keystore, merge_into_keystore
from depute.concurrency import run_periodically
from depute.errors import SetupError
from depute.server.background import BackgroundLoops
from depute.settings import Settings
from depute.storage.interfaces import ConditionalWrite, Storage

logger = logging.getLogger("depute.server")

LOCAL_USER = "local"
KEYS_DOCUMENT = "keys", KEYSTORE_FILE
"""The namespace and key of the keystore in the key-value store."""
_SYNC_INTERVAL_SECONDS = 0.5


async def load_issuer(settings: Settings, directory: Path, storage: Storage, loops: BackgroundLoops) -> Issuer:
    """Return the issuer whose keystore is in `directory`, and add the loops that keep it current to `loops`.

    With `settings.database`, all replicas share the keys through `storage`, and the file is a copy for the CLI.

    Raises:
        SetupError: The keystore is unreadable, or belongs to another network than the one in the database.
    """
    if settings.database:
        await _initialize_shared_keystore(directory / KEYSTORE_FILE, storage)
    synchronizer = _KeySynchronizer(issuer := Issuer(directory), storage)
    if settings.database:
        await synchronizer.merge_with_database()
        loops.add("key replication", partial(run_periodically, synchronizer.replicate_keys, _SYNC_INTERVAL_SECONDS))
    # A separate loop, so that a revocation takes effect at this replica even while the database hangs.
    loops.add("key reload", partial(run_periodically, synchronizer.reload_keys, _SYNC_INTERVAL_SECONDS))
    return issuer


def write_local_access(issuer: Issuer, url: str) -> None:
    """Write `url` and a token for local clients. It may approve, since its readers can read the issuer's key too."""
    token = issuer.issue_token(LOCAL_USER, approver=True, lifetime=timedelta(days=365).total_seconds())
    LocalAccess(url=url, token=token).write_to_directory(issuer.directory)


async def _initialize_shared_keystore(path: Path, storage: Storage) -> None:
    """Store the first replica's keystore in the database, and copy the stored one to `path` if that is missing."""
    local_keystore = read_private_file(path, Keystore) or Keystore.generate()
    await storage.values.compare_and_set(ConditionalWrite(*KEYS_DOCUMENT, None, local_keystore.to_json()))
    shared_keystore = Keystore.model_validate_json(await storage.values.get(*KEYS_DOCUMENT) or b"")
    write_private_file(path, shared_keystore, replace=False)


class _KeySynchronizer:
    def __init__(self, issuer: Issuer, storage: Storage) -> None:
        self._issuer, self._values = issuer, storage.values
        self._key_id = issuer.key_id
        self._last_error = ""

    async def reload_keys(self) -> None:
        """Reload the keystore file. After a key rotation, reissue the local access token."""
        issuer = self._issuer
        try:
            issuer.refresh_keys()
            if self._key_id != issuer.key_id:
                self._key_id = issuer.key_id
                if access := read_private_file(issuer.directory / LOCAL_ACCESS_FILE, LocalAccess):
                    write_local_access(issuer, access.url)
        except SetupError as error:
            logger.error("Cannot reload the keystore, so the keys in memory remain in use. %s", error)

    async def replicate_keys(self) -> None:
        """Call `merge_with_database`, and log each distinct `SetupError` once."""
        try:
            await self.merge_with_database()
        except SetupError as error:
            if str(error) != self._last_error:
                self._last_error = str(error)
                logger.error("The keys are not shared with other replicas. %s", error)

    async def merge_with_database(self) -> None:
        issuer = self._issuer
        if (stored := await self._values.get(*KEYS_DOCUMENT)) is None:
            await self._values.compare_and_set(ConditionalWrite(*KEYS_DOCUMENT, None, issuer.keystore.to_json()))
            return
        shared_keystore = Keystore.model_validate_json(stored)
        if shared_keystore.network_id != issuer.keystore.network_id:
            raise SetupError(
                f"{issuer.directory / KEYSTORE_FILE} contains other keys than the database, so other replicas would "
                "reject its tokens. Move the file to use the database's keys, or change --database."
            )
        merged = issuer.keystore.merge_with(shared_keystore)
        if merged != shared_keystore:
            # If another replica wrote first, the next call retries.
            await self._values.compare_and_set(ConditionalWrite(*KEYS_DOCUMENT, stored, merged.to_json()))
        if merged != issuer.keystore:
            await asyncio.to_thread(merge_into_keystore, issuer.directory, merged)
            issuer.refresh_keys()
