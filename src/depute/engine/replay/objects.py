"""A JSON encoding of Python objects, for the exceptions that steps raise and the values that they change.

Unlike `pickle`, decoding calls no function that the data names: it only allocates instances and sets their state.
"""

import base64
import copyreg
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping, MutableMapping
from contextlib import suppress
from copy import deepcopy
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache, reduce
from importlib import import_module
from pathlib import PurePath
from types import MemberDescriptorType
from typing import Any, NoReturn
from uuid import UUID
from zoneinfo import ZoneInfo

from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic_core import PydanticCustomError

from depute.errors import DeputeError
from depute.protocol.base import Model
from depute.skills.type_hints import iter_subclasses

VALUE_TYPES = (date, time, timedelta, Decimal, UUID, PurePath, complex)
_COLLECTIONS = (tuple, set, frozenset)
_MAX_DEPTH = 16
_MAX_OBJECTS = 10_000
_CREDENTIAL_HEADERS = {"authorization", "proxy-authorization", "cookie", "x-api-key", "api-key", "x-goog-api-key"}

_get_adapter = lru_cache(maxsize=256)(TypeAdapter[Any])


class OmittedValue:
    """Replaces an object that has no stored form, such as a socket, inside a journaled exception."""

    _type_name = "value"  # `copy` probes an instance for attributes before it restores the state

    def __init__(self, type_name: str) -> None:
        self._type_name = type_name

    def __repr__(self) -> str:
        return f"<omitted {self._type_name}>"

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"A {self._type_name} cannot be journaled, so `{name}` is not available outside the step. "
            "Catch the exception inside the step, and return what the skill needs."
        )


def get_class_path(kind: type) -> str:
    """Return `module:qualname` for the class `kind`."""
    return f"{kind.__module__}:{kind.__qualname__}"


def find_class(path: str, candidates: Iterable[type] = ()) -> Any:
    """Return the class that `get_class_path` named. Raises LookupError, AttributeError or ImportError.

    Args:
        candidates: Classes to prefer, since a class that is defined inside a function has no unique path.
    """
    module, _, name = path.partition(":")
    if match := next((kind for kind in candidates if get_class_path(kind) == path), None):
        return match
    if "<locals>" in name:
        return [kind for kind in iter_subclasses(object) if get_class_path(kind) == path][-1]
    if module.startswith("depute."):  # a later release may have moved the class
        for kind in iter_subclasses(DeputeError):
            if kind.__qualname__ == name and kind.__module__.startswith("depute."):
                return kind
        if name in (package := import_module("depute")).__all__:
            return getattr(package, name)
    target: object = reduce(getattr, name.split("."), import_module(module))
    if not isinstance(target, type):
        raise LookupError(f"{path} is not a class")
    return target


def get_attributes(value: object) -> dict[str, Any]:
    """Return the instance attributes of `value`, whether they are in its dict, in slots or in C fields."""
    kind: Any = type(value)
    attributes = {name: getattr(value, name) for name in _get_slot_names(kind) if hasattr(value, name)}
    attributes |= getattr(value, "__dict__", {})
    if isinstance(value, BaseModel) and not isinstance(value, Model):
        attributes |= (value.__pydantic_extra__ or {}) | (value.__pydantic_private__ or {})
    return attributes


@lru_cache(maxsize=1024)
def _get_slot_names(kind: type) -> list[str]:
    members = (item for base in kind.__mro__ for item in vars(base).items())
    return [name for name, member in members if type(member) is MemberDescriptorType and not name.startswith("__")]


