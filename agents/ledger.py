"""Records at most one payment per claim, in the agent's PostgreSQL database or else in a SQLite file."""

import asyncio
import sqlite3
import threading
import time
from contextlib import closing, suppress
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Annotated, Any

from iso4217 import Currency
from pydantic import AfterValidator, BaseModel, Field, SecretStr, StringConstraints

from depute import Agent, Runtime, SkillError
from depute.settings import Settings

agent = Agent("ledger", "Pays people and keeps the books.")

# Amounts are text, because SQLite's REAL would round them. The primary key prevents a duplicate payment.
SCHEMA = """CREATE TABLE IF NOT EXISTS payments (
    claim_key TEXT PRIMARY KEY, payee_key TEXT NOT NULL, claim_id TEXT NOT NULL, pay_on TEXT NOT NULL,
    made_by TEXT NOT NULL, payee TEXT NOT NULL, amount TEXT NOT NULL, currency TEXT NOT NULL, memo TEXT NOT NULL
)"""
# The no-op update makes RETURNING include an existing payment.
INSERT_PAYMENT = """INSERT INTO payments VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9)
    ON CONFLICT (claim_key) DO UPDATE SET claim_key = excluded.claim_key RETURNING *"""
CONNECTION_PERMITS = threading.Semaphore(4)
RETRY_TIMEOUT_SECONDS = 60
DECIMAL_PLACES = {currency.code: currency.exponent for currency in Currency if currency.exponent is not None}


def validate_currency_code(code: str) -> str:
    """Return `code`, or raise `ValueError` unless it is an ISO 4217 currency with a minor unit."""
    if code not in DECIMAL_PLACES:
        raise ValueError(f"{code!r} is not an ISO 4217 currency code. Pass a code such as EUR")
    return code


def reject_nul(text: str) -> str:
    """Return `text`, or raise `ValueError` if it contains NUL, which PostgreSQL cannot store."""
    if "\0" in text:
        raise ValueError("The ledger cannot store a NUL character. Remove it")
    return text


ClaimId = Annotated[str, StringConstraints(strip_whitespace=True, max_length=64, pattern=r"^ *[A-Za-z0-9._/-]+ *$")]
Payee = Annotated[
    str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200), AfterValidator(reject_nul)
]
CurrencyCode = Annotated[
    str, StringConstraints(strip_whitespace=True, to_upper=True, max_length=40), AfterValidator(validate_currency_code)
]


class Payment(BaseModel):
    claim_id: str
    payee: str
    amount: Decimal
    currency: str
    pay_on: date
    already_paid: bool = Field(description="True if an earlier call made this payment, and this one paid nothing.")


@agent.skill(effect="idempotent", sensitive=True, tags=["payment"], examples=["Pay Ada 120.50 EUR for claim C-1042"])
def pay(
    claim_id: ClaimId,
    payee: Payee,
    amount: Annotated[Decimal, Field(gt=0, lt=10**15)],
    currency: Annotated[CurrencyCode, Field(examples=["EUR"])],
    pay_on: date,
    runtime: Runtime,
    memo: Annotated[str, Field(max_length=20_000), AfterValidator(reject_nul)] = "",
) -> Payment:
    """Use to pay one payee a known amount for one claim. A claim is paid at most once, however often it is sent.

    Do not use for receipts that still need converting or adding up, or to look up what was paid.

    Args:
        claim_id: The claim's own id. Sent again with another payee, amount, currency or memo, it is refused.
        payee: Who is paid.
        amount: How much, with no more decimals than the currency has.
        currency: An ISO 4217 code such as EUR.
        pay_on: The day on which the money is due. If the claim was paid already, the first date stands.
        memo: What the payment is for, for the approver and the books.
    """
    rounded_amount = round(amount, DECIMAL_PLACES[currency])
    if rounded_amount != amount:
        raise SkillError(
            f"{currency} has {DECIMAL_PLACES[currency]} decimals, so {amount} cannot be paid. Round it first."
        )
    details = {"payee": payee, "amount": str(rounded_amount), "currency": currency, "memo": memo}
    keys = claim_id.lower(), payee.lower()
    [row] = execute_sql(INSERT_PAYMENT, *keys, claim_id, pay_on.isoformat(), runtime.idempotency_key, *details.values())
    if changed_fields := [name for name, value in details.items() if row[name] != value]:
        raise SkillError(
            f"Claim {claim_id} was paid already, with another {' and '.join(changed_fields)}. "
            "Nothing was paid now. A new claim needs a new id."
        )
    # A retry after a restart has the same idempotency key, so it does not report its own payment as a duplicate.
    return Payment.model_validate({**row, "already_paid": row["made_by"] != runtime.idempotency_key})


