"""The agent of test_replicas.py. An effect is a line in a file. Creating the file NAME releases the call NAME."""

import asyncio
import os
from collections.abc import AsyncIterator
from pathlib import Path

from depute import Agent, Runtime

EFFECTS_DIRECTORY = Path(os.environ["EFFECTS_DIRECTORY"])
agent = Agent("bank", "Pays.")


def record_effect(effect: str) -> None:
    with (EFFECTS_DIRECTORY / "effects").open("a") as file:
        file.write(f"{effect}\n")


async def block_until_released(name):
    record_effect(f"held {name}")
    while not (EFFECTS_DIRECTORY / name).exists():
        await asyncio.sleep(0.02)


@agent.skill(approval=lambda gated: gated)
async def pay(name: str, gated: bool = False, slow: bool = False) -> str:
    """Pays."""
    record_effect(f"paid {name}")
    if slow:
        await block_until_released(name)
    return name


@agent.skill(effect="idempotent", approval=False)
async def book(name: str, runtime: Runtime) -> int:
    """Opens and closes a booking, and returns the id of the process that closed it."""
    await runtime.step(record_effect, f"opened {name}")
    await block_until_released(name)
    await runtime.step(record_effect, f"closed {name}")
    return os.getpid()


@agent.skill(effect="pure")
async def count(name: str) -> AsyncIterator[int]:
    """Counts, with a pause."""
    for number in range(50):
        if number == 3:
            await block_until_released(name)
        yield number
        await asyncio.sleep(0.002)


@agent.skill(effect="pure")
async def talk(runtime: Runtime, turns: int = 1) -> AsyncIterator[str]:
    """Yields each answer."""
    for turn in range(turns):
        yield await runtime.ask_caller(f"Turn {turn}?")


@agent.skill(effect="idempotent", approval=False)
async def reserve(name: str, runtime: Runtime) -> str:
    """Adds three compensations, of which the second blocks, and then asks."""
    runtime.add_compensation(lambda: record_effect(f"released first {name}"))
    runtime.add_compensation(block_until_released, name)
    runtime.add_compensation(record_effect, f"released last {name}")
    return await runtime.ask_caller("Keep it?")


async def pay_later(name: str, runtime: Runtime) -> None:
    """Pays after two seconds."""
    await runtime.sleep(2)
    record_effect(f"paid {name}")


agent.skill(pay_later, effect="idempotent", approval=False)
agent.skill(pay_later, name="pay_later_evicted", effect="idempotent", approval=False, evictable=True)
