"""Finds the defaults that a client must send, because the receiver selects an alternative of a union by them.

Without its `kind`, a `Withdrawal(amount=5)` is also a valid `Deposit`.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import permutations

from depute.codegen.definitions import Definition, Property, accepts_value, has_valid_default, iter_branches
from depute.protocol.base import Json

type KeyGroup = tuple[str, ...]
"""At least one of these properties must be sent. The first has a default, which is sent if none is set."""


def find_identifying_keys(
    models: Iterable[Definition], types: Iterable[Json], get_original: Callable[[Definition], Definition]
) -> dict[Definition, list[KeyGroup]]:
    """Return the groups of each of `models`, given every type in which they occur.

    Args:
        get_original: Maps a definition to the one of `models` that it duplicates.
    """
    groups: dict[Definition, list[KeyGroup]] = {
        model: [(field.key,) for field in _list_defaulted_fields(model) if _is_constant(field)] for model in models
    }
    unions = dict.fromkeys(
        tuple(dict.fromkeys(map(get_original, _list_models(union))))
        for schema in types
        for union in _iter_unions(schema)
    )
    for model, other in (pair for union in unions for pair in permutations(union, 2)):
        groups[model] += [group for group in _distinguish_models(model, other) if group not in groups[model]]
    return groups


def _iter_unions(schema: Json) -> Iterator[Json]:
    if "anyOf" in schema:
        yield schema
    members = [schema[keyword] for keyword in ("items", "additionalProperties") if keyword in schema]
    for member in (*members, *schema.get("anyOf", ()), *schema.get("prefixItems", ())):
        yield from _iter_unions(member)


def _list_models(union: Json) -> list[Definition]:
    return [branch["$ref"] for branch in iter_branches(union) if "$ref" in branch and branch["$ref"].properties]


def _list_defaulted_fields(model: Definition) -> list[Property]:
    return [field for field in model.properties if not field.is_required and has_valid_default(field)]


def _list_literals(field: Property) -> list[object]:
    return [literal for branch in iter_branches(field.type) for literal in branch.get("enum", ())]


def _is_constant(field: Property) -> bool:
    return _list_literals(field) == [field.default]


def _distinguish_models(model: Definition, other: Definition) -> list[KeyGroup]:
    """Return the groups that keep an instance of `model` from being read as `other`."""
    if not (defaulted_fields := _list_defaulted_fields(model)):
        return []
    other_fields = {field.key: field for field in other.properties}
    if tags := [field for field in defaulted_fields if _is_tag(field, other_fields.get(field.key))]:
        return [(field.key,) for field in tags]
    keys = [field.key for field in model.properties]
    has_distinct_requirement = any(field.is_required and field.key not in keys for field in other.properties) or any(
        field.is_required and (field.key not in other_fields or _has_disjoint_literals(field, other_fields[field.key]))
        for field in model.properties
    )
    first_key = next((field.key for field in defaulted_fields if field.key not in other_fields), None)
    if has_distinct_requirement or first_key is None:
        return []
    return [tuple(dict.fromkeys([first_key, *(key for key in keys if key not in other_fields)]))]


def _is_tag(field: Property, other: Property | None) -> bool:
    """Whether `field` and the field `other` of the same name, in another alternative, name their alternatives."""
    if other is None or field.default is None:
        return False
    is_name = isinstance(field.default, str) or field.default in _list_literals(field)
    if has_valid_default(other):
        return is_name and other.default != field.default
    return is_name and not accepts_value(other.type, field.default)


def _has_disjoint_literals(field: Property, other: Property) -> bool:
    literals, other_literals = _list_literals(field), _list_literals(other)
    return bool(literals and other_literals) and not any(literal in other_literals for literal in literals)
