"""The skill of one operation, and the rules that decide the outcome of its call."""

import asyncio
import logging
from collections.abc import Callable
from copy import copy
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import httpx
from pydantic import TypeAdapter

from depute.engine.context import ExecutionContext
from depute.engine.execution.artifacts import ResultWriter
from depute.engine.execution.outcomes import build_unknown_outcome
from depute.engine.execution.proxy import ProxySkill
from depute.engine.log.events import TaskOutcome
from depute.engine.operations.files import read_file
from depute.errors import DeputeError, Unreachable
from depute.openapi.arguments import convert_files, convert_numbers
from depute.openapi.description import BODY_ARGUMENT, Operation, ServiceDescription
from depute.openapi.request import build_request_head, check_body, encode_body
from depute.openapi.response import describe_failure, list_reported_headers, read_result
from depute.protocol.base import Json
from depute.protocol.errors import InvalidParams
from depute.protocol.files import File
from depute.protocol.lossless import LossyValue, format_field_path
from depute.protocol.models import TaskState
from depute.skills.approval_policy import SkillApproval
from depute.skills.result import ResultSerializer
from depute.skills.schema import InputParser, SchemaChecker
from depute.skills.signature import Signature
from depute.skills.skill import Skill, SkillOptions
from depute.transport.credentials import CredentialsTransport

logger = logging.getLogger("depute.openapi")

_MAX_LISTED_VIOLATIONS = 5
_MAX_RESPONSE_BYTES = 47 * 1024 * 1024
"""As base64 it still fits in a message. The broker's proxy cannot return a file by reference."""

type CredentialsGetter = Callable[[ExecutionContext], CredentialsTransport]


def create_operation_skills(
    agent_name: str, service: ServiceDescription, get_credentials: CredentialsGetter, approval: Any = True
) -> dict[str, Skill]:
    """Return a skill for each operation of `service`.

    Args:
        get_credentials: Returns the transport for a task's request.
        approval: The `approval` option of the consequential operations that are not ungated.
    """
    skills: dict[str, Skill] = {}
    for operation in service.operations:
        options = SkillOptions(
            name=operation.name,
            description=operation.description,
            effect=operation.effect,
            approval=False if operation.effect == "pure" or operation.is_ungated else approval,
            tags=operation.tags,
            untrusted=True,
        )
        skills[operation.name] = OperationSkill(agent_name, options, operation, get_credentials)
    return skills


class OperationSkill(ProxySkill):
    """Rejects arguments that cannot be sent when the call is admitted, before anyone is asked to approve it."""

    def __init__(
        self, agent: str, options: SkillOptions, operation: Operation, get_credentials: CredentialsGetter
    ) -> None:
        self._operation = operation
        super().__init__(agent, options, OperationExecutor(operation, get_credentials), is_resumable=False)
        self.approval = _OperationApproval(options["approval"], self.full_name)

    def read_arguments(self, data: Any) -> dict[str, Any]:
        """Return `data` with each exact number as a `Decimal`, and each file as a `File`. Raises InvalidParams."""
        operation, subject = self._operation, f"Bad arguments for {self.full_name}"
        schema = operation.complete_input_schema or operation.input_schema
        try:
            arguments = convert_numbers(super().read_arguments(data), schema, rejects_rounded=self.policy.has_effect)
            if not self.input.accepts(arguments):  # a string has passed the limits of its number
                raise InvalidParams.from_violations(
                    subject, SchemaChecker(self.input.schema).find_violations(arguments)
                )
            if self.takes_files:
                arguments = convert_files(arguments, schema)
            build_request_head(operation, arguments)
            if operation.body and BODY_ARGUMENT in arguments:
                check_body(operation.body, arguments[BODY_ARGUMENT])
        except LossyValue as error:
            raise InvalidParams.from_violations(subject, {format_field_path(error.path): error.cause}) from None
        return arguments

    def _read_signature(self) -> Signature:
        return _get_shared_parts(self.function).signature

    def _build_input_parser(self, options: SkillOptions) -> InputParser:
        return InputParser(_get_shared_parts(self.function).adapter, self._operation.input_schema)

    def _build_result_serializer(self) -> ResultSerializer:
        """The schema is published and not enforced, since a response that differs from it still reports an effect."""
        serializer = copy(_get_shared_parts(self.function).serializer)
        serializer.schema = self._operation.output_schema
        return serializer


class _OperationApproval(SkillApproval):
    """One `when` function serves operations with different arguments. A call that it cannot judge needs approval."""

    def __init__(self, option: Any, skill_name: str) -> None:
        super().__init__(option)
        self._skill_name = skill_name

    async def is_required(self, arguments: dict[str, Any]) -> bool:
        try:
            return await super().is_required(arguments)
        except (LookupError, TypeError) as error:
            logger.warning("A call of %s requires approval, because `when` raised %r.", self._skill_name, error)
            return True


class _SharedParts(NamedTuple):
    signature: Signature
    adapter: TypeAdapter[Any]
    serializer: ResultSerializer


