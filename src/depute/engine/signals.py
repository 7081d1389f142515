"""Authorizes a signal, and routes it to the replica that owns its task."""

from depute.auth.caller import Caller
from depute.engine.commands import Command, CommandDispatcher
from depute.engine.log.events import SignalReceived
from depute.engine.log.reducer import reduce_events
from depute.engine.log.views import build_task
from depute.engine.registry import TaskReference, TaskRegistry
from depute.engine.resources import AgentResources
from depute.protocol.base import hash_text
from depute.protocol.errors import TaskNotFound
from depute.protocol.models import TERMINAL_STATES, Task
from depute.protocol.signals import SignalRequest

CALLBACK_SENDER = "callback"


class SignalRouter:
    """The signal operations of one agent. A signal is durable when its method returns."""

    def __init__(self, resources: AgentResources, registry: TaskRegistry, commands: CommandDispatcher) -> None:
        self._clock = resources.clock
        self._registry = registry
        self._commands = commands

    async def send_signal(self, caller: Caller, task_id: str, request: SignalRequest) -> Task:
        """Send a signal to a task of `caller`, or to any task if it is an approver, and return the task."""
        task = await self._registry.find_authorized(caller, task_id, to_resume=True)
        await self._dispatch_signal(task, request, caller)
        return build_task(task.log, 0)

    async def find_callback(self, task_id: str, secret: str) -> tuple[TaskReference, str]:
        """Return the task and the signal name of a callback URL. Raises TaskNotFound if it is unknown or expired."""
        task = await self._registry.lookup_latest_retry(task_id) if task_id.isprintable() else None
        if task and task.log.stored_state not in TERMINAL_STATES:
            inbox = (task.execution.projection if task.execution else reduce_events(task.log.events)).signals
            if inbox and (name := inbox.callbacks.get(hash_text(secret))):
                return task, name
        raise TaskNotFound("This callback URL does not exist, or its task has ended.")

    async def send_callback(self, task: TaskReference, request: SignalRequest) -> None:
        """Send a signal that arrived at the callback URL for which `find_callback` returned `task`."""
        await self._dispatch_signal(task, request, None)

    async def _dispatch_signal(self, task: TaskReference, request: SignalRequest, caller: Caller | None) -> None:
        sender, is_trusted = (caller.id, caller.approver) if caller else (CALLBACK_SENDER, True)
        signal = SignalReceived(request.name, request.key, request.value, sender, self._clock.now(), is_trusted)
        await self._commands.dispatch(task, Command(action="signal", signal=signal), caller)
