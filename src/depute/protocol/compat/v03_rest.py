"""The client side of A2A 0.3 on HTTP+JSON. It is the ProtoJSON of 0.3, which is closer to 1.0 than 0.3's JSON-RPC."""

from typing import Any

from depute.protocol.base import Json
from depute.protocol.compat.v03 import (
    SEND_OPERATIONS,
    convert_fields,
    for_each_item,
    params_to_legacy,
    part_from_legacy,
    rename_keys,
)


def params_to_legacy_rest(operation: str, params: Json) -> Json:
    """Convert the parameters of the 1.0 `operation` to a 0.3 HTTP+JSON body."""
    old = params_to_legacy(operation, params)
    if operation in SEND_OPERATIONS:
        message = {key: value for key, value in params["message"].items() if key not in ("parts", "referenceTaskIds")}
        old["message"] = message | {"content": [_part_to_proto(part) for part in old["message"]["parts"]]}
        old["configuration"] = rename_keys(old["configuration"], pushNotificationConfig="pushNotification")
    return old


def _part_to_proto(part: Json) -> Any:
    return convert_fields(
        part | {"kind": None},
        data=lambda data: {"data": data},
        file=lambda file: rename_keys(file, bytes="fileWithBytes", uri="fileWithUri"),
    )


def response_from_legacy_rest(response: Any) -> Any:
    """Convert a task or a stream event from 0.3 HTTP+JSON to 1.0."""
    return convert_fields(
        response,
        task=response_from_legacy_rest,
        statusUpdate=response_from_legacy_rest,
        artifactUpdate=response_from_legacy_rest,
        status=response_from_legacy_rest,
        state=lambda state: "TASK_STATE_CANCELED" if state == "TASK_STATE_CANCELLED" else state,
        message=_content_to_parts,
        history=for_each_item(_content_to_parts),
        artifact=_content_to_parts,
        artifacts=for_each_item(_content_to_parts),
    )


def _content_to_parts(container: Any) -> Any:
    return convert_fields(rename_keys(container, content="parts"), parts=for_each_item(_part_from_proto))


def _part_from_proto(part: Any) -> Any:
    if isinstance(part, dict) and "kind" not in part:  # a part with `kind` is in the JSON-RPC format
        part = convert_fields(
            part,
            data=lambda data: data.get("data", {}) if isinstance(data, dict) else data,
            file=lambda file: rename_keys(file, fileWithBytes="bytes", fileWithUri="uri"),
        )
    return part_from_legacy(part)
