"""The messages of the agent directory: registration, heartbeats and skill ranking."""

from typing import Annotated

from pydantic import Field

from depute.protocol.base import Json, Model
from depute.protocol.card import AgentCard
from depute.protocol.choices import MAX_NEED_CHARACTERS, Requester

HEARTBEAT_SECONDS = 3.0


class DirectoryEntry(Model):
    """One agent in the directory."""

    name: str
    card: AgentCard
    up: bool
    """Whether the agent is available."""
    address: str | None = None
    """The URL at which other agents call it directly. Only agents receive this field."""
    is_external: Annotated[bool, Field(alias="outside")] = False
    """The broker proxies its calls to a server outside this network."""
    never_called: bool = False
    """An external agent that has no tasks, so task listings can skip it."""


class Directory(Model):
    """All registered agents. `revision` changes whenever the directory does."""

    revision: str
    agents: list[DirectoryEntry]


class Registration(Model):
    """An agent's request to be listed in the directory."""

    address: Annotated[str, Field(pattern=r"^https?://[^\s/]+\S*$")]
    card: AgentCard
    hosted: bool = False
    """Set by the broker: the agent runs in the broker's own process."""
    is_external: Annotated[bool, Field(alias="outside")] = False
    """Set by the broker: it proxies the agent's calls."""


class HeartbeatResponse(Model):
    """The broker's response to a heartbeat. `revision` is that of the directory."""

    revision: str
    key_revision: Annotated[str, Field(alias="bulletin")] = ""
    """The revision of the trust bundle: the issuer's keys and revocation list."""
    public_url: str | None = None
    """The broker's `public_url` setting."""


class RankingRequest(Model):
    """A request to rank skills against the natural-language `text`."""

    text: Annotated[str, Field(max_length=MAX_NEED_CHARACTERS)]
    arguments: Json | None = None
    """If set, only skills whose schema accepts these arguments qualify."""
    only_pure: bool = False
    without: Annotated[list[str], Field(max_length=100)] | None = None
    """Skills to exclude, as `agent.skill`, such as the requesting skill itself."""
    limit: Annotated[int, Field(ge=1, le=100)] = 5
    min_confidence: Annotated[float, Field(ge=0, le=1)] | None = None
    """Matches below it are `uncertain`. None selects the default."""
    requester: Requester | None = None
    """From an agent: whose history of choices applies."""


class Match(Model):
    """A skill as ranked for a need."""

    agent: str
    skill: str
    score: float
    """The relevance to the need. Higher is better."""
    fits: bool
    """Whether the skill is relevant to the need."""
    why: str
    """An explanation of the ranking, for display."""
    rival: str | None = None
    """On the best match that fits, another skill whose score is too close to distinguish."""
    words_alone: str | None = None
    """Why the ranking was only lexical, or None if it was also semantic."""
    confidence: float | None = None
    """The estimated probability that this is the right skill. None only if a 0.1.0 broker ranked it."""
    uncertain: bool = False
    """Whether `confidence` is too low for `choose`. It is journaled, so a new threshold changes no replay."""

    @property
    def name(self) -> str:
        """The qualified name, `agent.skill`."""
        return f"{self.agent}.{self.skill}"


class RankingResponse(Model):
    """The ranked skills, best first."""

    matches: list[Match]


class Choice(Match):
    """The best match for a need. Pass it to `call` or `delegate` instead of a skill name."""

    runners_up: list[Match]
