"""The asyncio tasks in which a skill's code runs.

An event loop task factory wraps each task that skill code creates. That gives every parallel branch a path that is
the same on replay, shows when the skill is idle, and lets the engine stop the code without resuming it.
"""

import asyncio
import atexit
import gc
import sys
import types
import zlib
from collections.abc import Callable, Coroutine, Generator
from contextvars import ContextVar
from enum import Enum, auto
from functools import partial
from typing import Any

from depute.engine.replay.task_order import BranchTask, install_as_completed_hook
from depute.protocol.base import hash_text

_IDLE_ITERATIONS = 4
"""A finished branch resumes its parent through done callbacks, one loop iteration for each `gather` or `shield`."""
_MAX_IDLE_CHECKS = 64
"""A branch that never blocks must not delay the others indefinitely."""

_frozen_coroutines: list[object] = []
"""Finalizing a suspended coroutine would run its `finally` blocks, so frozen ones are never released."""


class TaskEvicted(BaseException):
    """Unwinds the function of an evictable skill when its task is unloaded. The task itself continues."""


class Activity(Enum):
    """What a branch is doing."""

    SKILL_CODE = auto()
    STEP = auto()
    ENGINE = auto()
    AWAITING_CHILD = auto()
    SUSPENDED = auto()


class GroupState(Enum):
    """The lifecycle state of a `BranchGroup`."""

    OPEN = auto()
    CLOSED = auto()
    """The task has ended. Branches that outlive it run as ordinary asyncio tasks."""
    FROZEN = auto()
    """The process is stopping, or has lost the task. Skill code is never resumed."""
    EVICTED = auto()


class Branch:
    """One asyncio task of a skill, identified across replays by its `path`."""

    __slots__ = ("activity", "child_count", "coroutine", "group", "parent", "path", "spawn_counts", "task")

    def __init__(self, group: BranchGroup, parent: Branch | None, path: str) -> None:
        self.group = group
        self.parent = parent
        self.path = path
        self.activity = Activity.SKILL_CODE
        self.child_count = 0
        self.spawn_counts: dict[str, int] | None = None
        self.task: asyncio.Future[Any] | None = None
        self.coroutine: Coroutine[Any, Any, Any] | None = None

    @property
    def is_in_skill_code(self) -> bool:
        """Whether the branch is in the skill's function or a step, rather than in another runtime call."""
        return self.activity is Activity.SKILL_CODE or self.activity is Activity.STEP

    @property
    def may_be_gathered(self) -> bool:
        """Whether `asyncio.gather` awaits the branch. A task of the application's own factory does not record that."""
        return self.task.is_gathered if isinstance(self.task, BranchTask) else self.parent is not None

    @property
    def has_parallel_branch(self) -> bool:
        """Whether the group has a branch other than this one and its ancestors."""
        chain_length, branch = 1, self
        while branch.parent and branch.parent in self.group.branches:
            chain_length, branch = chain_length + 1, branch.parent
        return len(self.group.branches) > chain_length

    def derive_child_path(self, function_name: str) -> str:
        """Children are numbered per function, so that a task that a library creates once shifts no other path."""
        self.spawn_counts = counts = self.spawn_counts or {}
        counts[function_name] = counts.get(function_name, 0) + 1
        return hash_text(f"{self.path}/{function_name}#{counts[function_name]}")[:12]


current_branch: ContextVar[Branch | None] = ContextVar("current_branch", default=None)
"""None in engine code, so that the tasks which the engine or its HTTP client create are not branches."""


class BranchGroup:
    """The live branches of one execution."""

    __slots__ = (
        "_idle_callbacks",
        "_idle_resume_count",
        "branches",
        "on_branch_exit",
        "resume_count",
        "state",
        "task_id",
        "timer_count",
    )

    def __init__(self, task_id: str) -> None:
        self.task_id = task_id
        self.branches: dict[Branch, None] = {}
        self.state = GroupState.OPEN
        self.resume_count = 0
        self.timer_count = 0
        """The timers of skill code that have yet to fire."""
        self.on_branch_exit: Callable[[], None] | None = None
        self._idle_resume_count = -1
        self._idle_callbacks: list[Callable[[], object]] | None = None

    @property
    def is_sequential(self) -> bool:
        """Whether the group has at most one branch."""
        return len(self.branches) <= 1

    @property
    def is_idle(self) -> bool:
        """Whether no branch can run until an I/O event, a timer or the engine resumes it."""
        return self.is_sequential or self.resume_count == self._idle_resume_count

    def add_branch(self, parent: Branch | None = None, path: str = "") -> Branch:
        """Create and register a branch at `path`. `parent` is None for the root branch."""
        self.branches[branch := Branch(self, parent, path)] = None
        self.resume_count += 1
        if parent:
            parent.child_count += 1
        return branch

    def remove_branch(self, branch: Branch) -> None:
        """Unregister an ended `branch`, clear its references, and call `on_branch_exit`."""
        del self.branches[branch]
        if branch.parent:
            branch.parent.child_count -= 1
        branch.task = branch.coroutine = branch.parent = None
        if self.on_branch_exit:
            self.on_branch_exit()

    async def run_branch[T](self, coroutine: Coroutine[Any, Any, T], path: str = "", parent: Branch | None = None) -> T:
        """Run skill code in the current asyncio task."""
        branch = self.add_branch(parent, path)
        branch.task = asyncio.current_task()
        token = current_branch.set(branch)
        try:
            return await _drive(branch, coroutine)
        finally:
            current_branch.reset(token)
            self.remove_branch(branch)

    def call_when_idle(self, callback: Callable[[], object], *, is_first: bool = False) -> None:
        """Call `callback` once no skill code has run for a few iterations of the event loop.

        Args:
            is_first: Call it before the callbacks that are already registered.
        """
        if self._idle_callbacks is None:
            self._idle_callbacks = []
            asyncio.get_running_loop().call_soon(self._check_idle, self.resume_count, 1, _MAX_IDLE_CHECKS)
        self._idle_callbacks.insert(0 if is_first else len(self._idle_callbacks), callback)

    async def wait_until_idle(self) -> None:
        """Wait until `is_idle` is true."""
        if not self.is_idle:
            self.call_when_idle((idle := asyncio.Event()).set)
            await idle.wait()

    def stop(self, state: GroupState) -> None:
        """Freeze or evict the branches: their asyncio tasks end as canceled."""
        self.state, self.on_branch_exit = state, None
        for branch in self.branches:
            if branch.task:
                branch.task.cancel()

    def _check_idle(self, previous_count: int, quiet_iterations: int, checks_left: int) -> None:
        if previous_count != self.resume_count:
            quiet_iterations = 0
        if quiet_iterations < _IDLE_ITERATIONS and checks_left:
            loop = asyncio.get_running_loop()
            loop.call_soon(self._check_idle, self.resume_count, quiet_iterations + 1, checks_left - 1)
            return
        callbacks, self._idle_callbacks, self._idle_resume_count = self._idle_callbacks, None, self.resume_count
        for callback in callbacks or ():
            callback()


