"""Lists tasks: from the broker's index, or else by merging the lists of the agents."""

import asyncio
from collections import defaultdict
from contextlib import suppress

from depute.errors import DeputeError
from depute.protocol.delegation import get_agent_name
from depute.protocol.errors import Unauthenticated, Unavailable, parse_response
from depute.protocol.models import Task
from depute.protocol.task_search import MAX_PAGE_SIZE, TASK_SEARCH_PATH, TaskPage, TaskSearchRequest
from depute.remote.agent_client import AgentClient
from depute.remote.directory import AgentDirectory, BrokerDirectory
from depute.remote.task_search import fetch_full_tasks, search_agent
from depute.search.pages import merge_pages
from depute.transport.http import NotFound

TaskList = tuple[list[Task], dict[str, DeputeError]]
"""The tasks, newest first, and the error of each agent whose tasks may be missing or out of date."""


async def list_tasks(directory: AgentDirectory, request: TaskSearchRequest, limit: int) -> TaskList:
    """Return the newest `limit` tasks that match `request`. Raises UnknownSkill if `request.agent` does not exist."""
    if request.agent:
        await directory.find_agent(request.agent)
    tasks: list[Task] = []
    errors: dict[str, DeputeError] = {}
    while len(tasks) < limit:
        request = request.model_copy(update={"page_size": min(limit - len(tasks), MAX_PAGE_SIZE)})
        page = await _search_index(directory, request) or await _search_agents(directory, request, errors)
        for name, gap in page.gaps.items():
            errors[name] = Unavailable(gap.message) if gap.kind == "down" else DeputeError(gap.message)
        tasks += await _restore_redacted_tasks(directory, page, errors)
        if not (page.tasks and page.older_page_token):
            break
        request.page_token = page.older_page_token
    return tasks, errors


async def _search_index(directory: AgentDirectory, request: TaskSearchRequest) -> TaskPage | None:
    if isinstance(directory, BrokerDirectory):
        # The agents can still answer if the broker is of release 0.1.0, or rejects anonymous callers that they accept.
        with suppress(NotFound, Unauthenticated, Unavailable):
            return parse_response(TaskPage, await directory.request_json("POST", TASK_SEARCH_PATH, request.to_json()))
    return None


async def _search_agents(
    directory: AgentDirectory, request: TaskSearchRequest, errors: dict[str, DeputeError]
) -> TaskPage:
    async def search_client(client: AgentClient) -> TaskPage:
        try:
            return await search_agent(client, request)
        except DeputeError as error:
            errors[client.name] = error
            return TaskPage(tasks=[])

    await directory.refresh(request.agent)
    clients = [directory.clients[request.agent]] if request.agent else directory.clients.values()
    searches = [search_client(client) for client in clients if not client.endpoint.listing.never_called]
    return merge_pages(request, await asyncio.gather(*searches))


async def _restore_redacted_tasks(
    directory: AgentDirectory, page: TaskPage, errors: dict[str, DeputeError]
) -> list[Task]:
    """Return the page's tasks, with the waits and status messages that only their agents have."""
    tasks = {summary.task.id: summary.task for summary in page.tasks}
    ids_by_agent: dict[str, list[str]] = defaultdict(list)
    for summary in page.tasks:
        if summary.is_redacted:
            ids_by_agent[get_agent_name(summary.task.id)].append(summary.task.id)

    async def restore_tasks(name: str, task_ids: list[str]) -> None:
        try:
            full_tasks = await fetch_full_tasks(await directory.find_agent(name), task_ids)
            tasks.update((task.id, task) for task in full_tasks if task.id in task_ids)
        except DeputeError as error:
            errors[name] = error

    down_names = {name for name, gap in page.gaps.items() if gap.kind == "down"}
    await asyncio.gather(*(restore_tasks(name, ids) for name, ids in ids_by_agent.items() if name not in down_names))
    return list(tasks.values())
