"""The parameters and results of the A2A operations."""

from typing import Annotated

from pydantic import AwareDatetime, Field

from depute.clock import to_microseconds
from depute.protocol.base import Json, Model, StringList
from depute.protocol.models import Id, Message, Task, TaskState

VERSION = "1.0"
LEGACY_VERSION = "0.3"
VERSION_HEADER = "a2a-version"
EXTENSIONS_HEADER = "a2a-extensions"

Count = Annotated[int, Field(ge=0)]


def strip_patch_version(version: str) -> str:
    """Return `version` as `major.minor`. A2A ignores the patch number in version negotiation."""
    return ".".join(version.strip().split(".")[:2])


class Request(Model):
    """The base class of all A2A requests."""

    tenant: str | None = None


HeaderText = Annotated[str, Field(max_length=8192, pattern=r"^[ -~]*$")]


class PushAuthentication(Model):
    """The `Authorization` scheme and credentials that are sent to a webhook."""

    scheme: Annotated[str, Field(pattern=r"^[\w.+-]+$", max_length=64)]
    credentials: HeaderText | None = None


class PushConfig(Request):
    """The proto's TaskPushNotificationConfig. It is also the request that creates one."""

    url: Annotated[str, Field(max_length=8192)]
    id: Id | None = None
    task_id: Id | None = None
    token: HeaderText | None = None
    authentication: PushAuthentication | None = None
    legacy: bool | None = None
    """Internal, and never returned: the config was created over 0.3, so its webhook receives the whole task in 0.3."""


class PushConfigRequest(Request):
    """A request to get or delete one push notification config."""

    task_id: Id
    id: Id


class ListPushConfigsRequest(Request):
    """A request for one page of a task's push notification configs."""

    task_id: Id
    page_size: Count | None = None
    page_token: Id | None = None


class ListPushConfigsResponse(Model):
    """One page of a task's push notification configs."""

    configs: list[PushConfig]
    next_page_token: str | None = None


class Empty(Model):
    """The result of a deletion."""


class SendMessageConfiguration(Model):
    """The options of a send."""

    accepted_output_modes: StringList | None = None
    history_length: Count | None = None
    return_immediately: bool | None = None
    task_push_notification_config: PushConfig | None = None


class SendMessageRequest(Request):
    """The parameters of SendMessage and SendStreamingMessage."""

    message: Message
    configuration: SendMessageConfiguration | None = None
    metadata: Json | None = None


class TaskRequest(Request):
    """A request that identifies one task. It is also the request of SubscribeToTask."""

    id: Id


class GetTaskRequest(TaskRequest):
    """The parameters of GetTask."""

    history_length: Count | None = None


class CancelTaskRequest(TaskRequest):
    """The parameters of CancelTask."""

    metadata: Json | None = None


class ListTasksRequest(Request):
    """The filters and pagination of ListTasks."""

    context_id: Id | None = None
    status: TaskState | None = None
    status_timestamp_after: AwareDatetime | None = None
    page_size: Annotated[int, Field(ge=1, le=100)] | None = None
    page_token: Id | None = None
    history_length: Count | None = None
    include_artifacts: bool | None = None


def get_page_token(task: Task) -> str:
    """Return the token of the page that follows `task`."""
    return f"{to_microseconds(task.status.timestamp)}~{task.id}" if task.status.timestamp else ""


class ListTasksResponse(Model):
    """One page of tasks. `next_page_token` is empty on the last page."""

    tasks: list[Task]
    next_page_token: str
    page_size: int
    total_size: int
