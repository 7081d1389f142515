"""Failover from a chosen skill to the next best skills of other agents."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

from depute.protocol.directory import Choice, Match
from depute.protocol.errors import InvalidParams
from depute.retry import TRANSIENT_ERRORS

_FAILOVER_TIMEOUT_SECONDS = 1.0


async def call_with_failover[T](
    skill: str | Match, call_skill: Callable[[str, float], Awaitable[T]], retry_timeout: float
) -> T:
    """Return the result of `call_skill(name, retry_timeout)`, and raise what its last call raises.

    A `Choice` is pure, so its runners-up may replace it. Each candidate gets a short retry timeout. If none is
    reachable, the chosen skill gets all `retry_timeout` seconds.
    """
    if isinstance(skill, str):
        return await call_skill(skill, retry_timeout)
    if isinstance(skill, Choice) and (fallbacks := [match for match in skill.runners_up if match.agent != skill.agent]):
        failover_timeout = min(retry_timeout, _FAILOVER_TIMEOUT_SECONDS)
        with suppress(*TRANSIENT_ERRORS):
            return await call_skill(skill.name, failover_timeout)
        for fallback in fallbacks:
            with suppress(InvalidParams, *TRANSIENT_ERRORS):
                return await call_skill(fallback.name, failover_timeout)
    return await call_skill(skill.name, retry_timeout)
