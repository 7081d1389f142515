"""Populates a store quickly, by saving copies of two real tasks with different ids, owners and timestamps."""

import asyncio
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from itertools import batched

from bench.model import Endpoint
from depute import Network
from depute.engine.log.task_log import TaskLog
from depute.protocol.delegation import derive_task_id
from depute.settings import Settings
from depute.storage.factory import open_storage
from depute.storage.interfaces import TaskRecord

OWNERS = ("owner-0", "owner-1", "owner-2", "owner-3")
TASKS_PER_CONTEXT = 10
"""In each context, one task is rejected and the others are completed."""
_BATCH_SIZE = 2000


def get_task_id(index: int) -> str:
    return derive_task_id("adder", "dataset", str(index))


def get_context_id(index: int) -> str:
    return f"context-{index // TASKS_PER_CONTEXT:09}"


def _get_owner(index: int) -> str:
    return f"person:{OWNERS[index // TASKS_PER_CONTEXT % len(OWNERS)]}"


async def create_template_tasks(endpoint: Endpoint) -> list[str]:
    """Return the ids of a new completed task and a new denied task."""
    async with Network(endpoint.url, token=endpoint.token) as network:
        skills = ("adder.add", "adder.add_with_approval")
        completed, denied = [await network.start(skill, {"a": 1, "b": 2}) for skill in skills]
        await completed.wait()
        await denied.deny()
        return [completed.id, denied.id]


async def populate_store(settings: Settings, template_ids: list[str], task_count: int) -> None:
    """Save `task_count` copies of the tasks that `create_template_tasks` returned."""
    async with open_storage(settings, "adder", "tasks.db") as storage:
        templates = await asyncio.gather(*map(storage.tasks.load, template_ids))
        completed, denied = [TaskLog.from_stored(stored) for stored in templates if stored]
        first_timestamp = datetime.now(UTC) - timedelta(milliseconds=task_count)

        def build_record(index: int) -> TaskRecord:
            template = completed if index % TASKS_PER_CONTEXT else denied
            timestamp = first_timestamp + timedelta(milliseconds=index)
            header = replace(
                template.header,
                id=get_task_id(index),
                context_id=get_context_id(index),
                owner=_get_owner(index),
                created=timestamp,
            )
            last_event = template.get_last_status()
            status = last_event.status.model_copy(update={"timestamp": timestamp})
            return TaskLog(header, template.events).build_record(replace(last_event, status=status))

        for indexes in batched(range(task_count), _BATCH_SIZE, strict=False):
            await asyncio.gather(*(storage.tasks.save(build_record(index)) for index in indexes))
