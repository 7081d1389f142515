"""The signals of one task, as a function of its events."""

from dataclasses import dataclass, field

from depute.engine.log.events import JournalEntry, SignalReceived, SignalRejected
from depute.protocol.delegation import Step


@dataclass(slots=True)
class SignalInbox:
    """A signal is identified by its index in `received`."""

    received: list[SignalReceived] = field(default_factory=list)
    buffered: dict[str, dict[int, None]] = field(default_factory=dict)
    """By name: the indexes of the signals that no wait has taken or rejected, in ascending order."""
    indexes_by_key: dict[tuple[str, str], int] = field(default_factory=dict)
    """By name and idempotency key. A rejected signal's key is removed, so that a corrected one can use it."""
    rejections: dict[int, str] = field(default_factory=dict)
    """The reason for each rejected signal, by index."""
    open_waits: dict[str, str] = field(default_factory=dict)
    """The signal name of each open wait, by journal key."""
    callbacks: dict[str, str] = field(default_factory=dict)
    """The signal name of each callback URL, by the hash of its secret."""
    callback_names: set[str] = field(default_factory=set)

    def apply_event(self, event: SignalReceived | SignalRejected | JournalEntry) -> None:
        """Update the inbox with a signal, a rejection, or the journal entry of a wait or a callback URL."""
        if isinstance(event, SignalReceived):
            self.indexes_by_key[event.name, event.key] = index = len(self.received)
            self.buffered.setdefault(event.name, {})[index] = None
            self.received.append(event)
        elif isinstance(event, SignalRejected):
            signal, self.rejections[event.index] = self.received[event.index], event.reason
            del self.buffered[signal.name][event.index], self.indexes_by_key[signal.name, signal.key]
        elif event.callback_hash:
            self.callbacks[event.callback_hash] = event.step.name
            self.callback_names.add(event.step.name)
        elif event.is_settled:
            self.open_waits.pop(event.key, None)
            self._apply_result(event)
        else:
            self.open_waits[event.key] = event.step.name

    def find_oldest(self, name: str) -> int | None:
        """Return the index of the oldest buffered signal called `name`, or None."""
        return next(iter(self.buffered.get(name, ())), None)

    def describe_untaken_signals(self) -> dict[str, Step]:
        """Return a trace record for each buffered or rejected signal. A taken one is shown by its wait."""
        notes = {index: "Buffered: no wait has taken it." for indexes in self.buffered.values() for index in indexes}
        notes |= {index: f"Rejected: {reason}" for index, reason in self.rejections.items()}
        return {f"signal-{index}": _build_step(self.received[index], note) for index, note in sorted(notes.items())}

    def _apply_result(self, entry: JournalEntry) -> None:
        if (index := entry.signal_index) is None:
            return
        name = entry.step.name
        if entry.abandoned:  # the skill canceled the wait before it received the value
            self.buffered[name] = dict.fromkeys(sorted({*self.buffered[name], index}))
        else:
            self.buffered[name].pop(index, None)


def _build_step(signal: SignalReceived, note: str) -> Step:
    name, time = signal.name, signal.at
    return Step(kind="step", operation="signal", name=name, started=time, ended=time, sender=signal.sender, said=note)
