"""The public ranking API: `Chooser` ranks skills, picks one, and learns from recorded choices."""

import threading
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from depute.errors import UnknownSkill, suggest_names
from depute.protocol.base import Json
from depute.protocol.card import AgentCard
from depute.protocol.card_reader import parse_card
from depute.protocol.choices import RecordChoiceRequest, RecordedChoice
from depute.protocol.directory import Choice, Match
from depute.protocol.errors import parse_params
from depute.protocol.tools import Tool, extract_tools
from depute.ranking.history import ChoiceHistory, build_recorded_choice
from depute.ranking.model_loader import get_model_loader
from depute.ranking.selection import select_best_match

if TYPE_CHECKING:
    from depute.ranking.hybrid import HybridIndex
    from depute.ranking.semantic import TextEncoder

_DOWNLOAD_TIMEOUT_SECONDS = 20.0
"""Without this wait, a short script would always exit before the model download completes."""


class Chooser:
    """Ranks skills for a query by semantic and lexical similarity. Thread-safe.

    Args:
        cards: The agent cards (models or parsed JSON) or single tools to index.
        embeddings: The source of the embedding model: `hub`, `off` or a model directory. The default is
            `DEPUTE_EMBEDDINGS`, or `hub` if that is unset.
        wait: If true, `rank` waits up to 20 seconds for the model download and embeds new skills. If false, ranking
            is lexical only until `prepare_index` has done both.

    Raises:
        SetupError: `embeddings` is invalid.
        DeputeError: A card is invalid.
    """

    def __init__(
        self, cards: Iterable[Json | AgentCard | Tool], *, embeddings: str | None = None, wait: bool = True
    ) -> None:
        self._model_loader = get_model_loader(embeddings)
        self._wait = wait
        self._lock = threading.Lock()
        self._index: HybridIndex | None = None
        self._encoder: TextEncoder | None = None
        self._history = ChoiceHistory()
        self._pending_updates: dict[str, list[Tool]] = {}
        for card in cards:
            for tool in _extract_tools(card):
                self._pending_updates.setdefault(tool.agent, []).append(tool)

    def update_agent(self, agent: str, tools: Iterable[Tool]) -> None:
        """Replace all tools of `agent` with `tools`. Does not block: changed tools are indexed on next use."""
        self._pending_updates[agent] = list(tools)

    def prepare_index(self, max_seconds: float = float("inf")) -> bool:
        """Load the model, and embed new skills for about `max_seconds`. Return whether any remain to be embedded."""
        with self._lock:
            return bool(self._embed_pending(max_seconds).unembedded_slots and self._encoder)

    def prepare_history(self, history: ChoiceHistory) -> None:
        """Embed the needs in `history`. That takes no lock, so a long history delays no other ranking."""
        from depute.ranking.learning import embed_needs

        if encoder := self._encoder:
            embed_needs(history, encoder)

    def rank(
        self,
        text: str,
        *,
        arguments: Json | None = None,
        limit: int | None = None,
        where: Callable[[Tool], bool] | None = None,
        only_pure: bool = False,
        min_confidence: float | None = None,
        history: ChoiceHistory | None = None,
    ) -> list[Match]:
        """Return matches in descending order of score, including those whose `fits` is false.

        Args:
            text: The query, in natural language.
            arguments: If given, only skills whose input schema accepts these arguments are ranked.
            limit: The maximum number of matches, applied after the filters.
            where: If given, only skills for which this predicate is true are ranked.
            only_pure: Return only pure skills. A better match that has an effect still lowers their confidence.
            min_confidence: Matches below this confidence are `uncertain`. The default is 0.8.
            history: For a server with many callers: the choices to learn from, instead of the chooser's own.
        """
        from depute.ranking.shortlist import RankingOptions

        options = RankingOptions(limit, where, arguments, only_pure, min_confidence)
        with self._lock:
            index = self._embed_pending(float("inf")) if self._wait else self._apply_updates()
            fallback_reason = self._get_lexical_fallback_reason(index, text)
            encoder = None if fallback_reason else self._encoder
            matches = index.rank_tools(text, encoder, history or self._history, options).build_matches()
        for match in matches if fallback_reason else ():
            match.words_alone = fallback_reason
        return matches

    def choose(self, need: str, arguments: Json | None = None, *, min_confidence: float | None = None) -> Choice:
        """Return the pure skill that best matches `need` and accepts `arguments`, as `Network.choose` does.

        Raises:
            NoChoice: No skill reaches `min_confidence`. Its subclass `TooClose` means that several compete.
        """
        matches = self.rank(need, arguments=arguments, limit=5, only_pure=True, min_confidence=min_confidence)
        return select_best_match(need, matches, with_arguments=arguments is not None)

    def record_choice(self, need: str, skill: str | Match) -> RecordedChoice:
        """Learn that `skill` is the right one for `need`, in place of any recorded before. Nothing is stored on disk.

        Args:
            skill: A name of the form `agent.skill`, or a match.

        Raises:
            InvalidParams: `need` is blank or too long.
            UnknownSkill: The chooser has no such skill.
        """
        name = skill if isinstance(skill, str) else skill.name
        choice = build_recorded_choice(parse_params(RecordChoiceRequest, {"need": need, "skill": name}))
        with self._lock:
            if name not in (names := self._apply_updates().slot_by_name):
                raise UnknownSkill(f"There is no skill {name}. {suggest_names(name, names)}")
            self._history = self._history.add_choice(choice)
        return choice

    def list_choices(self) -> list[RecordedChoice]:
        """Return the recorded choices, oldest first."""
        return list(self._history.choices)

    def delete_choices(self, choice_id: str | None = None) -> int:
        """Delete the recorded choice `choice_id`, or all choices if it is None. Return the number deleted."""
        with self._lock:
            previous, self._history = self._history, self._history.remove_choices(choice_id)
            return len(previous.choices) - len(self._history.choices)

    def _apply_updates(self) -> HybridIndex:
        from depute.ranking.hybrid import HybridIndex

        self._index = self._index or HybridIndex()
        while self._pending_updates:
            self._index.update_agent(*self._pending_updates.popitem())
        return self._index

    def _embed_pending(self, max_seconds: float) -> HybridIndex:
        self._encoder = self._model_loader.load_encoder(_DOWNLOAD_TIMEOUT_SECONDS if self._wait else 0)
        index = self._apply_updates()
        if self._encoder:
            index.embed_pending(self._encoder, max_seconds)
        return index

    def _get_lexical_fallback_reason(self, index: HybridIndex, text: str) -> str | None:
        from depute.ranking.semantic import is_latin_script

        if self._encoder is None:
            return self._model_loader.unavailable_reason
        if index.unembedded_slots:
            return "new skills are still being embedded"
        if is_latin_script(text):
            return None
        return "the embedding model reads only English" if any(map(str.isalpha, text)) else "the need has no letters"


def _extract_tools(card: Json | AgentCard | Tool) -> list[Tool]:
    if isinstance(card, Tool):
        return [card]
    return extract_tools(card if isinstance(card, AgentCard) else parse_card(card))
