"""Depute's delegation extension: effects on cards, ancestry on messages, and waits and steps on tasks."""

from collections.abc import Iterable
from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import AwareDatetime, Field, StrictBool

from depute.protocol.approvals import AnswerRecord, ApprovalProgress, ApprovalRules, DecisionRecord
from depute.protocol.base import Json, Model, compute_digest, hash_text
from depute.protocol.effects import Effect
from depute.protocol.errors import parse_response
from depute.protocol.models import INTERRUPTED_STATES, TERMINAL_STATES, Id, Task, TaskState

DELEGATION_URI = "urn:depute:delegation:v1"
PERSON_HEADER = "depute-person"
AFTER_HEADER = "depute-after"
"""On a subscription, the number of updates that the caller has received. Later ones follow the first snapshot."""
DELAYED_START_PARAMETER = "delayedStart"
"""In the extension's parameters on a card: the agent honors `startAt`, which a 0.1.0 agent would ignore."""
RETRY_OF_PARAMETER = "continuesTasks"
"""The extension parameter by which a card says that its agent honors `CallOptions.retry_of`."""
PARTITION_PARAMETER = "partitionsCallers"
"""The extension parameter by which a card says that its agent honors `CallOptions.partition`."""
STORES_FILES_PARAMETER = "storesFiles"
"""The extension parameter by which the card of a broker's proxy says that it has the endpoints for large files."""
MAX_CROSSINGS = 8
"""How many times one chain of delegations may cross from one network to another."""
AGENT_NAME_PATTERN = r"[a-z][a-z0-9_-]{0,62}"

StepKind = Literal["choose", "delegate", "step", "ask", "search", "model"]
StepOperation = Literal["timer", "signal", "callback", "compensation", "map", "patch", "value"]
"""Refines the kind `step`. It is a separate field, because a 0.1.0 peer rejects an unknown `StepKind`."""
CompensationOutcome = Literal["completed", "failed", "unknown", "not_run", "missing"]
"""`missing` reports a call that took effect as its task stopped, so that the skill could not add its compensation."""
TaintLabel = Literal["untrusted", "sensitive"]
"""What a task tree has been exposed to, for taint tracking: untrusted content, or sensitive data."""
ApprovalMode = Literal["never", "always", "depends"]
"""Whether a skill's calls require approval. `depends` means that a function of the arguments decides."""


def derive_task_id(agent: str, caller: str, key: str) -> str:
    """Return the id of the task that `caller` creates on `agent` with the idempotency key `key`.

    Because the id is derived, the store's primary key prevents duplicates, and a parent can record and cancel a child
    before the child responds.
    """
    return f"{agent}.{hash_text(f'{agent} {len(caller)} {caller} {key}')}"


def get_agent_name(task_id: str) -> str:
    """Return the name of the agent that owns `task_id`."""
    return task_id.rpartition(".")[0]


class SkillMetadata(Model):
    """What a card declares about a skill in addition to its schemas."""

    skill_id: str
    effect: Effect
    approval: ApprovalMode | None = None
    approval_policy: ApprovalRules | None = None
    streams: bool | None = None
    is_effect_assumed: Annotated[bool | None, Field(alias="assumed")] = None
    """The skill declares no `effect`, so the default applies."""
    waits: bool | None = None
    """The skill's code delegates, asks a question or sleeps."""


class Ancestor(Model):
    """One ancestor of a task."""

    task_id: Id
    skill: Id
    """The qualified name, `agent.skill`."""
    digest: Id
    holds_permit: bool | None = None
    """The skill has a `concurrency` limit, so waiting for its permit could deadlock."""
    max_delegations: Annotated[int, Field(ge=1)] | None = None
    """The limit of a skill that declares its own. It is only quoted in errors: the ancestor's grants enforce it."""


class CallOptions(Model):
    """The options that a caller attaches to a message, in its metadata."""

    key: Id | None = None
    """The idempotency key."""
    chain: list[Ancestor] | None = None
    """The ancestors, root first."""
    deadline: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    """The remaining execution time in seconds."""
    context: Json | None = None
    only_pure: bool | None = None
    """Only a pure skill may run. The callee checks this, since the caller's copy of the card may be stale."""
    is_picked: Annotated[bool | None, Field(alias="picked")] = None
    """A model or a ranking selected the skill, and not the caller's code."""
    budget: Annotated[int, Field(ge=0)] | None = None
    """The number of delegations that the task may make before it must request a grant from its parent."""
    taint_labels: Annotated[list[TaintLabel] | None, Field(alias="marks")] = None
    question_id: Annotated[Id | None, Field(alias="answers")] = None
    """The id of the question that this message answers."""
    retry_of: Id | None = None
    """The caller's failed task with the same arguments, whose journal this delegation continues."""
    answered_by: Id | None = None
    """For an answer that an agent forwards: the id of the caller who gave it. It is ignored from any other sender."""
    start_at: AwareDatetime | None = None
    """The skill does not start before this time."""
    partition: Id | None = None
    """Subdivides the caller's private data, for a broker that calls for many people with one credential."""
    crossings: Annotated[list[Id], Field(max_length=MAX_CROSSINGS)] | None = None
    """A digest of each call between networks above this one, to detect a loop."""


