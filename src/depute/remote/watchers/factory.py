"""Selects the task watcher for an agent."""

from depute.remote.agent_client import AgentClient
from depute.remote.watchers.base import SendStatus, TaskWatcher
from depute.remote.watchers.depute_agent import DeputeTaskWatcher
from depute.remote.watchers.external_agent import ExternalTaskWatcher


def create_task_watcher(
    client: AgentClient, retry_timeout: float, send_status: SendStatus = SendStatus.NOT_SENT
) -> TaskWatcher:
    """Return the watcher for the kind of agent behind `client`. The arguments are those of `TaskWatcher`."""
    watcher_class = DeputeTaskWatcher if client.is_depute_agent else ExternalTaskWatcher
    return watcher_class(client, retry_timeout, send_status)
