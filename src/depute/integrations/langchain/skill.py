"""Adapts a LangChain tool to a skill function."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, get_args, get_origin, get_type_hints

from langchain_core.messages import ToolMessage, convert_to_messages
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, InjectedToolArg, InjectedToolCallId, Tool, ToolException
from langgraph.prebuilt import InjectedState, InjectedStore, ToolRuntime
from langgraph.types import Command
from pydantic import BaseModel, ValidationError

from depute.engine.runtime import Runtime, get_explicit_arguments
from depute.errors import DefinitionError, SkillError
from depute.integrations.langchain.messages import load_messages
from depute.integrations.langchain.store import MemoryStore
from depute.integrations.langchain.validation import (
    find_changed_values,
    has_own_validators,
    run_validators,
    to_model_input,
)
from depute.protocol.base import Json
from depute.protocol.errors import InvalidParams, get_violations
from depute.skills.aliases import contains_type, resolve_alias
from depute.skills.callables import unwrap_callable
from depute.skills.signature import describe_unresolved_annotation
from depute.skills.skill import SkillOptions

_OMITTED = object()


def adapt_tool(tool: Any) -> tuple[Callable[..., Any], SkillOptions]:
    """Return a skill function that invokes `tool`, and the skill options that `tool` defines.

    Args:
        tool: A LangChain `BaseTool`.

    Raises:
        DefinitionError: A type annotation of `tool` cannot be resolved, or a parameter cannot be injected.
    """
    try:
        adapter = _ToolAdapter(tool)
    except NameError as error:
        raise DefinitionError(
            f"Cannot resolve the type annotations of tool {tool.name}. {describe_unresolved_annotation(error)}"
        ) from None

    async def invoke_async(_depute_runtime: Runtime, **arguments: Any) -> Any:
        tool_input, config = await adapter.build_invocation(_depute_runtime, arguments)
        with adapter.translate_errors():
            output = await adapter.tool.ainvoke(tool_input, config)
        return await _process_output(output, _depute_runtime)

    def invoke_sync(_depute_runtime: Runtime, **arguments: Any) -> Any:
        tool_input, config = _depute_runtime.sync(adapter.build_invocation(_depute_runtime, arguments))
        with adapter.translate_errors():
            output = adapter.tool.invoke(tool_input, config)
        return _depute_runtime.sync(_process_output(output, _depute_runtime))

    function = invoke_async if adapter.is_async else invoke_sync
    function.__annotations__ |= {
        "_depute_runtime": Runtime[adapter.context_type],  # type: ignore[name-defined]
        "return": adapter.return_type,
    }
    if adapter.validates_at_admission:
        vars(function)["_depute_validate_keywords"] = adapter.validate_keywords
    schema: Any = tool.tool_call_schema
    # `tool_call_schema` omits the string parameter of a single-input tool.
    if isinstance(tool, Tool) and tool.args_schema is None:
        schema = {"properties": tool.args, "required": list(tool.args)}
    return function, SkillOptions(
        name=tool.name, description=tool.description, args_schema=schema, tags=tool.tags or ()
    )


class _ToolAdapter:
    def __init__(self, tool: BaseTool) -> None:
        # With these options set, LangChain returns an error message as the tool's result.
        self.tool = tool.model_copy(update={"handle_tool_error": False, "handle_validation_error": False})
        coroutine = getattr(tool, "coroutine", None if type(tool)._arun is BaseTool._arun else tool._arun)
        self.is_async = coroutine is not None
        function = coroutine or getattr(tool, "func", None) or tool._run
        hints = get_type_hints(unwrap_callable(function), include_extras=True)
        return_type = hints.pop("return", Any)
        model = tool.args_schema
        self._arguments_model = model if isinstance(model, type) and issubclass(model, BaseModel) else None
        self._fields = self._arguments_model.model_fields if self._arguments_model else {}
        self.context_type: Any = Any
        self._providers: dict[str, Callable[[ToolRuntime[Any, Any]], Any]] = {}
        """The provider of each injected parameter's value, by parameter name."""
        self._call_id_names: set[str] = set()
        field_hints = {name: field.rebuild_annotation() for name, field in self._fields.items()}
        for name, hint in [*hints.items(), *field_hints.items()]:
            self._register_injection(name, hint)
        is_graph_output = contains_type(return_type, (Command, ToolMessage))
        is_wrapped = self._call_id_names or tool.response_format != "content" or is_graph_output
        self.return_type = Any if is_wrapped else return_type
        self._has_validators = self._arguments_model is not None and has_own_validators(self._arguments_model)
        has_injected_field = not self._fields.keys().isdisjoint({*self._providers, *self._call_id_names})
        self.validates_at_admission = self._has_validators and not has_injected_field
        if self._has_validators:  # LangChain does not validate against a JSON Schema, so the validators run only once
            self.tool.args_schema = {"type": "object", "properties": {}}

    def validate_keywords(self, data: Json, keywords: dict[str, Any]) -> tuple[dict[str, Any], Json]:
        """Run the validators of `args_schema`. See `KeywordValidator`."""
        model: Any = self._arguments_model
        validated = run_validators(model, self.tool.name, to_model_input(model, data))
        return validated, find_changed_values(keywords, validated)

    def _validate_with_injected_fields(self, model_input: Json, arguments: Json) -> Json:
        """Injected values do not exist before the approval, so a validator must not change what was approved."""
        model: Any = self._arguments_model
        validated = run_validators(model, self.tool.name, model_input)
        if changed := find_changed_values(arguments, validated):
            raise SkillError(
                f"Tool {self.tool.name} was not run: a validator changed {', '.join(changed)} after the call was "
                "accepted. Remove the injected fields from its `args_schema`, so that it is validated at admission."
            )
        return validated

    def _register_injection(self, name: str, hint: Any) -> None:
        # LangChain would publish the parameter in the input schema, so a caller could set it.
        if (resolved_hint := resolve_alias(hint)) is not hint and _is_injected(resolved_hint):
            raise DefinitionError(
                f"LangChain does not resolve the type alias {hint}. Annotate `{name}` with the aliased type."
            )
        if (get_origin(hint) or hint) is ToolRuntime:
            self._providers[name] = lambda runtime: runtime
            if (context_type := next(iter(get_args(hint)), type(None))) is not type(None):
                self.context_type = context_type
            return
        for marker in get_args(hint)[1:]:
            marker_type = marker if isinstance(marker, type) else type(marker)
            if issubclass(marker_type, InjectedState):
                self._providers[name] = partial(self._get_state_value, name, getattr(marker, "field", None))
            elif issubclass(marker_type, InjectedStore):
                self._providers[name] = lambda runtime: runtime.store
            elif issubclass(marker_type, InjectedToolCallId):
                self._call_id_names.add(name)
            elif issubclass(marker_type, InjectedToolArg):
                raise DefinitionError(
                    f"Cannot inject parameter `{name}` of tool {self.tool.name}. Read its value from a ToolRuntime."
                )

    def _get_state_value(self, name: str, key: str | None, runtime: ToolRuntime[Any, Any]) -> Any:
        if key is None:
            return runtime.state
        has_default = name in self._fields and not self._fields[name].is_required()
        return runtime.state.get(key, _OMITTED if has_default else None)

    async def build_invocation(self, runtime: Runtime, arguments: Json) -> tuple[Any, RunnableConfig]:
        """Return the input and the config with which to invoke the tool."""
        settings = runtime.config if isinstance(runtime.config, Mapping) else {}
        config = RunnableConfig(
            configurable={**settings, "thread_id": runtime.state.id},
            # LangSmith receives each `configurable` value that `metadata` does not override, and they may be secrets.
            metadata=dict.fromkeys(settings, "[hidden]"),
        )
        tool_input = dict(arguments)
        if self._arguments_model and not self.validates_at_admission:
            # The tool validates its input, so pass the raw JSON: validated arguments would be converted twice.
            tool_input = to_model_input(self._arguments_model, get_explicit_arguments(runtime))
        if self._providers:
            tool_runtime: ToolRuntime[Any, Any] = ToolRuntime(
                state={**await runtime.state.fields(), "messages": await load_messages(runtime)},
                context=runtime.context,
                config=config,
                stream_writer=runtime.write,
                tool_call_id=runtime.call_id,
                store=MemoryStore(runtime),
            )
            tool_input |= {
                name: value
                for name, provider in self._providers.items()
                if (value := provider(tool_runtime)) is not _OMITTED
            }
        if self._has_validators:
            tool_input |= dict.fromkeys(self._call_id_names, runtime.call_id)
            if not self.validates_at_admission:
                injected = {
                    name: value
                    for name, value in tool_input.items()
                    if name in {*self._providers, *self._call_id_names}
                }
                tool_input = self._validate_with_injected_fields(tool_input, arguments) | injected
        if self._call_id_names:  # Only when required: LangChain converts the result of a `ToolCall` input to text.
            return {"type": "tool_call", "name": self.tool.name, "id": runtime.call_id, "args": tool_input}, config
        return tool_input, config

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Convert `ToolException` to `SkillError`, and an argument validation error to `InvalidParams`."""
        try:
            yield
        except ToolException as error:
            raise SkillError(str(error)) from error
        except ValidationError as error:
            if self._arguments_model and error.title == (
                self._arguments_model.model_config.get("title") or self._arguments_model.__name__
            ):
                raise InvalidParams.from_violations(
                    f"Bad arguments for {self.tool.name}", get_violations(error)
                ) from error
            raise


def _is_injected(hint: Any) -> bool:
    marker_types = (marker if isinstance(marker, type) else type(marker) for marker in get_args(hint)[1:])
    return (get_origin(hint) or hint) is ToolRuntime or any(
        issubclass(marker_type, InjectedToolArg) for marker_type in marker_types
    )


async def _process_output(output: Any, runtime: Runtime) -> Any:
    if isinstance(output, list) and output and all(isinstance(item, Command | ToolMessage) for item in output):
        results = [await _process_output(item, runtime) for item in output]
        return next((result for result in reversed(results) if result is not None), None)
    if isinstance(output, Command):
        if output.goto or output.resume is not None or not isinstance(output.update or {}, dict):
            raise SkillError(
                "A skill runs outside a graph, so the tool's Command cannot set `goto` or `resume`, "
                "and its `update` must be a dict."
            )
        fields = dict(output.update or {})
        messages = convert_to_messages(fields.pop("messages", ()))
        if fields:
            await runtime.state.update(fields)
        output = next((message for message in reversed(messages) if isinstance(message, ToolMessage)), None)
    if isinstance(output, ToolMessage):
        if output.status == "error":
            raise SkillError(str(output.text))
        return output.content
    return output
