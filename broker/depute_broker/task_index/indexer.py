"""Decides when each agent's changes are pulled: in the background with spare CPU time, and before every read."""

import asyncio
import time
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from depute.broker_api import LoadMeter
from depute.errors import DeputeError
from depute.protocol.task_search import Gap
from depute_broker.task_index.activity import ActivityTracker
from depute_broker.task_index.feeds import AgentFeeds
from depute_broker.task_index.follower import FeedFollower
from depute_broker.task_index.store import IndexStore

_REFRESH_TIMEOUT_SECONDS = 3.0
_MAX_AWAITED_BACKLOG = 5000
"""A read does not wait for more tasks than this, which would also take CPU time from a busy agent."""
_MAX_POLLED_AGENTS = 16
"""How many agents a read asks although no change is known, as one that another agent has just delegated to."""
_MAX_CONCURRENT_PULLS = 32
_POLL_INTERVAL_SECONDS = 60.0
_RETRY_INTERVAL_SECONDS = 10.0
_MIN_DUTY_CYCLE = 0.02
_MAX_PAUSE_SECONDS = 10.0


def _compute_pause(work_seconds: float, load: float) -> float:
    """Return the pause after `work_seconds` of indexing in a process that has the CPU utilization `load` without it."""
    duty_cycle = max(_MIN_DUTY_CYCLE, 0.8 - 1.3 * load)
    return min(work_seconds * (1 / duty_cycle - 1), _MAX_PAUSE_SECONDS)


@dataclass(slots=True)
class IndexStatus:
    """What the index can say about the agents, after a refresh."""

    gaps: dict[str, Gap] = field(default_factory=dict)
    unindexed_names: list[str] = field(default_factory=list)
    """The agents without a change feed, which must be asked directly."""
    obsolete_names: list[str] = field(default_factory=list)
    """The agents whose rows must be ignored."""


