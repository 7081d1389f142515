"""The composition root of an agent: it wires storage, identity, engine and bindings together."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from enum import Enum, auto
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from starlette.requests import HTTPConnection
from starlette.types import Scope

from depute.auth.agent_identity import AgentIdentity
from depute.auth.caller import Caller
from depute.auth.card_signature import CardSigner
from depute.auth.data_directory import EXTERNAL_STORE_PREFIX
from depute.auth.issuer import Issuer
from depute.auth.oidc import add_oidc_security_scheme
from depute.auth.signing import ISSUER_AUDIENCE, get_agent_audience
from depute.auth.verifier import Verifier
from depute.clock import Clock
from depute.engine.resources import AgentResources
from depute.engine.service import TaskService
from depute.errors import SetupError
from depute.planning.loop import load_model
from depute.protocol.base import Model
from depute.protocol.card import GRPC, MULTIPLEX, AgentCard, AgentInterface
from depute.protocol.delegation import DELEGATION_URI, STORES_FILES_PARAMETER
from depute.protocol.directory import Registration
from depute.protocol.errors import NoExtendedCard, Unavailable
from depute.protocol.requests import VERSION
from depute.remote.member_directory import MemberDirectory
from depute.server.cards import render_card, render_card_for_request
from depute.server.issuer_keys import load_issuer, write_local_access
from depute.server.lifespan import enter_lifespan
from depute.server.oidc_keys import open_oidc_provider
from depute.server.operations import OperationDispatcher
from depute.server.service import ListenerUrls, Service
from depute.settings import Settings
from depute.skills.lifespan import Lifespan
from depute.skills.schedule import Schedule
from depute.skills.skill import Skill
from depute.storage.factory import open_storage
from depute.storage.interfaces import Storage
from depute.telemetry import tracing
from depute.telemetry.metrics import MetricCounters, MetricsSnapshot
from depute.transport.connections import ConnectionPool
from depute.transport.http import HttpClient
from depute.transport.limits import Limits
from depute.transport.multiplex.in_process import InProcessServer
from depute.transport.proxies import ProxyScope

logger = logging.getLogger("depute.server")

_HEARTBEAT_LOOP = "heartbeat"


class IdentityMode(Enum):
    """Where an agent's keys come from, and whose tokens it accepts."""

    STANDALONE = auto()
    """It is its own token issuer, and may accept an OIDC provider's tokens too."""
    MEMBER = auto()
    """It has a key that the broker at `settings.broker` has certified, and registers with that broker."""
    HOSTED = auto()
    """A member in the broker's process. It stops with the broker, so it keeps no directory cache on disk."""
    PROXY = auto()
    """The proxy of an external agent, in the broker's process. It uses the broker's issuer and does not register."""


