"""The route of each operation on HTTP+JSON (A2A section 11.3)."""

A2A_JSON = "application/a2a+json"

_PUSH_CONFIGS_PATH = "/tasks/{taskId}/pushNotificationConfigs"

ROUTES: dict[str, tuple[str, list[str]]] = {
    "SendMessage": ("/message:send", ["POST"]),
    "SendStreamingMessage": ("/message:stream", ["POST"]),
    "SubscribeToTask": ("/tasks/{id}:subscribe", ["POST", "GET"]),  # the specification and the proto differ
    "CancelTask": ("/tasks/{id}:cancel", ["POST"]),
    "GetTask": ("/tasks/{id}", ["GET"]),
    "ListTasks": ("/tasks", ["GET"]),
    "CreateTaskPushNotificationConfig": (_PUSH_CONFIGS_PATH, ["POST"]),
    "ListTaskPushNotificationConfigs": (_PUSH_CONFIGS_PATH, ["GET"]),
    "GetTaskPushNotificationConfig": (_PUSH_CONFIGS_PATH + "/{id}", ["GET"]),
    "DeleteTaskPushNotificationConfig": (_PUSH_CONFIGS_PATH + "/{id}", ["DELETE"]),
    "GetExtendedAgentCard": ("/extendedAgentCard", ["GET"]),
}
"""The path and HTTP methods of each operation, in the order in which paths must be matched."""
