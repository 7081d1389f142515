"""Recognizes what agent frameworks put in a response besides the answer: reasoning, tool traffic and interrupts.

The markers are those of Google ADK (`google.adk.a2a.converters`) and LangGraph's server (`langgraph_api.api.a2a`).
"""

from collections.abc import Iterable

from depute.protocol.models import Artifact, Part

_ADK_TOOL_TYPES = (
    "function_call",
    "function_response",
    "executable_code",
    "code_execution_result",
    "tool_call",
    "tool_response",
)
_LANGGRAPH_TOOL_KEYS = ("tool_results", "toolResults")


def is_reasoning(part: Part) -> bool:
    """Whether `part` is a model's thought."""
    return bool(part.metadata and part.metadata.get("adk_thought") is True)


def select_answer_parts(parts: list[Part]) -> list[Part]:
    """Return `parts` without reasoning and tool traffic.

    Text in the same event as a function call announces the call. ADK does not count it as a final response.
    """
    has_function_call = any(_get_adk_type(part) == "function_call" for part in parts)
    return [part for part in _remove_internal_parts(parts) if part.text is None or not has_function_call]


def select_fallback_parts(events: Iterable[list[Part]]) -> list[Part]:
    """Return the answer of a run that ended on a tool's response, with no model turn after it.

    `events` holds the parts of each event, oldest first. ADK ends a run so for a tool with `skip_summarization`.
    """
    selected: list[Part] = []
    for parts in events:
        if any(_get_adk_type(part) == "function_call" for part in parts):
            selected = _remove_internal_parts(parts)
        for part in parts:
            is_response = _get_adk_type(part) == "function_response" and isinstance(part.data, dict)
            if is_response and part.data.get("response") not in (None, {}, {"result": None}):
                selected.append(Part(data=part.data["response"]))
    return selected


def is_user_event(artifact: Artifact) -> bool:
    """Whether ADK made `artifact` from the user's own message."""
    return bool(artifact.metadata and artifact.metadata.get("adk_author") == "user")


def get_interrupt_parts(artifact: Artifact) -> list[Part] | None:
    """Return the questions in LangGraph's interrupt artifact, or None if `artifact` is anything else."""
    if (artifact.name, artifact.description) != ("Interrupt", "Agent requires input to continue"):
        return None
    values = [part.data.get("value") for part in artifact.parts if isinstance(part.data, dict)]
    return [Part(text=value) if isinstance(value, str) else Part(data=value) for value in values]


def _remove_internal_parts(parts: list[Part]) -> list[Part]:
    return [part for part in parts if not (is_reasoning(part) or _is_tool_traffic(part))]


def _get_adk_type(part: Part) -> object:
    return part.metadata and part.metadata.get("adk_type")


def _is_tool_traffic(part: Part) -> bool:
    if isinstance(part.data, dict) and len(part.data) == 1:
        [(key, results)] = part.data.items()
        if key in _LANGGRAPH_TOOL_KEYS and isinstance(results, list) and results:
            return all(isinstance(result, dict) and "toolCallId" in result for result in results)
    return _get_adk_type(part) in _ADK_TOOL_TYPES
