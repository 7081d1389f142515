"""Replaces LISTEN behind a pooler, where a session that listens belongs to no client."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress

from depute.protocol.errors import Unavailable
from depute.storage.notifications import NotificationHub
from depute.storage.postgres.coordinator import PostgresCoordinator
from depute.storage.postgres.database import PostgresDatabase

_POLL_INTERVAL_SECONDS = 0.2
_TASK_PREFIX = "task-"
# Each row is a topic, and a number that changes whenever the topic would be notified.
_READ_VERSIONS = f"""
    SELECT '{_TASK_PREFIX}' || id, start::numeric FROM tasks WHERE id = ANY($2)
    UNION ALL SELECT 'command', sum(id) FROM commands WHERE response IS NULL HAVING count(*) > 0
    UNION ALL SELECT 'response-' || id, 0 FROM commands WHERE response IS NOT NULL
    UNION ALL SELECT 'permits-' || skill, sum(position) FROM permits WHERE replica = $1 AND is_granted GROUP BY skill
"""


class PollingCoordinator(PostgresCoordinator):
    """Names each watched task in its topic, so that `poll_notifications` can look it up."""

    def watch_task(self, task_id: str) -> AbstractContextManager[asyncio.Event]:
        return self._hub.subscribe(_TASK_PREFIX + task_id)


async def poll_notifications(
    database: PostgresDatabase, hub: NotificationHub, get_replica_id: Callable[[], int]
) -> None:
    """Publish the topics that have changed, with one statement per interval for any number of subscribers."""
    previous_versions: set[tuple[str, object]] = set()
    while True:
        await asyncio.sleep(_POLL_INTERVAL_SECONDS)
        task_ids = [topic.removeprefix(_TASK_PREFIX) for topic in hub.topics if topic.startswith(_TASK_PREFIX)]
        with suppress(Unavailable):
            rows = await database.fetch_rows(_READ_VERSIONS, get_replica_id(), task_ids)
            versions = {(topic, version) for topic, version in rows}
            hub.publish(topic for topic, _ in versions - previous_versions)
            previous_versions = versions
