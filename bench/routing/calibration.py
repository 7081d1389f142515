"""Fits the weights in `depute.ranking.confidence` to the model-labelled catalog, and prints them."""

from collections.abc import Iterator
from itertools import groupby
from operator import attrgetter

import numpy as np

from bench.routing.datasets import Dataset, load_calibration_dataset, sample_networks
from bench.routing.encoder import memoize_encoder
from depute.ranking.confidence import HYBRID_CALIBRATION, LEXICAL_CALIBRATION, Calibration, Evidence
from depute.ranking.history import ChoiceHistory
from depute.ranking.hybrid import HybridIndex
from depute.ranking.semantic import TextEncoder, is_latin_script
from depute.ranking.shortlist import RankingOptions

_NETWORK_SIZES = (1, 3, 8, 20, 50, 150)
_REQUESTS_PER_SIZE = 1200
_L2_PENALTY, _STEP_SIZE, _ITERATION_COUNT = 0.1, 0.3, 200
_MAX_WEIGHT_CHANGE = 0.5
"""Bounds one iteration's change of a weight. An unbounded step diverges where both factors saturate."""


def iter_samples(network: Dataset, encoder: TextEncoder | None) -> Iterator[tuple[Evidence, bool]]:
    """Yield the evidence for the best match of each request, and whether that match is right."""
    index, get_agent = HybridIndex(), attrgetter("agent")
    for agent, tools in groupby(sorted(network.tools.values(), key=get_agent), get_agent):
        index.update_agent(agent, tools)
    if encoder:
        index.embed_pending(encoder, float("inf"))
    for request in network.requests:
        if encoder and not is_latin_script(request.text):
            continue
        shortlist = index.rank_tools(request.text, encoder, ChoiceHistory(), RankingOptions(limit=1))
        for candidate in shortlist.candidates[:1]:
            if encoder or candidate.relevance > 0:
                is_right = candidate.entry.tool.name in network.list_expected_names(request)
                yield shortlist.collect_evidence(candidate), is_right


def fit_weights(samples: list[tuple[Evidence, bool]], calibration: Calibration) -> list[dict[str, float]]:
    """Refit the two models of `calibration` jointly, by Fisher scoring of their product."""
    models = calibration.subject_weights, calibration.distinction_weights
    labels = np.array([is_right for _, is_right in samples])
    blocks = [np.array([[getattr(evidence, name) for name in model] for evidence, _ in samples]) for model in models]
    weights, split = np.zeros(sum(map(len, models))), [len(models[0])]
    for _ in range(_ITERATION_COUNT):
        factors = [
            1 / (1 + np.exp(-block @ part)) for block, part in zip(blocks, np.split(weights, split), strict=True)
        ]
        probabilities = factors[0] * factors[1]
        jacobian = np.hstack([block * (1 - factor)[:, None] for block, factor in zip(blocks, factors, strict=True)])
        complements = 1 - probabilities + 1e-9
        information = (jacobian.T * probabilities / complements) @ jacobian + _L2_PENALTY * np.eye(len(weights))
        gradient = jacobian.T @ ((labels - probabilities) / complements) - _L2_PENALTY * weights
        step = _STEP_SIZE * np.linalg.solve(information, gradient)
        weights += step / max(1, np.abs(step).max() / _MAX_WEIGHT_CHANGE)
    parts = np.split(weights.round(2), split)
    return [dict(zip(model, part.tolist(), strict=True)) for model, part in zip(models, parts, strict=True)]


def main() -> None:
    dataset = load_calibration_dataset()
    networks = [network for size in _NETWORK_SIZES for network in sample_networks(dataset, size, _REQUESTS_PER_SIZE)]
    with memoize_encoder() as encoder:
        for label, calibration in ("Hybrid", HYBRID_CALIBRATION), ("Lexical", LEXICAL_CALIBRATION):
            mode_encoder = encoder if calibration is HYBRID_CALIBRATION else None
            samples = [sample for network in networks for sample in iter_samples(network, mode_encoder)]
            print(f"{label}:", *fit_weights(samples, calibration), sep="\n")


if __name__ == "__main__":
    main()
