"""Enforces the response limits of one task across all its connections."""

from depute.protocol.errors import EndlessReply
from depute.protocol.models import Artifact
from depute.transport.limits import Limits

MAX_ARTIFACTS = 10_000
_PART_OVERHEAD_BYTES = 256  # an empty part takes memory too


class ResponseLimiter:
    """Counts the events and artifact bytes that the agent `agent_name` sends for one task against `limits`."""

    def __init__(self, agent_name: str, limits: Limits) -> None:
        self._agent_name, self._limits = agent_name, limits
        self._sizes: dict[str, int] = {}
        self._byte_count = self._update_count = 0

    def count_update(self) -> None:
        """Count one event, and raise `EndlessReply` above `limits.updates`."""
        self._update_count += 1
        self._check_limit(self._update_count, self._limits.updates, "updates")

    def count_artifact(self, artifact: Artifact, *, append: bool = False) -> None:
        """Count `artifact`, which replaces the one with its id unless `append` is true.

        Raises:
            EndlessReply: The task's artifacts exceed `limits.reply_bytes` or `MAX_ARTIFACTS`.
        """
        previous_size = self._sizes.get(artifact.artifact_id, 0)
        size = len(artifact.to_json()) + _PART_OVERHEAD_BYTES * len(artifact.parts) + (previous_size if append else 0)
        self._sizes[artifact.artifact_id] = size
        self._byte_count += size - previous_size
        self._check_limit(self._byte_count, self._limits.reply_bytes, "bytes")
        self._check_limit(len(self._sizes), MAX_ARTIFACTS, "artifacts")

    def _check_limit(self, count: int, limit: int, unit: str) -> None:
        if count > limit:
            raise EndlessReply(
                f"{self._agent_name} has sent more than {limit} {unit} for one task, which may still run."
            )
