"""Push notifications: the webhook configs of a task, and the delivery of its updates to each."""

import asyncio
import logging
import re
import time
from collections.abc import Callable
from functools import partial

from pydantic import Field
from pydantic_core import to_json

from depute.auth.caller import Caller
from depute.engine.log.views import build_task
from depute.engine.registry import TaskReference, TaskRegistry
from depute.engine.resources import AgentResources
from depute.engine.streams import TaskStream
from depute.errors import DeputeError
from depute.protocol.base import Model, compute_digest
from depute.protocol.compat.v03 import task_to_legacy
from depute.protocol.errors import TaskNotFound, TooLarge
from depute.protocol.models import TERMINAL_STATES, Event
from depute.protocol.requests import (
    Empty,
    ListPushConfigsRequest,
    ListPushConfigsResponse,
    PushAuthentication,
    PushConfig,
    PushConfigRequest,
)
from depute.retry import Backoff, RetryPolicy, call_with_retry
from depute.storage.interfaces import Job

logger = logging.getLogger("depute.push")

MAX_CONFIGS = 10
_CONFIG_NAMESPACE = "push"
_JOB_KIND = "push"
_DELIVERY_TIMEOUT = 24 * 3600.0
_REQUEST_TIMEOUT = 30.0
_RETRY_POLICY = RetryPolicy(max_attempts=None, initial_interval=1.0, max_interval=600.0)
_TASK_CREATION_TIMEOUT = 60.0
_MAX_CONCURRENT_REQUESTS = 64


class _DeliveryCursor(Model):
    """The payload of a push job, which exists only while there is more to deliver."""

    task_id: str
    index: int | None = Field(alias="place")
    """Of the next log event to deliver. None for a task that had already ended, which is sent whole."""


