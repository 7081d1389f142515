"""Matches runtime calls with journal entries, and delivers their results in the order of the log.

Results are delivered one at a time, each when the skill is idle. The first run follows the same rule, so parallel
branches interleave in a replay as they did before.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import islice

from depute.clock import Clock
from depute.engine.log.events import JournalEntry, TimerExpiry
from depute.engine.replay.branches import BranchGroup, GroupState
from depute.engine.replay.timers import SkillTimer

_STALL_GRACE_SECONDS = 2.0
_MAX_UNRECORDED_TIMERS = 256
"""Between two entries, so that a loop of sleeps takes bounded space. A replay runs further timers in real time."""
_TIMERS_IDENTITY_DIGEST = "timers"
FUNCTION_DIGEST_NAMES = frozenset({"function", "function.<function>"})
"""The keys of `CallIdentity.captured` that identify a step's own function, or the one that its partial wraps."""


@dataclass(slots=True)
class CallIdentity:
    """The values by which a runtime call is matched with a journal entry."""

    digest: str
    """Of the call's kind, target and arguments."""
    branch: str
    captured: Mapping[str, str] | None = None
    """Digests of the other values that a step depends on, by name."""
    key_suffix: str = ""
    is_named: bool = False
    """The step has a `name`, so its function may have changed, and with it the names in `captured`."""
    accepts_entry: Callable[[JournalEntry], bool] | None = None
    """Whether an entry with another digest, at this call's position, was recorded for this call by older code."""

    def agrees_with(self, recorded: Mapping[str, str] | None) -> bool:
        """Compare the values that both sides have. An entry omits those that its step changed."""
        captured = self.captured or {}
        if self.is_named and recorded:
            unmatched_values = [value for name, value in captured.items() if name not in recorded]
            renamed = recorded.keys() - captured.keys() - FUNCTION_DIGEST_NAMES
            if not all(recorded[name] in unmatched_values for name in renamed):
                return False
        return all(captured.get(name, value) == value for name, value in (recorded or {}).items())


@dataclass(slots=True, eq=False)
class JournalSlot:
    """The position of one runtime call, or of the expiry of one timer, in the journal."""

    key: str
    entry: JournalEntry | None = None
    is_recorded: bool = False
    """It was settled by an earlier run."""
    is_matched: bool = True
    is_queued: bool = False
    turn: asyncio.Future[None] | None = None
    """Set while the call waits for the delivery of its result."""
    timer: SkillTimer | None = None
    expiry: TimerExpiry | None = None
    restore: Callable[[], None] | None = None
    """Repeats the entry's mutations. It is set once the call is matched, until they are applied."""

    def apply_mutations(self) -> None:
        restore, self.restore = self.restore, None
        if restore:
            restore()


@dataclass(slots=True)
class _ScopeTimers:
    counts: dict[str, int] = field(default_factory=dict)
    """By branch path and kind."""
    slots: dict[str, JournalSlot] = field(default_factory=dict)
    """The queued expiries, by key."""
    unrecorded: list[TimerExpiry] = field(default_factory=list)
    held: list[SkillTimer] = field(default_factory=list)
    """They expired during the replay. In the earlier run they had not expired by its last entry."""
    is_order_ignored: bool = False
    """The code's timers differ from the recorded ones, so they run in real time until the replay has caught up."""

    @property
    def has_expired_timer(self) -> bool:
        return bool(self.held) or any(slot.timer and slot.timer.has_expired for slot in self.slots.values())


@dataclass(slots=True)
class ReplayContext:
    """What the sequencers of one execution share."""

    journal: Mapping[str, JournalEntry]
    branches: BranchGroup
    clock: Clock
    has_branch_paths: bool
    """False for a task whose first run did not record them."""
    on_mismatch: Callable[[object, JournalEntry | None], None]
    """Takes the source of a report, and the entry that does not fit the code or None to withdraw the report."""

    def create_root_sequencer(self) -> JournalSequencer:
        """Group the journal by enclosing step, and return the sequencer of the top-level calls."""
        entries_by_scope: dict[str, list[JournalEntry]] = {}
        for key, entry in self.journal.items():
            if entry.is_sequenced:
                entries_by_scope.setdefault(key[: key.rfind("/") + 1], []).append(entry)
        return JournalSequencer(self, entries_by_scope, "")


