"""Builds a page of search results. A page token is a position, so it is valid at the index and at every agent."""

from collections.abc import Iterable, Sequence
from operator import attrgetter

from depute.protocol.task_search import NEWER_PREFIX, Position, TaskPage, TaskSearchRequest, TaskSummary


def is_beyond_position(request: TaskSearchRequest, position: Position) -> bool:
    """Return whether a task at `position` belongs to the requested page, or to one further in its direction."""
    start = request.position
    return start is None or (position > start if request.is_ascending else position < start)


def build_page(
    request: TaskSearchRequest, matches: Iterable[TaskSummary], total: int | None, *, has_more: bool = False
) -> TaskPage:
    """Return the `request.page_size` of `matches` that are nearest to the requested position.

    Args:
        matches: Tasks beyond that position, in any order.
        has_more: There are further matches, although `matches` may fit the page.
    """
    nearest = sorted(matches, key=attrgetter("position"), reverse=not request.is_ascending)
    tasks = sorted(nearest[: request.page_size], key=attrgetter("position"), reverse=True)
    has_more, start = has_more or len(nearest) > len(tasks), request.position
    has_older, has_newer = (bool(start), has_more) if request.is_ascending else (has_more, bool(start))
    oldest, newest = (tasks[-1].position, tasks[0].position) if tasks else (start, start)
    for summary in tasks:
        summary.text = None
    return TaskPage(
        tasks=tasks,
        total=total if request.needs_total else None,
        older_page_token=f"{oldest[0]}~{oldest[1]}" if has_older and oldest else None,
        newer_page_token=f"{NEWER_PREFIX}{newest[0]}~{newest[1]}" if has_newer and newest else None,
    )


def merge_pages(request: TaskSearchRequest, pages: Sequence[TaskPage]) -> TaskPage:
    """Merge the `pages` that sources with disjoint tasks returned for `request`."""
    merged = build_page(
        request,
        {summary.task.id: summary for page in pages for summary in page.tasks}.values(),
        sum(page.total or 0 for page in pages),
        has_more=any(page.newer_page_token if request.is_ascending else page.older_page_token for page in pages),
    )
    merged.exceeds_total = any(page.exceeds_total for page in pages)
    merged.gaps = {name: gap for page in pages for name, gap in page.gaps.items()}
    return merged
