"""Exposes metrics snapshots in the Prometheus format. Requires the extra `metrics`."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate

from prometheus_client import REGISTRY, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import CollectorRegistry

from depute.protocol.models import TaskState
from depute.telemetry.metrics import DURATION_BUCKETS, MetricsSnapshot

_BUCKET_BOUNDS = [*map(str, DURATION_BUCKETS), "+Inf"]


class FamilyRegistry(CollectorRegistry):
    """A registry whose metric families come from `get_families`, at each scrape."""

    def __init__(self, get_families: Callable[[], Iterable[Metric]]) -> None:
        super().__init__()
        self._get_families = get_families

    def collect(self) -> Iterable[Metric]:
        """Return the current metric families."""
        return self._get_families()


def iter_metric_families(snapshots: list[MetricsSnapshot]) -> Iterator[Metric]:
    """Yield Depute's metrics, then those of the default registry: the process's and any that skills define."""
    yield from _build_ended_task_metrics(snapshots)
    yield from _build_open_task_metrics(snapshots)
    yield from _build_server_metrics(snapshots)
    yield from REGISTRY.collect()


def _strip_agent_name(full_name: str | None) -> str:
    return (full_name or "").partition(".")[2]


def _build_ended_task_metrics(snapshots: list[MetricsSnapshot]) -> list[Metric]:
    tasks = CounterMetricFamily("depute_tasks", "Tasks that have ended.", labels=["agent", "skill", "state"])
    seconds = HistogramMetricFamily(
        "depute_task_duration_seconds", "The working time of tasks that have ended.", labels=["agent", "skill"]
    )
    for snapshot in snapshots:
        for skill, counts in list(snapshot.meter.skills.items()):
            labels = [snapshot.name, _strip_agent_name(skill)]
            for state, count in counts.counts_by_state.items():
                tasks.add_metric([*labels, state.name.lower()], count)
            seconds.add_metric(
                labels, list(zip(_BUCKET_BOUNDS, accumulate(counts.buckets), strict=True)), counts.total_seconds
            )
    return [tasks, seconds]


def _build_open_task_metrics(snapshots: list[MetricsSnapshot]) -> list[Metric]:
    tasks = GaugeMetricFamily("depute_open_tasks", "Tasks that have not ended.", labels=["agent", "skill", "state"])
    waits = GaugeMetricFamily("depute_waits", "Approvals and questions that await a person.", labels=["agent", "kind"])
    blocked = GaugeMetricFamily("depute_blocked_tasks", "Open tasks that the code no longer fits.", labels=["agent"])
    for snapshot in snapshots:
        if snapshot.open_tasks is not None:
            blocked.add_metric(
                [snapshot.name], sum(count for task, count in snapshot.open_tasks.items() if task.is_blocked)
            )
            states: Counter[tuple[str | None, TaskState]] = Counter()
            kinds = Counter(approval=0, question=0)
            for task, count in snapshot.open_tasks.items():
                states[task.skill, task.state] += count
                for kind in task.waits:
                    kinds[kind] += count
            for (skill, state), count in states.items():
                tasks.add_metric([snapshot.name, _strip_agent_name(skill), state.name.lower()], count)
            for kind, count in kinds.items():
                waits.add_metric([snapshot.name, kind], count)
    return [tasks, waits, blocked]


def _build_server_metrics(snapshots: list[MetricsSnapshot]) -> list[Metric]:
    unknown = GaugeMetricFamily("depute_unknown_outcomes", "Unknown outcomes not yet cleared.", labels=["agent"])
    rejections = CounterMetricFamily("depute_refusals", "Requests answered with an error.", labels=["agent", "reason"])
    up = GaugeMetricFamily("depute_agent_up", "Whether the broker lists the agent as up.", labels=["agent"])
    for snapshot in snapshots:
        if snapshot.unknown_outcomes is not None:
            unknown.add_metric([snapshot.name], snapshot.unknown_outcomes)
        for reason, count in list(snapshot.meter.rejections.items()):
            rejections.add_metric([snapshot.name, reason.lower()], count)
        for name, is_up in snapshot.agents_up.items():
            up.add_metric([name], is_up)
    return [unknown, rejections, up]
