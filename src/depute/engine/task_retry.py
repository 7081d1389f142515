"""Continues an ended task in a new one, which inherits its journal. A2A does not allow a terminal state to change."""

from dataclasses import replace

from depute.auth.caller import Caller
from depute.engine.execution.a2a_proxy import RETRIED_JOURNAL_KEY, SEND_JOURNAL_KEY
from depute.engine.execution.proxy import ProxySkill
from depute.engine.execution.task_execution import TaskExecution
from depute.engine.invocation import check_access
from depute.engine.log.events import JournalEntry, RetryStarted, SignalReceived, SignalRejected, TaskHeader
from depute.engine.log.reducer import TaskProjection, reduce_events
from depute.engine.log.task_log import TaskLog
from depute.engine.messages import parse_call_options
from depute.engine.operations.approval_decisions import list_edits
from depute.engine.replay.failures import list_failed_keys
from depute.engine.resources import AgentResources
from depute.protocol.delegation import BudgetGrant, StatusMetadata, Step, TaskRetryRequest
from depute.protocol.errors import Forbidden, UnsupportedOperation
from depute.protocol.models import TaskState


class EndedTask:
    """The stored state of the task in `log`, which has ended."""

    def __init__(self, log: TaskLog) -> None:
        self.header, self.state = log.header, log.stored_state
        self.projection: TaskProjection = reduce_events(log.events)
        self._signal_events = [event for event in log.events if isinstance(event, SignalReceived | SignalRejected)]
        self.metadata = self.projection.last_status.metadata or StatusMetadata()

    @property
    def is_compensated(self) -> bool:
        """Whether a compensation has run, so that the journal describes work that was undone."""
        return bool(self.projection.compensations)  # they run whenever a task does not complete

    def check_retryable(self, resources: AgentResources, caller: Caller, request: TaskRetryRequest) -> None:
        """Raise Forbidden or UnsupportedOperation unless `caller`, who may read the task, may retry it."""
        header, skill = self.header, resources.get_skill(self.header.skill)
        if reason := self._find_obstacle(resources):
            raise UnsupportedOperation(f"Task {header.id} cannot be retried: {reason}.")
        if not (caller.approver or caller.id == header.owner):
            raise Forbidden(f"Only the caller of task {header.id} or an approver may retry it.")
        if skill:
            check_access(skill, caller.scopes, parse_call_options(self.projection.messages[0].metadata))
        has_delegated = any(entry.step.kind == "delegate" for entry in self.projection.journal.values())
        if has_delegated and header.person not in (None, caller.person) and not header.is_scheduled_tick:
            raise Forbidden(f"Task {header.id} delegates on behalf of {header.person}, so only that user may retry it.")
        if self.metadata.outcome_unknown and not request.repeat_unknown:
            raise UnsupportedOperation(
                f"Task {header.id} has an unknown outcome, so a retry could repeat an effect. Check what happened, "
                "and then confirm with repeat_unknown=True (--repeat-unknown)."
            )
        if self.metadata.outcome_unknown and not caller.approver:
            raise Forbidden(f"Task {header.id} has an unknown outcome, so only an approver may retry it.")

    def _find_obstacle(self, resources: AgentResources) -> str | None:
        header = self.header
        if self.state is not TaskState.FAILED:
            return f"it is {self.state.label}, and only a failed or blocked task can be"
        if header.chain:
            return f"its parent has already received the failure. Retry the root task, {header.chain[0].task_id}"
        if resources.get_skill(header.skill) is None:
            return f"the agent has no skill {header.skill}" if header.skill else "it failed before a skill was selected"
        if self.is_compensated:
            return "its compensations have run, so its finished steps are undone. Start a new task instead"
        if isinstance(resources.get_skill(header.skill), ProxySkill):
            return None  # only another network lists a completed effect, and it applies these rules itself
        effects = self.metadata.effects or ()
        if not header.policy.is_replayable and any(
            (effect.task_id, effect.outcome) == (header.id, "completed") for effect in effects
        ):
            return "its consequential function has already run to its end, and would repeat its effect"
        return None

    def can_continue_as(self, header: TaskHeader) -> bool:
        """Whether the delegation with `header` may inherit this journal. Otherwise it starts from the beginning."""
        previous = self.header
        return (
            self.state in (TaskState.FAILED, TaskState.CANCELED)
            and (previous.owner, previous.person, previous.fingerprint)
            == (header.owner, header.person, header.fingerprint)
            and not self.is_compensated
        )

    def link_header(self, header: TaskHeader) -> None:
        """Make the new task's `header` refer to this task, and derive the same journal and idempotency keys."""
        previous = self.header
        header.retry_of, header.origin_id = previous.id, previous.origin_id or previous.id
        header.inherited_edits = list_edits(previous, self.projection.decisions) or None
        header.version, header.patch_digests = previous.version, previous.patch_digests

    def copy_journal(self, execution: TaskExecution, retried_by: str) -> None:
        """Give the new `execution` this task's arguments, signals and journal, but not its approval."""
        projection, writer = self.projection, execution.writer
        execution.add_taint_labels(projection.taint_labels)
        if projection.resolved_arguments:  # its time begins the wait for an approval
            writer.append(replace(projection.resolved_arguments, at=execution.header.created))
        now = execution.header.created
        step = Step(kind="step", name="retry", started=now, ended=now, said=f"{retried_by} retried {self.header.id}")
        if isinstance(execution.resources.get_skill(self.header.skill), ProxySkill):
            entries = map(projection.journal.get, (SEND_JOURNAL_KEY, RETRIED_JOURNAL_KEY))
            if external_task := next((entry.value for entry in entries if entry and entry.value), None):
                writer.append(JournalEntry(RETRIED_JOURNAL_KEY, step, 0.0, external_task))
            return
        for event in self._signal_events:
            writer.append(event)
        for entry in projection.journal.values():
            writer.append(replace(entry, working_seconds=0.0))
        for child_id, total in projection.grants.items():
            writer.append(BudgetGrant(task_id=child_id, total=total))
        failed_keys = list_failed_keys(projection.journal.values(), has_ended=True)
        writer.append(
            RetryStarted(
                step,
                failed_keys,
                repeats_unknown=bool(self.metadata.outcome_unknown),
                earlier_run_count=projection.run_count,
            )
        )
