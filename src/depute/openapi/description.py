"""What remains of an OpenAPI document once it is compiled. The broker stores it, so its keys keep their spelling."""

from typing import Literal

from pydantic import Field

from depute.protocol.base import Json, Model
from depute.protocol.effects import Effect

BODY_ARGUMENT = "body"
NUMBER_TEXT_SCHEMA: Json = {"type": "string", "format": "decimal", "$comment": "A JSON number"}
"""The alternative that is added to each `number`, for the values that a double cannot hold."""

type Location = Literal["path", "query", "header", "cookie"]
type BodyKind = Literal["json", "form", "multipart", "text", "file"]
type ResultKind = Literal["body", "file", "headers"]


class Serialization(Model):
    """How the value of a parameter or of a form field is written."""

    style: str | None = None
    """OpenAPI's `style`. Without one, an object is written as JSON."""
    explode: bool = False
    media_type: str | None = None


class Parameter(Serialization):
    """A parameter of an operation."""

    name: str
    location: Location
    argument: str
    """The name of the skill's argument."""
    allows_slash: bool = False
    """Whether a path parameter may span several segments."""


class RequestBody(Model):
    """The representation of the argument `body`."""

    kind: BodyKind
    media_type: str
    fields: dict[str, Serialization] = Field(default={})


class Operation(Model):
    """One operation, and the skill that calls it."""

    name: str
    method: str
    path: str
    """The path template, which may end in a constant query string."""
    server_url: str
    description: str
    tags: list[str] = Field(default=[])
    parameters: list[Parameter] = Field(default=[])
    body: RequestBody | None = None
    accept: str = "*/*"
    result_kind: ResultKind = "body"
    shadowing_paths: list[str] = Field(default=[])
    """The more specific templates of other operations, which a path argument could otherwise select."""
    is_ungated: bool = False
    input_schema: Json = Field(default={})
    complete_input_schema: Json | None = None
    """Set if `input_schema` had to omit definitions. It says which arguments are numbers."""
    output_schema: Json = Field(default={})

    @property
    def effect(self) -> Effect:
        """The effect that the HTTP method implies."""
        return "pure" if self.method in ("GET", "HEAD") else "consequential"

    @property
    def label(self) -> str:
        """The method and the path template, for messages."""
        return f"{self.method} {self.path}"


class ServiceDescription(Model):
    """The selected operations of one document."""

    title: str
    description: str
    version: str
    base_url: str
    operations: list[Operation]
    warnings: list[str] = Field(default=[])
    digest: str = ""
    """The hash of the document's bytes."""


def is_json_media_type(media_type: str) -> bool:
    """Return whether `media_type`, which may have parameters, is JSON."""
    return get_media_type_essence(media_type).endswith(("/json", "+json"))


def is_text_media_type(media_type: str) -> bool:
    """Return whether `media_type`, which may have parameters, is text or XML."""
    essence = get_media_type_essence(media_type)
    return essence.startswith("text/") or (essence.startswith("application/") and essence.endswith(("/xml", "+xml")))


def get_media_type_essence(media_type: str) -> str:
    """Return `media_type` in lowercase and without parameters."""
    return media_type.partition(";")[0].strip().lower()
