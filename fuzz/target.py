"""The agent under test."""

from collections.abc import AsyncIterator
from datetime import date
from decimal import Decimal
from typing import Any, Literal

from pydantic import BaseModel

from depute import Agent, File, Runtime

agent = Agent("target", "Accepts arguments of many types.")


class Item(BaseModel):
    name: str
    price: Decimal
    day: date | None = None
    children: list[Item] = []


@agent.skill(effect="pure")
async def add(a: int, b: float = 0) -> str:
    """Adds two numbers."""
    return f"{a} + {b}"


@agent.skill(effect="pure")
async def echo(value: Any) -> AsyncIterator[Any]:
    """Repeats a value."""
    yield value


@agent.skill(effect="pure")
async def ask_length(file: File, runtime: Runtime) -> int:
    """Asks the caller for the length of a file."""
    return await runtime.ask_caller("How long?", int)


@agent.skill
async def order(items: list[Item], size: Literal["small", "large"] | int = "small") -> int:
    """Orders items."""
    return len(items)
