"""Uses a model to extract a skill call from a caller's natural-language messages."""

from collections.abc import Sequence

from pydantic_ai.messages import ModelRequest
from pydantic_ai.tools import ToolDefinition

from depute.errors import ModelFailed
from depute.planning.model import LanguageModel, parse_arguments, parse_response
from depute.planning.model_errors import get_parse_error
from depute.planning.text import truncate_text
from depute.protocol.base import Json
from depute.protocol.delegation import Step
from depute.protocol.tools import Tool
from depute.skills.export import get_model_schema

_INSTRUCTIONS = """\
Turn the caller's words into one call of one tool.
Leave out every argument that the words do not give: the caller will be asked for it. Never invent one.
If the words ask for none of the tools, call none."""

_MAX_MESSAGE_CHARACTERS = 20_000


async def extract_skill_call(
    model: LanguageModel, tools: Sequence[Tool], texts: Sequence[str]
) -> tuple[Step, str | None, Json]:
    """Return the model turn's step, the skill that `texts` request (or None), and the arguments that they provide."""
    tool_by_name = {tool.skill: tool for tool in tools}  # local skill names are already valid tool names
    definitions = [
        ToolDefinition(
            name=name,
            description=tool.description,
            parameters_json_schema=get_model_schema(tool) | {"required": []},
            strict=False,
        )
        for name, tool in tool_by_name.items()
    ]
    prompt = "\n\n".join(truncate_text(text, _MAX_MESSAGE_CHARACTERS) for text in texts)
    async with model.open_connection():
        turn = await model.send_request(
            [ModelRequest.user_text_prompt(prompt, instructions=_INSTRUCTIONS)], definitions
        )
    response = parse_response(turn)
    if parse_error := get_parse_error(response):
        raise ModelFailed(f"Model {model.name} made a malformed tool call: {parse_error}")
    calls = response.tool_calls
    # Running only the first of several calls would silently drop part of the request.
    if len(calls) == 1 and calls[0].tool_name in tool_by_name:
        return turn.step, calls[0].tool_name, parse_arguments(calls[0]) or {}
    return turn.step, None, {}
