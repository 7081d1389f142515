"""Files that travel by reference: transfer, rights, replay, retention and download URLs."""

import hashlib
import json
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest

from depute import DeputeError, File, SyncNetwork, TaskFailed
from depute.clock import Clock
from depute.protocol.blobs import PART_BYTES, URN_PREFIX
from depute.protocol.errors import InternalError, InvalidParams, TaskNotFound, TooLarge
from support import large_files
from support.cli import run_cli
from support.large_files import CONTENT, MAX_REQUEST_BYTES, NAME, SHA256, Report, back, create_file, front
from support.ports import reserve_port
from support.servers import HTTP, run_http_server, serve_agent, serve_network
from support.waiting import wait_until

pytestmark = pytest.mark.both_stores

URN = URN_PREFIX + NAME


@pytest.fixture(scope="module", autouse=True)
def _lower_inline_limits():
    with large_files.lower_inline_limits():
        yield


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A broker that hosts `front`, and forwards to `back` over a socket."""
    data, options = tmp_path_factory.mktemp("data"), {"max_request_bytes": MAX_REQUEST_BYTES, "embeddings": "off"}
    with serve_network([front], data, **options) as server, serve_agent(back, data, broker=server.url, **options):
        yield server


@pytest.fixture
def network(server, connect):
    return connect(server)


def read_content(network, file, **options):
    return b"".join(network.stream_file(file, **options))


def send_upload(server, path, content, token=None):
    headers = {"authorization": f"Bearer {token or server.local_token}"}
    return HTTP.put(f"{server.url}/agents/back/uploads/{path}?key=manual", content=content, headers=headers)


@pytest.mark.parametrize("create", [create_file, lambda content: File(name="data.bin", content=content)])
def test_a_file_passes_through_a_chain_as_argument_and_result(network, tmp_path, create):
    result = network.call("front.reverse_twice", {"file": create(CONTENT)})
    assert (result.name, result.content) == ("data.bin", None)
    assert network.save_file(result, tmp_path / "result.bin").read_bytes() == CONTENT
    assert [path.name for path in tmp_path.iterdir()] == ["result.bin"]


def test_a_result_can_be_the_next_argument(network):
    result = network.call("back.reverse", {"file": create_file(CONTENT)})
    assert read_content(network, network.call("back.reverse", {"file": result})) == CONTENT


def test_a_file_that_fits_in_a_message_keeps_its_content(network):
    report = network.call("back.build_report", {"size": 70_000}, returns=Report)
    assert report.attachments[0].content == CONTENT[:70_000]
    handle = network.start("back.publish", {"file": create_file(CONTENT[:140_000])})
    wait_until(lambda: handle.refresh() and handle.waits)
    assert File(**handle.waits[0].arguments["file"]).content == CONTENT[:140_000]


def test_nested_and_streamed_files_travel_by_reference(network):
    [attachment] = network.call("back.build_report", {"size": 300_000}, returns=Report).attachments
    assert (attachment.name, attachment.content) == ("q1.bin", None)
    assert read_content(network, attachment) == CONTENT[:300_000]
    pages = network.call("back.stream_pages", {"count": 3})
    assert [page.content is None for page in pages] == [False, True, True]
    assert [read_content(network, page) for page in pages] == [bytes([index]) * 60_000 for index in range(3)]


@pytest.mark.parametrize("skill", ["front.reverse_twice", "back.echo"], ids=["hosted", "remote"])
def test_a_download_url_works_through_the_gateway_without_a_token(server, network, skill):
    url = network.call(skill, {"file": create_file(CONTENT)}).url
    assert url.startswith(f"{server.url}/agents/{skill.partition('.')[0]}/blobs/")
    response = HTTP.get(url, headers={"origin": "https://example.com"})
    assert (response.content == CONTENT, response.headers["content-length"]) == (True, str(len(CONTENT)))
    assert (response.headers["content-disposition"], response.headers["x-content-type-options"]) == (
        "attachment",
        "nosniff",
    )
    response = HTTP.get(url, headers={"range": f"bytes={PART_BYTES - 2}-{PART_BYTES + 1}"})
    assert (response.status_code, response.content) == (206, CONTENT[PART_BYTES - 2 : PART_BYTES + 2])
    assert HTTP.get(url, headers={"range": f"bytes={len(CONTENT)}-"}).status_code == 416
    assert HTTP.head(url).headers["content-length"] == str(len(CONTENT))


@pytest.mark.parametrize("method", ["SendMessage", "SendStreamingMessage", "message/send"])
def test_every_kind_of_response_has_download_urls(server, method):
    message = {"messageId": method, "role": "ROLE_USER", "parts": [{"data": {"size": 300_000}}]}
    is_legacy = method == "message/send"
    if is_legacy:
        message |= {"role": "user", "kind": "message", "parts": [{"kind": "data", "data": {"size": 300_000}}]}
    params = {"message": message | {"metadata": {"skillId": "build_report"}}}
    body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
    text = server.post(body, path="/agents/back", headers={"a2a-version": "0.3" if is_legacy else "1.0"}).text
    assert URN_PREFIX not in text
    assert HTTP.get(text.partition('"url":"')[2].partition('"')[0]).content == CONTENT[:300_000]


def test_a_file_is_under_the_rights_of_its_task(server, connect, monkeypatch):
    ada, bob = (connect(server, server.issue_token(name)) for name in ("ada", "bob"))
    file = ada.call("back.echo", {"file": create_file(CONTENT)}, key="shared")
    with pytest.raises(TaskNotFound):
        read_content(bob, file)
    with pytest.raises(InvalidParams, match="was not uploaded by this caller"):
        bob.call("back.echo", {"file": {"url": URN}}, key="shared")
    with pytest.raises(TaskFailed, match="has no file"):
        bob.call("back.read_url", {"url": URN})
    assert HTTP.get(file.url.partition("?")[0]).status_code == 401
    assert HTTP.get(file.url.replace("expires=", "expires=9")).status_code == 403
    later = Clock().now() + timedelta(hours=2, seconds=1)
    monkeypatch.setattr(Clock, "now", lambda _: later)
    assert "has expired" in HTTP.get(file.url).text
    assert read_content(ada, file) == CONTENT


def test_a_download_url_gets_no_exemption_from_the_ssrf_policy(server, network):
    url = network.call("back.echo", {"file": create_file(CONTENT)}).url
    with pytest.raises(TaskFailed, match="loopback"):
        network.call("back.read_url", {"url": url})
    with pytest.raises(InvalidParams, match="loopback"):
        read_content(network, File(url=f"{server.url}/healthz"))


def test_an_approval_and_an_idempotency_key_cover_the_content(network):
    other_content = CONTENT[:-1] + bytes([CONTENT[-1] ^ 1])
    first, second = (
        network.start("back.publish", {"file": create_file(content)}, key=key)
        for key, content in (("first", CONTENT), ("second", other_content))
    )
    wait_until(lambda: all(handle.refresh() and handle.waits for handle in (first, second)))
    [wait] = first.waits
    assert wait.digest != second.waits[0].digest
    assert read_content(network, File(**wait.arguments["file"]), task_id=wait.task_id) == CONTENT
    with pytest.raises(InvalidParams, match="used before"):
        network.start("back.publish", {"file": create_file(other_content)}, key="first")
    first.approve()
    assert first.wait() == network.call("back.publish", {"file": create_file(CONTENT)}, key="first") == SHA256


@pytest.mark.parametrize("size", [100, 300_000], ids=["inline", "by reference"])
def test_the_command_saves_the_file_that_an_approval_covers(server, network, tmp_path, size):
    handle = network.start("back.publish", {"file": create_file(CONTENT[:size])})
    wait_until(lambda: handle.refresh() and handle.waits)
    output = run_cli("result", handle.id, "--output", tmp_path, data=server.data, status=3)
    assert (tmp_path / "data.bin").read_bytes() == CONTENT[:size]
    assert f"Its files:   depute result {handle.id} --output DIR" in output.stderr


def test_an_upload_must_match_its_hashes(server):
    part_hash, other_hash = (hashlib.sha256(content).hexdigest() for content in (b"part", b"other"))
    manifest = json.dumps({"parts": [part_hash]})
    assert send_upload(server, f"parts/{part_hash}", b"part", token="invalid").status_code == 401
    assert "do not have the SHA-256" in send_upload(server, f"parts/{part_hash}", b"other").text
    assert "was not uploaded" in send_upload(server, f"files/{part_hash}-4", manifest).text
    assert send_upload(server, f"parts/{part_hash}", b"part").status_code == 204
    assert "do not have the SHA-256" in send_upload(server, f"files/{other_hash}-4", manifest).text
    assert "has 4 bytes and not 5" in send_upload(server, f"files/{part_hash}-5", manifest).text
    assert "must be SHA256-SIZE" in send_upload(server, "files/name", manifest).text
    assert send_upload(server, f"files/{part_hash}-4", manifest).status_code == 204


def test_a_file_that_changes_before_its_transfer_is_refused(network, tmp_path):
    (path := tmp_path / "data.bin").write_bytes(CONTENT)
    file = File.from_path(path)
    path.write_bytes(CONTENT[::-1])
    with pytest.raises(DeputeError, match=r"data\.bin was modified"):
        network.call("back.echo", {"file": file})


@pytest.mark.sqlite_only
def test_a_damaged_part_is_an_error_and_leaves_no_partial_file(server, network, tmp_path):
    directory = server.data / "back/blobs"
    handle = network.start("back.echo", {"file": create_file(CONTENT)})
    file = handle.wait()
    (directory / handle.id / "parts" / hashlib.sha256(CONTENT[PART_BYTES:]).hexdigest()).write_bytes(b"damaged")
    with pytest.raises(InternalError, match="missing or damaged"):
        network.save_file(file, tmp_path / "result.bin")
    assert list(tmp_path.iterdir()) == []
    with pytest.raises(httpx.RemoteProtocolError):
        HTTP.get(file.url)


def test_an_agent_without_uploads_gets_the_file_inline(tmp_path, connect, monkeypatch):
    monkeypatch.setattr("depute.server.app.create_blob_routes", lambda _: [])
    with serve_agent(back, tmp_path) as server:
        handle = connect(server).start("back.publish", {"file": create_file(CONTENT)})
        handle.approve()
        assert handle.wait() == SHA256


def test_a_push_notification_has_a_download_url(tmp_path):
    class Webhook(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(self.rfile.read(int(self.headers["content-length"])).decode())
            self.send_response_only(204)
            self.end_headers()

    bodies = []
    with (
        run_http_server(HTTPServer(("127.0.0.1", 0), Webhook)) as webhook,
        serve_agent(back, tmp_path, allow_hosts="127.0.0.1") as server,
    ):
        message = {"messageId": "1", "role": "ROLE_USER", "parts": [{"data": {"size": 300_000}}]}
        configuration = {"taskPushNotificationConfig": {"url": f"http://127.0.0.1:{webhook.server_port}/"}}
        server.call_rpc("SendMessage", {"message": message, "configuration": configuration})
        wait_until(lambda: '"url":"' in "".join(bodies))
        assert HTTP.get("".join(bodies).partition('"url":"')[2].partition('"')[0]).content == CONTENT[:300_000]


def test_files_survive_a_restart_and_a_replay(tmp_path):
    port, options = reserve_port(), {"max_request_bytes": MAX_REQUEST_BYTES, "embeddings": "off"}
    large_files.rendered_sizes.clear()
    with serve_network([front, back], tmp_path, port, **options) as server:
        network = SyncNetwork(server.url, token=server.local_token)
        url = network.call("back.echo", {"file": create_file(CONTENT)}).url
        handle = network.start("front.review", {"file": create_file(CONTENT)}, returns=Report)
        wait_until(lambda: handle.refresh() and handle.waits)
    with network, serve_network([front, back], tmp_path, port, **options):
        handle.answer("Q2")
        contents = [read_content(network, file) for file in handle.wait().attachments]
        assert contents == [CONTENT, CONTENT[:300_000], CONTENT[:400_000][::-1]]
        assert (large_files.rendered_sizes, len(network.tasks("back"))) == ([300_000], 2)
        assert HTTP.get(url).content == CONTENT


@pytest.mark.sqlite_only
def test_files_are_deleted_with_their_task_and_uploads_are_limited(tmp_path, connect, monkeypatch):
    def upload_part(key):
        url, content = f"{server.url}/uploads/parts/{{}}?key={key}", CONTENT[:PART_BYTES]
        headers = {"authorization": f"Bearer {server.local_token}"}
        return HTTP.put(url.format(hashlib.sha256(content).hexdigest()), content=content, headers=headers)

    options = {"max_request_bytes": MAX_REQUEST_BYTES, "max_upload_bytes": 5_000_000, "retention": 1}
    with serve_agent(back, tmp_path, **options) as server:
        network = connect(server)
        with pytest.raises(TooLarge, match="max_upload_bytes=5000000"):
            network.call("back.echo", {"file": create_file(CONTENT * 2)})
        waiting, other = (network.start("back.publish", {"file": create_file(CONTENT)}) for _ in range(2))
        other.cancel()
        url = network.call("back.echo", {"file": create_file(CONTENT)}).url
        monkeypatch.setattr("depute.engine.task_files.UPLOAD_EXPIRY_SECONDS", 2)
        assert [upload_part(key).status_code for key in "abc"] == [204, 204, 413]
        wait_until(lambda: [path.name for path in (tmp_path / "back/blobs").iterdir()] == [waiting.id])
        assert HTTP.get(url).status_code == 404
        waiting.approve()
        assert waiting.wait() == SHA256
