"""Generated clients of REST services."""

from decimal import Decimal

from depute import Agent
from depute.testing import running
from support.generated_clients import import_client
from support.rest_services import (
    BANK_KEY,
    ScriptedResponse,
    build_content,
    build_document,
    create_bank,
    serve_fastapi,
    serve_recorder,
)

AMOUNT = Decimal("12345678901234567.10")


def test_a_decimal_reaches_a_fastapi_service_with_every_digit(tmp_path):
    with serve_fastapi(app := create_bank()) as url:
        agent = Agent.from_openapi(app.openapi(), base_url=url, api_key=BANK_KEY, ungated=["create_transfer"])
        clients = import_client(agent.card(), tmp_path)
        with running(agent) as network:
            clients.SyncBankClient(network).create_transfer(body=clients.TransferInput(account="a", amount=AMOUNT))
    assert [str(transfer.amount) for transfer in app.state.transfers] == [str(AMOUNT)]


def test_a_component_is_one_class_whose_numbers_are_decimals(tmp_path):
    content = build_content({"$ref": "#/components/schemas/Price"})
    responses = {"200": content}
    document = build_document(
        {"/price": {"get": {"responses": responses}, "put": {"requestBody": content, "responses": responses}}},
        components={"schemas": {"Price": {"properties": {"net": {"type": "number"}, "tax": {"type": "number"}}}}},
    )
    body = b'{"net":12345678901234567.10,"tax":0.30000000000000004}'
    with serve_recorder() as service:
        service.routes["/price"] = lambda _: ScriptedResponse(body=body)
        agent = Agent.from_openapi(document, base_url=service.url, ungated=["*"])
        clients = import_client(agent.card(), tmp_path)
        with running(agent) as network:
            client = clients.SyncShopClient(network)
            result = client.put_price(body=client.get_price())
    assert repr(result) == repr(clients.Price(net=AMOUNT, tax=Decimal("0.30000000000000004")))
    assert type(result.tax) is Decimal
    assert service.requests[-1].body == body
