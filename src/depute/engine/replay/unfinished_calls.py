"""Finds a task's earlier delegations whose arguments equal those of a new one."""

from typing import Any

from depute.engine.log.events import JournalEntry
from depute.protocol.canonical import compute_canonical_digest
from depute.protocol.tools import Tool


class UnfinishedCalls:
    """The delegations with an effect that the skill did not see complete, indexed by their canonical arguments.

    A replay repeats every call, so the journal need not hold the arguments.
    """

    def __init__(self) -> None:
        self._unindexed: dict[str, list[tuple[str, Any]]] = {}
        """The journal key and the arguments of each call, by skill. Indexing requires the skill's schema."""
        self._keys_by_digest: dict[str, list[str]] = {}

    def add_call(self, entry: JournalEntry, arguments: Any) -> None:
        """Remember the call of `entry`, which was made with the JSON data `arguments`."""
        self._unindexed.setdefault(entry.step.name, []).append((entry.key, arguments))

    def find_equal_calls(self, tool: Tool, arguments: Any) -> list[str]:
        """Return the journal keys of the calls from which `tool` received the same values as from `arguments`."""
        for key, earlier_arguments in self._unindexed.pop(tool.name, ()):
            self._keys_by_digest.setdefault(compute_canonical_digest(tool, earlier_arguments), []).append(key)
        return self._keys_by_digest.get(compute_canonical_digest(tool, arguments), [])
