"""Selects which changes of a step a replay repeats when the changed value also holds a resource, such as a client."""

import re
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import is_dataclass
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

from pydantic import BaseModel

from depute.engine.replay.objects import ObjectEncoder, get_attributes
from depute.engine.replay.snapshots import Change

COLLECTION_TYPES = (list, tuple, dict, set, frozenset, deque)
_SESSION_ATTRIBUTE = re.compile(
    r"(?:^|_)(?:conn|connected|connections?|pool|opened|is_open|closed|logged|login|auth|authenticated|token"
    r"|session|secret|password|credentials|cookies|headers|initialized)(?:_|$)"
)
"""Such an attribute describes a connection or a login, which does not outlive the process."""


def is_application_object(value: object) -> bool:
    """Whether `value` is a record, or its class is from neither the standard library nor an installed package."""
    kind: Any = type(value)
    return _is_application_class(kind)


@lru_cache(maxsize=1024)
def _is_application_class(kind: type) -> bool:
    if is_dataclass(kind) or issubclass(kind, BaseModel | SimpleNamespace):
        return True
    if kind.__module__.partition(".")[0] in ("depute", *sys.stdlib_module_names):
        return False
    return not re.search(r"(site|dist)-packages", getattr(sys.modules.get(kind.__module__), "__file__", None) or "")


def is_session_attribute(name: object) -> bool:
    """Whether the attribute `name` of an object that holds a resource is left out of the journal."""
    return bool(_SESSION_ATTRIBUTE.search(str(name).lower()))


def is_storable(value: Any) -> bool:
    """Whether decoding the encoded `value` gives no placeholder and no redacted header."""
    encoder = ObjectEncoder(is_size_limited=False)
    encoder.encode(value)
    return not encoder.is_lossy


def select_restorable_members(target: Any, change: Change, is_plain: Callable[[Any], bool]) -> Change:
    """Return the `change` of `target` without the resources that it assigns, so that the skill opens them again.

    A list keeps them as placeholders, because its indexes depend on them.
    """
    if isinstance(target, list | deque):
        return change
    has_session = not (isinstance(target, (Mapping, *COLLECTION_TYPES)) or is_plain(target))
    assigned = [
        pair for pair in change["set"] if not (has_session and is_session_attribute(pair[0])) and is_storable(pair)
    ]
    selected = change | {"set": assigned}
    if "order" in change:
        omitted_keys = {key for key, _ in change["set"]} - {key for key, _ in assigned}
        selected["order"] = [key for key in change["order"] if key not in omitted_keys]
    return selected


def is_data_iterator(value: object) -> bool:
    """Whether `value` is an iterator over data in memory, whose position a journal cannot hold."""
    return isinstance(value, Iterator) and type(value).__module__ in ("builtins", "itertools", "collections", "_csv")


def is_empty_record(value: object) -> bool:
    """Whether `value` is an application's object to which a step may add the first attribute."""
    return is_application_object(value) and hasattr(value, "__dict__") and not get_attributes(value)
