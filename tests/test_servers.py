"""Latency, throughput and serving: against mocks of servers and of vLLM. The serving notebook runs the real one."""

import json
import math
import subprocess
import sys
from pathlib import Path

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
SERVER = str(Path(__file__).parent / "runtimes/stand_in/server.py")


@pytest.fixture
def definitions(tmp_path):
    (tmp_path / "tests.json").write_text(json.dumps(DEFINITIONS), encoding="utf-8-sig")
    return tmp_path / "tests.json"


def serve_with(fault, llama, monkeypatch):
    monkeypatch.setattr(in_transformers, "server_command", lambda *_: [sys.executable, "-S", SERVER, fault])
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


def test_definitions_drive_vllm(definitions, vllm):
    latency, throughput, steady, burst = (found := wb.serve_bench({"ours": "my folder"}, tests=definitions)).rows
    assert (latency["latency_ms"], latency["batch_size"], throughput["total_tok_s"]) == (2000, 2, 99)
    assert (steady["ttft_p99_ms"], burst["detail"]) == (70, "2 of 9 requests failed. Bad Request")
    assert "ours failed in serving_a" in found._repr_html_()

    first, second, server, client, _ = vllm()
    assert first.items() >= {"command": "bench latency", "num_iters": 3, "batch_size": 2, "model": "my folder"}.items()
    assert not {"quantization", "tokenizer"} & {*first, *server}
    assert (second["dataset_name"], second["dataset_path"]) == ("sharegpt", "./chats.json")
    assert (server["model_tag"], server["disable_log_stats"], server["host"]) == ("my folder", True, "127.0.0.1")
    assert (client["host"], client["port"], client["request_rate"]) == ("127.0.0.1", server["port"], 4)
    assert wb.serve_bench(tests=definitions, only="lat*").rows[0]["model"] == "o/a"
    assert vllm()[-1]["quantization"] == "torchao"


def test_vllm_takes_the_standard_tests_of_a_quantized_folder(vllm, tmp_path):
    (tmp_path / "config.json").write_text('{"dtype": "float32", "quantization_config": {"quant_method": "torchao"}}')
    rows = wb.serve_bench({"m": tmp_path}, **SMALL | {"engine": "vllm"}, batch_sizes=[2], rates=[1]).rows
    assert [(row["status"], row["detail"]) for row in rows] == [("ok", None)] * 3
    latency, throughput, server, client = vllm()
    assert (latency["input_len"], throughput["random_input_len"], client["random_output_len"]) == (8, 8, 4)
    assert [call.get("dtype") for call in (latency, throughput, server, client)] == ["float32"] * 3 + [None]


def test_switches_lists_and_dropped_flags_reach_vllm_as_it_takes_them(vllm, tmp_path):
    server = {"enforce_eager": False, "disable_log_stats": False, "swap_space": 16, "disable_log_requests": ""}
    server |= {"served_model_name": ["a", "b"], "allowed_origins": ["c"]}
    client = {"num_prompts": 9, "ignore_eos": False, "goodput": ["ttft:100", "tpot:10"]}
    entries = [
        {"test_name": "serving_a", "qps_list": [1], "server_parameters": server, "client_parameters": client},
        {"test_name": "latency_a", "parameters": {"no_such_flag": 1}},
    ]
    (tmp_path / "tests.json").write_text(json.dumps(entries))
    served, refused = wb.serve_bench({"m": "o/a"}, tests=tmp_path / "tests.json").rows
    assert (served["detail"], "unrecognized arguments: --no-such-flag=1" in refused["detail"]) == (None, True)
    server, client = vllm()
    assert (server["enforce_eager"], server["disable_log_stats"], client["ignore_eos"]) == (False, False, False)
    assert (server["served_model_name"], server["allowed_origins"]) == (["a", "b"], ["c"])
    assert client["goodput"] == ["ttft:100", "tpot:10"]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"test_name": "latency_a", "parameters": {"trust-remote": ""}}, "trust_remote"),
        (DEFINITIONS[2] | {"server_parameters": {"host": "0.0.0.0"}}, "`host`"),
        (DEFINITIONS[2] | {"server_parameters": {"served_model_name": ["a", "--uds=b"]}}, "flag among"),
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
