"""Detects a forgotten `await`. Python only warns of one, and the task would complete without the call."""

import inspect
from collections.abc import Callable, Coroutine
from functools import partial, update_wrapper
from typing import Any, cast

from depute.engine.replay.branches import BranchGroup
from depute.errors import DeputeError

_PUBLIC_NAMES = {"Runtime": "runtime", "State": "runtime.state", "Memory": "runtime.store"}
_MIN_PRUNE_COUNT = 16


class NotAwaited(DeputeError):
    """The function returned without having started one of its runtime calls."""


class AwaitChecker:
    """Holds the coroutines that a task's runtime has returned."""

    __slots__ = ("_coroutines", "_prune_count")

    def __init__(self) -> None:
        self._coroutines: list[Any] = []
        self._prune_count = _MIN_PRUNE_COUNT

    def add_coroutine(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        """Track `coroutine`, so that it is reported if the skill never awaits it."""
        if len(self._coroutines) >= self._prune_count:
            self._coroutines = self._list_unstarted()
            self._prune_count = 2 * len(self._coroutines) + _MIN_PRUNE_COUNT
        self._coroutines.append(coroutine)

    def check_all_awaited(self, group: BranchGroup) -> None:
        """Raise NotAwaited for a coroutine that was neither started nor given to an asyncio task."""
        if not (self._coroutines and (unstarted := self._list_unstarted())):
            return
        scheduled = {branch.coroutine for branch in group.branches}
        if forgotten := [coroutine for coroutine in unstarted if coroutine not in scheduled]:
            for coroutine in forgotten:
                coroutine.close()  # the error says more than Python's warning would
            class_name, _, method_name = forgotten[0].__qualname__.partition(".")
            raise NotAwaited(
                f"The skill called `{_PUBLIC_NAMES[class_name]}.{method_name}` without awaiting it, so that call was "
                "not made. Put `await` before it, or in a plain `def` pass it to `runtime.sync`. If it is not "
                "needed, `close()` it."
            )

    def _list_unstarted(self) -> list[Any]:
        return [item for item in self._coroutines if inspect.getcoroutinestate(item) == inspect.CORO_CREATED]


class _CheckedMethod(partial[Any]):
    """A partial, because `inspect.iscoroutinefunction` unwraps one, and frameworks await only what passes it."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            coroutine = self.func(*args, **kwargs)
        except TypeError as error:
            hint = " A skill's arguments go in one dict." if self.func.__name__ == "delegate" else ""
            raise DeputeError(f"{error}.{hint}") from None
        args[0]._await_checker.add_coroutine(coroutine)
        return coroutine


def must_be_awaited[F: Callable[..., Coroutine[Any, Any, Any]]](method: F) -> F:
    """Decorate an async method of an object that has an `_await_checker`."""
    return cast(F, update_wrapper(_CheckedMethod(method), method))
