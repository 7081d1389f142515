"""Inspects a callable through any stack of decorators, partials, bound methods and callable objects."""

import ast
import inspect
import re
from annotationlib import Format
from collections.abc import Callable
from functools import Placeholder, partial
from types import MethodType
from typing import Any

from depute.skills.source import iter_body_nodes

Parameter = inspect.Parameter
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_EVENT_LOOP_RUNNER = re.compile(r"run|run_\w+|(\w+_)?sync(ify)?")
"""Matches `asyncio.run`, `run_until_complete`, `async_to_sync` and similar calls, which block on a coroutine."""


def list_layers(function: Callable[..., Any]) -> list[Any]:
    """The callables that a call passes through, from `function` to the innermost `def`."""
    if isinstance(function, partial):  # `update_wrapper` may have set `__wrapped__`, but `func` is what runs
        return [function, *list_layers(function.func)]
    if isinstance(function, MethodType):  # it forwards `__wrapped__` to its unbound function
        return [function, *list_layers(function.__func__)]
    if hasattr(function, "__wrapped__"):
        return [function, *list_layers(function.__wrapped__)]
    if inspect.isroutine(function):
        return [function]
    return [function, *list_layers(function.__call__)]  # type: ignore[operator]


def unwrap_callable(function: Callable[..., Any]) -> Callable[..., Any]:
    """The innermost function behind decorators, partials and callable objects."""
    innermost: Callable[..., Any] = list_layers(function)[-1]
    return innermost


def get_name(function: Callable[..., Any]) -> str:
    """The callable's own name, or the empty string for a callable object that has none."""
    layers = list_layers(function)
    for layer, inner in zip(layers, [*layers[1:], None], strict=True):
        name: str | None = getattr(layer, "__name__", None)
        # `wraps` leaves the wrapper's name in place if the wrapped callable has none.
        is_wrapper_name = isinstance(inner, partial) and inspect.isfunction(layer) and name == layer.__code__.co_name
        if name and not is_wrapper_name:
            return "" if name == "__call__" else name
    return ""


def get_bound_keywords(function: Callable[..., Any]) -> frozenset[str]:
    """The keyword arguments that a `partial` binds, at any depth."""
    return frozenset(name for layer in list_layers(function) if isinstance(layer, partial) for name in layer.keywords)


def get_parameters(function: Callable[..., Any]) -> dict[str, Parameter]:
    """The parameters that remain for a caller: those that every layer accepts and none binds."""
    *wrappers, innermost = list_layers(function)
    parameters = _get_own_parameters(innermost)
    signatures = [getattr(innermost, "__signature__", None)]
    for layer in reversed(wrappers):
        if isinstance(layer, partial):
            parameters = _bind_positional(parameters, layer.args)
        elif isinstance(layer, MethodType):
            parameters = _bind_positional(parameters, (layer.__self__,))
        elif (signature := getattr(layer, "__signature__", None)) and signature not in signatures:
            signatures.append(signature)  # `wraps` copies it to the outer layers
            parameters = dict(signature.parameters)
        elif hasattr(layer, "__wrapped__") and inspect.isfunction(layer):
            parameters = _apply_wrapper(parameters, _get_own_parameters(layer))
    bound_keywords = get_bound_keywords(function)
    return {name: parameter for name, parameter in parameters.items() if name not in bound_keywords}


def _get_own_parameters(function: Callable[..., Any]) -> dict[str, Parameter]:
    return dict(inspect.signature(function, follow_wrapped=False, annotation_format=Format.FORWARDREF).parameters)


def _bind_positional(parameters: dict[str, Parameter], arguments: tuple[Any, ...]) -> dict[str, Parameter]:
    positional = [name for name, parameter in parameters.items() if parameter.kind in _POSITIONAL]
    remaining = dict(parameters)
    for name, argument in zip(positional, arguments, strict=False):
        if argument is Placeholder:
            remaining[name] = remaining[name].replace(kind=Parameter.POSITIONAL_ONLY)
        else:
            del remaining[name]
    return remaining


def _apply_wrapper(wrapped: dict[str, Parameter], own: dict[str, Parameter]) -> dict[str, Parameter]:
    """A wrapper may override a default. One without `**kwargs` accepts only the parameters that it names."""
    kinds = {parameter.kind for parameter in own.values()}
    forwards_keywords = Parameter.VAR_KEYWORD in kinds
    parameters = dict(wrapped) if forwards_keywords else {}
    for name, parameter in own.items():
        if name in wrapped and parameter.kind not in _VARIADIC:
            default = wrapped[name].default if parameter.default is Parameter.empty else parameter.default
            parameters[name] = parameter.replace(default=default)
        elif not forwards_keywords and parameter.default is Parameter.empty:
            is_unused_variadic = parameter.kind in _VARIADIC and wrapped.keys() <= own.keys()
            if not is_unused_variadic:
                parameters[name] = parameter
    return parameters


def _list_implementations(function: Callable[..., Any]) -> list[Any]:
    """The layers that have code of their own. That of a class-based decorator is its `__call__`."""
    layers = [layer for layer in list_layers(function) if not isinstance(layer, partial | MethodType)]
    return [
        layer if inspect.isroutine(layer) or inspect.iscoroutinefunction(layer) else type(layer).__call__
        for layer in layers
    ]


def is_generator(function: Callable[..., Any]) -> bool:
    """Whether any layer is a generator function, sync or async."""
    return any(
        inspect.isgeneratorfunction(code) or inspect.isasyncgenfunction(code)
        for code in _list_implementations(function)
    )


def is_async(function: Callable[..., Any]) -> bool:
    """Whether the callable must be called on the event loop, and not in a thread.

    A plain wrapper of an async function may need the running event loop, or may run one itself and so need a thread.
    That must be known before the call, so the wrapper's source decides. One without source is called on the loop.
    """
    layers = _list_implementations(function)
    for index, layer in enumerate(layers):
        if inspect.iscoroutinefunction(layer) or inspect.isasyncgenfunction(layer):
            return not any(map(_runs_event_loop, layers[:index]))
        if inspect.isgeneratorfunction(layer):
            break
    return False


def _runs_event_loop(wrapper: Any) -> bool:
    for node in iter_body_nodes(wrapper.__code__) if inspect.isfunction(wrapper) else ():
        match node:
            case ast.Attribute(attr=name) | ast.alias(name) if _EVENT_LOOP_RUNNER.fullmatch(name):
                return True
            case ast.Name(name) if name in wrapper.__globals__ and _EVENT_LOOP_RUNNER.fullmatch(name):
                return True
    return False
