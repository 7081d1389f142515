"""What operations and executors may do to the task that they run in."""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, Protocol

from depute.auth.caller import Caller
from depute.engine.budget import DelegationBudget
from depute.engine.invocation import SkillInvocation
from depute.engine.log.events import TaskEvent, TaskHeader, TaskOutcome
from depute.engine.log.reducer import TaskProjection
from depute.engine.log.writer import LogWriter
from depute.engine.replay.branches import BranchGroup
from depute.engine.replay.compensations import CompensationRegistry
from depute.engine.replay.sequencer import JournalSequencer
from depute.engine.replay.unfinished_calls import UnfinishedCalls
from depute.engine.resources import AgentResources
from depute.protocol.base import compute_digest
from depute.protocol.delegation import Approval, ApprovalDecision, Blocked, TaintLabel, Wait
from depute.protocol.models import Message, Part

type ResponseHandler = Callable[[Wait, Any], Awaitable[None]]
"""Takes the `MessageReceived` that answers a question, or a `DecisionRequest`. Raises to reject it."""


@dataclass(frozen=True, slots=True)
class DecisionRequest:
    """A person's approval or denial, which has not been checked against the policy yet."""

    caller: Caller
    is_granted: bool
    decision: ApprovalDecision

    @property
    def comment(self) -> str | None:
        """The comment, or the reason for a denial."""
        return self.decision.comment or self.decision.reason or None

    @property
    def digest(self) -> str:
        """A hash that is equal for a retry."""
        return compute_digest([self.is_granted, self.decision.digest, self.decision.arguments or None, self.comment])


@dataclass(slots=True, eq=False)
class WaitCondition:
    """A reason for which a task is suspended."""

    waits: list[Wait]
    """What the task's status shows meanwhile. With no wait and no `blocked`, it shows that the task sleeps."""
    handle_response: ResponseHandler | None = None
    opened_at: datetime | None = None
    """For the task's own wait: when it began. Without `due_at`, the task fails `wait_expiry` later."""
    blocked: Blocked | None = None
    """For a child: why it is blocked."""
    due_at: datetime | None = None
    """When the wait ends without a response. `timer.wait_for_response` ends it then."""
    is_child: bool = False
    """The condition mirrors the status of a child, which is polled while the task is evicted."""


class ExecutionContext(Protocol):
    """The interface of a running task. `TaskExecution` implements it."""

    resources: AgentResources
    header: TaskHeader
    invocation: SkillInvocation
    projection: TaskProjection
    writer: LogWriter
    branches: BranchGroup
    unfinished_calls: UnfinishedCalls | None

    @property
    def taint_labels(self) -> list[TaintLabel] | None:
        """The task's taint labels, or None if it has none."""

    @property
    def is_stopping(self) -> bool:
        """Whether the task is ending or has left this process, so that no new operation may start."""

    @property
    def working_seconds(self) -> float:
        """The execution time so far, excluding sleeps and waits for a person."""

    @property
    def remaining_seconds(self) -> float:
        """The working time that is left before the deadline or the skill's timeout."""

    @property
    def conditions(self) -> Iterable[WaitCondition]:
        """The conditions on which the task is suspended, oldest first."""

    @property
    def sequencer(self) -> JournalSequencer:
        """The sequencer of the task's top-level runtime calls."""

    @property
    def budget(self) -> DelegationBudget:
        """The task's share of its tree's `max_delegations`."""

    @property
    def compensations(self) -> CompensationRegistry:
        """The compensations that this run of the skill's function has added."""

    def count_map_items(self, *, total: int = 0, done: int = 0, failed: int = 0) -> None:
        """Add to the counts in the task's `progress`."""

    def append(self, event: TaskEvent) -> None:
        """Append `event` to the task's log, without waiting for it to be durable."""

    def block(self, reason: str, entry: str | None = None) -> None:
        """Keep the task open without progress, and show `reason`. `entry` describes the call concerned."""

    def resolve_approval(self, wait_id: str, approval: Approval | None, denial: TaskOutcome | None = None) -> None:
        """Close the wait `wait_id` in the same status that shows `approval`, which is None if more are needed."""

    def add_taint_labels(self, labels: Iterable[TaintLabel] | None) -> None:
        """Merge `labels` into the task's taint labels."""

    def report_progress(self, parts: list[Part] | str) -> None:
        """Publish `parts` as a progress update, unless the task is replaying or stopping."""

    async def suspend[T](self, condition: WaitCondition, until: Awaitable[T]) -> T:
        """Await `until` as waiting time, and show `condition` meanwhile. The task may be evicted here."""

    def release_inherited_waits(self, journal_key: str) -> None:
        """Report that the open call `journal_key` has resumed. The waits of the earlier run show until all have."""

    def request_poll(self) -> None:
        """End every `wait_for_poll_request` of the task now."""

    async def wait_for_poll_request(self, timeout: float) -> bool:
        """Return True as soon as a caller reads the task, or False after `timeout` seconds."""

    async def acquire_permit(self) -> None:
        """Hold the skill's concurrency permit, which is released while the task is suspended."""

    def handle_activity_change(self) -> None:
        """Called when a branch enters or leaves an operation."""

    def count_running_step(self, change: Literal[1, -1]) -> None:
        """Adjust the count of steps in flight. One still in flight when the task ends has an unknown outcome."""


class SkillExecutor(Protocol):
    """Produces a skill's result: by calling a function, or by proxying an external A2A agent or MCP tool."""

    async def execute(self, context: ExecutionContext) -> TaskOutcome | Message | None:
        """Append the result's chunks to the log.

        Returns:
            The outcome, if the task did not complete; otherwise its final status message, if it has one.
        """


def build_wait(header: TaskHeader, wait_id: str, kind: Literal["approval", "question"], text: str) -> Wait:
    """Return a `Wait` of the task that `header` describes. `text` is shown to the person who resolves it."""
    chain = [link.skill for link in header.chain or ()] or None
    return Wait(id=wait_id, kind=kind, task_id=header.id, skill=header.skill or "", text=text, chain=chain)
