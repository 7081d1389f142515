"""The state of a task as a function of its events. Live execution and recovery use the same reducer."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from depute.engine.log.events import (
    COMPENSATION_SCOPE,
    ActionRequested,
    ApprovalDecided,
    ArgumentsInferred,
    ArgumentsResolved,
    Compensation,
    JournalEntry,
    Lifecycle,
    MessageReceived,
    RetryStarted,
    SignalReceived,
    SignalRejected,
    StatusChanged,
    TaskEvent,
    TaskOutcome,
    TaskRestored,
)
from depute.engine.log.signal_inbox import SignalInbox
from depute.protocol.delegation import BudgetGrant, Sleep, TaintLabel, Wait
from depute.protocol.effects import get_effect_policy
from depute.protocol.models import Chunk, Message, TaskState, TaskStatus

_INITIAL_STATUS = StatusChanged(TaskStatus(state=TaskState.SUBMITTED))


@dataclass(slots=True)
class TaskProjection:
    """The current state of a task, derived from its events."""

    last_status: StatusChanged = _INITIAL_STATUS
    waits: dict[str, Wait] = field(default_factory=dict)
    """The open waits of the task and of its descendants, by id."""
    messages: list[Message] = field(default_factory=list)
    """The caller's messages. The first is the request."""
    journal: dict[str, JournalEntry] = field(default_factory=dict)
    """The newest entry of each key, in the order in which the calls were settled."""
    compensations: dict[str, Compensation] = field(default_factory=dict)
    """By key, in the order in which they were added."""
    grants: dict[str, int] = field(default_factory=dict)
    """The delegation budget granted to each child, by task id."""
    inferences: dict[int, ArgumentsInferred] = field(default_factory=dict)
    """By message index."""
    resolved_arguments: ArgumentsResolved | None = None
    decisions: tuple[ApprovalDecided, ...] = ()
    unfinished_calls: dict[str, dict[str, None]] = field(default_factory=dict)
    """The keys of the delegations with an effect that the skill did not see complete, by call digest."""
    signals: SignalInbox | None = None
    """None until the task has a signal or a callback URL."""
    limit_reached: str | None = None
    outcome: TaskOutcome | None = None
    taint_labels: list[TaintLabel] | None = None
    working_seconds: float = 0.0
    attempts_without_progress: int = 0
    retry: RetryStarted | None = None
    superseded_children: dict[str, list[JournalEntry]] | None = None
    """The superseded delegations that no later one continues yet, by `get_call_path`."""
    run_count: int = 0
    """How often the function was started, including in the tasks that this one retries."""
    has_started: bool = False
    has_chunks: bool = False
    is_cancel_requested: bool = False
    quarantine: TaskRestored | None = None
    """Set from a restore until an approver has retried the task."""
    review: ActionRequested | None = None
    """The retry that ended the last quarantine."""
    voided_decision_count: int = 0
    """How many of `decisions` precede the last restore, and so no longer count."""
    has_voided_approval: bool = False
    """A restore has voided an approval, so the task needs a new one even if it has started."""

    @property
    def sleep(self) -> Sleep | None:
        """Set if the last status says that the task sleeps."""
        return self.last_status.metadata.sleep if self.last_status.metadata else None

    @property
    def has_open_step(self) -> bool:
        """Whether a step of the skill's function has made runtime calls, and has no result yet."""
        scopes = (key.partition("/")[0] for key in self.journal if not key.startswith(COMPENSATION_SCOPE))
        return any(scope not in self.journal for scope in scopes)

    @property
    def open_child_ids(self) -> list[str]:
        """The ids of the delegated tasks that have no journaled result yet."""
        return [child_id for entry in self.journal.values() if (child_id := entry.open_child_id)]


def reduce_events(events: Iterable[TaskEvent]) -> TaskProjection:
    """Return the projection that results from applying `events` in order."""
    projection = TaskProjection()
    for event in events:
        apply_event(projection, event)
    return projection


