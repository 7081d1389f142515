"""An agent's credentials in a network: enrollment, and the tokens that the agent signs for its own requests."""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from pydantic import Field

from depute.auth.card_signature import sign_card
from depute.auth.data_directory import BROKER_NAME, WatchedFile, read_private_file, write_private_file
from depute.auth.issuer import ASSERTION_LIFETIME_SECONDS, Issuer
from depute.auth.keystore import KEYSTORE_FILE, Keystore, edit_keystore
from depute.auth.signing import (
    JwtUse,
    create_claims,
    generate_key,
    get_public_jwk,
    load_key,
    load_key_set,
    sign_jwt,
    verify_jwt,
)
from depute.auth.trust_bundle import TrustBundle, TrustState
from depute.errors import SetupError
from depute.protocol.base import Json, Model
from depute.protocol.errors import Unauthenticated

CREDENTIALS_FILE = "membership.json"
_TRUST_CACHE_FILE = "trust.json"
_TOKEN_LIFETIME_SECONDS = 600.0


class AgentCredentials(Model):
    """An agent's private key and certificate. Only enrollment writes them, so an agent cannot undo a key rotation."""

    key: Json = Field(repr=False)
    certificate: str
    trust_state: Annotated[TrustState, Field(alias="trust")]


class TrustCache(Model):
    """The verified content of the last trust bundle, which the agent persists across restarts."""

    trust_state: Annotated[TrustState, Field(alias="trust")]
    certificates: dict[str, str]


def enroll_agent(
    data_directory: Path, agent_name: str, issuer: Issuer, scopes: Iterable[str] = (), *, rotate_key: bool = False
) -> None:
    """Write a key, certified by `issuer`, to the agent's subdirectory of `data_directory`, unless it has one.

    Non-empty `scopes` replace the agent's scopes. `rotate_key` always generates a key, also for a revoked agent.

    Raises:
        SetupError: The agent needs a key but is revoked and `rotate_key` is false, or a file cannot be accessed.
    """
    # An agent that is already enrolled does not lock and copy the keystore.
    if rotate_key or scopes or not _read_credentials(data_directory, agent_name, issuer.keystore):
        enroll_agents(data_directory, [agent_name], issuer, scopes, rotate_key=rotate_key)


def enroll_agents(
    data_directory: Path,
    agent_names: Iterable[str],
    issuer: Issuer,
    scopes: Iterable[str] = (),
    *,
    rotate_key: bool = False,
) -> None:
    """Enroll each of `agent_names` as `enroll_agent` does, with a single write of the keystore."""
    scopes, enrollments = list(scopes), []
    with edit_keystore(issuer.directory) as keystore:
        for agent_name in dict.fromkeys(agent_names):
            credentials = None if rotate_key else _read_credentials(data_directory, agent_name, keystore)
            agent_keys = keystore.get_keys(agent_name)
            if credentials and (not scopes or all(key.id != credentials.key["kid"] for key in agent_keys)):
                continue
            if keystore.is_agent_revoked(agent_name) and not rotate_key:
                raise SetupError(
                    f"Agent {agent_name} has been revoked. To enroll it again, run `depute keys rotate {agent_name}`."
                )
            private_jwk = credentials.key if credentials else generate_key()
            agent_scopes = scopes or (agent_keys[-1].scopes if agent_keys else ())
            key = keystore.register_agent_key(agent_name, private_jwk, agent_scopes)
            enrollments.append((agent_name, private_jwk, key))
    issuer.refresh_keys()
    for agent_name, private_jwk, key in enrollments:
        credentials = AgentCredentials(
            key=private_jwk, certificate=issuer.issue_certificate(key), trust_state=issuer.trust_state
        )
        write_private_file(data_directory / agent_name / CREDENTIALS_FILE, credentials)


def _read_credentials(data_directory: Path, agent_name: str, keystore: Keystore) -> AgentCredentials | None:
    """Return None if the agent has no credentials for the network of `keystore`."""
    credentials = read_private_file(data_directory / agent_name / CREDENTIALS_FILE, AgentCredentials)
    return credentials if credentials and credentials.trust_state.network_id == keystore.network_id else None


