"""`depute lint`. The tests on real cards read ../shared, and skip where it is absent."""

import json
import re
from decimal import Decimal
from typing import Annotated, Any, Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema_rs import Draft202012Validator
from pydantic import BaseModel, Field, create_model

from depute import Agent, Message, Runtime
from depute.lint import RULES, Finding, UnknownCode, lint
from depute.protocol.card_reader import UnusableCard, parse_card
from depute.protocol.delegation import DELEGATION_URI
from depute.protocol.tools import SCHEMAS_URI
from support.cli import run_cli
from support.paths import ROOT, SHARED_DIRECTORY
from support.servers import serve_network

VALID_DESCRIPTION = "Use to look up a parcel. Do not use for letters."
TEXT, INTEGER = {"type": "string"}, {"type": "integer"}
BREAKING_CODES = set(list(RULES)[list(RULES).index("agent-removed") :])
requires_shared_data = pytest.mark.skipif(not (SHARED_DIRECTORY / "data").is_dir(), reason="reads ../shared/data")


def create_input_schema(schema, **rules):
    return {"type": "object", "properties": {"x": {"description": "The value.", **schema}}, **rules}


def create_card(
    id="track", description=VALID_DESCRIPTION, schema=None, result=None, agent="post", fields=None, **metadata
):
    schemas = [
        {"mediaType": "in", "schema": schema or create_input_schema(TEXT)},
        {"mediaType": "out", "schema": result},
    ]
    modes = {"skillId": id, "canonicalInputMode": "in", "canonicalOutputMode": "out"}
    extensions = [
        {"uri": SCHEMAS_URI, "params": {"schemas": schemas, "skills": [modes]}},
        {"uri": DELEGATION_URI, "params": {"skills": [{"skillId": id, "effect": "pure", **metadata}]}},
    ]
    skill = {"id": id, "description": description, **(fields or {})}
    return {"name": agent, "skills": [skill], "capabilities": {"extensions": extensions}}


def create_card_for_function(function, **options):
    agent = Agent("post", "Carries things.")
    agent.skill(function, **{"name": "track", "description": VALID_DESCRIPTION, "effect": "pure"} | options)
    return agent.card()


def create_typed_card(argument=int, result=int, **options):
    def function(x): ...

    function.__annotations__ = {"x": argument, "return": result}
    return create_card_for_function(function, **options)


def get_codes(*cards, **options):
    return [finding.code for finding in lint(cards, **options)]


def get_breaking_changes(old, new):
    return [(finding.code, finding.field) for finding in lint([new], against=[old]) if finding.code in BREAKING_CODES]


@pytest.mark.parametrize(
    ("code", "options"),
    [
        ("bad-name", {"id": "track parcel"}),
        ("unstable-name", {"id": "skill_3"}),
        ("unstable-name", {"id": "f47ac10b-58cc-4372-a567-0e02b2c3d479"}),
        ("thin-description", {"id": "trackTheParcel", "description": "Track the parcel."}),
        ("no-when-to-use", {"description": "Looks up a parcel. Do not use for letters."}),
        ("no-when-not", {"description": "Useful for finding a parcel."}),
        ("invalid-schema", {"schema": create_input_schema({"type": "str"})}),
        ("invalid-schema", {"schema": create_input_schema({"$ref": "#/$defs/Missing"})}),
        ("invalid-schema", {"schema": create_input_schema(TEXT, required=["y"], additionalProperties=False)}),
        ("invalid-schema", {"result": {"$schema": "http://json-schema.org/draft-07/schema#", "items": [TEXT]}}),
        ("undescribed-parameter", {"schema": create_input_schema({"description": " "})}),
        *[("misleading-effect", {"id": id}) for id in ("delete_history", "sendMail", "todo_delete", "pay")],
        ("long-name", {"id": "track" * 12}),
        ("root-not-object", {"schema": {"anyOf": [create_input_schema(TEXT), create_input_schema(INTEGER)]}}),
        ("root-not-object", {"schema": {"type": "string", "description": "A code."}}),
        ("argument-name", {"schema": {"properties": {"filter[id]": {"description": "An id."}}}}),
        ("recursive-schema", {"schema": create_input_schema({"$ref": "#"})}),
        ("unportable-pattern", {"schema": create_input_schema({"pattern": "^(?!x)"})}),
        ("unportable-pattern", {"schema": create_input_schema({"pattern": r"^\p{L}$"})}),
        ("large-schema", {"schema": create_input_schema({"enum": list(range(1001))})}),
    ],
)
def test_one_problem_gives_one_finding(code, options):
    [finding] = lint([create_card(**options)])
    assert (finding.code, finding.agent, finding.skill) == (code, "post", options.get("id", "track"))
    assert Finding.model_validate_json(finding.to_json()) == finding


