import json
import os
import shutil
import subprocess
import sys
import threading
from contextlib import nullcontext
from http.server import BaseHTTPRequestHandler, HTTPServer

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import workbench as wb
from tests import tiny, tiny_architectures


@pytest.fixture
def copy(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "modèle copy")


def edit_weights(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"model_type": "not_yet"}, "has no model of type 'not_yet'"),
        ({"model_type": "t5"}, "not a causal language model"),
        ({"model_type": "bert"}, "a token sees those after it"),
        ({"model_type": "gpt2"}, "do not match"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "code of its own"),
        ({"architectures": ["OwnLlama"], "auto_map": {"AutoModelForCausalLM": "own.OwnLlama"}}, "code of its own"),
        ({"quantization_config": {"quant_method": "gptq"}}, "already quantized"),
        ({"intermediate_size": 128}, "do not match"),
        ({"max_position_embeddings": 0}, "max_position_embeddings"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 0.0, "rope_theta": 1e4}}, "RoPE settings"),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": "1e4"}}, "rejects config.json"),
        ({"num_hidden_layers": 2}, "should be absent"),
        ({"num_hidden_layers": 2, "hidden_act": "relu"}, "should be absent"),
        ({"intermediate_size": 128, "hidden_act": "relu"}, "do not match"),
    ],
)
def test_unsupported_config_is_refused_by_name(copy, options, named):
    config = copy / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | options))
    with pytest.raises(wb.UserError, match=named):
        wb.Study(copy)


def assert_logits_are_transformers(folder):
    (result,), tokens = wb.Study(folder).add("float"), tiny.random_tokens(2, 30)
    want = transformers.AutoModelForCausalLM.from_pretrained(folder)(tokens).logits
    torch.testing.assert_close(result.module("float")(tokens), want, atol=2e-4, rtol=0)
    return result


@pytest.mark.parametrize(
    ("options", "obstacle"),
    [
        ({"trained_by": "us", "version": 2, "rope_interleaved": True, "attn_logit_softcapping": 5.0}, None),
        ({"auto_map": {"AutoModelForCausalLM": "copy.LlamaForCausalLM"}}, None),
        ({"hidden_act": "relu"}, "relu"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "dynamic"),
        ({"sliding_window": 64}, "sliding_window"),
    ],
)
def test_any_config_gives_transformers_logits_and_vulkan_refuses_only_what_matters(copy, options, obstacle):
    config = copy / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | options))
    result = assert_logits_are_transformers(copy)
    with pytest.raises(wb.UserError, match=obstacle) if obstacle else nullcontext():
        result.check("vulkan")


def test_a_config_cannot_choose_a_kernel_from_the_hub(copy):
    options = {"hidden_act": "relu", "attn_implementation": "owner/kernel", "_attn_implementation": "owner/kernel"}
    (config := copy / "config.json").write_text(json.dumps(json.loads(config.read_text()) | options))
    assert wb.Study(copy)._evaluator.checkpoint.skeleton("cpu").model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("layout", ["no prefix", "pickled", "pickled shards"])
