"""Builds the request that describes a REST service, from a document's URL, file or data."""

import gzip
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from depute.errors import DefinitionError
from depute.protocol.errors import parse_params
from depute.protocol.external import ExternalAgentRequest, OpenApiOptions

type OpenApiSource = str | PathLike[str] | bytes | Mapping[str, Any]
"""A document's URL, its path, its JSON or YAML, or its parsed data."""


def build_openapi_request(source: OpenApiSource, options: Mapping[str, Any]) -> ExternalAgentRequest:
    """Return the request for `source`. `options` has fields of both `ExternalAgentRequest` and `OpenApiOptions`.

    Raises:
        DefinitionError: `source` cannot be read.
        InvalidParams: An option is invalid.
    """
    fields = {name: value for name, value in options.items() if value is not None}
    service_fields = {name: fields.pop(name) for name in OpenApiOptions.model_fields.keys() & fields.keys()}
    if isinstance(source, str) and source.strip().lower().startswith(("http://", "https://")):
        fields["url"] = source
    else:  # the largest published documents exceed the limit of a request, and shrink to a tenth
        service_fields["document"] = gzip.compress(_read_source(source), compresslevel=6, mtime=0)
    return parse_params(ExternalAgentRequest, fields | {"openapi": service_fields})


def _read_source(source: OpenApiSource) -> bytes:
    if isinstance(source, bytes):
        return source
    if isinstance(source, str) and ("\n" in source or source.lstrip().startswith("{")):
        return source.encode(errors="replace")
    try:
        return to_json(dict(source)) if isinstance(source, Mapping) else Path(source).expanduser().read_bytes()
    except OSError as error:
        raise DefinitionError(f"Cannot read the OpenAPI document {source} ({error.strerror}).") from None
    except (TypeError, ValueError) as error:
        raise DefinitionError(f"The OpenAPI document must be a URL, a path or JSON data: {error}") from None
