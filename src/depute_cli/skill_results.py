"""Prints the skills' own results beside a model's answer, so that the user can check the answer against them."""

import asyncio
import sys
from collections.abc import Sequence

from depute.client.network import Network
from depute.errors import DeputeError
from depute.planning.delegator import SkillResult, Usage
from depute.planning.results import extract_attachments
from depute.planning.text import truncate_text
from depute.protocol.base import to_data
from depute.protocol.delegation import Step
from depute.remote.result_parts import get_parts_value
from depute_cli.terminal import collapse_whitespace, format_count, format_json, print_message

_MAX_VALUE_CHARACTERS = 2000
_FETCH_TIMEOUT_SECONDS = 10


async def fetch_skill_results(network: Network, steps: Sequence[Step]) -> list[SkillResult] | None:
    """Return the outcome of each call in the assistant's `steps`, or None if it used no model.

    Each result is read from its own agent with the user's token, so that agent's access rules apply.
    """
    if not Usage.from_steps(steps).turns:
        return None
    return await asyncio.gather(*(_fetch_skill_result(network, step) for step in steps if step.kind == "delegate"))


async def _fetch_skill_result(network: Network, step: Step) -> SkillResult:
    if not step.task_id:
        return SkillResult(step.name, None, error="The call started no task.")
    try:
        async with asyncio.timeout(_FETCH_TIMEOUT_SECONDS):
            handle = await network.attach(step.task_id)
    except (DeputeError, TimeoutError) as error:
        reason = str(error) or f"Its agent did not respond within {_FETCH_TIMEOUT_SECONDS} s."
        return SkillResult(step.name, None, error=f"Task {step.task_id} cannot be read. {reason}")
    arguments = to_data(get_parts_value(handle.task.history[0].parts)) if handle.task.history else None
    try:
        return SkillResult(step.name, arguments, to_data(handle.result()), handle.get_accompanying_text())
    except DeputeError as error:
        return SkillResult(step.name, arguments, error=str(error))


def print_skill_results(results: Sequence[SkillResult]) -> None:
    """Print `results` on stderr. Values are JSON on one line, so that no result can imitate another."""
    sys.stdout.flush()  # the results follow the answer even if both streams go to one pipe
    print_message(f"The model made {format_count(len(results), 'skill call')}{':' if results else '.'}", style="cyan")
    for result in results:
        arguments = "" if result.arguments is None else f" {_format_value(result.arguments)}"
        print_message(f"  {collapse_whitespace(result.skill)}{arguments}")
        if result.error is not None:
            print_message(f"    error:  {_format_value(result.error)}", style="red")
            continue
        print_message(f"    result: {_format_value(result.value)}")
        if result.text:
            print_message(f"    note:   {_format_value(result.text)}")


def _format_value(value: object) -> str:
    data = None if value is None else extract_attachments(value, attach=False)[0]
    return truncate_text(format_json(data, indent=None), _MAX_VALUE_CHARACTERS)
