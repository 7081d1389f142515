"""Computes how a caller's recorded choices change the relevance of skills. Importing this module loads numpy."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from depute.ranking.history import ChoiceHistory, compute_choice_id
from depute.ranking.lexical import LexicalQuery, extract_stems
from depute.ranking.semantic import SemanticIndex, TextEncoder, Vector, is_latin_script

# With n needs, the weight of their mean vector and the offset are these constants times n / (n + 2). Any two requests
# resemble each other more than a request and a description do. The offset cancels that gain, which would otherwise
# come at the expense of the skills that have no history.
_CENTROID_WEIGHT, _CENTROID_OFFSET = 3.0, 0.1
_OVERLAP_WEIGHT = 0.5
_MAX_LOSS = 0.05
"""The most relevance that a skill loses for a query unlike its recorded needs."""


@dataclass(slots=True)
class LearnedEvidence:
    """What a history contributes to one query, by slot."""

    gains: dict[int, float] = field(default_factory=dict)
    """The change in relevance, which may be negative."""
    overlaps: dict[int, float] = field(default_factory=dict)
    """The cosine between the stems of the query and those of the most similar recorded need."""
    confirmed_slot: int | None = None
    """The skill that was recorded for this very query."""


def embed_needs(history: ChoiceHistory, encoder: TextEncoder) -> None:
    """Compute the vectors that `history` lacks, except for the needs that the model cannot read."""
    for choice in history.choices:
        if choice.need not in history.vector_by_need and is_latin_script(choice.need):
            history.vector_by_need[choice.need] = encoder.embed_text(choice.need)


def compute_learned_evidence(
    history: ChoiceHistory,
    slot_by_name: Mapping[str, int],
    query: LexicalQuery,
    query_vector: Vector | None,
    semantic: SemanticIndex,
) -> LearnedEvidence:
    """Compare `query` with the needs in `history`. Without `query_vector`, only their stems are compared."""
    evidence, query_id, query_stems = LearnedEvidence(), compute_choice_id(query.text), frozenset(query.token_by_stem)
    vectors_by_slot: dict[int, list[Vector]] = {}
    for choice in history.choices:
        if (slot := slot_by_name.get(choice.skill)) is None:
            continue
        if choice.id == query_id:
            evidence.confirmed_slot = slot
        if (stems := history.stems_by_need.get(choice.need)) is None:
            stems = history.stems_by_need[choice.need] = extract_stems(choice.need)
        overlap = len(stems & query_stems) / math.sqrt(len(stems) * len(query_stems) or 1)
        evidence.overlaps[slot] = max(overlap, evidence.overlaps.get(slot, 0))
        if (vector := history.vector_by_need.get(choice.need)) is not None:
            vectors_by_slot.setdefault(slot, []).append(vector)
    for slot, overlap in evidence.overlaps.items():
        gain = _OVERLAP_WEIGHT * overlap**2
        if query_vector is not None and slot in vectors_by_slot:
            gain += _compute_centroid_gain(semantic.get_vector(slot), vectors_by_slot[slot], query_vector)
        evidence.gains[slot] = max(gain, -_MAX_LOSS)
    return evidence


def _compute_centroid_gain(skill_vector: Vector, need_vectors: list[Vector], query_vector: Vector) -> float:
    count = len(need_vectors)
    moved_vector = skill_vector + _CENTROID_WEIGHT / (count + 2) * sum(need_vectors)
    shift = query_vector @ moved_vector / np.linalg.norm(moved_vector) - query_vector @ skill_vector
    return float(shift) - _CENTROID_OFFSET * count / (count + 2)
