"""Exported programs, in ExecuTorch's real runtime."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

import workbench as wb
from tests import tiny
from workbench.measure.requests import Prompt
from workbench.runtimes.feeding import stream_logits
from workbench.runtimes.host import HostProgram

LENGTHS = {"context": 64, "prefill": 16}


def device_logits(export, tokens):
    """In this process, which saves starting one."""
    chunks = stream_logits(lambda: HostProgram(export.folder), tokens.numpy())
    return torch.from_numpy(np.concatenate(list(chunks))).view(*tokens.shape, -1)


def assert_close_but_for_flipped_roundings(got, want, unquantized):
    """A flipped int8 rounding moves the tokens after it a little. A wrong code or scale moves all of them a lot."""
    assert (got - want).norm() < 0.25 * (want - unquantized).norm() or (got - want).norm() < 0.02 * want.norm()
    assert (got - want)[:, 0].abs().amax(-1).median() < 1e-4


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_each_family_in_float_and_int4(family, tmp_path):
    oracle, tokens = tiny.make_model(family), tiny.random_tokens(5, 64)
    unquantized, quantized = wb.Study(tiny.save(oracle, tmp_path)).add(["float", "int4-rtn"])
    want = oracle(tokens).logits
    torch.testing.assert_close(device_logits(unquantized.export("xnnpack", **LENGTHS), tokens), want, atol=2e-4, rtol=0)
    got = device_logits(quantized.export("xnnpack", **LENGTHS), tokens)
    assert_close_but_for_flipped_roundings(got, quantized.module()(tokens), want)


@pytest.mark.parametrize(
    "changes",
    [
        {"weights": wb.Int(4), "embedding": wb.Int(4, 32), "head": wb.Int(4, 32)},
        {
            "embedding": wb.Int(8, 16),
            "head": None,
            "overrides": {
                "layers.1.self_attn": wb.Int(4, 64),
                "layers.1.*.up_proj": None,
                "layers.1.*.down_proj": wb.Int(8),
            },
        },
    ],
)
def test_other_formats(study, changes):
    (result,), tokens = study.add({"mixed": wb.PRESETS["int4-rtn"].replace(**changes)}), tiny.random_tokens(5, 40)
    export = result.export("xnnpack", **LENGTHS)
    got = device_logits(export, tokens)
    assert_close_but_for_flipped_roundings(got, result.module()(tokens), result.module("float")(tokens))
    least, most = result.check("xnnpack")[0].size(result.plan)
    assert least <= export.mb <= most


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"rotation": wb.QuaRot(), "scaling": wb.AWQ(), "adapter": wb.QLoRA(rank=4, steps=8)}),
        ("qwen2", {"rotation": wb.OnlineHadamard(), "kv_cache": wb.Int(8)}),
        ("gemma3_text", {"rotation": wb.QuaRot(), "kv_cache": wb.Int(8)}),
    ],
)
def test_rotations_scales_adapters_and_the_int8_cache(family, changes, tmp_path):
    layers = {"num_hidden_layers": 2} | (
        {} if family == "llama" else {"layer_types": tiny.MIXED_LAYERS["layer_types"][:2]}
    )
    study = wb.Study(tiny.save(tiny.make_model(family, intermediate_size=384, **layers), tmp_path))
    (result,), tokens = study.add({"methods": wb.PRESETS["int4-rtn"].replace(**changes)}), tiny.random_tokens(5, 64)
    export = result.export("xnnpack", **LENGTHS)
    got = device_logits(export, tokens)
    assert_close_but_for_flipped_roundings(got, result.module()(tokens), result.module("float")(tokens))
    least, most = result.check("xnnpack")[0].size(result.plan)
    assert least <= export.mb <= most
    assert ("llama::custom_quantized_sdpa" in export.manifest["cpu_operators"]) == ("kv_cache" in changes)


@pytest.mark.parametrize("table", [wb.Int(8), wb.Int(4, 32), None])
def test_tied_table_is_stored_once(study, table):
    (result,) = study.add({"tied": wb.PRESETS["int4-rtn"].replace(embedding=table, head=table)})
    data = (result.export("xnnpack", **LENGTHS).folder / "model.ptd").read_bytes()
    weight = result.module("prepare").head.lm_head
    if table is None:
        row = weight.weight[7].detach().numpy().tobytes()
    else:
        codes = (
            (weight.weight[7].view(len(weight.scales[7]), -1) / weight.scales[7])
            .round()
            .flatten()
            .to(torch.int8)
            .numpy()
        )
        row = (codes if table.bits == 8 else (codes[0::2] + 8) | (codes[1::2] + 8) << 4).tobytes()
    assert data.count(row) == 1


def test_prompts_around_the_chunk_and_context_limits(study):
    (result,) = study.add("float")
    program, tokens = HostProgram(result.export("xnnpack", **LENGTHS).folder), tiny.random_tokens(1, 64)
    want = result.module("float")(tokens)[0]
    for length in (1, 15, 16, 17, 63, 64):
        torch.testing.assert_close(program.feed(tokens[0, :length].tolist(), 0), want[length - 1], atol=2e-4, rtol=0)
    with pytest.raises(wb.UserError, match="context is full"):
        program.feed([1], 64)


STOCK_RUNNER = """
import json, sys
from executorch.extension.pybindings import portable_lib
import executorch.kernels.quantized
from executorch.extension.llm.custom_ops import custom_ops
from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner

