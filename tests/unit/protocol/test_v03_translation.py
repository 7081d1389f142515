"""The translation between A2A 1.0 and 0.3, validated against a2a-sdk's 0.3 models."""

import base64
from contextlib import suppress

from a2a.compat.v0_3 import types as sdk_v03
from hypothesis import given, settings
from hypothesis import strategies as st

from depute.protocol.compat import v03
from depute.protocol.compat.normalization import parse_lenient_response
from depute.protocol.compat.v03_rest import params_to_legacy_rest, response_from_legacy_rest
from depute.protocol.errors import InvalidAgentResponse, InvalidParams, parse_params
from depute.protocol.models import Event, Role, TaskState
from depute.protocol.requests import SendMessageRequest

strings = st.text("aé\n", max_size=3)
keys = st.sampled_from(
    [
        "kind",
        "value",
        "data",
        "text",
        "parts",
        "file",
        "role",
        "state",
        "status",
        "message",
        "task",
        "id",
        "taskId",
        "artifact",
        "history",
        "metadata",
        "configuration",
        "blocking",
        "pushNotificationConfig",
        "authentication",
        "schemes",
        "timestamp",
        "content",
    ]
)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | strings,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=6,
)
metadata = {"metadata": st.dictionaries(keys, values, min_size=1, max_size=2)}
file_fields = metadata | {"mediaType": strings, "filename": strings}


def create_dict_strategy(optional=metadata, **required):
    return st.fixed_dictionaries(required, optional=optional)


base64_strings = st.binary(max_size=5).map(lambda content: base64.b64encode(content).decode())
parts = st.lists(
    create_dict_strategy(text=strings)
    | create_dict_strategy(data=values)
    | create_dict_strategy(file_fields, raw=base64_strings)
    | create_dict_strategy(file_fields, url=strings),
    min_size=1,
    max_size=2,
)
messages = create_dict_strategy(
    messageId=st.just("m"), role=st.sampled_from([role.value for role in Role]), parts=parts
)
artifacts = create_dict_strategy(artifactId=strings, parts=parts)
statuses = create_dict_strategy({"message": messages}, state=st.sampled_from([state.value for state in TaskState]))
id_fields = {"taskId": strings, "contextId": strings}
task_list_fields = {"artifacts": st.lists(artifacts, max_size=2), "history": st.lists(messages, max_size=2)}
events = st.one_of(
    create_dict_strategy(
        {}, task=create_dict_strategy(metadata | task_list_fields, id=strings, contextId=strings, status=statuses)
    ),
    create_dict_strategy({}, message=messages),
    create_dict_strategy({}, statusUpdate=create_dict_strategy(**id_fields, status=statuses)),
    create_dict_strategy(
        {}, artifactUpdate=create_dict_strategy({"append": st.booleans()}, **id_fields, artifact=artifacts)
    ),
)
push_configs = create_dict_strategy(
    {"token": st.just("t"), "authentication": create_dict_strategy({}, scheme=st.just("Bearer"))}, url=strings
)
configurations = create_dict_strategy(
    {"historyLength": st.integers(0, 9), "taskPushNotificationConfig": push_configs},
    returnImmediately=st.booleans(),
    acceptedOutputModes=st.lists(strings, max_size=1),
)


@given(events)
def test_an_event_round_trips(event):
    translated = v03.event_to_legacy(event)
    sdk_v03.SendStreamingMessageSuccessResponse.model_validate({"result": translated})
    assert Event.model_validate(v03.event_from_legacy(translated)).to_dict() == event


@given(create_dict_strategy(message=messages, configuration=configurations))
def test_send_message_params_round_trip(params):
    translated = v03.params_to_legacy("SendMessage", params)
    assert sdk_v03.MessageSendParams.model_validate(translated).configuration.blocking is not None
    restored = SendMessageRequest.model_validate(v03.params_from_legacy("SendMessage", translated)).to_dict()
    if config := restored["configuration"].get("taskPushNotificationConfig"):
        assert config.pop("legacy")
    assert restored == params


@given(messages)
def test_a_message_round_trips_over_http_json(message):
    rest_params = params_to_legacy_rest("SendMessage", {"message": message})
    assert Event.model_validate(response_from_legacy_rest(rest_params)).to_dict() == {"message": message}


@settings(max_examples=300)
@given(st.dictionaries(keys, values, max_size=3))
def test_malformed_input_raises_only_protocol_errors(payload):
    for operation in v03.METHODS:
        with suppress(InvalidParams):
            parse_params(SendMessageRequest, v03.params_from_legacy(operation, payload))
    for response in (payload, v03.event_from_legacy(payload), response_from_legacy_rest(payload)):
        with suppress(InvalidAgentResponse):
            assert isinstance(parse_lenient_response(Event, response), Event)
