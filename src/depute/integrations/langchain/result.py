"""Extracts one turn's result from a graph's state, which also holds the output of earlier turns."""

from collections.abc import Mapping
from enum import Enum
from typing import Any

from langchain_core.messages import HumanMessage, convert_to_messages

from depute.errors import SkillError

_STRUCTURED_RESPONSE = "structured_response"


class TurnResult:
    """Tracks a graph's stream events during one turn, to tell its output from that of earlier turns.

    Args:
        request: The message that started the turn.
    """

    def __init__(self, request: HumanMessage) -> None:
        self._request = request
        self._initial_state: Mapping[str, Any] | None = None
        self._states: dict[tuple[str, ...], Mapping[str, Any]] = {}
        self._written_responses: list[Any] = []

    def record_state(self, namespace: tuple[str, ...], state: Any) -> None:
        """Record a `values` event.

        Args:
            namespace: The path of the subgraph, or `()` for the root graph.
            state: That graph's state: a mapping, a dataclass or a model.
        """
        fields = self._states[namespace] = _get_fields(state)
        if not namespace and self._initial_state is None:
            # A node may append to the list in place.
            self._initial_state = {**fields, "messages": list(fields.get("messages", ()))}

    def record_updates(self, namespace: tuple[str, ...], updates: Mapping[str, Any]) -> None:
        """Record an `updates` event.

        Args:
            namespace: The path of the subgraph, or `()` for the root graph.
            updates: Each node's write, or list of writes, by node name.
        """
        previous_response = self._states.get(namespace, {}).get(_STRUCTURED_RESPONSE)
        for update in updates.values():
            for fields in map(_get_fields, update if isinstance(update, list) else [update]):
                response, messages = fields.get(_STRUCTURED_RESPONSE), fields.get("messages")
                # A subgraph, or a node that returns its input state, writes the previous response back unchanged.
                is_whole_state = isinstance(messages, list) and self._request in messages
                # Equal scalars may be one object, so their identity proves nothing.
                is_same_object = response is previous_response and not isinstance(response, str | int | Enum)
                if response is not None and not is_whole_state and not is_same_object:
                    self._written_responses.append(response)

    def get_value(self) -> Any:
        """Return the `structured_response` that this turn set, or else the text of the last message, if it added that.

        Raises:
            SkillError: The turn produced neither.
        """
        initial_state, state = self._initial_state or {}, self._states.get((), {})
        response = state.get(_STRUCTURED_RESPONSE)
        if response is not None and (
            response != initial_state.get(_STRUCTURED_RESPONSE) or response in self._written_responses
        ):
            return response
        messages = list(state.get("messages", ()))
        # Occurrences are counted because a reducer other than `add_messages` assigns no ids.
        if messages and messages.count(messages[-1]) > initial_state.get("messages", []).count(messages[-1]):
            [last_message] = convert_to_messages(messages[-1:])
            if not isinstance(last_message, HumanMessage):
                return str(last_message.text)
        raise SkillError("The graph ended without an answer. It must add a message, or set `structured_response`.")


def _get_fields(state: Any) -> Mapping[str, Any]:
    return state if isinstance(state, Mapping) else getattr(state, "__dict__", {})
