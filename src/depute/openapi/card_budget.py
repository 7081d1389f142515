"""Fits the schemas of all operations into the limits of one card.

Each schema on a card is self-contained, so a definition is repeated for every operation that needs it. A large
document therefore loses descriptions first, and then the most distant definitions of its largest results.
"""

from bisect import bisect_right
from functools import cache
from itertools import islice
from typing import NamedTuple

from pydantic_core import to_json

from depute.errors import DefinitionError
from depute.openapi.description import Operation
from depute.openapi.schemas import Fragment, SchemaConverter
from depute.protocol.base import Json
from depute.protocol.card_reader import MAX_CARD_BYTES, MAX_CARD_SKILLS, MAX_CARD_VALUES
from depute.protocol.compat.card_schemas import MAX_INLINED_VALUES, MAX_REFERENCES
from depute.protocol.files import FILE_FORMAT
from depute.protocol.schemas import measure_schema, transform_schema

_BUDGET_FRACTION = 0.97
"""The rest is for the agent's own fields, its interfaces and its signature."""
_SKILL_BYTES, _SKILL_VALUES = 780, 28
"""What a card needs for one skill besides its names, description, tags and schemas."""
_NAME_REPETITIONS = 10
"""Six media types contain the names of the agent and the skill, and four fields that of the skill."""
_MAX_OUTPUT_BYTES = 256 * 1024
_STUB_BYTES, _STUB_VALUES = 32, 3


class _Detail(NamedTuple):
    """The maximum lengths of descriptions, and the size below which no output schema is cut for their sake."""

    skill_length: int
    input_length: int
    output_length: int
    min_output_bytes: int


_DETAIL_LEVELS = (
    _Detail(2000, 2000, 500, _MAX_OUTPUT_BYTES),
    _Detail(2000, 2000, 0, 8192),
    _Detail(400, 200, 0, 4096),
    _Detail(200, 80, 0, 1024),
    _Detail(200, 0, 0, 0),
)


class _Size(NamedTuple):
    byte_count: int
    value_count: int


class OperationDraft(NamedTuple):
    """An operation whose schemas have not been joined with their definitions yet."""

    operation: Operation
    input: Fragment
    output: Fragment


