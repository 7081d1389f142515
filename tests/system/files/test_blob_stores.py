"""Large files on S3, on PostgreSQL replicas, and under the default limits in real processes."""

import gzip
import subprocess
import sys

import pytest
from obstore.store import S3Store

from depute import Agent, File
from depute.errors import SetupError
from depute.settings import load_settings
from depute.storage.factory import open_storage
from support import large_files
from support.large_files import CONTENT, MAX_REQUEST_BYTES, SHA256, back, create_file
from support.manual import save_titled_blocks
from support.paths import ROOT
from support.ports import reserve_port
from support.processes import build_cli_command, build_environment, run_server_process
from support.s3 import BUCKET, run_s3_server
from support.servers import HTTP, serve_agent

pytestmark = pytest.mark.system


@pytest.fixture(scope="module", autouse=True)
def s3_url(tmp_path_factory):
    """The server delays writes for its first 15 s, so it starts first, and the tests that use it come last."""
    with run_s3_server(tmp_path_factory.mktemp("s3")) as variables, pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        yield f"s3://{BUCKET}/files"


def test_database_copy_carries_the_files(postgres, tmp_path, connect):
    url = postgres.create_database()
    with large_files.lower_inline_limits(), serve_agent(back, tmp_path, max_request_bytes=MAX_REQUEST_BYTES) as server:
        file = connect(server).call("back.echo", {"file": create_file(CONTENT)})
    command = build_cli_command("database", "copy", tmp_path, url)
    subprocess.run(command, env=build_environment(), check=True)
    with serve_agent(back, tmp_path, database=url) as server:
        assert b"".join(connect(server).stream_file(file)) == CONTENT


def test_a_50_mb_result_is_returned_under_default_settings(tmp_path, connect):
    size = 50 * 1024 * 1024
    agent = Agent("renderer", "Renders files.")

    @agent.skill(effect="pure")
    def render() -> File:
        """Use to render a file."""
        return File(content=b"x" * size)

    with serve_agent(agent, tmp_path) as server:
        network = connect(server)
        assert b"".join(network.stream_file(network.call("renderer.render"))) == b"x" * size


def test_the_example_in_the_guide_runs_with_a_large_file(tmp_path):
    def run(command):
        return subprocess.run(command, cwd=tmp_path, env=build_environment(), check=True, stdout=subprocess.PIPE).stdout

    save_titled_blocks(ROOT / "docs/guides/files.md", tmp_path)
    (tmp_path / "export.csv").write_bytes(content := b"0" * 51_000_000)
    with run_server_process("serve", "archive.py", port=reserve_port(), cwd=tmp_path):
        run([sys.executable, "compress.py"])
        assert gzip.decompress((tmp_path / "export.csv.gz").read_bytes()) == content
        run(build_cli_command("call", "archive.compress", "source=export.csv", "--output", "out"))
        assert gzip.decompress((tmp_path / "out/export.csv.gz").read_bytes()) == content


def test_the_command_line_downloads_a_large_result(tmp_path):
    def run_cli(*arguments):
        options = ["--url", server.url, "--token", server.local_token]
        command = build_cli_command("call", *arguments, *options)
        return subprocess.check_output(command, cwd=tmp_path, env=build_environment())

    (tmp_path / "data.bin").write_bytes(content := CONTENT[:120_000])
    with large_files.lower_inline_limits(), serve_agent(back, tmp_path) as server:
        assert run_cli("back.reverse", "file=data.bin") == content[::-1]
        run_cli("back.build_report", "size=300000", "--output", "out")
    assert (tmp_path / "out/q1.bin").read_bytes() == CONTENT[:300_000]


@pytest.mark.parametrize("store", ["database", "s3"])
def test_replicas_without_a_common_directory_share_files(postgres, s3_url, tmp_path, connect, store):
    def count_blobs():
        if store == "s3":
            return len(S3Store.from_url(s3_url).list("back").collect())
        return int(postgres.run_sql("SELECT count(*) FROM depute_back.blobs", url))

    url = postgres.create_database()
    options = {"database": url, "blob_store": s3_url if store == "s3" else None, "max_request_bytes": MAX_REQUEST_BYTES}
    with large_files.lower_inline_limits():
        with serve_agent(back, tmp_path / "first", **options) as first:
            handle = connect(first).start("back.publish", {"file": create_file(CONTENT)})
            link = connect(first).call("back.echo", {"file": create_file(CONTENT)}).url
        with serve_agent(back, tmp_path / "second", **options) as second:
            assert HTTP.get(link.replace(first.url, second.url)).content == CONTENT
            handle = connect(second).attach(handle.id)
            handle.approve()
            assert handle.wait() == SHA256
    assert (count_blobs(), list(tmp_path.glob("*/back/blobs"))) == (6, [])


@pytest.mark.parametrize("store", ["default", "directory", "database", "s3"])
async def test_a_blob_store_lists_and_deletes_by_prefix(postgres, s3_url, tmp_path, store):
    options = {
        "default": {},
        "directory": {"blob_store": (tmp_path / "shared files").as_uri()},
        "database": {"database": postgres.create_database()},
        "s3": {"blob_store": s3_url},
    }
    async with open_storage(load_settings(data=tmp_path, **options[store]), "bank", "tasks.db") as storage:
        blobs, keys = storage.blobs, [f"task.1/parts/{index}" for index in range(20)]
        assert (await blobs.get(keys[0]), await blobs.list_keys("task.1/")) == (None, [])
        for key in [*keys, keys[0], "task.10/parts/0"]:
            await blobs.put(key, key.encode())
        assert sorted(await blobs.list_keys("task.1/")) == sorted(keys)
        for _ in range(2):
            await blobs.delete_prefix("task.1/")
        assert (await blobs.list_keys("task.1/"), await blobs.get("task.10/parts/0")) == ([], b"task.10/parts/0")


async def test_an_unusable_blob_store_is_refused_at_start(s3_url, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(SetupError, match=rf"(?s)Cannot use --blob-store {s3_url}.*403"):
        await open_storage(load_settings(data=tmp_path, blob_store=s3_url), "bank", "tasks.db").__aenter__()
    with pytest.raises(SetupError, match="must have the form s3://BUCKET/PREFIX") as error:
        load_settings(blob_store="s3://user:password@bucket")
    assert "password" not in str(error.value)
