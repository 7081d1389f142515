"""Bounds the memory that large requests, responses and open tasks hold. It depends on no transport.

A transport charges a message once it exceeds `SMALL_MESSAGE_BYTES`:

    with budgets.open_request(caller.id) as request:
        request.grow(estimate_parsed_bytes(chunk))  # for each chunk, as it arrives
        result = await dispatcher.dispatch(...)
    with budgets.responses.reserve(caller.id, len(body)):
        await send(body)
"""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from contextvars import ContextVar
from typing import Self

from depute.protocol.errors import AgentLost, Overloaded, ResponseShareExceeded, ShareExceeded
from depute.settings import Settings

SMALL_MESSAGE_BYTES = 64 * 1024
"""A message of up to this size is never charged, so approvals, answers and cancellations work under overload."""
SLOW_TRANSFER_SECONDS = 2.0
"""A transfer that has lasted this long may be revoked in favor of another caller."""
_BYTES_PER_VALUE = 16
_NON_VALUE_BYTES = bytes(set(range(256)) - set(b",[{"))

_current_request: ContextVar[RequestReservation | None] = ContextVar("current_request", default=None)
_current_reads: ContextVar[TaskReads | None] = ContextVar("current_reads", default=None)


def estimate_parsed_bytes(json_chunk: bytes) -> int:
    """Return the charge for a chunk of a request. Parsed, a small JSON value takes many times its length."""
    return len(json_chunk) + _BYTES_PER_VALUE * len(json_chunk.translate(None, _NON_VALUE_BYTES))


def get_current_request() -> RequestReservation | None:
    """Return the reservation of the request that the running code handles, or None if the request is small."""
    request = _current_request.get()
    return request if request and request.byte_count else None


def get_current_reads() -> TaskReads | None:
    """Return the account of the request that the running code handles, or None in background work."""
    reads = _current_reads.get()
    return reads if reads and reads.is_open else None


def build_unsent_response_error(cause: Overloaded) -> AgentLost:
    """Return the error for a response that does not fit. `cause` itself would say that nothing was run."""
    error_type = ResponseShareExceeded if cause.is_backpressure else AgentLost
    return error_type(f"The request was processed, but its response was not sent. {cause}")


class ByteBudget:
    """A number of bytes, of which one caller may hold half.

    Args:
        max_bytes: The total that all callers may hold.
        setting_name: The setting that error messages name.
    """

    def __init__(self, max_bytes: int, setting_name: str) -> None:
        self.max_bytes, self.max_caller_bytes = max_bytes, (max_bytes + 1) // 2
        self.held_bytes = 0
        self._setting = f"{setting_name}={max_bytes}"
        self._bytes_by_caller: Counter[str] = Counter()
        self._transfers: set[Reservation] = set()
        """The reservations that are waiting for their peer."""

    def reserve(self, caller_id: str, byte_count: int = 0) -> Reservation:
        """Return a reservation of `byte_count` bytes. Raises Overloaded if they do not fit."""
        (reservation := Reservation(self, caller_id)).grow(byte_count)
        return reservation

    def _check_fits(self, caller_id: str, byte_count: int) -> None:
        if (caller_bytes := self._bytes_by_caller[caller_id]) + byte_count > self.max_caller_bytes:
            raise ShareExceeded(
                f"The caller holds {caller_bytes} bytes of the server's memory, and may hold half of {self._setting}. "
                "Retry later."
            )
        if self.held_bytes + byte_count > self.max_bytes:
            self._revoke_slow_transfers(caller_id, self.held_bytes + byte_count - self.max_bytes)
        if self.held_bytes + byte_count > self.max_bytes:
            raise Overloaded(
                f"Callers hold {self.held_bytes} bytes of the server's memory ({self._setting}). Retry later."
            )

    def _revoke_slow_transfers(self, caller_id: str, missing_bytes: int) -> None:
        """Together, other callers' slow transfers keep only half of the budget. The largest are revoked first."""
        started_before = time.monotonic() - SLOW_TRANSFER_SECONDS
        slow = [item for item in self._transfers if item.created_at < started_before and item.caller_id != caller_id]
        slow.sort(key=lambda item: item.byte_count)
        slow_bytes = sum(item.byte_count for item in slow)
        while missing_bytes > 0 and slow_bytes > self.max_caller_bytes:
            victim = slow.pop()
            missing_bytes, slow_bytes = missing_bytes - victim.byte_count, slow_bytes - victim.byte_count
            victim._revoke_transfer()

    def _add_bytes(self, caller_id: str, change: int) -> None:
        self.held_bytes += change
        self._bytes_by_caller[caller_id] += change
        if not self._bytes_by_caller[caller_id]:
            del self._bytes_by_caller[caller_id]


