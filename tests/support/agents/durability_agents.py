"""In-process agents for the durability tests, and helpers that inspect their tasks."""

import asyncio
import threading
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import suppress

from depute import Agent, Runtime
from depute.protocol.delegation import get_task_info
from support.waiting import wait_until

front, bank = Agent("front", "Coordinates."), Agent("bank", "Pays.")
REPLAYABLE = {"effect": "idempotent", "approval": False, "description": "A test skill."}
effects = Counter()
resume_event = threading.Event()


async def block_until_released(name):
    effects[f"held {name}"] += 1
    while not resume_event.is_set():
        await asyncio.sleep(0.01)


@front.skill(**REPLAYABLE)
async def relay(skill: str, arguments: dict, runtime: Runtime) -> object:
    return await runtime.delegate(skill, arguments)


front.skill(relay, name="relay_with_timeout", timeout=1.5, **REPLAYABLE)


@front.skill(**REPLAYABLE)
async def abandon_payment(runtime: Runtime) -> str:
    with suppress(TimeoutError):
        await asyncio.wait_for(runtime.delegate("bank.pay", {"amount": 11}), 0.5)
    return await runtime.ask_caller("Another plan?")


@front.skill(approval=False, description="A test skill.")
async def pay_when_released(runtime: Runtime) -> int:
    await block_until_released("pay_when_released")
    return await runtime.delegate("bank.pay", {"amount": 1})


@front.skill(effect="pure", description="A test skill.")
async def choose_and_delegate(runtime: Runtime) -> str:
    choice = await runtime.choose("tell the weather")
    await runtime.ask_caller(choice.agent)
    return await runtime.delegate(choice)


@bank.skill(approval=lambda amount: amount > 10, description="A test skill.")
async def pay(amount: int) -> int:
    effects["paid"] += 1
    return amount


@bank.skill(**REPLAYABLE)
async def book() -> str:
    await block_until_released("book")
    effects["booked"] += 1
    return "booked"


@bank.skill(**REPLAYABLE)
async def ask(runtime: Runtime) -> str:
    answer = await runtime.ask_caller("Who?")
    effects[f"heard {answer}"] += 1
    return answer


@bank.skill(approval=False, timeout=0.05, description="A test skill.")
async def exceed_timeout() -> None:
    await block_until_released("exceed_timeout")


@bank.skill(approval=False, description="A test skill.")
async def return_wrong_type() -> int:
    return "no number"


@bank.skill(effect="pure", description="A test skill.")
async def count(to: int, size: int = 1, pause_at: int = -1) -> AsyncIterator[list]:
    for number in range(to):
        if number == pause_at:
            await block_until_released("count")
        yield [number, "x" * size]


@bank.skill(effect="pure", timeout=0.5, concurrency=1, description="A test skill.")
async def queue(asks: bool, runtime: Runtime) -> bool:
    await (runtime.ask_caller("Who?") if asks else asyncio.sleep(0.2))
    return asks


def reset_state():
    effects.clear()
    resume_event.clear()


def wait_until_paused(handle):
    wait_until(lambda: handle.refresh() and handle.waits)
    return handle


def get_state(handle):
    return handle.refresh().status.state.label


def get_effects(handle):
    return [(effect.skill, effect.outcome) for effect in get_task_info(handle.refresh()).effects or ()]


def build_rpc_request(method, params):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
