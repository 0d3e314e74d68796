"""GGUF files in llama.cpp itself, against transformers."""

import json

import gguf
import numpy as np
import pytest
import torch
import transformers
from tokenizers import Regex, normalizers, pre_tokenizers
from typer.testing import CliRunner

import workbench as wb
from tests import tiny, tiny_architectures, tiny_tokenizers
from workbench.base.store import Store
from workbench.cli import app
from workbench.measure.requests import Request
from workbench.model.checkpoint import Checkpoint
from workbench.targets import find_target
from workbench.targets.gguf.families import FAMILIES
from workbench.targets.gguf.write import write_vocabulary
from workbench.targets.text_check import SAMPLES

llama_cpp = pytest.importorskip("llama_cpp")
TEXTS = {"calibration": wb.Text(windows=16), "evaluation": wb.Text(windows=6)}
ROUTED = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LONG = {"rope_type": "longrope", "rope_theta": 500.0, "partial_rotary_factor": 0.5}
LONG |= {"short_factor": [1.0, 1.5, 2.0, 3.0], "long_factor": [2.0, 4.0, 6.0, 9.0]}
YARN = {"rope_type": "yarn", "factor": 4.0, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}
MODELS = {
    "mistral": {"sliding_window": None, "head_dim": 32},
    "qwen2": {"use_sliding_window": False, "layer_types": ["full_attention"] * 3},
    "smollm3": {"num_hidden_layers": 4, "no_rope_layers": [1, 1, 1, 0]},
    "ministral3": {"rope_parameters": YARN | tiny.SCALED},
    "phi3": {"rope_parameters": LONG, "original_max_position_embeddings": 512, "max_position_embeddings": 2048},
    "qwen3_moe": {"norm_topk_prob": True},
    "qwen2_moe": ROUTED | {"shared_expert_intermediate_size": 64},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 4},
    "gemma4_text": {"global_head_dim": 64, "use_double_wide_mlp": True},
}
GEMMA_WITH_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
GEMMA_WITH_EXPERTS |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "num_kv_shared_layers": 0}


def make_model(kind, **changes):
    own = tiny.FAMILIES.get(kind) or {"num_hidden_layers": 2} | tiny_architectures.ARCHITECTURES.get(kind, {})
    config = transformers.AutoConfig.for_model(kind, **tiny.COMMON | own | MODELS.get(kind, {}) | changes)
    return tiny.randomize(transformers.AutoModelForCausalLM.from_config(config)).requires_grad_(False)


def open_study(model, folder):
    return wb.Study(tiny.save(model, folder / "model"), **TEXTS)


def in_llama_cpp(export):
    """As an app would load it, but with an exact cache."""
    file, exact = str(export.folder / "model.gguf"), {"type_k": 0, "type_v": 0}
    return llama_cpp.Llama(file, n_ctx=64, n_threads=1, n_threads_batch=1, logits_all=True, verbose=False, **exact)


def assert_runs_as(export, module, share=2e-3):
    """Through prefill and decode."""
    tokens, llama = tiny.random_tokens(1, 40) % 300, in_llama_cpp(export)
    for run in tokens[0].split([37, 1, 1, 1]):
        llama.eval(run.tolist())
    want = module(tokens)[0]
    errors = (torch.from_numpy(llama.scores[:40]) - want).abs().amax(1).sort().values / want.abs().max()
    has_experts = any("expert_count" in key for key in llama.metadata)  # a near tie can send one token elsewhere
    assert errors[-1 - has_experts] < share


@pytest.mark.parametrize(("kind", "changes"), [*((each, {}) for each in FAMILIES), ("gemma4_text", GEMMA_WITH_EXPERTS)])
def test_a_float_file_gives_transformers_logits_and_tokens(kind, changes, tmp_path):
    model = make_model(kind, **changes)
    recipes = {"float": "float", "moved": wb.Recipe(rotation=wb.QuaRot(use=["R2"]), scaling=wb.SmoothQuant())}
    for result in open_study(model, tmp_path).add(recipes):
        export = result.export("gguf")
        assert_runs_as(export, lambda tokens: model(tokens).logits)
    source, llama = transformers.AutoTokenizer.from_pretrained(tmp_path / "model"), in_llama_cpp(export)
    assert [llama.tokenize(each.encode()) for each in SAMPLES] == [source.encode(each) for each in SAMPLES]


