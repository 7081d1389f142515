"""Picks a skill from a ranking, or explains why none can be picked.

Rankings are journaled, so the outcome for a given list of matches must never change.
"""

from textwrap import shorten

from depute.errors import NoChoice, TooClose
from depute.protocol.directory import Choice, Match

_MAX_CANDIDATES = 4
_MIN_CANDIDATE_CONFIDENCE = 0.25
"""From this confidence on, a semantic match that does not fit is still worth offering to a person or a model."""


def list_candidates(matches: list[Match]) -> list[Match]:
    """Return the plausible skills among `matches`, best first. Copies are omitted before different skills are."""
    plausible = [
        match
        for match in matches
        if match.fits or (not match.words_alone and (match.confidence or 0) >= _MIN_CANDIDATE_CONFIDENCE)
    ]
    is_copy = [any(is_same_skill(match, other) for other in plausible[:index]) for index, match in enumerate(plausible)]
    indexes = sorted(range(len(plausible)), key=is_copy.__getitem__)[:_MAX_CANDIDATES]
    return [plausible[index] for index in sorted(indexes)]


def is_same_skill(first: Match, second: Match) -> bool:
    """Return whether two matches are copies of one skill, which a ranking gives the same confidence."""
    return (first.skill, first.confidence) == (second.skill, second.confidence)


def find_confident_match(matches: list[Match]) -> Match | None:
    """Return the first match that fits, unless it is uncertain or has a rival."""
    best = next((match for match in matches if match.fits), None)
    return None if best is None or best.rival or best.uncertain else best


def select_best_match(query: str, matches: list[Match], *, with_arguments: bool = False) -> Choice:
    """Return the first match that fits, if it is confident, with the other fitting matches as `runners_up`.

    Args:
        query: The ranked text, for the error message.
        matches: The ranking, in descending order of score.
        with_arguments: Whether the ranking was filtered by arguments, for the error message.

    Raises:
        TooClose: The best match is ambiguous.
        NoChoice: No match fits, or the only one is uncertain.
    """
    fitting = [match for match in matches if match.fits]
    if confident_match := find_confident_match(matches):
        return build_choice(confident_match, fitting[1:])
    quoted_query = repr(shorten(query, 200, placeholder="..."))
    advice = "Make the query more specific, pass `arguments`, or call the skill by name."
    if fitting:
        best = fitting[0]
        others = [match for match in fitting if not is_same_skill(match, best)]
        listed = ", ".join(
            match.name + ("" if match.confidence is None else f" ({match.confidence:.0%})")
            for match in list_candidates(matches)
        )
        if rival := best.rival or (others[0].name if others else None):
            error_class: type[NoChoice] = TooClose
            problem = f"{best.name} and {rival} are too close in score for the query {quoted_query}"
        else:
            error_class, problem = NoChoice, f"No skill matches {quoted_query} with enough confidence"
        message = f"{problem}. Candidates: {listed}. {advice}"
    else:
        error_class, hint = NoChoice, _describe_nearest_skills(matches, with_arguments=with_arguments)
        message = f"No skill fits {quoted_query}{' with these arguments' * with_arguments}. {hint}"
    if matches and matches[0].words_alone:
        message += f" Ranked by words alone: {matches[0].words_alone}."
    error = error_class(message)
    error.candidates = list_candidates(matches)
    raise error


def build_choice(match: Match, runners_up: list[Match]) -> Choice:
    """Return `match` as a choice that fails over to `runners_up`."""
    return Choice(**{**dict(match), "runners_up": runners_up})


def _describe_nearest_skills(matches: list[Match], *, with_arguments: bool) -> str:
    if nearest := [f"{match.name} ({match.why})" for match in matches if match.score > 0]:
        return f"Nearest: {', '.join(nearest[:3])}."
    if matches:
        return f"No skill has a positive score. Skills include {', '.join(match.name for match in matches[:3])}."
    return "No skill's input schema accepts them." if with_arguments else "There are no skills to choose from."
