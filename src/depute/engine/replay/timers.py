"""The timers behind `asyncio.sleep`, `asyncio.timeout` and `asyncio.wait` in skill code.

A replay receives results without their original delays. So the expiry of a timer has a position in the delivery
order, as a result does, or a race between the two could end differently.
"""

import asyncio
import math
from collections.abc import Callable
from contextvars import Context, copy_context
from functools import partial
from typing import Any, Protocol

from depute.engine.log.events import TimerExpiry
from depute.engine.replay.branches import Branch, current_branch

_ASYNCIO_MODULES = frozenset({"asyncio.futures", "asyncio.tasks", "asyncio.timeouts"})
_SLEEP_MODULE = "asyncio.futures"


class TimerOwner(Protocol):
    """Decides when the timers of skill code fire. `JournalSequencer` implements it."""

    def add_timer(self, timer: SkillTimer) -> None:
        """Register a new `timer`, and assign its key."""

    def handle_timer_expired(self, timer: SkillTimer) -> None:
        """Fire the expired `timer`, now or when the replay reaches its position."""

    def handle_timer_canceled(self, timer: SkillTimer) -> None:
        """Unregister a `timer` that was canceled before it fired."""


class SkillTimer:
    """Replaces an `asyncio.TimerHandle`. Its owner decides when the callback runs."""

    __slots__ = ("_callback", "_owner", "branch", "handle", "has_expired", "is_sleep", "key", "seconds")
    handle: asyncio.TimerHandle

    def __init__(
        self, owner: TimerOwner, branch: Branch, seconds: float, callback: Callable[[], object], *, is_sleep: bool
    ) -> None:
        self.branch, self.seconds, self.is_sleep = branch, seconds, is_sleep
        self.key, self.has_expired = "", False
        self._owner = owner
        self._callback: Callable[[], object] | None = callback
        branch.group.timer_count += 1

    def can_repeat(self, expiry: TimerExpiry) -> bool:
        """Whether a replay may fire it now. A timeout fires early only if it has its recorded duration."""
        is_same_duration = math.isclose(self.seconds, expiry.seconds, rel_tol=0.01, abs_tol=0.01)
        return self.has_expired or self.is_sleep or is_same_duration

    def expire(self) -> None:
        """Mark the timer as expired, and notify its owner, which decides when it fires."""
        self.has_expired = True
        self._owner.handle_timer_expired(self)

    def fire(self) -> None:
        """Invoke the callback, unless the timer has already fired or been canceled."""
        if callback := self._pop_callback():
            self.branch.group.resume_count += 1
            callback()

    def cancel(self) -> None:
        """Drop the callback and notify the owner, unless the timer has already fired or been canceled."""
        if self._pop_callback():
            self._owner.handle_timer_canceled(self)

    def _pop_callback(self) -> Callable[[], object] | None:
        callback, self._callback = self._callback, None
        if callback:
            self.handle.cancel()
            self.branch.group.timer_count -= 1
        return callback


class _TimerHook:
    def __init__(self, loop: asyncio.AbstractEventLoop, find_owner: Callable[[Branch], TimerOwner | None]) -> None:
        self._loop, self._find_owner = loop, find_owner
        self._call_at, self._call_later = loop.call_at, loop.call_later

    def call_at(self, when: float, callback: Any, *args: Any, context: Context | None = None) -> Any:
        timer = current_branch.get() and self._create_timer(when - self._loop.time(), callback, args, context)
        return timer or self._call_at(when, callback, *args, context=context)

    def call_later(self, delay: float, callback: Any, *args: Any, context: Context | None = None) -> Any:
        timer = current_branch.get() and self._create_timer(delay, callback, args, context)
        return timer or self._call_later(delay, callback, *args, context=context)

    def _create_timer(self, seconds: float, callback: Any, args: Any, context: Context | None) -> SkillTimer | None:
        branch, module = current_branch.get(), getattr(callback, "__module__", None)
        if module not in _ASYNCIO_MODULES or not (branch and (owner := self._find_owner(branch))):
            return None
        run_callback = partial((context or copy_context()).run, callback, *args)
        timer = SkillTimer(owner, branch, seconds, run_callback, is_sleep=module == _SLEEP_MODULE)
        timer.handle = self._call_later(seconds, timer.expire)
        owner.add_timer(timer)
        return timer


def install_timer_hook(find_owner: Callable[[Branch], TimerOwner | None]) -> None:
    """Intercept asyncio's timers on the running loop. A timer for which `find_owner` returns None is unchanged."""
    loop = asyncio.get_running_loop()
    if not isinstance(getattr(loop.call_at, "__self__", None), _TimerHook):
        hook = _TimerHook(loop, find_owner)
        loop.call_at, loop.call_later = hook.call_at, hook.call_later  # type: ignore[method-assign, assignment]
