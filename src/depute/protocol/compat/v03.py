"""Converts JSON data between A2A 1.0 and A2A 0.3 on JSON-RPC. The same conversion also serves 0.2.

The input is not yet validated. A malformed value passes through unchanged, so that the 1.0 models report it.
"""

from collections.abc import Callable
from typing import Any

from depute.protocol.base import Json
from depute.protocol.models import Role, TaskState

Converter = Callable[[Any], Any]

OPERATIONS = {
    "message/send": "SendMessage",
    "message/stream": "SendStreamingMessage",
    "tasks/get": "GetTask",
    "tasks/cancel": "CancelTask",
    "tasks/resubscribe": "SubscribeToTask",
    "tasks/pushNotificationConfig/set": "CreateTaskPushNotificationConfig",
    "tasks/pushNotificationConfig/get": "GetTaskPushNotificationConfig",
    "tasks/pushNotificationConfig/list": "ListTaskPushNotificationConfigs",
    "tasks/pushNotificationConfig/delete": "DeleteTaskPushNotificationConfig",
    "agent/getAuthenticatedExtendedCard": "GetExtendedAgentCard",
}
METHODS = {operation: method for method, operation in OPERATIONS.items()}
SEND_OPERATIONS = ("SendMessage", "SendStreamingMessage")

_WRAPPED_DATA_KEY = "data_part_compat"
"""0.3 data is always an object. a2a-sdk puts any other value under `value` and sets this in the part's metadata."""
_STATES = {state.value: state.label for state in TaskState} | {TaskState.UNSPECIFIED.value: "unknown"}
_ROLES = {role.value: role.name.lower() for role in Role}
_ENUMS_BY_LEGACY_NAME = {old: new for new, old in (_STATES | _ROLES).items()}
_LEGACY_FILE_KEYS = {"raw": "bytes", "url": "uri", "mediaType": "mimeType", "filename": "name"}


def convert_fields(value: Any, /, **converters: Converter) -> Any:
    """Copy the object `value` without its nulls, and apply each converter to the field of the same name."""
    if not isinstance(value, dict):
        return value
    return {
        key: converters[key](item) if key in converters else item for key, item in value.items() if item is not None
    }


def for_each_item(converter: Converter) -> Converter:
    """Return a converter that applies `converter` to each item of a list."""
    return lambda values: [converter(value) for value in values] if isinstance(values, list) else values


def rename_keys(value: Any, /, **names: str) -> Any:
    """Copy the object `value`, and rename each key in `names` to its value there."""
    return {names.get(key, key): item for key, item in value.items()} if isinstance(value, dict) else value


def _omit_keys(value: Json, *keys: str) -> Json:
    return {key: item for key, item in value.items() if key not in keys}


# From 1.0 to 0.3


def _part_to_legacy(part: Json) -> Json:
    """Convert a part to 0.3, where only a file part has a media type and a name."""
    metadata = part.get("metadata")
    old: Json
    if "text" in part:
        old = {"kind": "text", "text": part["text"]}
    elif "data" not in part:
        old = {"kind": "file", "file": {old: part[new] for new, old in _LEGACY_FILE_KEYS.items() if new in part}}
    elif isinstance(part["data"], dict):
        old = {"kind": "data", "data": part["data"]}
    else:
        old, metadata = {"kind": "data", "data": {"value": part["data"]}}, {**(metadata or {}), _WRAPPED_DATA_KEY: True}
    return old | {"metadata": metadata} if metadata else old


def _message_to_legacy(message: Json) -> Json:
    return {"kind": "message", **convert_fields(message, role=_ROLES.get, parts=for_each_item(_part_to_legacy))}


def _status_to_legacy(status: Json) -> Any:
    return convert_fields(status, state=_STATES.get, message=_message_to_legacy)


def _artifact_to_legacy(artifact: Json) -> Any:
    return convert_fields(artifact, parts=for_each_item(_part_to_legacy))


def task_to_legacy(task: Json) -> Json:
    """Convert a task to 0.3. The result is also the body of a 0.3 push notification."""
    converters = {
        "status": _status_to_legacy,
        "artifacts": for_each_item(_artifact_to_legacy),
        "history": for_each_item(_message_to_legacy),
    }
    return {"kind": "task", **convert_fields(task, **converters)}


def event_to_legacy(event: Json, *, final: bool = False) -> Json:
    """Convert a stream event to 0.3. `final` is True if the stream closes after this event."""
    if "task" in event:
        return task_to_legacy(event["task"])
    if "message" in event:
        return _message_to_legacy(event["message"])
    if "statusUpdate" in event:
        return {
            "kind": "status-update",
            **convert_fields(event["statusUpdate"], status=_status_to_legacy),
            "final": final,
        }
    return {"kind": "artifact-update", **convert_fields(event["artifactUpdate"], artifact=_artifact_to_legacy)}


def _config_to_legacy(config: Json) -> Json:
    def to_scheme_list(authentication: Json) -> Json:
        return _omit_keys(authentication, "scheme") | {"schemes": [authentication["scheme"]]}

    inner = convert_fields(_omit_keys(config, "taskId", "tenant", "legacy"), authentication=to_scheme_list)
    return {"taskId": config.get("taskId"), "pushNotificationConfig": inner}


