"""The broker's routes for recorded choices."""

from typing import Annotated

from fastapi import FastAPI, Query, Request, Response

from depute.broker_api import build_model_response, read_model
from depute.protocol.choices import CHOICES_PATH, DeletedChoices, RecordChoiceRequest, RecordedChoices
from depute.protocol.errors import Forbidden, InvalidParams
from depute_broker.service import BrokerService

_MAX_REQUEST_BYTES = 256 * 1024


def add_choice_routes(app: FastAPI, broker: BrokerService) -> None:
    """Add the routes to `app` that record, list and delete the caller's choices."""

    @app.post(CHOICES_PATH)
    async def record_choice(request: Request) -> Response:
        caller = broker.authenticate(request.headers)
        record = await read_model(request, RecordChoiceRequest, _MAX_REQUEST_BYTES)
        agent = await broker.find_agent(record.skill.partition(".")[0])
        if all(tool.name != record.skill for tool in agent.tools):
            raise InvalidParams.from_violations("Invalid choice", {"skill": f"There is no skill {record.skill}"})
        return build_model_response(await broker.choices.record_choice(caller, record))

    @app.get(CHOICES_PATH)
    async def list_choices(request: Request) -> Response:
        choices = await broker.choices.list_choices(broker.authenticate(request.headers).id)
        return build_model_response(RecordedChoices(choices=choices))

    @app.delete(CHOICES_PATH)
    async def delete_choices(
        request: Request,
        choice_id: Annotated[str | None, Query(alias="id")] = None,
        subject: Annotated[str | None, Query(alias="caller")] = None,
    ) -> Response:
        caller = broker.authenticate(request.headers)
        if subject is not None and subject != caller.id:
            if not caller.approver:
                raise Forbidden("Only an approver may delete another caller's choices: `depute token NAME --approver`.")
            if choice_id is not None:  # an id is a hash of the need, so the count would confirm a guess
                raise InvalidParams("Another caller's choices can only be deleted all at once. Omit the id.")
            if subject.partition(":")[0] not in ("person", "agent", "schedule"):
                raise InvalidParams(f"caller={subject[:100]!r} is not a caller's id. Use person:NAME or agent:NAME.")
        count = await broker.choices.delete_choices(subject or caller.id, choice_id)
        return build_model_response(DeletedChoices(count=count))
