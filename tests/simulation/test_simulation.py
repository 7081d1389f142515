"""The share of the simulation that CI runs, and proof that it detects known faults."""

import re
from datetime import timedelta

import pytest

from depute.clock import Clock
from depute.engine.execution.compensation import CompensationRunner
from depute.engine.journal import Operation
from depute.engine.replay.branches import Branch
from depute.engine.replay.captured_values import CapturedValues
from depute.engine.replay.sequencer import CallIdentity, JournalSequencer
from depute.engine.replay.timers import SkillTimer
from simulation.checker import check_program, check_seed
from simulation.programs import Node, Program

_REGRESSION_SEEDS = [
    342,  # an interrupted step is canceled while it replays its nested calls
    1032,  # a new call is made while earlier ones are still held
    1772,  # a parallel step changes a variable that the next step captures
    2575,  # a replay cancels a held call, and retries it
    200203,  # a cancellation withdraws the last entry of a replay, which an interrupted step had followed
]
_MAX_SEED_COUNT = 60
_SAGA_NODES = Node("reservation", 1, 0, ()), Node("reservation", 6, 0, ()), Node("timer", 1, 9.0, ())
_SAGA = Program(Node("sequence", 0, 0, _SAGA_NODES), is_racy=False, is_evictable=False)
_SET_LOOP = Program(Node("set_loop", 0, 0, ()), is_racy=False, is_evictable=False, may_block=True)


@pytest.mark.parametrize("seed", [*range(20), *_REGRESSION_SEEDS])
def test_every_recovery_matches_the_uninterrupted_run(seed):
    report = check_seed(seed)
    assert report.divergence is None, str(report.divergence)
    assert report.crash_point_count


@pytest.mark.parametrize("is_evictable", [False, True])
def test_parallel_retries_and_patches_recover(is_evictable):
    leaves = [("step_with_retry_policy", 1), ("delegation_with_retry_policy", 1 + is_evictable), ("patch", 0)]
    root = Node("gather", 1, 0, tuple(Node(kind, variant, 0.01, ()) for kind, variant in leaves))
    divergence = check_program(Program(root, is_racy=False, is_evictable=is_evictable), 1).divergence
    assert divergence is None, str(divergence)


def is_detected(expected_text):
    """Whether a generated program has a divergence with `expected_text` that appears only after a crash or a stop."""
    for seed in range(_MAX_SEED_COUNT):
        divergence = check_seed(seed).divergence
        if divergence and divergence.crash_point != "uninterrupted" and expected_text in divergence.text:
            return True
    return False


@pytest.mark.parametrize("seed", range(4))
def test_a_loop_over_a_set_recovers_or_blocks_but_never_pays_twice(seed):
    divergence = check_program(_SET_LOOP, seed).divergence
    assert divergence is None, str(divergence)


def test_detects_a_step_identity_without_its_closure(monkeypatch):
    monkeypatch.setattr(CallIdentity, "agrees_with", lambda identity, recorded: True)
    monkeypatch.setattr(CapturedValues, "key_suffix", "")
    divergence = check_program(_SET_LOOP, 0).divergence
    assert divergence.crash_point.startswith("crash after commit")
    assert re.search("paid twice|got the idempotency key of", divergence.text)


def test_detects_parallel_branches_without_paths_or_delivery_order(monkeypatch):
    async def deliver_immediately(sequencer, slot):
        sequencer.withdraw(slot)

    monkeypatch.setattr(Branch, "derive_child_path", lambda branch, function_name: "")
    monkeypatch.setattr(JournalSequencer, "wait_for_turn", deliver_immediately)
    assert is_detected("the replay observed")


def test_detects_a_state_write_that_commits_before_its_entry(monkeypatch):
    async def write_then_record(operation, write, value):
        if is_applied := await operation.context.resources.storage.values.compare_and_set(write):
            operation.record_result(value=value)
        return is_applied

    monkeypatch.setattr(Operation, "record_result_with_write", write_then_record)
    assert is_detected("state.change")


def test_detects_a_timer_that_fires_early(monkeypatch):
    call_at = Clock.call_at
    monkeypatch.setattr(Clock, "call_at", lambda clock, time, callback: call_at(clock, time - timedelta(1), callback))
    program = Program(Node("timer", 3, 0.5, ()), is_racy=False, is_evictable=False)
    assert "fired early" in check_program(program, 0).divergence.text


@pytest.mark.parametrize("ending", [{"fails": True}, {"cancel_at": 0.15}, {"cancel_at": 3.0}], ids=str)
@pytest.mark.parametrize("is_evictable", [False, True])
def test_compensations_run_once_in_reverse_order_after_any_crash(ending, is_evictable):
    program = _SAGA._replace(is_evictable=is_evictable, **ending)
    divergence = check_program(program, 1).divergence
    assert divergence is None, str(divergence)


def test_a_cancellation_during_recovery_reports_the_step_that_the_crash_interrupted():
    nodes = Node("reservation", 1, 0, ()), Node("question", 1, 0, ())
    program = Program(Node("gather", 1, 0, nodes), is_racy=False, is_evictable=False, cancel_at=0.03)
    for seed in (1, 2):
        divergence = check_program(program, seed).divergence
        assert divergence is None, str(divergence)


def test_detects_a_function_compensation_that_a_crash_loses(monkeypatch):
    async def skip_replay(runner):
        pass

    monkeypatch.setattr(CompensationRunner, "_recover_actions", skip_replay)
    divergence = check_program(_SAGA._replace(fails=True), 1).divergence
    assert divergence.crash_point.startswith("crash after commit")
    assert "compensations were added" in divergence.text


def test_detects_timers_outside_the_delivery_order(monkeypatch):
    monkeypatch.setattr(SkillTimer, "expire", SkillTimer.fire)
    assert is_detected("the replay observed")
