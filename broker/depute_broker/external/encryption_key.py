"""The key that encrypts the credentials of external agents. Unless replicas share it, it is not in the database."""

import hashlib
import secrets
from pathlib import Path

from joserfc.jwk import OctKey
from pydantic import Field

from depute.broker_api import ConditionalWrite, Storage, read_private_file, write_private_file
from depute.errors import SetupError
from depute.protocol.base import Model

KEY_FILE = "credentials-key.json"
_DOCUMENT = "keys", "credentials"
"""Holds the key itself, or `_FINGERPRINT_PREFIX` and the hash of a key that is in `KEY_FILE`."""
_FINGERPRINT_PREFIX = b"key file "


class _KeyFile(Model):
    secret: str = Field(min_length=32, repr=False)


class EncryptionKeys:
    """Loads the key from the broker's `directory` or from `storage`.

    Args:
        is_shared: Replicas share `storage`, and may have no file in common, so no key file is generated.
    """

    def __init__(self, storage: Storage, directory: Path, *, is_shared: bool) -> None:
        self.keys: list[OctKey] = []
        """The current key, followed by the database's key if that is being replaced. Empty until one is needed."""
        self._values, self._path, self._is_shared = storage.values, directory / KEY_FILE, is_shared
        self._fingerprint = b""

    async def load_keys(self, *, is_required: bool) -> None:
        """Set `keys`. `is_required` means that there are credentials to encrypt or decrypt.

        Raises:
            SetupError: The database requires a key file that is missing or holds another key.
        """
        stored = await self._values.get(*_DOCUMENT)
        expects_file = bool(stored and stored.startswith(_FINGERPRINT_PREFIX))
        if is_required and not (self._is_shared or expects_file or self._path.exists()):
            write_private_file(self._path, _KeyFile(secret=secrets.token_urlsafe(32)), replace=False)
        if key_file := read_private_file(self._path, _KeyFile):
            key = hashlib.sha256(key_file.secret.encode()).digest()
            self._fingerprint = _FINGERPRINT_PREFIX + hashlib.sha256(key).hexdigest().encode()
            self.keys = [OctKey.import_key(raw) for raw in (key, None if expects_file else stored) if raw]
        elif self._is_shared and not expects_file:
            await self._values.compare_and_set(ConditionalWrite(*_DOCUMENT, None, secrets.token_bytes(32)))
            self.keys = [OctKey.import_key(await self._values.get(*_DOCUMENT) or b"")]
        if expects_file and stored != self._fingerprint:
            raise SetupError(
                f"The credentials of external agents are encrypted with the key in {self._path}, which is "
                f"{'another key' if key_file else 'missing'}. Copy that file from another replica or from a backup."
            )

    async def remove_database_key(self) -> None:
        """Replace the database's key with the key file's fingerprint. No record may still need the former."""
        if self._fingerprint:
            await self._values.put(*_DOCUMENT, self._fingerprint)
            del self.keys[1:]
