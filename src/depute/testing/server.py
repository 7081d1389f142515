"""A broker and agents on the test's event loop, which can crash and start again on the same port."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, cast

from depute.agent import Agent
from depute.agent_modules import isolate_agent_modules
from depute.engine.service import TaskService
from depute.server.serving import Listener, serve_app
from depute.storage.interfaces import Storage, TaskStore
from depute.testing.clock import OffsetClock
from depute.testing.crash_points import CrashingTaskStore, CrashPoint
from depute_broker.network import create_network_app
from depute_cli.loading import load_agent_from_file, load_directory

Source = Agent | str | Path


class RestartableServer:
    """Serves `sources` with the `depute up` options `options`. Agent files are executed again at each start."""

    url: str

    def __init__(self, sources: Iterable[Source], options: dict[str, Any]) -> None:
        self.clock = OffsetClock(timedelta())
        self.crash_points: list[CrashPoint] = []
        self._sources, self._options = sources, options
        self._engines: list[TaskService] = []
        self._started: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._stop_requested = asyncio.Event()
        self._is_closing = False

    @asynccontextmanager
    async def run(self) -> AsyncIterator[None]:
        """Serve for the duration of the block. Raises the error of a failed start."""
        server_task = asyncio.create_task(self._serve_until_closed())
        try:
            await self.wait_until_started()
            yield
        finally:
            self._is_closing = True
            self._stop_requested.set()
            await server_task

    async def wait_until_started(self) -> None:
        """Return once the agents serve. Raises the error of a failed start."""
        await asyncio.shield(self._started)

    def crash(self) -> None:
        """Abandon every running function and unsaved event, as `kill -9` does, and begin a restart."""
        for engine in self._engines:
            engine.abandon_tasks()
        self._engines = []
        if not self._stop_requested.is_set():
            self._started = asyncio.get_running_loop().create_future()
            self._stop_requested.set()

    def is_stored(self, task_id: str) -> bool:
        """Whether the agents serve, and a read of the task `task_id` shows its current state."""
        return bool(self._engines) and not any(engine.has_unsaved_events(task_id) for engine in self._engines)

    async def advance_clock(self, time: datetime) -> None:
        """Jump to `time`, and start the schedules' ticks that are then due."""
        await self.wait_until_started()
        self.clock.advance_to(time)
        for engine in self._engines:
            await engine.scheduler.poll_job()

    async def _serve_until_closed(self) -> None:
        port = 0
        try:
            while not self._is_closing:
                self._stop_requested.clear()
                with isolate_agent_modules(), (listener := Listener("127.0.0.1", port)).socket:
                    self.url, port = listener.url, listener.port
                    await self._serve_once(listener)
        except Exception as error:
            if self._started.done():
                raise
            self._started.set_exception(error)

    async def _serve_once(self, listener: Listener) -> None:
        self.clock = OffsetClock(self.clock.offset)  # the alarms of the abandoned tasks must not fire
        agents = dict.fromkeys(agent for source in self._sources for agent in _load_agents(source))
        service_options = {"clock": self.clock, "wrap_storage": self._add_crash_points}
        app = create_network_app(agents, listener, service_options, **self._options)
        async with serve_app(app, listener) as service:
            await service.wait_until_ready()
            self._engines = [hosted.state.service.engine for hosted in app.state.service.hosted_apps.values()]
            self._started.set_result(None)
            await self._stop_requested.wait()

    def _add_crash_points(self, storage: Storage) -> Storage:
        return replace(storage, tasks=cast(TaskStore, CrashingTaskStore(storage.tasks, self.crash_points, self.crash)))


def _load_agents(source: Source) -> list[Agent]:
    if isinstance(source, Agent):
        return [source]
    return load_directory(Path(source)) if Path(source).is_dir() else [load_agent_from_file(str(source))]
