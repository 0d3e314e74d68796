"""A model that is a folder of adapters, or has them beside its weights, against PEFT."""

import json
import shutil

import peft
import pytest
import torch
import transformers

import workbench as wb
from tests import tiny, tiny_architectures

TOKENS = tiny.random_tokens(2, 20)


def tune(base, folder, added_tokens=0, pickled=False, **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    if added_tokens:
        model.resize_token_embeddings(tiny.VOCABULARY + added_tokens, mean_resizing=False)
    settings = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "init_lora_weights": False} | options
    tuned = peft.get_peft_model(model, peft.LoraConfig(**settings)).eval()
    with torch.no_grad():
        for parameter in (each for each in tuned.parameters() if each.requires_grad):
            parameter.add_(0.05 * torch.randn_like(parameter))
    tuned.save_pretrained(folder, safe_serialization=not pickled)
    return tuned.requires_grad_(False)


def check_logits(model, want):
    (result,) = wb.Study(model, evaluation=wb.Text(windows=2)).add("float")
    torch.testing.assert_close(result.module("float")(TOKENS), want, atol=3e-4, rtol=0)
    return result


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "bias": "all"}),
        ("llama", {"pickled": True}),
        ("llama", {"modules_to_save": ["lm_head", "model.norm"]}),  # which unties it
        ("llama", {"target_modules": ["embed_tokens", "v_proj"]}),
        ("mistral", {"modules_to_save": ["embed_tokens", "lm_head"], "added_tokens": 8}),
        ("gpt2", {"fan_in_fan_out": True, "modules_to_save": ["ln_f"]}),
        ("phi3", {"modules_to_save": ["embed_tokens", "lm_head"], "added_tokens": 8}),
        ("qwen3_5_text", {}),  # with adapters on layers that stay in float
    ],
)
def test_a_folder_of_adapters_is_a_model(kind, options, tmp_path):
    base = tiny.save((tiny if kind in tiny.FAMILIES else tiny_architectures).make_model(kind), tmp_path / "base")
    want = tune(base, tmp_path / "tuned", **options)(TOKENS).logits
    export = check_logits(tmp_path / "tuned", want).export("torchao")
    served = transformers.AutoModelForCausalLM.from_pretrained(export.folder)
    torch.testing.assert_close(served(TOKENS).logits, want, atol=3e-4, rtol=0)


def test_adapters_beside_the_weights_are_applied_and_never_give_the_bases_results(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model")
    before = (opened := wb.Study(folder).run("int8"))["int8"].row()["perplexity"]
    tune(llama, folder)
    check_logits(folder, transformers.AutoModelForCausalLM.from_pretrained(folder)(TOKENS).logits)
    assert wb.Study(folder).run("int8")["int8"].row()["perplexity"] != before
    with pytest.raises(wb.UserError, match="changed after"):
        opened.run({"new": wb.Recipe(weights=wb.Int(7))})


def test_the_adapters_own_tokenizer_wins_and_their_base_may_have_moved_with_them(llama, tmp_path):
    base = shutil.copytree(llama, tmp_path / "there/base")
    want = tune(base, tmp_path / "there/tuned")(TOKENS).logits
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<|done|>"})
    tokenizer.save_pretrained(tmp_path / "there/tuned")
    tuned = (tmp_path / "there").rename(tmp_path / "here") / "tuned"
    assert check_logits(tuned, want).export("torchao").manifest["eos_ids"] == [1, tokenizer.eos_token_id]
    (tmp_path / "a.txt").write_text("Some text.")
    assert wb.preview(tuned, tmp_path / "a.txt").rows[0]["text"] == "Some text."


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"base_model_name_or_path": "/absent/model"}, "adapter_config.json names.*not a folder"),
        ({"base_model_name_or_path": None}, "name no model"),
        ({"base_model_name_or_path": "{other}"}, "which this model lacks"),
        ({"base_model_name_or_path": "{tuned}"}, "has adapters too"),
        ({"use_dora": True}, "use_dora.*merge the adapters"),
    ],
)
def test_adapters_that_cannot_be_applied_are_refused(llama, one_block, tmp_path, change, words):
    tune(llama, tmp_path)
    text = json.dumps(json.loads((file := tmp_path / "adapter_config.json").read_text()) | change)
    file.write_text(text.replace("{other}", str(one_block)).replace("{tuned}", str(tmp_path)))
    with pytest.raises(wb.UserError, match=words):
        wb.Study(tmp_path)


def test_a_recipe_cannot_keep_whole_tensors_apart_and_says_what_can(study, llama, tmp_path):
    tune(llama, tmp_path, modules_to_save=["lm_head"])
    with pytest.raises(wb.UserError, match="give their folder as the study's model"):
        study.add({"tuned": wb.Recipe(adapter=wb.PEFT(tmp_path))})