@agent.skill(effect="pure", sensitive=True, tags=["payment", "total"], examples=["How much have we paid Ada?"])
def paid_to(payee: Payee, currency: CurrencyCode = "EUR") -> Decimal:
    """Use when asked for the total paid to one payee. Do not use to make a payment.

    Args:
        payee: The name as it stands in the ledger.
        currency: Only payments made in this currency are counted.
    """
    rows = execute_sql("SELECT amount FROM payments WHERE payee_key = $1 AND currency = $2", payee.lower(), currency)
    return round(sum((Decimal(row["amount"]) for row in rows), Decimal(0)), DECIMAL_PLACES[currency])


@agent.skill(effect="pure", sensitive=True, tags=["bookkeeping"], examples=["Show the daily closing report"])
def daily_report(runtime: Runtime, day: date | None = None) -> dict[str, Decimal]:
    """Use for the ledger's daily closing report, which has one figure for each currency. Do not use for one payee.

    Args:
        day: The due date that the report covers. The default is the previous day in UTC.
    """
    # A tick that starts late still reports the day before the tick.
    day = day or (runtime.scheduled_time or datetime.now(UTC)).date() - timedelta(days=1)
    totals: dict[str, Decimal] = {}
    for row in execute_sql("SELECT currency, amount FROM payments WHERE pay_on = $1", day.isoformat()):
        totals[row["currency"]] = totals.get(row["currency"], 0) + Decimal(row["amount"])
    return totals


agent.add_schedule(daily_report, cron="5 0 * * *", timezone="UTC", missed="all", overlap="wait")


def execute_sql(sql: str, *values: str) -> list[Any]:
    """Execute one idempotent statement, commit it durably, and return its rows."""
    settings = Settings()
    sqlite_path = settings.data / agent.name / "payments.db"
    if settings.database:
        with suppress(FileNotFoundError):
            # Claims in the file could be paid again. Unlike `exists`, `stat` raises for an unreadable directory.
            sqlite_path.stat()
            raise SkillError("The ledger has payments in payments.db. Copy them to PostgreSQL, and move the file.")
        with CONNECTION_PERMITS:
            return asyncio.run(execute_on_postgres(settings.database, sql, *values))
    sqlite_path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with closing(sqlite3.connect(sqlite_path, timeout=RETRY_TIMEOUT_SECONDS)) as connection, connection:
        connection.row_factory = sqlite3.Row
        connection.execute("PRAGMA synchronous = EXTRA")
        connection.execute(SCHEMA)
        return connection.execute(sql, {str(number): value for number, value in enumerate(values, 1)}).fetchall()


async def execute_on_postgres(url: SecretStr, sql: str, *values: str) -> list[Any]:
    """Execute one idempotent statement, and retry connection errors for `RETRY_TIMEOUT_SECONDS`."""
    import asyncpg

    from depute.storage.postgres.database import PostgresDatabase, begin_transaction

    database = PostgresDatabase(url, agent.name)  # the agent's own schema, with durable commits behind a pooler too
    deadline = time.monotonic() + RETRY_TIMEOUT_SECONDS
    while True:
        try:
            connection = await database.connect()
            try:
                async with asyncio.timeout(10):
                    async with begin_transaction(connection):  # the lock serializes concurrent CREATE TABLE statements
                        await connection.execute(f"SELECT pg_advisory_xact_lock(hashtext('payments')); {SCHEMA}")
                    return await connection.fetch(sql, *values)
            finally:
                connection.terminate()
        # A payment whose response was lost may have been committed. Only a retry can determine that.
        except OSError, asyncpg.InterfaceError, asyncpg.PostgresConnectionError, asyncpg.OperatorInterventionError:
            if time.monotonic() > deadline:
                raise
            await asyncio.sleep(0.5)
