"""An agent's view of its network: direct addresses, its own tokens, and a cache that survives a broker outage."""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path

from depute.auth.agent_identity import AgentIdentity
from depute.auth.data_directory import read_private_file, write_private_file
from depute.auth.signing import ISSUER_AUDIENCE, get_agent_audience
from depute.auth.trust_bundle import TrustBundle
from depute.errors import DeputeError, SetupError, Unreachable
from depute.protocol.directory import (
    HEARTBEAT_SECONDS,
    Directory,
    DirectoryEntry,
    HeartbeatResponse,
    Match,
    RankingRequest,
    Registration,
)
from depute.protocol.errors import AgentNotFound, Unauthenticated, parse_response
from depute.protocol.models import generate_id
from depute.protocol.replicas import ReplicaDirectory, ReplicaIdentity
from depute.protocol.tools import Tool
from depute.ranking.selection import find_confident_match
from depute.remote.agent_client import CredentialsProvider
from depute.remote.directory import AgentDirectory, BrokerDirectory
from depute.retry import TRANSIENT_ERRORS, RetryPolicy
from depute.transport.connection_errors import ConnectionSetupFailed
from depute.transport.connections import Headers
from depute.transport.http import HttpClient
from depute.transport.load_balancing import LoadBalancingTransport

logger = logging.getLogger("depute.network")

_BROKER_TIMEOUT_SECONDS = 5.0
"""After this timeout a heartbeat is sent again, and may reach another replica of the broker."""


