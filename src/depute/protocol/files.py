"""A file as a skill's argument or result."""

import mimetypes
from collections import deque
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Annotated, Any, Self
from weakref import WeakValueDictionary

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, WithJsonSchema, model_validator

from depute.protocol.base import Model
from depute.protocol.blobs import get_base64_length
from depute.protocol.local_content import LocalContent
from depute.protocol.models import Base64, Part

FILE_FORMAT = "a2a-file"
"""The JSON Schema `format` of a file, by which forms and the command line recognize a file parameter."""
_MAX_LOADED_BYTES = 48 * 1024 * 1024
"""No message holds a larger file under the default limits."""
_MIN_ADDRESSED_BYTES = 16 * 1024
_large_objects: WeakValueDictionary[int, object] = WeakValueDictionary()
"""The live contents that may need a content address. While there is none, no value is searched for files."""


class File(Model):
    """A file argument or result, given either as its content or as a URL.

    In a skill, `await runtime.read(file)` returns the content in both cases. A file that is too large for a message
    has a `url`: read it with the `stream_file` or `save_file` method of `Runtime` or `Network`.

    Args:
        name: The file name.
        media_type: The media type, such as `application/pdf`.
        content: The bytes of the file. They are base64 in JSON.
        url: The location of the file.

    Raises:
        ValidationError: Both or neither of `content` and `url` are given.
    """

    # The explicit description keeps the docstring out of published schemas.
    model_config = ConfigDict(
        extra="forbid",
        json_schema_extra={"format": FILE_FORMAT, "description": "A file, given as its content or as a URL."},
    )

    name: str | None = None
    media_type: str | None = None
    content: Annotated[Base64, WithJsonSchema({"type": "string", "contentEncoding": "base64"})] | None = Field(
        default=None, repr=False
    )
    url: str | None = None
    _local_content: LocalContent | None = PrivateAttr(None)

    @model_validator(mode="after")
    def _check_single_source(self) -> Self:
        if (self.content is None) == (self.url is None):
            raise ValueError("a file has either content or a url")
        if self.content is not None and len(self.content) >= _MIN_ADDRESSED_BYTES:
            _large_objects[id(self)] = self
        return self

    def __eq__(self, other: object) -> bool:
        """Compare only the fields, so that a file equals its journaled copy."""
        return isinstance(other, File) and type(other) is type(self) and dict(other) == dict(self)

    def __setstate__(self, state: dict[Any, Any]) -> None:
        super().__setstate__(state)
        if content := self._local_content:  # a result from a process pool
            _large_objects[id(content)] = content

    @classmethod
    def from_path(cls, path: str | Path) -> Self:
        """Read the file at `path`, and infer its media type from its extension. Raises OSError if it cannot be read.

        A file above 48 MiB is hashed and kept open instead of being loaded, and has a `url` and no `content`. It may
        be deleted before it is sent, but not modified.
        """
        path = Path(path)
        media_type = mimetypes.guess_file_type(path)[0]
        if path.stat().st_size <= _MAX_LOADED_BYTES:
            return cls(name=path.name, media_type=media_type, content=path.read_bytes())
        content = LocalContent(path)
        file = cls(name=path.name, media_type=media_type, url=content.reference.urn)
        file._local_content = _large_objects[id(content)] = content
        return file

    @classmethod
    def from_part(cls, part: Part) -> Self:
        """Convert an A2A part. Raises ValidationError if `part` has neither `raw` nor `url`."""
        return cls(name=part.filename, media_type=part.media_type, content=part.raw, url=part.url)

    def to_part(self) -> Part:
        """Return the file as an A2A part. A large file from `from_path` is loaded into it."""
        if content := self._local_content:
            return Part(
                raw=content.read_range(0, content.reference.size), filename=self.name, media_type=self.media_type
            )
        return Part(raw=self.content, url=self.url, filename=self.name, media_type=self.media_type)


def get_local_content(file: File) -> LocalContent | None:
    """Return the open file behind a large result of `File.from_path`, or None for any other `file`."""
    return file._local_content


def iter_files(value: Any) -> Iterator[File | Part]:
    """Yield the files and A2A parts in `value`, at any depth of its models, dataclasses and collections."""
    pending, visited_ids = [value], set()
    while pending:
        item = pending.pop()
        if isinstance(item, File | Part):
            yield item
        elif not isinstance(item, str | int | float) and id(item) not in visited_ids:
            visited_ids.add(id(item))
            if isinstance(item, BaseModel | dict):
                pending += dict(item).values()
            elif is_dataclass(item) and not isinstance(item, type):
                pending += [getattr(item, field.name, None) for field in fields(item)]
            elif isinstance(item, list | tuple | deque):
                pending += item


def list_large_files(value: Any) -> list[File]:
    """Return the files in `value` whose content is in this process, except the very small ones."""
    files = [file for file in iter_files(value) if isinstance(file, File)] if _large_objects else ()
    return [file for file in files if file._local_content or len(file.content or b"") >= _MIN_ADDRESSED_BYTES]


def count_inline_bytes(files: list[File]) -> int:
    """Return the size that the `content` of `files` has in a message."""
    return sum(get_base64_length(len(file.content or b"")) for file in files)


def address_large_files(value: Any, max_inline_bytes: float) -> tuple[Any, list[LocalContent]]:
    """Return a copy of `value` in which the large files have only a URN, and the contents behind those URNs.

    Files that have a `content` keep it if `count_inline_bytes` of them all is at most `max_inline_bytes`.
    """
    if not (files := list_large_files(value)):
        return value, []
    is_over_limit = count_inline_bytes(files) > max_inline_bytes
    replacements: dict[int, Any] = {}
    contents = []
    for file in files:
        if id(file) not in replacements and (file._local_content or is_over_limit):
            contents.append(content := file._local_content or LocalContent(file.content or b""))
            replacements[id(file)] = file.model_copy(update={"content": None, "url": content.reference.urn})
            replacements[id(file)]._local_content = None
    return (deepcopy(value, replacements) if replacements else value), contents
