"""XNNPACK programs of architectures that have no code here, in the real runtime and against transformers."""

import json

import pytest
import torch

import workbench as wb
from tests import tiny, tiny_architectures
from tests.targets.test_text import in_the_runner
from tests.targets.test_xnnpack import LENGTHS, assert_close_but_for_flipped_roundings, device_logits
from workbench.model.configs import read_architecture
from workbench.runtimes.host import HostProgram
from workbench.targets.executorch.xnnpack.write import cut_into_pieces, graph_key
from workbench.targets.target import Lengths

NAMED = "qwen3_5_text", "gemma4_text", "lfm2", "smollm3", "phi3", "ministral3"
CHANGES = {
    "phi3": {"sliding_window": 12},
    "ministral3": {  # so that its queries' scale changes within the test's tokens
        "rope_parameters": {"rope_type": "yarn", "factor": 4.0, "llama_4_scaling_beta": 0.3} | tiny.SCALED
    },
}


def open_model(kind, folder, recipe="float", **changes):
    model = tiny_architectures.make_model(kind, **CHANGES.get(kind, {}) | changes)
    return model, wb.Study(tiny.save(model, folder)).add({"recipe": recipe})[0]


@pytest.mark.parametrize("kind", [*NAMED, "gpt2"])
def test_float_through_prefill_and_decode_past_the_window_and_in_two_conversations(kind, tmp_path):
    model, result = open_model(kind, tmp_path / "model")
    export = result.export("xnnpack", **LENGTHS)
    program, (least, most) = HostProgram(export.folder), result.check("xnnpack")[0].size(result.plan)
    for seed, calls in enumerate([[1, 3, 16, 1, 1, 9, 2, 16, 1, 14], [16, 16, 1, 1]]):
        tokens = tiny.random_tokens(1, sum(calls), seed=seed)
        want = model(tokens).logits[0, torch.tensor(calls).cumsum(0) - 1]
        chunks = enumerate(tokens[0].split(calls))
        got = [program.feed(chunk.tolist(), sum(calls[:at])).clone() for at, chunk in chunks]
        torch.testing.assert_close(torch.stack(got), want, atol=2e-4, rtol=0)
    # Going back, as the device stage and tasks do
    torch.testing.assert_close(program.feed([int(tokens[0, 5])], 5), model(tokens).logits[0, 5], atol=2e-4, rtol=0)
    assert least <= export.mb <= most
    if kind == "lfm2":  # as a bare file, which has no manifest to say that it cannot go back
        (bare,) = wb.Study(tmp_path / "model", evaluation=wb.Text(windows=2)).add({"bare": export.folder / "model.pte"})
        assert bare.row()["kl"] < 1e-6

    if kind in NAMED:
        tokenizer, prompts = tiny.make_tokenizer(), ["a prompt that is longer than one chunk of the program", "short"]
        written = in_the_runner(export, [(each, {"max_new_tokens": 8}) for each in prompts], tmp_path)
        for prompt, (_, pieces) in zip(prompts, written, strict=True):
            tokens = torch.tensor([tokenizer.encode(prompt)])
            new = model.generate(tokens, max_new_tokens=8, do_sample=False)[0, tokens.shape[1] :]
            assert pieces == [tokenizer.decode(each) for each in new]


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("gemma4_text", {"rotation": wb.OnlineHadamard(), "kv_cache": wb.Int(8), "embedding": wb.Int(4, 32)}),
        ("qwen3_5_text", {"scaling": wb.SmoothQuant()}),
        ("lfm2", {"rotation": wb.QuaRot(), "adapter": wb.QLoRA(rank=4, steps=2)}),
    ],
)
def test_int4_with_each_kind_of_method(kind, changes, tmp_path):
    model, result = open_model(kind, tmp_path, wb.PRESETS["int4-rtn"].replace(**changes))
    export, tokens = result.export("xnnpack", **LENGTHS), tiny.random_tokens(5, 40)
    assert_close_but_for_flipped_roundings(device_logits(export, tokens), result.module()(tokens), model(tokens).logits)
    least, most = result.check("xnnpack")[0].size(result.plan)
    assert least <= export.mb <= most
    assert "aten::embedding" not in export.manifest["cpu_operators"]  # Gemma 4's second table is quantized too


def test_alike_blocks_share_a_graph_and_those_without_a_cache_take_only_the_last_token(tmp_path):
    layers = {"num_hidden_layers": 8, "num_kv_shared_layers": 4}
    _, result = open_model("gemma4_text", tmp_path, **layers, layer_types=["sliding_attention", "full_attention"] * 4)
    pieces, blocks = cut_into_pieces(result._model.layers("prepare"), Lengths(64, 16)), result.plan.architecture.blocks
    keys = [graph_key(pieces, block, pieces.weights(block)) for block in blocks]
    assert keys[4:6] == keys[6:8]
    assert keys[0] != keys[1]
    assert all(-1 not in node.shape for block in blocks[4:] for node in pieces.steps[block])
    assert any(-1 in node.shape for node in pieces.steps[blocks[3]])


def test_a_saved_result_from_before_tables_were_rounded_keeps_its_own_in_float(tmp_path):
    _, result = open_model("gemma4_text", tmp_path / "model", "int8")
    result.save(saved := tmp_path / "saved")
    study = wb.Study(tmp_path / "model")
    assert study.load(saved).mb == result.mb
    record = json.loads((saved / "result.json").read_text())
    del record["tables"]
    (saved / "result.json").write_text(json.dumps(record))
    assert study.load(saved).mb - result.mb == pytest.approx(tiny.VOCABULARY * (3 * 128 - 4) / 1e6)


@pytest.mark.parametrize(
    ("kind", "reason"),
    [("mixtral", "mixture of experts"), ("bloom", "attention or a scan in code of its own"), ("mamba2", "length")],
)
def test_what_cannot_be_traced_is_refused_by_name_before_any_compute(kind, reason, tmp_path):
    model = tiny.save(tiny_architectures.make_model(kind), tmp_path / "model")
    (result,) = wb.Study(model, store=tmp_path / "store").add("int4-gptq")
    with pytest.raises(wb.UserError, match=f"type '{kind}', which .*{reason}.* Use the target gguf"):
        result.export("xnnpack")
    assert not list(tmp_path.glob("store/*/codes"))


def test_a_step_that_looks_at_other_tokens_is_found(monkeypatch):
    from transformers.models.olmo2.modeling_olmo2 import Olmo2MLP

    monkeypatch.setattr(
        Olmo2MLP, "forward", lambda self, x: self.down_proj(self.gate_proj(x) * self.up_proj(x).cumsum(1))
    )
    found = read_architecture(tiny_architectures.make_config("olmo2").to_dict())
    assert found.traced == "mixes tokens in the operator cumsum"
