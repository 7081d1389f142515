"""What the tasks of one agent share."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextvars import Context
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any
from weakref import WeakValueDictionary

from depute.auth.agent_identity import AgentIdentity
from depute.byte_budget import ByteBudget
from depute.clock import Clock
from depute.engine.file_links import FileLinks
from depute.engine.permits import ConcurrencyLimiter, LocalLimiter
from depute.engine.replay.shared_objects import SharedObjects, name_resources
from depute.engine.shared_permits import SharedLimiter
from depute.engine.task_files import TaskFiles
from depute.errors import DeputeError
from depute.remote.directory import AgentDirectory
from depute.settings import Settings
from depute.skills.call_sites import find_call_sites
from depute.skills.callables import unwrap_callable
from depute.skills.schedule import Schedule
from depute.skills.skill import Skill
from depute.storage.interfaces import Storage
from depute.telemetry.metrics import MetricCounters
from depute.thread_pool import DaemonThreadPool, FairScheduler
from depute.transport.ssrf import SsrfPolicy

MAX_THREADS = 4096
"""A plain `def` keeps its thread while it waits for a person, so a small pool would be exhausted."""


async def _get_no_console_url() -> None:
    return None


class AdmissionMode(Enum):
    """Which new tasks an agent accepts. It narrows as the agent stops."""

    ALL = auto()
    DELEGATIONS = auto()
    NONE = auto()


async def _raise_no_public_url() -> str:
    raise DeputeError("The agent is not served over HTTP, so it has no URL.")


@dataclass
class AgentResources:
    """The skills, settings, storage and other dependencies of one agent."""

    name: str
    skills: Mapping[str, Skill]
    config: Any
    settings: Settings
    storage: Storage
    optional_directory: AgentDirectory | None = None
    """None for an agent that is served without a broker."""
    model: Any = None
    """The agent's `LanguageModel`, whose module is imported only if there is one."""
    meter: MetricCounters = field(default_factory=MetricCounters)
    clock: Clock = field(default_factory=Clock)
    admission_mode: AdmissionMode = AdmissionMode.ALL
    get_public_url: Callable[[], Awaitable[str]] = _raise_no_public_url
    """Returns the URL at which third parties reach the agent, once that is known."""
    get_console_url: Callable[[], Awaitable[str | None]] = _get_no_console_url
    """Returns the broker's public URL, or None for an agent that is served without a broker."""
    lifespan_value: Any = None
    """The value of `runtime.resources`."""
    is_dry_run: bool = False
    """Journals are only replayed: a call without a journaled result is not executed, and never returns."""
    schedules: Mapping[str, Schedule] = field(default_factory=dict)
    identity: AgentIdentity | None = None
    """Signs the assertions of scheduled tasks. None for an agent that is served without a broker."""
    open_task_budget: ByteBudget | None = None
    """Bounds the large tasks that are reloaded in the background. None for no bound."""

    def __post_init__(self) -> None:
        self.threads = DaemonThreadPool(MAX_THREADS, "depute-skill")
        self.step_threads = DaemonThreadPool(MAX_THREADS, "depute-step")
        """A pool of their own, because a sync skill keeps its thread while it waits for a step."""
        self.sync_task_scheduler = FairScheduler(MAX_THREADS)
        """Queues a sync skill's task before its start is stored, so that a restart leaves no unknown outcome."""
        self.ssrf_policy = SsrfPolicy(self.settings.allow_hosts)
        self.files = TaskFiles(self.storage, self.settings, self.clock)
        self.file_links = FileLinks(self.storage.values, self.clock, self.get_public_url)
        self.value_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self.background_tasks: set[asyncio.Task[None]] = set()
        self.subscription_count = 0
        """The open subscriptions to children that wait for a person."""
        permit_store = self.storage.permits
        self.limiters: dict[str, ConcurrencyLimiter] = {
            name: SharedLimiter(permit_store, name, capacity) if permit_store else LocalLimiter(capacity)
            for name, skill in self.skills.items()
            if (capacity := skill.concurrency)
        }
        resource_names = name_resources(self.lifespan_value)
        self.call_sites = {
            name: find_call_sites(unwrap_callable(skill.function))
            for name, skill in self.skills.items()
            if skill.runtime_parameter
        }
        self.shared_objects = {
            name: SharedObjects(
                unwrap_callable(skill.function), getattr(skill.function, "__self__", None), self.config, resource_names
            )
            for name, skill in self.skills.items()
            if skill.runtime_parameter
        }

    @property
    def directory(self) -> AgentDirectory:
        """The network's agent directory. Raises DeputeError if the agent is served without a broker."""
        if self.optional_directory is None:
            raise DeputeError(
                f"{self.name} is served without a broker, so it cannot delegate. Use `depute up`, or pass --broker."
            )
        return self.optional_directory

    def get_skill(self, full_name: str | None) -> Skill | None:
        """Return the skill for a `full_name` of the form `agent.skill`, or None."""
        return self.skills.get((full_name or "").partition(".")[2])

    def accepts_new_task(self, *, is_delegated: bool) -> bool:
        """Whether `admission_mode` admits a new task. `is_delegated` is true if an agent sent it."""
        mode = self.admission_mode
        return mode is AdmissionMode.ALL or (mode is AdmissionMode.DELEGATIONS and is_delegated)

    def start_background_task(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run work that belongs to no one task. It is canceled when the agent stops."""
        self.background_tasks.add(task := asyncio.create_task(coroutine, context=Context()))
        task.add_done_callback(self.background_tasks.discard)
        return task
