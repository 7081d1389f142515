"""The simulated agents. `runtime.config` is the `Process` that runs them."""

from typing import Any

from depute import Agent, RetryPolicy, Runtime, SkillError
from simulation.interpreter import Interpreter, pay, pay_unreliably, sleep_checked

parent = Agent("parent", "Runs generated programs.")
child = Agent("child", "Makes payments.")


@parent.skill(effect="idempotent", approval=False, name="run_resident")
@parent.skill(effect="idempotent", approval=False, name="run_evictable", evictable=True)
async def run_program(runtime: Runtime) -> Any:
    """Run the world's program."""
    program = runtime.config.world.program
    result = await Interpreter(runtime).run_scope(program.root)
    if program.fails:
        raise SkillError("The program fails.")
    return result


@child.skill(effect="idempotent", approval=False, evictable=True)
async def transfer_later(label: str, seconds: float, runtime: Runtime) -> str:
    """Sleep, and then make one payment."""
    await sleep_checked(runtime, seconds)
    return await runtime.step(pay, runtime, label)


@child.skill(effect="idempotent", approval=False, name="transfer_unreliably")
@child.skill(effect="idempotent", approval=False, name="transfer_with_retry", retry=RetryPolicy(initial_interval=1.5))
async def transfer_twice(label: str, runtime: Runtime) -> list[str]:
    """Make two payments. The response to the second one is lost once."""
    receipt = await runtime.step(pay, runtime, f"{label}.a")
    try:
        return [receipt, await runtime.step(pay_unreliably, runtime, f"{label}.b")]
    except ConnectionError as error:  # an unexpected error would be logged with its traceback
        raise SkillError("The provider did not respond") from error


@child.skill(effect="idempotent", approval=False)
async def transfer(label: str, amount: int, asks: bool, fails: bool, runtime: Runtime) -> list[str | None]:
    """Make one payment."""
    answer = await runtime.ask_caller(f"Transfer {label}?") if asks else None
    if fails:
        raise SkillError(f"{label} was refused")
    return [await runtime.step(pay, runtime, label, amount), answer]