@types.coroutine
def return_to_driver() -> Generator[None]:
    """Suspend a branch of a stopped group where engine code would return to skill code."""
    yield


@types.coroutine
def _drive[T](branch: Branch, coroutine: Coroutine[Any, Any, T]) -> Generator[Any, Any, T]:
    """Await `coroutine`, except that skill code is not resumed in a frozen group."""
    group, error = branch.group, None
    while True:
        if branch.is_in_skill_code:
            group.resume_count += 1
            if group.state is GroupState.FROZEN:
                _retain_forever(coroutine)
                raise asyncio.CancelledError
            if group.state is GroupState.EVICTED and isinstance(error, asyncio.CancelledError):
                error = TaskEvicted()
        try:
            awaited = coroutine.throw(error) if error else coroutine.send(None)
        except StopIteration as stop:
            if group.state is GroupState.EVICTED:
                raise asyncio.CancelledError from None
            return stop.value  # type: ignore[no-any-return]
        except BaseException:
            if group.state is GroupState.EVICTED:
                raise asyncio.CancelledError from None
            raise
        finally:
            error = None
        try:
            yield awaited
        except BaseException as thrown:
            error = thrown


def _retain_forever(coroutine: object) -> None:
    if not _frozen_coroutines:
        # At exit the interpreter clears this module. A cycle that the collector ignores outlives that.
        _frozen_coroutines.append(_frozen_coroutines)
        atexit.register(gc.freeze)
    _frozen_coroutines.append(coroutine)


class _BranchTaskFactory:
    def __init__(self, create_task: Callable[..., asyncio.Future[Any]] | None) -> None:
        self._create_task = create_task

    def __call__(self, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Future[Any]:
        context = options.get("context")
        parent = current_branch.get() if context is None else context.get(current_branch)
        if parent is None or parent.group.state is GroupState.CLOSED:
            if self._create_task:
                return self._create_task(loop, coroutine, **options)
            return asyncio.Task(coroutine, loop=loop, **options)
        branch = parent.group.add_branch(parent, parent.derive_child_path(getattr(coroutine, "__qualname__", "")))
        branch.coroutine = coroutine
        if self._create_task:
            task = self._create_task(loop, _run_child(branch), **options)
        else:  # the task id keeps the branches of different executions from colliding in a process-wide set
            hash_value = zlib.crc32(f"{parent.group.task_id}/{branch.path}".encode())
            task = BranchTask(hash_value, _run_child(branch), loop=loop, **options)
        branch.task = task
        task.add_done_callback(partial(_remove_child, branch))
        return task


async def _run_child(branch: Branch) -> Any:
    coroutine, branch.coroutine, branch.task = branch.coroutine, None, asyncio.current_task()
    current_branch.set(branch)
    return await _drive(branch, coroutine) if coroutine else None


def _remove_child(branch: Branch, task: asyncio.Future[Any]) -> None:
    if branch.coroutine:  # the task was canceled before it started
        branch.coroutine.close()
    branch.group.remove_branch(branch)


def install_task_factory() -> None:
    """Track branches on the running event loop. A task factory that is already set still creates the tasks."""
    loop = asyncio.get_running_loop()
    if not isinstance(factory := loop.get_task_factory(), _BranchTaskFactory):
        loop.set_task_factory(_BranchTaskFactory(factory))
        install_as_completed_hook(current_branch.get)
        hooks = sys.get_asyncgen_hooks()
        sys.set_asyncgen_hooks(partial(_register_async_generator, hooks.firstiter), hooks.finalizer)


def _register_async_generator(register: Callable[[Any], None] | None, generator: Any) -> None:
    """At shutdown the loop closes the async generators that it knows, which would run a skill's `finally` blocks."""
    if register and current_branch.get() is None:
        register(generator)
