"""The benchmark measures a correct server, and fails on any invalid response."""

import asyncio
import json
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from xml.etree import ElementTree

import pytest
from bench import model, timing, wrk
from bench.scale import timers

from support.paths import ROOT
from support.servers import run_http_server

pytestmark = pytest.mark.system


def test_a_short_run_reports_the_throughput_of_a_peer(tmp_path):
    options = ["--server=fasta2a", "--connections=32", "--rounds=1", "--warmup=0", "--duration=1"]
    subprocess.run([sys.executable, "-m", "bench", *options, f"--json={tmp_path}/out"], cwd=ROOT, check=True)

    [result] = json.loads((tmp_path / "out").read_text())["results"]
    assert (result["case"], result["server"], result["connections"]) == ("stream", "fasta2a", 32)
    assert result["tasks_per_second"] > 0


def test_the_targets_are_written_as_a_table_and_a_chart(tmp_path):
    options = ["--case=steps", "--case=text-1KB", "--rounds=1", "--warmup=0", "--duration=2"]
    options += ["--suite=other"]
    files = [f"--json={tmp_path}/out", f"--markdown={tmp_path}/table", f"--chart={tmp_path}/chart"]
    subprocess.run([sys.executable, "-m", "bench", *options, *files], cwd=ROOT, check=True)

    latency_target, throughput_target = targets = json.loads((tmp_path / "out").read_text())["targets"]
    assert latency_target["ratio"] == latency_target["peer"] / latency_target["depute"]
    assert throughput_target["ratio"] == throughput_target["depute"] / throughput_target["peer"]
    labels = {element.text for element in ElementTree.parse(tmp_path / "chart").iter()}
    for target, line in zip(targets, (tmp_path / "table").read_text().splitlines()[2:], strict=True):
        assert line.startswith(f"| {target['label']} |")
        assert line.endswith("| met |" if target["ratio"] >= target["target"] else "| missed |")
        assert target["label"] in labels


def test_the_memory_benchmark_reports_each_selected_kind(tmp_path):
    options = ["--waiting=5", "--kind=question-consequential", "--kind=child-evictable", f"--data={tmp_path}"]
    subprocess.run([sys.executable, "-m", "bench.scale", *options, f"--json={tmp_path}/out"], cwd=ROOT, check=True)

    question, child = json.loads((tmp_path / "out").read_text())
    assert question["label"] == "Memory with 5 waiting tasks, question-consequential"
    assert child["label"] == "Memory with 5 waiting tasks, child-evictable"
    for result in (question, child):
        assert result["summary"].startswith(f"{result['kilobytes_per_task']:.1f} KB per task")
    assert "after a restart" not in question["summary"]
    assert "after a restart" in child["summary"]


def test_the_timer_benchmark_fires_a_burst_beside_copied_tasks(tmp_path, monkeypatch):
    monkeypatch.setattr(timers, "_IDLE_WINDOW_SECONDS", 0.1)
    monkeypatch.setattr(timers, "_BUSY_CPU_PERCENT", 100)
    result = timers.measure_timers(50, 5, "sqlite", tmp_path)  # it raises for a missing task or an early timer
    assert result.firing_seconds > 0 and result.fired_mb > 0


def test_an_incorrect_sum_fails_a_python_workload():
    async def add(a, b):
        return a + b + (a == 3)

    with pytest.raises(model.BenchmarkError, match="the sum is 1010, expected 1009"):
        asyncio.run(
            timing.measure_additions(add, model.LoadProfile(connections=1, warmup_seconds=0, duration_seconds=1))
        )


class FaultyHandler(BaseHTTPRequestHandler):
    """Responds correctly, except that the third call has the fault that the request path names."""

    protocol_version = "HTTP/1.1"

    def do_POST(self):
        call = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        fault = self.path[1:] if call["id"] == "call-3" else None
        if fault == "disconnect":
            self.close_connection = True
            return
        total = sum(call["params"]["message"]["parts"][0]["data"].values())
        task = {
            "status": {"state": "TASK_STATE_WORKING" if fault == "state" else "TASK_STATE_COMPLETED"},
            "artifacts": [{"parts": [{"data": total + (fault == "sum")}]}],
        }
        body = json.dumps({"id": "call-2" if fault == "id" else call["id"], "result": {"task": task}}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("sum", "^1 invalid responses.*the sum is not"),
        ("state", "^1 invalid responses.*not completed"),
        ("id", "^1 invalid responses.*matches no pending call"),
        ("disconnect", "socket errors"),
    ],
)
def test_one_invalid_response_fails_the_run(fault, message):
    with run_http_server(HTTPServer(("127.0.0.1", 0), FaultyHandler)) as server:
        endpoint = model.Endpoint(f"http://127.0.0.1:{server.server_port}/{fault}")
        with pytest.raises(model.BenchmarkError, match=message):
            wrk.measure_send(endpoint, model.LoadProfile(connections=1, warmup_seconds=0, duration_seconds=1))
