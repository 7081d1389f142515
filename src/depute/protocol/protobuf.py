"""Converts between A2A's JSON and protobuf messages, for gRPC. Requires the extra `grpc`."""

from functools import cache
from typing import Any

from a2a.types import a2a_pb2
from google.protobuf import json_format, message_factory
from google.protobuf.message import DecodeError, Message
from google.rpc import code_pb2, error_details_pb2, status_pb2  # noqa: F401 (the details register their types)

from depute.protocol.base import Json
from depute.protocol.errors import ProtocolError, TooLarge, UnsupportedOperation, parse_error

SERVICE = a2a_pb2.DESCRIPTOR.services_by_name["A2AService"]
STATUS_KEY = "grpc-status-details-bin"
_MAX_EXACT_INTEGER = 2**53
_VARINT, _DELIMITED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}  # in bytes, by wire type


def get_message_types(operation: str) -> tuple[Any, Any]:
    """Return the protobuf request and response classes of `operation`."""
    method = SERVICE.methods_by_name[operation]
    return message_factory.GetMessageClass(method.input_type), message_factory.GetMessageClass(method.output_type)


def to_message(data: Json, message_type: Any) -> Any:
    """Convert JSON `data` to a protobuf message. Raises UnsupportedOperation if protobuf cannot represent it.

    An integer that a double would round is sent as a string of digits, as ProtoJSON does for 64-bit integers.
    """
    try:
        return json_format.ParseDict(_map_numbers(data, _encode_number), message_type(), ignore_unknown_fields=True)
    except json_format.ParseError as error:
        cause = str(error).rpartition("field: ")[2][:200]
        raise UnsupportedOperation(f"gRPC cannot carry this data ({cause}). Use another binding.") from None


def from_message(message: Message) -> Any:
    """Convert `message` to JSON data, with whole numbers as integers. Raises ValueError for NaN or infinity."""
    try:
        return _map_numbers(json_format.MessageToDict(message), _decode_number)
    except json_format.Error as error:
        raise ValueError(str(error)) from None


def decode_message(raw: bytes, message_type: Any, max_fields: int) -> Any:
    """Decode `raw` as JSON data. Raises ValueError if it is malformed, and TooLarge above `max_fields` fields."""
    try:
        if len(raw) > 2 * max_fields:  # a field occupies at least two bytes
            _check_field_count(raw, message_type.DESCRIPTOR, max_fields)
        return from_message(message_type.FromString(raw))
    except DecodeError, IndexError:
        raise ValueError(
            f"it is not a valid {message_type.DESCRIPTOR.name}, or is nested too deeply for protobuf"
        ) from None


def _check_field_count(raw: bytes, descriptor: Any, max_fields: int) -> None:
    """Raise TooLarge above `max_fields` fields. Protobuf has no such limit, and two bytes can allocate a hundred."""
    offset, end, nested = 0, len(raw), _get_nested_descriptors(descriptor)
    stack: list[tuple[int, dict[int, Any]]] = []
    for _ in range(max_fields + 1):
        while offset >= end:
            if not stack:
                return
            end, nested = stack.pop()
        tag, offset = (raw[offset], offset + 1) if raw[offset] < 128 else _read_varint(raw, offset)
        if width := _FIXED_WIDTHS.get(tag & 7):
            offset += width
        elif tag & 7 in (_VARINT, _DELIMITED):
            number, offset = (raw[offset], offset + 1) if raw[offset] < 128 else _read_varint(raw, offset)
            if number and tag in nested:
                stack.append((end, nested))
                end, nested = offset + number, _get_nested_descriptors(nested[tag])
            elif tag & 7 == _DELIMITED:
                offset += number
        else:
            raise DecodeError
    raise TooLarge(f"The message is over the limit of {max_fields} values.")


@cache
def _get_nested_descriptors(descriptor: Any) -> dict[int, Any]:
    return {field.number << 3 | _DELIMITED: field.message_type for field in descriptor.fields if field.message_type}


def _read_varint(raw: bytes, offset: int) -> tuple[int, int]:
    number = 0
    for index in range(10):
        number |= (raw[offset + index] & 127) << 7 * index
        if raw[offset + index] < 128:
            return number, offset + index + 1
    raise DecodeError


def to_status(error: ProtocolError) -> Any:
    """Convert `error` to a `google.rpc.Status`. It is truncated, since clients reject more than 8 KB of metadata."""
    violations = {field[:60]: text[:120] for field, text in list(error.violations.items())[:8]}
    details = type(error)("", violations).details()
    message = str(error).encode()[:600].decode(errors="ignore")
    return to_message(
        {"code": code_pb2.Code.Value(error.grpc), "message": message, "details": details}, status_pb2.Status
    )


def from_status(raw: bytes) -> ProtocolError:
    """Convert a serialized `google.rpc.Status` to an exception."""
    status = status_pb2.Status.FromString(raw)
    details = [
        detail for detail in status.details if detail.TypeName() in ("google.rpc.ErrorInfo", "google.rpc.BadRequest")
    ]
    return parse_error(
        {"message": status.message, "details": [json_format.MessageToDict(detail) for detail in details]}
    )


def _encode_number(number: float) -> float | str:
    return str(number) if isinstance(number, int) and abs(number) >= _MAX_EXACT_INTEGER else number


def _decode_number(number: float) -> float:
    return int(number) if abs(number) < _MAX_EXACT_INTEGER and number == int(number) else number


def _map_numbers(value: Any, convert: Any) -> Any:
    if isinstance(value, dict):
        return {key: _map_numbers(item, convert) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_numbers(item, convert) for item in value]
    return convert(value) if type(value) in (int, float) else value
