"""Runs a broker and agents in the test's own process."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

from anyio.from_thread import BlockingPortal, start_blocking_portal

from depute.auth.data_directory import BROKER_NAME
from depute.auth.issuer import Issuer
from depute.client.handle import Handle
from depute.client.network import Arguments, Network
from depute.client.person import Person
from depute.client.sync import BlockingNetwork, SyncNetwork
from depute.planning.delegator import Answer
from depute.planning.tool_calls import Observation, ToolCall
from depute.protocol.directory import Match
from depute.remote.errors import NeedsPerson
from depute.server.issuer_keys import LOCAL_USER
from depute.testing.crash_points import CrashPoint
from depute.testing.script import Script, to_names
from depute.testing.server import RestartableServer, Source
from depute.testing.time_skipping import IdleHandler, TimeSkipper
from depute.times import validate_duration
from depute_cli.loading import export_data_directory


class _TimeSkippingHandle[T](Handle[T]):
    """A `Handle` whose `wait` skips the time in which the task only sleeps."""

    def __init__(self, skipper: TimeSkipper, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._skipper = skipper
        self.handle_idle: IdleHandler | None = None

    async def wait(self, *, for_people: bool = False, timeout: float | None = None) -> T:
        waiting = asyncio.create_task(super().wait(for_people=for_people, timeout=timeout))
        skipping = asyncio.create_task(self._skipper.skip_while_awaited(self, self.handle_idle))
        try:
            await asyncio.wait([waiting, skipping], return_when=asyncio.FIRST_COMPLETED)
            if skipping.done():
                skipping.result()
            return waiting.result()
        finally:
            waiting.cancel()
            skipping.cancel()
            await asyncio.wait([waiting, skipping])

    def _create_handle(self, *arguments: Any) -> Handle[T]:
        return _TimeSkippingHandle(self._skipper, *arguments)


class ScriptedNetwork(Network):
    """A `Network` on which every approval or question is either scripted or fails the test.

    While the test waits for a result, the agents' clock skips the time in which the task only sleeps.
    """

    def __init__(self, server: RestartableServer, token: str, data: Path) -> None:
        super().__init__(server.url, token=token)
        self.data = data
        """The data directory, which the agents see as `DEPUTE_DATA`."""
        self._server = server
        self._skipper = TimeSkipper(self, server)

    def connect_as(self, name: str, *, scopes: Iterable[str] = (), approver: bool = False) -> Network:
        """Return a client for `async with` that acts as the person `name`, with `scopes` and the `approver` role."""
        token = Issuer(self.data / BROKER_NAME).issue_token(name, approver=approver, scopes=scopes)
        return Network(self._server.url, token=token)

    async def call(
        self,
        skill: str | Match,
        arguments: Arguments = None,
        *,
        approve: str | Iterable[str] = (),
        deny: str | Iterable[str] = (),
        answers: Mapping[str, Any] = {},
        signals: Mapping[str, Any] = {},
        restart_during: str | Iterable[str] = (),
        restart_after: str | Iterable[str] = (),
        timeout: float | None = 60,
        **options: Any,
    ) -> Any:
        """Call a skill and return its result. The script applies to every wait in the task tree.

        Args:
            skill: The name of the skill, as `agent.skill`, or a `Match`.
            arguments: The skill's arguments.
            approve: The skills whose calls are approved: one name or several.
            deny: The skills whose calls are denied.
            answers: Maps a substring of a question to its answer. The longest matching substring is used.
            signals: Maps a signal's name to the value that is sent, once, to each task that waits for it.
            restart_during: Runtime calls that have done their work when the network crashes, once for each, before
                their result is stored. Name a step's function, a delegated skill, a signal, or `sleep`.
            restart_after: As `restart_during`, but the result is stored first.
            timeout: The maximum real time to wait, in seconds, or None for no limit.
            **options: The options of `Network.start`.

        Raises:
            AssertionError: A wait is not scripted, an entry of the script is unused, or `timeout` expired.
            TaskError: The task did not complete successfully.
        """
        script = Script(approve=approve, deny=deny, answers=answers, signals=signals)
        with self._arm_crash_points(restart_during, restart_after):
            handle = await self.start(skill, arguments, **options)
            assert isinstance(handle, _TimeSkippingHandle)
            handle.handle_idle = partial(script.send_signals, self)
            try:
                async with asyncio.timeout(timeout):
                    result = await _wait_with_script(handle, script)
            except TimeoutError:
                await handle.cancel()
                raise AssertionError(
                    f"{skill} did not end within {timeout} seconds. Pass a longer `timeout=`."
                ) from None
        script.assert_used()
        return result

    def now(self) -> datetime:
        """Return the time of the agents' clock, which is ahead of the system's by the time that was skipped."""
        return self._server.clock.now()

    async def advance_time(self, duration: float | timedelta) -> None:
        """Move the agents' clock forward, and return once every timer and schedule in between has had its effect.

        Args:
            duration: Seconds or a `timedelta`. With 0, it only waits until every open task waits.

        Raises:
            AssertionError: A task kept working for 30 seconds.
        """
        await self._skipper.wait_until_idle()  # a timer that is about to start counts from the current time
        await self._skipper.advance_to(self.now() + validate_duration("duration", duration))

    async def restart(self) -> None:
        """Crash the broker and the agents as `kill -9` does, and start them again. Handles remain valid."""
        await self._server.wait_until_started()
        self._server.crash()
        await self._server.wait_until_started()

    async def ask(self, request: str, *, person: Person | None = None, **options: Any) -> Answer:
        """Run `Network.ask`. `person` defaults to an empty `Script`, so any wait raises AssertionError."""
        return await super().ask(request, person=person or Script(), **options)

    async def observe(self, call: ToolCall, *, person: Person | None = None, **options: Any) -> Observation:
        """Run `Network.observe`. `person` defaults to an empty `Script`, so any wait raises AssertionError."""
        return await super().observe(call, person=person or Script(), **options)

    def _create_handle(self, *arguments: Any) -> Handle[Any]:
        return _TimeSkippingHandle(self._skipper, *arguments)

    @contextmanager
    def _arm_crash_points(self, during: str | Iterable[str], after: str | Iterable[str]) -> Iterator[None]:
        points = [CrashPoint(name, is_committed=False) for name in to_names(during)]
        points += [CrashPoint(name, is_committed=True) for name in to_names(after)]
        armed = self._server.crash_points
        armed += points
        try:
            yield
        finally:
            unreached_names = [point.name for point in points if point in armed]
            armed[:] = [point for point in armed if point not in points]
        if unreached_names:
            raise AssertionError(
                f"No restart took place at {', '.join(map(repr, unreached_names))}: no such call ended."
            )


async def _wait_with_script(handle: Handle[Any], script: Script) -> Any:
    while True:
        try:
            return await handle.wait()
        except NeedsPerson:
            await script.attend(handle)
        except AssertionError:
            await handle.cancel()
            raise


class SyncScriptedNetwork(BlockingNetwork):
    """A blocking `ScriptedNetwork`. It runs the methods of `network` on the event loop of `portal`."""

    def __init__(self, network: ScriptedNetwork, portal: BlockingPortal) -> None:
        super().__init__(network, portal)
        self.data = network.data
        self._scripted_network = network

    def connect_as(self, name: str, *, scopes: Iterable[str] = (), approver: bool = False) -> SyncNetwork:
        """Return a client for `with`. See `ScriptedNetwork.connect_as`."""
        token = Issuer(self.data / BROKER_NAME).issue_token(name, approver=approver, scopes=scopes)
        return SyncNetwork(self._scripted_network._server.url, token=token)

    def call(
        self,
        skill: str | Match,
        arguments: Arguments = None,
        *,
        approve: str | Iterable[str] = (),
        deny: str | Iterable[str] = (),
        answers: Mapping[str, Any] = {},
        timeout: float | None = 60,
        **options: Any,
    ) -> Any:
        """See `ScriptedNetwork.call`."""
        return super().call(skill, arguments, approve=approve, deny=deny, answers=answers, timeout=timeout, **options)

    def now(self) -> datetime:
        """See `ScriptedNetwork.now`."""
        return self._scripted_network.now()

    def advance_time(self, duration: float | timedelta) -> None:
        """See `ScriptedNetwork.advance_time`."""
        self._call_async(self._scripted_network.advance_time, duration)

    def restart(self) -> None:
        """See `ScriptedNetwork.restart`."""
        self._call_async(self._scripted_network.restart)


class running:
    """A context manager that serves agents and a broker on a free loopback port, and yields their network.

    With `async with`, they run on the test's event loop and the network is a `ScriptedNetwork`. With `with`, they run
    in a thread and it is a `SyncScriptedNetwork`. The data directory is temporary, and the developer's `DEPUTE_*`
    variables are hidden inside the block.

    Args:
        *agents: `Agent` objects, agent files, or directories of agent files. Files are executed again for each block.
        scopes: The scopes of the test's token, which is an approver's.
        **options: Any option of `depute up`, such as `model`, `max_depth` or `data`.

    Raises:
        DeputeError: On entry, an agent cannot be loaded or an option is invalid.
    """

    def __init__(self, *agents: Source, scopes: Iterable[str] = (), **options: Any) -> None:
        self._serve_network = partial(_serve_network, agents, scopes, options)

    async def __aenter__(self) -> ScriptedNetwork:
        self._async_exit_stack = AsyncExitStack()
        return await self._async_exit_stack.enter_async_context(self._serve_network())

    async def __aexit__(self, *_: object) -> None:
        await self._async_exit_stack.aclose()

    def __enter__(self) -> SyncScriptedNetwork:
        with ExitStack() as stack:
            portal = stack.enter_context(start_blocking_portal())
            stack.callback(portal.call, portal.stop, True)  # an interrupted call would otherwise block the exit
            network = stack.enter_context(portal.wrap_async_context_manager(self._serve_network()))
            self._exit_stack = stack.pop_all()
        return SyncScriptedNetwork(network, portal)

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()


@asynccontextmanager
async def _serve_network(
    sources: Iterable[Source], scopes: Iterable[str], options: dict[str, Any]
) -> AsyncIterator[ScriptedNetwork]:
    # The developer's own settings may name a real broker, database or model.
    environment = {name: value for name, value in os.environ.items() if not name.upper().startswith("DEPUTE_")}
    with (
        TemporaryDirectory(prefix="depute-test-") as temporary_directory,
        patch.dict(os.environ, environment, clear=True),
    ):
        data = Path(options.get("data", temporary_directory))
        export_data_directory(data)
        async with (server := RestartableServer(sources, options | {"data": data})).run():
            token = Issuer(data / BROKER_NAME).issue_token(LOCAL_USER, approver=True, scopes=list(scopes))
            async with ScriptedNetwork(server, token, data) as network:
                yield network
