"""The trust bundle, which distributes the issuer's public keys and revocation list to the agents."""

import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Protocol

from pydantic import Field

from depute.auth.signing import JwtUse, load_key, load_key_set, verify_jwt
from depute.protocol.base import Json, Model, hash_text
from depute.protocol.errors import Unauthenticated

RevocationList = dict[str, float]
"""Maps a subject (`token:ID`, `key:ID`, `assertions:KEY_ID`, `person:NAME` or `agent:NAME`) to a Unix time cutoff.

Every credential of the subject that was issued at or before the cutoff is revoked.
"""


class TrustState(Model):
    """The issuer's public keys and revocation list, which suffice to verify a token offline."""

    network_id: Annotated[str, Field(alias="network")]
    version: int
    keys: list[Json]
    revocation_list: Annotated[RevocationList, Field(alias="revoked")] = Field(default={})
    """The subjects are in the form that `pseudonymize_subject` returns."""
    retired_keys: list[Json] | None = None
    """The public keys that still verify on-behalf-of assertions, and nothing else."""

    def is_revoked(self, subject: str, issued_at: float = 0) -> bool:
        """Return whether a credential of `subject` is revoked. Omit the Unix time `issued_at` for a token or key."""
        return (cutoff := self.revocation_list.get(pseudonymize_subject(subject))) is not None and issued_at <= cutoff


class TrustSource(Protocol):
    """An object that holds the current trust state."""

    trust_state: TrustState
    """Replaced on each change and never mutated, so that an identity comparison detects changes."""


class TrustBundle(Model):
    """The issuer's current keys and revocation list for one agent. They are signed, and nothing in it is secret."""

    revision: Annotated[str, Field(alias="edition")]
    signed_trust_state: Annotated[str, Field(alias="trust")]
    rotation_chain: Annotated[list[str], Field(alias="successions")]
    """Each new issuer key, signed by its predecessor, oldest first, so that an agent can verify missed rotations."""
    certificates: dict[str, str]
    """Certificates for the agent's keys under the current signing key, by key id."""

    def derive_trust_state(self, current: TrustState) -> TrustState:
        """Return the trust state that results from applying this bundle to `current`. No revocation is undone.

        Raises:
            Unauthenticated: No chain of signatures leads from a key in `current` to this bundle.
        """
        trusted_keys = load_key_set(current.keys)
        for rotation in self.rotation_chain:
            with suppress(Unauthenticated):  # the rotation predates the oldest trusted key
                claims = verify_jwt(rotation, JwtUse.KEY_ROTATION, trusted_keys)
                if not current.is_revoked(f"key:{claims.sub}"):
                    trusted_keys.keys.append(load_key(claims.key or {}))
        bundle_claims = verify_jwt(self.signed_trust_state, JwtUse.TRUST_BUNDLE, trusted_keys)
        received = TrustState.model_validate(bundle_claims.trust_state)
        if received.version <= current.version:
            return current
        # An issuer that was restored from a backup may list a key that it had retired.
        valid_keys = [key for key in received.keys if not current.is_revoked(f"key:{key['kid']}")]
        revocation_list = merge_revocation_lists(current.revocation_list, received.revocation_list)
        return received.model_copy(update={"keys": valid_keys, "revocation_list": revocation_list})


def pseudonymize_subject(subject: str) -> str:
    """Hash a `person:` subject, because trust bundles are public. Return any other `subject` unchanged."""
    return f"person:{hash_text(subject)}" if subject.startswith("person:") else subject


def merge_revocation_lists(first: Mapping[str, float], second: Mapping[str, float]) -> RevocationList:
    """Keep the later cutoff of each subject. A token's cutoff is its expiry, after which its entry is dropped."""
    cutoffs = {subject: max(first.get(subject, 0), second.get(subject, 0)) for subject in sorted({*first, *second})}
    return {
        subject: cutoff
        for subject, cutoff in cutoffs.items()
        if not subject.startswith("token:") or cutoff > time.time()
    }
