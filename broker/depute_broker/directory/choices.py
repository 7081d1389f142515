"""Stores each caller's recorded choices, where every replica of the broker reads them."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from depute.broker_api import SCHEDULE_PREFIX, Caller, ChoiceHistory, ConditionalWrite, Storage, build_recorded_choice
from depute.protocol.base import compute_digest
from depute.protocol.choices import RecordChoiceRequest, RecordedChoice, RecordedChoices, Requester
from depute.protocol.errors import Forbidden, Unavailable
from depute_broker.directory.registry import STORAGE_TIMEOUT_SECONDS

_NAMESPACE = "choices"
_MAX_CHOICES = 500
_MAX_CACHED_HISTORIES = 64


class ChoiceStore:
    """One history for each caller, and one for each agent and requester that the agent has worked for.

    A history's key begins with its subject: the person or caller who may list and delete it.
    """

    def __init__(self, storage: Storage) -> None:
        self._values = storage.values
        self._cache: dict[str, tuple[bytes, ChoiceHistory]] = {}
        """The most recently used histories by key, each with its stored form. They keep their needs' vectors."""

    async def load_history(self, caller: Caller, requester: Requester | None) -> ChoiceHistory:
        """Return the history for a ranking. While the database is unavailable, that is the cached one, if any."""
        key = _build_key(caller, requester)
        stored, history = self._cache.get(key) or (b"", ChoiceHistory())
        with suppress(Unavailable, TimeoutError):
            latest = await asyncio.wait_for(self._values.get(_NAMESPACE, key), STORAGE_TIMEOUT_SECONDS) or b""
            if latest != stored:
                stored, history = latest, ChoiceHistory(_parse_choices(latest), history)
        self._cache.pop(key, None)
        if stored:
            self._cache[key] = stored, history
            if len(self._cache) > _MAX_CACHED_HISTORIES:
                del self._cache[next(iter(self._cache))]
        return history

    async def record_choice(self, caller: Caller, request: RecordChoiceRequest) -> RecordedChoice:
        """Add the choice in `request` to its history. Raises `Forbidden` if a person names a requester."""
        choice = build_recorded_choice(request, caller.name if request.requester else None)
        key = _build_key(caller, request.requester)
        await self._update_history(key, partial(ChoiceHistory.add_choice, choice=choice, max_count=_MAX_CHOICES))
        return choice

    async def list_choices(self, subject: str) -> list[RecordedChoice]:
        """Return the choices that the caller with the id `subject` recorded, and those recorded on its behalf."""
        histories = await self._values.list_prefix(_NAMESPACE, _build_prefix(subject))
        choices = [choice for stored in histories.values() for choice in _parse_choices(stored)]
        return sorted(choices, key=lambda choice: choice.recorded_at)

    async def delete_choices(self, subject: str, choice_id: str | None) -> int:
        """Delete the choice `choice_id` of `subject`, or all if it is None. Return the number deleted."""
        deleted_count = 0
        for key in await self._values.list_prefix(_NAMESPACE, _build_prefix(subject)):
            deleted_count += await self._update_history(key, lambda history: history.remove_choices(choice_id))
            self._cache.pop(key, None)
        return deleted_count

    async def _update_history(self, key: str, update: Callable[[ChoiceHistory], ChoiceHistory]) -> int:
        """Apply `update` by compare-and-set, and return by how many choices the history shrank."""
        while True:
            stored = await self._values.get(_NAMESPACE, key)
            previous = _parse_choices(stored)
            choices = list(update(ChoiceHistory(previous)).choices)
            value = RecordedChoices(choices=choices).to_json() if choices else None
            if value == stored or await self._values.compare_and_set(ConditionalWrite(_NAMESPACE, key, stored, value)):
                return len(previous) - len(choices)


def _parse_choices(stored: bytes | None) -> list[RecordedChoice]:
    return RecordedChoices.model_validate_json(stored).choices if stored else []


def _build_prefix(subject: str) -> str:
    return f"{compute_digest(subject)}/"


def _build_key(caller: Caller, requester: Requester | None) -> str:
    """The key includes the authenticated `caller`, so whichever requester an agent names, it affects only itself."""
    if requester is None:
        return _build_prefix(caller.id)
    if caller.kind != "agent":
        raise Forbidden(f"Only an agent may set `requester`, and the caller is {caller.id}.")
    subject = requester.person or requester.caller
    if requester.person and not requester.person.startswith(SCHEDULE_PREFIX):
        subject = f"person:{requester.person}"
    return _build_prefix(subject) + compute_digest([caller.id, requester.caller])
