"""Small checkpoints in Meta's layouts, against ExecuTorch's own loader."""

import base64
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import sentencepiece
import torch
from executorch.examples.models.llama.model import Llama2Model
from executorch.examples.models.llama.source_transformation.spin_quant import (
    inject_fast_hadamard_transform_native_for_spin_quant,
)
from executorch.extension.llm.export.config import llm_config
from pytorch_tokenizers import TiktokenTokenizer
from scipy.linalg import hadamard

import workbench as wb
from tests import task_files, tiny
from workbench.targets.executorch.kernels import load_kernels

MERGES = [b"th", b"he", b"the", b" the", b"in", b"er", b"an", b"on"]
VOCABULARY = 256 + len(MERGES) + 256
PARAMS = {"dim": 64, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "vocab_size": VOCABULARY, "multiple_of": 256}
PARAMS |= {"norm_eps": 1e-5, "rope_theta": 500000.0, "use_scaled_rope": True}
BLOCK = {"attention.wq": (64, 64), "attention.wk": (32, 64), "attention.wv": (32, 64), "attention.wo": (64, 64)}
BLOCK |= {"feed_forward.w1": (256, 64), "feed_forward.w2": (64, 256), "feed_forward.w3": (256, 64)}
SHORT = wb.Text(windows=4, length=64)


def write(folder, kind, scale_type=torch.bfloat16):
    generator, params = torch.Generator().manual_seed(0), dict(PARAMS)
    norms = ["norm", *(f"layers.{n}.{name}_norm" for n in range(2) for name in ("attention", "ffn"))]
    shapes = {"tok_embeddings": (VOCABULARY, 64), "output": (VOCABULARY, 64)}
    shapes |= {f"layers.{n}.{name}": shape for n in range(2) for name, shape in BLOCK.items()}
    tensors = {f"{name}.weight": (1 + 0.3 * torch.randn(64, generator=generator)).bfloat16() for name in norms}
    weights = {name: (0.1 * torch.randn(shape, generator=generator)).bfloat16() for name, shape in shapes.items()}
    for name, weight in weights.items():
        if kind == "float":
            tensors[f"{name}.weight"] = weight
            continue
        if kind == "spinquant" and name.endswith("w2"):
            weight = weight.float() @ torch.tensor(hadamard(256) / 16).float()
        group, top = (32, 7) if name.startswith("layers") else (64, 127)
        groups = weight.float().unflatten(1, (-1, group))
        scales = (groups.abs().amax(-1) / top).to(scale_type).float()
        codes = (groups / scales[..., None]).round().clamp(-top, top).flatten(1).to(torch.int8)
        tensors |= {f"{name}.weight": codes, f"{name}.scales": scales}
        if kind == "qlora" and name.startswith("layers"):
            for factor, shape in (("A", (16, weight.shape[1])), ("B", (len(weight), 16))):
                tensors[f"{name}.adaptor.{factor}.weight"] = (0.03 * torch.randn(shape, generator=generator)).bfloat16()
    params |= {} if kind == "float" else {"quantization_args": {"group_size": 32}}
    params |= {"lora_args": {"rank": 16, "scale": 2.0}} if kind == "qlora" else {}
    folder.mkdir()
    torch.save(tensors, folder / "consolidated.00.pth")
    (folder / "params.json").write_text(json.dumps(params))
    tokens = [bytes([byte]) for byte in range(256)] + MERGES
    (folder / "tokenizer.model").write_text(
        "".join(f"{base64.b64encode(t).decode()} {n}\n" for n, t in enumerate(tokens))
    )
    return folder


def oracle(folder, kind):
    load_kernels()
    config = llm_config.LlmConfig()
    base = config.base
    base.model_class = llm_config.ModelType.llama3_2
    base.checkpoint, base.params = str(folder / "consolidated.00.pth"), str(folder / "params.json")
    config.debug.generate_full_logits = True
    config.export.max_seq_length = config.export.max_context_length = 512
    if kind != "float":
        base.preq_mode, base.preq_embedding_quantize = llm_config.PreqMode("8da4w_output_8da8w"), "8,0"
    if kind == "spinquant":
        config.quantization.use_spin_quant = llm_config.SpinQuant.native
    if kind == "qlora":
        config.quantization.use_qat, base.use_lora = True, 16
    model = Llama2Model(config).get_eager_model().float().eval()
    return inject_fast_hadamard_transform_native_for_spin_quant(model) if kind == "spinquant" else model


@pytest.mark.parametrize("kind", ["float", "spinquant", "qlora"])
def test_logits_are_those_of_executorchs_loader(kind, tmp_path):
    folder, tokens = write(tmp_path / "Llama-3.2-1B", kind), tiny.random_tokens(1, 500)
    (result,) = wb.Study(folder).add("float" if kind == "float" else "released")
    got, want = result.module()(tokens), oracle(folder, kind)(tokens)
    if kind == "float":
        torch.testing.assert_close(got, want, atol=1e-4, rtol=0)
    assert (got - want).norm() < 0.02 * want.norm()  # int8 roundings flip


