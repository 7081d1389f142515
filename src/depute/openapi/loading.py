"""Obtains an OpenAPI document, and compiles it for a set of credentials."""

import asyncio
import hashlib
import zlib
from typing import Any, NamedTuple
from urllib.parse import urljoin

from depute.errors import DefinitionError, DeputeError, Unreachable
from depute.openapi.description import ServiceDescription
from depute.protocol.base import Json
from depute.protocol.external import ExternalAgentRequest
from depute.protocol.schemas import transform_schema
from depute.transport.credentials import CredentialsTransport
from depute.transport.http import HttpClient
from depute.transport.urls import get_redacted_url, is_same_origin

MAX_DOCUMENT_BYTES = 64 * 1024 * 1024
_MAX_REDIRECTS = 5
_TEXT_KEYWORDS = ("description", "default", "enum", "const")
_ACCEPTED_TYPES = "application/json, application/yaml;q=0.9, */*;q=0.8"


class FetchedDocument(NamedTuple):
    """An unparsed document."""

    content: bytes
    etag: str | None = None

    @property
    def digest(self) -> str:
        """The hash of `content`."""
        return hashlib.sha256(self.content).hexdigest()


class LoadedService(NamedTuple):
    """A compiled document."""

    service: ServiceDescription
    request: ExternalAgentRequest
    """It has the base URL, the token URL and the location of each API key, and no document."""


async def load_service(http: HttpClient, request: ExternalAgentRequest) -> LoadedService:
    """Compile the document that `request` contains or names. Raises `DeputeError`, with secrets redacted."""
    assert request.openapi is not None
    credentials = CredentialsTransport(http, request, request.openapi.base_url or request.url or "")
    try:
        if request.url:
            document = await fetch_document(http, credentials, request.url)
        else:
            document = FetchedDocument(_decompress_document(request.openapi.document or b""))
        assert document is not None
        return await compile_service(document, credentials)
    except DeputeError as error:
        raise DefinitionError(credentials.redact(str(error))) from None


async def compile_service(document: FetchedDocument, credentials: CredentialsTransport) -> LoadedService:
    """Compile `document` on a thread, since a large one takes seconds. Raises `DeputeError` if it is unusable."""

    def compile_and_redact() -> LoadedService:
        from depute.openapi.compiler import compile_document  # a broker that only runs stored services never needs it

        service, request = compile_document(document.content, credentials.options)
        service.digest = document.digest
        return LoadedService(_redact_service(service, credentials), request)

    return await asyncio.to_thread(compile_and_redact)


def _redact_service(service: ServiceDescription, credentials: CredentialsTransport) -> ServiceDescription:
    """A document may have a secret as a default. Names and URLs are kept, since a password may equal a word in them."""
    redact = credentials.redact

    def redact_keywords(node: Json) -> Json:
        return node | {keyword: redact(node[keyword]) for keyword in _TEXT_KEYWORDS if keyword in node}

    def redact_schema(schema: Any) -> Any:
        return schema if redact(schema) is schema else transform_schema(schema, redact_keywords)

    service.title, service.description, service.version, service.warnings = redact(
        [service.title, service.description, service.version, service.warnings]
    )
    for operation in service.operations:
        operation.description, operation.tags = redact([operation.description, operation.tags])
        operation.input_schema = redact_schema(operation.input_schema)
        operation.complete_input_schema = redact_schema(operation.complete_input_schema)
        operation.output_schema = redact_schema(operation.output_schema)
    return service


async def fetch_document(
    http: HttpClient, credentials: CredentialsTransport, url: str, etag: str | None = None
) -> FetchedDocument | None:
    """Return the document at `url`, or None if it still has `etag`. Redirects are followed within its origin.

    The host of a document need not be the service, so it gets the credentials only if it demands them.

    Raises:
        Unreachable: The host is down.
        DeputeError: The response is not a document.
    """
    headers = {"accept": _ACCEPTED_TYPES} | ({"if-none-match": etag} if etag else {})
    for _ in range(_MAX_REDIRECTS + 1):
        response = await http.transport.open("GET", url, headers)
        if response.status_code in (401, 403) and credentials.is_allowed_url(url):
            await response.aclose()
            response = await credentials.open("GET", url, headers | dict(await credentials.get_headers(url)))
        if response.is_success:
            return FetchedDocument(await http.read_body(response, MAX_DOCUMENT_BYTES), response.headers.get("etag"))
        await response.aclose()
        if etag and response.status_code == 304:
            return None
        cause = f"{get_redacted_url(response.request)} answered HTTP {response.status_code}"
        message = f"Cannot fetch the OpenAPI document: {cause}."
        if response.status_code in (401, 403):
            raise DeputeError(f"{message} Provide credentials (for an API key, with its location), or pass a file.")
        if not response.has_redirect_location:
            raise (Unreachable if response.is_server_error else DeputeError)(message)
        if not is_same_origin(url, location := urljoin(url, response.headers["location"])):
            raise DeputeError(f"{message} It redirects to {location.partition('?')[0]}; use that URL.")
        url = location
    raise DeputeError(f"The URL of the OpenAPI document redirects more than {_MAX_REDIRECTS} times.")


def _decompress_document(compressed: bytes) -> bytes:
    decompressor = zlib.decompressobj(zlib.MAX_WBITS | 16)
    try:
        content = decompressor.decompress(compressed, MAX_DOCUMENT_BYTES + 1)
    except zlib.error as error:
        raise DefinitionError(f"`openapi.document` must be compressed with gzip: {error}.") from None
    if len(content) > MAX_DOCUMENT_BYTES:
        raise DefinitionError(f"The OpenAPI document is over the limit of {MAX_DOCUMENT_BYTES} bytes.")
    return content