@pytest.mark.parametrize(
    "options",
    [
        *[
            {"id": id}
            for id in ("add_days", "remove_duplicates", "refund_policy", "book_search", "can_delete", "sha256")
        ],
        {"id": "delete_user", "effect": "consequential"},
        {"description": "荷物の現在地を調べます。"},
        {"description": "Finds a parcel. Call this when a code is known; for letters use post.letter instead."},
        {"schema": {"properties": {"pattern": {"anyOf": [{"description": "A glob."}, {"type": "null"}]}}}},
    ],
)
def test_a_valid_skill_has_no_findings(options):
    assert get_codes(create_card(**options)) == []


def test_card_level_findings_are_reported_once():
    skills = [
        {"id": "track", "description": VALID_DESCRIPTION},
        {"id": "track", "description": "Use to weigh. Not for fees."},
    ]
    reported = [(finding.code, finding.skill) for finding in lint([{"name": "post", "skills": skills}])]
    assert reported == [("no-effect", None), ("no-schema", None), ("unstable-name", "track-2")]
    assert get_codes(create_card(), create_card()) == ["duplicate-agent"]


def test_an_effect_must_be_declared_but_a_handler_needs_no_schema():
    agent = Agent("post", "Carries things.")

    @agent.on_message(description=VALID_DESCRIPTION)
    def chat(message: Message) -> str: ...

    assert get_codes(agent.card()) == get_codes(agent.card().to_dict()) == ["no-effect"]


async def delegate_to(name, runtime):
    return await runtime.delegate(name)


async def ask_model(model):
    return await model.ask("Well?")


async def ask_for_input(run: Runtime):
    return await run.ask_caller("Which?")


def delegate_in_comprehension(run: Runtime):
    return [run.sync(run.delegate(name)) for name in ("a.b", "a.c")]


async def delegate_through_helper(run: Runtime):
    return await delegate_to("a.b", run)


async def report_without_waiting(run: Runtime):
    """Never calls run.delegate."""
    run.write(run.config.delegate)
    return await ask_model(run.config)


@pytest.mark.parametrize(
    "function", [ask_for_input, delegate_in_comprehension, delegate_through_helper, report_without_waiting]
)
def test_a_skill_that_waits_must_be_replayable(function):
    expected = [] if function is report_without_waiting else ["not-durable"]
    assert get_codes(create_card_for_function(function, effect="consequential").to_dict()) == expected
    assert get_codes(create_card_for_function(function, effect="idempotent")) == []


def test_confusable_skills_and_misrouted_examples_are_reported():
    similar_card = create_card("trace", "Use to look up any parcel. Do not use for freight.", agent="courier")
    [finding] = lint([create_card(), similar_card])
    assert finding.code == "confusable"
    assert {finding.subject, finding.message.split()[-1].rstrip(".")} == {"post.track", "courier.trace"}
    assert get_codes(create_card(), create_card(agent="courier")) == []
    assert (
        get_codes(
            create_card(), create_card("letter", "Use to look up a letter. Do not use for parcels.", agent="mail")
        )
        == []
    )
    misrouted_card = create_card(
        "weigh", "Use to weigh goods. Not for fees.", agent="scales", fields={"examples": ["track parcel"]}
    )
    assert get_codes(create_card(description="Use to track a parcel. Not for fees."), misrouted_card) == [
        "misrouted-example"
    ]


def test_findings_can_be_ignored_by_code_agent_and_skill():
    cards = create_card("delete_all"), create_card("send", "Use to mail a letter. Not for parcels.", agent="mail")
    for entry, expected_count in (
        ("misleading-effect", 0),
        ("misleading-effect:mail", 1),
        ("misleading-effect:*.delete_*", 1),
    ):
        assert len(lint(cards, ignore=[entry])) == expected_count
    with pytest.raises(UnknownCode, match="Did you mean misleading-effect"):
        lint(cards, ignore=["misleading-efect"])


