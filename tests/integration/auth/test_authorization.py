"""The authorization matrix: every operation, on every binding and route, for each kind of caller."""

from contextlib import ExitStack
from types import SimpleNamespace

import grpc
import pytest

from depute import Agent
from depute.auth.agent_identity import AgentIdentity
from depute.auth.keystore import edit_keystore
from depute.auth.signing import ISSUER_AUDIENCE, get_agent_audience, get_revocation_subject
from depute.protocol.card import CARD_PATH, GRPC
from depute.protocol.compat import v03
from depute.protocol.protobuf import SERVICE, STATUS_KEY, from_message, from_status, get_message_types, to_message
from depute.protocol.rest import ROUTES
from support.messages import build_send_params
from support.servers import HTTP, serve_agent, serve_network
from support.waiting import wait_until

vault = Agent("vault", "Keeps things.")
executions = []
vault.skill(lambda: executions.append(True), name="open", description="Opens the vault.")

WEBHOOK_URL = "http://127.0.0.1:9/hook"  # never called, since the task never changes state
APPROVAL_OPERATIONS = ["approve", "deny", "clear"]
ROUTE_BINDINGS = [
    (route, binding) for route in ("direct", "gateway") for binding in ("JSONRPC", "JSONRPC-0.3", "HTTP+JSON")
]
ROUTE_BINDINGS += [("direct", GRPC)]  # the gateway carries HTTP only
NON_OWNERS = ["another person", "an agent", "a person named like an agent", "an agent named like the owner"]
UNAUTHENTICATED_CALLERS = ["no token", "expired", "revoked", "wrong audience", "agent token with wrong audience"]


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    data_directory = tmp_path_factory.mktemp("data")
    with ExitStack() as stack:
        broker = stack.enter_context(serve_network([], data_directory))

        def issue_tokens(audience):
            # The invalid tokens name the owner and have the approver role, so only their invalidity can reject them.
            def issue_owner_token(**claims):
                return broker.issue_token("ada", approver=True, **{"audience": audience} | claims)

            return {
                "owner": broker.issue_token("ada", audience=audience),
                "another person": broker.issue_token("bob", audience=audience),
                "a person named like an agent": broker.issue_token("vault", audience=audience),
                "an agent": AgentIdentity(data_directory, "intruder").get_token(get_agent_audience("vault")),
                "an agent named like the owner": AgentIdentity(data_directory, "ada").get_token(
                    get_agent_audience("vault")
                ),
                "agent token with wrong audience": AgentIdentity(data_directory, "intruder").get_token(
                    get_agent_audience("other")
                ),
                "no token": None,
                "expired": issue_owner_token(lifetime=-1),
                "revoked": issue_owner_token(),
                "wrong audience": issue_owner_token(
                    audience=ISSUER_AUDIENCE if audience != ISSUER_AUDIENCE else get_agent_audience("other")
                ),
            }

        tokens_by_route = {
            "direct": issue_tokens(get_agent_audience("vault")),
            "gateway": issue_tokens(ISSUER_AUDIENCE),
        }
        with edit_keystore(data_directory / "broker") as keystore:
            for route_tokens in tokens_by_route.values():
                keystore.revoke_subject(get_revocation_subject(route_tokens["revoked"]), 2**40)
        agent = stack.enter_context(
            serve_agent(vault, data_directory, broker=broker.url, grpc_port=0, allow_hosts="127.0.0.1")
        )
        wait_until(
            lambda: broker.post({}, path="/choose", token=tokens_by_route["gateway"]["revoked"]).status_code == 401
        )
        interfaces = HTTP.get(agent.url + CARD_PATH).json()["supportedInterfaces"]
        [address] = [interface["url"] for interface in interfaces if interface["protocolBinding"] == GRPC]
        channel = stack.enter_context(grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]))
        owner_token = tokens_by_route["direct"]["owner"]
        task = agent.call_rpc("SendMessage", build_send_params("open", {}), token=owner_token)["result"]["task"]
        config = {"taskId": task["id"], "id": "mine", "url": WEBHOOK_URL}
        assert "result" in agent.call_rpc("CreateTaskPushNotificationConfig", config, token=owner_token)
        urls = {"direct": agent.url, "gateway": f"{broker.url}/agents/vault"}
        yield SimpleNamespace(urls=urls, tokens=tokens_by_route, channel=channel, task=task)
        final_task = agent.call_rpc("GetTask", {"id": task["id"]}, token=owner_token)["result"]
        configs = agent.call_rpc("ListTaskPushNotificationConfigs", {"taskId": task["id"]}, token=owner_token)["result"]
        assert (final_task["status"], executions) == (task["status"], [])
        assert [config["id"] for config in configs["configs"]] == ["mine"]


