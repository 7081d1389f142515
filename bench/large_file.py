"""Passes one file through three agent processes and back, and prints the time and each process's peak memory.

Usage: python -m bench.large_file [GIGABYTES]. It needs Linux, and free disk space of seven times the file's size.
"""

import hashlib
import os
import re
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from depute import DeputeError, File, SyncNetwork

_FORWARDER = '''
from depute import Agent, File, Runtime

agent = Agent("{name}", "Forwards files.")

@agent.skill(effect="pure")
async def process(file: File, runtime: Runtime) -> File:
    """Use to process a file."""
    return await runtime.delegate("{next_name}.process", {{"file": file}})
'''
_WORKER = '''
from pathlib import Path
from tempfile import TemporaryDirectory

from depute import Agent, File, Runtime

agent = Agent("third", "Processes files.")

@agent.skill(effect="pure")
async def process(file: File, runtime: Runtime) -> File:
    """Use to append a line to a file."""
    with TemporaryDirectory() as directory:
        path = await runtime.save_file(file, Path(directory, "copy.bin"))
        with path.open("ab") as output:
            output.write(b"processed")
        return File.from_path(path)
'''
_SOURCES = {
    "first": _FORWARDER.format(name="first", next_name="second"),
    "second": _FORWARDER.format(name="second", next_name="third"),
    "third": _WORKER,
}


def read_peak_megabytes(process_id: int) -> float:
    """Return the peak resident set size of a process."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process_id}/status").read_text())[0]) * 1024 / 1e6


def connect_when_ready(data: Path, agent_count: int) -> SyncNetwork:
    """Return a client for the broker that uses `data`, once `agent_count` agents have registered."""
    for _ in range(300):
        with suppress(DeputeError), SyncNetwork(data=data) as network:
            if len(network.agents()) == agent_count:
                return SyncNetwork(data=data)
        time.sleep(0.2)
    sys.exit(f"{agent_count} agents did not register within 60 s.")


def main() -> None:
    """Run the measurement under the default settings."""
    megabytes, digest = int(float(sys.argv[1]) * 1000) if sys.argv[1:] else 1000, hashlib.sha256()
    with TemporaryDirectory() as name, ExitStack() as stack:
        directory = Path(name)
        with (directory / "input.bin").open("wb") as output:
            for _ in range(megabytes):
                output.write(chunk := os.urandom(1_000_000))
                digest.update(chunk)
        digest.update(b"processed")

        def start_server(*arguments: str) -> int:
            command = [sys.executable, "-m", "depute_cli", *arguments]
            process = stack.enter_context(subprocess.Popen(command, cwd=directory, stdout=subprocess.DEVNULL))
            stack.callback(process.terminate)
            return process.pid

        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        process_ids = {"client": os.getpid(), "broker": start_server("broker", "--port", str(port))}
        connect_when_ready(directory / ".depute", 0).close()
        for agent, source in _SOURCES.items():
            (directory / f"{agent}.py").write_text(source)
            process_ids[agent] = start_server("serve", f"{agent}.py", "--broker", f"http://127.0.0.1:{port}")
        with connect_when_ready(directory / ".depute", len(_SOURCES)) as network:
            start_time = time.monotonic()
            result = network.call("first.process", {"file": File.from_path(directory / "input.bin")})
            result_digest = hashlib.sha256()
            for chunk in network.stream_file(result):
                result_digest.update(chunk)
        if result_digest.digest() != digest.digest():
            sys.exit("The result has the wrong content.")
        print(f"{megabytes} MB in {time.monotonic() - start_time:.0f} s")
        for role, process_id in process_ids.items():
            print(f"{role}: {read_peak_megabytes(process_id):.0f} MB")


if __name__ == "__main__":
    main()
