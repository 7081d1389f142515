"""Timeouts and size limits for outgoing requests."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Limits:
    """The timeouts and response size limits of a client. A response over a limit raises `InvalidAgentResponse`.

    Args:
        connect: The connection timeout, in seconds.
        idle: The read timeout, in seconds. After it the client resumes the task on a new connection.
        patience: The retry timeout: for how many seconds to retry an agent that is unreachable or unavailable.
        transfer: The seconds that a non-streaming response may take, from its headers to its end.
        reply_bytes: The maximum size of one response or event, and of all the artifacts of one task.
        reply_values: The maximum number of JSON values in one response or event.
        updates: The maximum number of events for one task.
    """

    connect: float = 5.0
    idle: float = 60.0
    patience: float = 10.0
    transfer: float = 600.0
    reply_bytes: int = 64 * 1024 * 1024
    reply_values: int = 2_000_000
    updates: int = 1_000_000