class MemberDirectory(BrokerDirectory):
    """The directory of an agent that is registered with a broker. `joined` is set after its first heartbeat.

    Args:
        http: The HTTP client for the broker and the agents.
        url: The broker's base URL.
        identity: The agent's identity, which signs its tokens.
        cache_path: The file that caches the directory. Without one, it is loaded only after the first delegation.
        embeddings: The embedding model for ranking while the broker is down.
    """

    def __init__(
        self, http: HttpClient, url: str, identity: AgentIdentity, cache_path: Path | None, embeddings: str
    ) -> None:
        def create_credentials(audience: str) -> CredentialsProvider:
            async def get_headers(_: str) -> Headers:
                return {"authorization": f"Bearer {identity.get_token(audience)}"}

            return get_headers

        super().__init__(
            http,
            url,
            create_credentials(ISSUER_AUDIENCE),
            lambda listing: create_credentials(get_agent_audience(listing.name)),
            embeddings,
        )
        self.joined = asyncio.Event()
        self._identity, self._name = identity, identity.name
        self._cache_path = cache_path
        self._revision = ""
        self._broker_is_up = True
        self._addresses: dict[str, list[str]] = {}
        self._presence = b""
        self._public_broker_url = url
        try:
            if cache_path and (cached := read_private_file(cache_path, ReplicaDirectory)):
                self._addresses = cached.addresses
                self.replace_agents(cached.agents)
        except SetupError as error:
            logger.warning("%s The broker's directory will replace it.", error)

    def _create_http_client(self, listing: DirectoryEntry) -> HttpClient:
        other_addresses = [address for address in self._addresses.get(listing.name, ()) if address != listing.address]
        if not (listing.address and other_addresses):
            return self.http
        transport = LoadBalancingTransport(self.http.transport, [listing.address, *other_addresses])
        return HttpClient(self.http.limits, transport)

    async def get_public_broker_url(self) -> str:
        """Return the broker's `public_url`, or else the URL that this agent uses. Waits for the first heartbeat."""
        await self.joined.wait()
        return self._public_broker_url

    async def fetch_directory(self) -> Directory:
        """Return the broker's directory, and write a new revision to the cache file."""
        directory = parse_response(ReplicaDirectory, await self.request_json("GET", "/directory"))
        if self._cache_path and directory.revision != self._revision:
            await asyncio.to_thread(write_private_file, self._cache_path, directory)
        self._revision, self._addresses = directory.revision, directory.addresses
        return directory

    async def rank_skills(self, need: RankingRequest) -> list[Match]:
        """Return the broker's ranking for `need`, or a local ranking while the broker is down.

        The cache may be stale and has no recorded choices, so only the broker can report that nothing matches or
        that a pure skill is uncertain. In those cases its transient error is raised.
        """
        if not self._broker_is_up and (matches := await self._rank_from_cache(need)):
            return matches
        try:
            return await super().rank_skills(need)
        except TRANSIENT_ERRORS:
            self._broker_is_up = False
            if matches := await self._rank_from_cache(need):
                return matches
            raise

    async def _rank_from_cache(self, need: RankingRequest) -> list[Match]:
        """Return the local ranking, or an empty list if no skill fits, or if no pure skill can be chosen."""
        matches = await AgentDirectory.rank_skills(self, need) if self.clients else []
        is_usable = find_confident_match(matches) if need.only_pure else any(match.fits for match in matches)
        return matches if is_usable else []

    def _is_available(self, tool: Tool) -> bool:
        # External agents are reached through the broker, which is down whenever skills are ranked locally.
        client = self.clients.get(tool.agent)
        is_depute_agent = client is not None and not client.endpoint.listing.is_external
        return (
            is_depute_agent
            and super()._is_available(tool)
            and (not tool.scopes or tool.scopes <= self._identity.get_scopes())
        )

    async def maintain_registration(
        self, registration: Registration, get_task_revision: Callable[[], int], *, delegates: bool
    ) -> None:
        """Send `registration`, then heartbeats until canceled. If the agent `delegates`, keep the directory
        current.
        """
        path = f"/directory/{self._name}"
        replica = ReplicaIdentity(replica=generate_id(), address=registration.address)
        self._presence = replica.to_json()
        is_registered, was_unauthenticated, last_error = False, False, ""
        retry_policy = RetryPolicy(max_attempts=None, initial_interval=HEARTBEAT_SECONDS / 6, backoff_factor=1)
        while True:
            try:
                self._identity.refresh_keys()
                if was_unauthenticated:  # its certificate may be signed by a key that was retired while it was offline
                    await self._fetch_trust_bundle()
                if not is_registered:
                    await self.request_json("PUT", path, registration.to_json())
                    is_registered = True
                replica.task_revision = get_task_revision()
                async with asyncio.timeout(_BROKER_TIMEOUT_SECONDS):
                    response = await self.request_json("POST", f"{path}/heartbeat", replica.to_json())
                if (
                    heartbeat := parse_response(HeartbeatResponse, response)
                ).key_revision != self._identity.bundle_revision:
                    await self._fetch_trust_bundle()
                if delegates and (self._cache_path or self.clients) and heartbeat.revision != self._revision:
                    await self.refresh()
                was_unauthenticated, last_error, self._broker_is_up = False, "", True
                self._public_broker_url = heartbeat.public_url or self.url
                self.joined.set()
            except TimeoutError:
                self._broker_is_up = False
                continue
            except AgentNotFound:
                is_registered = False
            except DeputeError as error:
                is_registered = self._broker_is_up = False
                was_unauthenticated = isinstance(error, Unauthenticated)
                if str(error) != last_error:
                    may_be_down = isinstance(error, Unreachable) and not isinstance(error, ConnectionSetupFailed)
                    hint = " Is the broker running? Retrying." if may_be_down else ""
                    logger.warning("%s cannot join the network: %s%s", self._name, last_error := str(error), hint)
            await asyncio.sleep(HEARTBEAT_SECONDS if is_registered else retry_policy.compute_delay(1))

    async def _fetch_trust_bundle(self) -> None:
        async with asyncio.timeout(_BROKER_TIMEOUT_SECONDS):
            bundle = parse_response(TrustBundle, await self.request_json("GET", f"/bulletin/{self._name}"))
        if bundle.revision != self._identity.bundle_revision:
            self._identity.apply_trust_bundle(bundle)

    async def deregister(self) -> None:
        """Notify the broker of the shutdown, so that it need not wait for missed heartbeats. A failure is only
        logged.
        """
        try:
            async with asyncio.timeout(1):
                await self.request_json("POST", f"/directory/{self._name}/leave", self._presence)
        except DeputeError, TimeoutError:
            logger.debug("Could not deregister %s from the broker", self._name)
