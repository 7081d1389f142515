"""Fetches a task and its descendants from the agents that ran them."""

import asyncio
from dataclasses import dataclass, field

from depute.errors import DeputeError
from depute.protocol.delegation import get_task_info
from depute.protocol.models import Task
from depute.remote.directory import AgentDirectory


@dataclass(slots=True)
class TaskNode:
    """One task in a delegation tree, with its `children`. `task` is None if it could not be read."""

    id: str
    task: Task | None = None
    error: str | None = None
    """Why the task could not be read, for example because its agent is down."""
    children: list[TaskNode] = field(default_factory=list)


async def fetch_task_tree(directory: AgentDirectory, task: Task, visited_ids: set[str] | None = None) -> TaskNode:
    """Return the tree under `task`, skipping `visited_ids`. A child that cannot be read gets an `error`."""
    visited_ids = {task.id} if visited_ids is None else visited_ids
    child_ids = [
        step.task_id for step in get_task_info(task).steps or () if step.task_id and step.task_id not in visited_ids
    ]
    visited_ids.update(child_ids)
    return TaskNode(
        task.id,
        task,
        children=await asyncio.gather(*(fetch_task_node(directory, child_id, visited_ids) for child_id in child_ids)),
    )


async def fetch_task_node(directory: AgentDirectory, task_id: str, visited_ids: set[str] | None = None) -> TaskNode:
    """Fetch the task `task_id`, then as `fetch_task_tree`. A failure is returned in the node's `error`."""
    try:
        return await fetch_task_tree(
            directory, await (await directory.find_task_owner(task_id)).get_task(task_id), visited_ids
        )
    except DeputeError as error:
        return TaskNode(task_id, error=str(error))
