"""The base class of all wire models, with ProtoJSON naming, serialization and hashing."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel
from pydantic_core import from_json, to_json, to_jsonable_python

from depute.offloading import yield_gil
from depute.protocol.lossless import check_lossless, convert_mapping, dump_plain, locate_unserializable

_SLICE_LENGTH = 2000
_MAX_SLICED_DEPTH, _MAX_SLICED_MEMBERS = 3, 32
"""These bound the search for long lists, which runs in Python."""

Json = dict[str, Any]
StringList = Annotated[list[str], Field(fail_fast=True)]


class Model(BaseModel):
    """A ProtoJSON message. It serializes camelCase keys, also parses snake_case, and ignores unknown keys.

    Optional fields default to None and are omitted on output, which implements ProtoJSON's "null means unset".
    """

    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        ser_json_bytes="base64",
        val_json_bytes="base64",
        defer_build=True,
    )

    def to_json(self) -> bytes:
        """Serialize the model as UTF-8 JSON, without the fields that have their default value."""
        return self.__pydantic_serializer__.to_json(self, exclude_defaults=True)

    def to_dict(self) -> Json:
        """Return the model as JSON data under its wire keys, without the fields that have their default value."""
        wire: Json = self.__pydantic_serializer__.to_python(self, mode="json", exclude_defaults=True)
        return wire


def _to_encodable(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return value.model_dump(exclude_defaults=isinstance(value, Model))
    if is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, Iterator):  # iterating would exhaust it
        return type(value).__qualname__
    if isinstance(value, set | frozenset):  # their order differs from process to process
        return sorted(map(compute_digest, value))
    return to_jsonable_python(value, bytes_mode="base64", fallback=lambda other: type(other).__qualname__)


def _hash_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {compute_digest(key): _hash_keys(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_hash_keys(item) for item in value]
    return value if value is None or isinstance(value, str | int | float) else _hash_keys(_to_encodable(value))


_encode_canonical_json = json.JSONEncoder(sort_keys=True, separators=(",", ":"), default=_to_encodable).encode


def compute_digest(value: Any) -> str:
    """Return a 128-bit hash of `value` in hexadecimal, which is equal in every process.

    A model is hashed under its wire keys. An object with no JSON form is hashed as the name of its type. Digests are
    stored, so the result for a value must never change.
    """
    try:
        text = _encode_canonical_json(value)
    except TypeError:  # keys that are not strings, or that do not sort
        text = _encode_canonical_json(_hash_keys(value))
    return hash_text(text)


def compute_digest_in_slices(value: Any) -> str:
    """Return `compute_digest(value)`, calling `yield_gil` between the slices of each long list."""
    digest = hashlib.sha256()
    try:
        for text in _iter_canonical_json(value, _MAX_SLICED_DEPTH):
            digest.update(text.encode())
            yield_gil()
    except TypeError:
        return compute_digest(value)
    return digest.hexdigest()[:32]


def _iter_canonical_json(value: Any, depth: int) -> Iterator[str]:
    if type(value) is list and len(value) > _SLICE_LENGTH:
        for start in range(0, len(value), _SLICE_LENGTH):
            yield ("," if start else "[") + _encode_canonical_json(value[start : start + _SLICE_LENGTH])[1:-1]
        yield "]"
    elif not (depth and type(value) in (list, dict) and 0 < len(value) <= _MAX_SLICED_MEMBERS):
        yield _encode_canonical_json(value)
    elif type(value) is list:
        for index, item in enumerate(value):
            yield "," if index else "["
            yield from _iter_canonical_json(item, depth - 1)
        yield "]"
    elif all(type(key) is str for key in value):
        for index, key in enumerate(sorted(value)):
            yield f"{',' if index else '{'}{_encode_canonical_json(key)}:"
            yield from _iter_canonical_json(value[key], depth - 1)
        yield "}"
    else:
        yield _encode_canonical_json(value)


def hash_text(text: str) -> str:
    """Return the first 128 bits of the SHA-256 hash of `text`, in hexadecimal."""
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def to_data(value: Any) -> Any:
    """Convert `value` to JSON data. Raises ValueError, naming the field, if JSON cannot represent it, as with NaN."""
    try:
        raw = to_json(value, round_trip=True, by_alias=True, bytes_mode="base64", fallback=convert_mapping)
        data = from_json(raw, allow_inf_nan=False)
    except ValueError as error:
        with suppress(ValueError, RecursionError):
            error = locate_unserializable(dump_plain(value, round_trip=True)) or error
        raise error from None
    check_lossless(value, data, round_trip=True)
    return data


_SHARED_FIELD_SET: set[str] = set()


@cache
def _create_dict_owner_class(model_class: type[Model]) -> type:
    """The instance dicts of a plain class share one key table (PEP 412), which those that pydantic builds do not."""
    return type(f"{model_class.__name__}Fields", (), {})


def compact_models(value: Any) -> None:
    """Reduce the memory of each `Model` within `value`, without changing its fields.

    That frees the record of explicitly set fields. Nothing reads it, since models are written by comparison with their
    defaults.
    """
    if isinstance(value, Model):
        owner = _create_dict_owner_class(type(value))()
        for name, member in value.__dict__.items():
            setattr(owner, name, member)
        object.__setattr__(value, "__dict__", owner.__dict__)
        object.__setattr__(value, "__pydantic_fields_set__", _SHARED_FIELD_SET)
        members = list(value.__dict__.values())
    elif is_dataclass(value):
        members = [getattr(value, field.name) for field in fields(value)]
    else:
        members = value if isinstance(value, list) and value and isinstance(value[0], Model) else []
    for member in members:
        compact_models(member)
