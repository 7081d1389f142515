"""Submits the example expense claim to a compose project, and reads its effects."""

import json
from decimal import Decimal
from email import message_from_bytes, policy

from support.paths import ROOT

AGENTS = {path.stem for path in ROOT.glob("agents/[!_]*.py")}
CLAIM = json.loads((ROOT / "agents/claim.json").read_text())


def submit_claim(environment):
    """Submit the claim and return its task, which is waiting for approval."""
    call = environment.exec("broker", "depute", "call", "expenses.reimburse", "--input", "agents/claim.json", "--json")
    return json.loads(get_stdout(call, status=3))


def get_stdout(completed, status=0):
    assert completed.returncode == status, completed.stdout + completed.stderr
    return completed.stdout


def run_on_broker(environment, *arguments):
    return get_stdout(environment.exec("broker", "depute", *arguments))


def get_paid_total(environment):
    task = json.loads(run_on_broker(environment, "call", "ledger.paid_to", f"payee={CLAIM['claimant']}", "--json"))
    return Decimal(task["artifacts"][0]["parts"][0]["data"])


def read_mails(environment):
    return [
        message_from_bytes(path.read_bytes(), policy=policy.SMTP)
        for path in environment.get_volume_path("mailer").glob("*/new/*")
    ]