class Indexer:
    """Keeps `store` current with `feeds`. `is_shared` is true if other replicas may run the same agents."""

    def __init__(self, store: IndexStore, feeds: AgentFeeds, activity: ActivityTracker, *, is_shared: bool) -> None:
        self.store = store
        self._feeds, self._activity, self._is_shared = feeds, activity, is_shared
        self._followers: dict[str, FeedFollower] = {}
        self._local_revisions: dict[str, tuple[int, int]] = {}
        self._paused_until: dict[str, float] = {}
        self._load_meter = LoadMeter()
        self._semaphore = asyncio.Semaphore(_MAX_CONCURRENT_PULLS)
        self._refreshes: set[asyncio.Task[None]] = set()

    async def refresh_agents(self, caller_id: str, agent: str | None = None) -> IndexStatus:
        """Index the changes that were committed before this call, of all agents or of `agent`, as far as time allows.

        Raises:
            Unavailable: The index's database failed.
        """
        await self._activity.load_announcements()
        requested_at, cursors = time.monotonic(), await self.store.list_cursors()
        names = self._feeds.list_names()
        followers = [self._get_follower(name) for name in names if agent in (None, name)]
        changed = [item for item in followers if self._has_changes(item, cursors)]
        uncertain = [item for item in followers if item not in changed and self._may_have_changes(item)]
        uncertain.sort(key=lambda item: self._activity.get_active_until(item.name), reverse=True)
        # An agent that has just stopped or started is asked once, so that the result says which.
        toggled = [
            item for item in followers if self._is_up(item.name) == bool(item.error) and self._is_retry_due(item)
        ]
        pulled = {*changed, *uncertain[:_MAX_POLLED_AGENTS], *toggled}
        if pulled:
            refreshes = [self._start_refresh(self._catch_up(item, requested_at, caller_id)) for item in pulled]
            await asyncio.wait(refreshes, timeout=_REFRESH_TIMEOUT_SECONDS)
        status = IndexStatus(obsolete_names=[*cursors.keys() - names])
        for follower in followers:
            name = follower.name
            if follower.error:
                status.gaps[name] = Gap(kind="down", message=f"{name} is down. {follower.error}")
            elif not follower.has_feed:
                status.unindexed_names.append(name)
                status.obsolete_names += [name] * (name in cursors)
            elif follower in pulled and follower.synced_at < requested_at:
                backlog = f" by {follower.backlog:,} tasks" if follower.backlog > 0 else ""
                status.gaps[name] = Gap(kind="behind", message=f"The task index is behind {name}{backlog}.")
        return status

    async def pull_in_background(self) -> None:
        """Pull one batch after another from the agents with changes, until none is due."""
        while True:
            cursors = await self.store.list_cursors()
            due = [item for item in map(self._get_follower, self._feeds.list_names()) if self._is_due(item, cursors)]
            for follower in due:
                started_at = time.monotonic()
                with self._load_meter.exclude():
                    await self._pull_changes(follower, started_at)
                if follower.error:
                    continue
                work_seconds = time.monotonic() - started_at
                if not self._feeds.get_local_service(follower.name):
                    pause = _compute_pause(work_seconds, follower.agent_load)
                    self._paused_until[follower.name] = time.monotonic() + pause
                await asyncio.sleep(_compute_pause(work_seconds, self._load_meter.load))
            if not any(item.synced_at < item.attempted_at and not item.error for item in due):
                return

    async def list_removed_agents(self) -> list[str]:
        """Return the agents that have rows but no directory entry."""
        return [*(await self.store.list_cursors()).keys() - self._feeds.list_names()]

    async def purge_agent(self, name: str) -> None:
        """Delete the rows of agent `name`."""
        await self._get_follower(name).purge_rows()
        self._followers.pop(name, None)

    async def close(self) -> None:
        """Cancel the pulls that have outlasted their read."""
        for refresh in self._refreshes:
            refresh.cancel()
        await asyncio.gather(*self._refreshes, return_exceptions=True)

    def _get_follower(self, name: str) -> FeedFollower:
        if name not in self._followers:
            self._followers[name] = FeedFollower(name, self.store, partial(self._feeds.read_changes, name))
        return self._followers[name]

    def _get_local_revision(self, name: str) -> tuple[int, int] | None:
        service = self._feeds.get_local_service(name)
        return (id(service), service.engine.catalog.revision) if service else None

    def _is_up(self, name: str) -> bool:
        agent = self._feeds.registry.agents.get(name)
        return agent is not None and (agent.is_up or agent.registration.is_external or agent.registration.hosted)

    def _is_retry_due(self, follower: FeedFollower) -> bool:
        return not follower.error or time.monotonic() > follower.attempted_at + _RETRY_INTERVAL_SECONDS

    def _has_changes(self, follower: FeedFollower, cursors: dict[str, str]) -> bool:
        name = follower.name
        if follower.attempted_at <= self._activity.get_active_until(name):
            return True
        if follower.error or not follower.has_feed:
            return False
        is_behind = follower.synced_at < follower.attempted_at or follower.cursor != cursors.get(name, "")
        return is_behind or self._get_local_revision(name) not in (None, self._local_revisions.get(name))

    def _may_have_changes(self, follower: FeedFollower) -> bool:
        if follower.error or not follower.has_feed or self._feeds.is_stopped_proxy(follower.name):
            return False
        return self._is_shared or not self._feeds.get_local_service(follower.name)

    def _is_due(self, follower: FeedFollower, cursors: dict[str, str]) -> bool:
        name, now = follower.name, time.monotonic()
        if self._feeds.is_stopped_proxy(name) or not self._is_up(name) or now < self._paused_until.get(name, now):
            return False
        interval = _RETRY_INTERVAL_SECONDS if follower.error else _POLL_INTERVAL_SECONDS
        return now > follower.attempted_at + interval or (follower.has_feed and self._has_changes(follower, cursors))

    async def _pull_changes(self, follower: FeedFollower, requested_at: float) -> None:
        revision, started_at = self._get_local_revision(follower.name), time.monotonic()
        await follower.pull_changes(requested_at)
        if revision and follower.synced_at >= started_at:
            self._local_revisions[follower.name] = revision

    def _start_refresh(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._refreshes.add(refresh := asyncio.create_task(coroutine))
        refresh.add_done_callback(self._refreshes.discard)
        return refresh

    async def _catch_up(self, follower: FeedFollower, requested_at: float, caller_id: str) -> None:
        has_recent_tasks = False
        while time.monotonic() < requested_at + _REFRESH_TIMEOUT_SECONDS:
            async with self._semaphore:
                await self._pull_changes(follower, requested_at)
                if follower.error or follower.synced_at >= requested_at:
                    return
                if follower.backlog > 0 and not has_recent_tasks:
                    has_recent_tasks = True
                    with suppress(DeputeError):  # the read reports the agent as behind
                        await follower.pull_recent_tasks(caller_id)
            if follower.backlog > _MAX_AWAITED_BACKLOG:
                return
