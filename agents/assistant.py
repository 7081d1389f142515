"""Handles natural-language requests. The model in DEPUTE_MODEL selects the skills, or else the chooser does."""

from typing import Any

from depute import Agent, Message, Runtime, SkillError

agent = Agent("assistant", "Takes a request in plain words, and gets it done by the other agents.")


# It has no effect of its own, and each skill that it calls keeps its own approval requirement.
@agent.on_message(effect="idempotent", approval=False, tags=["assistant"], examples=["Ask the assistant"])
async def ask(message: Message, runtime: Runtime) -> Any:
    """Use to hand the assistant any request in plain words. Do not use if you know which skill you need."""
    history = [entry for entry in await runtime.state.messages() if entry.task_id != runtime.task_id]
    answer = await runtime.ask(message.text, earlier=history)
    if answer.outcome != "answered":
        raise SkillError(answer.value, state="rejected" if answer.outcome == "refused" else "failed")
    return answer.value
