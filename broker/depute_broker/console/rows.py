"""The console's JSON representation of tasks in a list."""

from depute.protocol.base import Json
from depute.protocol.delegation import get_task_info
from depute.protocol.models import Task
from depute.protocol.task_search import Gap, TaskPage, TaskSummary


def describe_task(task: Task) -> Json:
    """Return the task's status and metadata, without its waits."""
    status = {"state": task.status.state.label, "text": task.status.text, "updated": task.status.timestamp}
    return {"id": task.id, **status, **get_task_info(task).model_copy(update={"waits": None}).to_dict()}


def describe_summary(summary: TaskSummary) -> Json:
    """Return `describe_task`, with the idempotency key and the preview of the arguments."""
    details = {"key": summary.key, "preview": summary.preview, "sensitive": summary.is_sensitive}
    return describe_task(summary.task) | details


def describe_page(page: TaskPage) -> Json:
    """Return the page's rows, and the number of matches on all pages or a number that they exceed."""
    rows = [describe_summary(summary) for summary in page.tasks]
    return {"tasks": rows, "total": page.total, "exceedsTotal": page.exceeds_total}


def describe_gaps(gaps: dict[str, Gap]) -> Json:
    """Return whether a response is complete and current, and otherwise the message and the kind for each agent."""
    return {
        "complete": not gaps,
        "gaps": {name: gap.message for name, gap in gaps.items()},
        "gapKinds": {name: gap.kind for name, gap in gaps.items()},
    }
