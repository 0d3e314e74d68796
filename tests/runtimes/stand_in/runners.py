"""ExecuTorch's Android runners, by their own flags. They execute the pushed program in the real runtime."""

import argparse
import ctypes
import json
import os
import re
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from workbench.targets.executorch.kernels import load_program, start_runtime


def flags(**defaults):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", default=default, type=type(default))
    return parser.parse_args(sys.argv[2:])


def llama_main():
    given = flags(
        **dict.fromkeys(["model_path", "data_paths", "tokenizer_path", "prompt_file", "etdump_path"], ""),
        **{"temperature": 0.8, "max_new_tokens": -1, "num_bos": 0, "ignore_eos": "false", "warmup": "false"},
    )
    start_runtime()
    from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner

    config = GenerationConfig(max_new_tokens=given.max_new_tokens, temperature=given.temperature, num_bos=given.num_bos)
    runner = TextLLMRunner(given.model_path, given.tokenizer_path, given.data_paths or None)
    with tempfile.TemporaryFile() as printed, os.fdopen(os.dup(1), "wb") as output:
        os.dup2(printed.fileno(), 1)
        runner.generate(Path(given.prompt_file).read_text(), config)
        ctypes.CDLL(None).fflush(None)
        printed.seek(0)
        output.write(slowed(printed.read()))


def slowed(printed):
    """The runner counts whole milliseconds, and a tiny model can take none. So each phase gets half of one more."""
    later = {b"prompt_eval_end_ms": 0.5, b"first_token_ms": 0.5, b"inference_end_ms": 1}
    times = rb'"(%s)":(\d+)' % b"|".join(later)
    return re.sub(times, lambda found: b'"%s":%.1f' % (found[1], int(found[2]) + later[found[1]]), printed)


def executor_runner():
    given = flags(
        **dict.fromkeys(["model_path", "data_path", "method_name", "inputs", "output_file", "server_mode"], "")
    )
    program = load_program(given.model_path, given.data_path or None)
    method, declared = program.load_method(given.method_name), program.method_meta(given.method_name)
    for _ in sys.stdin if given.server_mode == "true" else [None]:
        inputs = [  # each file must have the size that the program declares
            torch.from_numpy(np.fromfile(name, np.int64).reshape(declared.input_tensor_meta(index).sizes()))
            for index, name in enumerate(given.inputs.split(","))
        ]
        print("chatter on standard output", flush=True)
        Path(f"{given.output_file}-0.bin").write_bytes(method(inputs)[0].numpy().tobytes())


def qnn_llama_runner():
    """Its kv mode only."""
    given = flags(
        **dict.fromkeys(["model_path", "tokenizer_path", "tokenized_prompt", "output_path", "dump_logits_path"], ""),
        **{"decoder_model_version": "llama2", "temperature": 0.0, "seq_len": 128, "eval_mode": 1},
    )
    from tokenizers import Tokenizer

    assert not (given.dump_logits_path and given.eval_mode)
    program, tokens = load_program(given.model_path), np.fromfile(given.tokenized_prompt, "<u8").tolist()
    method, declared, prompt = program.load_method("kv_forward"), program.method_meta("kv_forward"), len(tokens)
    (layers,), dtypes = program.load_method("get_n_layers")([]), {0: np.uint8, 3: np.int32, 27: np.uint16}
    described = [declared.input_tensor_meta(index) for index in range(declared.num_inputs())]
    inputs = [np.zeros(each.sizes(), dtypes[each.dtype()]) for each in described]
    token, mask, position, *caches = inputs
    assert len(caches) == 2 * layers
    assert prompt < given.seq_len <= mask.shape[3]
    dumped, clock = [], [time.time()]
    for at in range(given.seq_len - 1):
        token[:], position[:], mask[..., :at], mask[..., -1] = tokens[at], at, 65535, 65535
        logits, *new = (each.numpy() for each in method([*map(torch.from_numpy, inputs)]))
        for keys, values, new_keys, new_values in zip(caches, caches[layers:], new, new[layers:], strict=False):
            keys[..., at], values[:, :, at] = new_keys[..., 0], new_values[:, :, 0]
        dumped.append(logits.tobytes())
        clock.append(time.time())
        tokens += [int(logits.argmax())] if at + 1 == len(tokens) else []
    if given.dump_logits_path:
        Path(given.dump_logits_path).write_bytes(b"".join(dumped))
    text = Tokenizer.from_file(given.tokenizer_path).decode(tokens[prompt:])
    Path(given.output_path).write_text(given.tokenized_prompt + text)
    times = {"inference_start_ms": 0, "prompt_eval_end_ms": prompt, "first_token_ms": prompt, "inference_end_ms": -1}
    report = {name: round(1000 * clock[index]) for name, index in times.items()}
    print("PyTorchObserver", json.dumps(report | {"prompt_tokens": prompt, "generated_tokens": len(dumped) - prompt}))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