def create_thing_model(**fields):
    return create_model("Thing", **fields)


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int


class Dog(BaseModel):
    kind: Literal["dog"]


class Tree(BaseModel):
    size: float
    below: list[Tree]


class IntegerTree(BaseModel):
    size: int
    below: list[IntegerTree]


def constrain_type(base_type, **bounds):
    return Annotated[base_type, Field(**bounds)]


@pytest.mark.parametrize(
    ("wide", "narrow", "path"),
    [
        (float, int, ""),
        (Any, str, ""),
        (str | None, str, ""),
        (str, Literal["a"], ""),
        (bool, Literal[True], ""),
        (Literal["a", "b", "c"], Literal["b", "a"], ""),
        (constrain_type(float, ge=0), constrain_type(float, gt=0), ""),
        (constrain_type(int, multiple_of=2), constrain_type(int, multiple_of=4), ""),
        (Literal[1, 2, 3], constrain_type(int, ge=1, le=2), ""),
        (str, constrain_type(str, pattern="^a"), ""),
        (list[int], set[int], ""),
        (list[int], constrain_type(list[int], min_length=1), ""),
        (tuple[int, float], tuple[int, int], "[1]"),
        (dict[str, float], dict[str, int], ".*"),
        (dict[Literal["a", "b"], int], dict[Literal["a"], int], ".(key)"),
        (
            list[create_thing_model(a=create_thing_model(b=str) | None)],
            list[create_thing_model(a=create_thing_model(b=constrain_type(str, max_length=3)) | None)],
            "[].a.b",
        ),
        (Cat | Dog, Cat, ".kind"),
        (Tree, IntegerTree, ".size"),
    ],
)
def test_arguments_may_widen_and_results_narrow_but_not_the_reverse(wide, narrow, path):
    assert ("input-narrowed", f"x{path}") in get_breaking_changes(create_typed_card(wide), create_typed_card(narrow))
    assert ("result-widened", path.lstrip(".") or None) in get_breaking_changes(
        create_typed_card(result=narrow), create_typed_card(result=wide)
    )
    assert get_breaking_changes(create_typed_card(narrow, result=wide), create_typed_card(wide, result=narrow)) == []


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (create_card(), create_card(agent="mail"), [("agent-removed", None)]),
        (create_card(), create_card("trace"), [("skill-removed", None)]),
        (
            create_typed_card(create_thing_model(a=int, b=int)),
            create_typed_card(create_thing_model(a=int)),
            [("field-removed", "x.b")],
        ),
        (
            create_typed_card(create_thing_model(a=int)),
            create_typed_card(create_thing_model(a=int, b=int)),
            [("field-required", "x.b")],
        ),
        (
            create_typed_card(create_thing_model(a=(int, 0))),
            create_typed_card(create_thing_model(a=int)),
            [("field-required", "x.a")],
        ),
        (
            create_typed_card(result=create_thing_model(a=int, b=int)),
            create_typed_card(result=create_thing_model(a=int)),
            [("field-removed", "b")],
        ),
        (
            create_card(result=create_input_schema(TEXT, required=["x"])),
            create_card(result=create_input_schema(TEXT)),
            [("result-widened", "x")],
        ),
        (create_typed_card(), create_typed_card(result=None), [("result-removed", None)]),
        (create_card(result=INTEGER), create_card(result=INTEGER, streams=True), [("result-widened", None)]),
        (
            create_typed_card(constrain_type(str, pattern="^a")),
            create_typed_card(constrain_type(str, pattern="^b")),
            [("rule-changed", "x")],
        ),
        (create_typed_card(), create_typed_card(effect="idempotent"), [("effect-added", None), ("gate-added", None)]),
        (
            create_typed_card(effect="idempotent", approval=lambda x: x),
            create_typed_card(effect="idempotent"),
            [("gate-added", None)],
        ),
        (create_typed_card(scopes=["a"]), create_typed_card(scopes=["a", "b"]), [("scope-added", None)]),
        (create_card(), create_card() | {"security": [{"key": []}]}, [("scope-added", None)]),
        # The remaining changes are compatible.
        (
            create_typed_card(create_thing_model(a=int)),
            create_typed_card(create_thing_model(b=(int, 0), a=(int, Field(1, description="New.")))),
            [],
        ),
        (create_card(), create_card(schema={"type": "object", "properties": {"x": TEXT, "y": INTEGER}}), []),
        (create_typed_card(create_thing_model(a=int)), create_typed_card(dict[str, int]), []),
        (create_typed_card(constrain_type(int, gt=0)), create_typed_card(constrain_type(int, ge=1)), []),
        (
            create_typed_card(result=create_thing_model(a=int)),
            create_typed_card(result=create_thing_model(a=(int, 0), b=str)),
            [],
        ),
        (create_typed_card(result=None), create_typed_card(), []),
        (create_typed_card(int), create_typed_card(Decimal), []),
        (create_card(result=TEXT), create_card(result=TEXT, streams=True), []),
        (
            create_card(schema=create_input_schema({"type": ["string", "null"]})),
            create_card(schema=create_input_schema({"oneOf": [{"const": None}, TEXT]})),
            [],
        ),
        (create_typed_card(effect="idempotent", scopes=["a", "b"]), create_typed_card(scopes=["b"]), []),
        (
            create_card() | {"security": [{"key": []}]},
            create_card() | {"security": [{"oauth": ["a"]}, {"key": []}]},
            [],
        ),
    ],
)
def test_breaking_changes_are_reported_and_compatible_changes_are_not(old, new, expected):
    assert get_breaking_changes(old, new) == expected


