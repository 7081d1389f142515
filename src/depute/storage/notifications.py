"""Dispatches notifications to the coroutines in this process that subscribe to their topics."""

import asyncio
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager


class NotificationHub:
    """In-process publish/subscribe by topic. A notification has no payload."""

    def __init__(self) -> None:
        self._subscribers: dict[str, set[asyncio.Event]] = {}

    @property
    def topics(self) -> Collection[str]:
        """The topics that have a subscriber."""
        return self._subscribers.keys()

    @contextmanager
    def subscribe(self, topic: str) -> Iterator[asyncio.Event]:
        """Provide an event that is set whenever `topic` is published."""
        events = self._subscribers.setdefault(topic, set())
        events.add(event := asyncio.Event())
        try:
            yield event
        finally:
            events.remove(event)
            if not events:
                del self._subscribers[topic]

    def publish(self, topics: Iterable[str]) -> None:
        """Set the event of every subscriber to one of `topics`."""
        if self._subscribers:
            for topic in topics:
                for event in self._subscribers.get(topic, ()):
                    event.set()
