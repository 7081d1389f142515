"""Compares the client's history with the stored tasks and with the recorded side effects."""

import asyncio
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import NamedTuple

from bench.chaos.agents import REVIEW_SIGNAL_VALUES
from bench.chaos.client import ClientHistory, get_claim_dollars, is_valid_claim
from bench.chaos.cluster import AGENT_NAMES
from bench.chaos.fault_injector import KillEvent
from bench.model import BenchmarkError
from depute import Network
from depute.protocol.delegation import get_agent_name, get_task_info
from depute.protocol.models import TERMINAL_STATES, Task, TaskState

TasksById = dict[str, Task]


class KeyedEffect(NamedTuple):
    """One line of an effect's file. Lines with the same `key` are one effect, as they are at a payment provider."""

    claim_id: int
    value: int
    key: str


@dataclass(frozen=True)
class EffectLog:
    """The side effects that the agents appended to their files."""

    payments: Sequence[KeyedEffect] = ()
    """The value is the amount in euros."""
    receipts: Sequence[int] = ()
    """The claim id of each receipt."""
    reservations: Sequence[KeyedEffect] = ()
    releases: Sequence[KeyedEffect] = ()
    timers: Sequence[KeyedEffect] = ()
    """The value is the delay after the due time, in microseconds."""
    signals: Sequence[KeyedEffect] = ()

    @classmethod
    def from_directory(cls, directory: Path) -> EffectLog:
        def read_lines(name: str) -> list[str]:
            return (directory / name).read_text().splitlines() if (directory / name).exists() else []

        keyed_effects = {
            name: [
                KeyedEffect(int(claim_id), int(value), key) for claim_id, value, key in map(str.split, read_lines(name))
            ]
            for name in ("payments", "reservations", "releases", "timers", "signals")
        }
        return cls(receipts=[int(line) for line in read_lines("receipts")], **keyed_effects)


async def fetch_final_tasks(network: Network, timeout: float) -> TasksById:
    """Return the tasks of all agents, once all are terminal or `timeout` seconds have passed."""
    deadline, previous_tasks = time.monotonic() + timeout, None
    while True:
        tasks, errors = await network.tasks(limit=10**9)
        has_timed_out = time.monotonic() > deadline
        # Two listings must agree, because a task that terminates during pagination moves to an earlier page.
        is_final = tasks == previous_tasks and all(task.status.state in TERMINAL_STATES for task in tasks)
        if not errors and (has_timed_out or is_final):
            return {task.id: task for task in tasks}
        previous_tasks = tasks
        if has_timed_out:
            raise BenchmarkError(f"some agents did not list their tasks within --timeout={timeout:g}: {errors}")
        await asyncio.sleep(0.5)


def count_violations(history: ClientHistory, tasks: TasksById, effects: EffectLog) -> dict[str, int]:
    """Count the violations of each invariant. Every count is 0 in a correct run."""
    completed_ids = {history.claim_ids[task_id] for task_id in _find_completed_task_ids(history, tasks)}
    paid_amounts = {(payment.claim_id, payment.value) for payment in effects.payments}
    payments, reservations, releases, timers = map(
        _count_effects_by_claim, (effects.payments, effects.reservations, effects.releases, effects.timers)
    )
    receipts = Counter(effects.receipts)
    signals = Counter((signal.claim_id, signal.value) for signal in set(effects.signals))
    return {
        "acknowledged tasks lost": len(_find_lost_task_ids(history, tasks)),
        "tasks left open": sum(task.status.state not in TERMINAL_STATES for task in tasks.values()),
        "duplicate effects": sum(map(_count_repeats, (payments, receipts, reservations))),
        "completed claims with a missing effect": sum(
            (claim_id, 2 * get_claim_dollars(claim_id)) not in paid_amounts or claim_id not in receipts
            for claim_id in completed_ids
        ),
        "timers lost": len(reservations.keys() - timers.keys()),
        "timers fired early": sum(timer.value < 0 for timer in effects.timers),
        "timers fired twice": _count_repeats(timers),
        "signals lost": len(set(product(reservations, REVIEW_SIGNAL_VALUES)) - signals.keys()),
        "signals delivered twice": _count_repeats(signals),
        "compensations lost": len(reservations.keys() - completed_ids - releases.keys()),
        "compensations run twice or without cause": _count_repeats(releases) + len(completed_ids & releases.keys()),
    }