folder, prompt, out = sys.argv[1:]
counts = []
runner = TextLLMRunner(f"{folder}/model.pte", f"{folder}/tokenizer.json", f"{folder}/model.ptd")
config = GenerationConfig(echo=False, max_new_tokens=12, temperature=0.0)
record = lambda stats: counts.append((stats.num_prompt_tokens, stats.num_generated_tokens))
runner.generate(prompt, config, stats_callback=record)
json.dump(counts[0], open(out, "w"))
"""


@pytest.mark.parametrize("order", [1, -1])
def test_stock_runner_and_ours_stop_on_each_end_token(tmp_path, order):
    folder = tiny.save(tiny.make_model("mistral"), tmp_path / "model")
    prompt, tokenizer = "a prompt that is longer than one chunk", tiny.make_tokenizer()
    tokens = tokenizer(prompt).input_ids
    export = wb.Study(folder).add("int4-rtn")[0].export("xnnpack", **LENGTHS)
    free = [token for _, token in export._runtime.run("generate", [Prompt(tokens, 12, [1])])]
    stop = next(index for index in range(3, 10) if free[index] not in free[:index])
    assert len(tokens) > LENGTHS["prefill"]

    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, free[stop]][::order]}))
    export = wb.Study(folder).add("int4-rtn")[0].export("xnnpack", tmp_path / "out", **LENGTHS)
    assert export.generate(prompt, chat=False) == tokenizer.decode(free[:stop], skip_special_tokens=True)
    subprocess.run([sys.executable, "-c", STOCK_RUNNER, export.folder, prompt, tmp_path / "counts"], check=True)
    # It counts the end token, and not the first token, which prefill gave.
    assert json.loads((tmp_path / "counts").read_text()) == [len(tokens), stop]


@pytest.mark.parametrize(
    "changes",
    [
        {"weights": wb.FP8(), "activations": wb.FP8()},
        {"activations": None},
        {"weights": wb.Int(3, 32)},
        {"weights": wb.Int(4, 16)},
        {"weights": wb.Int(8, 32)},
        {"weights": wb.Int(4, 32, symmetric=False)},
        {"embedding": wb.Int(6)},
        {"overrides": {"layers.2.mlp": wb.Int(5)}},
    ],
)
def test_refuses_what_it_cannot_run_before_any_compute(llama, tmp_path, changes):
    (result,) = wb.Study(llama, store=tmp_path).add({"bad": wb.PRESETS["int4-gptq"].replace(**changes)})
    for attempt in (result.export, result.parity):
        with pytest.raises(wb.UserError, match=r"XNNPACK cannot run .* Use"):
            attempt("xnnpack")
    assert not list(tmp_path.glob("*/codes"))


def test_export_never_destroys_other_files(study, tmp_path):
    (result,), out = study.add("int4-rtn"), tmp_path / "out"
    out.mkdir()
    (out / "manifest.json").write_text('{"files": ["thesis.tex"]}')
    with pytest.raises(wb.UserError, match="not an export"):
        result.export("xnnpack", out, **LENGTHS)

    shutil.rmtree(out)
    study.add("float")[0].export("xnnpack", out, **LENGTHS)
    (out / "notes.txt").write_text("mine")
    result.export("xnnpack", out, **LENGTHS)
    assert (out / "notes.txt").read_text() == "mine"
    assert wb.Export(out).manifest["name"] == "int4-rtn"