class AgentService(Service):
    """One running agent.

    Args:
        card: The agent card. Its URLs are replaced for each caller.
        skills: The skills by name. The mapping is not copied, so later changes take effect.
        settings: The server settings.
        mode: The identity mode.
        config: The value of `runtime.config`.
        lifespan: Provides the value of `runtime.resources`.
        schedules: The schedules by name.
        model: The agent's own language model, which takes precedence over `settings.model`.
        broker_issuer: The broker's issuer. It is required for `IdentityMode.PROXY`.
        broker_url: For `IdentityMode.PROXY`: the broker's public URL, once it is known.
        clock: The clock of the engine. The default is the system clock.
        wrap_storage: Returns the storage that the engine uses in place of the opened one.
        in_process: The server of the other agents in this process, which are called without a socket.
    """

    def __init__(
        self,
        card: AgentCard,
        skills: Mapping[str, Skill],
        settings: Settings,
        mode: IdentityMode,
        *,
        config: Any = None,
        lifespan: Lifespan | None = None,
        schedules: Mapping[str, Schedule] = {},
        model: Any = None,
        broker_issuer: Issuer | None = None,
        broker_url: asyncio.Future[str | None] | None = None,
        clock: Clock | None = None,
        wrap_storage: Callable[[Storage], Storage] = lambda storage: storage,
        in_process: InProcessServer | None = None,
    ) -> None:
        super().__init__(card.name, settings, MetricCounters(skill.full_name for skill in skills.values()))
        is_standalone = mode is IdentityMode.STANDALONE
        self.card = (add_oidc_security_scheme(card, settings) if is_standalone else card).model_copy(deep=True)
        # In a network the broker publishes the card. An extended card would reveal the address behind the gateway.
        # A2A section 13.3 forbids serving one without authentication.
        self.card.capabilities.extended_agent_card = (is_standalone and not settings.anonymous) or None
        delegation_params = self.card.get_extension_params(DELEGATION_URI) or {}
        self.stores_files = mode is not IdentityMode.PROXY or STORES_FILES_PARAMETER in delegation_params
        self._mode = mode
        self._skills = skills
        self._config = config
        self._lifespan = lifespan
        self._schedules = schedules
        self._model = None if mode is IdentityMode.PROXY else _load_language_model(model or settings.model, settings)
        self._issuer, self._broker_url = broker_issuer, broker_url
        self._clock = clock or Clock()
        self._wrap_storage = wrap_storage
        self._in_process = in_process
        self._dispatcher: OperationDispatcher | None = None
        self._directory: MemberDirectory | None = None
        self._signer: CardSigner | None = None
        self._grpc_port: int | None = None
        self._url = settings.public_url
        self._announced = asyncio.Event()
        self._registration = AsyncExitStack()

    # Request handling

    @property
    def dispatcher(self) -> OperationDispatcher:
        """The agent's `TaskService`. Raises `Unavailable` before the service has started."""
        if self._dispatcher is None:
            raise self._build_not_started_error()
        return self._dispatcher

    @property
    def engine(self) -> TaskService:
        """The agent's `TaskService`. Raises `Unavailable` before the service has started."""
        return self.dispatcher.engine

    @property
    def signer(self) -> CardSigner:
        """The agent's `TaskService`. Raises `Unavailable` before the service has started."""
        if self._signer is None:
            raise self._build_not_started_error()
        return self._signer

    def authenticate(self, headers: Mapping[str, str]) -> Caller:
        return self.dispatcher.authenticate(headers)

    async def collect_metrics(self) -> list[MetricsSnapshot]:
        return [await self.engine.collect_metrics()]

    def check_health(self) -> None:
        super().check_health()
        if not self.engine.is_healthy:
            raise Unavailable(
                f"A background loop of {self.name} has failed (task engine). Check the server's log, and restart it."
            )
        if self._directory and not self._directory.joined.is_set():
            raise Unavailable(f"Agent {self.name} has not registered with its broker yet.")

    def encode_result(self, result: Model, scope: Scope) -> bytes:
        """Serialize an operation's `result` for the HTTP request `scope`. A card gets that request's URLs."""
        if type(result) is not AgentCard:
            return result.to_json()
        return render_card_for_request(
            HTTPConnection(scope), result, self.signer, self.settings.public_url, grpc=self.list_grpc_interfaces
        ).body

    def list_grpc_interfaces(self, http_url: str) -> list[AgentInterface]:
        """Return the gRPC interface, if gRPC is enabled, for a caller that reaches the agent at `http_url`."""
        if self._grpc_port is None:
            return []
        host = urlsplit(http_url).hostname or ""
        address = self.settings.grpc_address or f"{f'[{host}]' if ':' in host else host}:{self._grpc_port}"
        return [AgentInterface(url=address, protocol_binding=GRPC, protocol_version=VERSION)]

    async def _get_public_url(self) -> str:
        """A member is reached through the gateway, because its own address can change with each start."""
        if self._directory:
            return f"{await self._directory.get_public_broker_url()}/agents/{self.name}"
        await self._announced.wait()
        if self._url is None:
            raise SetupError(f"The URL of agent {self.name} is unknown. Set `public_url=` or DEPUTE_PUBLIC_URL.")
        return self._url

    async def _get_console_url(self) -> str | None:
        if self._directory:
            return await self._directory.get_public_broker_url()
        return await asyncio.shield(self._broker_url) if self._broker_url else None

    def _encode_grpc_result(self, result: Model) -> bytes:
        if type(result) is not AgentCard:
            return result.to_json()
        if self._url is None:
            raise NoExtendedCard(f"The URL of agent {self.name} is unknown. Set `public_url=`.")
        return render_card(result, self._url, self.signer, self.list_grpc_interfaces).body

    def _build_not_started_error(self) -> Unavailable:
        return Unavailable(
            f"Agent {self.name} has not been started, because its lifespan did not run. "
            "Enable the ASGI server's lifespan events, or use `with TestClient(app)`. Call `agent.app()` before the "
            "host starts, and mount it in Starlette or FastAPI. Otherwise enter "
            "`agent_app.router.lifespan_context(agent_app)` in the host's lifespan."
        )

    # Lifecycle

    @asynccontextmanager
    async def run(self) -> AsyncIterator[None]:
        tracing.configure_tracing(self.name)
        settings = self.settings
        namespace = f"{EXTERNAL_STORE_PREFIX}/{self.name}" if self._mode is IdentityMode.PROXY else self.name
        async with AsyncExitStack() as stack:
            # It encloses the storage, so that a slow entry or exit holds no lease and delays no takeover.
            lifespan_value = await stack.enter_async_context(enter_lifespan(self.name, self._lifespan))
            self.storage = storage = await stack.enter_async_context(open_storage(settings, namespace, "tasks.db"))
            verifier = await self._load_identity(stack, storage)
            await stack.enter_async_context(self.loops.run())
            resources = AgentResources(
                self.name,
                self._skills,
                self._config,
                settings,
                self._wrap_storage(storage),
                self._directory,
                self._model,
                meter=self.meter,
                clock=self._clock,
                get_public_url=self._get_public_url,
                get_console_url=self._get_console_url,
                lifespan_value=lifespan_value,
                schedules=self._schedules,
                open_task_budget=self.budgets.open_tasks,
                identity=self._signer if isinstance(self._signer, AgentIdentity) else None,
            )
            self._dispatcher = OperationDispatcher(TaskService(resources), verifier, self.card, settings)
            # gRPC starts after the engine but also stops after it, so that callers receive their results.
            grpc_stack = await stack.enter_async_context(AsyncExitStack())
            await stack.enter_async_context(self.engine.run())
            stack.push_async_callback(self._registration.aclose)
            if settings.grpc_port is not None:
                self._grpc_port = await grpc_stack.enter_async_context(self._serve_grpc())
            yield

    async def announce(self, urls: ListenerUrls | None) -> None:
        if urls is None and self._mode in (IdentityMode.STANDALONE, IdentityMode.MEMBER):
            # Another ASGI server closes WebSockets before the drain, and its middleware would not see their calls.
            self.card.supported_interfaces = [
                interface for interface in self.card.supported_interfaces if interface.protocol_binding != MULTIPLEX
            ]
        self._publish_address(urls)  # before any await, since /healthz may already report the agent as ready
        await self.engine.start_schedules()
        self._announced.set()

    def _publish_address(self, urls: ListenerUrls | None) -> None:
        public_url = self.settings.public_url
        if public_url:
            urls = ListenerUrls(public_url, public_url)
        if urls is None:
            hint = "Set `public_url=` or DEPUTE_PUBLIC_URL to the agent's URL."
            if self._directory:
                raise SetupError(f"Agent {self.name} cannot register with the broker without its own URL. {hint}")
            logger.warning("`depute` commands need --url and --token to reach agent %s. %s", self.name, hint)
            return
        self._url = urls.local_url
        if self._directory:
            self._register_with_directory(self._directory, urls.bind_url)
        elif self._issuer and self._mode is IdentityMode.STANDALONE:
            write_local_access(self._issuer, urls.local_url)

    async def wait_until_ready(self) -> None:
        if self._directory:
            await self._directory.joined.wait()

    async def drain(self) -> None:
        # Hosted agents stop together, so they stay registered and finish each other's task trees.
        is_hosted = self._mode is IdentityMode.HOSTED
        if not is_hosted:
            await self._registration.aclose()
        await self.engine.drain(self.settings.drain, accept_delegations=is_hosted)

    async def close(self) -> None:
        await self._registration.aclose()
        await self.engine.close()

    async def _load_identity(self, stack: AsyncExitStack, storage: Storage) -> Verifier:
        settings, audience, directory = self.settings, get_agent_audience(self.name), self.settings.data / self.name
        match self._mode:
            case IdentityMode.STANDALONE:
                self._signer = self._issuer = await load_issuer(settings, directory, storage, self.loops)
                provider = await stack.enter_async_context(open_oidc_provider(settings, self.loops))
                return Verifier(self._issuer, [audience, ISSUER_AUDIENCE], settings, provider)
            case IdentityMode.MEMBER | IdentityMode.HOSTED:
                # No OIDC provider: its tokens are valid at the broker, where a member could replay them.
                assert settings.broker is not None
                self._signer = identity = AgentIdentity(settings.data, self.name)
                scope = ProxyScope.PUBLIC_HOSTS if self._mode is IdentityMode.MEMBER else ProxyScope.NO_HOSTS
                http = HttpClient(Limits(), ConnectionPool(Limits(), in_process=self._in_process, proxy_scope=scope))
                stack.push_async_callback(http.close)
                cache_path = directory / "directory.json" if self._mode is IdentityMode.MEMBER else None
                self._directory = MemberDirectory(http, settings.broker, identity, cache_path, settings.embeddings)
                return Verifier(identity, [audience], settings)
            case IdentityMode.PROXY:
                assert self._issuer is not None
                self._signer = self._issuer
                return Verifier(self._issuer, [audience], settings)

    def _serve_grpc(self) -> AbstractAsyncContextManager[int]:
        try:
            from depute.server.grpc import serve_grpc
        except ImportError:
            raise SetupError("--grpc-port requires the `grpc` extra: pip install 'depute[grpc]'") from None
        return serve_grpc(self.dispatcher, self._encode_grpc_result, self)

    def _register_with_directory(self, directory: MemberDirectory, address: str) -> None:
        can_delegate = any(skill.runtime_parameter for skill in self._skills.values())
        registration = Registration(address=address, card=self.card)
        send_heartbeats = partial(
            directory.maintain_registration, registration, lambda: self.engine.catalog.revision, delegates=can_delegate
        )
        self.loops.add(_HEARTBEAT_LOOP, send_heartbeats)
        self._registration.push_async_callback(directory.deregister)
        self._registration.push_async_callback(self.loops.cancel, _HEARTBEAT_LOOP)


def _load_language_model(model: Any, settings: Settings) -> Any:
    if not model:
        return None
    options = settings.model_dump(include={"provider_tools", "max_turns", "max_tokens"})
    # `model_url` belongs to `settings.model`, and must not receive another provider's API key.
    return load_model(model, model_url=settings.model_url if settings.model in (None, model) else None, **options)
