"""Applies an approver's edits to a call's arguments, and checks them against the policy's `editable` rules."""

from collections.abc import Collection, Mapping
from decimal import Decimal
from typing import Any

from pydantic import AliasChoices
from pydantic.fields import FieldInfo

from depute.errors import suggest_names
from depute.protocol.approvals import ArgumentEdit
from depute.protocol.base import Json
from depute.protocol.errors import InvalidParams
from depute.protocol.schemas import resolve_pointer
from depute.skills.approval_policy import EditRule

EDIT_REJECTED = "Nothing was approved"
_MAX_REFERENCE_DEPTH = 20


def list_field_errors(rules: Mapping[str, EditRule], schema: Json) -> list[str]:
    """Return a definition error for each of `rules` that does not fit the arguments' `schema`."""
    errors = []
    for path, rule in rules.items():
        branches = _list_branches(schema, schema)
        for name in path.split("."):
            properties = {key: item for branch in branches for key, item in branch.get("properties", {}).items()}
            if name not in properties:
                errors.append(
                    f"`editable` names {path!r}, but there is no field `{name}`. {suggest_names(name, properties)}"
                )
                break
            branches = _list_branches(properties[name], schema)
        else:
            types = [item for branch in branches for item in _as_list(branch.get("type"))]
            if rule in ("decrease", "increase") and "number" not in types and "integer" not in types:
                errors.append(f"editable[{path!r}] is {rule!r}, but the field is not a number. Use a function.")
    return errors


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _list_branches(schema: Any, root: Json, depth: int = 0) -> list[Json]:
    if not isinstance(schema, dict) or depth > _MAX_REFERENCE_DEPTH:
        return []
    nested = [item for keyword in ("anyOf", "oneOf", "allOf") for item in schema.get(keyword, ())]
    if "$ref" in schema:
        nested.append(resolve_pointer(schema["$ref"][1:], root))
    return [schema, *(branch for item in nested for branch in _list_branches(item, root, depth + 1))]


def merge_edits(data: Json, changes: Json, editable: Collection[str]) -> tuple[Json, list[ArgumentEdit]]:
    """Return a copy of `data` with `changes`, and the edits that they amount to.

    An editable field is replaced whole, and any other object is merged.

    Raises:
        InvalidParams: `changes` alters a field that is not among the `editable` paths.
    """
    edits: list[ArgumentEdit] = []
    violations: dict[str, str] = {}

    def merge_object(current: Json, requested: Json, prefix: str) -> Json:
        merged = dict(current)
        for name, new in requested.items():
            path, old = prefix + name, current.get(name)
            if name in current and old == new and isinstance(old, bool) == isinstance(new, bool):
                continue
            if "." in name and name not in current:
                violations[path] = "Pass a nested field inside its object, and not as a dotted name"
            elif path in editable:
                merged[name] = new
                edits.append(ArgumentEdit(field=path, old=old, new=new))
            elif isinstance(old, dict) and isinstance(new, dict):
                merged[name] = merge_object(old, new, f"{path}.")
            else:
                violations[path] = f"It cannot be edited. Editable fields: {', '.join(editable) or 'none'}"
        return merged

    result = merge_object(data, changes, "")
    if violations:
        raise InvalidParams.from_violations(EDIT_REJECTED, violations)
    return result, edits


def list_aliases(field: FieldInfo) -> list[str]:
    """Return the names other than its own under which `field` is read from JSON data."""
    alias = field.validation_alias
    return [name for name in (alias.choices if isinstance(alias, AliasChoices) else [alias]) if isinstance(name, str)]


def get_nested_field(value: Any, path: list[str]) -> Any:
    """Return the member of the validated `value` at `path`, which consists of schema names, or None."""
    for key in path:
        fields = getattr(type(value), "__pydantic_fields__", {})
        name = next((name for name, field in fields.items() if key in list_aliases(field)), key)
        value = value.get(name) if isinstance(value, Mapping) else getattr(value, name, None)
    return value


def find_rule_violation(rule: EditRule, old: Any, new: Any) -> str | None:
    """Return why `rule` forbids changing the validated value `old` to `new`, or None if it allows that."""
    if callable(rule):
        return None if rule(old, new) else f"The approval policy does not allow changing it from {old} to {new}"
    if rule == "any":
        return None
    if all(isinstance(value, int | float | Decimal) and not isinstance(value, bool) for value in (old, new)):
        lower, higher = (new, old) if rule == "decrease" else (old, new)
        if lower <= higher:
            return None
    return f"It may only be {rule}d, and {new} is not {'below' if rule == 'decrease' else 'above'} {old}"
