"""The three benchmarks through `vllm bench`."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

from workbench.base.errors import NativeError, UserError
from workbench.base.values import Row, read_json
from workbench.serving.definitions import Options, Test
from workbench.serving.figures import PERCENTILES, of_vllm
from workbench.serving.server import LOOPBACK, run, serve

_LONGEST_RUN = 12  # time-outs: a whole benchmark says nothing until it ends
_OF_THE_FILES_MODEL = ("model", "tokenizer", "quantization", "load_format")
# These are off unless given, and unlike the engine's other switches they have no --no- form.
_ON_ONLY = {
    *("aggregate_engine_logging", "append_result", "async_engine", "custom_ensure_client_side_data"),
    *("disable_detokenize", "disable_log_stats", "disable_shuffle", "disable_tqdm", "enable_multimodal_chat", "grpc"),
    *("headless", "hf_enable_torch_compile", "ignore_eos", "insecure", "no_oversample", "no_reranker", "no_stream"),
    *("plot_dataset_stats", "plot_timeline", "prequeue_requests", "profile", "skip_chat_template", "use_beam_search"),
}
_JSON_LISTS = ("allowed_origins", "allowed_methods", "allowed_headers")  # other lists are a word for each item


def _spell(value: object) -> str:
    return json.dumps(value) if isinstance(value, dict | list) else str(value)


def _flags(options: Options) -> list[str]:
    """An empty value is a switch, as in the files."""
    words = []
    for name, value in options.items():
        flag = f"--{name.replace('_', '-')}"
        if value is False:
            words += [] if name in _ON_ONLY else [f"--no-{flag[2:]}"]
        elif isinstance(value, list) and name not in _JSON_LISTS:
            words += [flag, *map(_spell, value)] if value else []
        elif value is not None:
            words.append(flag if value is True or value == "" else f"{flag}={_spell(value)}")
    return words


def _for(source: str, test: Test, options: Options) -> Options:
    """Another model than the file's brings its own tokenizer and format."""
    return {k: v for k, v in options.items() if k != "model" and (source == test.model or k not in _OF_THE_FILES_MODEL)}


def _own_type(source: str) -> Options:
    """torchao tensors load only into a model of the type that they were saved in."""
    config = read_json(file) if (file := Path(source, "config.json")).is_file() else {}
    return {"dtype": config["dtype"]} if config.get("quantization_config") and "dtype" in config else {}


def _result(file: Path) -> Row:
    try:
        return of_vllm(read_json(file))
    except (UserError, KeyError, TypeError):
        raise NativeError("vLLM wrote no result that can be read.") from None


def measure(source: str, test: Test, timeout: float) -> Iterator[Row]:
    options = _for(source, test, test.options) | {"model": source}
    with tempfile.TemporaryDirectory() as scratch:
        if test.kind != "serve":
            file = Path(scratch, "result.json")
            run(
                ["vllm", "bench", test.kind, *_flags(options | _own_type(source) | {"output_json": file})],
                _LONGEST_RUN * timeout,
            )
            yield _result(file)
            return
        with serve(
            ["vllm", "serve", source, *_flags(_for(source, test, test.server) | _own_type(source))], timeout
        ) as server:
            options = ({"ignore_eos": True} if options.get("dataset_name", "random") == "random" else {}) | options
            options |= {"host": LOOPBACK, "port": server.port, "save_result": True, "save_detailed": True}
            options |= {"percentile_metrics": "ttft,tpot,e2el", "metric_percentiles": ",".join(map(str, PERCENTILES))}
            for index, rate in enumerate(test.rates):  # each has new prompts, or the prefix cache would hold them
                options |= {
                    "request_rate": rate,
                    "seed": index,
                    "result_dir": scratch,
                    "result_filename": f"{index}.json",
                }
                try:
                    run(["vllm", "bench", "serve", *_flags(options)], _LONGEST_RUN * timeout)
                finally:
                    server.check_alive()
                yield _result(Path(scratch, f"{index}.json"))