def test_weights_as_older_tools_saved_them(kind, layout, tmp_path):
    model = tiny.make_model() if kind == "llama" else tiny_architectures.make_model(kind)
    (tiny.save(model, tmp_path) / "model.safetensors").unlink()
    tensors = model.state_dict()
    if layout == "no prefix":
        save_file(model.base_model.state_dict(), tmp_path / "model.safetensors")
    elif layout == "pickled shards":
        shards = {name: f"pytorch_model-0000{1 + len(name) % 2}-of-00002.bin" for name in tensors}
        for shard in set(shards.values()):
            torch.save({name: each for name, each in tensors.items() if shards[name] == shard}, tmp_path / shard)
        (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    else:
        torch.save(tensors, tmp_path / "pytorch_model.bin")
    assert assert_logits_are_transformers(tmp_path).plan.shares_head


def test_a_pickle_that_cannot_be_read_safely_is_named_as_old(copy):
    (copy / "model.safetensors").unlink()
    torch.save({"weight": torch.ones(2)}, copy / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    with pytest.raises(wb.UserError, match=r"before PyTorch 1\.6"):
        wb.Study(copy)


def test_code_in_a_pickle_is_not_run(copy):
    class WithCode:
        def __reduce__(self):
            return os.mkdir, (str(copy / "ran"),)

    (copy / "model.safetensors").unlink()
    torch.save({"weight": WithCode()}, copy / "pytorch_model.bin")
    with pytest.raises(wb.UserError, match="holds code"):
        wb.Study(copy)
    assert not (copy / "ran").exists()


def test_a_revision_a_subfolder_and_adapters_from_the_hubs_cache(llama, one_block, tmp_path):
    """The hub's client, offline, reads what it has stored."""
    for repository, branch, commit, folder, inside in [
        ("base", "main", "a" * 40, llama, ""),
        ("base", "v2", "b" * 40, one_block, "runs/last"),
        ("tuned", "main", "c" * 40, None, ""),
    ]:
        (root := tmp_path / f"models--owner--{repository}").joinpath("refs").mkdir(parents=True, exist_ok=True)
        (root / "refs" / branch).write_text(commit)
        if folder:
            shutil.copytree(folder, root / "snapshots" / commit / inside)
    lora = peft.LoraConfig(target_modules=["q_proj"], revision="v2")
    peft.get_peft_model(tiny.make_model(num_hidden_layers=1), lora).save_pretrained(root / "snapshots" / commit)
    config = root / "snapshots" / commit / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": "owner/base/runs/last"}))
    code = (
        "import workbench as wb\n"
        "for name in ('owner/base', 'owner/base/runs/last@v2', 'owner/tuned'):\n"
        "    each = wb.Study(name)._evaluator.checkpoint\n"
        "    print(each.revision[0], len(each.architecture.blocks))"
    )
    settings = os.environ | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run([sys.executable, "-c", code], env=settings, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["a 3", "b 1", "c 1"], done.stderr


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("model.safetensors", None, "no model.safetensors or pytorch_model.bin"),
        ("tokenizer.json", None, "no tokenizer"),
        ("config.json", b"{", "config.json"),
    ],
)
def test_broken_files_are_named(copy, file, content, cause):
    (copy / file).write_bytes(content) if content else (copy / file).unlink()
    with pytest.raises(wb.UserError, match=cause):
        wb.Study(copy)


@pytest.mark.parametrize("folder", ["/absent/model", "~absent/model"])
def test_missing_folder_is_not_looked_up_on_the_hub(folder):
    with pytest.raises(wb.UserError, match=r"not a folder\. Give"):
        wb.Study(folder)


def test_end_tokens_include_the_tokenizers_own(copy):
    (copy / "generation_config.json").write_text('{"eos_token_id": [7, 9]}')
    (copy / "config.json").write_text(json.dumps(json.loads((copy / "config.json").read_text()) | {"eos_token_id": 7}))
    assert wb.Study(copy)._evaluator.checkpoint.special_tokens["eos_ids"] == [7, 9, 1]


def test_an_index_without_its_shards_names_is_named(copy):
    (copy / "model.safetensors").rename(copy / "first.safetensors")
    (copy / "model.safetensors.index.json").write_text('{"weight_map": null}')
    with pytest.raises(wb.UserError, match="no weight_map"):
        wb.Study(copy)


def test_an_end_token_given_as_text_is_named(copy):
    (copy / "generation_config.json").write_text('{"eos_token_id": "</s>"}')
    with pytest.raises(wb.UserError, match="'</s>' as a start or end token"):
        wb.Study(copy).add("int8")[0].export("xnnpack")


def test_nan_weights_are_named(copy):
    edit_weights(copy, lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"][3].fill_(torch.nan))
    with pytest.raises(wb.UserError, match=r"layers\.1\.mlp\.up_proj.*NaN"):
        wb.Study(copy).run("int8")


def test_changed_weights_never_give_stored_results(copy):
    before = (opened := wb.Study(copy).run("int8"))["int8"].row()["kl"]
    edit_weights(copy, lambda tensors: tensors["model.norm.weight"].mul_(2))
    assert wb.Study(copy).run("int8")["int8"].row()["kl"] > 2 * before
    with pytest.raises(wb.UserError, match="changed after"):
        opened.run({"new": wb.Recipe(weights=wb.Int(7))})


def test_head_trained_apart_wins_over_a_config_that_says_tied(copy):
    oracle = tiny.make_model(tie_word_embeddings=False)
    save_file(oracle.state_dict(), copy / "model.safetensors")
    tokens = tiny.random_tokens(1, 9)
    result = wb.Study(copy).add("int8")[0]
    assert not result.plan.shares_head
    torch.testing.assert_close(result.module("float")(tokens), oracle(tokens).logits, atol=1e-4, rtol=0)


def test_weights_that_were_cut_short_are_named(copy):
    (file := copy / "model.safetensors").write_bytes(file.read_bytes()[:-100])
    with pytest.raises(wb.UserError, match="cut short"):
        wb.Study(copy)


@pytest.mark.parametrize(
    ("code", "cause"), [("GatedRepo", "is gated"), ("RepoNotFound", "has no such model"), (None, "cannot be reached")]
)
def test_the_hubs_refusals_are_told_apart_and_never_show_the_token(tmp_path, code, cause):
    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(403 if code == "GatedRepo" else 404)
            self.send_header("X-Error-Code", code)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever if code else hub.server_close, daemon=True).start()
        settings = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HOME": str(tmp_path), "NO_PROXY": "*"}
        command = [sys.executable, "-m", "workbench", "compare", "owner/name", "--recipe", "int8"]
        done = subprocess.run(command, env=settings | {"HF_TOKEN": "hf_secret"}, capture_output=True, text=True)
        if code:
            hub.shutdown()
    assert (done.returncode, len(done.stderr.splitlines()), "hf_secret" in done.stderr) == (2, 1, False)
    assert cause in done.stderr
