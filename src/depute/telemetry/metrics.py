"""A server's metrics, as plain numbers that are updated on its event loop and read only during a scrape."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from depute.protocol.errors import ProtocolError
from depute.protocol.models import TERMINAL_STATES, TaskState

DURATION_BUCKETS = (0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 30.0, 120.0, 600.0, 3600.0)


class SkillCounts:
    """The number of one skill's ended tasks by state, and a histogram of their execution time."""

    __slots__ = ("buckets", "counts_by_state", "total_seconds")

    def __init__(self) -> None:
        self.counts_by_state = dict.fromkeys(TERMINAL_STATES, 0)
        self.buckets = [0] * (len(DURATION_BUCKETS) + 1)
        self.total_seconds = 0.0


class MetricCounters:
    """Counts ended tasks by skill and rejections by reason. Callers control neither, so cardinality is bounded."""

    def __init__(self, skills: Iterable[str] = ()) -> None:
        # A series must start at 0 for Prometheus to detect its first increase.
        self.skills: dict[str | None, SkillCounts] = defaultdict(SkillCounts, {name: SkillCounts() for name in skills})
        self.rejections: Counter[str] = Counter()

    def record_task_end(self, skill: str | None, state: TaskState, seconds: float) -> None:
        """Count a task that reached the terminal `state` after `seconds` of execution time."""
        counts = self.skills[skill]
        counts.counts_by_state[state] += 1
        counts.buckets[bisect_left(DURATION_BUCKETS, seconds)] += 1
        counts.total_seconds += seconds

    def record_rejection(self, error: ProtocolError) -> ProtocolError:
        """Count a request that was rejected with `error`, and return `error`."""
        self.rejections[error.reason] += 1
        return error


class OpenTaskLabels(NamedTuple):
    """The labels by which open tasks are counted."""

    skill: str | None
    state: TaskState
    waits: tuple[str, ...]
    """The kinds of the task's own waits. A child's waits are counted by the child's agent."""
    is_blocked: bool = False


@dataclass(slots=True)
class MetricsSnapshot:
    """The metrics of one agent, or of the broker, at the time of a scrape."""

    name: str
    meter: MetricCounters
    open_tasks: Counter[OpenTaskLabels] | None = None
    unknown_outcomes: int | None = None
    agents_up: dict[str, bool] = field(default_factory=dict)
