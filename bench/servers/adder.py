"""The Depute agent under test, written with the public API only."""

from collections.abc import AsyncIterator

from pydantic import BaseModel

from depute import Agent, Runtime

agent = Agent("adder", "Adds integers.")


@agent.skill(effect="pure")
async def add(a: int, b: int) -> int:
    """Use to add two integers."""
    return a + b


@agent.skill(effect="consequential", approval=False)
async def add_consequential(a: int, b: int) -> int:
    """Use to add two integers at most once."""
    return a + b


@agent.skill(effect="consequential")
async def add_with_approval(a: int, b: int) -> int:
    """Use to add two integers after an approval."""
    return a + b


@agent.skill(effect="pure")
def add_sync(a: int, b: int) -> int:
    """Use to add two integers in a synchronous function."""
    return a + b


@agent.skill(effect="idempotent", approval=False)
async def add_in_steps(a: int, b: int, runtime: Runtime) -> int:
    """Use to add two integers in five journaled steps."""
    for term in (b, 1, 2, 3, -6):
        a = await runtime.step(add, a, term)
    return a


@agent.skill(effect="pure")
async def stream_numbers(chunk_count: int) -> AsyncIterator[str]:
    """Use to stream consecutive integers as text."""
    for number in range(chunk_count):
        yield f"{number} "


@agent.skill(effect="pure")
async def echo_text(value: str) -> str:
    """Use to echo a string."""
    return value


class Row(BaseModel):
    id: int
    name: str
    note: str


@agent.skill(effect="pure")
async def echo_rows(value: list[Row]) -> list[Row]:
    """Use to echo a list of rows."""
    return value


class Section(BaseModel):
    title: str
    rows: list[Row]


class Document(BaseModel):
    sections: list[Section]


@agent.skill(effect="pure")
async def add_with_document(a: int, b: int, document: Document) -> int:
    """Use to add two integers that arrive with a nested document."""
    return a + b
