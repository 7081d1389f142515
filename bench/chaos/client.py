"""The client of a chaos run: submits claims, sends their signals and approvals, and records every acknowledgement."""

import asyncio
import random
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from bench.chaos.agents import REVIEW_SIGNAL_VALUES
from depute import Network
from depute.client.handle import Handle
from depute.protocol.errors import TaskNotFound, UnsupportedOperation
from depute.protocol.models import TERMINAL_STATES, Task, generate_id
from depute.remote.errors import TaskError
from depute.retry import TRANSIENT_ERRORS, Backoff


@dataclass
class ClientHistory:
    """The responses that the client received from the network."""

    claim_ids: dict[str, int] = field(default_factory=dict)
    """The claim id for each acknowledged task id."""
    snapshots: list[Task] = field(default_factory=list)
    """Each task as its send returned it, and in its terminal state."""
    approved_task_ids: set[str] = field(default_factory=set)
    missing_task_ids: set[str] = field(default_factory=set)
    """Acknowledged tasks for which a later request raised TaskNotFound."""


def get_claim_dollars(claim_id: int) -> int:
    return 100 + claim_id


def is_valid_claim(claim_id: int) -> bool:
    """Every fifth claim fails after its review, so that its compensation runs."""
    return claim_id % 5 != 4


class ClaimClient:
    """Resends a claim after a transient error, as a restarted client would. `dedup` reuses its idempotency key."""

    def __init__(self, network: Network, *, dedup: bool) -> None:
        self.history = ClientHistory()
        self._network = network
        self._dedup = dedup

    async def submit_claim(self, claim_id: int) -> None:
        """Send the claim, and return once all tasks that were acknowledged for it are terminal or missing."""
        handles: dict[str, Handle[Any]] = {}
        arguments = {"claim_id": claim_id, "dollars": get_claim_dollars(claim_id), "is_valid": is_valid_claim(claim_id)}
        backoff = Backoff()
        while True:
            with suppress(*TRANSIENT_ERRORS):
                key = f"claim-{claim_id}" if self._dedup else generate_id()
                handle = await self._network.start("claims.process_claim", arguments, key=key)
                handles[handle.id], self.history.claim_ids[handle.id] = handle, claim_id
                self.history.snapshots.append(handle.task.model_copy(deep=True))
                backoff.reset()
                for handle in handles.values():
                    await self._approve_until_terminal(handle)
                return
            await backoff.wait()

    async def _approve_until_terminal(self, handle: Handle[Any]) -> None:
        try:
            await _send_review_signals(handle)
            while handle.task.status.state not in TERMINAL_STATES:
                for wait in handle.waits:
                    await handle.approve(wait)
                    self.history.approved_task_ids.add(wait.task_id)
                with suppress(TaskError):
                    await handle.wait()
            self.history.snapshots.append(handle.task)
        except TaskNotFound:
            self.history.missing_task_ids.add(handle.id)


async def _send_review_signals(handle: Handle[Any]) -> None:
    """Send each signal twice: the first before the task waits for it, and the others at about the time that it does."""
    with suppress(UnsupportedOperation):  # the task has ended, which the audit accounts for
        for value in REVIEW_SIGNAL_VALUES:
            await asyncio.sleep(value * random.Random(handle.id).uniform(0, 2))
            for _ in range(2):
                await handle.send_signal("review", value, key=str(value))
