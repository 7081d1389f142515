"""The header of a task, and one class for each kind of event in its log."""

from dataclasses import dataclass
from datetime import datetime
from enum import Enum, auto
from typing import Any, Literal, NamedTuple

from depute.auth.caller import SCHEDULE_PREFIX
from depute.protocol.approvals import AnswerRecord, ArgumentEdit
from depute.protocol.delegation import (
    Ancestor,
    BudgetGrant,
    CompensationOutcome,
    CompensationReport,
    EffectReport,
    StatusMetadata,
    Step,
    TaintLabel,
)
from depute.protocol.effects import Effect, EffectPolicy, get_effect_policy
from depute.protocol.models import Chunk, Message, TaskState, TaskStatus

TASK_VERSION = 2
MAX_ATTEMPTS = 5
"""After this many crashes in a row without progress, a task's code is not run again."""
COMPENSATION_SCOPE = "compensation."
"""The prefix of the journal keys of the calls that compensations make."""


@dataclass(slots=True)
class TaskHeader:
    """What was requested, and by whom."""

    id: str
    context_id: str
    owner: str
    created: datetime
    skill: str | None = None
    """As `agent.skill`. None until the caller's text is resolved to a skill."""
    effect: Effect | None = None
    fingerprint: str | None = None
    person: str | None = None
    assertion: str | None = None
    """The on-behalf-of assertion that names `person`, which is forwarded to delegates."""
    chain: list[Ancestor] | None = None
    deadline: float | None = None
    budget: int | None = None
    scopes: list[str] | None = None
    """The caller's scopes, kept while the skill is unresolved."""
    needs_text_result: bool = False
    trace: dict[str, str] | None = None
    """The trace context of the request, as HTTP headers."""
    version: int = 1
    """The `TASK_VERSION` at admission. It selects how journal keys and idempotency keys are derived."""
    approval_covers_defaults: bool = False
    """The approval's digest includes the resolved defaults. In format 1 it covers only what the caller sent."""
    approver_scopes: list[str] | None = None
    """The scopes that the approval policy named for the last approval request. Their holders may read the task."""
    inherited_edits: list[ArgumentEdit] | None = None
    """What approvers edited in the tasks that this one retries, oldest first. It runs with the edited arguments."""

    @property
    def is_scheduled_tick(self) -> bool:
        """Whether a schedule started the task on its own behalf, so that `person` names the schedule."""
        return self.person == self.owner and self.owner.startswith(SCHEDULE_PREFIX)

    retry_of: str | None = None
    """The ended task whose journal this one has inherited."""
    origin_id: str | None = None
    """With `retry_of`: the first task of the chain of retries. Idempotency keys derive from its id."""
    patch_digests: list[str] | None = None
    """The digests of the patch ids that the skill's source had at admission."""

    @property
    def policy(self) -> EffectPolicy:
        """The effect policy that follows from `effect`."""
        return get_effect_policy(self.effect)


@dataclass(slots=True)
class MessageReceived:
    """The request, an answer, or another message from the caller."""

    message: Message
    answer: AnswerRecord | None = None
    """For an answer to a question: who gave it, and when."""


@dataclass(slots=True, kw_only=True)
class ApprovalDecided:
    """One person has approved or denied the call. The status that ends the wait has the combined `Approval`."""

    is_granted: bool
    by: str
    at: datetime
    digest: str
    """Of the arguments that were decided on, after `edits`."""
    request_digest: str
    """Identifies a retry of the same request."""
    is_approver: bool = False
    scopes: list[str] | None = None
    """With `is_approver`, the person's rights at the time, against which a later policy is checked."""
    comment: str | None = None
    edits: list[ArgumentEdit] | None = None
    edited_arguments: Any = None
    """With `edits`: all the arguments after them."""


@dataclass(slots=True, eq=False)
class StatusChanged:
    """The task's A2A status or its status metadata has changed."""

    status: TaskStatus
    metadata: StatusMetadata | None = None
    closed_wait_ids: list[str] | None = None
    """None if `metadata.waits` lists every open wait. Otherwise it lists only the new ones, and the earlier ones
    remain except for these, so that the log of a fan-out with approvals grows linearly."""


@dataclass(slots=True)
class ArgumentsResolved:
    """The arguments that the skill runs with, where they differ from the data in the request."""

    data: Any
    is_inferred: bool
    at: datetime
    default_paths: list[tuple[str | int, ...]] | None = None
    """The locations in `data` of the resolved defaults."""


@dataclass(slots=True)
class ArgumentsInferred:
    """The language model's interpretation of one text message."""

    message_index: int
    step: Step
    skill: str | None
    data: dict[str, Any]


@dataclass(slots=True)
class SignalReceived:
    """A signal has been accepted. It stays buffered until a journal entry takes it."""

    name: str
    key: str
    value: Any
    sender: str
    """The `Caller.id`, or `callback`."""
    at: datetime
    is_trusted: bool = False
    """An approver sent it, or it came through a callback URL."""


@dataclass(slots=True)
class SignalRejected:
    """A buffered signal did not fit the wait that came to take it."""

    index: int
    """Its position among the task's `SignalReceived` events."""
    reason: str


class TimerExpiry(NamedTuple):
    """An `asyncio` timer in skill code has expired."""

    key: str
    seconds: float
    call_count: int
    """How many runtime calls its scope had made by then."""


class QuestionWording(NamedTuple):
    """The string literal or f-string that produced the text of a question."""

    function: str
    templates: list[str]
    """The digest of each question in the source of `function`."""
    template: str
    values: dict[str, str]
    """The digest of each interpolated value, by expression."""


