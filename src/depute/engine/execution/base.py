"""`ExecutionBase`: the data of an open task, and the members that never change its phase."""

from collections.abc import Coroutine, Iterable
from typing import Any, Literal

from depute.engine.budget import DelegationBudget
from depute.engine.context import WaitCondition
from depute.engine.execution.phase import ACTIVE_PHASES, Phase
from depute.engine.execution.status import StatusPublisher
from depute.engine.log.events import TaskEvent
from depute.engine.log.reducer import merge_taint_labels
from depute.engine.log.writer import LogWriter
from depute.engine.replay.branches import BranchGroup
from depute.engine.replay.compensations import CompensationRegistry
from depute.engine.replay.unfinished_calls import UnfinishedCalls
from depute.engine.resources import AgentResources
from depute.protocol.delegation import TaintLabel


class ExecutionBase:
    """The base class of `TaskExecution`. `ExecutionContext` and `ExecutionState` document the shared members."""

    __slots__ = (
        "_budget",
        "_compensations",
        "_running_step_count",
        "branches",
        "has_function_run",
        "header",
        "phase",
        "projection",
        "resources",
        "status",
        "timer",
        "unfinished_calls",
        "writer",
    )

    def __init__(self, resources: AgentResources, writer: LogWriter) -> None:
        self.resources, self.writer, self.header, self.phase = resources, writer, writer.log.header, Phase.PREPARING
        self.projection = writer.projection
        self.status = StatusPublisher(writer, resources.clock)
        self.timer = self.status.timer
        self.branches = BranchGroup(self.header.id)
        self._budget: DelegationBudget | None = None
        self._compensations: CompensationRegistry | None = None
        self.unfinished_calls: UnfinishedCalls | None = None
        self._running_step_count = 0
        self.has_function_run = self.projection.has_started
        """In this run or an earlier one. A start that is only being committed does not count."""

    @property
    def is_stopping(self) -> bool:
        return self.phase not in ACTIVE_PHASES

    @property
    def is_suspended(self) -> bool:
        """Whether it sleeps, or waits for a person and runs no step, so that a stop would interrupt nothing."""
        if self.status.sleep:
            return bool(self.status.conditions)
        return not self._running_step_count and any(item.waits or item.blocked for item in self.status.conditions)

    @property
    def needs_drain(self) -> bool:
        """Whether a graceful shutdown should wait for the task: it is not deferred, blocked or suspended."""
        sleep = self.status.sleep
        if sleep and sleep.until and self.has_function_run and not self.header.policy.is_replayable:
            # A stop would leave its outcome unknown, so a child that wakes in time is awaited.
            return (sleep.until - self.resources.clock.now()).total_seconds() < self.resources.settings.drain
        return not (self.phase in (Phase.DEFERRED, Phase.BLOCKED) or self.is_suspended)

    @property
    def has_running_step(self) -> bool:
        """Whether a `runtime.step` is in flight."""
        return self._running_step_count > 0

    @property
    def taint_labels(self) -> list[TaintLabel] | None:
        return self.status.taint_labels

    @property
    def working_seconds(self) -> float:
        return self.timer.elapsed_seconds

    @property
    def remaining_seconds(self) -> float:
        """The execution time that is left before the task times out."""
        return self.timer.remaining_seconds

    @property
    def conditions(self) -> Iterable[WaitCondition]:
        return self.status.conditions

    @property
    def budget(self) -> DelegationBudget:
        self._budget = self._budget or DelegationBudget(
            self.resources, self.header, self.projection, self.writer.append
        )
        return self._budget

    @property
    def compensations(self) -> CompensationRegistry:
        self._compensations = self._compensations or CompensationRegistry(self.writer)
        return self._compensations

    def append(self, event: TaskEvent) -> None:
        self.writer.append(event)

    def add_taint_labels(self, labels: Iterable[TaintLabel] | None) -> None:
        self.status.taint_labels = merge_taint_labels(self.status.taint_labels, labels)

    def request_poll(self) -> None:
        self.status.request_poll()

    def wait_for_poll_request(self, timeout: float) -> Coroutine[Any, Any, bool]:
        return self.status.wait_for_poll_request(timeout)

    def count_running_step(self, change: Literal[1, -1]) -> None:
        self._running_step_count += change