def build_task_operations(task_id):
    """Return the parameters of each operation that takes a task id."""
    config, by_id = {"taskId": task_id, "id": "mine"}, {"id": task_id}
    message, approval_params = (
        {"message": build_send_params("open", {}, taskId=task_id)["message"]},
        by_id | {"digest": "0" * 32},
    )
    return {
        **dict.fromkeys(["SendMessage", "SendStreamingMessage"], message),
        **dict.fromkeys(["GetTask", "SubscribeToTask", "CancelTask"], by_id),
        "CreateTaskPushNotificationConfig": config | {"id": "theirs", "url": WEBHOOK_URL},
        "ListTaskPushNotificationConfigs": {"taskId": task_id},
        **dict.fromkeys(["GetTaskPushNotificationConfig", "DeleteTaskPushNotificationConfig"], config),
        **dict.fromkeys(APPROVAL_OPERATIONS, approval_params),
    }


def convert_to_legacy_params(operation, params):
    if operation.startswith("Create"):
        return {"taskId": params["taskId"], "pushNotificationConfig": {"id": params["id"], "url": params["url"]}}
    if "Push" in operation:
        return {"id": params["taskId"]} | ({"pushNotificationConfigId": params["id"]} if "id" in params else {})
    return v03.params_to_legacy(operation, params) if params else {}


def send_operation(environment, route, binding, caller, operation, params):
    """Return the error's reason and message, or None and the result."""
    token = environment.tokens[route][caller]
    headers = {"a2a-version": "1.0"} | ({"authorization": f"Bearer {token}"} if token else {})
    url = environment.urls[route]
    if operation in APPROVAL_OPERATIONS:
        response = HTTP.post(f"{url}/tasks/{params['id']}:{operation}", json=params, headers=headers)
    elif binding == GRPC:
        return send_grpc_operation(environment.channel, operation, params, headers)
    elif binding == "HTTP+JSON":
        path, [method, *_] = ROUTES[operation]
        body = params if method == "POST" else None
        response = HTTP.request(method, url + path.format(**params), json=body, headers=headers)
    else:
        if binding == "JSONRPC-0.3":
            operation, params = v03.METHODS[operation], convert_to_legacy_params(operation, params)
            del headers["a2a-version"]
        response = HTTP.post(
            url, json={"jsonrpc": "2.0", "id": 1, "method": operation, "params": params}, headers=headers
        )
    if error := (body := response.json()).get("error"):
        return (error.get("data") or error["details"])[0]["reason"], error["message"]
    return None, body.get("result", body)


def send_grpc_operation(channel, operation, params, headers):
    request, response = get_message_types(operation)
    is_streaming = SERVICE.methods_by_name[operation].server_streaming
    method = (channel.unary_stream if is_streaming else channel.unary_unary)(
        f"/{SERVICE.full_name}/{operation}", request.SerializeToString, response.FromString
    )
    try:
        result = method(to_message(params, request), metadata=list(headers.items()), timeout=30)
        return None, from_message(next(result) if is_streaming else result)
    except grpc.RpcError as rpc_error:
        error = from_status(dict(rpc_error.trailing_metadata())[STATUS_KEY])
        return error.reason, str(error)


def test_matrix_covers_every_operation():
    assert {*build_task_operations("t"), "ListTasks", "GetExtendedAgentCard"} == {*ROUTES, *APPROVAL_OPERATIONS}


@pytest.mark.parametrize(("route", "binding"), ROUTE_BINDINGS)
@pytest.mark.parametrize("caller", ["owner", *NON_OWNERS, *UNAUTHENTICATED_CALLERS])
def test_authorization_matrix(environment, route, binding, caller):
    def send_operations(operations):
        return {
            name: send_operation(environment, route, binding, caller, name, params)
            for name, params in operations.items()
        }

    def get_reasons(outcomes):
        return {name: reason for name, (reason, _) in outcomes.items()}

    task_id = environment.task["id"]
    list_operation = {} if binding == "JSONRPC-0.3" else {"ListTasks": {}}
    if caller == "owner":  # the positive control: the requests are well-formed
        read_operations = {
            name: params for name, params in build_task_operations(task_id).items() if name.startswith(("Get", "List"))
        }
        assert all(
            reason is None and task_id in str(result)
            for reason, result in send_operations(read_operations | list_operation).values()
        )
        approval_operations = {name: build_task_operations(task_id)[name] for name in APPROVAL_OPERATIONS}
        assert get_reasons(send_operations(approval_operations)) == dict.fromkeys(
            APPROVAL_OPERATIONS, "PERMISSION_DENIED"
        )
    elif caller in UNAUTHENTICATED_CALLERS:
        operations = build_task_operations(task_id) | list_operation | {"GetExtendedAgentCard": {}}
        assert get_reasons(send_operations(operations)) == dict.fromkeys(operations, "UNAUTHENTICATED")
    else:
        missing_id = task_id[:-4] + "none"
        existing_outcomes, missing_outcomes = (
            send_operations(build_task_operations(task_id)),
            send_operations(build_task_operations(missing_id)),
        )
        assert get_reasons(existing_outcomes) == dict.fromkeys(existing_outcomes, "TASK_NOT_FOUND")
        assert str(existing_outcomes).replace(task_id, missing_id) == str(missing_outcomes)
        for reason, result in send_operations(
            list_operation and {"ListTasks": {"contextId": environment.task["contextId"]}}
        ).values():
            assert (reason, result.get("tasks", [])) == (None, [])