class JournalSequencer:
    """Sequences the calls of one scope: the skill's function, or the function of one step."""

    __slots__ = (
        "_branch_queues",
        "_call_count",
        "_context",
        "_deliveries",
        "_entries_by_scope",
        "_has_resumed_call",
        "_held_calls",
        "_is_advance_scheduled",
        "_is_mismatched",
        "_mutating_slots",
        "_occurrences",
        "_pending_count",
        "_scope",
        "_stall_timer",
        "_timers",
        "_unmatched",
        "has_new_result",
        "last_delivered_key",
        "on_caught_up",
    )

    def __init__(self, context: ReplayContext, entries_by_scope: dict[str, list[JournalEntry]], scope: str) -> None:
        self._context = context
        self._entries_by_scope = entries_by_scope
        self._scope = scope
        self._occurrences: dict[str, int] = {}
        self._unmatched: dict[str, list[JournalSlot]] = {}
        self._deliveries: deque[JournalSlot] | None = None
        self._held_calls: list[tuple[CallIdentity | None, asyncio.Future[JournalSlot]]] = []
        self._is_advance_scheduled = self._is_mismatched = False
        self._has_resumed_call = False
        """The last progress was an open call, such as a question, in which its branch now waits."""
        self._stall_timer: asyncio.TimerHandle | None = None
        self._timers: _ScopeTimers | None = None
        self._call_count = 0
        self.last_delivered_key = ""
        self.has_new_result = False
        """A result or a timer that no earlier run recorded has been delivered."""
        self.on_caught_up: Callable[[], None] | None = None
        """Called when the last entry is reached, before the skill receives its result."""
        self._branch_queues: dict[str, deque[JournalSlot]] | None = None
        """The unmatched slots of each branch, in log order. They are built on first use."""
        self._mutating_slots: dict[str, list[JournalSlot]] = {}
        """By `mutations_after`, in log order."""
        entries = entries_by_scope.pop(scope, ())
        self._pending_count = sum(len(entry.timers) if entry.timers else 1 for entry in entries)
        """The entries of earlier runs that are not matched yet or, if they are settled, not delivered yet."""
        for entry in entries:
            if entry.timers:
                for expiry in entry.timers:
                    self._enqueue_timer(JournalSlot(expiry.key, is_recorded=True, is_matched=False, expiry=expiry))
                continue
            slot = JournalSlot(entry.key, entry, is_recorded=entry.is_settled, is_matched=False)
            self._unmatched.setdefault(entry.call_digest, []).append(slot)
            if entry.mutations_after is not None:
                self._mutating_slots.setdefault(entry.mutations_after, []).append(slot)
            if slot.is_recorded:
                self.enqueue(slot)
        for slots in self._unmatched.values():
            slots.sort(key=lambda slot: int(slot.key.rpartition("-")[2]))

    @property
    def is_replaying(self) -> bool:
        """Whether journaled results remain to be delivered."""
        return self._pending_count > 0

    def create_step_sequencer(self, step_key: str) -> JournalSequencer:
        """Return a sequencer for the calls that are nested in the step `step_key`."""
        return JournalSequencer(self._context, self._entries_by_scope, f"{step_key}/")

    def has_entries_under(self, step_key: str) -> bool:
        """Whether the journal has entries that are nested in the step `step_key`."""
        return f"{step_key}/" in self._entries_by_scope

    def report_undecodable(self, entry: JournalEntry) -> None:
        """Report a replay mismatch, because the current code cannot decode the result in `entry`."""
        self._context.on_mismatch(entry, entry)

    def match_call(self, identity: CallIdentity) -> JournalSlot | asyncio.Future[JournalSlot]:
        """Return the call's slot from an earlier run, or a new one.

        A new call is held until the replay has caught up, because it may be an earlier call whose arguments changed.
        For a held call, this returns a future.
        """
        self._call_count += 1
        if not (self._pending_count or self._held_calls):  # new calls get their keys in call order, as they did before
            return JournalSlot(self._allocate_key(identity))
        if identity.accepts_entry and (slot := self._find_renamed_slot(identity.branch, identity.accepts_entry)):
            return self._claim_slot(slot)
        return self._match_recorded(identity, same_branch=self._context.has_branch_paths) or self._hold_call(identity)

    async def wait_until_caught_up(self) -> None:
        """Wait for the end of the replay. If the code has left out a journaled call, the task is blocked here."""
        if self._pending_count:
            await self._hold_call(None)

    async def wait_for_all_branches(self) -> None:
        """Wait until the replay has caught up and the skill is idle. All callers resume in one loop iteration."""
        await self._hold_call(None)

    def call_after_replay(self, callback: Callable[[], object]) -> None:
        """Call `callback` once the replay has caught up and the skill is idle."""
        self._hold_call(None).add_done_callback(lambda _: callback())

    def has_unmatched_entry(self, branch: str) -> bool:
        """Whether an earlier run made a call in `branch` that the replay has not reached."""
        slots = (slot for slots in self._unmatched.values() for slot in slots)
        return self._context.has_branch_paths and any(slot.entry and slot.entry.branch == branch for slot in slots)

    def enqueue(self, slot: JournalSlot) -> None:
        """Give a result the next position in the delivery order. Call it as its entry is appended to the log."""
        if self._deliveries is None:
            self._deliveries = deque()
        self._deliveries.append(slot)
        slot.is_queued = True

    def withdraw(self, slot: JournalSlot) -> None:
        """Remove a result that will not be delivered, if it is queued."""
        if slot.is_queued:
            self._dequeue_slot(slot)
            self._advance_replay()

    async def wait_for_turn(self, slot: JournalSlot) -> None:
        """Wait until every earlier result has been delivered and the skill has reacted to it."""
        if not slot.is_queued:  # it was canceled just after its turn came
            return
        if self._deliveries and self._deliveries[0] is slot and self._context.branches.is_idle:
            self._begin_delivery(slot)
            self._advance_replay()
            return
        slot.turn = asyncio.get_running_loop().create_future()
        try:
            self._advance_replay()
            await slot.turn
        finally:
            slot.turn = None

    def add_timer(self, timer: SkillTimer) -> None:
        timers, name = self._get_timers(), f"{timer.branch.path}{'s' if timer.is_sleep else 't'}"
        timers.counts[name] = timers.counts.get(name, 0) + 1
        timer.key = f"{name}{timers.counts[name]}"
        if slot := timers.slots.get(timer.key):
            slot.timer, slot.is_matched = timer, True
            self._advance_replay()

    def handle_timer_expired(self, timer: SkillTimer) -> None:
        timers = self._get_timers()
        is_ignored = timers.is_order_ignored or not self._context.has_branch_paths
        if self._context.branches.state is not GroupState.OPEN or (self._pending_count and is_ignored):
            timer.fire()
        elif timer.key in timers.slots:
            self._advance_replay()
        elif self._pending_count:
            timers.held.append(timer)
            self._advance_replay()
        else:
            if len(timers.unrecorded) < _MAX_UNRECORDED_TIMERS:
                timers.unrecorded.append(TimerExpiry(timer.key, round(timer.seconds, 3), self._call_count))
            self._enqueue_timer(JournalSlot(timer.key, timer=timer))
            self._advance_replay()

    def handle_timer_canceled(self, timer: SkillTimer) -> None:
        timers = self._get_timers()
        if timer in timers.held:
            timers.held.remove(timer)
        if slot := timers.slots.get(timer.key):
            self.withdraw(slot)

    def take_unrecorded_timers(self) -> tuple[str, list[TimerExpiry]] | None:
        """Return the key and the content of the entry for the timers that expired since the last one."""
        if not (self._timers and self._timers.unrecorded):
            return None
        expiries, self._timers.unrecorded = self._timers.unrecorded, []
        return self._allocate_key(CallIdentity(_TIMERS_IDENTITY_DIGEST, "")), expiries

    def _get_timers(self) -> _ScopeTimers:
        self._timers = self._timers or _ScopeTimers()
        return self._timers

    def _enqueue_timer(self, slot: JournalSlot) -> None:
        self._get_timers().slots[slot.key] = slot
        self.enqueue(slot)

    def _ignore_timer_order(self) -> bool:
        """Fire the expired timers, and forget the recorded ones. Returns whether there were any."""
        timers = self._get_timers()
        slots, held = list(timers.slots.values()), timers.held
        timers.held, timers.is_order_ignored = [], True
        for slot in slots:
            self._dequeue_slot(slot)
        for timer in (*held, *(slot.timer for slot in slots)):
            if timer and timer.has_expired:
                timer.fire()
        return bool(slots or held)

    def _is_deliverable(self, slot: JournalSlot) -> bool:
        if slot.timer and slot.expiry:
            return self._call_count >= slot.expiry.call_count and slot.timer.can_repeat(slot.expiry)
        return slot.timer is not None or _is_waiting(slot)

    def _match_recorded(self, identity: CallIdentity, *, same_branch: bool) -> JournalSlot | None:
        for slot in self._unmatched.get(identity.digest, ()):
            if (
                _matches_identity(slot.entry, identity)
                and slot.entry
                and (not same_branch or slot.entry.branch == identity.branch)
            ):
                return self._claim_slot(slot)
        return None

    def _claim_slot(self, slot: JournalSlot) -> JournalSlot:
        if slot.entry:
            self._unmatched[slot.entry.call_digest].remove(slot)
        slot.is_matched = True
        if not slot.is_recorded:
            self._record_progress()
            self._has_resumed_call = True
        self._advance_replay()
        return slot

    def _find_renamed_slot(self, branch: str, accepts_entry: Callable[[JournalEntry], bool]) -> JournalSlot | None:
        """Return the next slot of `branch` if it is accepted. Without branch paths, return the only accepted one."""
        has_paths = self._context.has_branch_paths
        if self._branch_queues is None:
            self._branch_queues = {}
            slots = {slot.key: slot for slots in self._unmatched.values() for slot in slots}
            for key, entry in self._context.journal.items():
                if key in slots:
                    self._branch_queues.setdefault(entry.branch if has_paths else "", deque()).append(slots[key])
        queue = self._branch_queues.get(branch if has_paths else "", deque())
        while queue and queue[0].is_matched:
            queue.popleft()
        candidates = islice(queue, 1 if has_paths or self._context.branches.is_sequential else None)
        accepted = [slot for slot in candidates if not slot.is_matched and slot.entry and accepts_entry(slot.entry)]
        return accepted[0] if len(accepted) == 1 else None

    def _allocate_key(self, identity: CallIdentity) -> str:
        """The lowest unused occurrence number, so a call that a crash interrupted gets the same key again."""
        name = identity.digest + identity.key_suffix
        while True:
            self._occurrences[name] = occurrence = self._occurrences.get(name, 0) + 1
            if (key := f"{self._scope}{name}-{occurrence}") not in self._context.journal:
                return key

    def _hold_call(self, identity: CallIdentity | None) -> asyncio.Future[JournalSlot]:
        self._held_calls.append((identity, release := asyncio.get_running_loop().create_future()))
        self._advance_replay()
        return release

    def _dequeue_slot(self, slot: JournalSlot) -> None:
        if self._deliveries:
            self._deliveries.remove(slot)
            slot.is_queued = False
            if self._timers:
                self._timers.slots.pop(slot.key, None)
            self._deliveries = self._deliveries or None  # an empty deque takes 760 bytes in each waiting task
        self._context.branches.resume_count += 1
        if slot.is_recorded:
            self._record_progress()

    def _record_progress(self) -> None:
        self._pending_count -= 1
        self._has_resumed_call = False
        if self._stall_timer:
            self._stall_timer.cancel()
            self._stall_timer = None
        if self._is_mismatched:
            self._is_mismatched = False
            self._context.on_mismatch(self, None)
        if not self._pending_count:
            self._unmatched.clear()
            self._branch_queues = None
            if self.on_caught_up:
                self.on_caught_up()

    def _advance_replay(self) -> None:
        """Deliver the next result, release the held calls, or start to watch for a stall."""
        is_holding = self._held_calls or (self._timers and self._timers.held)
        if self._is_advance_scheduled or not (self._deliveries or is_holding or self._pending_count):
            return
        # Never synchronous, so that the branch which called this reaches its next await first.
        self._is_advance_scheduled = True
        self._context.branches.call_when_idle(self._advance_when_idle)

    def _advance_when_idle(self) -> None:
        self._is_advance_scheduled = False
        if self._context.branches.state is not GroupState.OPEN:
            self._ignore_timer_order()
            return
        if not self._pending_count:
            while self._timers and self._timers.held:
                self.handle_timer_expired(self._timers.held.pop(0))
            held_calls, self._held_calls = self._held_calls, []
            for identity, release in held_calls:
                if not release.done():
                    release.set_result(JournalSlot(self._allocate_key(identity) if identity else ""))
        if self._deliveries and self._is_deliverable(self._deliveries[0]):
            self._deliver_result(self._deliveries[0])
        elif self._pending_count and not (self._stall_timer or self._is_mismatched):
            self._watch_for_stall()

    def _begin_delivery(self, slot: JournalSlot) -> None:
        """A step ends before its result is delivered, so its mutations may precede the results of other calls."""
        for mutating_slot in self._mutating_slots.pop(self.last_delivered_key, ()):
            mutating_slot.apply_mutations()
        self.last_delivered_key = slot.key
        self.has_new_result |= not slot.is_recorded
        self._dequeue_slot(slot)

    def _deliver_result(self, slot: JournalSlot) -> None:
        self._begin_delivery(slot)
        if slot.turn:
            slot.turn.set_result(None)
        elif slot.timer:
            slot.timer.fire()
        self._advance_replay()

    def _get_expected_slot(self) -> JournalSlot:
        if self._deliveries and self._deliveries[0].is_recorded:
            return self._deliveries[0]
        return next(slot for slots in self._unmatched.values() for slot in slots)

    def _watch_for_stall(self) -> None:
        loop, slot = asyncio.get_running_loop(), self._get_expected_slot()
        if self._context.branches.is_sequential and not slot.is_matched:  # no other branch can make the expected call
            self._resolve_stall()
        else:
            self._stall_timer = loop.call_later(_STALL_GRACE_SECONDS, self._extend_stall_timeout)

    def _extend_stall_timeout(self) -> None:
        seconds = self._estimate_delay(self._get_expected_slot())
        self._stall_timer = asyncio.get_running_loop().call_later(seconds, self._resolve_stall)

    def _estimate_delay(self, slot: JournalSlot) -> float:
        """How many seconds of unjournaled code, such as `asyncio.sleep`, preceded the slot in the first run."""
        if (entry := slot.entry) is None:
            return 0.0
        started = entry.step.started
        if slot.is_matched:  # it is abandoned, and the skill's own timeout has yet to cancel it again
            return ((entry.step.ended or self._context.clock.now()) - started).total_seconds()
        earliest = started - timedelta(seconds=entry.working_seconds)
        end_times = (other.step.ended for other in self._context.journal.values() if other.branch in (entry.branch, ""))
        previous_end = max((time for time in end_times if time and earliest <= time <= started), default=earliest)
        return (started - previous_end).total_seconds()

    def _resolve_stall(self) -> None:
        """The code makes its calls in another order or from other branches than before, or it makes other calls."""
        self._stall_timer = None
        if self._context.branches.state is not GroupState.OPEN:
            return
        self._held_calls = [held for held in self._held_calls if not held[1].done()]
        is_anyone_waiting = self._held_calls or self._has_resumed_call or any(map(_is_waiting, self._deliveries or ()))
        is_stalled = is_anyone_waiting or self._get_expected_slot().is_matched
        if (is_stalled or self._get_timers().has_expired_timer) and self._ignore_timer_order():
            self._advance_replay()
            return
        reordered = next((slot for slot in self._deliveries or () if slot.is_recorded and _is_waiting(slot)), None)
        if self._match_across_branches() or reordered:
            if reordered:
                self._deliver_result(reordered)
            if self._pending_count:
                self._stall_timer = asyncio.get_running_loop().call_later(0.001, self._resolve_stall)
            return
        if is_stalled:
            self._is_mismatched = True
            self._context.on_mismatch(self, self._get_expected_slot().entry)

    def _match_across_branches(self) -> bool:
        """Match the held calls that are unambiguous without their branch paths, and return whether there were any."""
        has_matched = False
        for identity, release in self._held_calls:
            if (
                identity
                and sum(_matches_identity(slot.entry, identity) for slot in self._unmatched.get(identity.digest, ()))
                == 1
                and (slot := self._match_recorded(identity, same_branch=False))
            ):
                release.set_result(slot)
                has_matched = True
        return has_matched


def _matches_identity(entry: JournalEntry | None, identity: CallIdentity) -> bool:
    return entry is not None and identity.agrees_with(entry.captured)


def _is_waiting(slot: JournalSlot) -> bool:
    return slot.turn is not None and not slot.turn.done()
