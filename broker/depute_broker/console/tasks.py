"""The console's views of tasks: the paginated list, a task tree, and the call graph."""

from collections.abc import Iterator

from starlette.datastructures import QueryParams

from depute.broker_api import TaskNode, fetch_task_tree, parse_search_request
from depute.protocol.base import Json
from depute.protocol.task_search import TaskSearchRequest
from depute_broker.console.inbox import list_open_waits
from depute_broker.console.rows import describe_gaps, describe_page, describe_task
from depute_broker.task_index.index import TaskIndex

PAGE_SIZE = 25
_TEXT_PARAMETERS = ("agent", "search", "skill", "caller", "key", "since", "until", "pageToken")
_FLAG_PARAMETERS = ("rootsOnly", "blockedOnly", "unknownOnly")


def parse_task_filters(parameters: QueryParams) -> TaskSearchRequest:
    """Return the search for the query string of the task list. Raises InvalidParams."""
    filters: Json = {name: parameters.get(name) for name in (*_TEXT_PARAMETERS, *_FLAG_PARAMETERS)}
    filters["states"] = [state for state in parameters.getlist("status") if state]
    return parse_search_request(filters | {"pageSize": parameters.get("pageSize") or PAGE_SIZE, "needsTotal": True})


async def build_task_page(index: TaskIndex, request: TaskSearchRequest) -> Json:
    """Return a page of tasks, newest first, with the tokens of the pages on both sides."""
    page = await index.search_tasks(request)
    tokens = {"next": page.older_page_token, "previous": page.newer_page_token}
    return describe_page(page) | tokens | describe_gaps(index.gaps)


async def build_task_tree(index: TaskIndex, task_id: str) -> Json:
    """Return the task and its descendants in depth-first order, without arguments and results."""
    directory = index.directory
    root = await fetch_task_tree(directory, await (await directory.find_task_owner(task_id)).get_task(task_id))
    nodes = list(_walk_tree(root))
    return {
        "hops": [
            {"depth": depth, **(describe_task(node.task) if node.task else {"id": node.id, "gap": node.error})}
            for node, depth in nodes
        ],
        "waits": await list_open_waits(index, [node.task for node, _ in nodes if node.task]),
    } | describe_gaps(index.gaps)


async def build_call_graph(index: TaskIndex) -> Json:
    """Count the stored calls between callers and agents, most frequent first."""
    calls = await index.count_calls()
    edges = [{"caller": caller, "agent": agent, "calls": count} for (caller, agent), count in calls.most_common()]
    return {"edges": edges} | describe_gaps(index.gaps)


def _walk_tree(node: TaskNode, depth: int = 0) -> Iterator[tuple[TaskNode, int]]:
    yield node, depth
    for child in node.children:
        yield from _walk_tree(child, depth + 1)
