"""Depute's spans, named by the OpenTelemetry GenAI conventions where those apply. They record no message content."""

from collections.abc import Mapping

from opentelemetry.trace import Span, SpanKind

from depute.protocol.models import TaskState
from depute.telemetry import tracing
from depute.telemetry.context import TaskDescription
from depute.telemetry.tracing import SpanScope, open_span

_OPERATION = "gen_ai.operation.name"
_AGENT = "gen_ai.agent.name"
_TOOL = "gen_ai.tool.name"
_PROVIDER = "gen_ai.provider.name"


def trace_outgoing_call(agent: str, skill: str) -> SpanScope:
    """Open a client span for a call to `skill` of `agent`."""
    attributes = {_OPERATION: "invoke_agent", _PROVIDER: "depute", _AGENT: agent, _TOOL: skill}
    return open_span(f"invoke_agent {agent}", attributes, SpanKind.CLIENT)


def trace_gateway_request(agent: str, headers: Mapping[str, str]) -> SpanScope:
    """Open a server span for a request that the gateway forwards to `agent`."""
    return open_span(f"gateway {agent}", {_AGENT: agent}, SpanKind.SERVER, tracing.get_parent_context(headers))


def trace_incoming_call(agent: str, headers: Mapping[str, str]) -> SpanScope:
    """Open a server span for a message that `agent` receives."""
    attributes = {_OPERATION: "invoke_agent", _PROVIDER: "depute", _AGENT: agent}
    return open_span(f"invoke_agent {agent}", attributes, SpanKind.SERVER, tracing.get_parent_context(headers))


def trace_ask() -> SpanScope:
    """Open a span for a natural-language request."""
    return open_span("invoke_workflow ask", {_OPERATION: "invoke_workflow", "gen_ai.workflow.name": "ask"})


def trace_model_request(provider: str, model: str) -> SpanScope:
    """Open a client span for one request to a language model."""
    attributes = {_OPERATION: "chat", _PROVIDER: provider, "gen_ai.request.model": model}
    return open_span(f"chat {model}", attributes, SpanKind.CLIENT)


def add_usage(span: Span, input_tokens: int, output_tokens: int) -> None:
    """Record a model request's token usage on its `span`."""
    span.set_attributes({"gen_ai.usage.input_tokens": input_tokens, "gen_ai.usage.output_tokens": output_tokens})


def start_execution(agent: str, task: TaskDescription, is_resumed: bool) -> Span:
    """Start the span of one execution of `task`. Its parent is the task's original request, also after a restart."""
    attributes: tracing.Attributes = {
        _OPERATION: "execute_tool",
        _AGENT: agent,
        "gen_ai.tool.type": "function",
        "gen_ai.tool.call.id": task.id,
        "gen_ai.conversation.id": task.context_id,
        "depute.task.resumed": is_resumed,
    }
    name = f"execute_tool {task.skill}" if task.skill else "execute_tool"
    return tracing.tracer.start_span(name, tracing.extract_context(task.trace or {}), attributes=attributes)


def end_execution(execution: Span, skill: str | None, state: TaskState, is_outcome_unknown: bool) -> None:
    """End the span `execution` with the task's `state`."""
    if skill:  # a natural-language request has no skill when its span starts
        execution.update_name(f"execute_tool {skill}")
        execution.set_attribute(_TOOL, skill)
    execution.set_attribute("depute.task.state", state.name.lower())
    if state is TaskState.FAILED:
        tracing.record_failure(execution, "outcome_unknown" if is_outcome_unknown else "failed")
    execution.end()
