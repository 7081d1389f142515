"""Derives a skill's schema and description from its function's signature and docstring."""

import inspect
import typing
from collections.abc import AsyncIterable, Callable, Iterable
from types import NoneType
from typing import Annotated, Any, NotRequired, TypedDict

import griffe
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, with_config
from pydantic.fields import FieldInfo

from depute.protocol.base import Json
from depute.skills.aliases import resolve_alias
from depute.skills.callables import get_bound_keywords, get_parameters, is_async, is_generator, unwrap_callable
from depute.skills.schema import InputParser, generate_schema
from depute.skills.type_hints import evaluate_type_hints

_Parameter = inspect.Parameter


class Injected:
    """The base class of `Runtime`. The agent supplies a parameter of this type, and the schema omits it."""


def describe_unresolved_annotation(error: NameError) -> str:
    """Return the error message for an annotation that refers to an undefined name."""
    return (
        f"An annotation cannot be resolved: {str(error).splitlines()[0]}. Define or import it first, at module level "
        "if the annotation is a string."
    )


class Signature:
    """A skill function's parameters, return type and description.

    Definition errors accumulate in `errors`, so that they are reported together.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.errors: list[str] = []
        innermost = unwrap_callable(function)
        self.description, self._parameter_descriptions = _parse_docstring(innermost)
        self._hints = evaluate_type_hints(innermost)
        self.streams = is_generator(function)
        self.is_async = is_async(function)
        self.bound_keywords = get_bound_keywords(function)
        """The arguments that the author has bound with `partial`, which no caller may override."""
        self.returns = self._hints.get("return", Any)
        if self.streams:
            self.returns = _get_item_type(self.returns)
        self.parameters: dict[str, _Parameter] = {}
        self.runtime_parameter: str | None = None
        self.context_type: Any = Any
        self.has_var_keyword = False
        self.model_parameter: str | None = None
        """The parameter that takes the whole `args_schema` model, where the function has one."""
        for name, parameter in get_parameters(function).items():
            hint = _strip_annotation(self._hints.get(name))
            origin = typing.get_origin(hint) or hint
            if parameter.kind in (_Parameter.VAR_POSITIONAL, _Parameter.POSITIONAL_ONLY):
                self.errors.append(f"Arguments are passed by name, so make `{name}` an ordinary parameter.")
            elif parameter.kind is _Parameter.VAR_KEYWORD:
                self.has_var_keyword = True
            elif isinstance(origin, type) and issubclass(origin, Injected):
                self.runtime_parameter = name
                self.context_type = next(iter(typing.get_args(hint)), Any)
            else:
                self.parameters[name] = parameter

    def build_input_parser(self, override: type[BaseModel] | Json | None) -> InputParser:
        """Build the arguments parser from the signature, or from `override`, which is the `args_schema` option."""
        if isinstance(override, dict):
            schema = {"type": "object", **override}
            if schema["type"] != "object":
                self.errors.append('Arguments are named, so `args_schema` must have "type": "object".')
            if "properties" in schema and not self.has_var_keyword:
                schema.setdefault("additionalProperties", False)
            if "properties" in schema:
                self._check_schema_fields(set(schema["properties"]), set(schema.get("required", ())))
            return InputParser(self._build_adapter(), schema)
        if override is None:
            adapter = self._build_adapter()
            self.errors += [
                f"Give the parameter `{name}` a type, as in `{name}: str`."
                for name in self.parameters
                if name not in self._hints
            ]
            if self.has_var_keyword:
                self.errors.append("`**` hides the arguments from the schema. Name each one, or give `args_schema`.")
        elif isinstance(override, type) and issubclass(override, BaseModel):
            adapter = TypeAdapter(override)
            if [resolve_alias(self._hints.get(name)) for name in self.parameters] == [override]:
                [self.model_parameter] = self.parameters
            else:
                self._check_schema_fields(set(override.model_fields), set(override.model_fields))
        else:
            raise ValueError("`args_schema` must be a pydantic model class or a JSON Schema as a dict")
        schema = generate_schema(adapter, "validation")
        if "$ref" in schema:  # a recursive model, whose root pydantic moves into $defs
            schema |= schema["$defs"][schema.pop("$ref").rpartition("/")[2]]
        schema.pop("title", None)
        for name, field in schema.get("properties", {}).items():
            if name in self._parameter_descriptions:
                field.setdefault("description", self._parameter_descriptions[name])
        return InputParser(adapter, schema)

    def list_fields(self) -> list[tuple[str, FieldInfo]]:
        """Return each parameter's name with the pydantic field that its annotation and its default declare."""
        return [
            (name, FieldInfo.from_annotated_attribute(self._hints.get(name, Any), parameter.default))
            for name, parameter in self.parameters.items()
        ]

    def _build_adapter(self) -> TypeAdapter[Any]:
        # A TypedDict and not a model, so that no parameter name is reserved.
        fields: dict[str, Any] = {}
        for name, parameter in self.parameters.items():
            hint, default = self._hints.get(name, Any), parameter.default
            if default is _Parameter.empty:
                fields[name] = hint
                continue
            info = default if isinstance(default, FieldInfo) else Field(default=default)
            fields[name] = Annotated[hint, info] if info.is_required() else NotRequired[Annotated[hint, info]]
        config = ConfigDict(extra="allow" if self.has_var_keyword else "forbid", allow_inf_nan=False)
        return TypeAdapter(with_config(config)(TypedDict("Arguments", fields)))  # type: ignore[operator]

    def _check_schema_fields(self, field_names: set[str], required_names: set[str]) -> None:
        for name in sorted(field_names & self.bound_keywords):
            self.errors.append(f"`args_schema` has the field `{name}`, which `partial` binds. Remove one of them.")
        if not self.has_var_keyword:
            for name in sorted(field_names - self.parameters.keys() - self.bound_keywords):
                self.errors.append(f"`args_schema` has the field `{name}`. Add it to the function as a parameter.")
        for name, parameter in self.parameters.items():
            if parameter.default is _Parameter.empty and name not in required_names:
                self.errors.append(f"The function needs `{name}`. Require it in `args_schema`, or give it a default.")


