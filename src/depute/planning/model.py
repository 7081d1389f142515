"""Sends single requests to a language model through Pydantic AI."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from functools import partial
from typing import Any

from pydantic import TypeAdapter
from pydantic_ai.direct import model_request
from pydantic_ai.exceptions import AgentRunError, ContentFilterError, UserError
from pydantic_ai.messages import ModelMessage, ModelResponse, NativeToolCallPart, NativeToolReturnPart, ToolCallPart
from pydantic_ai.models import Model, ModelRequestParameters, infer_model
from pydantic_ai.native_tools import AbstractNativeTool, CodeExecutionTool, WebFetchTool, WebSearchTool
from pydantic_ai.providers import Provider, infer_provider_class
from pydantic_ai.tools import ToolDefinition

from depute.errors import ModelFailed, SetupError, suggest_names
from depute.options import MAX_TOKENS, MAX_TURNS, parse_url
from depute.planning.delegator import ModelTurn
from depute.planning.model_errors import get_parse_error, request_with_retry
from depute.planning.text import truncate_text
from depute.protocol.base import Json
from depute.protocol.delegation import Step
from depute.protocol.errors import ParseError, TooLarge
from depute.protocol.json_limits import parse_json_text
from depute.telemetry import spans

_RESPONSE_ADAPTER = TypeAdapter(ModelResponse)
_PROVIDER_TOOLS: dict[str, type[AbstractNativeTool]] = {
    tool.kind: tool for tool in (WebSearchTool, WebFetchTool, CodeExecutionTool)
}


class LanguageModel:
    """A language model and the limits of a loop that uses it.

    Args:
        model: `PROVIDER:NAME`, or a Pydantic AI model.
        model_url: The base URL of the model server, if it is not the provider's default.
        provider_tools: The names of the provider's own tools to enable, as a sequence or separated by commas.
        max_turns: The maximum number of model requests in one loop.
        max_tokens: The maximum number of input and output tokens in one loop.

    Raises:
        SetupError: An argument is invalid.
    """

    def __init__(
        self,
        model: str | Model,
        *,
        model_url: str | None = None,
        provider_tools: str | Sequence[str] = (),
        max_turns: int = MAX_TURNS,
        max_tokens: int = MAX_TOKENS,
    ) -> None:
        if min(max_turns, max_tokens) < 1:
            raise SetupError(f"max_turns={max_turns} and max_tokens={max_tokens} must both be at least 1.")
        self.max_turns, self.max_tokens = max_turns, max_tokens
        names = provider_tools.replace(",", " ").split() if isinstance(provider_tools, str) else provider_tools
        for name in names:
            if name not in _PROVIDER_TOOLS:
                raise SetupError(
                    f"provider_tools contains the unknown tool {name!r}. {suggest_names(name, _PROVIDER_TOOLS)}"
                )
        self._provider_tools = [_PROVIDER_TOOLS[name]() for name in dict.fromkeys(names)]
        self._model = _resolve_model(model.strip(), model_url) if isinstance(model, str) else model
        self.name = f"{self._model.system}:{self._model.model_name}"

    @asynccontextmanager
    async def open_connection(self) -> AsyncIterator[None]:
        """Share HTTP connections among the requests made inside this context."""
        async with self._model:
            yield

    async def send_request(
        self, messages: Sequence[ModelMessage], tools: list[ToolDefinition], *, with_provider_tools: bool = False
    ) -> ModelTurn:
        """Send `messages`, with `tools` available to the model. Raises `ModelFailed` if the provider fails.

        If the server cannot parse the model's call, the turn's response is empty: see `get_parse_error`.
        """
        started, native_tools = datetime.now(UTC), self._provider_tools if with_provider_tools else []
        parameters = ModelRequestParameters(function_tools=tools, native_tools=native_tools)
        send_once = partial(
            model_request, self._model, messages, model_settings={"max_retries": 0}, model_request_parameters=parameters
        )
        try:
            with spans.trace_model_request(self._model.system, self._model.model_name) as span:
                response = await request_with_retry(send_once)
                spans.add_usage(span, response.usage.input_tokens, response.usage.output_tokens)
        except ContentFilterError:
            response = ModelResponse([], finish_reason="content_filter")
        except (AgentRunError, UserError) as error:
            raise ModelFailed(f"The request to model {self.name} failed: {truncate_text(str(error), 1000)}") from error
        native_parts = [part for part in response.parts if isinstance(part, NativeToolCallPart | NativeToolReturnPart)]
        called_tools = [
            part.tool_name for part in (*native_parts, *response.tool_calls) if part.part_kind.endswith("call")
        ]
        summary = f"calls {', '.join(called_tools)}" if called_tools else f"says {response.text or 'nothing'}"
        step = Step(
            kind="model",
            name=self.name,
            started=started,
            ended=datetime.now(UTC),
            input_tokens=response.usage.input_tokens,
            output_tokens=response.usage.output_tokens,
            said="makes a malformed call" if get_parse_error(response) else truncate_text(summary),
        )
        # A provider may not report the use of its own tools, so enabling one makes the turn untrusted.
        return ModelTurn(
            step, _RESPONSE_ADAPTER.dump_python(response, mode="json"), untrusted=bool(native_tools or native_parts)
        )


def parse_response(turn: ModelTurn) -> ModelResponse:
    """Deserialize the model response that `turn` holds."""
    return _RESPONSE_ADAPTER.validate_python(turn.response)


def parse_arguments(call: ToolCallPart) -> Json | None:
    """Return the arguments of `call`, or None if they are not a JSON object."""
    try:
        arguments = parse_json_text(call.args or "{}") if isinstance(call.args, str) else call.args or {}
    except ParseError, TooLarge:
        return None
    return arguments if isinstance(arguments, dict) else None


def _resolve_model(name: str, url: str | None) -> Model:
    def create_provider(provider: str) -> Provider[Any]:
        provider_class: Any = infer_provider_class(provider)
        instance: Provider[Any] = provider_class(base_url=parse_url(url or ""))
        return instance

    if ":" not in name:
        raise SetupError(
            f"model={name!r} has no provider. Use PROVIDER:NAME, with openai, anthropic, google or ollama."
        )
    try:
        if not url:
            return infer_model(name)
        # OpenAI-compatible servers implement Chat Completions, but few implement the Responses API.
        provider, _, model_name = name.partition(":")
        return infer_model(f"openai-chat:{model_name}" if provider == "openai" else name, create_provider)
    except (UserError, ValueError, TypeError) as error:
        raise SetupError(f"model={name!r} cannot be used. {error}") from None
