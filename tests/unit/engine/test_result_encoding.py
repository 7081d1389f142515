"""A result that is serialized once gives the same record and response as one that is serialized with each."""

import json
from datetime import UTC, datetime

import pytest

from depute.engine.log.codec import encode_events
from depute.engine.log.events import Lifecycle, StatusChanged, TaskHeader
from depute.engine.log.task_log import TaskLog
from depute.engine.log.views import build_send_response, build_task
from depute.protocol.models import Artifact, Chunk, Part, TaskState, TaskStatus


def build_chunk(artifact_id, data):
    return Chunk(Artifact(artifact_id=artifact_id, parts=[Part(data=data)]), last=True)


@pytest.mark.parametrize("data", [None, 'é"}}]', {"chunk": {"artifact": [1.5, {}]}}])
@pytest.mark.parametrize(
    "earlier_events", [[], [Lifecycle.ATTEMPT_STARTED], [build_chunk("result", "replaced")], [build_chunk("other", 1)]]
)
def test_the_record_and_the_response_are_unchanged(earlier_events, data):
    status = StatusChanged(TaskStatus(state=TaskState.COMPLETED))
    header = TaskHeader("shop.1", "context", "person:ada", datetime(2030, 1, 1, tzinfo=UTC), effect="pure")
    log = TaskLog(header, [*earlier_events, build_chunk("result", data), status])

    assert log.build_record(status).entries == encode_events(log.events)
    assert log.result_json == build_chunk("result", data).artifact.to_json()
    log.stored_count, log.stored_state = len(log.events), TaskState.COMPLETED
    response = build_send_response(log, 0)
    assert json.loads(response.to_json()) == response.to_dict() == {"task": build_task(log, 0).to_dict()}