def apply_event(projection: TaskProjection, event: TaskEvent) -> None:
    """Update `projection` in place. The result depends on the two arguments alone."""
    match event:  # the most frequent events first
        case JournalEntry():
            _apply_journal_entry(projection, event)
        case StatusChanged():
            projection.last_status = event
            apply_wait_changes(projection.waits, event)
            if event.metadata:
                projection.taint_labels = merge_taint_labels(projection.taint_labels, event.metadata.taint_labels)
        case MessageReceived():
            projection.messages.append(event.message)
        case Chunk():
            projection.has_chunks = True
        case Lifecycle.ATTEMPT_STARTED:
            projection.has_started = True
            projection.run_count += 1
            projection.attempts_without_progress += 1
        case BudgetGrant():
            projection.grants[event.task_id] = event.total
        case Lifecycle.ATTEMPTS_RESET:
            projection.attempts_without_progress = 0
        case Lifecycle.CANCEL_REQUESTED:
            projection.is_cancel_requested = True
        case ArgumentsResolved():
            projection.resolved_arguments = event
        case ArgumentsInferred():
            projection.inferences[event.message_index] = event
        case Compensation():
            projection.compensations[event.key] = event
            projection.attempts_without_progress = 0
        case RetryStarted():
            _apply_retry(projection, event)
        case ApprovalDecided():
            projection.decisions += (event,)
        case TaskOutcome():
            projection.outcome = event
        case TaskRestored():
            projection.quarantine, projection.voided_decision_count = event, len(projection.decisions)
            projection.has_voided_approval |= event.had_approval
        case ActionRequested(action="retry") if projection.quarantine:
            projection.quarantine, projection.review = None, event
        case SignalReceived() | SignalRejected():
            _apply_to_signal_inbox(projection, event)


def _apply_to_signal_inbox(projection: TaskProjection, event: SignalReceived | SignalRejected | JournalEntry) -> None:
    projection.signals = projection.signals or SignalInbox()
    projection.signals.apply_event(event)


def get_call_path(journal_key: str) -> str:
    """Return the scope and the call digest of a delegation's `journal_key`, without its occurrence number."""
    return journal_key.rpartition("-")[0]


def _apply_retry(projection: TaskProjection, retry: RetryStarted) -> None:
    for key in retry.failed_keys:
        entry = projection.journal.pop(key)
        if projection.signals:
            projection.signals.open_waits.pop(key, None)
        projection.unfinished_calls.get(entry.call_digest, {}).pop(key, None)
        if entry.step.kind == "delegate":  # its child may exist even if the entry names none
            effects = [report for report in entry.effects or () if report.outcome == "completed"] or None
            superseded = replace(entry, value=None, effects=effects, limit_reached=None, superseded=True)
            _apply_journal_entry(projection, superseded)
    projection.limit_reached = next(filter(None, (entry.limit_reached for entry in projection.journal.values())), None)
    projection.working_seconds = max(projection.working_seconds, retry.working_seconds)
    projection.run_count += retry.earlier_run_count
    projection.retry, projection.attempts_without_progress = retry, 0


def _update_superseded_children(projection: TaskProjection, entry: JournalEntry) -> None:
    children = projection.superseded_children = projection.superseded_children or {}
    path, removed_ids = get_call_path(entry.key), (entry.retry_of, entry.step.task_id)
    children[path] = [other for other in children.get(path, ()) if other.step.task_id not in removed_ids]
    if entry.superseded and entry.step.task_id:
        children[path].append(entry)


def _apply_journal_entry(projection: TaskProjection, entry: JournalEntry) -> None:
    previous = projection.journal.get(entry.key)
    if previous and (not previous.is_settled or previous.abandoned != entry.abandoned):
        del projection.journal[entry.key]
    projection.journal[entry.key] = entry
    if entry.taint_labels:
        projection.taint_labels = merge_taint_labels(projection.taint_labels, entry.taint_labels)
    projection.working_seconds = max(projection.working_seconds, entry.working_seconds)
    projection.limit_reached = projection.limit_reached or entry.limit_reached
    projection.attempts_without_progress = 0
    if entry.step.operation in ("signal", "callback"):
        _apply_to_signal_inbox(projection, entry)
    if entry.superseded or entry.retry_of:
        _update_superseded_children(projection, entry)
    step = entry.step
    is_unfinished = entry.abandoned or entry.raised or step.state not in (None, TaskState.COMPLETED)
    if is_unfinished and not entry.superseded and step.task_id and get_effect_policy(step.effect).has_effect:
        projection.unfinished_calls.setdefault(entry.call_digest, {})[entry.key] = None


def apply_wait_changes(waits: dict[str, Wait], event: StatusChanged) -> None:
    """Update `waits` in place with the waits that `event` closes and opens."""
    if event.closed_wait_ids is None:
        waits.clear()
    else:
        for wait_id in event.closed_wait_ids:
            waits.pop(wait_id, None)
    if event.metadata and event.metadata.waits:
        waits.update((wait.id, wait) for wait in event.metadata.waits)


def merge_taint_labels(labels: list[TaintLabel] | None, added: Iterable[TaintLabel] | None) -> list[TaintLabel] | None:
    """Return the sorted union of `labels` and `added`, or `labels` itself if `added` is empty."""
    return sorted({*added, *(labels or ())}) if added else labels
