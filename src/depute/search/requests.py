"""Validates the filters that a user gives to the client or to the console."""

from depute.protocol.base import Json
from depute.protocol.errors import InvalidParams, parse_params
from depute.protocol.task_search import TaskSearchRequest
from depute.search.times import parse_time_bound


def parse_search_request(filters: Json) -> TaskSearchRequest:
    """Return the request with the fields in `filters`, where `since` and `until` are any `TimeBound`.

    Raises:
        InvalidParams: A filter is invalid, or `since` is after `until`.
    """
    fields = {name: value for name, value in filters.items() if value is not None and value != ""}
    for name in fields.keys() & {"since", "until"}:
        try:
            fields[name] = parse_time_bound(fields[name], is_end=name == "until")
        except ValueError as error:
            raise InvalidParams.from_violations("Invalid filter", {name: str(error)}) from None
    request = parse_params(TaskSearchRequest, fields)
    if request.since and request.until and request.since > request.until:
        violation = f"{filters['since']!r} is later than until={filters['until']!r}; swap them"
        raise InvalidParams.from_violations("Invalid filter", {"since": violation})
    return request