@pytest.mark.parametrize("kind", ["spinquant", "qlora"])
def test_in_a_study_of_its_source_it_has_kl_and_exports(kind, tmp_path):
    released = write(tmp_path / "Llama-3.2-1B-Instruct-INT4_EO8", kind, torch.float32)
    study = wb.Study(write(tmp_path / "source", "float"), evaluation=SHORT).run({"meta": released, "rtn": "int4-rtn"})
    assert 0 < study["meta"].row()["kl"] < 3 * study["rtn"].row()["kl"]
    assert re.search(r"moved them by up to 0\.[34]%", study["meta"].notes()[0])  # half a step of bf16
    export = study["meta"].export("xnnpack", tmp_path / "out", context=64, prefill=16)
    assert study["meta"].parity(export).blamed == "prepare"
    assert (export.folder / "tokenizer.model").read_bytes() == (released / "tokenizer.model").read_bytes()
    assert str(tmp_path) not in (export.folder / "manifest.json").read_text()
    assert export.generate("the other", max_tokens=4)


def test_alone_it_has_perplexity_and_no_kl(tmp_path, llama):
    folder = write(tmp_path / "spin", "spinquant")
    study = wb.Study(folder, evaluation=SHORT).run({"spin": "released", "lora": write(tmp_path / "lora", "qlora")})
    row, tokens = study["spin"].row(), torch.from_numpy(study._evaluator.texts.evaluation.tokens)
    logits = torch.cat([oracle(folder, "spinquant")(window[None]) for window in tokens])
    loss = torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())
    assert (row["kl"], row["top1"], row["perplexity"]) == (None, None, pytest.approx(loss.exp().item(), rel=0.01))
    assert "KL and top-1 need the float model" in study.compare()._repr_html_()
    assert "perplexity" in study.best().reason
    parity = study["spin"].parity("xnnpack", context=64, prefill=16)
    assert ([row["stage"] for row in parity.rows], parity.blamed) == (["prepare", "convert", "device"], None)
    assert "There is no float model" in str(parity)
    questions = task_files.write(task_files.items("piqa", 4), tmp_path / "questions.jsonl")
    assert [row["stage"] for row in study["spin"].tasks(questions).rows[:2]] == ["prepare", "convert"]
    assert [row["against"] for row in study.tasks(questions).rows[:2]] == [None, "spin"]
    with pytest.raises(wb.UserError, match="has no float weights"):
        study.add("int8")
    with pytest.raises(wb.UserError, match="does not have the shapes"):
        wb.Study(llama).add(folder)


def test_tokenizers_agree_with_tiktoken_and_sentencepiece(tmp_path):
    folder, text = write(tmp_path / "Llama-3.2-1B-Instruct", "float"), "Then the other inn, 1234 é\n\n on it."
    tokenizer, theirs = (
        wb.Study(folder)._evaluator.checkpoint.tokenizer,
        TiktokenTokenizer(str(folder / "tokenizer.model")),
    )
    assert tokenizer(text).input_ids == theirs.encode(text, bos=True, eos=False)
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "hi"}], return_dict=True).input_ids
    assert theirs.decode(chat) == "<|begin_of_text|><|start_header_id|>user<|end_header_id|>\n\nhi<|eot_id|>"

    options = {"model_type": "bpe", "vocab_size": 400, "byte_fallback": True, "normalization_rule_name": "identity"}
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(tiny.sentences(50)), model_writer=file, **options
        )
    theirs, text = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model")), tiny.sentences(1)[0] + " Ω"
    assert wb.Study(folder)._evaluator.checkpoint.tokenizer(text).input_ids == theirs.encode(text, add_bos=True)


class Payload:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return Path.touch, (self.marker,)


def test_pickled_code_is_not_run_and_bad_files_are_named(tmp_path):
    folder = write(tmp_path / "meta", "qlora")
    weights = folder / "consolidated.00.pth"
    whole = weights.read_bytes()
    torch.save({"norm.weight": Payload(tmp_path / "ran")}, weights)
    done = subprocess.run(
        [sys.executable, "-m", "workbench", "compare", folder, "--recipe", "released"], capture_output=True
    )
    assert (done.returncode, b"pickled code is never run" in done.stderr) == (2, True)
    assert not (tmp_path / "ran").exists()
    weights.write_bytes(whole[: len(whole) // 2])
    with pytest.raises(wb.UserError, match="cut short"):
        wb.Study(folder)
    weights.write_bytes(whole)
    (folder / "params.json").write_text(json.dumps(PARAMS | {"moe_args": {"num_experts": 4}}))
    with pytest.raises(wb.UserError, match="'moe_args'"):
        wb.Study(folder)