def result_to_legacy(operation: str, result: Json) -> Any:
    """Convert the result of the 1.0 `operation` to 0.3."""
    match operation:
        case "SendMessage":
            return event_to_legacy(result)
        case "GetTask" | "CancelTask":
            return task_to_legacy(result)
        case "CreateTaskPushNotificationConfig" | "GetTaskPushNotificationConfig":
            return _config_to_legacy(result)
        case "ListTaskPushNotificationConfigs":
            return [_config_to_legacy(config) for config in result["configs"]]
        case "DeleteTaskPushNotificationConfig":
            return None
    return result  # an Agent Card, which is valid in both versions


def params_to_legacy(operation: str, params: Json) -> Json:
    """Convert the parameters of a send or task operation. `blocking` is explicit, since servers' defaults differ."""
    if operation not in SEND_OPERATIONS:
        return _omit_keys(params, "tenant")
    configuration = {"acceptedOutputModes": [], **params.get("configuration", {})}  # 0.2 requires that list
    configuration["blocking"] = not configuration.pop("returnImmediately", False)
    if config := configuration.pop("taskPushNotificationConfig", None):
        configuration["pushNotificationConfig"] = _config_to_legacy(config)["pushNotificationConfig"]
    message = _message_to_legacy(params["message"])
    return _omit_keys(params, "tenant") | {"message": message, "configuration": configuration}


# From 0.3 to 1.0


def enum_from_legacy(name: Any) -> Any:
    """Return the 1.0 name of a 0.3 task state or role. Any other value is returned unchanged."""
    return _ENUMS_BY_LEGACY_NAME.get(name, name) if isinstance(name, str) else name


def part_from_legacy(part: Any) -> Any:
    """Convert a 0.3 part to 1.0."""
    if not isinstance(part, dict):
        return part
    new, metadata = _omit_keys(convert_fields(part), "kind", "file"), part.get("metadata")
    if isinstance(file := part.get("file"), dict):
        new |= {key: file[old] for key, old in _LEGACY_FILE_KEYS.items() if file.get(old) is not None}
    elif isinstance(metadata, dict) and metadata.get(_WRAPPED_DATA_KEY) and _has_key(new.get("data"), "value"):
        new |= {"data": new["data"]["value"], "metadata": _omit_keys(metadata, _WRAPPED_DATA_KEY) or None}
    return new


def _message_from_legacy(message: Any) -> Any:
    return convert_fields(message, role=enum_from_legacy, parts=for_each_item(part_from_legacy))


def _status_from_legacy(status: Any) -> Any:
    return convert_fields(status, state=enum_from_legacy, message=_message_from_legacy)


def _artifact_from_legacy(artifact: Any) -> Any:
    return convert_fields(artifact, parts=for_each_item(part_from_legacy))


def task_from_legacy(task: Any) -> Any:
    """Convert a 0.3 task, status update or artifact update to 1.0."""
    return convert_fields(
        task,
        status=_status_from_legacy,
        artifact=_artifact_from_legacy,
        artifacts=for_each_item(_artifact_from_legacy),
        history=for_each_item(_message_from_legacy),
    )


def event_from_legacy(event: Any) -> Any:
    """Convert a 0.3 stream event to 1.0. Its keys determine its type, since some servers omit `kind`."""
    if _has_key(event, "parts"):
        return {"message": _message_from_legacy(event)}
    if _has_key(event, "artifact"):
        return {"artifactUpdate": task_from_legacy(event)}
    return {"statusUpdate" if _has_key(event, "taskId") and "id" not in event else "task": task_from_legacy(event)}


def _config_from_legacy(config: Any) -> Any:
    def to_single_scheme(authentication: Any) -> Any:
        if not (_has_key(authentication, "schemes") and isinstance(schemes := authentication["schemes"], list)):
            return authentication
        return authentication | {"scheme": schemes[0]} if schemes else None

    return (
        convert_fields(config, authentication=to_single_scheme) | {"legacy": True}
        if isinstance(config, dict)
        else config
    )


def _configuration_from_legacy(configuration: Any) -> Any:
    new = convert_fields(
        configuration,
        pushNotificationConfig=_config_from_legacy,
        blocking=lambda blocking: not blocking if isinstance(blocking, bool) else [blocking],
    )
    return rename_keys(new, pushNotificationConfig="taskPushNotificationConfig", blocking="returnImmediately")


def params_from_legacy(operation: str, params: Any) -> Any:
    """Convert the 0.3 parameters of `operation`, which is the 1.0 name, to 1.0."""
    if operation in SEND_OPERATIONS:
        return convert_fields(params, message=_message_from_legacy, configuration=_configuration_from_legacy)
    if operation == "CreateTaskPushNotificationConfig" and _has_key(params, "pushNotificationConfig"):
        config = _config_from_legacy(params["pushNotificationConfig"])
        return config | {"taskId": params.get("taskId")} if isinstance(config, dict) else config
    if "PushNotificationConfig" in operation:
        return rename_keys(convert_fields(params), id="taskId", pushNotificationConfigId="id")
    return params


def _has_key(value: Any, key: str) -> bool:
    return isinstance(value, dict) and key in value
