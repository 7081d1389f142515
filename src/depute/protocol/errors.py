"""The errors of the protocol, each with its code on every binding (A2A sections 5.4, 9.5 and 11.6)."""

from collections.abc import Mapping
from itertools import islice
from typing import Any, ClassVar

from pydantic import ValidationError
from pydantic_core import from_json

from depute.errors import DeputeError, Unreachable
from depute.protocol.base import Json, Model
from depute.protocol.lossless import format_field_path as format_field_path

ERROR_INFO = "type.googleapis.com/google.rpc.ErrorInfo"
BAD_REQUEST = "type.googleapis.com/google.rpc.BadRequest"
MAX_VIOLATIONS = 100
_MAX_VIOLATION_LENGTH = 2000

_ERRORS_BY_REASON: dict[str, type[ProtocolError]] = {}
_ERRORS_BY_CODE: dict[int, type[ProtocolError]] = {}


class ProtocolError(DeputeError):
    """A request was rejected. The server raises it, and the client raises the same class again.

    Args:
        message: The text that the caller receives.
        violations: The validation error of each invalid field, by its path.
    """

    reason: ClassVar[str] = "UNKNOWN"
    code = -32000
    http: ClassVar[int] = 500
    grpc: ClassVar[str] = "UNKNOWN"
    fallback_reason: ClassVar[str | None] = None
    """It is sent before `reason`, for the clients that do not know that one."""
    is_backpressure: ClassVar[bool] = False
    """The caller's own other requests cause the error, so it passes when they end."""

    def __init_subclass__(cls, *, wire: tuple[str, int, int, str]) -> None:
        cls.reason, cls.code, cls.http, cls.grpc = wire
        _ERRORS_BY_REASON[cls.reason] = cls
        if cls.code != ProtocolError.code:
            _ERRORS_BY_CODE[cls.code] = cls

    def __init__(self, message: str, violations: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.violations = dict(violations or {})
        """The validation error of each invalid field, by its path."""

    def details(self) -> list[Json]:
        """Return the `google.rpc` error details, as JSON data."""
        reasons = filter(None, (self.fallback_reason, self.reason))
        details: list[Json] = [{"@type": ERROR_INFO, "reason": item, "domain": "a2a-protocol.org"} for item in reasons]
        if self.violations:
            fields = [{"field": field, "description": text} for field, text in self.violations.items()]
            details.append({"@type": BAD_REQUEST, "fieldViolations": fields})
        return details

    def to_rpc(self) -> Json:
        """Return the JSON-RPC error object."""
        return {"code": self.code, "message": str(self), "data": self.details()}

    def to_rest(self) -> Json:
        """Return the HTTP+JSON error object."""
        return {"code": self.http, "status": self.grpc, "message": str(self), "details": self.details()}


class TaskNotFound(ProtocolError, wire=("TASK_NOT_FOUND", -32001, 404, "NOT_FOUND")):
    """The task does not exist, or belongs to another caller."""


class TaskNotCancelable(ProtocolError, wire=("TASK_NOT_CANCELABLE", -32002, 400, "FAILED_PRECONDITION")):
    """The task has already ended."""


class PushNotSupported(ProtocolError, wire=("PUSH_NOTIFICATION_NOT_SUPPORTED", -32003, 400, "FAILED_PRECONDITION")):
    """The agent does not support push notifications."""


class UnsupportedOperation(ProtocolError, wire=("UNSUPPORTED_OPERATION", -32004, 400, "FAILED_PRECONDITION")):
    """The agent does not support the operation, or not for a task in this state."""


class ContentTypeNotSupported(ProtocolError, wire=("CONTENT_TYPE_NOT_SUPPORTED", -32005, 400, "INVALID_ARGUMENT")):
    """A part has a media type that the skill does not accept."""


class InvalidAgentResponse(ProtocolError, wire=("INVALID_AGENT_RESPONSE", -32006, 500, "INTERNAL")):
    """The agent's response violates the protocol, or is not of the requested type."""


class NoExtendedCard(ProtocolError, wire=("EXTENDED_AGENT_CARD_NOT_CONFIGURED", -32007, 400, "FAILED_PRECONDITION")):
    """The agent declares an extended card but has none."""


class ExtensionRequired(ProtocolError, wire=("EXTENSION_SUPPORT_REQUIRED", -32008, 400, "FAILED_PRECONDITION")):
    """The agent requires an extension that the request did not activate."""


class VersionNotSupported(ProtocolError, wire=("VERSION_NOT_SUPPORTED", -32009, 400, "FAILED_PRECONDITION")):
    """The client and the server have no protocol version in common."""


class ParseError(ProtocolError, wire=("PARSE_ERROR", -32700, 400, "INVALID_ARGUMENT")):
    """The body is not JSON."""


class InvalidRequest(ProtocolError, wire=("INVALID_REQUEST", -32600, 400, "INVALID_ARGUMENT")):
    """The body is JSON, but not a valid request."""


class MethodNotFound(ProtocolError, wire=("METHOD_NOT_FOUND", -32601, 404, "UNIMPLEMENTED")):
    """The operation does not exist."""


class InvalidParams(ProtocolError, wire=("INVALID_PARAMS", -32602, 400, "INVALID_ARGUMENT")):
    """Arguments or parameters are invalid. `violations` has the error of each field."""

    @classmethod
    def from_violations(cls, subject: str, violations: Mapping[str, str]) -> InvalidParams:
        """Create an error whose message is `subject`, followed by up to `MAX_VIOLATIONS` field errors."""
        truncated = {
            _truncate_middle(field): _truncate_middle(text)
            for field, text in islice(violations.items(), MAX_VIOLATIONS)
        }
        lines = [f"{field}: {text}" if field else text for field, text in truncated.items()]
        return cls(f"{subject}: {'; '.join(lines)}", truncated)


class InternalError(ProtocolError, wire=("INTERNAL_ERROR", -32603, 500, "INTERNAL")):
    """The server failed unexpectedly. Its log has the cause."""


# A2A defines no JSON-RPC code for the errors below, so every binding reports them with their HTTP status.


class Unauthenticated(ProtocolError, wire=("UNAUTHENTICATED", -32000, 401, "UNAUTHENTICATED")):
    """The token is missing, or is not valid for this server."""


class Forbidden(ProtocolError, wire=("PERMISSION_DENIED", -32000, 403, "PERMISSION_DENIED")):
    """The caller is authenticated, but not authorized for the operation."""


class AgentNotFound(ProtocolError, wire=("AGENT_NOT_FOUND", -32000, 404, "NOT_FOUND")):
    """The agent is not in the broker's directory."""


class TooLarge(ProtocolError, wire=("TOO_LARGE", -32000, 413, "RESOURCE_EXHAUSTED")):
    """The request exceeds a size limit."""


class LimitReached(ProtocolError, wire=("LIMIT_REACHED", -32000, 400, "FAILED_PRECONDITION")):
    """A delegation tree exceeds its depth or size limit, or contains a cycle."""


class AgentLost(ProtocolError, Unreachable, wire=("AGENT_LOST", -32000, 502, "UNAVAILABLE")):
    """The gateway forwarded the request, and then lost its connection to the agent."""


class Unavailable(ProtocolError, wire=("UNAVAILABLE", -32000, 503, "UNAVAILABLE")):
    """The server is temporarily unavailable. The same request may be retried."""

    retry_after = 0.0
    """The minimum delay before a retry, in seconds."""


class Overloaded(Unavailable, wire=("OVERLOADED", -32000, 503, "RESOURCE_EXHAUSTED")):
    """The server has reached its limit of open tasks."""

    retry_after = 1.0


class AgentDown(Unavailable, wire=("AGENT_DOWN", -32000, 503, "UNAVAILABLE")):
    """The gateway could not connect to the agent, so the request was not delivered."""

    fallback_reason = Unavailable.reason


class ShareExceeded(Overloaded, wire=("SHARE_EXCEEDED", -32000, 503, "RESOURCE_EXHAUSTED")):
    """The caller holds its whole share of a memory budget."""

    fallback_reason, is_backpressure = Overloaded.reason, True


class ResponseShareExceeded(AgentLost, wire=("RESPONSE_SHARE_EXCEEDED", -32000, 502, "UNAVAILABLE")):
    """The request was processed, but its response does not fit in the caller's share of a memory budget."""

    fallback_reason, is_backpressure = AgentLost.reason, True


class RateLimited(Unavailable, wire=("RATE_LIMITED", -32000, 429, "RESOURCE_EXHAUSTED")):
    """The caller has exceeded its rate limit."""

    retry_after = 1.0


class EndlessReply(InvalidAgentResponse, wire=("ENDLESS_REPLY", -32000, 500, "INTERNAL")):
    """An agent's output for one task exceeds the client's limit."""


def parse_error(error: Mapping[str, Any]) -> ProtocolError:
    """Convert a JSON-RPC or HTTP+JSON error object to an exception. Every key is optional, since peers differ."""
    raw_details = error.get("data") or error.get("details")
    details = [item for item in raw_details if isinstance(item, dict)] if isinstance(raw_details, list) else []
    code = error.get("code")
    error_type = _ERRORS_BY_CODE.get(code, ProtocolError) if isinstance(code, int) else ProtocolError
    violations: dict[str, str] = {}
    for detail in details:
        error_type = _ERRORS_BY_REASON.get(str(detail.get("reason")), error_type)
        if isinstance(fields := detail.get("fieldViolations"), list):
            violations |= {
                str(field.get("field", "")): str(field.get("description"))
                for field in fields
                if isinstance(field, dict)
            }
    result = error_type(str(error.get("message") or f"error {code}"), violations)
    if error_type is ProtocolError and isinstance(code, int):
        result.code = code
    return result


def _truncate_middle(text: str) -> str:
    """Remove the middle of a long validation error, which may quote the request."""
    return (
        text
        if len(text) <= _MAX_VIOLATION_LENGTH
        else f"{text[: _MAX_VIOLATION_LENGTH // 2]}...{text[-_MAX_VIOLATION_LENGTH // 2 :]}"
    )


def list_validation_errors(error: ValidationError) -> list[Any]:
    """Return a bounded prefix of `error.errors()`, since a million error objects would use a gigabyte."""
    if error.error_count() <= 10 * MAX_VIOLATIONS:
        return error.errors(include_url=False, include_input=False, include_context=False)
    text = error.json(include_url=False, include_input=False, include_context=False)
    return [detail for detail in from_json(text[:100_000], allow_partial=True) if "msg" in detail]


def get_violations(error: ValidationError) -> dict[str, str]:
    """Return the messages of `error` by field path."""
    return {
        format_field_path(detail["loc"]): detail["msg"].removeprefix("Value error, ")
        for detail in list_validation_errors(error)
    }


def parse_params[M: Model](model: type[M], data: Any) -> M:
    """Validate the request `data` as `model`. Raises InvalidParams."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise InvalidParams.from_violations("Bad parameters", get_violations(error)) from None


def parse_response[M: Model](model: type[M], data: Any) -> M:
    """Validate the response `data` as `model`. Raises InvalidAgentResponse."""
    try:
        return parse_params(model, data)
    except InvalidParams as error:
        causes = str(error).partition(": ")[2]
        raise InvalidAgentResponse(
            f"The response is not a valid {model.__name__}: {causes}", error.violations
        ) from None
