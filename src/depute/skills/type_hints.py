"""Evaluates a function's annotations, including the strings that name a class of an enclosing function."""

import inspect
import typing
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any


def evaluate_type_hints(function: Callable[..., Any]) -> dict[str, Any]:
    """Return the type hints of `function`. Raises NameError if an annotation has an undefined name.

    Python keeps no scope for an annotation that is a string. Such a name is looked up in the function's closure, then
    among the classes that its enclosing scopes have defined, and then in its module.
    """
    with suppress(NameError):  # succeeds unless a string needs a namespace
        return typing.get_type_hints(function, globalns={}, include_extras=True)
    local_names = _find_enclosing_classes(function) | dict(iter_closure_values(function))
    return typing.get_type_hints(function, localns=local_names, include_extras=True)


def iter_closure_values(function: Callable[..., Any]) -> Iterator[tuple[str, Any]]:
    """Yield the name and value of each bound closure variable of `function`."""
    if inspect.isfunction(function):
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # the variable is not assigned yet
                yield name, cell.cell_contents


def iter_subclasses(base: type) -> Iterator[type]:
    """Yield `base` and all its descendants. The subclasses of one class come in the order of their definition."""
    yield base
    subclasses: list[type] = type.__subclasses__(base)
    for kind in subclasses:
        yield from iter_subclasses(kind)


def _find_enclosing_classes(function: Callable[..., Any]) -> dict[str, Any]:
    """An inner scope shadows an outer one, and the latest call of a function shadows its earlier calls."""
    parts = getattr(function, "__qualname__", "").split(".")
    scopes: dict[str, dict[str, type]] = {".".join(parts[:length]): {} for length in range(1, len(parts))}
    for kind in iter_subclasses(object) if scopes else ():
        scope, _, name = kind.__qualname__.rpartition(".")
        if scope in scopes and kind.__module__ == function.__module__:
            scopes[scope][name] = kind
    return {name: kind for classes in scopes.values() for name, kind in classes.items()}
