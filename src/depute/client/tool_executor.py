"""Executes the tool calls of a model whose loop runs outside Depute."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from depute.client.call_keys import SEQUENTIAL_ID, CallSequence
from depute.client.delegator import NetworkDelegator, SkillCaller
from depute.client.person import Person
from depute.errors import DeputeError, suggest_names
from depute.planning.delegator import CallFailed
from depute.planning.text import truncate_text
from depute.planning.tool_calls import Observation, ToolCall
from depute.protocol.base import Json, compute_digest
from depute.protocol.delegation import TaintLabel
from depute.protocol.errors import ParseError
from depute.protocol.json_limits import parse_json_text
from depute.protocol.models import generate_id
from depute.protocol.tools import Tool
from depute.remote.errors import NeedsPerson
from depute.skills.export import arguments_for, tool_names

_MAX_ERROR_CHARACTERS = 4000


class ToolExecutor:
    """Executes tool calls through `network`, and tracks the taint labels across them."""

    def __init__(self, network: SkillCaller, unresolved_keys: dict[str, tuple[str, Any]]) -> None:
        self._network = network
        self._unresolved_keys = unresolved_keys
        self._taint_labels: set[TaintLabel] = set()
        """The taint labels of all results so far, any of which the model may have read."""
        self._waiting_keys: dict[str, str] = {}
        """The idempotency key of each pure call with a sequential id that waits for a person, by the call's digest."""
        self._sequences: dict[str, CallSequence] = {}

    async def execute_call(
        self,
        call: ToolCall,
        *,
        person: Person | None = None,
        tools: Iterable[Tool] | None = None,
        key: str | None = None,
        context: Any = None,
        conversation: str | None = None,
    ) -> Observation:
        """Run `call`, and return its result or error as an observation. The options are those of `Network.execute`."""
        delegator = NetworkDelegator(
            self._network, person or Person(), self._taint_labels, context, self._unresolved_keys
        )
        pure_call_digest, sequence, report_repeat, has_outcome = None, None, False, False
        try:
            tool = await self._find_tool(call.name, tools)
            arguments = arguments_for(tool, _parse_arguments(call))
            if call.id and not key:  # some servers number their calls from 0 in every response
                key = compute_digest([call.id, tool.name, arguments, context, conversation])
                is_reusable_id = SEQUENTIAL_ID.search(call.id)
                if is_reusable_id and call.turn:
                    key = compute_digest([key, call.turn])
                elif is_reusable_id and tool.effect != "pure":
                    sequence = self._sequences.setdefault(key, CallSequence(key))
                    key, is_retry = sequence.select_key(call.source or call)
                    report_repeat = not is_retry
                elif is_reusable_id:  # or it would get a stale result
                    pure_call_digest, key = key, self._waiting_keys.pop(key, None) or generate_id()
            result = await delegator.call_skill(tool, arguments, key, conversation, report_repeat=report_repeat)
            has_outcome = True
            return Observation(result, has_output_schema=tool.output_schema is not None)
        except NeedsPerson as error:
            if pure_call_digest and key:
                self._waiting_keys[pure_call_digest] = key
            return Observation(_describe_waits(error), is_error=True)
        except DeputeError as error:
            has_outcome = isinstance(error, CallFailed)
            return Observation(truncate_text(str(error), _MAX_ERROR_CHARACTERS), is_error=True)
        finally:
            if sequence and key and not has_outcome:
                sequence.pending_keys.append(key)
            self._taint_labels |= delegator.taint_labels

    async def _find_tool(self, name: str, allowed_tools: Iterable[Tool] | None) -> Tool:
        tools_by_name = tool_names(
            (await self._network.get_directory()).list_tools() if allowed_tools is None else allowed_tools
        )
        if name not in tools_by_name and allowed_tools is None:
            tools_by_name = tool_names(await self._network.tools())
        if name not in tools_by_name:
            raise CallFailed(f"There is no tool {truncate_text(name)}. {suggest_names(name, tools_by_name)}")
        return tools_by_name[name]


def _parse_arguments(call: ToolCall) -> Json:
    arguments = {} if call.arguments is None else call.arguments
    if isinstance(arguments, str):
        with suppress(ParseError):
            arguments = parse_json_text(arguments.strip() or "{}")
    if not isinstance(arguments, dict):
        raise CallFailed("The arguments are not a valid JSON object.")
    return arguments


def _describe_waits(error: NeedsPerson) -> str:
    lines = [f"Not done yet: task {error.task.id} waits for a person. Tell them, and do not call the tool again."]
    for wait in error.waits:
        command = (
            f"depute answer {error.task.id} VALUE" if wait.kind == "question" else f"depute approve {wait.task_id}"
        )
        lines.append(f"{truncate_text(wait.text, 1000)} They can run: {command}")
    return "\n".join(lines)