class Reservation:
    """The bytes that one message or task holds. As a context manager, it releases them on exit."""

    def __init__(self, budget: ByteBudget, caller_id: str) -> None:
        self.caller_id, self.byte_count, self.created_at = caller_id, 0, time.monotonic()
        self._budget = budget
        self._holder_count = 1
        self._transfer: asyncio.Timeout | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def grow(self, byte_count: int) -> None:
        """Add `byte_count` bytes. Raises Overloaded if they do not fit.

        A reservation stops growing at one caller's share, so that a message of any allowed size fits on its own.
        """
        if byte_count := min(byte_count, self._budget.max_caller_bytes - self.byte_count):
            self._budget._check_fits(self.caller_id, byte_count)
            self._budget._add_bytes(self.caller_id, byte_count)
            self.byte_count += byte_count

    def add_holder(self) -> Self:
        """Keep the bytes until `release` has been called one more time."""
        self._holder_count += 1
        return self

    def release(self) -> None:
        """Return the bytes to the budget, unless they have another holder."""
        self._holder_count -= 1
        if self._holder_count <= 0:
            self._return_bytes()

    @asynccontextmanager
    async def wait_for_peer(self) -> AsyncIterator[None]:
        """Enclose a network read or write. Raises Overloaded, with the bytes released, if it is revoked as slow."""
        try:
            async with asyncio.timeout(None) as self._transfer:
                self._budget._transfers.add(self)
                yield
        except TimeoutError:
            if not (self._transfer and self._transfer.expired()):
                raise
        finally:
            is_revoked = self not in self._budget._transfers
            self._budget._transfers.discard(self)
        if is_revoked:
            raise Overloaded(
                f"The transfer has taken over {SLOW_TRANSFER_SECONDS:g} s, and other callers need its memory "
                f"({self._budget._setting}). Retry later."
            )

    def _revoke_transfer(self) -> None:
        assert self._transfer is not None
        self._budget._transfers.discard(self)
        self._return_bytes()
        self._transfer.reschedule(0)

    def _return_bytes(self) -> None:
        self._budget._add_bytes(self.caller_id, -self.byte_count)
        self.byte_count = 0


class RequestReservation(Reservation):
    """The bytes of a request. A task can outlast many requests, so its bytes move to a budget of their own."""

    def __init__(self, budgets: MemoryBudgets, caller_id: str) -> None:
        super().__init__(budgets.requests, caller_id)
        self._task_budget = budgets.open_tasks
        self._task_reservation: Reservation | None = None

    def reserve_task_bytes(self) -> Reservation:
        """Charge the budget of open tasks for this request, until it ends. Raises Overloaded if that does not fit."""
        if self._task_reservation is None:
            self._task_reservation = self._task_budget.reserve(self.caller_id, self.byte_count)
        return self._task_reservation

    def move_to_task_budget(self) -> None:
        """Leave the budget of requests, because from now on this one only waits. Raises as `reserve_task_bytes`."""
        self.reserve_task_bytes()
        self._return_bytes()

    def release(self) -> None:
        """Return the request's bytes to both budgets."""
        super().release()
        task_reservation, self._task_reservation = self._task_reservation, None
        if task_reservation:
            task_reservation.release()


class TaskReads:
    """The stored tasks that one request loads. The engine finds it in the context of the creating asyncio task.

    Args:
        get_caller_id: It is called only for a large task.
    """

    __slots__ = ("_budget", "_byte_counts", "_get_caller_id", "_reservation", "is_open")

    def __init__(self, budget: ByteBudget, get_caller_id: Callable[[], str]) -> None:
        self._budget, self._get_caller_id = budget, get_caller_id
        self._reservation: Reservation | None = None
        self._byte_counts: dict[str, int] = {}
        self.is_open = True
        _current_reads.set(self)

    def close(self) -> None:
        """Release the bytes, and charge nothing more. Call it once, at the end of the request."""
        self.is_open = False
        del self._get_caller_id  # a timer's copy of the context must not keep the request alive
        self.release()

    def charge_task(self, task_id: str, byte_count: int) -> None:
        """Reserve a task's stored size before it is loaded. Raises Overloaded if that does not fit."""
        # A request that loads a task again replaces its earlier copy.
        if (added_bytes := byte_count - self._byte_counts.get(task_id, 0)) > SMALL_MESSAGE_BYTES:
            self._reservation = self._reservation or self._budget.reserve(self._get_caller_id())
            self._reservation.grow(added_bytes)
            self._byte_counts[task_id] = byte_count

    def release(self) -> None:
        """Return the bytes to the budget, once the request needs the tasks no more."""
        if reservation := self._reservation:
            self._reservation, self._byte_counts = None, {}
            reservation.release()


class MemoryBudgets:
    """The budgets of one server. All its bindings, and all the agents that it hosts, share them."""

    def __init__(self, settings: Settings) -> None:
        self.requests = ByteBudget(settings.max_inflight_request_bytes, "max_inflight_request_bytes")
        self.responses = ByteBudget(settings.max_inflight_response_bytes, "max_inflight_response_bytes")
        self.open_tasks = ByteBudget(settings.max_open_task_bytes, "max_open_task_bytes")
        self.task_reads = ByteBudget(settings.max_inflight_response_bytes, "max_inflight_response_bytes")
        """It is separate from `responses`, so that a task that was loaded can also be sent."""

    def open_request(self, caller_id: str) -> RequestReservation:
        """Return an empty reservation. The engine finds it in the context of the calling asyncio task."""
        _current_request.set(request := RequestReservation(self, caller_id))
        return request
