"""Sign-in links for the local user. A link ends up in logs and browser history, so it has a code, not a token."""

import secrets
import time
from datetime import timedelta

from depute.broker_api import LOCAL_USER, ConditionalWrite, Issuer, Storage
from depute.protocol.base import hash_text
from depute.protocol.errors import Unauthenticated

_CODE_LIFETIME_SECONDS = timedelta(minutes=15).total_seconds()
_TOKEN_LIFETIME_SECONDS = timedelta(hours=12).total_seconds()
_NAMESPACE = "sign-in-codes"


class SignInCodes:
    """The unused single-use codes of this process, and those that a worker has shared through the database."""

    def __init__(self) -> None:
        self._expiry_by_code_hash: dict[str, float] = {}

    def create_link(self, url: str) -> str:
        """Return a sign-in link for the console at `url`. It expires after 15 minutes."""
        code = secrets.token_urlsafe(16)
        self._expiry_by_code_hash[hash_text(code)] = time.time() + _CODE_LIFETIME_SECONDS
        return f"{url}/#/sign-in/{code}"  # browsers do not send the fragment to a server

    async def share_codes(self, storage: Storage) -> None:
        """Move the codes to `storage`, so that any worker can redeem them, and delete the expired ones there."""
        for code_hash, expiry in (await storage.values.list_prefix(_NAMESPACE)).items():
            if float(expiry) < time.time():
                await storage.values.delete(_NAMESPACE, code_hash)
        while self._expiry_by_code_hash:
            code_hash, expires_at = self._expiry_by_code_hash.popitem()
            await storage.values.put(_NAMESPACE, code_hash, str(expires_at).encode())

    async def redeem_code(self, code: str, issuer: Issuer, storage: Storage) -> str:
        """Return an approver's token. Raises `Unauthenticated` if `code` is unknown, used or expired."""
        code_hash = hash_text(code)
        if (self._expiry_by_code_hash.pop(code_hash, 0) or await _take_shared_code(storage, code_hash)) < time.time():
            raise Unauthenticated("This link has been used, or has expired. Paste a token instead.")
        return issuer.issue_token(LOCAL_USER, approver=True, lifetime=_TOKEN_LIFETIME_SECONDS)


async def _take_shared_code(storage: Storage, code_hash: str) -> float:
    """Delete a code from `storage`, and return its expiry, or 0 if this call did not delete it."""
    expiry = await storage.values.get(_NAMESPACE, code_hash)
    if expiry and await storage.values.compare_and_set(ConditionalWrite(_NAMESPACE, code_hash, expiry, None)):
        return float(expiry)
    return 0
