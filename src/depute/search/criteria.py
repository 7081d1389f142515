"""What a search matches, and who may see which task, in a form that SQL and Python evaluate alike."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from depute.auth.caller import Caller
from depute.clock import to_microseconds
from depute.protocol.delegation import get_agent_name
from depute.protocol.models import TERMINAL_STATES
from depute.protocol.task_search import TaskSearchRequest, TaskSummary
from depute.search.terms import TermQuery, extract_terms, matches_terms, parse_search_text

TRUE = "1"
"""The value of a boolean facet that holds. Any facet that does not apply is empty."""

type Facet = tuple[str, str]
"""The name of one of a task's attributes in `get_facets`, and a value."""
type Clause = list[Facet]
"""Matches a task that has at least one of the facets."""


def build_visibility_clauses(
    caller: Caller, held_scopes: Sequence[str] = (), *, includes_descendants: bool = False
) -> list[Clause]:
    """Return the clauses that select the tasks that `caller` may list. Every search, total and graph applies them.

    Args:
        held_scopes: The result of `find_held_scopes`, which selects the tasks that `caller` may approve.
        includes_descendants: Also select the tasks below a person's root tasks, which that person may read by id.
    """
    if caller.approver:
        return []
    is_root_person = includes_descendants and caller.kind == "person"
    scope_facets = [("approver_scopes", scopes) for scopes in held_scopes]
    return [[("owner", caller.id), *([("person", caller.name)] if is_root_person else []), *scope_facets]]


def get_facets(summary: TaskSummary) -> dict[str, str]:
    """Return the attributes of the task that a filter compares exactly."""
    info, state, agent = summary.info, summary.task.status.state, get_agent_name(summary.task.id)
    return {
        "agent": agent,
        "skill": (info.skill or "").partition(".")[2],
        "owner": info.caller or "",
        "person": info.person or "",
        "approver_scopes": " ".join(info.approver_scopes or ()),
        "key": summary.key or "",
        "state": state.value,
        "is_root": "" if info.parent else TRUE,
        "is_blocked": TRUE if info.blocked and state not in TERMINAL_STATES else "",
        "is_unknown": TRUE if info.outcome_unknown and not info.cleared_by else "",
        "sensitive_at": agent if summary.is_sensitive else "",
    }


def get_terms(summary: TaskSummary) -> set[str]:
    """Return the search terms of the task's id, skill, idempotency key and arguments."""
    return extract_terms(summary.task.id, summary.info.skill, summary.key, summary.text)


@dataclass(slots=True)
class Criteria:
    """A task matches if it matches all `clauses` and `terms`, has no `excluded` facet, and is in the time range."""

    clauses: list[Clause]
    terms: TermQuery = field(default_factory=list)
    excluded: list[Facet] = field(default_factory=list)
    since: int | None = None
    """In microseconds, inclusive."""
    until: int | None = None
    """In microseconds, exclusive."""

    def get_required_value(self, name: str) -> str | None:
        """Return the only value that a match can have for the facet `name`, or None if there may be several."""
        return next((clause[0][1] for clause in self.clauses if [facet for facet, _ in clause] == [name]), None)

    def matches(self, summary: TaskSummary) -> bool:
        """Return whether the task of `summary` matches."""
        facets, (updated, _) = get_facets(summary).items(), summary.position
        return (
            (self.since is None or updated >= self.since)
            and (self.until is None or updated < self.until)
            and all(not facets.isdisjoint(clause) for clause in self.clauses)
            and facets.isdisjoint(self.excluded)
            and (not self.terms or matches_terms(self.terms, get_terms(summary)))
        )


def build_criteria(request: TaskSearchRequest, visibility: list[Clause]) -> Criteria:
    """Return the criteria of `request`, restricted to `visibility`. An empty filter is ignored."""
    first_name, dot, skill = (request.skill or "").strip().partition(".")
    required: list[tuple[str, str | None]] = [
        ("agent", request.agent),
        ("agent" if dot else "skill", first_name),
        ("skill", skill),
        ("key", request.key),
        ("is_root", TRUE if request.roots_only else None),
        ("is_blocked", TRUE if request.blocked_only else None),
        ("is_unknown", TRUE if request.unknown_only else None),
    ]
    clauses = [*visibility, *([(name, value)] for name, value in required if value)]
    if request.states:
        clauses.append([("state", state.value) for state in request.states])
    if caller := (request.caller or "").strip():
        clauses.append([("owner", prefix + caller) for prefix in ("", "person:", "agent:", "anonymous:")])
    since, until = (to_microseconds(time) if time else None for time in (request.since, request.until))
    return Criteria(clauses, parse_search_text(request.search or ""), since=since, until=until)
