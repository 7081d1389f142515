"""The public `Runtime`: the journaled calls that a running skill can make."""

import copy
import uuid
from collections.abc import Awaitable, Callable, Iterable, Mapping
from datetime import datetime, timedelta
from functools import lru_cache, partial
from typing import Any, Literal, Self, overload

from pydantic import BaseModel

from depute.engine.operations.attempts import NO_OPTIONS
from depute.engine.operations.awaiting import must_be_awaited
from depute.engine.operations.choosing import choose_skill, record_choice
from depute.engine.operations.compensation import add_compensation
from depute.engine.operations.delegate import DelegationOptions, delegate
from depute.engine.operations.input import ask_question
from depute.engine.operations.map import DEFAULT_MAP_CONCURRENCY, map_items
from depute.engine.operations.patches import resolve_patch
from depute.engine.operations.planning import JournaledDelegator
from depute.engine.operations.signal import create_callback_url, wait_for_signal
from depute.engine.operations.timer import sleep_durably
from depute.engine.operations.values import generate_uuid, read_clock
from depute.engine.runtime_base import RuntimeBase
from depute.errors import DeputeError
from depute.planning.delegator import Answer, HistoryEntry
from depute.planning.loop import run_loop
from depute.planning.text import to_text
from depute.protocol.directory import Choice, Match
from depute.protocol.models import Message, Role
from depute.remote.failover import call_with_failover
from depute.remote.messages import to_json_data
from depute.remote.result_parts import get_parts_value
from depute.remote.results import get_type_adapter
from depute.retry import RetryPolicy
from depute.skills.schema import InputParser, generate_schema
from depute.times import validate_duration, validate_time

Arguments = Mapping[str, Any] | BaseModel | None


@lru_cache(maxsize=256)
def _get_answer_type(annotation: Any) -> InputParser:
    return InputParser(get_type_adapter(annotation))


@lru_cache(maxsize=256)
def _get_signal_type(annotation: Any) -> InputParser:
    """A webhook's body has more fields than its receiver declares, so only the model itself can forbid them."""
    adapter = get_type_adapter(annotation)
    return InputParser(adapter, generate_schema(adapter, "validation", closed=False))