@cache
def _get_shared_parts(function: Callable[..., Any]) -> _SharedParts:
    """Building these for each of a thousand operations would block the broker's event loop for seconds."""
    return _SharedParts(Signature(function), TypeAdapter(Json), ResultSerializer(Any))


class OperationExecutor:
    """Sends one request for a task. That of a consequential operation is never sent twice."""

    def __init__(self, operation: Operation, get_credentials: CredentialsGetter) -> None:
        self._operation, self._get_credentials = operation, get_credentials

    async def execute(self, context: ExecutionContext) -> TaskOutcome | None:
        """Call the operation, and append its response as the result."""
        operation, credentials = self._operation, self._get_credentials(context)
        redact, has_effect = credentials.redact, context.header.policy.has_effect
        assert credentials.options.openapi is not None
        timeout = credentials.options.openapi.timeout

        def build_failure(cause: str, *, may_have_run: bool) -> TaskOutcome:
            text = redact(cause)
            return build_unknown_outcome(text) if may_have_run and has_effect else TaskOutcome(TaskState.FAILED, text)

        try:
            url, headers, body = await self._prepare_request(context, credentials)
        except DeputeError as error:
            return build_failure(f"{operation.label} was not sent. {error}", may_have_run=False)
        response = None
        try:
            async with asyncio.timeout(timeout):
                response = await credentials.open(operation.method, url, headers, body, may_idle=True)
                content = await credentials.http.read_body(response, _MAX_RESPONSE_BYTES)
        except Exception as error:
            cause = _describe_transport_error(error, timeout)
            if response is not None:
                cause = f"{operation.label} answered HTTP {response.status_code}, but its body was lost. {cause}"
                return build_failure(cause, may_have_run=not _is_refusal(response))
            is_sent = error.sent if isinstance(error, Unreachable) else not isinstance(error, DeputeError)
            summary = "got no response" if is_sent else "was not sent"
            return build_failure(f"{operation.label} {summary}. {cause}", may_have_run=is_sent)
        if context.is_stopping and not has_effect:
            raise asyncio.CancelledError
        try:
            if not self._is_success(response, has_effect):
                cause = describe_failure(operation, response, content, redact)
                return build_failure(cause, may_have_run=not _is_refusal(response))
            result = read_result(operation, response, content, redact)
            notes = [*map(redact, self._list_mismatches(result)), *list_reported_headers(response, redact)]
            await ResultWriter(context).write_result(result)
        except Exception as error:  # only the type is reported, because the message may quote the response
            cause = f"{operation.label} answered HTTP {response.status_code}, but its response cannot be stored"
            return build_failure(f"{cause} ({type(error).__name__}).", may_have_run=not _is_refusal(response))
        return TaskOutcome(TaskState.COMPLETED, "\n".join(notes)) if notes else None

    async def _prepare_request(
        self, context: ExecutionContext, credentials: CredentialsTransport
    ) -> tuple[str, dict[str, str], bytes | None]:
        operation, arguments = self._operation, context.invocation.arguments
        (url, headers), body = build_request_head(operation, arguments), None
        if operation.body and BODY_ARGUMENT in arguments:
            encoding = encode_body(operation.body, arguments[BODY_ARGUMENT], partial(read_file, context))
            headers["content-type"], body = await encoding
        if context.header.policy.has_effect:
            headers["connection"] = "close"  # the pool then neither reuses a connection nor repeats the request
        return url, _merge_headers(headers, dict(await credentials.get_headers(url))), body

    def _is_success(self, response: httpx.Response, has_effect: bool) -> bool:
        if self._operation.result_kind == "headers" and response.has_redirect_location:
            return self._operation.method != "HEAD" and not (has_effect and _is_refusal(response))
        return response.is_success

    @cached_property
    def _output_checker(self) -> SchemaChecker:
        return SchemaChecker(self._operation.output_schema, mask="The value")

    def _list_mismatches(self, result: Any) -> list[str]:
        data = {"url": ""} if isinstance(result, File) else result
        if self._output_checker.accepts(data):
            return []
        violations = list(self._output_checker.find_violations(data).items())[:_MAX_LISTED_VIOLATIONS]
        details = "; ".join(f"{field}: {cause}" if field else cause for field, cause in violations)
        return [f"{self._operation.label} succeeded, but its response does not match its schema: {details}"]


def _is_refusal(response: httpx.Response) -> bool:
    """Whether the status proves that nothing was done. A 302 or 303 often follows an effect, and a 5xx may."""
    return response.is_client_error or response.status_code in (301, 304, 307, 308)


def _describe_transport_error(error: Exception, timeout: float) -> str:
    if isinstance(error, TimeoutError):
        return f"The timeout of {timeout:g} s expired."
    return str(error) if isinstance(error, DeputeError) else f"The HTTP client raised {type(error).__name__}."


def _merge_headers(headers: dict[str, str], credential_headers: Json) -> dict[str, str]:
    cookies = [source["cookie"] for source in (headers, credential_headers) if "cookie" in source]
    return headers | credential_headers | ({"cookie": "; ".join(cookies)} if cookies else {})
