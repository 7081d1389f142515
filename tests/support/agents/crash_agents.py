"""Agents for the tests that kill processes. An effect is an empty file, which can be created on a full disk."""

import asyncio
import os
import signal
import tempfile
import threading
from collections.abc import AsyncIterator
from pathlib import Path

from depute import Agent, Runtime

EFFECTS_DIRECTORY = Path(os.environ["EFFECTS_DIRECTORY"])
front, bank = Agent("front", "Takes claims."), Agent("bank", "Pays.")
REPLAYABLE = {"effect": "idempotent", "approval": False}


def record_effect(name: str) -> None:
    os.close(tempfile.mkstemp(prefix=f"{name}@", dir=EFFECTS_DIRECTORY)[0])


async def block_until_released(name):
    record_effect(f"held {name}")
    while not (EFFECTS_DIRECTORY / "released").exists():
        await asyncio.sleep(0.05)


@front.skill(**REPLAYABLE)
async def claim(name: str, runtime: Runtime, amount: int = 1, slow: bool = False) -> list:
    """Books and pays concurrently, and then blocks until released."""
    payment = runtime.delegate("bank.pay", {"name": name, "amount": amount, "slow": slow})
    _, receipt = await asyncio.gather(runtime.step(record_effect, f"booked {name}"), payment)
    await block_until_released(f"claim {name}")
    return [receipt]


@front.skill(**REPLAYABLE)
async def relay(name: str, runtime: Runtime) -> str:
    """Waits for its child."""
    return await runtime.delegate("bank.echo", {"name": name})


@bank.skill(approval=lambda amount: amount > 10)
async def pay(name: str, amount: int = 1, slow: bool = False) -> str:
    """Pays."""
    record_effect(f"paid {name}")
    if slow:
        await block_until_released(f"pay {name}")
    return f"receipt {name}"


@bank.skill(effect="pure")
async def echo(name: str) -> str:
    """Blocks until released."""
    await block_until_released(f"echo {name}")
    return name


@bank.skill(effect="pure")
async def count() -> AsyncIterator[int]:
    """Yields ten numbers, and blocks halfway until released."""
    for number in range(10):
        if number == 5:
            await block_until_released("count")
        yield number


@bank.skill(effect="pure")
async def sleep(seconds: int) -> int:
    """Sleeps."""
    return await asyncio.sleep(seconds, seconds)


@bank.skill(effect="pure")
async def crash() -> None:
    """Kills its own process."""
    await asyncio.sleep(0.1)
    record_effect("crashed")
    os.kill(os.getpid(), signal.SIGKILL)


@bank.skill(effect="pure")
async def ask(runtime: Runtime, crashes: bool = False) -> str:
    """Asks its caller, and with `crashes` kills its process while waiting."""
    answer, *_ = await asyncio.gather(runtime.ask_caller("Who?"), *([runtime.step(crash)] if crashes else []))
    return answer


@bank.skill(approval=False)
def block_forever() -> None:
    """Never returns."""
    record_effect("stuck")
    threading.Event().wait()