@pytest.mark.parametrize("kind", ["qwen3_5", "mistral3", "gemma4"])
def test_the_text_model_of_a_multimodal_one(kind, tmp_path):
    model = tiny_architectures.with_a_tower(kind)
    (result,) = open_study(model, tmp_path).add("float")
    assert_runs_as(result.export("gguf"), lambda tokens: model(input_ids=tokens).logits)


WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
WIDE_DELTA_NET = WIDE | {"num_hidden_layers": 2, "head_dim": 64, "linear_key_head_dim": 64, "linear_value_head_dim": 64}


@pytest.mark.parametrize(
    ("kind", "changes", "preset"),
    [
        ("llama", WIDE, "q2_k"),
        ("granitemoe", WIDE, "q3_k"),
        ("qwen3_5_text", WIDE_DELTA_NET, "q4_k"),
        ("gemma4_text", {}, "iq4_nl"),
        ("llama", {}, "int4-gptq"),
    ],
)
def test_the_device_stage_keeps_what_convert_has(kind, changes, preset, tmp_path):
    (result,) = open_study(make_model(kind, **changes), tmp_path).add(preset)
    parity = result.parity("gguf")
    *_, convert, device = parity.rows
    assert device["kl"] == pytest.approx(convert["kl"], rel=0.1)
    assert device["text"] is not None and not device["tokenizer_fault"] and "llama.cpp" in device["runtime"]
    types = {
        each.tensor_type.name.lower() for each in gguf.GGUFReader(result.export("gguf").folder / "model.gguf").tensors
    }
    assert preset.replace("int4-gptq", "q4_0") in types


def test_convert_has_llama_cpps_rounding_of_inputs(tmp_path):
    """Beside an outlier channel, that is most of the loss."""
    model = make_model("qwen3", head_dim=64, **WIDE)
    model.model.layers[0].post_attention_layernorm.weight[::32] *= 60
    for layer in (model.model.layers[0].mlp.gate_proj, model.model.layers[0].mlp.up_proj):
        layer.weight[:, ::32] /= 60
    (result,) = open_study(model, tmp_path).add({"q6_k": wb.Recipe(weights="q6_k")})
    assert result.scores(result.export("gguf"))["kl"].mean() == pytest.approx(result.row()["kl"], rel=0.1)


@pytest.mark.parametrize("kind", ["lfm2", "llama"])
def test_tasks_text_and_profile_run_in_llama_cpp(kind, tmp_path):
    model = make_model(kind)
    (result,) = open_study(model, tmp_path).add("float")
    export, tokenizer = result.export("gguf", tmp_path / "out"), tiny.make_tokenizer()
    asked = tokenizer.apply_chat_template([{"role": "user", "content": "hi"}], add_generation_prompt=True)["input_ids"]
    want = model.generate(torch.tensor([asked]), max_new_tokens=6, do_sample=False)[0, len(asked) :]
    assert export.generate("hi", max_tokens=6) == tokenizer.decode(want, skip_special_tokens=True)
    questions = tmp_path / "questions.jsonl"
    rows = [{"question": f"{each} is", "choices": ["a b", "a c", "d"], "answer": "d"} for each in tiny.sentences(3)]
    questions.write_text("".join(json.dumps(row | {"question": row["question"][:20]}) + "\n" for row in rows))
    assert "llama.cpp" in str(result.tasks(str(questions), export, stages=["float", "device"]))
    requests = [Request([5, 6, 7], [8, 9]), Request([5, 6, 7], [8, 10, 11]), Request([5, 6, 9], [3])]
    want, got = (
        result._evaluator.engine(result._model, stage, export._runtime).likelihoods(requests)["logprob"]
        for stage in ("float", "device")
    )
    np.testing.assert_allclose(got, want, atol=0.02)
    profile = export.profile(rounds=2)
    assert profile.rows[0]["decode_tok_s"] > 0 and "no times by operator" in str(profile)


def test_auto_fills_its_budget_and_gives_a_bank_of_experts_one_type(tmp_path):
    folder = tiny.save(make_model("granitemoe", **WIDE | {"num_hidden_layers": 2}), tmp_path / "model")
    arguments = ["export", str(folder), "--recipe", "auto", "--target", "gguf", "--max-mb", "1.1", "--json"]
    ran = CliRunner().invoke(app, [*arguments, "--out", str(tmp_path / "out")], catch_exceptions=False)
    assert 1.05 < json.loads(ran.stdout)[0]["mb"] <= 1.1
    tensors = gguf.GGUFReader(tmp_path / "out/model.gguf").tensors
    assert len({each.tensor_type for each in tensors}) > 3
    (result,) = wb.Study(folder).add({"auto": wb.PRESETS["auto"].replace(target="gguf", max_mb=1.1)})
    assert result.scores(wb.Export(tmp_path / "out"))["kl"].mean() == pytest.approx(result.row()["kl"], rel=0.1)
    assert result.mb == pytest.approx(wb.Export(tmp_path / "out").mb, abs=0.01)
    result.save(tmp_path / "saved")
    again = wb.Study(folder).load(tmp_path / "saved").export("gguf")
    assert (again.folder / "model.gguf").read_bytes() == (tmp_path / "out/model.gguf").read_bytes()


