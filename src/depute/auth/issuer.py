"""The token issuer and certificate authority of a network: the broker, or a standalone agent."""

import time
from collections.abc import Iterable
from datetime import timedelta
from pathlib import Path

from depute.auth.caller import OIDC_PREFIX, SCHEDULE_PREFIX, VerifiedToken
from depute.auth.card_signature import sign_card
from depute.auth.data_directory import WatchedFile, write_private_file
from depute.auth.keystore import KEYSTORE_FILE, KeyRecord, Keystore, read_keystore
from depute.auth.signing import ISSUER_AUDIENCE, Claims, JwtUse, create_claims, load_key, sign_jwt
from depute.auth.trust_bundle import TrustBundle
from depute.errors import SetupError
from depute.protocol.base import Json

TOKEN_LIFETIME_SECONDS = timedelta(days=30).total_seconds()
ASSERTION_LIFETIME_SECONDS = timedelta(days=400).total_seconds()
"""An on-behalf-of assertion must outlive its task tree, including the time that the tasks spend waiting."""


class Issuer:
    """Signs user tokens, agent certificates and trust bundles.

    Args:
        directory: The server's subdirectory of the data directory, which holds the keystore.
        create: Whether to generate a keystore if there is none.

    Raises:
        SetupError: The keystore is missing, unreadable or cannot be created.
    """

    def __init__(self, directory: Path, *, create: bool = True) -> None:
        self.directory = directory
        self._keystore_file = WatchedFile(directory / KEYSTORE_FILE)
        if create and not self._keystore_file.path.exists():
            # If two processes start concurrently, the first write wins.
            write_private_file(self._keystore_file.path, Keystore.generate(), replace=False)
        self._set_keystore(read_keystore(directory))

    def refresh_keys(self) -> None:
        """Reload a changed keystore, and switch to a new signing key once it has propagated. Raises SetupError."""
        keystore = read_keystore(self.directory) if self._keystore_file.has_changed() else self.keystore
        if keystore != self.keystore or keystore.get_signing_key().id != self.key_id:
            self._set_keystore(keystore)

    def _set_keystore(self, keystore: Keystore) -> None:
        signing_key = keystore.get_signing_key()
        self.keystore, self.key_id, self._signing_key = keystore, signing_key.id, load_key(signing_key.jwk)
        self.trust_state = keystore.build_trust_state()
        self.jwks: Json = {"keys": self.trust_state.keys}
        self.key_revision = f"{keystore.version} {signing_key.id}"
        self._bundle_cache: dict[str | None, TrustBundle] = {}

    def sign_card(self, card: Json) -> Json:
        """Return a copy of `card` that is signed with the current signing key."""
        return sign_card(card, self._signing_key)

    def issue_token(
        self,
        person: str,
        *,
        approver: bool = False,
        scopes: Iterable[str] = (),
        lifetime: float = TOKEN_LIFETIME_SECONDS,
        audience: str = ISSUER_AUDIENCE,
    ) -> str:
        """Return a bearer token for the user `person`, valid at `audience` for `lifetime` seconds.

        Raises:
            SetupError: `person` has a prefix that is reserved for OpenID Connect users or for schedules.
        """
        if person.startswith(SCHEDULE_PREFIX):
            raise SetupError(f"The name {person!r} has the prefix {SCHEDULE_PREFIX!r}, which is reserved. Omit it.")
        if person.startswith(OIDC_PREFIX):
            raise SetupError(
                f"The name {person!r} has the prefix {OIDC_PREFIX!r}, which is reserved for users of the "
                "OpenID Connect provider. Use a name without that prefix."
            )
        return self._sign_token(create_claims(JwtUse.TOKEN, person, lifetime), approver, scopes, audience)

    def exchange_token(self, original: VerifiedToken, audience: str, lifetime: float) -> str:
        """Return a token for the same user that is valid only at `audience`, for at most `lifetime` seconds.

        It expires no later than `original`, and is revoked with it.
        """
        caller, claims = original.caller, create_claims(JwtUse.TOKEN, original.caller.name)
        claims.iat, claims.exp = original.issued_at, min(original.expires_at, time.time() + lifetime)
        claims.revocation_subjects = list(original.revocation_subjects)
        return self._sign_token(claims, caller.approver, caller.scopes, audience)

    def _sign_token(self, claims: Claims, approver: bool, scopes: Iterable[str], audience: str) -> str:
        claims.aud, claims.approver, claims.scopes = audience, approver or None, sorted(scopes) or None
        if audience != ISSUER_AUDIENCE:  # the agent that receives this token may delegate on behalf of the user
            assertion_claims = create_claims(JwtUse.ASSERTION, claims.sub, ASSERTION_LIFETIME_SECONDS)
            claims.assertion = sign_jwt(assertion_claims, self._signing_key)
        return sign_jwt(claims, self._signing_key)

    def issue_certificate(self, key: KeyRecord) -> str:
        """Return a JWT that binds the public `key` to its agent's name and scopes."""
        claims = create_claims(JwtUse.CERTIFICATE, key.agent or "")
        claims.iat, claims.key, claims.scopes = key.created_at, key.jwk, key.scopes or None
        return sign_jwt(claims, self._signing_key)

    def is_agent_revoked(self, agent_name: str) -> bool:
        """Return whether the agent has been revoked and has not been given a new key since."""
        return self.keystore.is_agent_revoked(agent_name)

    def get_trust_bundle(self, agent_name: str) -> TrustBundle:
        """Return the current trust bundle, with a certificate for each key of `agent_name`."""
        agent_keys = self.keystore.get_keys(agent_name)
        cache_key = agent_name if agent_keys else None  # unknown names share one entry, which bounds the cache
        if cache_key not in self._bundle_cache:
            claims = create_claims(JwtUse.TRUST_BUNDLE, self.keystore.network_id)
            claims.trust_state = self.trust_state.to_dict()
            self._bundle_cache[cache_key] = TrustBundle(
                revision=self.key_revision,
                signed_trust_state=sign_jwt(claims, self._signing_key),
                rotation_chain=self.keystore.rotation_chain,
                certificates={key.id: self.issue_certificate(key) for key in agent_keys},
            )
        return self._bundle_cache[cache_key]
