"""A SeaweedFS S3 server on loopback."""

import json
import subprocess
from contextlib import contextmanager

import httpx

from support.ports import reserve_port
from support.servers import HTTP
from support.waiting import wait_until

BUCKET = "depute"
_PORT_OPTIONS = [f"{server}.port{suffix}" for server in ("master", "volume", "filer", "s3") for suffix in ("", ".grpc")]


@contextmanager
def run_s3_server(directory):
    """Yield the environment variables for a server that has the bucket `BUCKET`."""
    ports = {option: reserve_port() for option in _PORT_OPTIONS}
    identity = {"name": "test", "credentials": [{"accessKey": "access", "secretKey": "secret"}], "actions": ["Admin"]}
    (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
    command = [
        *("weed", "server", "-s3", f"-dir={directory}", f"-s3.config={directory / 's3.json'}"),
        # By default it listens on an external address, and opens a port for Iceberg.
        *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.port.iceberg=0", "-master.telemetry=false"),
        *("-master.peers=none", "-master.volumeSizeLimitMB=64", "-volume.max=100", "-volume.minFreeSpace=0"),
        *(f"-{option}={port}" for option, port in ports.items()),
    ]

    def create_bucket():
        assert process.poll() is None, (directory / "log").read_text()
        try:
            HTTP.post(f"http://127.0.0.1:{ports['filer.port']}/buckets/{BUCKET}/")
            return HTTP.get(endpoint).status_code == 403
        except httpx.TransportError:
            return False

    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    with (directory / "log").open("w") as log, subprocess.Popen(command, cwd=directory, stderr=log) as process:
        try:
            wait_until(create_bucket)
            yield {
                "AWS_ACCESS_KEY_ID": "access",
                "AWS_SECRET_ACCESS_KEY": "secret",
                "AWS_ENDPOINT_URL": endpoint,
                "AWS_ALLOW_HTTP": "true",
            }
        finally:
            process.kill()
