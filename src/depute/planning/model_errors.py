"""Retries a model request after a transient error, and recognizes a malformed tool call, which needs a repair turn."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from itertools import count

from pydantic_ai.capabilities import TRANSIENT_MODEL_ERRORS
from pydantic_ai.exceptions import ModelAPIError, ModelHTTPError
from pydantic_ai.messages import ModelResponse

from depute.planning.text import truncate_text
from depute.retry import RetryPolicy

_RETRY_POLICY = RetryPolicy(max_attempts=4, initial_interval=0.5, retry_on=TRANSIENT_MODEL_ERRORS)
_MAX_RETRY_AFTER_SECONDS = 60

_MALFORMED_CALL_MESSAGE = re.compile(
    r"Failed to parse input at pos \d+"  # llama.cpp
    r"|The model produced output that does not match the expected "  # later builds of llama.cpp
    r"|error parsing tool call"  # Ollama
)
_PARSE_ERROR_KEY = "malformed_call"
"""A key of `ModelResponse.metadata`. Journals store it."""


async def request_with_retry(send_request: Callable[[], Awaitable[ModelResponse]]) -> ModelResponse:
    """Return the response of `send_request`, which must not retry by itself.

    An SDK would repeat the request after any HTTP 500, even one that reports a malformed call. Here that error becomes
    an empty response, for which `get_parse_error` returns the server's message.
    """
    attempts = count(1)
    while True:
        try:
            response = await send_request()
        except ModelAPIError as error:
            if message := _match_malformed_call(error):
                return ModelResponse([], metadata={_PARSE_ERROR_KEY: truncate_text(message)})
            await asyncio.sleep(_compute_retry_delay(error, next(attempts)))
            continue
        finish_reason = (response.provider_details or {}).get("finish_reason")
        if finish_reason == "MALFORMED_FUNCTION_CALL":  # Gemini, with HTTP 200
            return ModelResponse([], usage=response.usage, metadata={_PARSE_ERROR_KEY: finish_reason})
        return response


def get_parse_error(response: ModelResponse) -> str | None:
    """Return why the server could not parse the model's tool call, or None if `response` is valid."""
    message: str | None = (response.metadata or {}).get(_PARSE_ERROR_KEY)
    return message


def _match_malformed_call(error: ModelAPIError) -> str | None:
    if not (isinstance(error, ModelHTTPError) and error.status_code == 500):
        return None
    match error.body:  # OpenAI's SDK unwraps `error`, and Anthropic's does not
        case {"error": {"message": str(message)}} | {"message": str(message)} | str(message):
            return message if _MALFORMED_CALL_MESSAGE.match(message) else None
    return None


def _compute_retry_delay(error: ModelAPIError, attempt: int) -> float:
    """Return the seconds to wait after attempt number `attempt`. Raises `error` if it is not retried."""
    is_forbidden = isinstance(error, ModelHTTPError) and error.provider_retry_hint is False
    if is_forbidden or not _RETRY_POLICY.should_retry(error, attempt):
        raise error
    if error.retry_after is None:
        return _RETRY_POLICY.compute_delay(attempt)
    return min(error.retry_after, _MAX_RETRY_AFTER_SECONDS)
