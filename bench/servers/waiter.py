"""An agent whose tasks wait, for the scale benchmarks. An addition returns a + b + 1 once its wait is resolved."""

from datetime import UTC, datetime

from depute import Agent, Runtime, SkillError

agent = Agent("waiter", "Adds integers after a wait.")


@agent.skill(name="approval", effect="consequential")
async def add_after_approval(a: int, b: int) -> int:
    """Use to add integers after an approval."""
    return a + b + 1


@agent.skill(effect="idempotent", approval=False, evictable=True)
async def sleep_until(due_at: datetime, runtime: Runtime) -> None:
    """Use to sleep until a time. The task fails if its timer fires early."""
    await runtime.sleep_until(due_at)
    if datetime.now(UTC) < due_at:
        raise SkillError(f"The timer fired before {due_at}.")


async def add_after_question(a: int, b: int, runtime: Runtime) -> int:
    """Use to add two integers and a third that the caller provides."""
    return a + b + await runtime.ask_caller("What is the third integer?", int)


async def add_in_child(a: int, b: int, runtime: Runtime) -> int:
    """Use to add integers in a child task that requires approval."""
    return await runtime.delegate("adder.add_with_approval", {"a": a, "b": b}, returns=int) + 1


agent.skill(add_after_question, name="question_consequential", effect="consequential", approval=False)
agent.skill(add_after_question, name="question_idempotent", effect="idempotent", approval=False)
agent.skill(add_after_question, name="question_evictable", effect="idempotent", approval=False, evictable=True)
agent.skill(add_in_child, name="child", effect="idempotent", approval=False)
agent.skill(add_in_child, name="child_evictable", effect="idempotent", approval=False, evictable=True)