def _count_effects_by_claim(effects: Sequence[KeyedEffect]) -> Counter[int]:
    return Counter(claim_id for claim_id, _ in {(effect.claim_id, effect.key) for effect in effects})


def _count_repeats[K](counts: Counter[K]) -> int:
    return counts.total() - len(counts)


def compute_statistics(
    history: ClientHistory, tasks: TasksById, effects: EffectLog, kills: list[KillEvent]
) -> dict[str, int]:
    """Count the outcomes of the claims, and the tasks that the kills interrupted."""
    unknown_ids = {info.parent for task in tasks.values() if (info := get_task_info(task)).outcome_unknown}
    unknown_ids &= history.claim_ids.keys()  # the claim's own task also has the flag, and its parent is None
    completed_ids = _find_completed_task_ids(history, tasks)
    invalid_ids = {task_id for task_id, claim_id in history.claim_ids.items() if not is_valid_claim(claim_id)}
    invalid_ids = {task_id for task_id in invalid_ids & tasks.keys() if "is invalid" in tasks[task_id].status.text}
    open_counts = _count_open_tasks_per_kill(kills, tasks)
    return {
        "claims acknowledged": len(set(history.claim_ids.values())),
        "claims completed": len(completed_ids),
        "claims with outcome unknown": len(unknown_ids),
        "claims refused as invalid": len(invalid_ids),
        "claims with another outcome": len(history.claim_ids.keys() - completed_ids - unknown_ids - invalid_ids),
        "compensations": len(_count_effects_by_claim(effects.releases)),
        "tasks in all agents": len(tasks),
        "payment requests deduplicated by key": len(effects.payments) - len(set(effects.payments)),
        "kills": len(kills),
        "kills that interrupted tasks": sum(count > 0 for count in open_counts),
        "tasks interrupted by kills": sum(open_counts),
    }


def _find_completed_task_ids(history: ClientHistory, tasks: TasksById) -> set[str]:
    stored_ids = history.claim_ids.keys() & tasks.keys()
    return {task_id for task_id in stored_ids if tasks[task_id].status.state is TaskState.COMPLETED}


def _find_lost_task_ids(history: ClientHistory, tasks: TasksById) -> set[str]:
    """A task is lost if it is missing, was created again, or no longer has an acknowledged approval or outcome."""
    lost_ids = set(history.missing_task_ids)
    for snapshot in history.snapshots:
        stored, snapshot_info = tasks.get(snapshot.id), get_task_info(snapshot)
        # A resend with the same key derives the same task id, so only the creation time reveals a recreated task.
        if stored is None or get_task_info(stored).created != snapshot_info.created:
            lost_ids.add(snapshot.id)
        elif snapshot.status.state in TERMINAL_STATES:
            if stored.status.state is not snapshot.status.state:
                lost_ids.add(snapshot.id)
            child_ids = {step.task_id for step in snapshot_info.steps or () if step.task_id and step.state}
            lost_ids |= child_ids - tasks.keys()
    return lost_ids | {
        task_id
        for task_id in history.approved_task_ids
        if task_id not in tasks or not get_task_info(tasks[task_id]).approval
    }


def _count_open_tasks_per_kill(kills: list[KillEvent], tasks: TasksById) -> list[int]:
    """For each kill, count the target's tasks that were created before it and terminated after it.

    The broker and the database have no tasks, so the tasks of the claims agent are counted for them.
    """
    lifetimes = [
        (get_agent_name(task.id), get_task_info(task).created, task.status.timestamp) for task in tasks.values()
    ]
    return [
        sum(
            agent_name == (kill.target if kill.target in AGENT_NAMES else AGENT_NAMES[0])
            and created_at < kill.timestamp < ended_at
            for agent_name, created_at, ended_at in lifetimes
            if created_at and ended_at
        )
        for kill in kills
    ]
