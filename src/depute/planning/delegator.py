"""The interface between a planning loop and the program or skill that runs it, and the loop's result types."""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Protocol

from pydantic import Field

from depute.errors import DeputeError
from depute.planning.text import truncate_text
from depute.protocol.base import Json
from depute.protocol.choices import Requester
from depute.protocol.delegation import Candidate, Step, TaintLabel
from depute.protocol.directory import Match, RankingRequest
from depute.protocol.tools import Tool

ASSISTANT_SKILL = "assistant.ask"
"""This skill runs the loop, so searches exclude it: by calling it, a model would get a second turn and token budget."""

_SEARCH_LIMIT = 8
MAX_QUERY_CHARACTERS = 2000


@dataclass(frozen=True, slots=True)
class RankedSkill:
    """A search result. Journals store it as JSON, so the field names must not change."""

    match: Match
    tool: Tool


@dataclass(frozen=True, slots=True)
class ModelTurn:
    """The result of one request to a model."""

    step: Step
    response: Json
    """The serialized Pydantic AI response, including the signatures that the provider requires in later requests."""
    untrusted: bool
    """Whether the response may contain content from the provider's own tools, such as web search."""


class CallFailed(DeputeError):
    """A skill call failed. The model or user sees the message; `violations` maps argument paths to their errors."""

    def __init__(self, message: str, violations: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.violations = violations or {}


class Delegator(Protocol):
    """Does a loop's I/O through a `Network` or a `Runtime`. It has no approval method, so a model cannot approve."""

    async def search_skills(self, query: str) -> list[RankedSkill]:
        """Return the top skills for `query`, in descending order of score."""

    async def record_choice(self, need: str, skill: str) -> None:
        """Record that the user confirmed `skill` for `need`. A failure does not end the loop."""

    async def request_turn(self, request: Callable[[], Awaitable[ModelTurn]]) -> ModelTurn:
        """Await `request()`, or replay its journaled result. An untrusted turn taints all later calls."""

    async def call_skill(self, tool: Tool, arguments: Any) -> Any:
        """Call `tool`, wait for any approvals and input that it needs, and return its result. Raises `CallFailed`."""

    async def ask_user(self, question: str, schema: Json) -> Any:
        """Return the user's answer to `question`. `schema` is the JSON Schema of the answer."""

    def report_progress(self, line: str) -> None:
        """Emit `line` as a progress update."""


@dataclass(frozen=True, slots=True)
class Usage:
    """The number of model requests in a loop, and their token counts."""

    turns: int = 0
    input_tokens: int = 0
    output_tokens: int = 0

    @classmethod
    def from_steps(cls, steps: Iterable[Step]) -> Usage:
        """Sum the usage of the model turns among `steps`."""
        turns = [step for step in steps if step.kind == "model"]
        return cls(
            len(turns), sum(turn.input_tokens or 0 for turn in turns), sum(turn.output_tokens or 0 for turn in turns)
        )

    @property
    def tokens(self) -> int:
        """The sum of input and output tokens."""
        return self.input_tokens + self.output_tokens

    def __str__(self) -> str:
        turns = f"{self.turns} model turn{'s' * (self.turns != 1)}"
        return f"{turns}, {self.input_tokens:,} tokens in, {self.output_tokens:,} out"


@dataclass(frozen=True, slots=True)
class SkillResult:
    """The outcome of one call that a model made, as the skill reported it. Journals store the field names."""

    skill: str
    """The qualified name, `agent.skill`."""
    arguments: Any
    """The arguments that the model sent."""
    value: Any = None
    """The skill's result as JSON data, or None if the call failed."""
    text: str = ""
    """The text that accompanied the result, such as the notice that an approver edited the arguments."""
    error: str | None = None
    """Why the call has no result, or None if it completed."""


AnswerOutcome = Literal["answered", "refused", "failed", "turn_limit", "token_limit"]
HistoryEntry = tuple[Literal["person", "assistant"], str]
"""The role and the text of one message in a conversation."""


@dataclass(slots=True)
class Answer:
    """The result of `Network.ask` and `Runtime.ask`. Pass it as `after=` to continue the conversation."""

    # A step can return an Answer, so the aliases pin the keys that journals store.
    outcome: AnswerOutcome
    value: Any
    """The model's text, or the skill's result if there is no model. If `outcome` is not `answered`, the reason."""
    usage: Usage = Usage()
    taint_labels: Annotated[list[TaintLabel], Field(alias="marks")] = field(default_factory=list)
    """Whether the loop has read untrusted or sensitive content."""
    history: Annotated[list[HistoryEntry], Field(alias="said")] = field(default_factory=list)
    """The conversation, including this answer."""
    results: Annotated[list[SkillResult], Field(exclude_if=lambda results: not results)] = field(default_factory=list)
    """The model's calls for this request, in the order that it made them. Unlike `value`, no model wrote these."""


async def find_ranked_skills(
    query: str,
    rank: Callable[[RankingRequest], Awaitable[list[Match]]],
    get_tool: Callable[[str], Awaitable[Tool]],
    *,
    excluded_skill: str = ASSISTANT_SKILL,
    only_pure: bool = False,
    requester: Requester | None = None,
) -> tuple[list[RankedSkill], Step]:
    """Return the top skills for `query` other than `excluded_skill`, and the step that records the search."""
    started, query = datetime.now(UTC), query[:MAX_QUERY_CHARACTERS]
    without = [ASSISTANT_SKILL, excluded_skill]
    matches = await rank(
        RankingRequest(text=query, only_pure=only_pure, without=without, limit=_SEARCH_LIMIT, requester=requester)
    )
    ranked_skills = [RankedSkill(match, await get_tool(match.name)) for match in matches]
    candidates = [Candidate(name=match.name, score=match.score) for match in matches]
    return ranked_skills, Step(
        kind="search", name=query, started=started, ended=datetime.now(UTC), candidates=candidates
    )


async def search_and_report(delegator: Delegator, query: str) -> list[RankedSkill]:
    """Search for skills, and report the results as progress."""
    ranked_skills = await delegator.search_skills(query)
    delegator.report_progress(f"describe  {', '.join(skill.tool.name for skill in ranked_skills) or 'no skills'}")
    return ranked_skills


async def call_and_report(delegator: Delegator, tool: Tool, arguments: Any) -> Any:
    """Call `tool`, and report the call and its outcome as progress. Raises `CallFailed`."""
    delegator.report_progress(f"execute   {tool.name} {truncate_text(arguments)}")
    try:
        result = await delegator.call_skill(tool, arguments)
    except CallFailed as error:
        delegator.report_progress(f"observe   {tool.name}: {truncate_text(str(error))}")
        raise
    delegator.report_progress(f"observe   {tool.name} gave {truncate_text(result)}")
    return result


async def confirm_call(delegator: Delegator, tool: Tool, question: str) -> bool:
    """Ask the user to confirm a call of `tool`, which is not pure."""
    summary = truncate_text(tool.description.partition("\n")[0])
    # A replay matches a journaled question by its text, so the wording must not change.
    return await delegator.ask_user(f"{question} It may change something: {summary}", {"type": "boolean"}) is True
