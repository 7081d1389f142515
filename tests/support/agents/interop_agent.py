"""One agent that both commit 0fabd10 and the current code serve, under the name in AGENT_NAME."""

import asyncio
import os
from decimal import Decimal
from typing import Any

import depute
from depute import Agent, Runtime, SkillError

agent = Agent(os.environ["AGENT_NAME"], "Delegates to another version.")
payments = []


@agent.skill(effect="idempotent", approval=False)
async def forward_call(skill: str, arguments: dict[str, Any], runtime: Runtime) -> Any:
    """Use to forward one call."""
    return await runtime.delegate(skill, arguments)


@agent.skill(effect="pure")
def describe_call(runtime: Runtime) -> dict[str, Any]:
    """Use to see who called, and which installation serves the call."""
    caller, context = runtime.caller, dict(runtime.context)
    return {"package": depute.__file__, "caller": caller.name, "person": caller.person, "context": context}


@agent.skill(effect="pure")
async def ask_count(runtime: Runtime) -> int:
    """Use to ask for a count."""
    return await runtime.ask_caller("How many?", int) + 1


@agent.skill
def pay_invoice(invoice: str, amount: Decimal, currency: str = "EUR") -> str:
    """Use to pay an invoice."""
    payments.append(invoice)
    return f"paid {amount} {currency}"


@agent.skill(effect="pure")
def count_payments(invoice: str) -> int:
    """Use to count the payments of an invoice."""
    return payments.count(invoice)


@agent.skill(effect="pure")
def check_credit() -> str:
    """Use to check a credit rating."""
    raise SkillError("no credit")


@agent.skill(effect="pure")
def double_number(number: int) -> int:
    """Use to double a number."""
    return number * 2


@agent.skill(effect="pure")
async def double_range(target: str, count: int, runtime: Runtime) -> list[int]:
    """Use to double each number below count, in parallel."""
    return await asyncio.gather(*(runtime.delegate(f"{target}.double_number", {"number": n}) for n in range(count)))
