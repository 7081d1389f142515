"""Converts a LangGraph `interrupt` to a question for the caller, and validates the answer."""

import json
from contextlib import suppress
from typing import Annotated, Any

from langchain_core.utils.json_schema import dereference_refs
from langgraph.types import Interrupt
from pydantic import AfterValidator, WithJsonSchema

from depute.engine.runtime import Runtime
from depute.planning.text import to_text

_BOOLEANS = {"true": True, "false": False}
_AMBIGUOUS_ANSWERS = frozenset({"no", "n", "off", "0"})
"""Negative answers that are truthy as strings. The graph may test their truth value or compare their text."""


async def request_answer(runtime: Runtime, interrupt: Interrupt) -> Any:
    """Ask the caller for the resume value of `interrupt`, and return it as JSON data.

    An invalid answer is rejected, and the question stays open.

    Args:
        runtime: The runtime of the task that runs the graph.
        interrupt: The pending interrupt. Its `response_schema`, if it has one, is the answer's schema.
    """
    answer_type: Any = _UntypedAnswer
    if isinstance(interrupt.response_schema, dict) and interrupt.response_schema:
        # Pydantic resolves `$ref` only against definitions that it generated, so the references are inlined.
        schema = dereference_refs(interrupt.response_schema)
        schema.pop("$defs", None)
        answer_type = Annotated[Any, WithJsonSchema(schema)]
    return await runtime.ask_caller(to_text(interrupt.value), answer_type)


def _parse_untyped_answer(answer: Any) -> Any:
    """Decode text that is JSON. Digits stay text, because decoding would change an id or a decimal such as 1.10."""
    if not isinstance(answer, str):
        return answer
    keyword = answer.strip().lower()
    if keyword in _AMBIGUOUS_ANSWERS:
        raise ValueError(
            f"The answer {answer!r} is ambiguous, because the interrupt has no response_schema. "
            f"Answer false for the boolean, or {json.dumps(answer)} with the double quotes for the text"
        )
    if keyword in _BOOLEANS:
        return _BOOLEANS[keyword]
    with suppress(ValueError, RecursionError):
        if not isinstance(value := json.loads(answer), int | float):
            return value
    return answer


_UntypedAnswer = Annotated[Any, AfterValidator(_parse_untyped_answer)]
