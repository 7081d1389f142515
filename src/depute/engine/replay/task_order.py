"""Makes the order of asyncio's own sets the same in a replay.

`asyncio.as_completed` starts its coroutines in the order of a set, and `asyncio.wait` returns sets of tasks. Both hash
by memory address, which differs between processes.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, Self


class BranchTask(asyncio.Task[Any]):
    """The asyncio task of a branch. Its hash is `hash_value`, and it records whether `asyncio.gather` awaits it."""

    __slots__ = ("_hash_value", "is_gathered")

    def __init__(self, hash_value: int, coroutine: Coroutine[Any, Any, Any], **options: Any) -> None:
        self._hash_value, self.is_gathered = hash_value, False
        super().__init__(coroutine, **options)

    def __hash__(self) -> int:
        return self._hash_value

    def add_done_callback(self, fn: Callable[[Self], object], /, **options: Any) -> None:
        # Only its done callback distinguishes a sibling from a background task, such as a library's connection pool.
        if getattr(fn, "__qualname__", "").startswith("gather."):
            self.is_gathered = True
        super().add_done_callback(fn, **options)


class _AsCompletedHook:
    def __init__(self, create_iterator: Callable[..., object], is_in_branch: Callable[[], object]) -> None:
        self._create_iterator, self._is_in_branch = create_iterator, is_in_branch

    def __call__(self, awaitables: Iterable[Awaitable[Any]], timeout: float | None) -> object:
        if self._is_in_branch():
            awaitables = [asyncio.ensure_future(awaitable) for awaitable in dict.fromkeys(awaitables)]
        return self._create_iterator(awaitables, timeout)


def install_as_completed_hook(is_in_branch: Callable[[], object]) -> None:
    """While `is_in_branch()` is true, `asyncio.as_completed` starts its coroutines in the order of its argument."""
    # Replacing the function itself would miss a module that has run `from asyncio import as_completed`.
    module: Any = asyncio.tasks
    if not isinstance(module._AsCompletedIterator, _AsCompletedHook):
        module._AsCompletedIterator = _AsCompletedHook(module._AsCompletedIterator, is_in_branch)
