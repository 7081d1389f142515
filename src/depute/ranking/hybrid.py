"""Fuses lexical and semantic scores over an incrementally updated index. Importing this module loads numpy."""

import time
from collections.abc import Iterable, Iterator
from itertools import groupby

import numpy as np

from depute.protocol.tools import Tool
from depute.ranking.document import ToolDocument
from depute.ranking.history import ChoiceHistory
from depute.ranking.learning import LearnedEvidence, compute_learned_evidence, embed_needs
from depute.ranking.lexical import LexicalIndex, LexicalQuery
from depute.ranking.semantic import (
    SemanticIndex,
    TextEncoder,
    Vector,
    embed_outer_sentences,
    embed_query,
    normalize_vector,
)
from depute.ranking.shortlist import Candidate, IndexedTool, RankingOptions, Shortlist

# Relevance is the cosine plus a saturating function of BM25: its upper bound, and the BM25 score that gives half of it.
_LEXICAL_WEIGHT, _LEXICAL_HALF_SATURATION = 0.7, 20.0
# Pseudo-relevance feedback: the weight of its penalty, the number of top skills used, and their softmax temperature.
_FEEDBACK_WEIGHT, _TOP_K, _FEEDBACK_TEMPERATURE = 0.6, 10, 0.1
_CONFIRMED_LEAD = 0.5
"""How far the skill that was recorded for the same need leads all others in relevance."""


