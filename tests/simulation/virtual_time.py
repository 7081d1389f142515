"""An event loop without I/O or threads, whose time jumps to the next timer."""

import asyncio
from datetime import UTC, datetime, timedelta

from depute.clock import Clock

_START = datetime(2030, 1, 1, tzinfo=UTC)
_ITERATION_SECONDS = 1e-5
_THREAD_HANDOFF_SECONDS = 2e-4


class VirtualTimeLoop(asyncio.BaseEventLoop):
    def __init__(self, start_seconds):
        super().__init__()
        self._seconds = start_seconds
        self._selector = self

    def time(self):
        self._seconds += 1e-8  # timers with equal delays expire in creation order, as with a real clock
        return self._seconds

    def select(self, timeout):
        if timeout is None:
            raise RuntimeError("deadlock: the event loop has no ready callback and no timer")
        self._seconds += timeout + _ITERATION_SECONDS
        return ()

    def run_in_executor(self, executor, function, *args):
        def call_function():
            try:
                future.set_result(function(*args))
            except Exception as error:
                future.set_exception(error)

        future = self.create_future()
        self.call_later(_THREAD_HANDOFF_SECONDS, call_function)
        return future

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        pass


class VirtualClock(Clock):
    def now(self):
        return _START + timedelta(seconds=asyncio.get_running_loop().time())


class VirtualThreadPool:
    """Replaces a `DaemonThreadPool`. Virtual time would run on while a real thread waits for a core."""

    def submit(self, caller_id, function):
        return asyncio.get_running_loop().run_in_executor(None, function)

    def shutdown(self):
        pass
