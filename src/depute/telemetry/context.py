"""Tracks the task that the running code belongs to."""

from contextvars import Context, ContextVar
from typing import Protocol

from opentelemetry.context import attach
from opentelemetry.trace import Span, set_span_in_context


class TaskDescription(Protocol):
    """The fields of a task that logs and spans record."""

    id: str
    context_id: str
    skill: str | None
    trace: dict[str, str] | None


current_task: ContextVar[TaskDescription | None] = ContextVar("current_task", default=None)


def create_task_context(task: TaskDescription, span: Span | None) -> Context:
    """Create an empty context, so that the task neither sees nor keeps alive that of the request."""
    context = Context()
    context.run(current_task.set, task)
    if span:
        context.run(lambda: attach(set_span_in_context(span)))
    return context
