"""The stored records of external agents. Their registration options contain credentials, and are encrypted."""

from collections.abc import Callable
from contextlib import suppress
from typing import Annotated

from joserfc import jwe
from joserfc.errors import DecodeError
from pydantic import Field
from pydantic_core import from_json, to_json

from depute.broker_api import ConditionalWrite, Storage, verify_card
from depute.protocol.base import Json, Model
from depute.protocol.card import GRPC, AgentCard
from depute.protocol.card_reader import MAX_CARD_BYTES, parse_card
from depute.protocol.errors import InvalidAgentResponse
from depute.protocol.external import ExternalAgentRequest
from depute_broker.external.encryption_key import EncryptionKeys
from depute_broker.replicated_map import ReplicatedMap

_NAMESPACE = "outsiders"
_OPTIONS_KEY = "terms"
_JWE_REGISTRY = jwe.JWERegistry()
_JWE_REGISTRY.max_ciphertext_length = 2 * MAX_CARD_BYTES  # fits the largest registration request


class ImportSource(Model):
    """The `prefix` of the network that an agent was imported from, and the agent's `key` in that network."""

    prefix: str
    key: str


class ExternalAgentRecord(Model):
    """What the broker stores for one external agent."""

    name: str
    options: Annotated[ExternalAgentRequest, Field(alias=_OPTIONS_KEY)]
    origin: str
    """The origin that receives the credentials."""
    document: Json
    """The unparsed card, an MCP server's name and tools, or a REST service's `ServiceDescription`."""
    proxy_card: Annotated[AgentCard | None, Field(alias="listed")] = None
    """It is stored because it is slow to build."""
    card_url: str | None = None
    etag: str | None = None
    was_called: Annotated[bool, Field(alias="called")] = False
    is_up: Annotated[bool, Field(alias="up")] = True
    """The result of the last health check by any replica."""
    source: ImportSource | None = None

    def parse_card(self) -> AgentCard:
        """Return `document` as a card. Raises `DeputeError` if it is unusable or lacks a required signature."""
        if self.options.signing_keys:
            verify_card(self.document, self.options.signing_keys)
        card = parse_card(self.document, fetched_from=self.card_url)
        if self.options.api_key_query:  # gRPC has no query string, so its calls would lack the key
            card.supported_interfaces = [
                interface for interface in card.supported_interfaces if interface.protocol_binding != GRPC
            ]
            if not card.supported_interfaces:
                raise InvalidAgentResponse("The card offers only gRPC, which has no query string for the API key.")
        return card


class ExternalAgentStore:
    """The records of all external agents, shared with the broker's other replicas through `storage`.

    Args:
        on_change: Called with the name and the new record, or None after a removal.
    """

    def __init__(
        self, storage: Storage, keys: EncryptionKeys, on_change: Callable[[str, ExternalAgentRecord | None], None]
    ) -> None:
        self._storage, self._encryption = storage, keys
        self._records = ReplicatedMap(storage, _NAMESPACE, lambda name, stored: on_change(name, self._decrypt(stored)))

    async def load_encryption_key(self) -> None:
        """Load the key, and replace one that is in the database with the key file's. Call it before any other method.

        Raises:
            SetupError: The key file is missing, unreadable or holds another key.
        """
        values = self._storage.values
        records = await values.list_prefix(_NAMESPACE)
        await self._encryption.load_keys(is_required=bool(records))
        if len(self._encryption.keys) > 1:
            for name, stored in records.items():
                await values.compare_and_set(
                    ConditionalWrite(_NAMESPACE, name, stored, self._encrypt(self._decrypt(stored)))
                )
        await self._encryption.remove_database_key()

    async def sync(self) -> None:
        """Load the changes of other replicas. Calls must not overlap."""
        await self._records.sync()

    async def update_record(
        self, name: str, transform: Callable[[ExternalAgentRecord | None], ExternalAgentRecord | None]
    ) -> None:
        """Atomically apply `transform` to the stored record of `name`. None means no record.

        It runs on a thread, since the record of a large REST service takes a second to decode and encode.
        """
        if not self._encryption.keys:
            await self._encryption.load_keys(is_required=True)
            await self._encryption.remove_database_key()
        await self._records.update(name, lambda stored: self._encrypt(transform(self._decrypt(stored))), in_thread=True)

    async def update_fields(self, record: ExternalAgentRecord, fields: Json) -> None:
        """Set `fields`, unless the agent has been removed or registered again since `record` was read."""

        def apply_fields(current: ExternalAgentRecord | None) -> ExternalAgentRecord | None:
            return current.model_copy(update=fields) if current and current.options == record.options else current

        await self.update_record(record.name, apply_fields)

    def _encrypt(self, record: ExternalAgentRecord | None) -> bytes | None:
        if record is None:
            return None
        ciphertext = jwe.encrypt_compact(
            {"alg": "dir", "enc": "A256GCM"}, record.options.to_json(), self._encryption.keys[0]
        )
        return to_json(record.to_dict() | {_OPTIONS_KEY: ciphertext})

    def _decrypt(self, stored: bytes | None) -> ExternalAgentRecord | None:
        if stored is None:
            return None
        fields = from_json(stored)
        plaintext = self._decrypt_options(fields[_OPTIONS_KEY])
        options = ExternalAgentRequest.model_validate_json(plaintext or b"")
        return ExternalAgentRecord.model_validate(fields | {_OPTIONS_KEY: options})

    def _decrypt_options(self, ciphertext: str) -> bytes | None:
        current_key, *previous_keys = self._encryption.keys
        for key in previous_keys:
            with suppress(DecodeError):  # an interrupted start has encrypted this record again
                return jwe.decrypt_compact(ciphertext, key, registry=_JWE_REGISTRY).plaintext
        return jwe.decrypt_compact(ciphertext, current_key, registry=_JWE_REGISTRY).plaintext
