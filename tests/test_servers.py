"""Latency, throughput and serving: against mocks of servers and of vLLM. The serving notebook runs the real one."""

import json
import math
import os
import shlex
import subprocess
import sys

import psutil
import pytest

import workbench as wb
from workbench.serving import in_transformers

SMALL = {"input_tokens": 8, "output_tokens": 4, "prompts": 3, "rounds": 2, "engine": "transformers"}
DEFINITIONS = [
    {
        "test_name": "latency_a",
        "parameters": {
            "model": "o/a",
            "quantization": "torchao",
            "num-iters": 3,
            "trust-remote-code": "",
            "batch_size": 2,
        },
    },
    {"test_name": "throughput_a", "parameters": {"model": "o/a", "dataset": "./chats.json", "num_prompts": 9}},
    {
        "test_name": "serving_a",
        "qps_list": [4, "inf"],
        "server_parameters": {"model": "o/a", "tokenizer": "o/b", "disable_log_stats": ""},
        "client_parameters": {"model": "o/a", "dataset_name": "random", "num_prompts": 9},
    },
]
SERVER = """
import http.server, json, os, sys, time
fault = sys.argv[1]
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(503 if fault == "never ready" else 200)
        self.end_headers()
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        if fault == "dies":
            print("CUDA out of memory", flush=True)
            os._exit(9)
        self.send_response(500 if fault == "500" else 200)
        self.end_headers()
        events = {"error": [{"error": "engine dead"}], "short": [{}]}.get(fault, [{}] * 3)
        time.sleep(60 if fault == "hangs" else 0.2)
        for event in events:
            self.wfile.write(f"data: {json.dumps(event)}\\n\\n".encode())
            time.sleep(0.1)
        if fault == "none":
            self.wfile.write(b'data: {"usage": {"prompt_tokens": 8, "completion_tokens": 4}}\\n\\n')
http.server.ThreadingHTTPServer((sys.argv[-3], int(sys.argv[-1])), Handler).serve_forever()
"""
VLLM = """
import json, sys
words = sys.argv[1:]
open(__file__ + ".calls", "a").write(json.dumps(words) + "\\n")
flags = dict(word[2:].partition("=")[::2] for word in words if word.startswith("--"))
if words[0] == "serve":
    sys.argv[1] = "none"
    exec(open(__file__ + ".server").read())
rate = flags.get("request-rate")
results = {
    "latency": {"avg_latency": 2.0, "latencies": [1.0, 2.0, 3.0], "percentiles": {}},
    "throughput": {"requests_per_second": 3.0, "tokens_per_second": 99.0},
    "serve": {"request_rate": rate, "num_prompts": 9, "completed": 7 if rate == "inf" else 9,
              "errors": ["", "Bad Request"],
              "request_throughput": 3.9, "output_throughput": 50.0, "total_token_throughput": 400.0,
              "mean_ttft_ms": 20.0, "median_ttft_ms": 18.0, "p99_ttft_ms": 70.0, "mean_tpot_ms": 5.0},
}
file = flags.get("output-json") or flags["result-dir"] + "/" + flags["result-filename"]
json.dump(results[words[1]], open(file, "w"))
"""


@pytest.fixture
def definitions(tmp_path):
    (tmp_path / "tests.json").write_text(json.dumps(DEFINITIONS), encoding="utf-8-sig")
    return tmp_path / "tests.json"


def serve_with(fault, llama, monkeypatch):
    monkeypatch.setattr(in_transformers, "server_command", lambda *_: [sys.executable, "-S", "-c", SERVER, fault])
    before = set(psutil.Process().children())
    rows = wb.serve_bench({"m": llama}, **SMALL, batch_sizes=[], rates=[50, math.inf], timeout=2).rows
    assert set(psutil.Process().children()) <= before
    return rows


def test_the_times_are_those_that_the_server_took(llama, monkeypatch):
    row = serve_with("none", llama, monkeypatch)[1]
    assert row["ttft_p99_ms"] >= row["ttft_p50_ms"] >= 200
    assert row["latency_ms"] == pytest.approx(row["ttft_ms"] + 3 * row["tpot_ms"])
    assert row["latency_ms"] >= 500
    assert row["total_tok_s"] == pytest.approx(3 * row["output_tok_s"]) == pytest.approx(12 * row["requests_s"])


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("never ready", "not ready in 2 s"),
        ("dies", "CUDA out of memory"),
        ("hangs", "sent nothing for 2 s"),
        ("500", "answered 500"),
        ("error", "engine dead"),
        ("short", "ended an answer early"),
    ],
)
def test_a_bad_server_gives_failed_rows_that_say_why(fault, message, llama, monkeypatch):
    rows = serve_with(fault, llama, monkeypatch)
    assert [(row["status"], message in row["detail"]) for row in rows] == [("failed", True)] * 2