class ObjectEncoder:
    """Encodes one object graph. A cycle, or an object without a stored form, becomes an `OmittedValue`."""

    def __init__(self, *, is_size_limited: bool = True) -> None:
        self.is_lossy = False
        """Whether a value was replaced by a placeholder or redacted."""
        self.has_time_zones = False
        """Whether a `datetime` had a named time zone."""
        self._max_objects = _MAX_OBJECTS if is_size_limited else math.inf
        self.classes: set[type] = set()
        """The classes that the encoded data names."""
        self._ancestor_ids: list[int] = []
        self._object_count = 0

    def encode(self, value: Any) -> Any:
        """Return the JSON form of `value`. Cycles and objects beyond the size limits become placeholders."""
        kind = type(value)
        if value is None or kind in (bool, int) or (kind is float and math.isfinite(value)):
            return value
        if kind is str:
            return value.encode(errors="replace").decode()
        is_too_large = len(self._ancestor_ids) > _MAX_DEPTH or self._object_count > self._max_objects
        if is_too_large or id(value) in self._ancestor_ids:
            return self._omit_value(value)
        self._ancestor_ids.append(id(value))
        try:
            if kind is list:
                return [self.encode(item) for item in value]
            if isinstance(value, type):
                return {"class": self._name_class(value)}
            return {"type": self._name_class(kind), **self._encode_fields(value)}
        except Exception:  # the object's own `__getstate__` may raise anything
            if isinstance(value, Mapping):
                return self.encode(self._redact_credentials(dict(value)))
            return self._omit_value(value)
        finally:
            self._ancestor_ids.pop()

    def _omit_value(self, value: Any) -> dict[str, str]:
        self.is_lossy = True
        return {"omitted": type(value).__qualname__}

    def _redact_credentials[M: MutableMapping[Any, Any]](self, headers: M) -> M:
        """An HTTP client's exception holds its request, whose credentials must not reach the task store."""
        for name in list(filter(_is_credential_header, headers)):
            headers[name], self.is_lossy = "[redacted]", True
        return headers

    def _name_class(self, kind: type) -> str:
        self.classes.add(kind)
        return get_class_path(kind)

    def _encode_fields(self, value: Any) -> dict[str, Any]:
        kind: Any = type(value)
        encode = self.encode
        if kind in (bytes, bytearray):
            return {"base64": base64.b64encode(value).decode()}
        if kind is float:
            return {"float": repr(value)}
        if isinstance(value, Enum):
            return {"member": encode(value.value)}
        if isinstance(value, Model):
            return {"json": value.to_dict()}
        if kind is datetime and isinstance(value.tzinfo, ZoneInfo) and value.tzinfo.key:
            self.has_time_zones = True
            return {"local": value.replace(tzinfo=None).isoformat(), "zone": value.tzinfo.key, "fold": value.fold}
        if isinstance(value, VALUE_TYPES):
            return {"json": _get_adapter(kind).dump_python(value, mode="json")}
        if kind in _COLLECTIONS:
            return {"items": encode(list(value))}
        if kind is deque:
            return {"items": encode(list(value)), "maxlen": value.maxlen}
        if kind in (dict, OrderedDict, Counter) or (kind is defaultdict and isinstance(value.default_factory, type)):
            factory = {"factory": encode(value.default_factory)} if kind is defaultdict else {}
            return {"items": [[encode(key), encode(item)] for key, item in value.items()]} | factory
        if isinstance(value, ValidationError):
            return {"title": value.title, "errors": encode(value.errors(include_url=False))}
        if isinstance(value, BaseException):
            attributes = {
                name: item for name, item in get_attributes(value).items() if name in vars(value) or item is not None
            }
            if isinstance(value, AttributeError):
                attributes.pop("obj", None)
            for name, item in attributes.items():
                if type(item) is dict and "header" in name.lower():
                    attributes[name] = self._redact_credentials(dict(item))
            return {"args": encode(value.args), "attributes": encode(attributes), "cause": encode(value.__cause__)}
        self._object_count += 1
        if isinstance(value, MutableMapping) and any(map(_is_credential_header, value)):
            value = self._redact_credentials(deepcopy(value))
        reduced: list[Any] = [*value.__reduce_ex__(2), None, None, None]
        constructor, arguments, state, items, pairs = reduced[:5]
        if constructor is not copyreg.__newobj__ or items:  # type: ignore[attr-defined]
            raise TypeError(f"{kind} has its own constructor protocol")
        return {"new": encode(arguments[1:]), "state": encode(state), "pairs": encode(list(pairs or ()))}


def _is_credential_header(name: object) -> bool:
    return isinstance(name, str) and name.lower() in _CREDENTIAL_HEADERS


def decode_object(data: Any, classes: Iterable[type] = ()) -> Any:
    """Rebuild what `ObjectEncoder` encoded. `classes` are the candidates for `find_class`."""

    def decode(item: Any) -> Any:
        return decode_object(item, classes)

    if isinstance(data, list):
        return [decode(item) for item in data]
    if not isinstance(data, dict):
        return data
    if "omitted" in data:
        return OmittedValue(data["omitted"])
    kind = find_class(data.get("class") or data["type"], classes)
    match data:
        case {"class": _}:
            return kind
        case {"base64": text} if kind in (bytes, bytearray):
            return kind(base64.b64decode(text))
        case {"float": text}:
            return float(text)
        case {"member": value} if issubclass(kind, Enum):
            return kind(decode(value))
        case {"json": value} if issubclass(kind, Model):
            return kind.model_validate(value)
        case {"json": value} if issubclass(kind, VALUE_TYPES):
            return _get_adapter(kind).validate_python(value)
        case {"local": text, "zone": zone, "fold": fold}:
            return datetime.fromisoformat(text).replace(tzinfo=ZoneInfo(zone), fold=fold)
        case {"items": items, "maxlen": maxlen}:
            return deque(decode(items), maxlen)
        case {"items": items, "factory": factory}:
            return defaultdict(decode(factory), decode(items))
        case {"items": items} if kind is Counter:
            return Counter(dict(decode(items)))
        case {"items": items} if kind in (*_COLLECTIONS, dict, OrderedDict):
            return kind(decode(items))
        case {"title": title, "errors": errors}:
            return ValidationError.from_exception_data(title, [_restore_line_error(line) for line in decode(errors)])
        case {"args": args, "attributes": attributes}:
            error = build_exception(kind, decode(args), decode(attributes))
            error.__cause__ = cause if isinstance(cause := decode(data["cause"]), BaseException) else None
            return error
    instance = kind.__new__(kind, *decode(data["new"]))
    _set_state(instance, decode(data["state"]))
    for key, value in decode(data["pairs"]):
        instance[key] = value
    return instance


def build_exception(kind: type[BaseException], args: Iterable[Any], attributes: dict[str, Any]) -> BaseException:
    """Create an exception without its `__init__`, whose parameters need not match `args`."""
    if issubclass(kind, BaseExceptionGroup):
        group = BaseExceptionGroup.__new__(kind, attributes.pop("message"), attributes.pop("exceptions"))
        error: BaseException = group
    else:
        error = kind.__new__(kind, *args)
    for name, value in {"args": tuple(args), **attributes}.items():
        object.__setattr__(error, name, value)
    return error


def _set_state(instance: Any, state: Any) -> None:
    if state is not None and hasattr(instance, "__setstate__"):
        instance.__setstate__(state)
        return
    for attributes in state if isinstance(state, tuple) else [state]:  # a tuple holds the dict and the slots
        for name, value in (attributes or {}).items():
            object.__setattr__(instance, name, value)


def _restore_line_error(line: dict[str, Any]) -> Any:
    with suppress(KeyError, TypeError):  # raised unless the type is one of pydantic's own
        ValidationError.from_exception_data("", [line])  # type: ignore[list-item]
        return line
    return line | {"type": PydanticCustomError(line["type"], line["msg"], line.get("ctx"))}
