"""The state of an MCP client between its requests, since MCP has no conversations or idempotency keys."""

import time
from collections.abc import Callable, Iterable
from datetime import timedelta

from pydantic import Field

from depute.protocol.base import Model
from depute.protocol.delegation import TaintLabel
from depute.protocol.models import generate_id

_RETENTION_SECONDS = timedelta(hours=12).total_seconds()
_LABEL_RENEWAL_SECONDS = 60.0
_MAX_ENTRIES = 1000


class _TimestampedValue(Model):
    value: str
    at: float = Field(default_factory=time.time)


class _ClientState(Model):
    taint_labels: dict[TaintLabel, float] = Field(default={}, alias="marks")
    """The Unix time at which a result last carried each label."""
    keys: dict[str, _TimestampedValue] = Field(default={})
    """The idempotency key of each call with an effect, by fingerprint, until the client has received its outcome."""
    tasks: dict[str, _TimestampedValue] = Field(default={})
    """The ids of open tasks, by call fingerprint or cancellation key."""


class ClientStateStore:
    """Stores one client's state in memory. Override `load` and `compare_and_swap` to share it between replicas."""

    _stored: bytes | None = None

    async def load(self) -> bytes | None:
        """Return the serialized state, or None if there is none."""
        return self._stored

    async def compare_and_swap(self, expected: bytes | None, value: bytes) -> bool:
        """Store `value` only if the stored state is still `expected`.

        Returns whether it was stored.
        """
        self._stored = value
        return True

    async def get_taint_labels(self) -> list[TaintLabel]:
        """Return the taint labels of the results that the client received in the last 12 hours."""
        return sorted(_parse_unexpired_state(await self.load()).taint_labels)

    async def add_taint_labels(self, labels: Iterable[TaintLabel]) -> None:
        """Record that the client has received a result with these `labels`."""

        def edit(state: _ClientState) -> None:
            now = time.time()
            state.taint_labels |= {
                label: now for label in labels if now - state.taint_labels.get(label, 0) > _LABEL_RENEWAL_SECONDS
            }

        await self._update_state(edit)

    async def get_or_create_key(self, fingerprint: str) -> tuple[str, bool]:
        """Return the idempotency key of the call with this `fingerprint`, and whether an earlier call used it."""
        new_key = _TimestampedValue(value=generate_id())
        state = await self._update_state(lambda state: state.keys.setdefault(fingerprint, new_key))
        key = state.keys[fingerprint].value
        return key, key != new_key.value

    async def record_task(self, name: str, task_id: str) -> None:
        """Associate `task_id` with `name`, which is a call fingerprint or a cancellation key."""
        await self._update_state(lambda state: state.tasks.update({name: _TimestampedValue(value=task_id)}))

    async def get_task_id(self, name: str) -> str | None:
        """Return the task id that was recorded for `name`, or None."""
        entry = _parse_unexpired_state(await self.load()).tasks.get(name)
        return entry.value if entry else None

    async def remove_call(self, *, fingerprint: str | None = None, task_id: str | None = None) -> None:
        """Remove a call's idempotency key and task id, so that an identical call creates a new task."""

        def edit(state: _ClientState) -> None:
            for name in [fingerprint or "", *(name for name, entry in state.tasks.items() if entry.value == task_id)]:
                state.keys.pop(name, None)
                state.tasks.pop(name, None)

        await self._update_state(edit)

    async def _update_state(self, edit: Callable[[_ClientState], object]) -> _ClientState:
        while True:
            state = _parse_unexpired_state(stored := await self.load())
            before = state.to_json()
            edit(state)
            if (after := state.to_json()) == before or await self.compare_and_swap(stored, after):
                return state


def _parse_unexpired_state(stored: bytes | None) -> _ClientState:
    state, cutoff = _ClientState.model_validate_json(stored or b"{}"), time.time() - _RETENTION_SECONDS
    state.taint_labels = {label: at for label, at in state.taint_labels.items() if at > cutoff}
    state.keys, state.tasks = (
        dict([(name, entry) for name, entry in entries.items() if entry.at > cutoff][-_MAX_ENTRIES:])
        for entries in (state.keys, state.tasks)
    )
    return state