class HybridIndex:
    """A lexical and a semantic index. An unchanged tool keeps its slot (row number) in both. Not thread-safe."""

    def __init__(self) -> None:
        self.unembedded_slots: dict[int, None] = {}
        self._entries: dict[int, IndexedTool] = {}
        self.slot_by_name: dict[str, int] = {}
        self._slots_by_agent: dict[str, list[int]] = {}
        self._free_slots: list[int] = []
        self._lexical = LexicalIndex()
        self._semantic = SemanticIndex()

    def update_agent(self, agent: str, tools: Iterable[Tool]) -> None:
        """Replace all tools of `agent`, reindexing only those that changed."""
        old_slots = self._slots_by_agent.pop(agent, [])
        slot_by_skill = {self._entries[slot].tool.skill: slot for slot in old_slots}
        slots = []
        for tool in tools:
            slot = slot_by_skill.pop(tool.skill, None)
            slots.append(slot if slot is not None and self._entries[slot].tool == tool else self._add_tool(tool))
        for slot in old_slots:
            self.slot_by_name.pop(self._entries[slot].tool.name, None)
        self.slot_by_name.update((self._entries[slot].tool.name, slot) for slot in slots)
        for slot in set(old_slots).difference(slots):
            del self._entries[slot]
            self._lexical.remove_document(slot)
            self.unembedded_slots.pop(slot, None)
            self._free_slots.append(slot)
        if slots:
            self._slots_by_agent[agent] = slots

    def embed_pending(self, encoder: TextEncoder, max_seconds: float) -> None:
        """Embed the tools in `unembedded_slots` until none is left or `max_seconds` have elapsed."""
        deadline = time.monotonic() + max_seconds
        while self.unembedded_slots and time.monotonic() < deadline:
            slot = next(reversed(self.unembedded_slots))
            self._semantic.add_document(slot, self._entries[slot].document, encoder)
            self.unembedded_slots.popitem()

    def rank_tools(
        self, text: str, encoder: TextEncoder | None, history: ChoiceHistory, options: RankingOptions
    ) -> Shortlist:
        """Score the tools for `text`. Ranking is lexical if `encoder` is None; otherwise all tools must be embedded."""
        query, slot_count = LexicalQuery.from_text(text), len(self._entries) + len(self._free_slots)
        bm25 = self._lexical.compute_scores(query, slot_count)
        lexical_scores = _LEXICAL_WEIGHT * bm25 / (bm25 + _LEXICAL_HALF_SATURATION)
        vector, cosines, learned = None, np.zeros_like(bm25), LearnedEvidence()
        if encoder and self._entries:
            vector = self._embed_query(encoder, text)
            cosines = self._semantic.compute_similarities(vector, slot_count)
            embed_needs(history, encoder)
        relevance = cosines + lexical_scores
        if history.choices:
            learned = compute_learned_evidence(history, self.slot_by_name, query, vector, self._semantic)
            relevance[list(learned.gains)] += np.array(list(learned.gains.values()), np.float32)
        if learned.confirmed_slot is not None:
            relevance[learned.confirmed_slot] = relevance.max() + _CONFIRMED_LEAD
        relevance[self._free_slots] = -np.inf
        penalties = 0 if vector is None else self._compute_feedback_penalty(relevance)
        scores: list[float] = (relevance - penalties).astype(float).round(4).tolist()

        def build_candidate(slot: int) -> Candidate:
            return Candidate(
                self._entries[slot],
                slot,
                score=scores[slot],
                cosine=float(cosines[slot]),
                bm25=float(bm25[slot]),
                lexical_score=float(lexical_scores[slot]),
                relevance=float(relevance[slot]),
                learned_gain=max(0, learned.gains.get(slot, 0)),
                learned_overlap=learned.overlaps.get(slot, 0),
                is_confirmed=slot == learned.confirmed_slot,
            )

        shortlist = Shortlist(query, self._lexical, len(self._entries), options, is_hybrid=vector is not None)
        shortlist.select_candidates(
            ((slot, self._entries[slot]) for slot in self._sort_slots(scores)),
            build_candidate,
            lambda slot: 0 if vector is None else self._semantic.compute_keyword_score(vector, slot),
        )
        return shortlist

    def _embed_query(self, encoder: TextEncoder, text: str) -> Vector:
        """Add to the vector of a long `text` that of its outer sentence which is most similar to a skill."""
        vector = embed_query(encoder, text, self._lexical.is_identifying_term)
        if not (sentence_vectors := embed_outer_sentences(encoder, text)):
            return vector
        slots, slot_count = list(self._entries), len(self._entries) + len(self._free_slots)
        best_vector = max(
            vector,
            *sentence_vectors,
            key=lambda other: float(self._semantic.compute_similarities(other, slot_count)[slots].max()),
        )
        return normalize_vector(vector + 2 * best_vector)

    def _add_tool(self, tool: Tool) -> int:
        slot = self._free_slots.pop() if self._free_slots else len(self._entries)
        entry = self._entries[slot] = IndexedTool(tool, ToolDocument.from_tool(tool))
        self._lexical.add_document(slot, entry.document)
        self.unembedded_slots[slot] = None
        return slot

    def _sort_slots(self, scores: list[float]) -> Iterator[int]:
        """Yield slots by descending score. Ties are sorted by name, so registration order has no influence."""
        ranked_slots: list[int] = np.argsort(scores)[::-1][: len(self._entries)].tolist()
        for _, tied_slots in groupby(ranked_slots, scores.__getitem__):
            yield from sorted(tied_slots, key=lambda slot: self._entries[slot].tool.name)

    def _compute_feedback_penalty(self, relevance: Vector) -> Vector:
        """Penalize distance from the top skills' centroid (Rocchio). If those are dissimilar, all scores drop."""
        top_slots: dict[tuple[str, str], int] = {}
        for slot in np.argsort(-relevance)[: min(len(self._entries), 4 * _TOP_K)].tolist():
            top_slots.setdefault(self._entries[slot].deduplication_key, slot)
        slots = list(top_slots.values())[:_TOP_K]
        weights = np.exp((relevance[slots] - relevance[slots[0]]) / _FEEDBACK_TEMPERATURE)
        centroid = self._semantic.compute_centroid(slots, weights)
        return _FEEDBACK_WEIGHT * (1 - self._semantic.compute_similarities(centroid, len(relevance)))
