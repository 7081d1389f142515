"""`runtime.wait_for_signal` and `runtime.create_callback_url`, and the delivery of a signal to a wait."""

import asyncio
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from depute.engine.context import ExecutionContext, WaitCondition
from depute.engine.journal import JournaledCall, Operation, run_journaled
from depute.engine.log.events import JournalEntry, SignalReceived, SignalRejected
from depute.engine.log.signal_inbox import SignalInbox
from depute.engine.operations.timer import WaitTimeout, compute_due_time, wait_for_response
from depute.errors import DeputeError
from depute.protocol.base import hash_text
from depute.protocol.errors import Forbidden, InvalidParams, ProtocolError, TooLarge
from depute.protocol.signals import CALLBACKS_PATH, MAX_SIGNAL_NAME_LENGTH
from depute.skills.schema import InputParser

MAX_BUFFERED_SIGNALS = 1000
"""For one task and name."""
_SECRET_BYTES = 32


@dataclass(slots=True, eq=False)
class _SignalCondition(WaitCondition):
    """An open `wait_for_signal`."""

    operation: Operation = field(kw_only=True)
    value_type: InputParser = field(kw_only=True)
    received: asyncio.Future[bool] = field(kw_only=True)

    def check_value(self, signal: SignalReceived) -> None:
        self.value_type.parse(signal.value, f"Invalid signal {signal.name!r}")

    def take_next_signal(self) -> None:
        """Journal the oldest buffered signal that is valid as the result, and reject the invalid ones before it."""
        operation, context = self.operation, self.operation.context
        inbox = context.projection.signals
        while inbox and not context.is_stopping and (index := inbox.find_oldest(operation.call.name)) is not None:
            signal = inbox.received[index]
            if self.due_at and signal.at > self.due_at:  # the timeout came first, although it has not fired yet
                return
            try:
                _check_sender(inbox, signal)
                self.check_value(signal)
            except ProtocolError as error:
                context.append(SignalRejected(index, str(error)))
            else:
                operation.record_result(operation.build_step(sender=signal.sender), signal_index=index)
                self.received.set_result(True)
                return


class _SignalCall(JournaledCall):
    __slots__ = ("_context", "_timeout", "_value_type")
    step_operation = "signal"

    def __init__(
        self, context: ExecutionContext, name: str, value_type: InputParser, timeout: timedelta | None
    ) -> None:
        super().__init__("step", name, self.step_operation)
        self._context, self._value_type, self._timeout = context, value_type, timeout

    async def execute(self, operation: Operation) -> None:
        due_at = compute_due_time(operation, self._timeout)
        received = asyncio.get_running_loop().create_future()
        condition = _SignalCondition(
            [], due_at=due_at, operation=operation, value_type=self._value_type, received=received
        )
        condition.take_next_signal()
        if not received.done():
            if operation.entry is None:
                operation.record_start(due_at=due_at, value_schema=self._value_type.schema)
            if not await wait_for_response(operation, condition, received):
                raise WaitTimeout(f"The signal {self.name!r} did not arrive before its timeout.")
        await self._context.writer.persist()

    def decode_result(self, entry: JournalEntry) -> Any:
        inbox = self._context.projection.signals
        assert inbox is not None and entry.signal_index is not None
        return self._value_type.parse(inbox.received[entry.signal_index].value, "The stored signal does not fit")

    def handle_result_delivery(self, operation: Operation) -> None:
        if operation.entry and operation.entry.abandoned:  # its signal, if it had taken one, is buffered again
            _offer_buffered_signals(self._context, self.name)


class _CallbackCall(JournaledCall):
    __slots__ = ()
    step_operation = "callback"

    def __init__(self, name: str) -> None:
        super().__init__("step", name, self.step_operation)

    async def execute(self, operation: Operation) -> None:
        context, secret = operation.context, secrets.token_urlsafe(_SECRET_BYTES)
        url = f"{await context.resources.get_public_url()}{CALLBACKS_PATH}/{context.header.id}/{secret}"
        operation.record_result(value=url, callback_hash=hash_text(secret))
        await context.writer.persist()  # a URL that a crash could revoke must not leave the task

    def decode_result(self, entry: JournalEntry) -> Any:
        return entry.value


async def wait_for_signal(
    context: ExecutionContext, name: str, value_type: InputParser, timeout: timedelta | None
) -> Any:
    """Return the next signal called `name` as `value_type`. Raises WaitTimeout if none arrives within `timeout`."""
    return await run_journaled(context, _SignalCall(context, _validate_name(name), value_type, timeout))


async def create_callback_url(context: ExecutionContext, name: str) -> str:
    """Return a new URL that sends the signal `name` to the task."""
    url: str = await run_journaled(context, _CallbackCall(_validate_name(name)))
    return url


def is_awaiting_signal(context: ExecutionContext, name: str) -> bool:
    """Whether a branch of the running function waits for the signal `name`."""
    return any(_iter_open_waits(context, name))


def accept_signal(context: ExecutionContext, signal: SignalReceived) -> None:
    """Log a new `signal`, and give it to the wait for its name if there is one.

    Raises:
        Forbidden: The name has a callback URL, and the sender is neither that URL nor an approver.
        InvalidParams: The value does not fit the open wait.
        TooLarge: `MAX_BUFFERED_SIGNALS` signals of this name are buffered.
    """
    if inbox := context.projection.signals:
        _check_sender(inbox, signal)
        if len(inbox.buffered.get(signal.name, ())) >= MAX_BUFFERED_SIGNALS:
            raise TooLarge(f"The task has {MAX_BUFFERED_SIGNALS} buffered {signal.name!r} signals. Retry later.")
    if condition := next(_iter_open_waits(context, signal.name), None):
        condition.check_value(signal)
    context.append(signal)
    _offer_buffered_signals(context, signal.name)


def is_repeated_signal(inbox: SignalInbox | None, signal: SignalReceived) -> bool:
    """Whether `inbox` has a signal with this name and key. Raises InvalidParams if that one has another value."""
    if inbox is None or (index := inbox.indexes_by_key.get((signal.name, signal.key))) is None:
        return False
    if inbox.received[index].value != signal.value:
        raise InvalidParams.from_violations(
            f"Invalid signal {signal.name!r}", {"key": "An earlier signal has this key and another value"}
        )
    return True


def _check_sender(inbox: SignalInbox, signal: SignalReceived) -> None:
    """A callback URL is made for a third party, such as a payment provider, whom the caller must not impersonate."""
    if not signal.is_trusted and signal.name in inbox.callback_names:
        raise Forbidden(f"The signal {signal.name!r} is accepted only at its callback URL, or from an approver.")


def _iter_open_waits(context: ExecutionContext, name: str) -> Iterator[_SignalCondition]:
    for item in list(context.conditions):
        if isinstance(item, _SignalCondition) and item.operation.call.name == name and not item.received.done():
            yield item


def _offer_buffered_signals(context: ExecutionContext, name: str) -> None:
    for condition in _iter_open_waits(context, name):
        condition.take_next_signal()


def _validate_name(name: str) -> str:
    if not (isinstance(name, str) and 0 < len(name) <= MAX_SIGNAL_NAME_LENGTH):
        raise DeputeError(
            f"name={name!r:.80} is invalid: a signal's name has 1 to {MAX_SIGNAL_NAME_LENGTH} characters."
        )
    return name
