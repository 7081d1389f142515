"""A ledger with the finance team's approval policy, and an agent that delegates to it."""

from dataclasses import replace
from decimal import Decimal
from typing import Annotated
from uuid import uuid4

from pydantic import BaseModel, Field

from depute import Agent, ApprovalPolicy, Runtime, SkillError, WithApproval

FINANCE_POLICY = ApprovalPolicy(
    when=lambda amount: amount > 500,
    scopes=["finance"],
    min_approvers=lambda amount: 2 if amount > 10_000 else 1,
    allow_requester=False,
    editable={"amount": "decrease"},
)


class Claim(BaseModel):
    total_cents: int = Field(alias="totalCents")
    payee: str
    reference: str = Field(default_factory=lambda: uuid4().hex)


def create_ledger(policy=FINANCE_POLICY):
    """Return the agent. Its `config` is the list of the payments that were made."""
    ledger = Agent("ledger", "Pays.", config=(payments := []))
    failed_payees = set()

    @ledger.skill(approval=policy)
    async def pay(payee: str, amount: Annotated[Decimal, Field(gt=0)]) -> str:
        """Pay a supplier."""
        if payee == "flaky" and payee not in failed_payees:
            failed_payees.add(payee)
            raise SkillError("The bank is closed.")
        payments.append((payee, amount))
        return f"paid {amount}"

    @ledger.skill(approval=FINANCE_POLICY, sensitive=True)
    async def pay_salary(payee: str, amount: Decimal) -> str:
        """Pay a salary."""
        return "paid"

    @ledger.skill(
        approval=ApprovalPolicy(
            scopes=lambda claim: ["finance", "travel"] if claim.total_cents > 100 else ["travel"],
            min_approvers=2,
            editable={"claim.totalCents": lambda old, new: new >= old / 2, "claim.payee": "any"},
        )
    )
    async def reimburse(claim: Claim) -> Claim:
        """Reimburse a claim."""
        return claim

    @ledger.skill(approval=replace(FINANCE_POLICY, min_approvers=lambda amount: int(1000 // (amount - 600))))
    async def refund(amount: int) -> int:
        """Refund under a policy that fails for the amount 600, and returns 0 for a large one."""
        payments.append(("refund", amount))
        return amount

    @ledger.skill
    async def close_books() -> str:
        """Close the books, with any approver's approval."""
        return "closed"

    @ledger.skill(effect="pure")
    async def get_cost_center(runtime: Runtime) -> str:
        """Ask for a cost center."""
        return await runtime.ask_caller("Which cost center?")

    return ledger


def create_office():
    office = Agent("office", "Orders.")

    @office.skill(effect="idempotent", approval=False)
    async def order(payee: str, amount: Decimal, runtime: Runtime) -> str:
        """Order and pay."""
        paid = await runtime.delegate("ledger.pay", {"payee": payee, "amount": amount}, returns=WithApproval[str])
        return f"{paid.value}, edited to {paid.edited_arguments}"

    @office.skill(effect="pure")
    async def classify(runtime: Runtime) -> str:
        """Delegate a question."""
        return await runtime.delegate("ledger.get_cost_center")

    return office