def _get_item_type(hint: Any) -> Any:
    """The type of a generator's items. A generator that wraps a plain function has only that one's annotation."""
    hint = resolve_alias(hint)
    origin = typing.get_origin(hint)
    is_iterable = isinstance(origin, type) and issubclass(origin, Iterable | AsyncIterable) and origin is not dict
    return next(iter(typing.get_args(hint)), Any) if is_iterable else Any


def _strip_annotation(hint: Any) -> Any:
    """Remove aliases, `Annotated` and `| None`. A `Runtime` may be optional, so that tests can omit it."""
    hint = resolve_alias(hint)
    if typing.get_origin(hint) in (typing.Union, Annotated):
        return _strip_annotation(next(argument for argument in typing.get_args(hint) if argument is not NoneType))
    return hint


def _parse_docstring(function: Callable[..., Any]) -> tuple[str, dict[str, str]]:
    """Return the description, and that of each parameter in Google, NumPy or Sphinx style."""
    docstring = griffe.Docstring(inspect.getdoc(function) or "")
    sections = max(
        (docstring.parse(style, warnings=False) for style in ("google", "numpy", "sphinx")),
        key=lambda parsed: (
            any(isinstance(section, griffe.DocstringSectionParameters) for section in parsed),
            len(parsed),
        ),
    )
    paragraphs = []
    descriptions: dict[str, str] = {}
    for section in sections:
        if isinstance(section, griffe.DocstringSectionText):
            paragraphs.append(section.value.strip())
        elif isinstance(section, griffe.DocstringSectionAdmonition):
            paragraphs.append(f"{section.title}: {section.value.contents}")
        elif isinstance(section, griffe.DocstringSectionParameters):
            descriptions |= {parameter.name: " ".join(parameter.description.split()) for parameter in section.value}
    return "\n\n".join(paragraphs).strip(), descriptions
