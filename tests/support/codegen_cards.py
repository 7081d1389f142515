"""Card documents whose names, texts and schemas are awkward for a code generator."""

STRING, INTEGER, DATE = {"type": "string"}, {"type": "integer"}, {"type": "string", "format": "date"}

AWKWARD_NAMES = [
    *("class", "class_", "None", "self", "cls", "match", "type", "__init__", "_id", "id", "1st", "", " ", "-"),
    *("a-b", "a_b", "a.b", "a b", "größe", "住所", "\ufb01le", "file", "😀", "with_options", "_send", "arguments"),
    *("str", "int", "list", "dict", "date", "Any", "Literal", "Field", "OMITTED", "Omitted", "Handle", "is_none"),
    *("json", "copy", "schema", "model_dump", "model_config", "model_name", "Config", "register", "mro", "Coroutine"),
]

CODE_TEXTS = [
    '"""\nraise SystemExit(1)\n"""',
    "'''\nraise SystemExit(2)\n'''",
    '"); raise SystemExit(3) #',
    'ends with a quote"',
    'ends with quotes""""',
    "ends with a backslash\\",
    "{{ 7 * 7 }} {__import__('os')} \\N{oops} \\x",
    "line\rraise SystemExit(4)\u2028\x00\x0c\u202e",
    "# coding: utf-7\n# mypy: ignore-errors",
    ">>> raise SystemExit(5)",
    "Definition0 'literals0'",
]

EXTENSION_KEYWORDS = {
    "customTypePath": "injected.Type",
    "customBasePath": "injected.Base",
    "x-python-type": "injected.Type",
    "x-python-import": {"module": "injected", "name": "Type"},
    "x-enum-varnames": ["injected"],
    "x-is-classvar": True,
    "default_factory": "injected",
}


def build_object(properties, required=(), **keywords):
    return {"type": "object", "properties": properties, "required": list(required), **keywords}


def build_document(name, schemas, description=""):
    """Return a card with one skill for each entry of `schemas`, which is both its input and its output schema."""
    skills = [
        {"id": skill_id, "description": description, "inputSchema": schema, "outputSchema": schema}
        for skill_id, schema in schemas.items()
    ]
    return {"name": name, "description": description, "defaultInputModes": ["application/json"], "skills": skills}


def build_names_document():
    properties = dict.fromkeys(AWKWARD_NAMES, STRING) | {
        "typed": {"type": "array", "items": build_object({"date": DATE, "int": INTEGER}, title="Decimal")},
        "Address": build_object({"size": {"enum": ["small"]}}, title="Address"),
        "titled": build_object({"value": {"type": "object"}}, title="SyncClient"),
        "keyword": build_object({"value": INTEGER}, title="None"),
    }
    schemas = dict.fromkeys(filter(str.strip, AWKWARD_NAMES), build_object({"day": DATE}))
    return build_document("sync", schemas | {"echo": build_object(properties, title="Echo")})


def build_text_document(text):
    field = {"description": text, "title": text, "default": text, "pattern": text, "format": text} | EXTENSION_KEYWORDS
    properties = {
        text: STRING | field,
        "choice": {"enum": [text, "other"]} | field,
        "nested": build_object({"constant": {"const": text}}, description=text, title=text, **EXTENSION_KEYWORDS),
        "mapping": {"type": "object", "default": {text: [text]}},
        "named": {"$ref": "#/$defs/Named"},
    }
    schema = build_object(properties, **{"$defs": {"Named": {"enum": [text]} | field}})
    return build_document(text, {"echo": schema | {"title": "Echo"}, text: schema}, description=text)


SCHEMA_CASES = {
    "all_of": (
        {"allOf": [{"$ref": "#/$defs/Base"}, build_object({"day": DATE}, ["day"])]},
        {"id": 1, "day": "2027-01-09"},
    ),
    "alias_cycle": ({"$ref": "#/$defs/Cycle"}, 1),
    "recursive_alias": ({"$ref": "#/$defs/Tree"}, ["2027-01-09", [["2027-01-10"]]]),
    "inherited_union": ({"$ref": "#/$defs/Pet"}, {"name": "Tom", "lives": 9}),
    "root_reference": ({"type": "array", "items": {"$ref": "#"}}, [{}]),
    "missing_reference": ({"$ref": "#/$defs/Missing"}, {"a": None}),
    "type_list": ({"type": ["integer", "string", "null"]}, "1"),
    "nullable": ({"type": "string", "nullable": True}, None),
    "unknown_type": ({"type": "dict"}, [1]),
    "malformed": ({"type": [{}], "properties": [], "required": True, "enum": 1, "anyOf": {}, "items": 2}, 1),
    "float_enum": ({"type": "number", "enum": [0.5, 1.5]}, 1.5),
    "long_integer_enum": ({"type": "integer", "enum": [10**30]}, 10**30),
    "mixed_enum": ({"enum": [1, True, "1", -1, None]}, True),
    "tuple_in_union": (
        {"anyOf": [{"type": "array", "prefixItems": [DATE], "minItems": 1, "maxItems": 1}, INTEGER]},
        ["2027-01-09"],
    ),
    "open_tuple": ({"type": "array", "prefixItems": [INTEGER], "items": STRING}, [1, "a"]),
    "wrong_default": ({"type": "integer", "default": "none"}, 3),
    "wrong_date_default": (DATE | {"default": "today"}, "2027-01-09"),
    "list_default": ({"type": "array", "items": DATE, "default": ["2027-01-01"]}, []),
    "optional_union": ({"anyOf": [build_object({"a": INTEGER}), build_object({"b": DATE})]}, {"b": "2027-01-09"}),
}
"""A schema and a valid value for each case."""


def build_schemas_document():
    definitions = {
        "Base": build_object({"id": INTEGER, "parent": {"$ref": "#/$defs/Base", "default": {"id": 0}}}, ["id"]),
        "Cycle": {"anyOf": [{"$ref": "#/$defs/Cycle"}, INTEGER]},
        "Tree": {"anyOf": [DATE, {"type": "array", "items": {"$ref": "#/$defs/Tree"}}]},
        "Pet": build_object({"name": STRING}, oneOf=[{"$ref": "#/$defs/Cat"}]),
        "Cat": {"allOf": [{"$ref": "#/$defs/Pet"}, build_object({"lives": INTEGER})]},
    }
    properties = {name: schema for name, (schema, _) in SCHEMA_CASES.items()}
    schemas = {
        "echo": build_object(properties, title="Echo", **{"$defs": definitions}),
        "open": build_object({"self": STRING}, additionalProperties=INTEGER),
        "no_result": {"type": "null"},
        "free_form": {"type": "object"},
        "no_arguments": build_object({}),
        "either": {"oneOf": [build_object({"a": INTEGER}, title="A"), build_object({"b": DATE}, title="B")]},
    }
    return build_document("shapes", schemas)
