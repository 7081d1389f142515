"""The three agents that process a claim. Each side effect appends a line to a file in the working directory."""

import asyncio
import random
from datetime import UTC, datetime, timedelta
from pathlib import Path

from depute import Agent, Runtime, SkillError

REVIEW_SIGNAL_VALUES = (0, 1)

claims = Agent("claims", "Processes claims.")
rates = Agent("rates", "Converts money.")
bank = Agent("bank", "Pays claims and sends receipts.")


@claims.skill(effect="idempotent", approval=False, evictable=True)
async def process_claim(claim_id: int, dollars: int, is_valid: bool, runtime: Runtime) -> int:
    """Use to reserve funds for a claim, wait for its review, and pay it and send its receipt."""
    await runtime.delegate("bank.reserve", {"claim_id": claim_id})
    runtime.add_compensation("bank.release", {"claim_id": claim_id})
    seconds = random.Random(claim_id).uniform(0, 1.5)  # a third are long enough for an eviction
    due_at = await runtime.now() + timedelta(seconds=seconds)
    await runtime.sleep(seconds)
    await runtime.step(_record_timer, claim_id, due_at, runtime)
    for _ in REVIEW_SIGNAL_VALUES:
        value = await runtime.wait_for_signal("review", returns=int)
        await runtime.step(_record_signal, claim_id, value, runtime)
    if not is_valid:
        raise SkillError(f"Claim {claim_id} is invalid.")
    converter = await runtime.choose("convert dollars to euros")
    euros = await runtime.delegate(converter, {"dollars": dollars}, returns=int)
    await runtime.delegate("bank.pay", {"claim_id": claim_id, "euros": euros})
    await runtime.delegate("bank.send_receipt", {"claim_id": claim_id})
    return euros


@rates.skill(effect="pure")
async def convert(dollars: int) -> int:
    """Use to convert dollars to euros."""
    await _simulate_latency(dollars)
    return 2 * dollars


@bank.skill(effect="idempotent", approval=False)
async def reserve(claim_id: int, runtime: Runtime) -> None:
    """Use to reserve the funds for one claim."""
    await _record_effect("reservations", f"{claim_id} 0 {runtime.idempotency_key}")


@bank.skill(effect="idempotent", approval=False)
async def release(claim_id: int, runtime: Runtime) -> None:
    """Use to release the funds of a claim that was not completed."""
    await _record_effect("releases", f"{claim_id} 0 {runtime.idempotency_key}")


@bank.skill(effect="idempotent")
async def pay(claim_id: int, euros: int, runtime: Runtime) -> None:
    """Use to pay one claim."""
    # The audit counts requests with the same idempotency key as one payment, as a payment provider does.
    await _record_effect("payments", f"{claim_id} {euros} {runtime.idempotency_key}")


@bank.skill(effect="consequential")
async def send_receipt(claim_id: int) -> None:
    """Use to send the receipt of one claim."""
    await _record_effect("receipts", str(claim_id))


async def _record_timer(claim_id: int, due_at: datetime, runtime: Runtime) -> None:
    delay_microseconds = (datetime.now(UTC) - due_at) // timedelta(microseconds=1)
    await _record_effect("timers", f"{claim_id} {delay_microseconds} {runtime.idempotency_key}")


async def _record_signal(claim_id: int, value: int, runtime: Runtime) -> None:
    await _record_effect("signals", f"{claim_id} {value} {runtime.idempotency_key}")


async def _record_effect(file_name: str, line: str) -> None:
    """Sleeps before and after the write, so that a kill can occur on either side of it."""
    await _simulate_latency(line)
    with Path(file_name).open("a") as file:
        file.write(f"{line}\n")
    await _simulate_latency(line)


async def _simulate_latency(seed: int | str) -> None:
    """The delay depends on `seed`, so that concurrent claims do not run in lockstep."""
    await asyncio.sleep(random.Random(seed).uniform(0, 0.25))
