"""Selects the skill of a loop without a model, asks the user where needed, and records the answer.

A replay matches a journaled question by its text, so the wording of the questions must not change.
"""

from depute.errors import NoChoice
from depute.planning.delegator import MAX_QUERY_CHARACTERS, Delegator, RankedSkill, confirm_call
from depute.planning.text import truncate_text
from depute.protocol.directory import Match
from depute.protocol.tools import Tool
from depute.ranking.selection import list_candidates, select_best_match

_NO_SKILL = "none"


async def select_skill(delegator: Delegator, request: str, ranked_skills: list[RankedSkill]) -> Tool:
    """Return the skill for `request`. Raises `NoChoice` if there is none, or if the user accepts none."""
    tools, matches = {skill.match.name: skill.tool for skill in ranked_skills}, [skill.match for skill in ranked_skills]
    # A ranking that 0.1.0 journaled has no confidence, and its replay must make no call that 0.1.0 did not make.
    has_confidence = all(match.confidence is not None for match in matches)
    candidates = list_candidates(matches) if has_confidence else []
    try:
        choice = select_best_match(request, matches)
    except NoChoice as error:
        if not (tool := await _offer_candidates(delegator, candidates, tools)):
            raise (NoChoice("No skill was confirmed.") if candidates else error) from None
    else:
        tool = tools[choice.name]
        delegator.report_progress(f"decide    the chooser picks {tool.name} ({choice.why})")
        if tool.effect == "pure":
            return tool
        if not await confirm_call(delegator, tool, f"{tool.name} fits best. Use it?"):
            others = [match for match in candidates if match.name != choice.name]
            if not (tool := await _offer_candidates(delegator, others, tools)):
                raise NoChoice(f"{choice.name} was not confirmed.")
    if has_confidence:
        await delegator.record_choice(request[:MAX_QUERY_CHARACTERS], tool.name)
    return tool


async def _offer_candidates(delegator: Delegator, candidates: list[Match], tools: dict[str, Tool]) -> Tool | None:
    if not candidates:
        return None
    names = [match.name for match in candidates]
    delegator.report_progress(f"decide    the chooser offers {', '.join(names)}")
    if len(names) == 1:
        tool = tools[names[0]]
        question = f"{tool.name} may fit. Use it?"
        if tool.effect != "pure":
            return tool if await confirm_call(delegator, tool, question) else None
        answer = await delegator.ask_user(f"{question} {_summarize_tool(tool)}", {"type": "boolean"})
        return tool if answer is True else None
    lines = [
        f"- {name} ({'changes nothing' if tools[name].effect == 'pure' else 'may change something'}): "
        + _summarize_tool(tools[name])
        for name in names
    ]
    question = "\n".join([f"Which skill do you want? Answer with its name, or {_NO_SKILL}.", *lines])
    answer = await delegator.ask_user(question, {"type": "string", "enum": [*names, _NO_SKILL]})
    return tools[answer] if answer in names else None


def _summarize_tool(tool: Tool) -> str:
    return truncate_text(tool.description.partition("\n")[0])
