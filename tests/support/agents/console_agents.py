"""An agent whose skills reach each state that the console's task pages show."""

import asyncio
import threading
from datetime import timedelta
from types import SimpleNamespace

from depute import Agent, OutcomeUnknown, RetryPolicy, Runtime, SkillError


def create_shop():
    """Return the agent. Its `config` holds the effects so far, and the switches that its skills read."""
    state = SimpleNamespace(effects=[], is_carrier_up=False, has_started=threading.Event(), may_end=threading.Event())
    shop = Agent("shop", "Takes orders.", config=state)

    @shop.skill(effect="pure")
    async def check(amount: int) -> int:
        """Check an amount."""
        return amount

    @shop.skill(effect="pure")
    async def claim(employee: str, amount: int, runtime: Runtime) -> int:
        """File a claim."""
        return await runtime.delegate("shop.check", {"amount": amount}) if amount > 68 else amount

    @shop.skill(approval=False)
    async def charge(amount: int) -> int:
        """Charge a card."""
        state.effects.append(f"charge {amount}")
        return amount

    @shop.skill(approval=False)
    async def wire(amount: int) -> int:
        """Wire money. The first attempt for each amount gets no response."""
        state.effects.append(f"wire {amount}")
        if state.effects.count(f"wire {amount}") == 1:
            raise OutcomeUnknown("The bank did not respond")
        return amount

    @shop.skill(effect="pure")
    async def book_pickup() -> str:
        """Book a pickup."""
        if not state.is_carrier_up:
            raise SkillError("The carrier is closed.")
        return "booked"

    @shop.skill(effect="idempotent", approval=False)
    async def order(amount: int, runtime: Runtime) -> str:
        """Charge, then book a pickup."""
        await runtime.delegate("shop.charge", {"amount": amount})
        await runtime.map("shop.check", [{"amount": index} for index in range(12)])
        return await runtime.delegate("shop.book_pickup")

    @shop.skill(approval=False)
    def print_label() -> None:
        """Print a label in a thread, which a cancellation cannot interrupt."""
        state.has_started.set()
        state.may_end.wait(60)
        state.effects.append("label")

    @shop.skill(effect="idempotent", approval=False)
    async def ship(runtime: Runtime) -> None:
        """Print a label while a question is open."""
        await asyncio.gather(runtime.delegate("shop.print_label"), runtime.ask_caller("Which carrier?"))

    @shop.skill
    async def refund(amount: int) -> int:
        """Refund an amount, with an approval."""
        state.effects.append(f"refund {amount}")
        return amount

    def release_stock() -> None:
        raise SkillError("The warehouse refused.")

    def request_quote() -> None:
        state.effects.append("quote")
        if state.effects.count("quote") < 3:
            raise ConnectionError

    @shop.skill(effect="idempotent", approval=False)
    async def fulfill(runtime: Runtime) -> None:
        """Use a compensation, retries, a timer, a map and signals."""
        runtime.add_compensation(release_stock)
        await runtime.with_options(retry=RetryPolicy(initial_interval=0.01)).step(request_quote)
        await runtime.sleep(0.01)
        await runtime.map("shop.check", [{"amount": index} for index in range(3)])
        await runtime.wait_for_signal("paid", timeout=timedelta(days=2))

    return shop