class Wait(Model):
    """A pending approval or question of a task or of one of its descendants."""

    id: str
    kind: Literal["approval", "question"]
    task_id: str
    """The task that is waiting."""
    skill: str
    text: str
    answer_schema: Json | None = None
    """For a question, the JSON Schema of the answer."""
    arguments: Any = None
    """For an approval, the arguments that the skill will receive."""
    digest: str | None = None
    """The hash of the arguments, which the approval decision must repeat."""
    chain: list[str] | None = None
    """The skills of the waiting task's ancestors, root first."""
    due_at: AwareDatetime | None = None
    """For a question with a timeout, when that expires."""
    policy: ApprovalProgress | None = None
    """For an approval under an `ApprovalPolicy`: who must approve, who has, and what may be edited."""
    is_abridged: Annotated[bool | None, Field(alias="abridged")] = None
    """In a list of tasks: `arguments` and `digest` are omitted for their size. The task itself has them."""


class ApprovalDecision(Model):
    """The request body of an approval or a denial."""

    digest: Id
    reason: Annotated[str, Field(max_length=2000)] | None = None
    """The comment of a denial."""
    comment: Annotated[str, Field(max_length=2000)] | None = None
    arguments: Json | None = None
    """For an approval: new values for editable fields."""


class TaskRetryRequest(Model):
    """The request body of a retry."""

    repeat_unknown: StrictBool = False
    """Confirms that an effect with an unknown outcome may be repeated."""


class BudgetGrantRequest(Model):
    """A child's request to its parent for delegation budget. The totals include all earlier grants."""

    task_id: Id
    min_total: Annotated[int, Field(ge=0, alias="least")]
    max_total: Annotated[int, Field(ge=0, alias="most")]


class BudgetGrant(Model):
    """The total number of delegations that a parent has granted to the child `task_id`."""

    task_id: str
    total: int


class Approval(Model):
    """How an approval ended: who made the final decision, when, and for which arguments digest."""

    granted: bool
    by: str
    at: AwareDatetime
    digest: str
    decisions: list[DecisionRecord] | None = None
    """Every person's decision, oldest first."""
    edited_arguments: Json | None = None
    """If an approver edited the call: all the arguments that the skill runs with."""


class EffectReport(Model):
    """A call that had a side effect, or whose outcome is unknown."""

    task_id: str
    skill: str
    outcome: Literal["completed", "unknown"]
    edited: bool | None = None
    """An approver edited the call. Its task has the arguments that ran."""


class CompensationReport(Model):
    """How a compensation ended. Every outcome but `completed` lists its task as an unknown outcome."""

    task_id: str
    """The task that added it."""
    name: str
    """The compensating skill or function. For the outcome `missing`, the call that has no compensation."""
    outcome: CompensationOutcome
    reason: str | None = None

    @property
    def summary(self) -> str:
        """A sentence without its full stop, such as `Compensation stock.release failed`."""
        if self.outcome == "missing":
            return f"{self.name} has no compensation"
        predicate = {"unknown": "may not have completed", "not_run": "was not run"}.get(self.outcome, self.outcome)
        return f"Compensation {self.name} {predicate}"


class Progress(Model):
    """The items of a task's `runtime.map` calls. `done` includes `failed`."""

    done: int
    total: int
    failed: int | None = None


class Candidate(Model):
    """A skill that was ranked for a choice, by its qualified name."""

    name: str
    score: float


class Step(Model):
    """One runtime operation of a skill, as it appears in the trace."""

    kind: StepKind
    operation: StepOperation | None = None
    name: str
    """The need, the `agent.skill`, the function, the question or the model."""
    started: AwareDatetime
    ended: AwareDatetime | None = None
    due_at: AwareDatetime | None = None
    """For a timer, when it fires. For another wait, when its timeout expires."""
    task_id: str | None = None
    effect: Effect | None = None
    state: TaskState | None = None
    attempt: int | None = None
    """Under a retry policy, the number of the attempt, from 1."""
    error: str | None = None
    """For a failed attempt, the class name of its exception."""
    candidates: list[Candidate] | None = None
    """For a choice, the chosen skill followed by the runners-up."""
    said: str | None = None
    """A one-line summary of a model turn, a patch or a retry. For a signal, why no wait has taken it."""
    sender: str | None = None
    """For a signal: the id of the caller who sent it, or `callback`."""
    value_schema: Json | None = None
    """For an open wait for a signal, the JSON Schema of its value."""
    input_tokens: int | None = None
    output_tokens: int | None = None


