"""The planning loop without a model: the chooser selects the skill, and the user provides the arguments.

A replay matches a journaled question by its text, so the wording of the questions must not change.
"""

import re
from typing import Any

from depute.errors import NoChoice
from depute.planning.confirmation import select_skill
from depute.planning.delegator import Answer, CallFailed, Delegator, call_and_report, search_and_report
from depute.protocol.base import Json
from depute.protocol.tools import Tool, is_plain_text
from depute.remote.results import ResultWithText
from depute.skills.export import arguments_for, get_parameters_schema

_REQUEST_PARAMETERS = {"message", "prompt", "query", "question", "request"}
"""Parameters that receive the whole request text. The user is asked for any other, such as a payee."""
_OMIT_KEYWORD = "-"
_MAX_ATTEMPTS = 3


async def run_rule_based_loop(delegator: Delegator, request: str) -> Answer:
    """Call the best skill for `request`, and ask again for arguments that fail validation."""
    ranked_skills = await search_and_report(delegator, request)
    try:
        tool = await select_skill(delegator, request, ranked_skills)
    except NoChoice as error:
        return Answer("refused", str(error))
    schema = get_parameters_schema(tool)
    # If no parameter is required, ask for the optional ones: their defaults may not match the request.
    pending_names = list(schema.get("required") or schema["properties"])
    arguments: Json = {}
    if tool.effect == "pure" and len(pending_names) == 1 and _accepts_request_text(schema, pending_names[0]):
        arguments[pending_names.pop()] = request
    validation_errors: dict[str, str] = {}
    for _ in range(_MAX_ATTEMPTS):
        for name in pending_names:
            arguments.pop(name, None)
            arguments |= await _ask_for_argument(delegator, tool, schema, name, validation_errors.get(name))
        try:
            result = await call_and_report(delegator, tool, arguments_for(tool, arguments))
            if isinstance(result, ResultWithText):
                delegator.report_progress(f"observe   {tool.name} adds: {result.text}")
                result = result.result
            return Answer("answered", result)
        except CallFailed as error:
            reason = str(error)
            validation_errors = {
                re.split(r"[.\[]", path)[0]: validation_error for path, validation_error in error.violations.items()
            }
            if not (pending_names := [name for name in validation_errors if name in schema["properties"]]):
                break
    return Answer("failed", reason)


def _get_field_schema(schema: Json, name: str) -> Json:
    field_schema = schema["properties"].get(name)
    return field_schema if isinstance(field_schema, dict) else {}


def _accepts_request_text(schema: Json, name: str) -> bool:
    return name in _REQUEST_PARAMETERS and is_plain_text(_get_field_schema(schema, name))


async def _ask_for_argument(
    delegator: Delegator, tool: Tool, schema: Json, name: str, validation_error: str | None
) -> Json:
    from depute.skills.schema import find_file_fields  # lazy: most CLI commands need no schema validator

    field_schema, is_required = _get_field_schema(schema, name), name in schema.get("required", ())
    sentences = [f"{tool.name} {'needs' if is_required else 'can take'} `{name}`.", field_schema.get("description")]
    definitions = {}
    if name in find_file_fields(tool.input_schema):  # the exported schema lacks the format that identifies a file
        field_schema, definitions = tool.input_schema["properties"][name], {"$defs": tool.input_schema.get("$defs", {})}
    if validation_error:
        sentences.insert(0, f"{validation_error}.")
    if not is_required:
        sentences.append(f"Answer {_OMIT_KEYWORD} to leave it out.")
        field_schema = {"anyOf": [field_schema, {"type": "string", "const": _OMIT_KEYWORD}]}
    value: Any = await delegator.ask_user(" ".join(filter(None, sentences)), field_schema | definitions)
    return {name: value} if is_required or value != _OMIT_KEYWORD else {}
