"""Resolves the defaults of a call's arguments into its JSON data, and restores them from that data."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, is_dataclass
from typing import Any

from pydantic import BaseModel, PydanticUserError, RootModel, TypeAdapter
from pydantic.json_schema import SkipJsonSchema
from pydantic_core import SchemaValidator, core_schema, from_json, to_json, to_jsonable_python

from depute.protocol.base import Json, Model, to_data
from depute.protocol.errors import InvalidParams, format_field_path
from depute.protocol.schemas import transform_schema
from depute.skills.schema import iterate_core_nodes

type DataPath = tuple[str | int, ...]

_SCALAR_TYPES = frozenset({str, int, bool, type(None)})
_VALIDATOR_TYPES = ("function-before", "function-after", "function-wrap")
_WRAPPER_TYPES = (*_VALIDATOR_TYPES, "default", "nullable", "definitions")
_SEQUENCE_TYPES = (list, tuple, set, frozenset, deque)
_MAX_MATCH_CANDIDATES = 64
_ABSENT: Any = object()


@dataclass(slots=True, frozen=True)
class _Field:
    name: str
    key: str | int
    """Its key in the published schema."""
    input_paths: tuple[DataPath, ...]
    """Every location that pydantic reads it from."""
    schema: Json
    is_published: bool


@dataclass(slots=True)
class _Slot:
    """A field that the caller omitted, in the validated arguments."""

    path: DataPath
    field: _Field
    owner: Any
    value: Any
    encoded: Any


class Defaults:
    """The defaults of one arguments type, at every depth.

    A default is left to the code, and neither shown nor stored, if it has no JSON form or the published schema does
    not list its field.
    """

    def __init__(self, adapter: TypeAdapter[Any], schema: Json) -> None:
        self._adapter = adapter
        self._root: Any = adapter.core_schema
        self._hidden_names: set[str] = set()
        self._fields_by_class: dict[type, list[_Field]] = {}
        self._fields_by_node: dict[int, list[_Field]] = {}
        self._validators: dict[int, list[SchemaValidator]] = {}
        nodes = list(iterate_core_nodes(self._root))
        self._definitions = {node["ref"]: node for node in nodes if "ref" in node}
        for node in nodes:
            if node["type"] == "typed-dict":
                self._fields_by_node[id(node)] = _list_fields(node)
            elif node["type"] in ("model", "dataclass", "named-tuple"):
                inner = self._unwrap_node(node.get("schema", node))
                # In a wire model such as File, None means absent. Resolving it would store the content twice.
                is_opaque = node.get("root_model") or issubclass(node["cls"], Model)
                self._fields_by_class[node["cls"]] = [] if is_opaque else _list_fields(inner)
        if "properties" in schema and (root := self._unwrap_node(self._root))["type"] == "typed-dict":
            self._hidden_names = {field.name for field in _list_fields(root) if field.key not in schema["properties"]}
        default_count = sum(node["type"] == "default" for node in nodes)
        self.exist = default_count > 0
        """False if no call can have a default, so that there is nothing to resolve."""
        self._root_fields = self._fields_by_node.get(id(self._unwrap_node(self._root)))
        root_fields = self._root_fields or ()
        self._are_nested = default_count > sum(field.schema["type"] == "default" for field in root_fields)
        self._may_reorder = any(
            node["type"] in (*_VALIDATOR_TYPES, "set", "frozenset") or "post_init" in node for node in nodes
        )

    def resolve(self, data: Any, value: Any) -> tuple[Any, list[DataPath]]:
        """`data` with the defaults that its validated `value` received, and their paths. `data` is not modified."""
        slots = self._find_slots(data, value)
        return _insert_values(data, {slot.path: slot.encoded for slot in slots}), [slot.path for slot in slots]

    def restore(self, data: Any, value: Any, stored: Mapping[DataPath, Any]) -> tuple[Any, Any, list[DataPath]]:
        """The value with the `stored` defaults in place of the current ones, then what `resolve` returns for it.

        Raises InvalidParams if a field's type no longer accepts its stored default.
        """
        slots = self._find_slots(data, value)
        if any(_is_changed(slot, stored) for slot in slots):
            with suppress(ValueError):  # validators must see the stored defaults, but a default need not be valid
                value = self._adapter.validator.validate_json(to_json(self.make_explicit(data, value, stored)))
                original, slots = slots, self._find_slots(data, value)
                _copy_fields_set(original, slots)
            for slot in slots:
                if _is_changed(slot, stored):
                    self._assign_default(slot, stored[slot.path])
        encoded = {slot.path: stored.get(slot.path, slot.encoded) for slot in slots}
        # A stored default whose replacement has no JSON form has no slot, and drops out of the data.
        return value, _insert_values(data, encoded), list(encoded)

    def make_explicit(self, data: Any, value: Any, stored: Mapping[DataPath, Any]) -> Any:
        """`data` with only those `stored` defaults that a new validation, which gave `value`, does not reproduce."""
        slots = self._find_slots(data, value)
        # A NamedTuple is an array, so its defaults are inserted together.
        explicit = [slot for slot in slots if isinstance(slot.owner, tuple) or _is_changed(slot, stored)]
        return _insert_values(data, {slot.path: stored.get(slot.path, slot.encoded) for slot in explicit})

    def _unwrap_node(self, node: Any) -> Any:
        while True:
            if node["type"] == "definition-ref":
                node = self._definitions[node["schema_ref"]]
            elif node["type"] in _WRAPPER_TYPES:
                node = node["schema"]
            else:
                return node

    def _find_slots(self, data: Any, value: Any) -> list[_Slot]:
        slots: list[_Slot] = []
        if self._root_fields is None:
            self._collect_slots(data, value, (), [self._root], slots)
        else:
            self._collect_field_slots(data, value, (), self._root_fields, slots)
        return slots

    def _collect_slots(self, data: Any, value: Any, path: DataPath, nodes: list[Json], slots: list[_Slot]) -> None:
        """`nodes` are the core schemas that may have produced `value`. Only a TypedDict needs them to be identified."""
        if not isinstance(data, dict | list):
            return None
        if isinstance(value, RootModel):
            inner = [node["schema"] for node in self._expand_alternatives(nodes) if node.get("root_model")]
            return self._collect_slots(data, value.root, path, inner, slots)
        if (class_fields := self._fields_by_class.get(type(value))) is not None:
            return self._collect_field_slots(data, value, path, class_fields, slots)
        nodes = self._expand_alternatives(nodes)
        if isinstance(value, dict) and isinstance(data, dict):
            typed = [node for node in nodes if node["type"] == "typed-dict"]
            node = min(typed, key=lambda node: len(value.keys() ^ node["fields"].keys()), default=None)
            if node and not value.keys().isdisjoint(node["fields"]):
                return self._collect_field_slots(data, value, path, self._fields_by_node[id(node)], slots)
            inner = [node["values_schema"] for node in nodes if "values_schema" in node]
            keys = list(data)
            items = [value.get(key) for key in keys] if value.keys() <= data.keys() else list(value.values())
            pairs: Any = zip(keys, items, strict=False)
        elif isinstance(value, _SEQUENCE_TYPES) and isinstance(data, list):
            inner = [item for node in nodes for item in _as_list(node.get("items_schema", []))]
            pairs = enumerate(self._align_items(data, list(value)))
        else:
            return None
        for key, item in pairs:
            if type(item) not in _SCALAR_TYPES:
                self._collect_slots(data[key], item, (*path, key), inner, slots)
        return None

    def _collect_field_slots(
        self, data: Any, owner: Any, path: DataPath, owner_fields: list[_Field], slots: list[_Slot]
    ) -> None:
        for field in owner_fields:
            if isinstance(data, dict) and type(data.get(field.key, _ABSENT)) in _SCALAR_TYPES:
                continue
            value = owner.get(field.name, _ABSENT) if isinstance(owner, dict) else getattr(owner, field.name, _ABSENT)
            for input_path in field.input_paths:
                if (sent := _get_at_path(data, input_path)) is not _ABSENT:
                    if self._are_nested:
                        self._collect_slots(sent, value, (*path, *input_path), [field.schema], slots)
                    break
            else:
                is_hidden = not field.is_published or (not path and field.name in self._hidden_names)
                key = field.key if isinstance(field.key, int) == isinstance(data, list) else field.name
                try:
                    encoded = _ABSENT if is_hidden or value is _ABSENT else self._encode_default(value)
                except ValueError:
                    encoded = _ABSENT
                if isinstance(data, list) and (encoded is _ABSENT or isinstance(key, str)):
                    return  # an array cannot skip an index
                if encoded is not _ABSENT:
                    slots.append(_Slot((*path, key), field, owner, value, encoded))

    def _expand_alternatives(self, nodes: list[Json]) -> list[Json]:
        """The alternatives behind unions, references and validators."""
        expanded: list[Json] = []
        for node in map(self._unwrap_node, nodes):
            choices = node.get("choices") or node.get("steps") or []
            choices = list(choices.values()) if isinstance(choices, dict) else choices
            inner = [choice[0] if isinstance(choice, tuple) else choice for choice in choices]
            inner += [node[key] for key in ("json_schema", "lax_schema") if key in node]
            expanded += self._expand_alternatives(inner) if inner else [node]
        return expanded

    def _align_items(self, data: list[Any], items: list[Any]) -> list[Any]:
        """The validated item of each data item. A set or a validator may have reordered or dropped some."""
        if not self._may_reorder or not any(isinstance(sent, dict) for sent in data):
            return items[: len(data)]
        remaining = deque(items)
        aligned: list[Any] = []
        for sent in data:
            candidates = range(min(len(remaining), _MAX_MATCH_CANDIDATES))
            if remaining and self._score_match(sent, remaining[0]) == 0:
                candidates = range(1)
            index = max(candidates, key=lambda index: self._score_match(sent, remaining[index]), default=None)
            is_dropped = len(remaining) < len(data) - len(aligned)
            if index is None or (is_dropped and self._score_match(sent, remaining[index]) < 0):
                aligned.append(None)
            else:
                aligned.append(remaining[index])
                del remaining[index]
        return aligned

    def _score_match(self, sent: Any, item: Any) -> int:
        """Zero if every scalar that was sent is in `item`, and one less for each that is not."""
        score = 0
        for field in self._fields_by_class.get(type(item), ()) if isinstance(sent, dict) else ():
            if field.key not in sent:
                score -= isinstance(item, BaseModel) and field.name in item.model_fields_set
            elif not isinstance(sent[field.key], dict | list):
                actual = getattr(item, field.name, None)
                score -= actual != sent[field.key] and str(actual).casefold() != str(sent[field.key]).casefold()
        return score

    def _encode_default(self, value: Any) -> Any:
        """JSON data that validates to `value`. Custom serializers are bypassed, since they may mask or round."""
        if type(value) in _SCALAR_TYPES:
            return value
        if isinstance(value, Model):
            return value.to_dict()
        if isinstance(value, RootModel):
            return self._encode_default(value.root)
        if isinstance(value, BaseModel) or (is_dataclass(value) and not isinstance(value, type)):
            known = self._fields_by_class.get(type(value))
            if known is None:
                raise ValueError(f"{type(value).__name__} is not a type of the arguments")
            encoded = {
                field.key: self._encode_default(getattr(value, field.name)) for field in known if field.is_published
            }
            return encoded | self._encode_default(getattr(value, "model_extra", None) or {})
        if isinstance(value, dict):
            return to_jsonable_python({key: self._encode_default(item) for key, item in value.items()})
        if isinstance(value, _SEQUENCE_TYPES):
            items = [self._encode_default(item) for item in value]
            return sorted(items, key=to_json) if isinstance(value, set | frozenset) else items
        if isinstance(value, Iterator):
            raise ValueError("serializing an iterator would exhaust it")
        if isinstance(value, float | bytes):
            return from_json(to_json(value, inf_nan_mode="strings", bytes_mode="base64"))
        return to_data(value)

    def _assign_default(self, slot: _Slot, stored: Any) -> None:
        value = None if stored is None else self._decode_default(slot, stored)
        if isinstance(value, BaseModel) and type(value) is type(slot.value):
            object.__setattr__(value, "__pydantic_fields_set__", set(slot.value.model_fields_set))
        if isinstance(slot.owner, dict):
            slot.owner[slot.field.name] = value
        elif isinstance(slot.owner, tuple):
            raise _reject_stored_default(slot)
        else:
            object.__setattr__(slot.owner, slot.field.name, value)

    def _decode_default(self, slot: _Slot, stored: Any) -> Any:
        """The value that encodes as `stored`. Validators are skipped if they would transform it a second time."""
        node = slot.field.schema
        if self._unwrap_node(node)["type"] == "any":
            with suppress(ValueError, PydanticUserError):
                if (
                    self._encode_default(value := TypeAdapter(type(slot.value)).validate_json(to_json(stored)))
                    == stored
                ):
                    return value
        if id(node) not in self._validators:
            schema = core_schema.definitions_schema(node, list(self._definitions.values()))
            schemas = (schema, transform_schema(schema, _remove_validator))
            self._validators[id(node)] = [SchemaValidator(schema, _use_prebuilt=False) for schema in schemas]
        for validator in self._validators[id(node)]:
            with suppress(Exception):  # outside its model, a user's validator may raise anything
                if self._encode_default(value := validator.validate_json(to_json(stored))) == stored:
                    return value
        raise _reject_stored_default(slot)


def _reject_stored_default(slot: _Slot) -> InvalidParams:
    cause = "Its type no longer accepts the default that was stored with the task"
    return InvalidParams.from_violations("Bad stored arguments", {format_field_path(slot.path): cause})


def _is_changed(slot: _Slot, stored: Mapping[DataPath, Any]) -> bool:
    return slot.path in stored and to_json(stored[slot.path]) != to_json(slot.encoded)


def _copy_fields_set(original: list[_Slot], slots: list[_Slot]) -> None:
    """A stored default that was passed as input must not count as set by the caller."""
    owners = {slot.path: slot.owner for slot in original}
    for slot in slots:
        owner = owners.get(slot.path)
        if isinstance(owner, BaseModel) and isinstance(slot.owner, BaseModel):
            slot.owner.model_fields_set.difference_update({slot.field.name} - owner.model_fields_set)


def _as_list(schemas: Any) -> list[Json]:
    return schemas if isinstance(schemas, list) else [schemas]


def _list_fields(node: Json) -> list[_Field]:
    declared = node.get("fields", [])
    named = declared.items() if isinstance(declared, dict) else [(field["name"], field) for field in declared]
    result = []
    for index, (name, field) in enumerate(named):
        alias = field.get("validation_alias") or name
        choices = [[alias]] if isinstance(alias, str) else alias if isinstance(alias[0], list) else [alias]
        key = next((choice[0] for choice in choices if len(choice) == 1), name)
        if node["type"] == "named-tuple":
            key, choices = index, [[index], *choices]
        inner = field["schema"]
        is_published = not (_is_skipped(inner) or _is_skipped(inner.get("schema", {})))
        paths = tuple(dict.fromkeys([*map(tuple, choices), (key,), (name,)]))
        result.append(_Field(name, key, paths, inner, is_published))
    return result


def _is_skipped(node: Json) -> bool:
    functions = node.get("metadata", {}).get("pydantic_js_annotation_functions", ())
    return any(type(getattr(function, "__self__", None)) is SkipJsonSchema for function in functions)


def _remove_validator(node: Json) -> Json:
    if node.get("type") not in _VALIDATOR_TYPES:
        return node
    return {**node["schema"], "ref": node["ref"]} if "ref" in node else dict(node["schema"])


def _get_at_path(data: Any, path: DataPath) -> Any:
    """The value at `path` in JSON data, or `_ABSENT` if there is none."""
    for step in path:
        if isinstance(data, dict):
            data = data.get(step, _ABSENT)
        elif isinstance(data, list) and isinstance(step, int) and -len(data) <= step < len(data):
            data = data[step]
        else:
            return _ABSENT
    return data


def _copy_parents(data: Any, paths: Iterable[DataPath]) -> tuple[Any, dict[DataPath, Any]]:
    """Copies only the containers on the way to `paths`. Returns the new root, and the copies by path."""
    copies: dict[DataPath, Any] = {(): copy(data)}
    for path in paths:
        for length in range(1, len(path)):
            if path[:length] not in copies:
                parent, step = copies[path[: length - 1]], path[length - 1]
                copies[path[:length]] = parent[step] = copy(parent[step])
    return copies[()], copies


def _insert_values(data: Any, values: Mapping[DataPath, Any]) -> Any:
    if not values:
        return data
    data, parents = _copy_parents(data, values)
    for path, value in values.items():
        if isinstance(parent := parents[path[:-1]], list):
            parent.append(value)
        else:
            parent[path[-1]] = value
    return data


def split_defaults(data: Any, paths: Sequence[DataPath]) -> tuple[Any, dict[DataPath, Any]]:
    """The inverse of `Defaults.resolve`: the data as the caller sent it, and the defaults by path."""
    if not paths:
        return data, {}
    data, parents = _copy_parents(data, paths)
    return data, {path: parents[path[:-1]].pop(path[-1]) for path in reversed(paths)}
