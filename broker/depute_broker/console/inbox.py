"""The console's inbox: pending approvals and questions, unknown outcomes and blocked tasks."""

import asyncio
from collections import defaultdict
from itertools import batched, chain

from depute.broker_api import AgentClient, Caller, fetch_full_tasks, get_person_key, is_requester, may_decide
from depute.errors import DeputeError
from depute.protocol.approvals import ApprovalProgress
from depute.protocol.base import Json
from depute.protocol.delegation import Wait, get_agent_name, get_task_info, get_waits
from depute.protocol.errors import TaskNotFound
from depute.protocol.models import INTERRUPTED_STATES, Task
from depute.protocol.task_search import MAX_PAGE_SIZE, OLDEST_PAGE_TOKEN, TaskSearchRequest, TaskSummary
from depute_broker.console.rows import describe_gaps, describe_page, describe_summary
from depute_broker.task_index.index import TaskIndex

_MAX_WAITS = 100
_MAX_LISTED_TASKS = 25


async def build_inbox(index: TaskIndex) -> Json:
    """Return the oldest pending requests that the caller may read, and the tasks that need an operator.

    The index says which tasks wait. What they wait for is read from their agents.
    """
    waiting = TaskSearchRequest(states=[*INTERRUPTED_STATES], page_size=_MAX_WAITS, page_token=OLDEST_PAGE_TOKEN)
    pages = [await index.search_tasks(waiting)]
    if pages[0].newer_page_token:  # the roots take the answers, and may not be among the oldest
        pages.append(await index.search_tasks(waiting.model_copy(update={"roots_only": True})))
    summaries = list({summary.task.id: summary for page in pages for summary in page.tasks}.values())
    tasks, unreadable = await _fetch_waiting_tasks(index, summaries)
    waits = await list_open_waits(index, tasks)
    has_more = len(waits) > _MAX_WAITS or bool(pages[0].newer_page_token)
    listed = TaskSearchRequest(page_size=_MAX_LISTED_TASKS, needs_total=True)
    return {
        "waits": waits[:_MAX_WAITS],
        "more": has_more,
        "total": max(len(waits), await index.count_waits()) if has_more or index.gaps else len(waits),
        "unreadable": [describe_summary(summary) for summary in unreadable],
        "unknownOutcomes": describe_page(await index.search_tasks(listed.model_copy(update={"unknown_only": True}))),
        "blocked": describe_page(await index.search_tasks(listed.model_copy(update={"blocked_only": True}))),
    } | describe_gaps(index.gaps)


async def _fetch_waiting_tasks(index: TaskIndex, summaries: list[TaskSummary]) -> tuple[list[Task], list[TaskSummary]]:
    """Return the tasks with their waits, and the summaries of those whose agent cannot be read."""
    redacted: dict[str, list[TaskSummary]] = defaultdict(list)
    for summary in summaries:
        if summary.is_redacted:
            redacted[get_agent_name(summary.task.id)].append(summary)

    async def fetch_tasks(client: AgentClient) -> list[Task]:
        task_ids = [summary.task.id for summary in redacted[client.name]]
        batches = [await fetch_full_tasks(client, [*ids]) for ids in batched(task_ids, MAX_PAGE_SIZE, strict=False)]
        return [task for task in chain.from_iterable(batches) if task.id in task_ids]

    down_names = {name for name, gap in index.gaps.items() if gap.kind == "down"}
    fetched = await index.directory.query_agents(redacted.keys() - down_names, fetch_tasks)
    tasks = [*(summary.task for summary in summaries if not summary.is_redacted), *chain(*fetched.values())]
    return tasks, [summary for name in redacted if name not in fetched for summary in redacted[name]]


async def list_open_waits(index: TaskIndex, tasks: list[Task]) -> list[Json]:
    """Return each wait of `tasks` once, oldest first, with the topmost task that reports it, which takes the answer.

    An approval request is read from the task that will act, since its ancestors could misreport it. An anonymous
    caller can neither read that task nor approve it, and gets the topmost task's copy.
    """
    directory = index.directory
    tasks_by_id = {task.id: task for task in tasks}
    reported = {(task.id, wait.task_id, wait.id): (task, wait) for task in tasks for wait in get_waits(task)}
    topmost: dict[tuple[str, str], tuple[Task, Wait]] = {}
    for task, wait in reported.values():
        if (get_task_info(task).parent, wait.task_id, wait.id) not in reported:
            topmost[wait.task_id, wait.id] = task, wait

    async def read_wait(top_task: Task, wait: Wait) -> list[Json]:
        try:
            source_task = top_task
            if wait.kind == "approval" and not directory.is_anonymous:
                source_task = tasks_by_id.get(wait.task_id) or await (
                    await directory.find_task_owner(wait.task_id)
                ).get_task(wait.task_id, 0)
            details = {
                "top": top_task.id,
                "person": get_task_info(source_task).person,
                "since": source_task.status.timestamp,
            }
            return [
                source_wait.to_dict() | details | _describe_rights(index.caller, source_wait, top_task, source_task)
                for source_wait in get_waits(source_task)
                if (source_wait.task_id, source_wait.id) == (wait.task_id, wait.id)
            ]
        except TaskNotFound:  # the caller's scopes show it a task, but not that task's descendants
            return []
        except DeputeError as error:
            directory.errors_by_agent[get_agent_name(wait.task_id)] = str(error)
            return []

    wait_lists = await asyncio.gather(*(read_wait(task, wait) for task, wait in topmost.values()))
    return sorted(chain.from_iterable(wait_lists), key=lambda wait: (str(wait["since"]), wait["id"]))


def _describe_rights(caller: Caller, wait: Wait, top_task: Task, source_task: Task) -> Json:
    """Return which controls to offer `caller` for `wait`. The agent that acts makes the binding check."""
    may_modify = caller.approver or caller.id == get_task_info(top_task).caller
    if wait.is_abridged:
        return {"mayAnswer": False, "mayApprove": False, "mayDeny": False}
    if wait.kind == "question" or not wait.digest:
        return {"mayAnswer": may_modify, "mayCancel": may_modify}
    policy = wait.policy or ApprovalProgress()
    may_deny = may_decide(caller, policy.scopes)
    is_excluded = policy.allow_requester is False and is_requester(caller.name, get_task_info(source_task).person)
    return {
        "mayApprove": may_deny and not is_excluded,
        "mayDeny": may_deny,
        "mayCancel": may_modify,
        "hasApproved": get_person_key(caller.name) in map(get_person_key, policy.approved_by),
    }
