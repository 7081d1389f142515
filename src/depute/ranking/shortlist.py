"""The second stage of a ranking: filters and rescores the top skills, and decides their fit and confidence."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

from depute.protocol.base import Json
from depute.protocol.directory import Match
from depute.protocol.tools import Tool
from depute.ranking.confidence import (
    CONFIRMED_CONFIDENCE,
    DEFAULT_MIN_CONFIDENCE,
    HYBRID_CALIBRATION,
    LEXICAL_CALIBRATION,
    MAX_SKILL_COUNT,
    Evidence,
    compute_confidence,
)
from depute.ranking.document import ToolDocument
from depute.ranking.intent import Intent, is_lookup_skill
from depute.ranking.lexical import LexicalIndex, LexicalQuery, extract_stems
from depute.skills.schema import SchemaChecker

_SHORTLIST_LENGTH, _MAX_RESCORED = 10, 200
"""The number of different skills that are rescored and compete for confidence, and the bound including copies."""
_MAX_QUERY_LENGTH = 15
"""A longer query has a lower cosine with its skill. That is allowed for up to this many stems."""
_MIN_LEXICAL_RATIO = 0.5
"""In lexical ranking, the fraction of the top BM25 score needed to fit. In a large index, many skills share a term."""
_MAX_RELEVANCE_GAP = 0.15
"""In hybrid ranking, how far below the top match's relevance a skill can be and still fit."""
_BASE_THRESHOLD, _THRESHOLD_PER_DECADE = 0.40, 0.04
"""The relevance needed to fit. It rises with log10 of the skill count, as does the best chance similarity."""
_LEXICAL_FIT_DISCOUNT = 0.1
"""The reduction of that threshold for a skill that also fits lexically."""
_MAX_COINCIDENCE_CONFIDENCE = 0.5
"""In lexical ranking, the bound for a skill that matches too few terms to fit."""
_MIN_LEARNED_OVERLAP = 0.6
"""The overlap with a recorded need at which a skill fits lexically."""
_AMBIGUITY_MARGIN = 0.03
"""The best match is ambiguous if another skill's relevance is within this fraction of its own."""


@dataclass
class IndexedTool:
    """A tool, and what is derived from it."""

    tool: Tool
    document: ToolDocument

    @cached_property
    def deduplication_key(self) -> tuple[str, str]:
        """The skill's id and its normalized description."""
        return self.tool.skill, " ".join(self.tool.description.casefold().split())

    @cached_property
    def identity(self) -> tuple[tuple[str, str], frozenset[str]]:
        """Equal for copies of one skill on different agents."""
        return self.deduplication_key, self.document.parameter_names

    @cached_property
    def name_stems(self) -> frozenset[str]:
        """The stems of the skill's id and title."""
        return extract_stems(self.document.skill_name)

    @cached_property
    def validator(self) -> SchemaChecker | None:
        """None for an invalid schema, which accepts no arguments."""
        try:
            return SchemaChecker(self.tool.input_schema)
        except ValueError:
            return None


@dataclass(frozen=True, slots=True)
class RankingOptions:
    """The options of `Chooser.rank`."""

    limit: int | None = None
    where: Callable[[Tool], bool] | None = None
    arguments: Json | None = None
    only_pure: bool = False
    min_confidence: float | None = None


@dataclass(slots=True)
class Candidate:
    """A skill's scores for one query."""

    entry: IndexedTool
    slot: int
    score: float
    cosine: float
    bm25: float
    lexical_score: float
    relevance: float
    """The sum of `cosine`, `lexical_score` and what was learned. Unlike `score`, it depends on no other skill."""
    learned_gain: float
    learned_overlap: float
    is_confirmed: bool
    """Whether the skill was recorded for this very query."""
    is_excluded: bool = False
    """Whether the skill is pure, and the query asks for an effect."""