@pytest.mark.parametrize("name", ["title", "description", "pattern", "default"])
def test_a_field_may_have_the_name_of_a_keyword(name):
    for keyword, old, new in (
        ("dependentRequired", ["a"], ["a", "b"]),
        ("dependentSchemas", {"required": ["a"]}, {"required": ["a", "b"]}),
    ):
        before, after = (
            create_card(schema=create_input_schema(TEXT, **{keyword: {name: value}})) for value in (old, new)
        )
        assert get_breaking_changes(before, after) == [("rule-changed", None)]


def test_a_card_is_compatible_with_its_serialized_copy():
    original = create_typed_card(args_schema=create_input_schema({"pattern": "^(?!x)"}, required=["x"]))
    assert get_breaking_changes(original.to_dict(), original) == []


def test_exponential_and_cyclic_schemas_are_reported_as_rule_changed():
    unions = {"allOf": [{"anyOf": [{"minimum": n}, {"maximum": -n}]} for n in range(40)]}
    loop = create_input_schema({"$ref": "#/$defs/a"}) | {"$defs": {"a": {"anyOf": [{"$ref": "#/$defs/a"}, TEXT]}}}
    for schema in create_input_schema(unions), loop:
        assert get_breaking_changes(create_card(schema=schema), create_card(schema=create_input_schema(INTEGER))) == [
            ("rule-changed", None)
        ]


SMALL_INTEGERS = st.integers(0, 3)
VALUES = [None, True, -1, 0, 1, 1.5, 2, 3, 4, "", "a", "abcd", [], [1], [1, 1], ["a"], [None, 1.5], {}, {"k": 1}]
SCHEMA_STRATEGY = st.recursive(
    st.fixed_dictionaries(
        {},
        optional={
            "type": st.sampled_from(["string", "integer", "number", "array", "object", ["null", "boolean"]]),
            "enum": st.lists(st.sampled_from(VALUES), min_size=1, max_size=3),
            **dict.fromkeys(["minimum", "exclusiveMaximum", "maxLength", "minItems"], SMALL_INTEGERS),
        },
    ),
    lambda inner: (
        st.dictionaries(st.sampled_from(["items", "additionalProperties", "not"]), inner, max_size=1)
        | st.dictionaries(st.sampled_from(["anyOf", "allOf"]), st.lists(inner, min_size=1, max_size=2), min_size=1)
    ),
    max_leaves=3,
)


@given(SCHEMA_STRATEGY, SCHEMA_STRATEGY)
def test_every_narrowing_is_reported_and_a_wider_union_is_compatible(old, new):
    before = create_card(schema=create_input_schema(old))
    if any(
        Draft202012Validator(old).is_valid(value) and not Draft202012Validator(new).is_valid(value) for value in VALUES
    ):
        assert get_breaking_changes(before, create_card(schema=create_input_schema(new)))
    assert get_breaking_changes(before, create_card(schema=create_input_schema({"anyOf": [new, old]}))) == []


