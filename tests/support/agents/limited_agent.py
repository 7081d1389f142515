"""An agent for the tests of limits, which also runs as a process of its own."""

from typing import Any
from uuid import UUID

from depute import Agent, Runtime

agent = Agent("lab", "Takes large things.")


@agent.skill(effect="pure")
async def echo(value: Any) -> dict[str, Any]:
    """Repeats a value."""
    return {"value": value}


@agent.skill(effect="pure")
async def count(words: list[str] | None = None, ids: list[UUID] | None = None, text: str = "") -> int:
    """Counts."""
    return len(words or ids or text)


@agent.skill(effect="pure")
async def nest(levels: int) -> Any:
    """Returns nested lists."""
    value = []
    for _ in range(levels - 1):
        value = [value]
    return value


@agent.skill
async def order(runtime: Runtime) -> str:
    """Waits for approval, and then asks its caller."""
    return await runtime.ask_caller("Which size?")
