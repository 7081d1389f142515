"""The errors for a task that did not complete. Journals store their class names."""

from typing import Self

from depute.errors import DeputeError
from depute.protocol.delegation import DELEGATION_URI, CompensationReport, EffectReport, Wait, get_task_info, get_waits
from depute.protocol.models import Message, Part, Role, Task, TaskState, TaskStatus

_CURRENT_TASK_ID = "(current task)"


class TaskError(DeputeError):
    """A task did not complete. Its attributes are `task`, the task's `state`, and the status text as `reason`.

    Args:
        task: The task as last received.
    """

    verb = "did not complete"

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self.task = task
        self.state = task.status.state
        self.reason = task.status.text

    @property
    def effects(self) -> list[EffectReport]:
        """The calls in the task's tree that had an effect, or may have had one."""
        return get_task_info(self.task).effects or []

    @property
    def compensations(self) -> list[CompensationReport]:
        """The compensations in the task's tree, with their outcomes."""
        return get_task_info(self.task).compensations or []

    def __str__(self) -> str:
        skill = get_task_info(self.task).skill or "The task"
        summary = f"{skill} {self.verb} (task {self.task.id})"
        if self.reason == f"The task {self.verb}.":
            return f"{summary}."
        return f"{summary}: {self.reason or 'no reason was given'}"


class TaskFailed(TaskError):
    """The task ended in the failed state, and its outcome is known."""

    verb = "failed"


class OutcomeUnknown(TaskError):
    """An effect may or may not have happened, so a retry could repeat it. This is not a `TaskFailed`.

    A skill or step reports its own effect as unknown with `raise OutcomeUnknown("reason")`.

    Args:
        task: The task with the unknown outcome, or a reason that the caller may read.
    """

    verb = "has an unknown outcome"

    def __init__(self, task: Task | str) -> None:
        if isinstance(task, str):
            message = Message(message_id="reason", role=Role.AGENT, parts=[Part(text=task)])
            task = Task(id=_CURRENT_TASK_ID, status=TaskStatus(state=TaskState.FAILED, message=message))
        super().__init__(task)

    @classmethod
    def for_task(cls, task_id: str, skill: str, reason: str) -> Self:
        """Return the error for the task `task_id` of `skill`, which could not be read because of `reason`."""
        metadata = {DELEGATION_URI: {"skill": skill, "outcomeUnknown": True}}
        return cls(cls(reason).task.model_copy(update={"id": task_id, "metadata": metadata}))

    @property
    def is_self_reported(self) -> bool:
        """Whether a skill or step raised it about its own effect."""
        return self.task.id == _CURRENT_TASK_ID

    def __str__(self) -> str:
        return self.reason if self.is_self_reported else super().__str__()


class TaskRejected(TaskError):
    """The task ended in the rejected state, for example because its approval was denied."""

    verb = "was rejected"


class TaskCanceled(TaskError):
    """The task ended in the canceled state."""

    verb = "was canceled"


class ResultDeleted(TaskError):
    """The task completed, but its result was deleted after the retention period. It was not run again."""

    verb = "completed long ago"


class NeedsPerson(TaskError):
    """The task is still open, and resumes when its `waits` are resolved."""

    verb = "is waiting"

    @property
    def waits(self) -> list[Wait]:
        """The pending questions and approvals in the task's tree."""
        return get_waits(self.task)
