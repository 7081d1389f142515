"""The methods and classes of one agent's client, with their Python names."""

from collections.abc import Sequence
from dataclasses import dataclass

from depute.codegen.base import TypedModel
from depute.codegen.definitions import FILE, Definition, Property, find_duplicates
from depute.codegen.names import assign_names, make_unique, to_class_name
from depute.codegen.schema_reader import SchemaReader
from depute.protocol.base import Json
from depute.protocol.tools import Tool, is_plain_text

_RESERVED_FIELD_NAMES = frozenset({*dir(TypedModel), *dir(type(TypedModel)), "Config", "self"})


@dataclass(frozen=True, slots=True)
class Method:
    """The method for one skill."""

    name: str
    tool: Tool
    parameters: dict[str, Property]
    """The arguments, by parameter name."""
    result_type: Json
    extra_type: Json | None = None
    """The type of `**kwargs`, if the skill takes arguments that its schema does not list."""
    takes_single_value: bool = False
    """The input schema is not one object, so the only parameter is sent as the whole input."""

    @property
    def extra_name(self) -> str:
        """The name of `**kwargs`."""
        return make_unique("arguments", self.parameters)


class AgentInterface:
    """Reads the schemas of `tools`, the skills of the agent `agent_name`."""

    def __init__(self, agent_name: str, tools: Sequence[Tool]) -> None:
        self._skills_by_definition: dict[Definition, str] = {}
        method_names = assign_names((tool.skill for tool in tools), {"with_options"})
        self.methods = [self._read_method(method_names[tool.skill], tool) for tool in tools]
        self._originals = find_duplicates(self._skills_by_definition)
        self.fields = {
            definition: _name_properties(definition.properties, _RESERVED_FIELD_NAMES)
            for definition, original in self._originals.items()
            if definition is original and definition is not FILE
        }
        """Each distinct definition, and its fields by name."""
        stem = to_class_name(agent_name)
        self.client_names = [f"{stem}Client", f"Sync{stem}Client", f"{stem}Starter", f"Sync{stem}Starter"]
        self.used_names = {"SKILL_DIGESTS", *self.client_names, *method_names.values()}
        """Every name that the module binds in any scope, apart from its imports."""
        self.used_names.update(name for method in self.methods for name in (*method.parameters, method.extra_name))
        self.used_names.update(name for fields in self.fields.values() for name in fields)
        self._class_names = {definition: self._allocate_class_name(definition) for definition in self.fields}

    def get_original(self, definition: Definition) -> Definition:
        """Return the key of `fields` that `definition` equals."""
        return self._originals[definition]

    def get_class_name(self, definition: Definition) -> str:
        """Return the name of the model or alias `definition`."""
        return self._class_names[self._originals[definition]]

    def _allocate_class_name(self, definition: Definition) -> str:
        name = to_class_name(definition.title)
        if name in self.used_names and not name.startswith(to_class_name(self._skills_by_definition[definition])):
            name = to_class_name(f"{self._skills_by_definition[definition]} {definition.title}")
        self.used_names.add(name := make_unique(name, self.used_names, separator=""))
        return name

    def _read_method(self, name: str, tool: Tool) -> Method:
        input_reader = SchemaReader(tool.input_schema, is_input=True)
        output_reader = SchemaReader(tool.output_schema or {}, is_input=False)
        result_type = output_reader.read_type(tool.output_schema, f"{name} {'chunk' if tool.streams else 'result'}")
        if tool.streams and tool.output_schema is not None:
            result_type = result_type if is_plain_text(tool.output_schema) else {"type": "array", "items": result_type}
        if arguments := input_reader.read_arguments(name):
            method = Method(name, tool, _name_properties(arguments[0], frozenset({"self"})), result_type, arguments[1])
        else:
            value_type = input_reader.read_type(tool.input_schema, f"{name} arguments")
            parameters = {"value": Property("value", value_type, is_required=True)}
            method = Method(name, tool, parameters, result_type, takes_single_value=True)
        for reader in (output_reader, input_reader):
            self._skills_by_definition |= dict.fromkeys(reader.complete_definitions(), name)
        return method


def _name_properties(properties: list[Property], reserved_names: frozenset[str]) -> dict[str, Property]:
    names = assign_names((member.key for member in properties), reserved_names)
    return {names[member.key]: member for member in properties}
