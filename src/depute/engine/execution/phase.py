"""The state machine of a `TaskExecution`."""

from enum import Enum, auto


class Phase(Enum):
    """The lifecycle phase of a `TaskExecution`."""

    PREPARING = auto()
    """The arguments are being resolved, or approved."""
    QUEUED = auto()
    """The task waits for a concurrency permit."""
    DEFERRED = auto()
    """The agent is stopping and would interrupt the effect, so the function starts after the restart."""
    RUNNING = auto()
    BLOCKED = auto()
    """The code does not fit the stored task. The task stays open, and resumes under code that fits."""
    STOPPING = auto()
    """The function was canceled and has not returned yet."""
    FINALIZING = auto()
    """The outcome is decided. Operations and children that are still open are being canceled."""
    ENDED = auto()
    DETACHED = auto()
    """The task is open but has left this process: it was evicted or taken over, or the process is stopping."""

    __hash__ = object.__hash__  # `Enum.__hash__` is a Python function


ACTIVE_PHASES = frozenset({Phase.PREPARING, Phase.QUEUED, Phase.DEFERRED, Phase.RUNNING, Phase.BLOCKED})
_EXITS = {Phase.STOPPING, Phase.FINALIZING, Phase.ENDED, Phase.DETACHED}

TRANSITIONS: dict[Phase, set[Phase]] = {
    Phase.PREPARING: {Phase.QUEUED, Phase.DEFERRED, Phase.RUNNING, Phase.BLOCKED, *_EXITS},
    Phase.QUEUED: {Phase.DEFERRED, Phase.RUNNING, *_EXITS},
    Phase.DEFERRED: _EXITS,
    Phase.RUNNING: {Phase.BLOCKED, *_EXITS},
    Phase.BLOCKED: {Phase.RUNNING, *_EXITS},
    Phase.STOPPING: {Phase.FINALIZING, Phase.ENDED, Phase.DETACHED},
    Phase.FINALIZING: {Phase.ENDED, Phase.DETACHED},
    Phase.ENDED: {Phase.DETACHED},
    Phase.DETACHED: set(),
}
