"""Runs labeled requests through a chooser, and computes the measures of ranking, selection and learning."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from bench.routing.datasets import Dataset
from depute import Chooser
from depute.ranking.selection import find_confident_match


class RequestResult(NamedTuple):
    has_skill: bool
    rank: float
    """The 1-based rank of the first expected skill, or infinity if it is not in the top five."""
    top_score: float
    has_unrivaled_fit: bool
    """Whether `choose` would pick with `min_confidence=0`."""
    is_picked: bool
    is_pick_right: bool


class Selection(NamedTuple):
    precision: float
    """The fraction of the picks that are right."""
    coverage: float
    """The fraction of the answerable requests for which a skill is picked."""
    pick_count: int


def evaluate_requests(
    dataset: Dataset, embeddings: str | None = None, choices: Iterable[tuple[str, str]] = ()
) -> list[RequestResult]:
    """Rank each request of `dataset`, after recording `choices`, which are needs and skill names."""
    full_chooser, results = Chooser(dataset.tools.values(), embeddings=embeddings), []
    for need, skill in choices:
        full_chooser.record_choice(need, skill)
    for request in dataset.requests:
        shortlist = [dataset.tools[tool_id] for tool_id in request.candidates]
        chooser = Chooser(shortlist, embeddings=embeddings) if shortlist else full_chooser
        matches, expected_names = chooser.rank(request.text, limit=5), dataset.list_expected_names(request)
        rank = next((position for position, match in enumerate(matches, 1) if match.name in expected_names), np.inf)
        fit = next((match for match in matches if match.fits), None)
        results.append(
            RequestResult(
                has_skill=bool(expected_names),
                rank=rank,
                top_score=matches[0].score,
                has_unrivaled_fit=bool(fit and not fit.rival),
                is_picked=find_confident_match(matches) is not None,
                is_pick_right=bool(fit and fit.name in expected_names),
            )
        )
    return results


def compute_gains(results: list[RequestResult]) -> np.ndarray:
    """Return the nDCG@5 of each result."""
    gains: np.ndarray = 1 / np.log2(np.array([result.rank for result in results]) + 1)
    return gains


def compute_ranking_metrics(results: list[RequestResult]) -> dict[str, float]:
    has_skill, ranks, scores, *_ = map(np.array, zip(*results, strict=True))
    score_differences = scores[has_skill][:, None] - scores[~has_skill]
    return {
        "ndcg": np.mean(compute_gains(results)[has_skill]),
        "top": np.mean(ranks[has_skill] == 1),
        "auroc": np.mean((np.sign(score_differences) + 1) / 2),
    }


def compute_selection(results: list[RequestResult], *, has_threshold: bool = True) -> Selection:
    picks = [result for result in results if (result.is_picked if has_threshold else result.has_unrivaled_fit)]
    return Selection(
        precision=sum(pick.is_pick_right for pick in picks) / len(picks) if picks else float("nan"),
        coverage=sum(pick.has_skill for pick in picks) / sum(result.has_skill for result in results),
        pick_count=len(picks),
    )


def measure_learning(dataset: Dataset, need_count: int) -> tuple[float, float]:
    """Return the change in nDCG@5 for the skills that have `need_count` recorded needs, and for those with none.

    Every second skill gets a history, and then the others do, so each request counts once in both figures.
    """
    answerable = Dataset(dataset.tools, [request for request in dataset.requests if request.expected])
    baseline, changes_with, changes_without = compute_gains(evaluate_requests(answerable)), [], []
    for ids in list(dataset.tools)[::2], list(dataset.tools)[1::2]:
        choices = [(need, dataset.tools[key].name) for key in ids for need in dataset.examples[key][:need_count]]
        changes = compute_gains(evaluate_requests(answerable, choices=choices)) - baseline
        has_history = np.array([not request.expected.isdisjoint(ids) for request in answerable.requests])
        changes_with += list(changes[has_history])
        changes_without += list(changes[~has_history])
    return float(np.mean(changes_with)), float(np.mean(changes_without))