class Blocked(Model):
    """Why a task cannot progress: its agent's code does not match its journal, or it is quarantined."""

    task_id: str
    """The blocked task: the one that carries this metadata, or one of its descendants."""
    reason: str
    entry: str | None = None
    """The journal entry that did not match."""
    is_restored: Annotated[bool | None, Field(alias="restored")] = None
    """The task was open in a restored backup, and waits for an approver to retry or cancel it."""


class Sleep(Model):
    """The task does no work and needs no person: it only waits for timers, its own or those of its descendants."""

    until: AwareDatetime | None = None
    """When the first of them is due. None if the task waits for an event without a timeout."""


class StatusMetadata(Model):
    """The part of a task's metadata that changes with its status. Every status update carries all of it."""

    waits: list[Wait] | None = None
    blocked: Blocked | None = None
    sleep: Sleep | None = None
    approval: Approval | None = None
    effects: list[EffectReport] | None = None
    compensations: list[CompensationReport] | None = None
    """Those of a task that has ended, and of its descendants."""
    compensating: bool | None = None
    """The task has stopped, and runs its compensations or waits for those of its children."""
    progress: Progress | None = None
    taint_labels: Annotated[list[TaintLabel] | None, Field(alias="marks")] = None
    spent_count: Annotated[int | None, Field(alias="spent")] = None
    """The number of delegations made in the subtree of a task that has ended."""
    outcome_unknown: bool | None = None
    limit_reached: str | None = None
    """The error message of the limit that the task or a descendant reached. Every ancestor fails with it."""
    cleared_by: str | None = None
    """The person who reviewed the unknown outcome."""
    retried_as: str | None = None
    """The id of the task that continues this failed one."""
    deleted: bool | None = None
    """The retention period has expired. Only the task's key, outcome and approval remain."""


class TaskInfo(StatusMetadata):
    """A task's delegation metadata. Every field is None for a task of a server without the extension."""

    skill: str | None = None
    effect: Effect | None = None
    caller: str | None = None
    person: str | None = None
    created: AwareDatetime | None = None
    parent: str | None = None
    retry_of: str | None = None
    """The id of the failed task whose journal this one continues."""
    approver_scopes: list[str] | None = None
    """The scopes that its approval policy names. A person who holds them all may read the task."""
    canceling: bool | None = None
    """Its cancellation was requested, and it has not ended yet."""
    answers: list[AnswerRecord] | None = None
    steps: list[Step] | None = None
    updates: int | None = None
    """The number of status and artifact updates that this snapshot includes."""


def get_task_info(task: Task) -> TaskInfo:
    """Return the delegation metadata of `task`. Raises InvalidAgentResponse if it is malformed."""
    return parse_response(TaskInfo, (task.metadata or {}).get(DELEGATION_URI) or {})


def get_edited_arguments(task: Task) -> Json | None:
    """Return all the arguments that `task` runs with if an approver edited them, and otherwise None."""
    approval = get_task_info(task).approval if task.metadata else None
    return approval.edited_arguments if approval else None


def get_sleep(task: Task) -> Sleep | None:
    """Return until when `task` sleeps, or None if it works, waits for a person or has ended."""
    return None if task.status.state in TERMINAL_STATES else get_task_info(task).sleep


def get_due_time(sleep: Sleep | None, waits: Iterable[Wait]) -> datetime | None:
    """Return the first time at which a task with this `sleep` and these `waits` continues by itself, if any."""
    return min(filter(None, (sleep.until if sleep else None, *(wait.due_at for wait in waits))), default=None)


def get_waits(task: Task) -> list[Wait]:
    """Return the pending approvals and questions of `task`. Without the extension, its status describes one wait."""
    if task.status.state not in INTERRUPTED_STATES:
        return []
    if waits := get_task_info(task).waits:
        return waits
    kind: Literal["question", "approval"] = "question" if task.status.state is TaskState.INPUT_REQUIRED else "approval"
    text = task.status.text or f"The task is {task.status.state.label}."
    return [Wait(id=compute_digest(task.status), kind=kind, task_id=task.id, skill="", text=text)]