class AgentIdentity:
    """Signs an agent's short-lived tokens and its card, and tracks the issuer's trust bundle.

    If the broker's keystore is in `data_directory`, the agent `agent_name` is enrolled automatically.

    Raises:
        SetupError: The agent has no credentials, or a file cannot be accessed.
    """

    def __init__(self, data_directory: Path, agent_name: str) -> None:
        self.name = agent_name
        self._credentials_file = WatchedFile(data_directory / agent_name / CREDENTIALS_FILE)
        self._trust_cache_path = data_directory / agent_name / _TRUST_CACHE_FILE
        if (data_directory / BROKER_NAME / KEYSTORE_FILE).exists():
            enroll_agent(data_directory, agent_name, Issuer(data_directory / BROKER_NAME))
        self._load_credentials()

    def refresh_keys(self) -> None:
        """Reload the credentials file if it has changed. Raises SetupError if it cannot be read."""
        if self._credentials_file.has_changed():
            self._load_credentials()

    def _load_credentials(self) -> None:
        path = self._credentials_file.path
        if (credentials := read_private_file(path, AgentCredentials)) is None:
            raise SetupError(
                f"Agent {self.name} has no key for the network. Set --data to the broker's data directory, or run "
                f"`depute keys issue {self.name}` on the broker's host and copy the generated file to {path.parent}."
            )
        self.trust_state, self._certificate = credentials.trust_state, credentials.certificate
        self._signing_key, self._key_id = load_key(credentials.key), str(credentials.key["kid"])
        self.key_revision = self._key_id
        self.jwks: Json = {"keys": [get_public_jwk(credentials.key)]}
        self.bundle_revision = ""
        """The revision of the last trust bundle that was applied."""
        self._token_cache: dict[str, tuple[str, float]] = {}
        cache = read_private_file(self._trust_cache_path, TrustCache)
        if (
            cache
            and cache.trust_state.network_id == self.trust_state.network_id
            and cache.trust_state.version >= self.trust_state.version
        ):
            self._apply_trust_cache(cache)

    def _apply_trust_cache(self, cache: TrustCache) -> None:
        self.trust_state = cache.trust_state
        self._certificate, self._token_cache = cache.certificates.get(self._key_id, self._certificate), {}

    def apply_trust_bundle(self, bundle: TrustBundle) -> None:
        """Verify and persist `bundle`. One that is older than the current trust state does not roll it back.

        Raises:
            Unauthenticated: `bundle` is not signed by this network's issuer.
        """
        try:
            trust_state = bundle.derive_trust_state(self.trust_state)
        except Unauthenticated:
            raise Unauthenticated(
                f"The broker's trust bundle is not signed by the issuer that enrolled agent {self.name}. "
                f"Check --broker, or enroll the agent in that network with `depute keys issue {self.name}`."
            ) from None
        certificate = bundle.certificates.get(self._key_id)
        if not (certificate and self._certifies_own_key(certificate, trust_state)):
            certificate = self._certificate
        self._apply_trust_cache(cache := TrustCache(trust_state=trust_state, certificates={self._key_id: certificate}))
        write_private_file(self._trust_cache_path, cache)
        self.bundle_revision = bundle.revision

    def _certifies_own_key(self, certificate: str, trust_state: TrustState) -> bool:
        try:
            return verify_jwt(certificate, JwtUse.CERTIFICATE, load_key_set(trust_state.keys)).key in self.jwks["keys"]
        except Unauthenticated:
            return False

    def get_scopes(self) -> frozenset[str]:
        """Return the scopes in the agent's certificate, or none if the issuer key that signed it is retired."""
        try:
            claims = verify_jwt(self._certificate, JwtUse.CERTIFICATE, load_key_set(self.trust_state.keys))
        except Unauthenticated:
            return frozenset()
        return frozenset(claims.scopes or ())

    def sign_card(self, card: Json) -> Json:
        """Return a copy of `card` that is signed with the agent's key."""
        return sign_card(card, self._signing_key)

    def get_token(self, audience: str) -> str:
        """Return a bearer token for `audience`. It is cached for half of its lifetime."""
        token, renew_at = self._token_cache.get(audience, ("", 0.0))
        if time.time() >= renew_at:
            claims = create_claims(JwtUse.TOKEN, self.name, _TOKEN_LIFETIME_SECONDS)
            claims.aud, claims.certificate = audience, self._certificate
            token = sign_jwt(claims, self._signing_key)
            self._token_cache[audience] = token, claims.iat + _TOKEN_LIFETIME_SECONDS / 2
        return token

    def get_schedule_assertion(self, schedule_id: str) -> str:
        """Return an on-behalf-of assertion for one of this agent's schedules, signed with its current key."""
        assertion, renew_at = self._token_cache.get(schedule_id, ("", 0.0))
        if time.time() >= renew_at:
            claims = create_claims(JwtUse.ASSERTION, schedule_id, ASSERTION_LIFETIME_SECONDS)
            claims.certificate = self._certificate
            assertion = sign_jwt(claims, self._signing_key)
            self._token_cache[schedule_id] = assertion, claims.iat + _TOKEN_LIFETIME_SECONDS
        return assertion
