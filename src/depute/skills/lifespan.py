"""The `lifespan` option of an agent."""

import inspect
from annotationlib import Format
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, suppress
from typing import Any

from depute.errors import DefinitionError

type Lifespan = Callable[[], AbstractAsyncContextManager[Any] | AbstractContextManager[Any]]
"""Returns a new context manager at each start of the agent. Skills receive its value as `runtime.resources`."""


def validate_lifespan(agent_name: str, lifespan: object) -> None:
    """Raise DefinitionError if `lifespan` is evidently not a `Lifespan`."""
    subject = f"The lifespan of agent {agent_name}"
    is_manager = isinstance(lifespan, AbstractAsyncContextManager | AbstractContextManager)
    if is_manager or not callable(lifespan):
        raise DefinitionError(
            f"{subject} is {lifespan!r}. Pass a function that returns a context manager, and do not call it."
        )
    if inspect.isasyncgenfunction(lifespan) or inspect.iscoroutinefunction(lifespan):
        raise DefinitionError(f"{subject} must `yield` once, and have the decorator @contextlib.asynccontextmanager.")
    if inspect.isgeneratorfunction(lifespan):
        raise DefinitionError(f"{subject} must have the decorator @contextlib.contextmanager.")
    try:
        with suppress(ValueError):  # a built-in has no signature
            inspect.signature(lifespan, annotation_format=Format.FORWARDREF).bind()
    except TypeError as error:
        raise DefinitionError(f"{subject} is called without arguments: {error}. Remove that parameter.") from None
