"""Reimburses an expense claim by delegating each part of the work."""

import asyncio
from datetime import date
from decimal import Decimal
from typing import Annotated

from expenses_clients.clock import ClockClient
from expenses_clients.currency import CurrencyClient
from expenses_clients.ledger import LedgerClient
from expenses_clients.library import LibraryClient
from expenses_clients.mailer import MailerClient
from pydantic import BaseModel, EmailStr, Field, StringConstraints

from depute import Agent, DeputeError, RetryPolicy, Runtime

MAIL_RETRY_POLICY = RetryPolicy(max_attempts=3, initial_interval=0.5)
"""Mail that may have been sent has an unknown outcome, and is not retried."""

agent = Agent("expenses", "Reimburses expense claims, from the receipts to the payment and the mail.")

CURRENCY = "EUR"
BUSINESS_DAYS_TO_PAY = 5

ClaimId = Annotated[str, StringConstraints(strip_whitespace=True, max_length=64, pattern=r"^ *[A-Za-z0-9._/-]+ *$")]
Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200)]


class Item(BaseModel):
    description: Text = Field(description="What was bought, such as a hotel night or a taxi ride.")
    amount: Decimal = Field(gt=0, lt=10**15, description="The price on the receipt.")
    currency: Text = Field(description="The receipt's currency, as an ISO 4217 code such as USD.", examples=["USD"])
    spent_on: date = Field(description="The day on the receipt, which sets the exchange rate.")


class Line(BaseModel):
    description: str
    amount: Decimal = Field(description="In the currency of the payment.")
    rate_date: date | None = Field(description="The day whose exchange rate was used, if one was needed.")
    policy: str | None = Field(description="The passage of the policy nearest to this item. It is not enforced.")


class Reimbursement(BaseModel):
    claim_id: str
    total: Decimal
    currency: str
    pay_on: date
    already_paid: bool = Field(description="True if the claim was paid earlier, and nothing was paid now.")
    lines: list[Line]
    mailed: bool = Field(default=False, description="Whether the mailer confirmed a message to the claimant.")
    mail_problem: str | None = Field(default=None, description="Why the mail failed. The payment stands all the same.")


@agent.skill(
    effect="idempotent",  # a restart replays it from its journal
    approval=False,  # ledger.pay requires the approval
    sensitive=True,
    tags=["expenses", "receipts"],
    examples=["Reimburse Ada for her trip: a hotel in yen and a dinner in dollars"],
)
async def reimburse(
    claim_id: ClaimId,
    claimant: Text,
    email: EmailStr,
    country: Annotated[Text, Field(examples=["DE"])],
    items: Annotated[list[Item], Field(min_length=1, max_length=50)],
    runtime: Runtime,
) -> Reimbursement:
    """Use to reimburse an employee's expense claim in euros. It pays once a person approves, and mails the claimant.

    Do not use only to convert money or to read the policy, nor for a payment that is no expense claim.

    Args:
        claim_id: The claim's own id. A claim is paid at most once, however often it is sent.
        claimant: Who is paid.
        email: The claimant's address, for the confirmation.
        country: Where the claimant banks, as an ISO 3166 code such as DE. Its holidays move the pay date.
        items: The receipts.
    """
    lines, pay_on = await asyncio.gather(build_lines(items, runtime), compute_pay_date(country, runtime))
    total = sum((line.amount for line in lines), Decimal(0))
    memo = "; ".join(f"{line.description}: {line.amount} {CURRENCY}" for line in lines)

    runtime.write(f"Asking the ledger to pay {total} {CURRENCY} on {pay_on}")
    payment = await LedgerClient(runtime).pay(
        claim_id=claim_id, payee=claimant, amount=total, currency=CURRENCY, pay_on=pay_on, memo=memo
    )
    result = Reimbursement(
        claim_id=claim_id,
        total=total,
        currency=CURRENCY,
        pay_on=payment.pay_on,
        already_paid=payment.already_paid,
        lines=lines,
    )
    if payment.already_paid:
        runtime.write(f"Claim {claim_id} was paid already, so nothing is paid or mailed now")
        return result

    runtime.write(f"Paid {total} {CURRENCY}, due on {payment.pay_on}; mailing {email}")
    try:
        await MailerClient(runtime.with_options(retry=MAIL_RETRY_POLICY)).send(
            to=email, subject=f"Your claim {claim_id} is approved", body=format_confirmation(claimant, result)
        )
        result.mailed = True
    except DeputeError as error:  # a failed task would imply that nothing was paid
        result.mail_problem = str(error)
        runtime.write(f"The claim is paid, but the mail is not confirmed: {error}")
    return result


async def build_lines(items: list[Item], runtime: Runtime) -> list[Line]:
    """Convert each item to `CURRENCY` and find its policy passage, concurrently."""
    convert_skill, search_skill = await asyncio.gather(
        runtime.choose("convert money between currencies"),
        runtime.choose("search the expense policy documents for a passage"),
    )
    currency = CurrencyClient(runtime).with_options(skill=convert_skill)
    library = LibraryClient(runtime).with_options(skill=search_skill)

    async def build_line(item: Item) -> Line:
        money, passages = await asyncio.gather(
            currency.convert(amount=item.amount, source=item.currency, target=CURRENCY, on=item.spent_on),
            library.search(query=item.description, limit=1),
        )
        runtime.write(f"{item.description}: {item.amount} {item.currency} is {money.amount} {CURRENCY}")
        policy = passages[0].text if passages else None
        return Line(description=item.description, amount=money.amount, rate_date=money.rate_date, policy=policy)

    return await asyncio.gather(*map(build_line, items))


async def compute_pay_date(country: str, runtime: Runtime) -> date:
    """Return the date `BUSINESS_DAYS_TO_PAY` business days from today in `country`."""
    clock_skill, calendar_skill = await asyncio.gather(
        runtime.choose("get the current time and today's date"),
        runtime.choose("add business days, skipping public holidays"),
    )
    # A delegation's result is journalled, so a replay on another day computes the same date.
    now = await ClockClient(runtime).with_options(skill=clock_skill).now(zone="UTC")
    calendar = ClockClient(runtime).with_options(skill=calendar_skill)
    return (await calendar.add_business_days(start=now.today, days=BUSINESS_DAYS_TO_PAY, country=country)).day


def format_confirmation(claimant: str, claim: Reimbursement) -> str:
    """Return the body of the confirmation email."""
    paragraphs = [f"Hello {claimant},", f"You will be paid {claim.total} {claim.currency} on {claim.pay_on}."]
    for line in claim.lines:
        rate = f" at the rate of {line.rate_date}" if line.rate_date else ""
        policy = f"\nPolicy: {line.policy}" if line.policy else ""
        paragraphs.append(f"{line.description}: {line.amount} {claim.currency}{rate}{policy}")
    return "\n\n".join(paragraphs)
