"""The messages of task search, and of the change feed from which the broker builds its task index."""

from functools import cached_property
from typing import Annotated, Literal

from pydantic import AwareDatetime, Field

from depute.clock import to_microseconds
from depute.protocol.base import Model
from depute.protocol.delegation import TaskInfo, get_task_info
from depute.protocol.models import Id, Task, TaskState

TASK_SEARCH_PATH = "/task-search"
TASK_CHANGES_PATH = "/task-changes"
TASK_INDEX_SCOPE = "depute:task-index"
"""The scope of the token with which the broker reads an agent's change feed."""
MAX_PAGE_SIZE = 200
MAX_SEARCH_REQUEST_BYTES = 256 * 1024
NEWER_PREFIX = "newer~"
OLDEST_PAGE_TOKEN = f"{NEWER_PREFIX}0~0"

type Position = tuple[int, str]
"""The sort key of a task: the time of its last status in microseconds, and its id."""
GapKind = Literal["down", "behind", "incomplete"]


class TaskSearchRequest(Model):
    """The filters of a task search, all of which must match, and the page to return."""

    agent: Id | None = None
    states: Annotated[list[TaskState], Field(max_length=20)] | None = None
    search: Annotated[str, Field(max_length=500)] | None = None
    skill: Id | None = None
    """`agent.skill`, or the name of a skill of any agent."""
    caller: Id | None = None
    """A name, or `person:NAME` or `agent:NAME`."""
    key: Id | None = None
    since: AwareDatetime | None = None
    """The last status is at or after this time."""
    until: AwareDatetime | None = None
    """The last status is before this time."""
    roots_only: bool = False
    blocked_only: bool = False
    unknown_only: bool = False
    """Only tasks whose outcome is unknown and has not been cleared."""
    page_size: Annotated[int, Field(ge=1, le=MAX_PAGE_SIZE)] = 50
    page_token: Annotated[str, Field(max_length=1100, pattern=r"^(newer~)?[0-9]{1,16}~[^\x00]+$")] | None = None
    needs_total: bool = False
    """Count the matches on all pages. An agent has to read all its tasks for that."""

    @property
    def is_ascending(self) -> bool:
        """Whether the page holds the tasks that are newer than `position`, instead of older."""
        return (self.page_token or "").startswith(NEWER_PREFIX)

    @property
    def position(self) -> Position | None:
        """The position that the page starts from, exclusive."""
        updated, _, task_id = (self.page_token or "").removeprefix(NEWER_PREFIX).partition("~")
        return (int(updated), task_id) if task_id else None


class AgentSearchRequest(TaskSearchRequest):
    """A search with the options that only an agent accepts."""

    task_ids: Annotated[list[Id], Field(max_length=MAX_PAGE_SIZE)] | None = None
    sensitive_only: bool = False
    is_redacted: bool = False
    """Return the summaries as the change feed has them."""


class TaskSummary(Model):
    """A task without its history, artifacts and steps, and what it can be found by."""

    task: Task
    stored_state: str = ""
    """The key of the task's state in `TaskChanges.states`."""
    key: str | None = None
    preview: str | None = None
    """The beginning of the arguments, on one line. A sensitive task has none."""
    text: str | None = None
    """The values of the arguments. It is set only in the change feed, and never for a sensitive task."""
    is_sensitive: bool = False
    is_redacted: bool = False
    """`task` lacks its waits or its status message, which only its agent has."""
    own_wait_count: int = 0
    """The number of open approvals and questions of the task itself, without those of its descendants."""

    @cached_property
    def info(self) -> TaskInfo:
        """The task's delegation metadata. Raises InvalidAgentResponse if it is malformed."""
        return get_task_info(self.task)

    @cached_property
    def position(self) -> Position:
        """The task's sort key."""
        time = self.task.status.timestamp or self.info.created
        return to_microseconds(time) if time else 0, self.task.id


class Gap(Model):
    """Why an agent's tasks may be missing from a page, or out of date."""

    kind: GapKind
    message: str


class TaskPage(Model):
    """One page of a search, newest first."""

    tasks: list[TaskSummary]
    total: int | None = None
    """The number of matches on all pages, if the request has `needs_total`."""
    exceeds_total: bool = False
    """The count was stopped, and there are more matches than `total`."""
    older_page_token: str | None = None
    newer_page_token: str | None = None
    gaps: dict[str, Gap] = Field(default={})
    """By agent name."""


class TaskChangesRequest(Model):
    """A request for the tasks that have changed since `cursor`, which is empty for all tasks."""

    cursor: Annotated[str, Field(max_length=100_000)] = ""
    recent_for: Id | None = None
    """Return the newest tasks of this caller and of all callers instead, and do not advance the cursor."""


class TaskChanges(Model):
    """One batch of an agent's change feed."""

    tasks: list[TaskSummary]
    cursor: str | None = None
    """The cursor of the next request. None if the requested one is not valid for this store."""
    has_more: bool = False
    states: dict[str, tuple[int, int]] = Field(default={})
    """For each stored state: the number of tasks, and the oldest one's time. It reveals deletions."""
    load: float = 0.0
    """The CPU utilization of the agent's process between requests, where 1 is one core."""
