"""Runs schemathesis against a running agent and broker: `python -m fuzz.api [SCHEMATHESIS_OPTIONS]`."""

import asyncio
import json
import os
import re
import sys
import tempfile
from pathlib import Path

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from depute import Network
from depute.auth.agent_identity import AgentIdentity
from depute.auth.card_signature import JWKS_PATH
from depute.auth.data_directory import find_local_access
from depute.auth.signing import ISSUER_AUDIENCE
from depute.protocol import requests
from depute.protocol.base import Json
from depute.protocol.card import CARD_PATH
from depute.protocol.delegation import ApprovalDecision, BudgetGrantRequest, TaskRetryRequest
from depute.protocol.directory import RankingRequest, Registration
from depute.protocol.external import ExternalAgentRequest
from depute.protocol.replicas import ReplicaIdentity
from depute.protocol.rest import ROUTES
from depute.server.serving import Listener, serve_app
from depute_broker.network import create_network_app
from fuzz.error_log import ErrorCollector
from fuzz.isolation import restrict_network
from fuzz.target import agent

Operation = tuple[str, str, type[BaseModel] | None]

_SCHEMATHESIS_REQUIREMENT = "schemathesis@4.32.5"
"""Runs in a separate environment, because it requires an older jsonschema-rs than Depute does."""
_REQUEST_MODELS = {
    "SendMessage": requests.SendMessageRequest,
    "SendStreamingMessage": requests.SendMessageRequest,
    "CancelTask": requests.CancelTaskRequest,
    "GetTask": requests.GetTaskRequest,
    "ListTasks": requests.ListTasksRequest,
    "CreateTaskPushNotificationConfig": requests.PushConfig,
    "ListTaskPushNotificationConfigs": requests.ListPushConfigsRequest,
}
_AGENT_OPERATIONS: list[Operation] = [
    *((methods[0], path, _REQUEST_MODELS.get(name)) for name, (path, methods) in ROUTES.items()),
    *(("POST", f"/tasks/{{id}}:{verb}", ApprovalDecision) for verb in ("approve", "deny", "clear")),
    ("POST", "/tasks/{id}:borrow", BudgetGrantRequest),
    ("POST", "/tasks/{id}:retry", TaskRetryRequest),
    *(("GET", path, None) for path in (CARD_PATH, JWKS_PATH, "/healthz", "/unknown-outcomes")),
]
_REGISTRATION_OPERATIONS: list[Operation] = [
    ("PUT", "/directory/{name}", Registration),
    *(("POST", f"/directory/{{name}}/{verb}", ReplicaIdentity) for verb in ("heartbeat", "leave")),
]
_BROKER_OPERATIONS: list[Operation] = [
    *(("GET", path, None) for path in ("/directory", "/directory/{name}", JWKS_PATH, "/agents/{name}" + CARD_PATH)),
    ("POST", "/agents/target/message:send", requests.SendMessageRequest),
    ("GET", "/agents/target/tasks/{id}", requests.GetTaskRequest),
    ("GET", "/bulletin/{name}", None),
    ("POST", "/choose", RankingRequest),
    ("POST", "/outside", ExternalAgentRequest),
    ("DELETE", "/outside/{name}", None),
]


def build_openapi_document(operations: list[Operation], path_values: dict[str, str]) -> Json:
    """`path_values` name existing resources, so that not every request returns 404."""
    models = [(model, "validation") for _, _, model in operations if model]
    refs, definitions = models_json_schema(models, ref_template="#/components/schemas/{model}")
    schemas, paths = definitions["$defs"], {}
    for method, path, model in operations:
        parameter_names = re.findall(r"{(\w+)}", path)
        parameters = [
            {
                "name": name,
                "in": "path",
                "required": True,
                "schema": {"anyOf": [{"const": path_values[name]}, {"type": "string"}]},
            }
            for name in parameter_names
        ]
        operation: Json = {"parameters": parameters, "responses": {"default": {"description": "A result or an error"}}}
        if model and method == "GET":
            fields = schemas[model.__name__]["properties"].items()
            parameters += [
                {"name": name, "in": "query", "schema": schema}
                for name, schema in fields
                if name not in parameter_names
            ]
        elif model:
            content = {"application/json": {"schema": refs[model, "validation"]}}
            operation["requestBody"] = {"required": True, "content": content}
        paths.setdefault(path, {})[method.lower()] = operation
    info = {"title": "Depute", "version": requests.VERSION}
    return {"openapi": "3.1.0", "info": info, "paths": paths, "components": {"schemas": schemas}}


async def run_schemathesis(directory: Path, url: str, token: str, document: Json, options: list[str]) -> int:
    (directory / "openapi.json").write_text(json.dumps(document))
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "uv", "tool", "run", "--quiet", "--python", sys.executable, _SCHEMATHESIS_REQUIREMENT),
        *("run", "openapi.json", "--url", url, "--checks", "not_a_server_error"),
        *("-H", f"authorization: Bearer {token}", "-H", f"a2a-version: {requests.VERSION}", "--request-timeout", "20"),
        *("--suppress-health-check", "all", "--warnings", "off", "--phases", "coverage,fuzzing", *options),
        cwd=directory,
        env=os.environ | {"no_proxy": f"127.0.0.1,{os.environ.get('no_proxy', '')}"},
    )
    return await process.wait()


async def main(directory: Path, options: list[str]) -> int:
    agent_listener, broker_listener, errors = Listener("127.0.0.1", 0), Listener("127.0.0.1", 0), ErrorCollector()
    restrict_network({agent_listener.port, broker_listener.port})
    agent_directory, network_directory = directory / "agent", directory / "network"
    async with (
        serve_app(agent.app(data=agent_directory), agent_listener),
        serve_app(create_network_app([agent], broker_listener, data=network_directory), broker_listener) as service,
        Network(data=agent_directory) as network,
    ):
        await service.wait_until_ready()
        # This task terminates, so a subscription to it closes.
        task_id = (await network.start("target.echo", {"value": 1})).task.id
        path_values = {"id": task_id, "taskId": task_id, "name": "guest"}
        runs = [
            (agent_listener, find_local_access(agent_directory).token, _AGENT_OPERATIONS),
            (
                broker_listener,
                AgentIdentity(network_directory, "guest").get_token(ISSUER_AUDIENCE),
                _REGISTRATION_OPERATIONS,
            ),
            (broker_listener, find_local_access(network_directory).token, _BROKER_OPERATIONS),
        ]
        exit_statuses = [
            await run_schemathesis(
                directory, listener.url, token, build_openapi_document(operations, path_values), options
            )
            for listener, token, operations in runs
        ]
    print(*errors.messages[:10], f"The servers logged {len(errors.messages)} errors.", sep="\n")
    return int(any(exit_statuses) or bool(errors.messages))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="depute-fuzz-") as temporary_directory:
        sys.exit(asyncio.run(main(Path(temporary_directory), sys.argv[1:])))
