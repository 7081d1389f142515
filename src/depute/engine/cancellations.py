"""Cancels the tasks that a task delegated, durably if their agent is down."""

import asyncio
import logging
from contextlib import suppress
from functools import partial

from depute.clock import to_microseconds
from depute.engine.resources import AgentResources
from depute.errors import DeputeError
from depute.protocol.delegation import EffectReport, Step, TaskInfo, get_task_info
from depute.protocol.effects import get_effect_policy
from depute.protocol.errors import TaskNotCancelable, Unavailable
from depute.protocol.models import TERMINAL_STATES, Task, TaskState
from depute.retry import TRANSIENT_ERRORS, Backoff, call_with_retry
from depute.storage.interfaces import Job

logger = logging.getLogger("depute.tasks")

_JOB_KIND = "cancellation"
_ATTEMPT_TIMEOUT = 1.0
_BATCH_SIZE = 200


def get_child_key(parent_id: str, journal_key: str) -> str:
    """Return the idempotency key with which a parent sends a delegation."""
    return f"{parent_id}/{journal_key}"


def list_child_effects(step: Step, child: Task | None, info: TaskInfo | None = None) -> list[EffectReport]:
    """List the effects of a child and its descendants. `child` is None if its outcome could not be read.

    Args:
        info: The metadata of `child`, if it is parsed already.
    """
    info = info or (get_task_info(child) if child else None)
    effects = (info.effects or []) if info else []
    if not get_effect_policy(step.effect).has_effect or (child and child.status.state is not TaskState.COMPLETED):
        return effects
    own = EffectReport(task_id=step.task_id or "", skill=step.name, outcome="completed" if child else "unknown")
    if info and info.approval and info.approval.edited_arguments is not None:
        own.edited = True
    return [*effects, own]


async def cancel_child(
    resources: AgentResources, child_id: str, child_key: str, *, waits_for_compensations: bool = True
) -> Task:
    """Cancel a child, retrying until it has reached a terminal state, and return it.

    Args:
        waits_for_compensations: If False, also return once the child has stopped and runs its compensations.
    """
    backoff = Backoff(float("inf"))
    while True:
        with suppress(*TRANSIENT_ERRORS):
            client = await resources.directory.find_task_owner(child_id)
            try:
                task = await client.cancel_task(child_id, child_key)
            except TaskNotCancelable:
                task = await client.get_task(child_id, history_length=0)
            if task.status.state in TERMINAL_STATES:
                return task
            if not waits_for_compensations and get_task_info(task).compensating:
                return task
        await backoff.wait()


async def enqueue_cancellation(resources: AgentResources, child_id: str, child_key: str) -> None:
    """Store a cancellation, so that it outlives the parent and this process."""
    job = Job(_JOB_KIND, child_id, child_key.encode())
    await call_with_retry(partial(resources.storage.jobs.enqueue, job), float("inf"))


async def abandon_child(resources: AgentResources, child_id: str, child_key: str) -> None:
    """Enqueue the cancellation of `child_id` durably, and make the first delivery attempt."""
    await enqueue_cancellation(resources, child_id, child_key)
    await _deliver_cancellation(resources, Job(_JOB_KIND, child_id, child_key.encode()))


async def deliver_due_cancellations(resources: AgentResources) -> None:
    """Claim orphaned cancellation jobs, and deliver one batch of those that are due."""
    jobs = resources.storage.jobs
    await jobs.claim_orphaned(_JOB_KIND)
    due_jobs = await jobs.list_due(_JOB_KIND, to_microseconds(resources.clock.now()), _BATCH_SIZE)
    await asyncio.gather(*(_deliver_cancellation(resources, job) for job in due_jobs))


async def _deliver_cancellation(resources: AgentResources, job: Job) -> None:
    jobs = resources.storage.jobs
    with suppress(Unavailable):  # the job stays due
        try:
            async with asyncio.timeout(_ATTEMPT_TIMEOUT):
                await cancel_child(resources, job.key, job.payload.decode(), waits_for_compensations=False)
        except TimeoutError:  # it moves behind the others, so that one agent that is down does not starve them
            await jobs.enqueue(job._replace(due_at=to_microseconds(resources.clock.now())))
            return
        except DeputeError as error:
            logger.warning("The cancellation of task %s was rejected, and is not retried: %s", job.key, error)
        await jobs.delete(job.kind, job.key)
