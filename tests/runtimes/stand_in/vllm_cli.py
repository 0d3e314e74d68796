"""The `vllm` command. It parses the flags listed here as vLLM 0.36 does, records them, and makes up figures.

The flags follow vllm/engine/arg_utils.py and vllm/benchmarks. Any other is refused, so look it up there to add it.
"""

import argparse
import json
import runpy
import sys
from pathlib import Path

SWITCH, EITHER_WAY = {"action": "store_true"}, {"action": argparse.BooleanOptionalAction}
TEXT, WHOLE, NUMBER, SEVERAL = {}, {"type": int}, {"type": float}, {"nargs": "+"}
DTYPES = ["auto", "half", "float16", "bfloat16", "float", "float32"]

MODEL = {"model": TEXT, "tokenizer": TEXT, "seed": WHOLE}
ENGINE = MODEL | {"dtype": {"choices": DTYPES}, "quantization": TEXT, "load-format": TEXT, "max-num-seqs": WHOLE}
ENGINE |= {"enforce-eager": EITHER_WAY, "disable-log-stats": SWITCH, "served-model-name": SEVERAL}
ADDRESS, LENGTHS = {"host": TEXT, "port": WHOLE}, {"input-len": WHOLE, "output-len": WHOLE}
PROMPTS = LENGTHS | {"dataset-name": {"choices": ["sharegpt", "random", "burstgpt", "hf"]}, "dataset-path": TEXT}
PROMPTS |= {"num-prompts": WHOLE, "random-input-len": WHOLE, "random-output-len": WHOLE}
LATENCY = {"batch-size": WHOLE, "num-iters": WHOLE, "num-iters-warmup": WHOLE, "use-beam-search": SWITCH}
CLIENT = {"request-rate": NUMBER, "max-concurrency": WHOLE, "ignore-eos": SWITCH, "goodput": SEVERAL}
CLIENT |= {"save-result": SWITCH, "save-detailed": SWITCH, "result-dir": TEXT, "result-filename": TEXT}
CLIENT |= {"percentile-metrics": TEXT, "metric-percentiles": TEXT}
FLAGS = {
    "serve": ENGINE | ADDRESS | {"allowed-origins": {"type": json.loads}},
    "bench latency": ENGINE | LENGTHS | LATENCY | {"output-json": TEXT},
    "bench throughput": ENGINE | PROMPTS | {"output-json": TEXT},
    "bench serve": MODEL | ADDRESS | PROMPTS | CLIENT,
}

calls, *words = sys.argv[1:]
first = words[:1] if words[0] == "serve" else words[:2]
parser = argparse.ArgumentParser(command := " ".join(first))
for flag, settings in FLAGS[command].items():
    parser.add_argument(f"--{flag}", **settings)
if command == "serve":
    parser.add_argument("model_tag")
given = parser.parse_args(words[len(first) :])
with Path(calls).open("a") as file:
    print(json.dumps({"command": command} | {k: v for k, v in vars(given).items() if v is not None}), file=file)

if command == "serve":
    sys.argv[1:] = ["none", given.host, "--port", str(given.port)]
    runpy.run_path(str(Path(__file__).with_name("server.py")))
elif command == "bench serve":
    result = {"request_rate": str(given.request_rate), "num_prompts": given.num_prompts, "errors": ["", "Bad Request"]}
    result |= {"completed": given.num_prompts - 2 * (given.request_rate == float("inf"))}
    result |= {"request_throughput": 3.9, "output_throughput": 50.0, "total_token_throughput": 400.0}
    result |= {"mean_ttft_ms": 20.0, "median_ttft_ms": 18.0, "p99_ttft_ms": 70.0, "mean_tpot_ms": 5.0}
    if given.save_result:
        Path(given.result_dir, given.result_filename).write_text(json.dumps(result))
else:
    latency = {"avg_latency": 2.0, "latencies": [1.0, 2.0, 3.0], "percentiles": {}}
    throughput = {"requests_per_second": 3.0, "tokens_per_second": 99.0}
    Path(given.output_json).write_text(json.dumps(latency if command == "bench latency" else throughput))
