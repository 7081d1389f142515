"""Searches the tasks of one agent. An agent without the search operation is read through ListTasks."""

from contextlib import suppress

from depute.protocol.models import Task, TaskState
from depute.protocol.requests import ListTasksRequest
from depute.protocol.task_search import (
    AgentSearchRequest,
    Gap,
    TaskPage,
    TaskSearchRequest,
    TaskSummary,
)
from depute.remote.agent_client import AgentClient
from depute.search.criteria import build_criteria
from depute.search.pages import build_page, is_beyond_position
from depute.search.summaries import summarize_task
from depute.transport.http import NotFound

MAX_SCANNED_TASKS = 2000
"""How many tasks are read from an agent that cannot apply a filter itself."""
_LIST_PAGE_SIZE = 100
_FULL_HISTORY_LENGTH = 2**31 - 1  # the request is the first message, and a shorter history has only the last ones


async def search_agent(client: AgentClient, request: TaskSearchRequest, **options: object) -> TaskPage:
    """Return the page of `request` from the agent of `client`. `options` are fields of `AgentSearchRequest`."""
    if client.is_depute_agent:
        with suppress(NotFound):  # release 0.1.0
            return await client.search_tasks(AgentSearchRequest.model_validate({**dict(request), **options}))
    return await scan_task_list(client, request)


async def fetch_full_tasks(client: AgentClient, task_ids: list[str]) -> list[Task]:
    """Return the current tasks for up to `MAX_PAGE_SIZE` redacted summaries, without those that no longer exist."""
    page = await search_agent(client, TaskSearchRequest(page_size=len(task_ids)), task_ids=task_ids)
    return [summary.task for summary in page.tasks]


async def scan_task_list(client: AgentClient, request: TaskSearchRequest) -> TaskPage:
    """Evaluate `request` here, on the tasks that ListTasks returns. No summary has a preview."""
    # The agent applies the caller's rights. A third-party agent's task ids do not begin with its name.
    criteria = build_criteria(request.model_copy(update={"agent": None}), [])
    filters = request.model_dump(exclude_defaults=True).keys() - {"page_size", "page_token", "needs_total"}
    is_filtered_by_agent = filters <= {"agent", "states", "since"} and not request.is_ascending
    if request.unknown_only:
        tasks = (await client.list_unknown_outcomes()).tasks if client.is_depute_agent else []
        if not (request.search or request.key):
            return _select_page(request, [*filter(criteria.matches, map(_summarize_listed_task, tasks))])
    # Only a Depute agent's page token is a position, and only its list is known to be sorted.
    can_seek = client.is_depute_agent and not request.is_ascending and (is_filtered_by_agent or not request.needs_total)
    matches: list[TaskSummary] = []
    total, gaps = 0, {}
    states: list[TaskState | None] = [*dict.fromkeys(request.states or ())]
    for state in states or [None]:
        list_request = ListTasksRequest(
            status=state,
            status_timestamp_after=request.since,
            page_size=min(request.page_size + 1, _LIST_PAGE_SIZE) if is_filtered_by_agent else _LIST_PAGE_SIZE,
            page_token=request.page_token if can_seek else None,
            history_length=_FULL_HISTORY_LENGTH if request.search or request.key else 0,
        )
        scanned_count = page_match_count = 0
        while True:
            page = await client.list_tasks(list_request)
            selected = [*filter(criteria.matches, map(_summarize_listed_task, page.tasks))]
            matches += selected
            scanned_count += len(page.tasks)
            page_match_count += sum(is_beyond_position(request, summary.position) for summary in selected)
            is_page_full = page_match_count > request.page_size and not request.is_ascending
            if not (page.tasks and page.next_page_token):
                break
            if is_page_full and (is_filtered_by_agent or not request.needs_total):
                break
            if scanned_count >= MAX_SCANNED_TASKS:
                message = f"Only the newest {scanned_count} tasks of {client.name} were read: it has no task search."
                gaps[client.name] = Gap(kind="incomplete", message=message)
                break
            list_request.page_token = page.next_page_token
        total += page.total_size
    return _select_page(request, matches, total if is_filtered_by_agent else None).model_copy(update={"gaps": gaps})


def _summarize_listed_task(task: Task) -> TaskSummary:
    request = task.history[0] if task.history else None
    summary = summarize_task(task.model_copy(update={"history": None}), request)
    summary.preview = None  # the agent does not say which of its skills are sensitive
    return summary


def _select_page(request: TaskSearchRequest, matches: list[TaskSummary], total: int | None = None) -> TaskPage:
    beyond = [summary for summary in matches if is_beyond_position(request, summary.position)]
    return build_page(request, beyond, len(matches) if total is None else total)
