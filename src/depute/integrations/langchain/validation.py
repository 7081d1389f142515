"""Runs the validators of a tool's `args_schema`, which LangChain omits from the schema that it publishes."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import to_jsonable_python

from depute.protocol.base import Json
from depute.protocol.errors import InvalidParams, get_violations

_CONVERSION_OPTIONS = ("str_strip_whitespace", "str_to_lower", "str_to_upper", "validate_default")


def has_own_validators(model: type[BaseModel]) -> bool:
    """Whether `model` can change or reject a value that the types of its fields accept."""
    decorators = model.__pydantic_decorators__
    return bool(
        decorators.field_validators
        or decorators.model_validators
        or decorators.validators
        or decorators.root_validators
        or model.__pydantic_post_init__
        or model.__pydantic_custom_init__
        or any(map(model.model_config.get, _CONVERSION_OPTIONS))
    )


def to_model_input(model: type[BaseModel], data: Json) -> Json:
    """Return a copy of `data` with the aliases of `model` as keys. The published schema uses the field names."""
    aliases = {name: field.alias for name, field in model.model_fields.items()}
    return {aliases.get(name) or name: value for name, value in deepcopy(data).items()}


def run_validators(model: type[BaseModel], tool_name: str, model_input: Json) -> dict[str, Any]:
    """Return the validated value of each field of `model`. Raises InvalidParams."""
    try:
        instance = model.model_validate(model_input)
    except ValidationError as error:
        raise InvalidParams.from_violations(f"Bad arguments for {tool_name}", get_violations(error)) from error
    return {name: getattr(instance, name) for name in model.model_fields}


def find_changed_values(arguments: Mapping[str, Any], validated: Mapping[str, Any]) -> Json:
    """Return, as JSON data, the values in `validated` that differ from those in `arguments`."""
    return {
        name: to_jsonable_python(validated[name], by_alias=True, fallback=str)
        for name, value in arguments.items()
        if name in validated and validated[name] != value
    }