@requires_shared_data
def test_published_cards_have_no_errors_and_are_compatible_with_themselves():
    checked_count = 0
    for path in (SHARED_DIRECTORY / "data/cards").glob("*.json"):
        try:
            published = parse_card(json.loads(path.read_bytes()))
        except UnusableCard:
            continue
        assert [finding for finding in lint([published], against=[published]) if finding.severity == "error"] == []
        checked_count += 1
    assert checked_count > 50


@requires_shared_data
def test_real_skills_give_few_heuristic_findings_and_rewording_is_compatible():
    rows = [
        json.loads(line) for line in (SHARED_DIRECTORY / "data/routing/bfcl/skills.jsonl").read_bytes().splitlines()
    ]

    def create_cards(**annotations):
        return [
            create_card(row["name"], row["description"], row["input_schema"] | annotations, agent=f"a{n}")
            for n, row in enumerate(rows)
        ]

    reported = get_codes(*create_cards(), against=create_cards(description="Old."))
    assert reported.count("too-many-tools") == 2
    assert 0 < reported.count("confusable") < len(rows) / 10
    assert 0 < reported.count("misleading-effect") < len(rows) / 20
    assert not BREAKING_CODES.intersection(reported)


def test_the_docs_list_every_code_with_its_severity():
    listed = re.findall(r"^\| `([a-z-]+)` \| (error|warning|note) \|", (ROOT / "docs/guides/lint.md").read_text(), re.M)
    assert dict(listed) == {code: severity for code, (severity, _) in RULES.items()}


def test_the_example_agents_and_the_starter_project_pass(tmp_path):
    assert run_cli("init", tmp_path, cwd=tmp_path).returncode == 0
    for arguments in [], [ROOT / "agents", "--against", ROOT / "agent_cards"]:
        completed = run_cli("lint", *arguments, "--fail-on", "note", cwd=tmp_path, in_process=False)
        assert (completed.returncode, completed.stdout) == (0, ""), completed.stderr


def test_the_cli_lints_a_card_file(tmp_path):
    (tmp_path / "card.json").write_text(json.dumps(create_card("[b]\x1b[2J")), encoding="utf-16")
    completed = run_cli("lint", "card.json", cwd=tmp_path, status=1)
    assert (completed.returncode, completed.stderr) == (1, "1 skill: 1 warning.\n")
    assert completed.stdout.startswith("post.[b]\\u001b[2J\n  warning bad-name: ")
    for status, *arguments in (0, "--fail-on=error"), (0, "--ignore=no-effect,bad-name"), (2, "--ignore=x"), (2, "no"):
        assert run_cli("lint", "card.json", *arguments, cwd=tmp_path, status=None).returncode == status


def test_the_cli_compares_against_old_files_and_a_running_broker(tmp_path):
    source = f"""from depute import Agent
print("Loading")
agent = Agent("post", "Carries things.")
agent.skill(lambda: 1, name="NAME", description={VALID_DESCRIPTION!r}, effect="pure")
"""
    (tmp_path / "post.py").write_text(source.replace("NAME", "trace"))
    agents = [Agent("post", "Carries things."), Agent("mail", "Mails.")]
    for agent, name in zip(agents, ("track", "send"), strict=True):
        agent.skill(lambda: 1, name=name, description=f"Use to {name} {agent.name}. Not for fees.", effect="pure")

    def run_lint(*arguments):
        completed = run_cli("lint", *arguments, "--json", cwd=tmp_path, status=None, in_process=False)
        assert completed.returncode == 1, completed.stderr
        return [(finding["code"], finding["agent"], finding.get("skill")) for finding in json.loads(completed.stdout)]

    removed_skill = ("skill-removed", "post", "track")
    (tmp_path / "old").mkdir()
    (tmp_path / "old/post.py").write_text(source.replace("NAME", "track"))
    assert run_lint("post.py", "--against", "old") == [removed_skill]
    with serve_network(agents, tmp_path / "elsewhere") as broker:
        assert run_lint(broker.url) == run_lint(f"{broker.url}/agents/mail") == [("misleading-effect", "mail", "send")]
        assert run_lint("post.py", "--against", broker.url) == [removed_skill]
        assert run_lint(".", "--against", broker.url) == [("agent-removed", "mail", None), removed_skill]