def test_emulated_arithmetic_is_never_timed(study):
    import torch

    if torch.cuda.is_available():
        pytest.skip("a GPU may have the kernel")
    found = wb.serve_bench({"fp8": study.add("fp8")[0].export("torchao")}, **SMALL)
    assert {row["status"] for row in found.rows} == {"failed"}
    assert "compute capability 8.9" in " ".join(str(found).split())


def test_definitions_drive_vllm(definitions, tmp_path, monkeypatch):
    (tmp_path / "mock").write_text(VLLM)
    (tmp_path / "mock.server").write_text(SERVER)
    (tmp_path / "vllm").write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-S", str(tmp_path / "mock")])} "$@"')
    (tmp_path / "vllm").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    latency, throughput, steady, burst = (found := wb.serve_bench({"ours": "my folder"}, tests=definitions)).rows
    assert (latency["latency_ms"], latency["batch_size"], throughput["total_tok_s"]) == (2000, 2, 99)
    assert (steady["ttft_p99_ms"], burst["detail"]) == (70, "2 of 9 requests failed. Bad Request")
    assert "ours failed in serving_a" in found._repr_html_()

    first, second, server, client, _ = map(json.loads, (tmp_path / "mock.calls").read_text().splitlines())
    assert first[:5] == ["bench", "latency", "--num-iters=3", "--batch-size=2", "--model=my folder"]
    assert {"--dataset-name=sharegpt", "--dataset-path=./chats.json"} <= set(second)
    assert server[:-1] == ["serve", "my folder", "--disable-log-stats", "--host", "127.0.0.1", "--port"]
    assert {"--host=127.0.0.1", f"--port={server[-1]}", "--request-rate=4.0"} <= set(client)
    assert wb.serve_bench(tests=definitions, only="lat*").rows[0]["model"] == "o/a"
    assert "--quantization=torchao" in (tmp_path / "mock.calls").read_text().splitlines()[-1]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"test_name": "latency_a", "parameters": {"trust-remote": ""}}, "trust_remote"),
        (DEFINITIONS[2] | {"server_parameters": {"host": "0.0.0.0"}}, "`host`"),
        (DEFINITIONS[2] | {"qps_list": [0]}, "qps_list"),
        ({"test_name": "startup_a", "parameters": {}}, "must start with"),
        ({"name": "latency_a"}, "test_name"),
    ],
)
def test_bad_definitions(entry, message, tmp_path):
    (tmp_path / "tests.json").write_text(json.dumps([entry]))
    with pytest.raises(wb.UserError, match=message):
        wb.serve_bench({"m": "absent"}, tests=tmp_path / "tests.json")


def test_reads_vllms_result_files(tmp_path):
    (tmp_path / "a.json").write_text('{"model_id": "o/a", "avg_latency": 2.0, "latencies": [1.0, 3.0]}')
    (tmp_path / "b.json").write_text('{"loss": 1}')
    assert "2,000" in str(wb.read_vllm(tmp_path / "a.json"))
    with pytest.raises(wb.UserError, match="not a result of"):
        wb.read_vllm([tmp_path / "a.json", tmp_path / "b.json"])
    (tmp_path / "b.json").write_text('{"requests_per_second": "n/a", "tokens_per_second": 2}')
    with pytest.raises(wb.UserError, match="n/a"):
        wb.read_vllm(tmp_path / "b.json")


def test_only_needs_files_to_choose_from():
    with pytest.raises(wb.UserError, match="Give those as `tests`"):
        wb.serve_bench({"m": "absent"}, only="latency*")


def test_a_server_does_not_outlive_a_killed_parent():
    parent = "from workbench.serving.server import start\n"
    parent += "with start(['sleep', '60']) as child: print(child.process.pid, flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", parent], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        server = psutil.Process(int(process.stdout.readline()))
        process.kill()
    assert psutil.wait_procs([server], timeout=5)[0] or server.status() == psutil.STATUS_ZOMBIE
