"""Compiles an OpenAPI document to a `ServiceDescription`. An operation that cannot be used is skipped."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase

from depute.errors import DefinitionError, suggest_names
from depute.openapi.card_budget import OperationDraft, fit_schemas
from depute.openapi.content import describe_request_body, describe_responses
from depute.openapi.description import BODY_ARGUMENT, Operation, ServiceDescription
from depute.openapi.document import UnusableOperation, get_array, get_object, get_text, parse_document, resolve_object
from depute.openapi.parameters import read_parameters
from depute.openapi.paths import find_shadowing_paths
from depute.openapi.schemas import SchemaConverter
from depute.openapi.security import SecuritySchemes
from depute.openapi.servers import ServerSelector
from depute.protocol.base import Json, hash_text
from depute.protocol.external import ExternalAgentRequest, OpenApiOptions
from depute.protocol.tools import TOOL_NAME_PATTERN

_METHODS = ("get", "head", "post", "put", "patch", "delete", "options", "query", "trace")
_MAX_NAME_LENGTH = 64
_MAX_TEXT_LENGTH = 2000
_MAX_LISTED_REASONS = 5


@dataclass(slots=True)
class _Entry:
    """An operation as the document has it."""

    method: str
    path: str
    fields: Json
    path_item: Json
    name: str = ""

    @property
    def tags(self) -> list[str]:
        return list(filter(None, map(get_text, get_array(self.fields.get("tags")))))

    @property
    def route(self) -> str:
        """The path without a query, and without the fragment that some documents add to make it unique."""
        return re.split(r"[?#]", self.path)[0]

    def list_labels(self) -> list[str]:
        """Return the texts that a selection pattern may match."""
        labels = [self.name, get_text(self.fields.get("operationId")), self.path, f"{self.method} {self.path}"]
        return [*labels, *(f"tag:{tag}" for tag in self.tags)]


def compile_document(content: bytes, request: ExternalAgentRequest) -> tuple[ServiceDescription, ExternalAgentRequest]:
    """Return the service that `content` describes, and `request` with the values that the document has supplied.

    Raises:
        DefinitionError: The document or an option is invalid, or no operation can be used.
    """
    document, options = parse_document(content), request.openapi or OpenApiOptions()
    servers, schemes = ServerSelector(document, request, options), SecuritySchemes(document)
    request = schemes.complete_credentials(request, servers.base_url)
    compiler = _OperationCompiler(document, request, servers, schemes)
    operations = compiler.compile_operations(options)
    info = get_object(document.get("info"))
    title = get_text(info.get("title"))[:_MAX_TEXT_LENGTH] or "service"
    service = ServiceDescription(
        title=title,
        description=(get_text(info.get("summary")) or get_text(info.get("description")) or title)[:_MAX_TEXT_LENGTH],
        version=get_text(info.get("version"))[:_MAX_NAME_LENGTH] or "0",
        base_url=servers.base_url,
        operations=operations,
        warnings=[*servers.warnings, *compiler.warnings],
    )
    pinned_options = options.model_copy(update={"base_url": servers.base_url, "document": None if request.url else b""})
    return service, request.model_copy(update={"openapi": pinned_options})


class _OperationCompiler:
    def __init__(
        self, document: Json, request: ExternalAgentRequest, servers: ServerSelector, schemes: SecuritySchemes
    ) -> None:
        self._document, self._request, self._servers, self._schemes = document, request, servers, schemes
        self._requests = SchemaConverter(document, is_request=True)
        self._responses = SchemaConverter(document, is_request=False)
        self._credential_keys = schemes.list_credential_keys(request)
        self.warnings: list[str] = []

    def compile_operations(self, options: OpenApiOptions) -> list[Operation]:
        entries = list(self._iter_entries())
        _assign_skill_names(entries)
        included = _match_patterns(entries, options.include, "include") if options.include else None
        excluded = _match_patterns(entries, options.exclude, "exclude")
        ungated = _match_patterns(entries, options.ungated, "ungated")
        shadowing_paths = {
            method: find_shadowing_paths(entry.route for entry in entries if entry.method == method)
            for method in {entry.method for entry in entries}
        }
        drafts: list[OperationDraft] = []
        missing_schemes: Counter[str] = Counter()
        for entry in entries:
            if entry.name in excluded or (included is not None and entry.name not in included):
                continue
            try:
                drafts.append(draft := self._compile_operation(entry))
            except (UnusableOperation, ValueError, RecursionError) as error:
                reason = str(error).partition("\n")[0].removesuffix(".")
                self.warnings.append(f"Skipped {entry.name} ({entry.method} {entry.path}): {reason}.")
                continue
            draft.operation.is_ungated = entry.name in ungated
            draft.operation.shadowing_paths = shadowing_paths[entry.method].get(entry.route, [])
            requirements = entry.fields.get("security", self._document.get("security"))
            missing_schemes.update(self._schemes.find_missing_schemes(requirements, self._request))
        if not drafts:
            reasons = self.warnings[:_MAX_LISTED_REASONS] or ["All are excluded." if entries else "`paths` is empty."]
            raise DefinitionError(f"The document has no usable operation. {' '.join(reasons)}")
        self.warnings += [
            f"No credentials were provided for the security scheme {name}, which {count} of the operations require."
            for name, count in missing_schemes.items()
        ]
        if fit_schemas(drafts, self._requests, self._responses):
            self.warnings.append(
                f"Descriptions and result schemas were shortened to fit {len(drafts)} operations in one card. "
                "To keep them whole, select fewer with `include` or `exclude`."
            )
        return [draft.operation for draft in drafts]

    def _iter_entries(self) -> Iterator[_Entry]:
        for path, value in get_object(self._document.get("paths")).items():
            if path.startswith("x-"):
                continue
            try:
                path_item = resolve_object(value, self._document)
            except UnusableOperation as error:
                self.warnings.append(f"Skipped the path {get_text(path)}: {error}.")
                continue
            operations = {key: fields for key, fields in path_item.items() if key.lower() in _METHODS}
            for method, fields in (operations | get_object(path_item.get("additionalOperations"))).items():
                yield _Entry(method.upper(), get_text(path), get_object(fields), path_item)

    def _compile_operation(self, entry: _Entry) -> OperationDraft:
        _check_request_line(entry)
        fields, document, converter = entry.fields, self._document, self._requests
        path = entry.path.partition("#")[0]
        parameter_entries = [*get_array(entry.path_item.get("parameters")), *get_array(fields.get("parameters"))]
        definitions = read_parameters(parameter_entries, path, document, converter, self._credential_keys)
        responses = describe_responses(entry.method, get_object(fields.get("responses")), document, self._responses)
        servers = get_array(fields.get("servers")) or get_array(entry.path_item.get("servers"))
        operation = Operation(
            name=entry.name,
            method=entry.method,
            path=path,
            server_url=self._servers.select_operation_url(servers),
            description=_describe_operation(entry),
            tags=entry.tags,
            parameters=[definition.parameter for definition in definitions],
            accept=responses.accept,
            result_kind=responses.kind,
        )
        properties = {definition.parameter.argument: definition.schema for definition in definitions}
        required = [definition.parameter.argument for definition in definitions if definition.is_required]
        body_fields = resolve_object(fields.get("requestBody"), document)
        is_body_required = body_fields.get("required") is True
        # A body has no meaning in a GET, yet some generators declare an empty one for every operation.
        if (is_body_required or operation.effect != "pure") and (body := describe_request_body(body_fields, converter)):
            operation.body, properties[BODY_ARGUMENT] = body
            required += [BODY_ARGUMENT] if is_body_required else []
        schema: Json = {"type": "object", "properties": properties, "additionalProperties": False}
        root = converter.create_fragment(schema | {"required": required} if required else schema)
        for _, definition in converter.iter_definitions(root):
            if definition.error:
                raise UnusableOperation(definition.error)
        return OperationDraft(operation, root, responses.output)


def _check_request_line(entry: _Entry) -> None:
    if entry.method == "TRACE":
        raise UnusableOperation("TRACE would echo the credentials")
    if entry.method.lower() not in _METHODS:
        raise UnusableOperation("its method is not a standard one")
    if "$ref" in entry.fields:
        raise UnusableOperation("an operation cannot be a $ref; bundle the document")
    if not entry.path.startswith("/") or {".", ".."}.intersection(entry.route.split("/")):
        raise UnusableOperation("its path must begin with `/`, and have no `.` or `..` segment")
    if "{" in entry.path.partition("?")[2]:
        raise UnusableOperation("its path has a variable in the query string")


def _describe_operation(entry: _Entry) -> str:
    summary, details = (get_text(entry.fields.get(key, entry.path_item.get(key))) for key in ("summary", "description"))
    paragraphs = [details] if details.startswith(summary) else [summary, details]
    text = "\n\n".join(filter(None, paragraphs)) or f"{entry.method} {entry.path}"
    return f"Deprecated. {text}" if entry.fields.get("deprecated") is True else text


def _assign_skill_names(entries: list[_Entry]) -> None:
    """A suffix is a hash and not a number, so that a new operation never takes over the name of another."""
    for entry in entries:
        name = get_text(entry.fields.get("operationId"))
        if not re.fullmatch(TOOL_NAME_PATTERN, name):
            words = re.findall(r"[A-Za-z0-9]+", name) or re.findall(r"[A-Za-z0-9]+", entry.path)
            has_prefix = name[:1].isascii() and name[:1].isalpha()
            name = "_".join(words if has_prefix else [re.sub(r"[^a-z]", "", entry.method.lower()), *words])
        entry.name = name
    counts = Counter(entry.name.lower() for entry in entries)  # media types contain the name, and ignore case
    for entry in entries:
        if counts[entry.name.lower()] > 1 or len(entry.name) > _MAX_NAME_LENGTH:
            entry.name = f"{entry.name[: _MAX_NAME_LENGTH - 9]}_{hash_text(f'{entry.method} {entry.path}')[:8]}"


def _match_patterns(entries: list[_Entry], patterns: list[str], option: str) -> set[str]:
    """Return the skill names that `patterns` select. One that matches nothing is probably misspelled."""
    labels_by_name = {entry.name: entry.list_labels() for entry in entries} if patterns else {}
    names: set[str] = set()
    for pattern in patterns:
        matches = {
            name for name, labels in labels_by_name.items() if any(fnmatchcase(label, pattern) for label in labels)
        }
        if not matches:
            candidates = {label for labels in labels_by_name.values() for label in labels if label}
            hint = suggest_names(pattern, candidates)
            raise DefinitionError(f"The `{option}` pattern {pattern!r} matches no operation. {hint}")
        names |= matches
    return names
