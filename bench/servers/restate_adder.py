"""The adder, the chain and the fan-out on Restate's Python SDK, with all services in one process.

A root handler takes the object `{id, a, b}` that wrk sends, and returns the id with the sum.
"""

from typing import Any

import restate

adder, middle, front = restate.Service("adder"), restate.Service("middle"), restate.Service("front")


async def _compute_sum(a: int, b: int) -> int:
    return a + b


def _build_response(call: dict[str, Any], total: int) -> dict[str, Any]:
    return {"id": call["id"], "state": "completed", "sum": total}


@adder.handler()
async def add_operands(_: restate.Context, operands: list[int]) -> int:
    return sum(operands)


@middle.handler()
async def forward_operands(context: restate.Context, operands: list[int]) -> int:
    return await context.service_call(add_operands, operands)


@front.handler()
async def add(_: restate.Context, call: dict[str, Any]) -> dict[str, Any]:
    return _build_response(call, call["a"] + call["b"])


@front.handler()
async def add_in_steps(context: restate.Context, call: dict[str, Any]) -> dict[str, Any]:
    total = call["a"]
    for term in (call["b"], 1, 2, 3, -6):
        total = await context.run_typed("add", _compute_sum, a=total, b=term)
    return _build_response(call, total)


@front.handler()
async def add_via_chain(context: restate.Context, call: dict[str, Any]) -> dict[str, Any]:
    return _build_response(call, await context.service_call(forward_operands, [call["a"], call["b"]]))


@front.handler()
async def fan_out(context: restate.Context, call: dict[str, Any]) -> dict[str, Any]:
    calls = [context.service_call(add_operands, [call["a"], call["b"] + offset]) for offset in range(50)]
    return _build_response(call, (sum([await child for child in calls]) - sum(range(50))) // 50)


app = restate.app([adder, middle, front])
