import json
import re

import pytest
import torch
import transformers

import workbench as wb
from tests import tiny, tiny_architectures
from workbench.measure.requests import Prompt, Request


def float_module(folder):
    return wb.Study(folder).add("float")[0].module("float")


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_matches_transformers_cached_and_uncached(family, tmp_path):
    oracle, tokens = tiny.make_model(family), tiny.random_tokens(2, 60)
    ours, want = float_module(tiny.save(oracle, tmp_path)), oracle(tokens).logits
    torch.testing.assert_close(ours(tokens), want, atol=1e-4, rtol=0)

    read, ends = ours.reader(), [5, 6, 20, 21, 22, 59, 60]
    got = [read(dict(enumerate(tokens[:, :end].tolist()))) for end in ends]
    torch.testing.assert_close(torch.stack(got, 1), want[:, [end - 1 for end in ends]], atol=1e-4, rtol=0)


def greedy(model, tokens, count):
    for _ in range(count):
        tokens = [*tokens, int(model(torch.tensor([tokens])).logits[0, -1].argmax())]
    return tokens[-count:]


@pytest.mark.parametrize("kind", ["gemma4_text", "gpt2", "lfm2", "mixtral"])
def test_prompts_of_any_lengths_are_continued_as_each_would_be_alone(kind, tmp_path):
    model, rows = tiny_architectures.make_model(kind), tiny.random_tokens(4, 30).tolist()
    prompts = [
        Prompt(row[:length], limit, []) for row, length, limit in zip(rows, (3, 30, 1, 14), (9, 2, 5, 7), strict=True)
    ]
    engine = wb.Study(tiny.save(model, tmp_path))._evaluator.stage(None, "float")
    assert engine.generate(prompts) == [greedy(model, each.tokens, each.limit) for each in prompts]


def test_rotary_frequencies_that_change_with_the_length(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    model = tiny_architectures.make_model("phi3", rope_parameters=rope, original_max_position_embeddings=16)
    engine, (text,) = (
        wb.Study(tiny.save(model, tmp_path))._evaluator.stage(None, "float"),
        tiny.random_tokens(1, 30).tolist(),
    )
    requests = [Request(text[:length], text[length : length + 1]) for length in (10, 16, 17, 29)]
    want = [
        model(torch.tensor([each.context])).logits[0, -1].log_softmax(-1)[each.continuation].item() for each in requests
    ]
    assert engine.likelihoods(requests)["logprob"] == pytest.approx(want, abs=1e-4)
    assert engine.generate([Prompt(text[:12], 10, [])]) == [greedy(model, text[:12], 10)]


def test_plain_llama_2_in_bf16_shards(tmp_path):
    plain = {"rope_parameters": None, "attention_bias": False, "mlp_bias": False, "tie_word_embeddings": False}
    tiny.save(tiny.make_model(num_key_value_heads=4, **plain).bfloat16(), tmp_path, max_shard_size="50KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    oracle = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    tokens = tiny.random_tokens(1, 40)
    torch.testing.assert_close(float_module(tmp_path)(tokens), oracle(tokens).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("original_names", [True, False])
def test_text_model_of_multimodal_gemma(tmp_path, original_names):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=tiny.COMMON | tiny.FAMILIES["gemma3_text"],
        vision_config=vision | {"image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
    )
    oracle, tokens = tiny.randomize(transformers.Gemma3ForConditionalGeneration(config)), tiny.random_tokens(1, 40)
    ours = float_module(tiny.save(oracle, tmp_path, save_original_format=original_names))
    torch.testing.assert_close(ours(tokens), oracle(tokens).logits, atol=1e-4, rtol=0)


def test_gemma_config_in_its_published_spelling(tmp_path):
    tiny.save(tiny.make_model("gemma3_text"), tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config = {key: value for key, value in config.items() if not re.search("rope|layer_types|pattern", key)}
    config |= {
        "rope_theta": 1000.0,
        "rope_local_base_freq": 100.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8},
    }
    config |= {"sliding_window_pattern": 2, "cache_implementation": "hybrid", "torch_dtype": "float32"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    tokens = tiny.random_tokens(1, 40)
    want = tiny.make_model("gemma3_text")(tokens).logits
    torch.testing.assert_close(float_module(tmp_path)(tokens), want, atol=1e-4, rtol=0)


def test_a_window_masked_a_few_queries_at_a_time_equals_transformers(tmp_path, monkeypatch):
    monkeypatch.setattr("workbench.model.passes._QUERIES_AT_ONCE", 5)
    oracle, tokens = tiny.make_model("gemma3_text"), tiny.random_tokens(2, 23)
    decoder = wb.Study(tiny.save(oracle, tmp_path)).add("float")[0].module("float")
    torch.testing.assert_close(decoder(tokens), oracle(tokens).logits, atol=1e-4, rtol=0)
