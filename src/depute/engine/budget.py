"""The limits of a delegation tree: its depth, loops in it, and the number of its delegations."""

import asyncio
from collections.abc import Callable
from functools import partial

from depute.engine.log.events import TaskHeader
from depute.engine.log.reducer import TaskProjection
from depute.engine.replay.branches import BranchGroup
from depute.engine.resources import AgentResources
from depute.protocol.delegation import BudgetGrant, BudgetGrantRequest
from depute.protocol.errors import LimitReached, TaskNotFound
from depute.retry import Backoff, call_with_retry
from depute.settings import Settings

_MAX_INITIAL_GRANT = 8
"""What a new child is granted without a request, so that most children never need to make one."""


def _format_chain(header: TaskHeader) -> str:
    return " -> ".join([*(link.skill for link in header.chain or ()), header.skill or "?"])


def check_ancestry(header: TaskHeader, settings: Settings) -> None:
    """Raise LimitReached if the task repeats an ancestor's call, or is too deep in its tree."""
    chain = header.chain or []
    if any((link.skill, link.digest) == (header.skill, header.fingerprint) for link in chain):
        raise LimitReached(
            f"A loop was stopped: {header.skill} was called with the arguments of its own ancestor, "
            f"in {_format_chain(header)}."
        )
    if len(chain) > settings.max_depth:
        raise LimitReached(
            f"The limit of {settings.max_depth} delegations in depth (max_depth) was reached "
            f"in {_format_chain(header)}."
        )


class DelegationBudget:
    """The root task holds the tree's budget. A child requests a grant from its parent, and returns the rest at its end.

    Grants are stored as totals, so a request that a retry or a replay repeats is not granted twice.
    """

    def __init__(
        self,
        resources: AgentResources,
        header: TaskHeader,
        projection: TaskProjection,
        append: Callable[[BudgetGrant], None],
    ) -> None:
        self._resources = resources
        self._header = header
        self._projection = projection
        self._append = append
        skill = resources.get_skill(header.skill)
        self._limit = resources.settings.resolve_max_delegations(skill.max_delegations if skill else None)
        self._call_count = sum(entry.step.effect is not None for entry in projection.journal.values())
        self._granted_count = sum(projection.grants.values())
        self._initial_grants: dict[str, int] = {}
        self._held_count = min(header.budget or 0, self._limit) if header.chain else self._limit
        self._lock = asyncio.Lock()
        self._waiting_count = 0
        self.planned_count = 0
        """The items of running maps that have not started. No child gets their budget as its first grant."""

    @property
    def limit(self) -> int:
        """The maximum number of delegations in this task's subtree."""
        return self._limit

    @property
    def spent_count(self) -> int:
        """The number of this task's own delegations, plus the budget granted to its children."""
        return self._call_count + self._granted_count

    def check_capacity(self, count: int) -> None:
        """Raise LimitReached if `count` more delegations would exceed the task's own limit."""
        if self._call_count + count > self._limit:
            raise self._build_limit_error(self._limit, f" A map has {count} items.")

    def replace_limit(self, count: int) -> None:
        """Allow `count` more delegations, whatever the tree has left. It is for the compensations of a stopped task."""
        self._held_count = self._limit = self.spent_count + count

    async def spend_one(self, branches: BranchGroup) -> None:
        """Account for one delegation. Raises LimitReached if the tree has none left."""
        self._waiting_count += 1
        try:
            await branches.wait_until_idle()  # the other branches of a fan-out arrive, and one grant covers them all
            async with self._lock:
                await self._ensure_available(1, self._waiting_count)
                self._call_count += 1
        finally:
            self._waiting_count -= 1

    def grant_initial(self, child_id: str) -> int:
        """Give a new child its first grant. These use at most a quarter, since siblings cannot use an unspent one."""
        free_count = self._held_count - self.spent_count - self._waiting_count - self.planned_count
        unreserved_count = self._held_count // 4 - sum(self._initial_grants.values())
        if count := max(0, min(_MAX_INITIAL_GRANT, free_count // 4, unreserved_count)):
            self._initial_grants[child_id] = count
            self._record_grant(child_id, count)
        return count

    def reclaim_grant(self, child_id: str, spent_count: int) -> None:
        """Reduce the grant of the ended task `child_id` to the `spent_count` delegations that it used."""
        self._initial_grants.pop(child_id, None)
        if spent_count < self._projection.grants.get(child_id, 0):
            self._record_grant(child_id, max(spent_count, 0))

    async def extend_grant(self, request: BudgetGrantRequest) -> None:
        """Increase a child's grant to at least `request.min_total`. Raises TaskNotFound if the child is not open."""
        child_id = request.task_id
        # Open entries are near the end of the journal, which a map makes long.
        if not any(entry.open_child_id == child_id for entry in reversed(self._projection.journal.values())):
            raise TaskNotFound(f"There is no task {self._header.id}.")
        async with self._lock:
            granted = self._projection.grants.get(child_id, 0)
            if request.min_total > granted:
                await self._ensure_available(request.min_total - granted, request.max_total - granted)
                free_count = self._held_count - self.spent_count
                self._record_grant(child_id, max(request.min_total, min(request.max_total, granted + free_count)))

    async def _ensure_available(self, min_count: int, max_count: int) -> None:
        """Hold at least `min_count` unspent delegations, requesting up to `max_count` from the parent."""
        header = self._header
        while self._held_count < (required := self.spent_count + min_count):
            if required > self._limit or not header.chain:
                raise self._build_limit_error(self._limit)
            desired = min(max(self.spent_count + max_count, required), self._limit)
            request = BudgetGrantRequest(task_id=header.id, min_total=required, max_total=desired)
            if (grant := await self._wait_for_grant(header.chain[-1].task_id, request)).total < required:
                default = self._resources.settings.max_delegations
                raise self._build_limit_error(min(link.max_delegations or default for link in header.chain))
            self._held_count = min(grant.total, self._limit)

    async def _wait_for_grant(self, parent_id: str, request: BudgetGrantRequest) -> BudgetGrant:
        """A pure parent sends a call before it is durable. After a crash, it knows the child only once it runs again.

        A failure now would be the result that this run reads, so the child waits until its deadline or cancellation.
        """
        request_grant, backoff = partial(self._request_grant, parent_id, request), Backoff()
        while True:
            try:
                return await call_with_retry(request_grant, self._resources.settings.patience)
            except TaskNotFound:
                if self._header.policy.has_effect:  # its parent has journaled the call
                    raise
            await backoff.wait()

    async def _request_grant(self, parent_id: str, request: BudgetGrantRequest) -> BudgetGrant:
        return await (await self._resources.directory.find_task_owner(parent_id)).request_budget_grant(
            parent_id, request
        )

    def _build_limit_error(self, limit: int, detail: str = "") -> LimitReached:
        chain = _format_chain(self._header)
        return LimitReached(
            f"The limit of {limit} delegations in one tree (max_delegations) was reached in {chain}.{detail}"
        )

    def _record_grant(self, child_id: str, total: int) -> None:
        self._granted_count += total - self._projection.grants.get(child_id, 0)
        self._append(BudgetGrant(task_id=child_id, total=total))