class PushNotifier:
    """Stores push notification configs, and runs a delivery worker for each."""

    def __init__(self, resources: AgentResources, registry: TaskRegistry) -> None:
        self._resources = resources
        self._values, self._jobs = resources.storage.values, resources.storage.jobs
        self._registry = registry
        self._workers: dict[str, asyncio.Task[None]] = {}
        self._preparing_keys: set[str] = set()
        """Their tasks may not exist yet, so a worker that recovery started would delete their configs."""
        self._request_limiter = asyncio.Semaphore(_MAX_CONCURRENT_REQUESTS)

    async def create_config(self, caller: Caller, config: PushConfig) -> PushConfig:
        """Store `config` for its task, start its delivery worker, and return it with secrets redacted."""
        log = (await self._registry.find_authorized(caller, config.task_id or "", to_modify=True)).log
        index = None if log.stored_state in TERMINAL_STATES else log.stored_count
        (await self.prepare_config(log.header.id, config, index))()
        return _redact_config(config)

    async def get_config(self, caller: Caller, request: PushConfigRequest) -> PushConfig:
        """Return a config with secrets redacted. Raises TaskNotFound if the task or the config does not exist."""
        await self._registry.find_authorized(caller, request.task_id, to_modify=True)
        if config := (await self._load_configs(request.task_id)).get(request.id):
            return _redact_config(config)
        raise TaskNotFound(f"Task {request.task_id} has no push config {request.id}.")

    async def list_configs(self, caller: Caller, request: ListPushConfigsRequest) -> ListPushConfigsResponse:
        """Return one page of a task's configs, with secrets redacted."""
        await self._registry.find_authorized(caller, request.task_id, to_modify=True)
        configs_by_id = await self._load_configs(request.task_id)
        configs = [config for config_id, config in configs_by_id.items() if config_id > (request.page_token or "")]
        page = configs[: request.page_size or None]
        token = page[-1].id if len(page) < len(configs) else None
        return ListPushConfigsResponse(configs=list(map(_redact_config, page)), next_page_token=token)

    async def delete_config(self, caller: Caller, request: PushConfigRequest) -> Empty:
        """Delete a config and stop its delivery worker. Deleting a missing config is not an error."""
        await self._registry.find_authorized(caller, request.task_id, to_modify=True)
        key = f"{request.task_id} {request.id}"
        if worker := self._workers.pop(key, None):
            worker.cancel()
        await self._values.delete(_CONFIG_NAMESPACE, key)
        await self._jobs.delete(_JOB_KIND, key)
        return Empty()

    async def prepare_config(self, task_id: str, config: PushConfig, index: int | None) -> Callable[[], None]:
        """Store a config, possibly before its task exists. Calling the result starts the delivery."""
        await self._resources.ssrf_policy.validate_url(config.url, "url")
        config.task_id, config.tenant = task_id, None
        config.id = config.id or compute_digest(config.url)  # so that a repeated request adds nothing
        key, existing = f"{task_id} {config.id}", await self._load_configs(task_id)
        if config.id not in existing and len(existing) >= MAX_CONFIGS:
            raise TooLarge(f"A task has at most {MAX_CONFIGS} push configs.")
        if existing.get(config.id) == config:
            return lambda: None
        cursor = _DeliveryCursor(task_id=task_id, index=index)
        self._preparing_keys.add(key)
        try:
            await self._jobs.enqueue(Job(_JOB_KIND, key, cursor.to_json()))
            await self._values.put(_CONFIG_NAMESPACE, key, config.to_json(), task_id)
        except BaseException:
            self._preparing_keys.discard(key)
            raise
        return partial(self._start_worker, key, cursor)

    async def resume_deliveries(self) -> None:
        """Claim orphaned delivery jobs, and start a worker at the stored cursor of each."""
        for job in await self._jobs.claim_orphaned(_JOB_KIND):
            if job.key not in self._preparing_keys:
                self._start_worker(job.key, _DeliveryCursor.model_validate_json(job.payload))

    def _start_worker(self, key: str, cursor: _DeliveryCursor) -> None:
        self._preparing_keys.discard(key)
        if key not in self._workers:
            self._workers[key] = self._resources.start_background_task(self._run_worker(key, cursor))

    async def _load_configs(self, task_id: str) -> dict[str, PushConfig]:
        stored = await self._values.list_prefix(_CONFIG_NAMESPACE, f"{task_id} ")
        return {key.partition(" ")[2]: PushConfig.model_validate_json(value) for key, value in stored.items()}

    async def _run_worker(self, key: str, cursor: _DeliveryCursor) -> None:
        try:
            await call_with_retry(partial(self._run_job, key, cursor), float("inf"))
        finally:
            if self._workers.get(key) is asyncio.current_task():
                del self._workers[key]

    async def _run_job(self, key: str, cursor: _DeliveryCursor) -> None:
        # A call that was rejected may be retried, and then relies on the config that it finds.
        deadline = time.monotonic() + _TASK_CREATION_TIMEOUT
        while not (task := await self._registry.lookup(cursor.task_id)) and time.monotonic() < deadline:
            await asyncio.sleep(2)
        if task:
            await self._deliver_updates(key, cursor, task)
        else:
            await self._values.delete(_CONFIG_NAMESPACE, key)
        await self._jobs.delete(_JOB_KIND, key)

    async def _deliver_updates(self, key: str, cursor: _DeliveryCursor, task: TaskReference) -> None:
        while task.log.is_quarantined:
            await self._registry.wait_for_change(task)
        if cursor.index is None:
            await self._post_event(key, task, Event(task=build_task(task.log, 0)))
            return
        stream = TaskStream(self._registry, task, None, cursor.index, TERMINAL_STATES)
        while not stream.is_done:
            events = await stream.read_events()
            for event in events:
                if not await self._post_event(key, task, event):
                    return
            if events and not stream.is_done:
                cursor.index = stream.index
                await self._jobs.enqueue(Job(_JOB_KIND, key, cursor.to_json()))

    async def _post_event(self, key: str, task: TaskReference, event: Event) -> bool:
        """Return whether the webhook accepted the event and its config still exists."""
        backoff, deadline, task_id = (
            Backoff(policy=_RETRY_POLICY),
            time.monotonic() + _DELIVERY_TIMEOUT,
            task.log.header.id,
        )
        while stored := await self._values.get(_CONFIG_NAMESPACE, key):
            config = PushConfig.model_validate_json(stored)
            if config.legacy and event.artifact_update:  # A2A 0.3 sends the whole task, at each change of status
                return True
            body = to_json(task_to_legacy(build_task(task.log, 0).to_dict())) if config.legacy else event.to_json()
            body = await self._resources.file_links.add_links(body)
            try:
                async with (
                    self._request_limiter,
                    asyncio.timeout(_REQUEST_TIMEOUT),
                    self._resources.ssrf_policy.request("POST", config.url, _build_headers(config), body) as response,
                ):
                    if response.is_success:
                        return True
                    failure = f"HTTP {response.status_code}"
            except (DeputeError, TimeoutError) as error:
                failure = str(error) or f"no response within {_REQUEST_TIMEOUT:g} s"
            if time.monotonic() > deadline:
                logger.warning("Push notifications for task %s are abandoned: %s", task_id, failure)
                break
            logger.info("A push notification for task %s will be retried: %s", task_id, failure)
            await backoff.wait()
        return False


def _build_headers(config: PushConfig) -> dict[str, str]:
    headers = {"content-type": "application/json" if config.legacy else "application/a2a+json"}
    if config.token:
        headers["x-a2a-notification-token"] = config.token.strip()
    if (authentication := config.authentication) and authentication.credentials:
        headers["authorization"] = f"{authentication.scheme} {authentication.credentials.strip()}"
    return headers


def _redact_config(config: PushConfig) -> PushConfig:
    """Credentials are sent to the webhook and nowhere else."""
    url = re.sub(r"^(\w+://)[^/?#]*@", r"\1", config.url)
    authentication = config.authentication and PushAuthentication(scheme=config.authentication.scheme)
    return config.model_copy(update={"authentication": authentication, "legacy": None, "url": url})