class Shortlist:
    """The eligible skills for `query`, best first, from an index of `skill_count` skills."""

    def __init__(
        self, query: LexicalQuery, lexical: LexicalIndex, skill_count: int, options: RankingOptions, *, is_hybrid: bool
    ) -> None:
        self.candidates: list[Candidate] = []
        self._query, self._lexical, self._options, self._is_hybrid = query, lexical, options, is_hybrid
        self._calibration = HYBRID_CALIBRATION if is_hybrid else LEXICAL_CALIBRATION
        self._intent = Intent.from_text(query.text)
        self._skill_count = skill_count
        self._eligible_fraction = 1.0
        self._effect_competitor: Candidate | None = None
        """With `only_pure`, the best skill with an effect, if it is ahead of every pure skill."""

    def select_candidates(
        self,
        ranked_entries: Iterable[tuple[int, IndexedTool]],
        build_candidate: Callable[[int], Candidate],
        compute_keyword_score: Callable[[int], float],
    ) -> None:
        """Filter `ranked_entries`, which are slots and their tools by descending score, and rescore the top ones."""
        options, candidates = self._options, self.candidates
        identities: set[object] = set()
        for scanned_count, (slot, entry) in enumerate(ranked_entries, 1):
            is_withheld = options.only_pure and entry.tool.effect != "pure"
            if is_withheld and (candidates or self._effect_competitor or self._intent.is_lookup):
                continue
            if not self._is_eligible(entry) or (is_withheld and is_lookup_skill(entry.document)):
                continue
            candidate = build_candidate(slot)
            is_top = len(identities) < _SHORTLIST_LENGTH or entry.identity in identities
            if is_top and len(candidates) < _MAX_RESCORED:
                candidate.score = round(candidate.score + compute_keyword_score(slot), 4)
            elif options.limit is not None and len(candidates) >= options.limit:
                break
            if is_withheld:
                self._effect_competitor = candidate
                continue
            if entry.tool.effect == "pure" and not candidate.is_confirmed:
                candidate.is_excluded = self._intent.excludes_pure_skill(entry.document)
            candidates.append(candidate)
            if len(identities) < _SHORTLIST_LENGTH and len(candidates) <= _MAX_RESCORED:
                identities.add(entry.identity)
                self._eligible_fraction = len(candidates) / scanned_count
        if len(identities) < _SHORTLIST_LENGTH and 0 < len(candidates) < _MAX_RESCORED:  # every skill was scanned
            self._eligible_fraction = len(candidates) / self._skill_count
        candidates.sort(key=lambda candidate: (-candidate.score, candidate.entry.tool.name))

    def collect_evidence(self, candidate: Candidate) -> Evidence:
        """Return the features from which the confidence of `candidate` is computed."""
        query, entry = self._query, candidate.entry
        competing_scores = [
            other.score
            for other in filter(None, (*self._top_candidates.values(), self._effect_competitor))
            if other.entry.identity != entry.identity and (entry.tool.effect == "pure" or not other.is_excluded)
        ]
        similarity = candidate.cosine if self._is_hybrid else candidate.lexical_score
        return Evidence(
            similarity=similarity + candidate.learned_gain,
            query_coverage=max(self._lexical.compute_coverage(query, candidate.slot), candidate.learned_overlap),
            margin=candidate.score - max(competing_scores) if competing_scores else self._calibration.sole_margin,
            log_skill_count=math.log(min(self._skill_count * self._eligible_fraction, MAX_SKILL_COUNT)),
            log_query_length=math.log1p(min(len(query.token_by_stem), _MAX_QUERY_LENGTH)),
        )

    def build_matches(self) -> list[Match]:
        """Return the matches up to the limit."""
        confidences = self._compute_confidences()
        min_confidence = self._options.min_confidence
        min_confidence = DEFAULT_MIN_CONFIDENCE if min_confidence is None else min_confidence
        matches, has_fit = [], False
        for candidate in self.candidates[: self._options.limit]:
            tool, confidence = candidate.entry.tool, confidences.get(candidate.slot, 0)
            match = Match(
                agent=tool.agent,
                skill=tool.skill,
                score=candidate.score,
                fits=self._is_fit(candidate) or (self._is_hybrid and confidence >= DEFAULT_MIN_CONFIDENCE),
                why=self._explain_match(candidate),
                confidence=confidence,
                uncertain=confidence < min_confidence,
            )
            if match.fits and not has_fit:
                match.rival, has_fit = self._find_ambiguous_skill(candidate), True
            matches.append(match)
        return matches

    @cached_property
    def _top_candidates(self) -> dict[object, Candidate]:
        """The top skills by identity, so that copies of one skill do not compete with each other."""
        by_identity: dict[object, Candidate] = {}
        for candidate in self.candidates[:_MAX_RESCORED]:
            if len(by_identity) < _SHORTLIST_LENGTH:
                by_identity.setdefault(candidate.entry.identity, candidate)
        return by_identity

    def _is_eligible(self, entry: IndexedTool) -> bool:
        where, arguments = self._options.where, self._options.arguments
        if where and not where(entry.tool):
            return False
        return arguments is None or bool(entry.validator and entry.validator.accepts(arguments))

    def _list_named_identities(self) -> list[object]:
        """Return the top skills whose names have exactly the query's stems. One stem is too vague to name a skill."""
        stems = self._query.token_by_stem.keys()
        return [key for key, top in self._top_candidates.items() if len(stems) > 1 and stems == top.entry.name_stems]

    def _compute_confidences(self) -> dict[int, float]:
        """Return the confidence by slot. Those of different skills sum to at most 1, and copies have the same one."""
        by_slot: dict[int, float] = {}
        by_identity: dict[object, float] = {}
        named_identities = self._list_named_identities()
        for candidate in self.candidates[: self._options.limit]:
            identity = candidate.entry.identity
            if candidate.is_excluded or identity not in self._top_candidates:
                continue
            if identity not in by_identity:
                if candidate.is_confirmed:
                    confidence = CONFIRMED_CONFIDENCE
                elif self._is_hybrid or candidate.relevance > 0:
                    evidence, is_named = self.collect_evidence(candidate), named_identities == [identity]
                    confidence = compute_confidence(evidence, self._calibration, is_named=is_named)
                else:
                    confidence = 0
                if not (self._is_hybrid or self._is_fit(candidate)):
                    confidence = min(confidence, _MAX_COINCIDENCE_CONFIDENCE)
                by_identity[identity] = round(min(confidence, max(0, 1 - sum(by_identity.values()))), 3)
            by_slot[candidate.slot] = by_identity[identity]
        return by_slot

    def _is_fit(self, candidate: Candidate) -> bool:
        if candidate.is_excluded or candidate.is_confirmed:
            return candidate.is_confirmed
        best, is_learned_fit = self.candidates[0], candidate.learned_overlap >= _MIN_LEARNED_OVERLAP
        if not self._is_hybrid:
            is_near_best = candidate.bm25 >= _MIN_LEXICAL_RATIO * best.bm25
            return is_learned_fit or (is_near_best and self._lexical.is_fit(self._query, candidate.slot))
        threshold = _BASE_THRESHOLD + _THRESHOLD_PER_DECADE * math.log10(self._skill_count)
        if candidate.relevance < max(best.relevance - _MAX_RELEVANCE_GAP, threshold - _LEXICAL_FIT_DISCOUNT):
            return False
        return candidate.relevance >= threshold or self._lexical.is_fit(self._query, candidate.slot)

    def _find_ambiguous_skill(self, best: Candidate) -> str | None:
        for other in self.candidates[:_SHORTLIST_LENGTH]:
            is_close = other.relevance >= (1 - _AMBIGUITY_MARGIN) * best.relevance
            if is_close and other.entry.identity != best.entry.identity and self._is_fit(other):
                return other.entry.tool.name
        return None

    def _explain_match(self, candidate: Candidate) -> str:
        reasons = [f"meaning: {candidate.cosine:.2f}"] if self._is_hybrid else []
        reasons.append(self._lexical.explain_match(self._query, candidate.slot))
        if candidate.is_confirmed:
            reasons.append("recorded for this need")
        elif round(candidate.learned_gain, 2):
            reasons.append(f"recorded choices: +{candidate.learned_gain:.2f}")
        if candidate.is_excluded:
            reasons.append("the need asks for an effect, and this skill has none")
        return "; ".join(reasons)
