"""Converts the evidence for a match to the probability that it is the right skill.

That is the product of two logistic models: whether the skill is on the query's subject, and whether it is the right
one among those that are. A near duplicate of the right skill passes the first and fails the second.
"""

import math
from typing import NamedTuple

DEFAULT_MIN_CONFIDENCE = 0.8
"""The confidence that `choose` requires by default."""
CONFIRMED_CONFIDENCE = 0.99
"""The confidence of a skill that the caller has recorded for the same need. No other is higher."""
_NAMED_CONFIDENCE = 0.9
"""The least confidence of the only skill that a query names, unless another skill is nearly tied with it."""
MAX_SKILL_COUNT = 200
"""The models are not extrapolated to more skills than this."""


class Evidence(NamedTuple):
    """The features of a match."""

    similarity: float
    """The cosine, or in a lexical ranking the lexical score, plus what was learned."""
    query_coverage: float
    """The fraction of the query's stems, other than likely arguments, that the skill contains."""
    margin: float
    """The score minus that of the best other skill."""
    log_skill_count: float
    log_query_length: float
    intercept: float = 1.0


class Calibration(NamedTuple):
    """The constants for one kind of ranking. The weights are by field of `Evidence`."""

    subject_weights: dict[str, float]
    distinction_weights: dict[str, float]
    tie_temperature: float
    """The margin at which a skill is e times as likely as its competitor. It bounds the confidence in a near tie."""
    sole_margin: float
    """The margin of a skill that has no competitor."""


# `python -m bench.routing.calibration` fits the weights and prints them.
HYBRID_CALIBRATION = Calibration(
    subject_weights={"similarity": 16.7, "log_query_length": 1.16, "intercept": -5.64},
    distinction_weights={"margin": 3.21, "log_skill_count": -0.6, "query_coverage": 1.19, "intercept": 0.72},
    tie_temperature=0.1,
    sole_margin=0.6,
)
LEXICAL_CALIBRATION = Calibration(
    subject_weights={"similarity": 12.39, "query_coverage": 3.25, "intercept": -0.74},
    distinction_weights={"margin": 15.37, "log_skill_count": -0.74, "query_coverage": 4.54, "intercept": -0.6},
    tie_temperature=0.03,
    sole_margin=0.1,
)


def compute_confidence(evidence: Evidence, calibration: Calibration, *, is_named: bool) -> float:
    """Return the probability that the match is right, if half of all queries have no right skill.

    Args:
        is_named: Whether the query consists of the words of this skill's name, and of no other skill's.
    """
    probability = math.prod(
        _compute_sigmoid(sum(weight * getattr(evidence, name) for name, weight in weights.items()))
        for weights in (calibration.subject_weights, calibration.distinction_weights)
    )
    if is_named:
        probability = max(probability, _NAMED_CONFIDENCE)
    return min(probability, _compute_sigmoid(evidence.margin / calibration.tie_temperature), CONFIRMED_CONFIDENCE)


def _compute_sigmoid(log_odds: float) -> float:
    return (1 + math.tanh(log_odds / 2)) / 2
