"""A `Person` whose approvals and answers are specified by a test."""

from collections.abc import Iterable, Mapping
from typing import Any

from depute.client.handle import Handle
from depute.client.network import Network
from depute.client.person import Person
from depute.protocol.base import Json
from depute.protocol.delegation import Sleep, Wait, get_sleep
from depute.protocol.models import Task
from depute.testing.time_skipping import list_open_steps


class Script(Person):
    """Resolves approvals and questions as a test specifies. Pass it as `person=`, and then call `assert_used`.

    A wait that is not scripted cancels the task and raises AssertionError, so that it cannot be mistaken for a failure
    of the task.

    Args:
        approve: The skills whose calls are approved: one name, as `agent.skill`, or several.
        deny: The skills whose calls are denied.
        answers: Maps a substring of a question to its answer. The longest matching substring is used.
        signals: Maps a signal's name to the value that is sent, once, to each task that waits for it.

    Raises:
        TypeError: `approve` or `deny` is a bool.
    """

    def __init__(
        self,
        *,
        approve: str | Iterable[str] = (),
        deny: str | Iterable[str] = (),
        answers: Mapping[str, Any] = {},
        signals: Mapping[str, Any] = {},
    ) -> None:
        super().__init__()
        self._decisions = dict.fromkeys(to_names(approve), True) | dict.fromkeys(to_names(deny), False)
        self._answers = answers
        self._signals = signals
        self._sent_signals: set[tuple[str, str]] = set()
        self._used_keys: set[str] = set()

    async def attend(self, handle: Handle[Any]) -> None:
        """Resolve every wait of `handle`. If one is not scripted, cancel the task and raise AssertionError."""
        try:
            for wait in handle.waits:
                await self._resolve_wait(handle, wait)
        except Exception:
            await handle.cancel()
            raise

    async def answer(self, question: str, schema: Json) -> Any:
        """Return the scripted answer to `question`, ignoring `schema`. Raises AssertionError if there is none."""
        if not (matching_keys := [key for key in self._answers if key in question]):
            raise AssertionError(f"A question is not scripted. Add answers={{{question!r}: ...}}.")
        self._used_keys.add(key := max(matching_keys, key=len))
        return self._answers[key]

    async def send_signals(self, network: Network, tasks: list[Task]) -> bool:
        """Send a scripted signal that one of the idle `tasks` waits for, and return whether there was one.

        Raises:
            AssertionError: The tasks wait for nothing but a signal that is not scripted and has no timeout.
        """
        waits = [(task.id, step.name) for task in tasks for step in list_open_steps(task) if step.operation == "signal"]
        for task_id, name in waits:
            if name in self._signals and (task_id, name) not in self._sent_signals:
                await (await network.attach(task_id)).send_signal(name, self._signals[name], key="script")
                self._sent_signals.add((task_id, name))
                self._used_keys.add(name)
                return True
        if waits and get_sleep(tasks[0]) == Sleep(until=None):
            raise AssertionError(f"A signal is not scripted. Add signals={{{waits[0][1]!r}: ...}}, or use `start`.")
        return False

    def assert_used(self) -> None:
        """Raise AssertionError if a scripted approval, denial, answer or signal was never requested."""
        if unused := [key for key in (*self._decisions, *self._answers, *self._signals) if key not in self._used_keys]:
            raise AssertionError(f"Scripted, but never asked for: {', '.join(map(repr, unused))}.")

    async def _resolve_wait(self, handle: Handle[Any], wait: Wait) -> None:
        if wait.kind == "question":
            return await handle.answer(await self.answer(wait.text, wait.answer_schema or {}), wait)
        if wait.skill not in self._decisions:
            hint = f"Add approve={wait.skill!r} or deny={wait.skill!r}."
            raise AssertionError(f"An approval is not scripted: {wait.skill} with {wait.arguments}. {hint}")
        self._used_keys.add(wait.skill)
        if not self._decisions[wait.skill]:
            return await handle.deny(wait)
        if (remaining := await handle.approve(wait)) and remaining.policy:
            raise AssertionError(
                f"A script is one person, but {wait.skill} needs more ({remaining.policy.describe_progress()}). "
                "Use `network.start`, and approve through `network.connect_as`."
            )
        return None


def to_names(names: str | Iterable[str]) -> Iterable[str]:
    """Return the one name, or the several, in `names`."""
    if isinstance(names, bool):
        raise TypeError('`approve` and `deny` take the names of skills, as in approve="ledger.pay".')
    return [names] if isinstance(names, str) else names