class _SchemaAssembler:
    """Joins the fragments of one direction into self-contained schemas."""

    def __init__(self, converter: SchemaConverter) -> None:
        self._converter = converter
        self._render_fragment = cache(_render_fragment)
        self.list_sizes = cache(self._list_sizes)

    def _list_sizes(self, root: Fragment, description_length: int, max_bytes: int) -> list[_Size]:
        """Return the size of the schema with no fragment, with `root`, and with each further definition."""
        sizes = [_measure_schema(_build_stub(root.schema))]
        byte_count = value_count = reference_count = 0
        discovered_names: set[str] = set()
        definitions = self._converter.iter_definitions(root)
        fragment: Fragment | None = root
        while fragment and (reference_count := reference_count + len(fragment.references)) <= MAX_REFERENCES:
            new_names = set(fragment.references) - discovered_names
            discovered_names |= new_names
            size = self._render_fragment(fragment, description_length)[1]
            byte_count += size.byte_count + sum(len(name) + _STUB_BYTES for name in new_names)
            value_count += size.value_count + len(new_names) * _STUB_VALUES
            if byte_count > max_bytes:
                break
            sizes.append(_Size(byte_count, value_count))
            fragment = next(definitions, ("", None))[1]
        return sizes

    def build_schema(self, root: Fragment, description_length: int, fragment_count: int | None = None) -> Json:
        """Return `root` with its nearest definitions. Those beyond `fragment_count` keep only their type."""
        if fragment_count == 0:
            return _build_stub(root.schema)
        included = dict(islice(self._converter.iter_definitions(root), fragment_count and fragment_count - 1))
        definitions = {name: self._render_fragment(item, description_length)[0] for name, item in included.items()}
        for name in (name for fragment in (root, *included.values()) for name in fragment.references):
            if name not in definitions:
                definitions[name] = _build_stub(self._converter.get_definition(name).schema)
        schema = self._render_fragment(root, description_length)[0]
        return schema | {"$defs": definitions} if definitions else schema

    def build_bounded_schema(self, root: Fragment, description_length: int, fragment_count: int) -> Json:
        """As `build_schema`, with fewer definitions if a client that inlines them would reject the card."""
        schema = self.build_schema(root, description_length, fragment_count)
        while "$defs" in schema and measure_schema(schema).inlined_value_count > MAX_INLINED_VALUES:
            schema = self.build_schema(root, description_length, fragment_count := fragment_count // 2)
        return schema

    def is_complete(self, root: Fragment, schema: Json, description_length: int) -> bool:
        """Return whether `schema` has `root` and all its definitions."""
        return schema == self.build_schema(root, description_length)


def fit_schemas(drafts: list[OperationDraft], requests: SchemaConverter, responses: SchemaConverter) -> bool:
    """Set the schemas of each operation in `drafts`, and return whether a card's limits reduced their detail.

    Raises:
        DefinitionError: The input schemas alone do not fit in a card.
    """
    inputs, outputs = _SchemaAssembler(requests), _SchemaAssembler(responses)
    for detail in _DETAIL_LEVELS if len(drafts) <= MAX_CARD_SKILLS else ():
        input_sizes = [inputs.list_sizes(draft.input, detail.input_length, MAX_CARD_BYTES) for draft in drafts]
        fixed_sizes = [_measure_skill(draft.operation, detail) for draft in drafts] + [
            sizes[-1] for sizes in input_sizes
        ]
        if not _fits_in_card(fixed_sizes):
            continue
        output_sizes = [outputs.list_sizes(draft.output, detail.output_length, _MAX_OUTPUT_BYTES) for draft in drafts]
        if (output_counts := _allocate_outputs(fixed_sizes, output_sizes, detail.min_output_bytes)) is None:
            continue
        for (operation, input_root, output_root), sizes, count in zip(drafts, input_sizes, output_counts, strict=True):
            operation.description = _shorten_text(operation.description, detail.skill_length)
            operation.input_schema = inputs.build_bounded_schema(input_root, detail.input_length, len(sizes) - 1)
            if not inputs.is_complete(input_root, operation.input_schema, detail.input_length):
                operation.complete_input_schema = inputs.build_schema(input_root, 0)
            operation.output_schema = outputs.build_bounded_schema(output_root, detail.output_length, count)
        return detail is not _DETAIL_LEVELS[0]
    raise DefinitionError(
        f"The {len(drafts)} operations do not fit in one card of {MAX_CARD_SKILLS} skills, {MAX_CARD_BYTES} bytes and "
        f"{MAX_CARD_VALUES} values. Select some with `include` or `exclude`."
    )


def _allocate_outputs(fixed_sizes: list[_Size], output_sizes: list[list[_Size]], min_bytes: int) -> list[int] | None:
    """Return each output's number of fragments under the highest common size limit that fits, or None."""
    max_bytes = _MAX_OUTPUT_BYTES
    while max_bytes >= min_bytes:
        counts = [bisect_right(sizes, max_bytes, 1, key=lambda size: size.byte_count) - 1 for sizes in output_sizes]
        if _fits_in_card([*fixed_sizes, *(sizes[count] for sizes, count in zip(output_sizes, counts, strict=True))]):
            return counts
        max_bytes = max_bytes * 7 // 8 - 1
    return None


def _fits_in_card(sizes: list[_Size]) -> bool:
    byte_count, value_count = map(sum, zip(*sizes, strict=True))
    return bool(byte_count <= MAX_CARD_BYTES * _BUDGET_FRACTION and value_count <= MAX_CARD_VALUES * _BUDGET_FRACTION)


def _measure_skill(operation: Operation, detail: _Detail) -> _Size:
    """The agent's name is not known yet, so `_SKILL_BYTES` assumes the longest one."""
    text = to_json([_shorten_text(operation.description, detail.skill_length), operation.tags])
    name_bytes = _NAME_REPETITIONS * len(operation.name)
    return _Size(_SKILL_BYTES + name_bytes + len(text), _SKILL_VALUES + max(len(operation.tags), 1))


def _render_fragment(fragment: Fragment, description_length: int) -> tuple[Json, _Size]:
    def shorten_description(node: Json) -> Json:
        if (description := node.pop("description", None)) and description_length:
            node["description"] = _shorten_text(description, description_length)
        return node

    schema = transform_schema(fragment.schema, shorten_description)
    return schema, _measure_schema(schema)


def _measure_schema(schema: Json) -> _Size:
    """Count values as `check_json_limits` does: the commas and opening brackets outside strings."""
    encoded = to_json(schema)
    structure = b"".join(encoded.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')[::2])
    return _Size(len(encoded), sum(map(structure.count, (b",", b"{", b"["))))


def _build_stub(schema: Json) -> Json:
    if schema.get("format") == FILE_FORMAT:
        return schema
    return {"type": schema["type"]} if "type" in schema else {}


def _shorten_text(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else f"{text[: max_length - 3].rstrip()}..."
