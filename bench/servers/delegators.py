"""Depute agents that delegate to the adder, for the chain and fan-out cases."""

import asyncio

from depute import Agent, Runtime

front = Agent("front", "Delegates additions.")
middle = Agent("middle", "Forwards additions to the adder.")


@front.skill(effect="pure")
async def add_via_chain(a: int, b: int, runtime: Runtime) -> int:
    """Use to add two integers through a chain of two other agents."""
    return await runtime.delegate("middle.add", {"a": a, "b": b}, returns=int)


@front.skill(effect="pure")
async def fan_out(a: int, b: int, runtime: Runtime) -> int:
    """Use to add two integers with 50 concurrent delegations."""
    calls = (runtime.delegate("adder.add", {"a": a, "b": b + offset}, returns=int) for offset in range(50))
    return (sum(await asyncio.gather(*calls)) - sum(range(50))) // 50


@middle.skill(effect="pure")
async def add(a: int, b: int, runtime: Runtime) -> int:
    """Use to add two integers by delegating to the adder."""
    return await runtime.delegate("adder.add", {"a": a, "b": b}, returns=int)


@front.skill(effect="consequential", approval=False)
async def add_via_consequential_chain(a: int, b: int, runtime: Runtime) -> int:
    """Use to add two integers at most once, through a chain of two other agents."""
    return await runtime.delegate("middle.add_consequential", {"a": a, "b": b}, returns=int)


@middle.skill(effect="consequential", approval=False)
async def add_consequential(a: int, b: int, runtime: Runtime) -> int:
    """Use to add two integers at most once, by delegating to the adder."""
    return await runtime.delegate("adder.add_consequential", {"a": a, "b": b}, returns=int)
