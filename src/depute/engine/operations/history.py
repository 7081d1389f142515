"""The earlier turns of a conversation, read from its tasks."""

from depute.clock import to_microseconds
from depute.engine.context import ExecutionContext
from depute.engine.log.reader import load_logs
from depute.engine.log.reducer import reduce_events
from depute.engine.log.task_log import STORED_STATES, TaskLog
from depute.engine.log.views import build_task
from depute.protocol.models import TERMINAL_STATES, Message, Role, Task
from depute.storage.interfaces import TaskQuery


async def load_conversation_messages(context: ExecutionContext, task_count: int, since: int) -> list[Message]:
    """Return the request and outcome of the last tasks that ran and ended, followed by the current request.

    Args:
        since: Exclude the tasks that were created before this time, in microseconds.
    """
    current, store = context.header, context.resources.storage.tasks
    await context.writer.persist()  # the current task counts among `task_count` whether or not it was quick
    query = TaskQuery(states=STORED_STATES, limit=task_count, owner=current.owner, context_id=current.context_id)
    earlier_ids = [
        header.id
        for header in (TaskLog.from_head(head).header for head in (await store.list_page(query))[0])
        if header.person == current.person
        and header.id != current.id
        and since <= to_microseconds(header.created) <= to_microseconds(current.created)
    ]
    messages: list[Message] = []
    for log in sorted(await load_logs(store, earlier_ids), key=lambda log: log.header.created):
        if log.stored_state in TERMINAL_STATES and (projection := reduce_events(log.events)).has_started:
            context.add_taint_labels(projection.taint_labels)
            messages += [*projection.messages[:1], *_build_outcome_message(build_task(log, 0))]
    return [*messages, context.invocation.request]


def _build_outcome_message(task: Task) -> list[Message]:
    parts = [part for artifact in task.artifacts or () for part in artifact.parts]
    if not parts and task.status.message:
        parts = task.status.message.parts
    if not parts:
        return []
    return [Message(message_id=task.id, role=Role.AGENT, parts=parts, task_id=task.id, context_id=task.context_id)]
