"""The seed corpus, and a structure-aware JSON mutator."""

import json
import random
from collections.abc import Iterator
from typing import Any

from depute.protocol.base import Json
from depute.protocol.compat import v03
from depute.protocol.delegation import DELEGATION_URI
from fuzz.target import agent

TASK_ID_PLACEHOLDER = "OPEN_TASK"
"""Replaced by the id of a waiting task before an input is sent."""

_PUSH_CONFIG = {"url": "http://hook.invalid/a", "id": "h", "token": "t", "authentication": {"scheme": "Bearer"}}
_ITEM = {"name": "tea", "price": "1.50", "day": "2025-01-31", "children": [{"name": "bag", "price": 1}]}
_EDGE_CASE_VALUES: list[object] = [
    None,
    True,
    0,
    -1,
    2**63,
    10**400,
    1e308,
    0.5,
    "",
    " ",
    "\0",
    "é\u2028",
    "9" * 5000,
    "#",
    "[",
    "http://[",
    [],
    {},
]
_EDGE_CASE_VALUES += [
    "0001-01-01T00:00:00+23:59",
    "9999-12-31T23:59:59-23:59",
    "1e999999",
    "NaN",
    "\ud800",
    [[]],
    [None],
    {"": {}},
]


def _build_send_params(skill: str | None, *parts: Json, configuration: Json | None = None, **fields: Any) -> Json:
    call_options = {"context": {"a": 1}, "deadline": 60, "onlyPure": False}
    message = {"messageId": "m", "role": "ROLE_USER", "parts": list(parts), "contextId": "c", **fields}
    message["metadata"] = {"skillId": skill, DELEGATION_URI: call_options}
    return {"message": message, "configuration": configuration or {"historyLength": 2, "acceptedOutputModes": ["*/*"]}}


_CALLS: list[tuple[str, Json]] = [
    ("SendMessage", _build_send_params("add", {"data": {"a": 1, "b": 2.5}, "mediaType": "application/json"})),
    (
        "SendMessage",
        _build_send_params(None, {"text": '{"a": 1}'}, configuration={"taskPushNotificationConfig": _PUSH_CONFIG}),
    ),
    ("SendMessage", _build_send_params("order", {"data": {"items": [_ITEM], "size": 3}})),
    ("SendMessage", _build_send_params("ask_length", {"raw": "aGk=", "filename": "a.txt"})),
    ("SendMessage", _build_send_params("ask_length", {"url": "http://file.invalid/a"})),
    ("SendMessage", _build_send_params(None, {"text": "add"}, taskId=TASK_ID_PLACEHOLDER, contextId=None)),
    ("SendStreamingMessage", _build_send_params("echo", {"data": {"value": [1]}})),
    ("GetTask", {"id": TASK_ID_PLACEHOLDER, "historyLength": 1}),
    ("ListTasks", {"pageSize": 2, "pageToken": "a", "contextId": "c", "status": "TASK_STATE_COMPLETED"}),
    ("ListTasks", {"pageSize": 2, "statusTimestampAfter": "2025-01-01T00:00:00Z", "includeArtifacts": True}),
    ("CancelTask", {"id": "none", "metadata": {DELEGATION_URI: {"key": "k"}}}),
    ("SubscribeToTask", {"id": TASK_ID_PLACEHOLDER}),
    ("CreateTaskPushNotificationConfig", {"taskId": TASK_ID_PLACEHOLDER, **_PUSH_CONFIG}),
    ("GetTaskPushNotificationConfig", {"taskId": TASK_ID_PLACEHOLDER, "id": "h"}),
    ("ListTaskPushNotificationConfigs", {"taskId": TASK_ID_PLACEHOLDER, "pageSize": 1, "pageToken": "h"}),
    ("DeleteTaskPushNotificationConfig", {"taskId": TASK_ID_PLACEHOLDER, "id": "h"}),
    ("GetExtendedAgentCard", {}),
]
RPC_REQUESTS = [{"jsonrpc": "2.0", "id": 1, "method": method, "params": params} for method, params in _CALLS]


def _to_legacy_params(method: str, params: Json) -> Json:
    if "PushNotificationConfig" in method:
        push_config = _PUSH_CONFIG | {"authentication": {"schemes": ["a"]}}
        return {
            "id": TASK_ID_PLACEHOLDER,
            "taskId": TASK_ID_PLACEHOLDER,
            "pushNotificationConfigId": "h",
            "pushNotificationConfig": push_config,
        }
    return v03.params_to_legacy(method, params)


LEGACY_REQUESTS = [
    {"jsonrpc": "2.0", "id": "a", "method": v03.METHODS[method], "params": _to_legacy_params(method, params)}
    for method, params in _CALLS
    if method in v03.METHODS
]
CONVERSATIONS = [
    "add\fa: 1, b=2",
    "Order some items\f" + json.dumps({"items": [_ITEM]}) + "\fsize: large",
    'Please repeat ```json\n{"value": 1}\n```',
    "target.order\f- items: []\n- size: 3\fyes",
]
_SCHEMA = {
    "type": "object",
    "properties": {"a": {"$ref": "#/$defs/A"}, "b": {"type": "array", "items": {"$ref": "#"}}},
    "patternProperties": {"^x": {"enum": [1]}},
    "required": ["a"],
    "$defs": {"A": {"anyOf": [{"type": "string", "pattern": "^(?=a)a+$", "format": "date"}, {"type": "null"}]}},
}
CARDS = [
    agent.card().to_dict() | {"supportedInterfaces": [{"url": "a.invalid:1", "protocolBinding": "GRPC"}]},
    {
        "name": "Old",
        "url": "http://0.0.0.0:1/a",
        "protocolVersion": "0.3",
        "securitySchemes": {"key": {"type": "apiKey", "in": "header", "name": "x"}},
        "security": [{"key": []}],
        "skills": [
            "plain",
            {"id": "a", "inputSchema": _SCHEMA, "outputSchema": {"type": "string"}, "examples": ["a"]},
            {"name": "b c", "parameters": [{"name": "a", "type": "string", "required": True}]},
        ],
    },
]


def _walk_members(value: Any) -> Iterator[tuple[Any, Any]]:
    """Yield the container and the key or index of every nested value."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _walk_members(value[key])


_SEED_MEMBERS = [
    (key, container[key])
    for container, key in _walk_members([RPC_REQUESTS, LEGACY_REQUESTS, CARDS])
    if isinstance(key, str)
]


def mutate_json(text: bytes, rng: random.Random) -> bytes:
    """Delete, insert or replace one value. Raises ValueError or IndexError unless `text` is a JSON container."""
    document = json.loads(text)
    container, key = rng.choice(list(_walk_members(document)))
    donor_key, donor_value = rng.choice(_SEED_MEMBERS)
    match rng.randrange(5):
        case 0:
            del container[key]
        case 1:
            container[donor_key if isinstance(container, dict) else key] = donor_value
        case 2:
            container[key] = donor_value
        case _:
            container[key] = rng.choice(_EDGE_CASE_VALUES)
    return json.dumps(document).encode()
