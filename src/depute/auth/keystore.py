"""The issuer's keystore: its private keys, the agents' public keys, and the revocation list."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from filelock import FileLock
from pydantic import Field

from depute.auth.data_directory import read_private_file, write_private_file
from depute.auth.signing import JwtUse, create_claims, generate_key, get_public_jwk, get_timestamp, load_key, sign_jwt
from depute.auth.trust_bundle import RevocationList, TrustState, merge_revocation_lists, pseudonymize_subject
from depute.errors import SetupError
from depute.protocol.base import Json, Model
from depute.protocol.directory import HEARTBEAT_SECONDS
from depute.protocol.models import generate_id

KEYSTORE_FILE = "issuer.json"
PROPAGATION_SECONDS = 3 * HEARTBEAT_SECONDS
"""The time allowed for a keystore change to reach every replica and every running agent."""
_LOCK_TIMEOUT_SECONDS = 10


class KeyRecord(Model):
    """One key in the keystore. Times are Unix timestamps in seconds."""

    jwk: Json = Field(repr=False)
    """The private key for the issuer, or the public key for an agent."""
    created_at: Annotated[float, Field(alias="created")]
    agent: str | None = None
    """The name of the agent that owns the key, or None for the issuer."""
    scopes: list[str] = Field(default=[])
    updated_at: Annotated[float, Field(alias="changed")] = 0.0

    @property
    def id(self) -> str:
        """The key id (`kid`)."""
        return str(self.jwk["kid"])


class Keystore(Model):
    """The content of the keystore file. Changes only add keys or revocations, so copies can be merged in any order."""

    network_id: Annotated[str, Field(alias="network")]
    version: int
    keys: list[KeyRecord]
    """The valid keys, oldest first."""
    rotation_chain: Annotated[list[str], Field(alias="successions")] = Field(default=[])
    """One JWT for each rotation of the issuer key, in which the previous key signs the new one."""
    revocation_list: Annotated[RevocationList, Field(alias="revoked")] = Field(default={})
    retired_keys: list[Json] | None = None
    """The public parts of the issuer's retired keys, which open tasks need for their on-behalf-of assertions."""

    @classmethod
    def generate(cls) -> Keystore:
        """Return the keystore of a new network, with one issuer key."""
        return cls(
            network_id=generate_id(), version=1, keys=[KeyRecord(jwk=generate_key(), created_at=get_timestamp())]
        )

    def get_keys(self, agent_name: str | None) -> list[KeyRecord]:
        """Return the keys of `agent_name`, or the issuer's keys for None, oldest first."""
        return [key for key in self.keys if key.agent == agent_name]

    def is_agent_revoked(self, agent_name: str) -> bool:
        """Return whether the agent has been revoked and has not been given a new key since."""
        return f"agent:{agent_name}" in self.revocation_list and not self.get_keys(agent_name)

    def get_signing_key(self) -> KeyRecord:
        """Return the newest issuer key that has had time to propagate to the agents, or else the oldest."""
        issuer_keys = self.get_keys(None)
        propagated_keys = (key for key in reversed(issuer_keys) if time.time() >= key.created_at + PROPAGATION_SECONDS)
        return next(propagated_keys, issuer_keys[0])

    def build_trust_state(self) -> TrustState:
        """Return the public view of the keystore: the issuer's public keys and the pseudonymized revocation list."""
        return TrustState(
            network_id=self.network_id,
            version=self.version,
            keys=[get_public_jwk(key.jwk) for key in self.get_keys(None)],
            revocation_list={pseudonymize_subject(subject): cutoff for subject, cutoff in self.revocation_list.items()},
            retired_keys=self.retired_keys,
        )

    def rotate_issuer_key(self) -> KeyRecord:
        """Add and return a new issuer key. The previous keys stay valid until they are revoked."""
        key = KeyRecord(jwk=generate_key(), created_at=get_timestamp())
        claims = create_claims(JwtUse.KEY_ROTATION, key.id)
        claims.key = get_public_jwk(key.jwk)
        self.rotation_chain.append(sign_jwt(claims, load_key(self.get_keys(None)[-1].jwk)))
        self.keys.append(key)
        return key

    def register_agent_key(self, agent_name: str, jwk: Json, scopes: Iterable[str]) -> KeyRecord:
        """Add the public part of `jwk` as a key of `agent_name`, or replace its `scopes` if it is registered."""
        existing_key = next((key for key in self.keys if key.id == jwk["kid"]), None)
        revoked_at = self.revocation_list.get(f"agent:{agent_name}", 0)
        registered_key = KeyRecord(
            jwk=get_public_jwk(jwk),
            created_at=existing_key.created_at if existing_key else max(get_timestamp(), revoked_at + 0.001),
            agent=agent_name,
            scopes=sorted(scopes),
            updated_at=get_timestamp(),
        )
        self.keys = [*(key for key in self.keys if key is not existing_key), registered_key]
        return registered_key

    def revoke_subject(self, subject: str, cutoff: float | None = None) -> None:
        """Revoke what was issued to `subject` up to the Unix time `cutoff` (default: now). See `RevocationList`."""
        self.revocation_list = merge_revocation_lists(self.revocation_list, {subject: cutoff or get_timestamp()})

    def retire_key(self, key: KeyRecord) -> None:
        """Revoke `key`. An issuer key's assertions stay valid until the subject `assertions:ID` is revoked too."""
        self.revoke_subject(f"key:{key.id}")
        if key.agent is None:
            self.retired_keys = [*(self.retired_keys or ()), get_public_jwk(key.jwk)]

    def advance_version(self) -> None:
        """The version follows the clock, so that an edit of a restored backup supersedes the agents' copies."""
        self.version = max(self.version + 1, time.time_ns() // 1_000_000)

    def merge_with(self, other: Keystore) -> Keystore:
        """Return the union of both keystores, without revoked keys. Neither is modified."""
        revocation_list = merge_revocation_lists(self.revocation_list, other.revocation_list)
        latest_by_id = {key.id: key for key in sorted([*self.keys, *other.keys], key=lambda key: key.updated_at)}
        keys = [
            key
            for key in sorted(latest_by_id.values(), key=lambda key: (key.created_at, key.id))
            if f"key:{key.id}" not in revocation_list
            and not (key.agent and key.created_at <= revocation_list.get(f"agent:{key.agent}", 0))
        ]
        older, newer = sorted((self, other), key=lambda keystore: keystore.version)
        rotation_chain = list(dict.fromkeys([*newer.rotation_chain, *older.rotation_chain]))
        retired = {jwk["kid"]: jwk for keystore in (self, other) for jwk in keystore.retired_keys or ()}
        retired_keys = [retired[key_id] for key_id in sorted(retired) if f"assertions:{key_id}" not in revocation_list]
        merged = newer.model_copy(
            update={
                "keys": keys,
                "rotation_chain": rotation_chain,
                "revocation_list": revocation_list,
                "retired_keys": retired_keys or None,
            }
        )
        return merged if merged == newer else merged.model_copy(update={"version": newer.version + 1})


def read_keystore(directory: Path) -> Keystore:
    """Read the keystore in `directory`. Raises SetupError if it is missing, unreadable or corrupt."""
    if (keystore := read_private_file(directory / KEYSTORE_FILE, Keystore)) is None:
        raise SetupError(
            f"There are no keys in {directory}: {KEYSTORE_FILE} is missing. "
            "Start the server once, or set --data to its data directory."
        )
    return keystore


@contextmanager
def edit_keystore(directory: Path) -> Iterator[Keystore]:
    """Lock and yield the keystore in `directory`, and save any change on exit. Raises SetupError on an I/O error.

    A server that uses `directory` loads the change within a second.
    """
    with _lock_keystore(directory):
        keystore = (original := read_keystore(directory)).model_copy(deep=True)
        yield keystore
        if keystore != original:
            keystore.advance_version()
            write_private_file(directory / KEYSTORE_FILE, keystore.merge_with(keystore))  # drops the revoked keys


def merge_into_keystore(directory: Path, other: Keystore) -> None:
    """Merge `other` into the keystore file in `directory`. Raises SetupError on an I/O error."""
    with _lock_keystore(directory):
        write_private_file(directory / KEYSTORE_FILE, read_keystore(directory).merge_with(other))


@contextmanager
def _lock_keystore(directory: Path) -> Iterator[None]:
    read_keystore(directory)  # report a wrong directory before FileLock creates it
    lock = FileLock(directory / "issuer.lock", mode=0o600)
    try:
        lock.acquire(timeout=_LOCK_TIMEOUT_SECONDS)
    except OSError as error:
        cause = error.strerror or f"another process held the lock for {_LOCK_TIMEOUT_SECONDS} s"
        raise SetupError(
            f"Cannot lock the keystore in {directory} ({cause}). Check the directory's permissions, and retry."
        ) from None
    try:
        yield
    finally:
        lock.release()