@dataclass(slots=True)
class JournalEntry:
    """The state of one runtime call. A later entry with the same key replaces it."""

    key: str
    step: Step
    working_seconds: float
    """The task's working time when the entry was written."""
    value: Any = None
    value_type: str | None = None
    taint_labels: list[TaintLabel] | None = None
    raised: bool = False
    """`value` is an encoded exception."""
    abandoned: bool = False
    """The skill canceled the call before it received the result."""
    undelivered: bool = False
    """The task stopped before the skill received the result."""
    effects: list[EffectReport] | None = None
    compensations: list[CompensationReport] | None = None
    """Those of the child and its descendants."""
    resolved: bool = False
    """The delegation's outcome was unknown, and has since been cleared or determined."""
    limit_reached: str | None = None
    """The error message of the limit that the delegation or its subtree reached."""
    branch: str = ""
    """The path of the asyncio task that made the call."""
    has_parallel_branch: bool = False
    """For an open call: another asyncio task of the skill was alive when it began."""
    captured: dict[str, str] | None = None
    """For a step: a digest of each value that it depends on besides its plain arguments."""
    mutations: dict[str, Any] | None = None
    """For a step: what it changed in those values."""
    mutations_after: str | None = None
    """The key of the last result or timer that the skill had reacted to when `mutations` were collected."""
    includes_steps: list[str] | None = None
    """The keys of the steps that were still running, and whose changes `mutations` may include."""
    timers: list[TimerExpiry] | None = None
    """If set, the entry is no call: it lists the timers that expired since the previous entry of its scope."""
    signal_index: int | None = None
    """For a wait for a signal: the position of the one that it took among the `SignalReceived` events."""
    callback_hash: str | None = None
    """For a callback URL: the hash of its secret."""
    wording: QuestionWording | None = None
    retry_at: datetime | None = None
    """For a failed attempt: when the next one is due."""
    retry_of: str | None = None
    """For a delegation: the failed child that this one continues."""
    superseded: bool = False
    """A retry of the task makes this delegation again. The entry only reserves its key, and so its child's id."""

    @property
    def is_sequenced(self) -> bool:
        """Whether a replay must reach this entry."""
        return not (self.superseded or self.step.operation == "patch")

    @property
    def call_digest(self) -> str:
        """The part of the key that hashes the call's kind, target and arguments."""
        return self.key.rpartition("/")[2][:32]

    @property
    def is_settled(self) -> bool:
        """Whether the skill has received a result or an exception, or has canceled the call."""
        return self.step.ended is not None or self.raised or self.abandoned or self.superseded

    @property
    def open_child_id(self) -> str | None:
        """The id of the delegated task, unless that is known to have ended."""
        return None if self.step.ended else self.step.task_id


@dataclass(slots=True)
class Compensation:
    """A call of `runtime.add_compensation`. A later event with the same key has its outcome."""

    key: str
    name: str
    branch: str = ""
    arguments: dict[str, Any] | None = None
    """Those of a skill. None for a function."""
    needs_replay: bool = False
    """The log does not hold all that is needed to run it."""
    replaces: str | None = None
    """The key of the compensation that an earlier run added in its position, with other arguments."""
    outcome: CompensationOutcome | None = None
    reason: str | None = None


@dataclass(frozen=True, slots=True)
class TaskOutcome:
    """How a task ends. It is logged before the task's children are canceled, so that recovery needs no replay."""

    state: TaskState
    text: str | None = None
    is_unknown: bool = False
    """The task may or may not have had its effect."""
    reply: Message | None = None
    own_effect: Literal["completed", "unknown"] | None = None
    """The effect of the skill's own function, where `state` does not imply it."""


@dataclass(slots=True)
class RetryStarted:
    """The function will run again, and execute the calls with `failed_keys` instead of replaying them."""

    step: Step
    """The trace record. For `@agent.skill(retry=)` it is the failed attempt, and `due_at` is the time of the next."""
    failed_keys: list[str]
    working_seconds: float = 0.0
    repeats_unknown: bool = False
    """A person has confirmed that effects with an unknown outcome may be repeated."""
    has_interrupted_step: bool = False
    """A parallel step was still running when the attempt failed."""
    earlier_run_count: int = 0
    """The `run_count` of the task whose journal this one has inherited."""


@dataclass(slots=True)
class TaskRestored:
    """The task was open in a backup that has been restored. It is quarantined until an approver retries it."""

    reason: str
    by: str
    at: datetime
    had_approval: bool = False


@dataclass(slots=True)
class ActionRequested:
    """Who canceled, retried or cleared the task, and when."""

    action: Literal["cancel", "retry", "clear"]
    by: str
    """The `Caller.id`."""
    at: datetime
    task_id: str | None = None
    """The failed task, for a retry that is logged by the task that continues it."""


class Lifecycle(Enum):
    """The events that carry no data."""

    ATTEMPT_STARTED = auto()
    ATTEMPTS_RESET = auto()
    """The crashes so far were not caused by this task."""
    CANCEL_REQUESTED = auto()
    REPLIED = auto()
    """The message in the following status is the whole result."""
    DISCARDED = auto()
    """Replaces an event that could not be stored, so that the indexes of the others do not change."""

    __hash__ = object.__hash__  # `Enum.__hash__` is a Python function


type TaskEvent = (
    MessageReceived
    | ApprovalDecided
    | StatusChanged
    | Chunk
    | JournalEntry
    | ArgumentsResolved
    | ArgumentsInferred
    | BudgetGrant
    | Compensation
    | SignalReceived
    | SignalRejected
    | TaskOutcome
    | RetryStarted
    | TaskRestored
    | ActionRequested
    | Lifecycle
)
