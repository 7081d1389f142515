"""Detects from a skill's source whether it delegates, asks a question or sleeps, for the `not-durable` lint rule."""

import ast
import inspect
from annotationlib import Format
from collections.abc import Callable
from pathlib import Path
from typing import Any

from depute.skills.callables import unwrap_callable
from depute.skills.delegating_client import DelegatingClient
from depute.skills.source import list_syntax_nodes

_WAITING_METHODS = frozenset({"delegate", "ask_caller", "wait_for_signal", "ask", "sleep", "sleep_until"})
_HELPER_WAITING_METHODS = _WAITING_METHODS - {"ask", "sleep"}
"""A helper may receive the runtime under any name, and many other objects have an `ask` or `sleep` method."""


def has_waiting_call(function: Callable[..., Any], runtime_parameter: str) -> bool:
    """Whether `function` uses a waiting method of its `runtime_parameter`, or creates a generated client.

    The global functions that it refers to are searched too, if they are defined in the same directory. A function
    whose source is unavailable is not searched.
    """
    root = unwrap_callable(function)
    directory = Path(inspect.getfile(root)).parent
    functions = [root]
    for current in functions:  # helpers are appended during the iteration
        parameters = () if current is root else inspect.signature(current, annotation_format=Format.STRING).parameters
        for node in list_syntax_nodes(current.__code__):
            match node:
                case ast.Attribute(ast.Name(owner), method) if (
                    owner == runtime_parameter and method in _WAITING_METHODS
                ):
                    return True
                case ast.Attribute(ast.Name(owner), method) if (
                    owner in parameters and method in _HELPER_WAITING_METHODS
                ):
                    return True
                case ast.Call(callee) if _is_client_class(_resolve_global(callee, current.__globals__)):
                    return True
                case ast.Name(name) if inspect.isfunction(value := current.__globals__.get(name)):
                    helper = inspect.unwrap(value)
                    is_new = inspect.isfunction(helper) and helper not in functions
                    if is_new and Path(inspect.getfile(helper)).parent == directory:
                        functions.append(helper)
    return False


def _resolve_global(node: ast.expr, namespace: dict[str, Any]) -> object:
    """Return the value of a global name or of a module's attribute, or None for any other expression."""
    if isinstance(node, ast.Attribute) and inspect.ismodule(owner := _resolve_global(node.value, namespace)):
        return vars(owner).get(node.attr)
    return namespace.get(node.id) if isinstance(node, ast.Name) else None


def _is_client_class(value: object) -> bool:
    return inspect.isclass(value) and issubclass(value, DelegatingClient)
