"""Threads for synchronous functions, shared fairly between callers."""

import asyncio
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, NoReturn

_SHARE_FACTOR = 3


class FairScheduler:
    """Grants `capacity` slots. It is not thread-safe.

    A caller may hold up to three times the number of free slots. One caller therefore gets three quarters of them, a
    second three quarters of the rest, and so on, without the scheduler knowing how many callers there are.
    """

    def __init__(self, capacity: int) -> None:
        self._free_count = capacity
        self._held_counts: Counter[str] = Counter()
        self._queues: dict[str, OrderedDict[Callable[[], None], None]] = {}

    def request_slot(self, caller_id: str, on_granted: Callable[[], None]) -> None:
        """Call `on_granted` once `caller_id` has a slot, which may be at once."""
        if caller_id not in self._queues and self._is_within_share(caller_id):
            self._grant_slot(caller_id, on_granted)
        else:
            self._queues.setdefault(caller_id, OrderedDict())[on_granted] = None

    def withdraw_request(self, caller_id: str, on_granted: Callable[[], None]) -> None:
        """Remove a request that has not been granted."""
        del self._queues[caller_id][on_granted]
        if not self._queues[caller_id]:
            del self._queues[caller_id]

    def release_slot(self, caller_id: str) -> None:
        """Free a slot of `caller_id`. The waiting caller who holds the fewest is served first."""
        self._free_count += 1
        self._held_counts[caller_id] -= 1
        if not self._held_counts[caller_id]:
            del self._held_counts[caller_id]
        while self._queues and self._is_within_share(next_id := min(self._queues, key=self._held_counts.__getitem__)):
            self.withdraw_request(next_id, on_granted := next(iter(self._queues[next_id])))
            self._grant_slot(next_id, on_granted)

    def clear_requests(self) -> None:
        """Remove all requests that have not been granted."""
        self._queues.clear()

    def _is_within_share(self, caller_id: str) -> bool:
        return self._held_counts.get(caller_id, 0) < _SHARE_FACTOR * self._free_count

    def _grant_slot(self, caller_id: str, on_granted: Callable[[], None]) -> None:
        self._free_count -= 1
        self._held_counts[caller_id] += 1
        on_granted()


class FairPermit:
    """One request for a slot of `scheduler`, on the event loop."""

    __slots__ = ("_caller_id", "_scheduler", "_waiter", "is_granted")

    def __init__(self, scheduler: FairScheduler, caller_id: str) -> None:
        self.is_granted = False
        self._scheduler: FairScheduler | None = scheduler
        self._caller_id = caller_id
        self._waiter: asyncio.Future[None] | None = None
        scheduler.request_slot(caller_id, self._handle_granted)

    async def wait_until_granted(self) -> None:
        """Wait for the slot. Call `release` afterward, also if the wait was canceled."""
        if not self.is_granted:
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter

    def release(self) -> None:
        """Free the slot, or withdraw the request. Further calls do nothing."""
        scheduler, self._scheduler = self._scheduler, None
        if scheduler and self.is_granted:
            scheduler.release_slot(self._caller_id)
        elif scheduler:
            scheduler.withdraw_request(self._caller_id, self._handle_granted)

    def _handle_granted(self) -> None:
        self.is_granted = True
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


class _ThreadState(threading.local):
    release_slot: Callable[[], None] | None = None


_current_thread = _ThreadState()
type _Inbox = SimpleQueue[tuple[str, Callable[[], None]] | None]


def block_current_thread() -> NoReturn:
    """Block the calling thread for the life of the process, and stop counting it against its pool's `max_threads`."""
    if _current_thread.release_slot:
        _current_thread.release_slot()
    while True:
        threading.Event().wait()


class DaemonThreadPool:
    """A thread pool that does not delay the exit of the process, as `ThreadPoolExecutor` does by joining its threads.

    Args:
        max_threads: How many calls run at once. The calls beyond a caller's share are queued.
        name: The name of the threads.
    """

    def __init__(self, max_threads: int, name: str) -> None:
        self._name = name
        self._lock = threading.Lock()
        self._scheduler = FairScheduler(max_threads)
        self._idle_inboxes: list[_Inbox] = []
        self._is_shut_down = False

    def submit[T](self, caller_id: str, function: Callable[[], T]) -> Future[T]:
        """Queue `function()` for a daemon thread in the share of `caller_id`, and return the future of its result."""
        future: Future[T] = Future()
        with self._lock:
            self._scheduler.request_slot(caller_id, partial(self._start_call, caller_id, future, function))
        return future

    def shutdown(self) -> None:
        """Drop the queued calls, and let each thread end after its current call. It never waits."""
        with self._lock:
            self._is_shut_down = True
            self._scheduler.clear_requests()
            while self._idle_inboxes:
                self._idle_inboxes.pop().put(None)

    def _start_call(self, caller_id: str, future: Future[Any], function: Callable[[], Any]) -> None:
        if not self._idle_inboxes:
            inbox: _Inbox = SimpleQueue()
            try:
                threading.Thread(target=self._run_worker, args=[inbox], name=self._name, daemon=True).start()
            except RuntimeError as error:  # the operating system's limit, such as a container's `pids.max`
                if future.set_running_or_notify_cancel():
                    future.set_exception(error)
                self._scheduler.release_slot(caller_id)
                return
            self._idle_inboxes.append(inbox)
        self._idle_inboxes.pop().put((caller_id, partial(_run_call, future, function)))

    def _run_worker(self, inbox: _Inbox) -> None:
        def release_slot() -> None:
            with self._lock:
                self._scheduler.release_slot(caller_id)

        _current_thread.release_slot = release_slot
        while item := inbox.get():
            caller_id, call = item
            call()
            del call, item  # an idle thread must not keep the last arguments and result alive
            with self._lock:
                if self._is_shut_down:
                    return
                self._idle_inboxes.append(inbox)
                self._scheduler.release_slot(caller_id)


def _run_call(future: Future[Any], function: Callable[[], Any]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)