class Runtime[ContextT = Any, ResourcesT = Any](RuntimeBase[ContextT, ResourcesT]):
    """A skill gets one by annotating a parameter with this class.

    The result of every awaited method is journaled, so a replay after a restart does not repeat the call. The
    exceptions are the methods that read a file.
    `Runtime[MyModel]` validates `context` as that type, and `Runtime[Any, MyResources]` declares that of `resources`.
    """

    _options = NO_OPTIONS

    @overload
    async def delegate[T](self, skill: str | Match, arguments: Arguments = None, *, returns: type[T]) -> T: ...

    @overload
    async def delegate(self, skill: str | Match, arguments: Arguments = None, *, returns: Any = None) -> Any: ...

    @must_be_awaited
    async def delegate(self, skill: str | Match, arguments: Arguments = None, *, returns: Any = None) -> Any:
        """Call a skill of another agent and return its result. Its questions and approvals show on this task.

        Args:
            skill: A name such as `"ledger.pay"`, or the result of `choose`.
            arguments: The skill's arguments, as a mapping or a pydantic model.
            returns: The type to validate the result as. The default is plain JSON data.

        Raises:
            OutcomeUnknown: The effect may have happened. The same call raises it again, and is not sent, until a
                person has cleared the first.
            TaskError: The task failed, was rejected or was canceled.
            UnknownSkill: No agent has that skill.
            InvalidParams: The skill rejected `arguments`, and nothing ran.
            Unreachable: The agent did not accept the call within the retry timeout (`patience`).
        """
        execution = self._execution
        if isinstance(skill, str):  # there is no fallback, and a waiting task keeps every frame of this call
            options = DelegationOptions(execution.resources.settings.patience, operation=self._options)
            return await delegate(execution, skill, arguments, returns, options)

        def attempt(name: str, retry_timeout: float) -> Awaitable[Any]:
            options = DelegationOptions(retry_timeout, only_pure=True, operation=self._options)
            return delegate(execution, name, arguments, returns, options)

        return await call_with_failover(skill, attempt, execution.resources.settings.patience)

    @must_be_awaited
    async def choose(self, need: str, arguments: Any = None, *, min_confidence: float | None = None) -> Choice:
        """Return the pure skill that best fits the text `need` and, if they are given, accepts `arguments`.

        Args:
            min_confidence: The confidence that the skill must have, by default 0.8. Below it, the agent's model, if
                it has one, selects among the candidates.

        Raises:
            NoChoice: No skill was selected. Its subclass `TooClose` means that several compete.
        """
        return await choose_skill(self._execution, need, to_json_data(arguments, "The arguments"), min_confidence)

    @must_be_awaited
    async def record_choice(self, need: str, skill: str | Match) -> None:
        """Record that `skill` is the right one for `need`. That affects this agent's later choices for the same caller.

        Raises:
            InvalidParams: `need` is blank or too long.
            UnknownSkill: No skill has that name.
        """
        await record_choice(self._execution, need, skill if isinstance(skill, str) else skill.name)

    @overload
    async def ask_caller(self, question: str, *, timeout: float | timedelta | None = None) -> str: ...

    @overload
    async def ask_caller[T](
        self, question: str, returns: type[T], *, timeout: float | timedelta | None = None
    ) -> T: ...

    @overload
    async def ask_caller(self, question: str, returns: Any, *, timeout: float | timedelta | None = None) -> Any: ...

    @must_be_awaited
    async def ask_caller(self, question: str, returns: Any = str, *, timeout: float | timedelta | None = None) -> Any:
        """Suspend until the person at the root of the tree answers `question` with a value of the type `returns`.

        Args:
            timeout: Seconds or a `timedelta`. It is durable, and replaces the server's `wait_expiry`.

        Raises:
            TimeoutError: Nobody answered within `timeout`.
        """
        duration = None if timeout is None else validate_duration("timeout", timeout)
        return await ask_question(self._execution, question, _get_answer_type(returns), duration)

    @must_be_awaited
    async def sleep(self, duration: float | timedelta) -> None:
        """Suspend for `duration`, in seconds or as a `timedelta`. The timer survives restarts, and is not working time.

        Raises:
            DeputeError: `duration` is not between 0 and 100 years, or exceeds 60 s in a consequential skill.
        """
        await sleep_durably(self._execution, validate_duration("duration", duration))

    @must_be_awaited
    async def sleep_until(self, time: datetime) -> None:
        """As `sleep`, until `time`, which must have a time zone. A time in the past returns without a delay."""
        await sleep_durably(self._execution, validate_time("time", time, self._execution.resources.clock.now()))

    @overload
    async def wait_for_signal[T](
        self, name: str, returns: type[T], *, timeout: float | timedelta | None = None
    ) -> T: ...

    @overload
    async def wait_for_signal(
        self, name: str, returns: Any = Any, *, timeout: float | timedelta | None = None
    ) -> Any: ...

    @must_be_awaited
    async def wait_for_signal(self, name: str, returns: Any = Any, *, timeout: float | timedelta | None = None) -> Any:
        """Suspend until the task gets a signal called `name`, and return its value. An early signal is buffered.

        Args:
            returns: The type of the value. A signal that does not fit is rejected, and the wait continues.
            timeout: Seconds or a `timedelta`. It is durable. By default the wait has no limit.

        Raises:
            TimeoutError: No valid signal arrived within `timeout`.
        """
        duration = None if timeout is None else validate_duration("timeout", timeout)
        return await wait_for_signal(self._execution, name, _get_signal_type(returns), duration)

    @must_be_awaited
    async def create_callback_url(self, name: str) -> str:
        """Return a secret URL at which a POST of JSON, with no token, sends the signal `name` to this task.

        The URL expires when the task ends. From now on, only such URLs and approvers can send that signal.
        """
        return await create_callback_url(self._execution, name)

    @must_be_awaited
    async def now(self) -> datetime:
        """Return the current time in UTC. A replay gets the same time."""
        return await read_clock(self._execution)

    @must_be_awaited
    async def uuid4(self) -> uuid.UUID:
        """Return a random UUID. A replay gets the same one."""
        return await generate_uuid(self._execution)

    @must_be_awaited
    async def ask(self, request: str, *, earlier: Iterable[Message] = ()) -> Answer:
        """Have other skills fulfill a request in natural language. The agent's model, or else the chooser, picks them.

        Args:
            earlier: The conversation that the request continues.

        Raises:
            ModelFailed: The model's provider gave no answer.
        """
        execution = self._execution
        history: list[HistoryEntry] = [
            ("person" if message.role is Role.USER else "assistant", to_text(get_parts_value(message.parts)))
            for message in earlier
        ]
        answer = await run_loop(JournaledDelegator(execution, request), request, execution.resources.model, history)
        answer.taint_labels = list(execution.taint_labels or ())
        return answer

    @overload
    async def step[**P, T](self, function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T: ...

    @overload
    async def step[**P, T](self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...

    @must_be_awaited
    async def step(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a sync or async function and journal its value or exception, so that a replay does not call it again.

        The skill receives a decoded copy, also on the first run. A crash inside the function runs it again.

        Raises:
            DeputeError: The function's value or exception cannot be journaled.
        """
        return await self._get_step_runner().run_step(function, args, kwargs, self._options)

    def with_options(
        self, *, retry: RetryPolicy | None = None, timeout: float | timedelta | None = None, name: str | None = None
    ) -> Self:
        """Return a runtime whose steps, delegations, maps and compensations use these options.

        An omitted option keeps its value.

        Args:
            retry: Retry a failed call. The attempts and the delays between them survive restarts.
            timeout: The limit on each attempt, in seconds or as a `timedelta`. When it expires, a call that may have
                an effect raises `OutcomeUnknown`, and any other `TimeoutError`.
            name: Identifies a step's function in the journal and the trace, so that it can be renamed or moved.

        Raises:
            DeputeError: An option is invalid.
        """
        self._get_step_runner()  # created first, so that the copy shares it
        runtime = copy.copy(self)
        runtime._options = self._options.merge_options(retry, timeout, name)
        return runtime

    @must_be_awaited
    async def is_patched(self, patch_id: str) -> bool:
        """Return False if the task passed this point under code without the patch. A task keeps its first result.

        Raises:
            DeputeError: `patch_id` is not a non-empty string.
        """
        return resolve_patch(self._execution, patch_id)

    @overload
    async def map[T](
        self,
        skill: str | Match,
        items: Iterable[Arguments],
        *,
        max_concurrency: int = ...,
        returns: type[T],
        return_exceptions: Literal[False] = False,
    ) -> list[T]: ...

    @overload
    async def map[T](
        self,
        skill: str | Match,
        items: Iterable[Arguments],
        *,
        max_concurrency: int = ...,
        returns: type[T],
        return_exceptions: bool,
    ) -> list[T | DeputeError]: ...

    @overload
    async def map(
        self,
        skill: str | Match,
        items: Iterable[Arguments],
        *,
        max_concurrency: int = ...,
        returns: Any = None,
        return_exceptions: bool = False,
    ) -> list[Any]: ...

    @must_be_awaited
    async def map(
        self,
        skill: str | Match,
        items: Iterable[Arguments],
        *,
        max_concurrency: int = DEFAULT_MAP_CONCURRENCY,
        returns: Any = None,
        return_exceptions: bool = False,
    ) -> list[Any]:
        """Call a skill once for each item, and return the results in the order of `items`.

        The task's metadata shows the progress. Each item counts against `max_delegations`.

        Args:
            skill: A name such as `"ocr.read"`, or the result of `choose`.
            items: The arguments of each call, as a mapping or a pydantic model.
            max_concurrency: The maximum number of calls in flight.
            returns: The type to validate each result as.
            return_exceptions: Return a failed call's exception as its result. If False, a failure starts no further
                item, and is raised once the calls in flight have ended.

        Raises:
            DeputeError: An argument is invalid, or the items exceed `max_delegations`, and nothing was sent. Or a
                call failed, with any exception of `delegate`.
        """
        name, call_skill = (
            skill if isinstance(skill, str) else skill.name,
            partial(self.delegate, skill, returns=returns),
        )
        return await map_items(
            self._execution, name, items, call_skill, max_concurrency, return_exceptions=return_exceptions
        )

    @overload
    def add_compensation(self, skill: str | Match, /, arguments: Arguments = None) -> None: ...

    @overload
    def add_compensation[**P](self, function: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs) -> None: ...

    def add_compensation(self, target: Any, /, *args: Any, **kwargs: Any) -> None:
        """Register a call that undoes an effect: a skill's name and its arguments, or a function and its arguments.

        If the task ends in any state but completed, its compensations run first, newest first and once each. One
        that does not complete lists the task as an unknown outcome, and the others still run. This method is not
        awaited, and a plain `def` calls it directly.

        Raises:
            DeputeError: The arguments do not fit, the skill is pure, or this was called inside a step.
        """
        register = partial(
            add_compensation,
            self._execution,
            target,
            args,
            kwargs,
            delegate=self.delegate,
            run_step=self.step,
            has_options=self._options != NO_OPTIONS,
        )

        async def register_on_loop() -> None:
            register()

        if self._is_on_loop():
            register()
        else:
            self.sync(register_on_loop())


def get_explicit_arguments(runtime: Runtime) -> Any:
    """Return the call's arguments as JSON data, for an adapter whose framework validates them again."""
    return runtime._execution.invocation.get_explicit_data()
