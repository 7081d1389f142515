"""Short chaos runs violate no invariant, and the audit detects each kind of violation."""

import json
import subprocess
import sys

import pytest
from bench.chaos import audit
from bench.chaos.client import ClientHistory

from depute.protocol.delegation import DELEGATION_URI
from depute.protocol.models import Task, TaskState, TaskStatus
from support.paths import ROOT

VIOLATIONS = [
    "acknowledged tasks lost",
    "tasks left open",
    "duplicate effects",
    "completed claims with a missing effect",
    "timers lost",
    "timers fired early",
    "timers fired twice",
    "signals lost",
    "signals delivered twice",
    "compensations lost",
    "compensations run twice or without cause",
]
LOST, OPEN, DUPLICATE, MISSING_EFFECT, *_ = VIOLATIONS


def run_chaos(tmp_path, *options):
    """Return the exit status and the counts."""
    command = [sys.executable, "-m", "bench.chaos", "--claims=120", "--kills=8", f"--data={tmp_path}", *options]
    run = subprocess.run([*command, f"--json={tmp_path}/counts"], cwd=ROOT, capture_output=True, text=True)
    assert (tmp_path / "counts").exists(), run.stderr
    return run.returncode, json.loads((tmp_path / "counts").read_text())


@pytest.mark.system
@pytest.mark.timeout(300)
@pytest.mark.parametrize(("store", "broker_count"), [("sqlite", 1), ("postgres", 2)])
def test_kills_violate_no_invariant(store, broker_count, tmp_path):
    status, counts = run_chaos(tmp_path, f"--store={store}", "--timeout=45", "--keep")

    assert {name: counts[name] for name in VIOLATIONS} == dict.fromkeys(VIOLATIONS, 0)
    assert counts["claims completed"] + counts["claims with outcome unknown"] == 96
    assert counts["claims refused as invalid"] == 24
    assert counts["tasks interrupted by kills"] > 0
    assert status == 0
    start_counts = [log.read_text().count("The broker is ready") for log in tmp_path.glob("*/broker-*.log")]
    assert len(start_counts) == broker_count
    assert min(start_counts) > 1, "a replica of the broker was never killed"
    assert any(tmp_path.rglob("*.db")) == (store == "sqlite")


@pytest.mark.system
@pytest.mark.timeout(300)
def test_without_deduplication_the_run_fails(tmp_path):
    status, counts = run_chaos(tmp_path, "--no-dedup", "--timeout=20")

    assert counts["duplicate effects"] > 0
    assert status == 1


def build_effects(values):
    return [audit.KeyedEffect(0, value, f"key-{index}") for index, value in enumerate(values)]


def build_task(state, created="2030-01-01T00:00:00Z"):
    metadata = {DELEGATION_URI: {"created": created}}
    return Task(id="claims.1", status=TaskStatus(state=TaskState[state]), metadata=metadata)


@pytest.mark.parametrize(
    ("acknowledged_state", "stored_task", "payment_amounts", "receipt_count", "violation"),
    [
        ("COMPLETED", build_task("COMPLETED"), [200], 1, None),
        ("WORKING", None, [], 0, LOST),
        ("WORKING", build_task("COMPLETED", created="2030-01-01T00:00:01Z"), [200], 1, LOST),
        ("COMPLETED", build_task("FAILED"), [200], 1, LOST),
        ("WORKING", build_task("WORKING"), [], 0, OPEN),
        ("COMPLETED", build_task("COMPLETED"), [200, 200], 1, DUPLICATE),
        ("COMPLETED", build_task("COMPLETED"), [200], 2, DUPLICATE),
        ("COMPLETED", build_task("COMPLETED"), [199], 1, MISSING_EFFECT),
        ("COMPLETED", build_task("COMPLETED"), [200], 0, MISSING_EFFECT),
    ],
)
def test_the_audit_detects_each_violation(acknowledged_state, stored_task, payment_amounts, receipt_count, violation):
    history = ClientHistory(claim_ids={"claims.1": 0}, snapshots=[build_task(acknowledged_state)])
    effects = audit.EffectLog(build_effects(payment_amounts), [0] * receipt_count)

    counts = audit.count_violations(history, {stored_task.id: stored_task} if stored_task else {}, effects)

    assert counts == {name: int(name == violation) for name in VIOLATIONS}


@pytest.mark.parametrize(
    ("state", "changes", "violation"),
    [
        ("FAILED", {}, None),
        ("FAILED", {"timers": []}, "timers lost"),
        ("FAILED", {"timers": [-1]}, "timers fired early"),
        ("FAILED", {"timers": [5, 6]}, "timers fired twice"),
        ("FAILED", {"signals": [0]}, "signals lost"),
        ("FAILED", {"signals": [0, 0, 1]}, "signals delivered twice"),
        ("FAILED", {"releases": []}, "compensations lost"),
        ("FAILED", {"releases": [0, 0]}, "compensations run twice or without cause"),
        ("COMPLETED", {}, "compensations run twice or without cause"),
    ],
)
def test_the_audit_detects_each_violation_of_a_long_running_claim(state, changes, violation):
    values = {"payments": [200], "reservations": [0], "releases": [0], "timers": [5], "signals": [0, 1]} | changes
    effects = audit.EffectLog(receipts=[0], **{name: build_effects(items) for name, items in values.items()})

    counts = audit.count_violations(ClientHistory(claim_ids={"claims.1": 0}), {"claims.1": build_task(state)}, effects)

    assert counts == {name: int(name == violation) for name in VIOLATIONS}