def split_by(pattern, ignore_merges=False):
    def write(folder):
        tokenizer = tiny.make_tokenizer()
        steps = pre_tokenizers.Split(Regex(pattern), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)
        tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps])
        tokenizer.backend_tokenizer.model.ignore_merges = ignore_merges
        tokenizer.save_pretrained(folder)

    return write


def lower_case(folder):
    tokenizer = tiny.make_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.save_pretrained(folder)


LLAMA_3 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
T = tiny_tokenizers


def with_tokenizer(write, folder):
    tiny.make_model(num_hidden_layers=1).save_pretrained(folder)
    write(folder)
    return Checkpoint(folder, Store())


@pytest.mark.parametrize(
    "write",
    [T.byte_level, T.nfc, T.digits_apart, T.metaspace, T.mistral_with_symbols, T.gemma, split_by(LLAMA_3, True)],
)
def test_llama_cpp_reads_and_writes_as_the_sources_tokenizer(write, tmp_path):
    checkpoint = with_tokenizer(write, tmp_path)
    write_vocabulary(checkpoint, tmp_path / "model.gguf")
    assert find_target("gguf").tokenizer_fault(checkpoint.tokenizer, tmp_path) is None
    llama, source = llama_cpp.Llama(str(tmp_path / "model.gguf"), vocab_only=True, verbose=False), checkpoint.tokenizer
    texts = tiny.sentences(30, seed=5)
    assert [llama.tokenize(each.encode()) for each in texts] == [source.encode(each) for each in texts]
    assert llama.metadata["tokenizer.chat_template"] == source.chat_template
    assert llama.token_eos() == source.eos_token_id


@pytest.mark.parametrize(
    ("write", "words"),
    [(split_by(r"\w\w"), "its pre-tokenizer"), (lower_case, "its normalizer"), (T.older_llama_2, "llama.cpp reads")],
)
def test_a_tokenizer_that_it_would_misread_is_refused_before_any_rounding(write, words, tmp_path):
    with_tokenizer(write, tmp_path / "model")
    (result,) = wb.Study(tmp_path / "model", **TEXTS).add("q4_0")
    with pytest.raises(wb.UserError, match=words):
        result.export("gguf")
    assert not result._model.has_begun()


@pytest.mark.parametrize(
    ("kind", "changes", "recipe", "words"),
    [
        ("gpt2", {}, "int8", "of type 'gpt2'"),
        ("qwen3_moe", {"norm_topk_prob": False}, "float", "norm_topk_prob = False"),
        ("smollm3", {"no_rope_layers": [1, 0, 1, 0]}, "float", "every fourth"),
        ("qwen3", {"attention_bias": True}, "float", "a bias in model.layers.0.self_attn.o_proj"),
        ("llama", {"hidden_act": "relu"}, "float", "the activation 'relu'"),
        ("llama", {}, "auto", "Give auto the target gguf"),
        ("llama", {}, "qlora", "merge=True"),
        ("llama", {}, "fp8", "fp8 weights"),
        ("llama", {}, "q4_k", "_k needs a multiple of 256 inputs"),
        ("mixtral", {}, wb.Recipe(weights="q4_0", overrides={"experts.1.down_proj": "q8_0"}), "must have one format"),
    ],
)
def test_what_it_would_misread_is_refused_by_name(kind, changes, recipe, words, tmp_path):
    with pytest.raises(wb.UserError, match=words):
        open_study(make_model(kind, **changes), tmp_path).add({"refused": recipe})[0].check("gguf")


def test_a_sliding_window_that_it_ignores_limits_the_context(tmp_path):
    (result,) = open_study(make_model("mistral", sliding_window=32), tmp_path).add("float")
    export = result.export("gguf")
    assert gguf.GGUFReader(export.folder / "model.gguf").fields["llama.context_length"].contents() == 32
    assert export.manifest["context"] == 32 and "keep to 32 tokens" in str(export)
