"""Translates types to Python annotations with datamodel-code-generator.

The library never receives a card's text: every definition and list of literals is a numbered placeholder, which is
replaced in its output. Types that differ only in these are translated once, since each costs about a millisecond.
"""

import ast
import json
import re
from collections.abc import Callable, Iterable
from typing import Any

from depute.codegen.definitions import Definition
from depute.codegen.source import format_literal
from depute.errors import SetupError
from depute.protocol.base import Json

_TOKEN = re.compile(r"'literals(\d+)'|Definition(\d+)|\w+")


class AnnotationWriter:
    """Writes the annotations of `types`.

    Args:
        types: Every type that will be passed to `format_type`.
        get_definition_name: Returns the name of a model or alias in the generated module.
        import_name: Returns the name by which the module refers to a standard name such as `Decimal` or `list`.

    Raises:
        SetupError: The `codegen` extra is not installed.
    """

    def __init__(
        self, types: Iterable[Json], get_definition_name: Callable[[Definition], str], import_name: Callable[[str], str]
    ) -> None:
        self._get_definition_name, self._import_name = get_definition_name, import_name
        self._templates = _translate_shapes(list(dict.fromkeys(_extract_shape(schema)[0] for schema in types)))

    def format_type(self, schema: Json) -> str:
        """Return the annotation of `schema`."""
        shape, operands = _extract_shape(schema)

        def replace_token(token: re.Match[str]) -> str:
            if token[1]:
                return ", ".join(dict.fromkeys(map(format_literal, operands[int(token[1])])))
            if token[2]:
                return self._get_definition_name(operands[int(token[2])])
            return token[0] if token[0] == "None" else self._import_name(token[0])

        return _TOKEN.sub(replace_token, self._templates[shape])


def _extract_shape(schema: Json) -> tuple[str, list[Any]]:
    """Return `schema` as JSON with placeholders, and the definitions and lists of literals that they stand for."""
    operands: list[Any] = []

    def replace_operands(node: Any) -> Any:
        match node:
            case {"enum": literals}:
                operands.append(literals)
                return {"enum": [f"literals{len(operands) - 1}"]}
            case {"$ref": definition}:
                operands.append(definition)
                return {"$ref": f"#/$defs/Definition{len(operands) - 1}"}
            case dict():
                result = {keyword: replace_operands(value) for keyword, value in node.items()}
                if items := node.get("prefixItems"):
                    result |= {"minItems": len(items), "maxItems": len(items)}
                if format_name := node.get("propertyNames", {}).get("format"):
                    # The library ignores the format of an inline key schema.
                    result["propertyNames"] = {"$ref": f"#/$defs/Key-{format_name}"}
                return result
        return list(map(replace_operands, node)) if isinstance(node, list) else node

    return json.dumps(replace_operands(schema)), operands


def _translate_shapes(shapes: list[str]) -> dict[str, str]:
    definitions: Json = {}
    for name, format_name in re.findall(r'"#/\$defs/(Definition\d+|Key-([\w-]+))"', "".join(shapes)):
        placeholder_model = {"type": "object", "properties": {"value": {}}}
        definitions[name] = {"type": "string", "format": format_name} if format_name else placeholder_model
    fields = {f"field{index}": json.loads(shape) for index, shape in enumerate(shapes)}
    module = _generate_models({"type": "object", "properties": fields, "required": list(fields), "$defs": definitions})
    inliner = _AliasInliner({node.name.id: node.value for node in module.body if isinstance(node, ast.TypeAlias)})
    annotations = {
        ast.unparse(node.target): ast.unparse(inliner.visit(node.annotation))
        for node in ast.walk(module)
        if isinstance(node, ast.AnnAssign)
    }
    return {shape: annotations[name] for shape, name in zip(shapes, fields, strict=True)}


def _generate_models(document: Json) -> ast.Module:
    try:
        from datamodel_code_generator import DatetimeClassType, InputFileType, LiteralType, PythonVersion, generate
    except ImportError as error:
        raise SetupError(f"Generating clients requires an extra: pip install 'depute[codegen]'. ({error})") from None
    source = generate(
        document,
        input_file_type=InputFileType.JsonSchema,
        target_python_version=PythonVersion.PY_314,
        enum_field_as_literal=LiteralType.All,
        output_datetime_class=DatetimeClassType.Datetime,
        use_tuple_for_fixed_items=True,
        use_type_alias=True,
        field_constraints=True,
        strict_nullable=True,
        untrusted_input=True,
        allow_remote_refs=False,
        formatters=[],
    )
    return ast.parse(str(source))


class _AliasInliner(ast.NodeTransformer):
    """Removes the aliases and `Annotated` constraints that the library adds for some nested types."""

    def __init__(self, aliases: dict[str, ast.expr]) -> None:
        self._aliases = aliases

    def visit_Name(self, node: ast.Name) -> Any:
        return self.visit(self._aliases[node.id]) if node.id in self._aliases else node

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        match node:
            case ast.Subscript(ast.Name("Annotated"), ast.Tuple([annotation, *_])):
                return self.visit(annotation)
        return self.generic_visit(node)
