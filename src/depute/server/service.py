"""The interface that an agent and the broker implement in order to be served."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple

from depute.auth.caller import Caller
from depute.byte_budget import MemoryBudgets
from depute.protocol.errors import Unavailable
from depute.server.background import BackgroundLoops
from depute.server.worker import Worker
from depute.settings import Settings
from depute.storage.interfaces import Storage
from depute.telemetry.metrics import MetricCounters, MetricsSnapshot


class ListenerUrls(NamedTuple):
    """The URLs of a listening socket."""

    bind_url: str
    """It may have a wildcard host."""
    local_url: str
    """The URL for clients on the same host."""


class Service(ABC):
    """The state behind an ASGI application. `lifecycle.run_service` calls `run`, `announce`, `drain` and `close`."""

    def __init__(self, name: str, settings: Settings, meter: MetricCounters) -> None:
        self.name = name
        self.settings = settings
        self.meter = meter
        self.budgets = MemoryBudgets(settings)
        self.loops = BackgroundLoops()
        self.storage: Storage | None = None
        """Set by `run`."""
        self.worker: Worker | None = None
        """Set before `run` in a process of `--workers`."""
        self.is_running = False
        """Whether `lifecycle.run_service` has started the service and not yet stopped it."""

    def check_health(self) -> None:
        """Raise `Unavailable`, with the cause, unless the service is fully operational."""
        if self.storage:
            self.storage.check_health()
        if failed_loops := self.loops.list_failed():
            raise Unavailable(
                f"A background loop of {self.name} has failed ({', '.join(failed_loops)}). "
                "Check the server's log, and restart it."
            )

    @abstractmethod
    def authenticate(self, headers: Mapping[str, str]) -> Caller:
        """Return the caller of a request with these `headers`. Raises `ProtocolError` if it is rejected."""

    def authenticate_connection(self, headers: Mapping[str, str]) -> Caller:
        """As `authenticate`, for a WebSocket handshake. Each call on the connection is authenticated again."""
        return self.authenticate(headers)

    @abstractmethod
    async def collect_metrics(self) -> list[MetricsSnapshot]:
        """Return the metrics of this service and of those that it hosts."""

    @abstractmethod
    def run(self) -> AbstractAsyncContextManager[None]:
        """Open the service's resources, and run its background loops, for the duration of the block."""

    @abstractmethod
    async def announce(self, urls: ListenerUrls | None) -> None:
        """Publish the service's address. `urls` is None if another ASGI server owns the socket."""

    @abstractmethod
    async def wait_until_ready(self) -> None:
        """Wait until the service's agents are registered with their broker, if they have one."""

    @abstractmethod
    async def drain(self) -> None:
        """Reject new tasks, and wait up to `settings.drain` seconds for the running ones."""

    @abstractmethod
    async def close(self) -> None:
        """Leave the open tasks to the next start, and end their streams."""
