"""Decides whether an error proves that an MCP tool did not run, and describes it."""

import ssl

import httpx2
from mcp import MCPError, types
from mcp.shared.exceptions import SessionNotFoundError

from depute.errors import DeputeError, SkillError, Unreachable
from depute.transport.connection_errors import describe_tls_error

_MAX_MESSAGE_LENGTH = 1000
_MAX_LISTED_URLS = 5
_REJECTION_CODES = (
    types.METHOD_NOT_FOUND,
    types.INVALID_PARAMS,
    types.HEADER_MISMATCH,
    types.MISSING_REQUIRED_CLIENT_CAPABILITY,
    types.UNSUPPORTED_PROTOCOL_VERSION,
    types.URL_ELICITATION_REQUIRED,
)
"""PARSE_ERROR and INVALID_REQUEST are absent, since the SDK also raises them for a response that it cannot read."""


def convert_error(error: BaseException) -> DeputeError:
    """Return `SkillError` if `error` proves that the server rejected the request, and otherwise `Unreachable`."""
    is_rejection = isinstance(error, SessionNotFoundError) or (
        isinstance(error, MCPError) and error.code in _REJECTION_CODES
    )
    return (SkillError if is_rejection else Unreachable)(describe_error(error))


def describe_error(error: BaseException) -> str:
    """Return `error` as a sentence, followed by the URLs that the server requires the user to open."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    cause: BaseException | None = error
    while cause and not isinstance(cause, ssl.SSLError):
        cause = cause.__cause__ or cause.__context__
    if isinstance(cause, ssl.SSLError):
        return f"Cannot connect: {describe_tls_error(cause)}"
    if isinstance(error, httpx2.ProxyError):
        return f"The proxy refused the connection ({error}). Check HTTPS_PROXY and NO_PROXY."
    sentence = (str(error)[:_MAX_MESSAGE_LENGTH] or type(error).__name__).rstrip(".") + "."
    return "\n".join([sentence, *_describe_required_urls(error)])


def _describe_required_urls(error: BaseException) -> list[str]:
    if not (isinstance(error, MCPError) and error.code == types.URL_ELICITATION_REQUIRED):
        return []
    elicitations = error.data.get("elicitations") if isinstance(error.data, dict) else None
    return [
        f"The server asks you to open {str(entry['url'])[:8192]} and call again: "
        + str(entry.get("message") or "no reason given")[:_MAX_MESSAGE_LENGTH]
        for entry in (elicitations[:_MAX_LISTED_URLS] if isinstance(elicitations, list) else ())
        if isinstance(entry, dict) and entry.get("url")
    ]
