"""The objects that exist before a skill runs, such as clients and counters at module level.

Their state depends on other tasks and is lost in a restart, so a step identifies them by name and not by value.
"""

import ast
import inspect
import linecache
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from depute.engine.replay.objects import VALUE_TYPES, get_attributes
from depute.engine.replay.results import get_function_name
from depute.protocol.base import compute_digest, hash_text
from depute.skills.type_hints import iter_closure_values

DIGEST_LENGTH = 16
IMMUTABLE_TYPES = (str, int, float, bytes, tuple, frozenset, type(None), *VALUE_TYPES)
_MAX_RESOURCE_DEPTH = 4
_MAX_RESOURCE_COUNT = 10_000

type ObjectNames = dict[int, tuple[object, str]]
"""Each object and its name, by the object's id. The reference keeps the id from being reused."""


class SharedObjects:
    """Names what a skill's function reaches through its module, its closure, its `owner`, `config` and `resources`.

    It is created when the agent starts, so that every process finds the same objects.
    """

    def __init__(self, function: Callable[..., Any], owner: Any, config: Any, resource_names: ObjectNames) -> None:
        self.changed_attributes: set[tuple[type, str]] = set()
        """The attributes that a step was seen to change, such as a client's cached token."""
        self._names: ObjectNames = {}
        self._digests: dict[int, str] = {}
        self._coroutine_flags: dict[int, bool] = {}
        variables = getattr(function, "__globals__", {}) | dict(iter_closure_values(function))
        variables |= {"<config>": config, "<self>": owner}
        roots = {name: value for name, value in sorted(variables.items()) if not name.startswith("__")}
        for name, value in roots.items():
            self._add_object(name, value)
        for name, value in roots.items():
            for member_name, member in _get_members(value).items():
                if not isinstance(member, list | dict | set):  # data, which is identified by its value
                    self._add_object(f"{name}.{member_name}", member)
        self._resource_names = {key: item for key, item in resource_names.items() if key not in self._names}
        self._names |= self._resource_names
        if code := getattr(function, "__code__", None):
            linecache.getlines(code.co_filename)  # cached now, because a deploy may replace the file

    def get_digest(self, value: object) -> str | None:
        """Return what identifies `value` in a journal, or None if it is not shared."""
        key = id(value)
        if key not in self._digests and key in self._names:
            name = self._names[key][1]
            # A function has its own name, which stays the same if it is imported in another way.
            is_named = getattr(value, "__qualname__", None) == name.rpartition(".")[2]
            self._digests[key] = compute_function_digest(value) if is_named else hash_text(name)[:DIGEST_LENGTH]
        return self._digests.get(key)

    def is_coroutine_function(self, function: object) -> bool:
        """As `inspect.iscoroutinefunction`, whose result is cached for a shared `function`."""
        if (is_async := self._coroutine_flags.get(key := id(function))) is None:
            is_async = inspect.iscoroutinefunction(function)
            if key in self._names:
                self._coroutine_flags[key] = is_async
        return is_async

    def replace_resources(self, arguments: Any) -> Any:
        """Return a step's `arguments`, nested in lists, tuples and dicts, with each resource replaced by its name."""
        if not self._resource_names:
            return arguments
        if named := self._resource_names.get(id(arguments)):
            return named[1]
        if type(arguments) in (list, tuple):
            return [self.replace_resources(item) for item in arguments]
        if type(arguments) is dict:
            return {key: self.replace_resources(item) for key, item in arguments.items()}
        return arguments

    def _add_object(self, name: str, value: object) -> None:
        if not isinstance(value, IMMUTABLE_TYPES):
            self._names.setdefault(id(value), (value, name))


def name_resources(root: object) -> ObjectNames:
    """Name the value of `runtime.resources`, and the mutable objects in it, by their shortest path from `root`."""
    names: ObjectNames = {}
    queue: deque[tuple[object, str, int]] = deque([(root, "<resources>", 0)])
    while queue and len(names) < _MAX_RESOURCE_COUNT:
        value, name, depth = queue.popleft()
        is_constant = isinstance(value, (*IMMUTABLE_TYPES, Enum, type, ModuleType))
        if id(value) in names or (is_constant and not isinstance(value, tuple)):
            continue
        if not is_constant:
            names[id(value)] = value, name
        if depth == _MAX_RESOURCE_DEPTH:
            continue
        for key, member in (dict(enumerate(value)) if isinstance(value, tuple) else _get_members(value)).items():
            # Private attributes and the data in a nested dict, such as a pool's connections and a cache's entries,
            # differ between processes.
            is_entry = depth > 0 and isinstance(value, dict) and isinstance(member, list | dict | set)
            if isinstance(key, str | int) and not (is_entry or (depth > 0 and str(key).startswith("_"))):
                queue.append((member, f"{name}.{key}", depth + 1))
    return names


def _get_members(value: object) -> Mapping[Any, object]:
    if isinstance(value, dict):
        return value
    return (
        {}
        if isinstance(value, type) or inspect.isroutine(value)
        else getattr(value, "__dict__", None) or get_attributes(value)
    )


def compute_function_digest(function: Any) -> str:
    """Return a digest of a lambda's source, or of any other function's module and qualified name."""
    if getattr(function, "__name__", None) == "<lambda>":
        return _compute_lambda_digest(function.__code__, function.__code__.co_filename)[:DIGEST_LENGTH]
    return hash_text(f"{getattr(function, '__module__', '')}:{get_function_name(function)}")[:DIGEST_LENGTH]


@lru_cache(maxsize=4096)
def _compute_lambda_digest(code: CodeType, file_name: str) -> str:
    """Identify a lambda by its source, since it has no name. Formatting and line numbers do not count."""
    if sources := find_lambda_sources(code, file_name):
        return compute_digest(sources)
    # Without source, only its columns distinguish it from another lambda.
    return compute_digest(sorted({(start[1], end[1]) for start, end in _list_positions(code)}))


def _list_positions(code: CodeType) -> list[tuple[tuple[int, int], tuple[int, int]]]:
    return [
        ((line, column or 0), (end_line, end_column))
        for line, end_line, column, end_column in code.co_positions()
        if line and end_line and end_column
    ]


def find_lambda_sources(code: CodeType, file_name: str) -> list[str]:
    """Return the source of the lambda with `code`, or of all that start on its line if it cannot be told from them."""
    lambdas = _index_lambdas("".join(linecache.getlines(file_name))).get(code.co_firstlineno, [])
    if positions := _list_positions(code):  # a line may have several lambdas, side by side or nested
        start, end = min(start for start, _ in positions), max(end for _, end in positions)
        lambdas = [item for item in lambdas if item.body_start <= start and end <= item.body_end][-1:] or lambdas
    return [item.source for item in lambdas]


class _Lambda(NamedTuple):
    source: str
    body_start: tuple[int, int]
    body_end: tuple[int, int]


@lru_cache(maxsize=32)
def _index_lambdas(source: str) -> dict[int, list[_Lambda]]:
    """Return the lambdas by their first line. An outer lambda precedes those that it contains."""
    lambdas: dict[int, list[_Lambda]] = {}
    with suppress(SyntaxError):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Lambda):
                body = node.body
                start, end = (body.lineno, body.col_offset), (body.end_lineno or 0, body.end_col_offset or 0)
                lambdas.setdefault(node.lineno, []).append(_Lambda(ast.unparse(node), start, end))
    return lambdas
