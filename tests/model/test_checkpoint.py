import json
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from safetensors.torch import load_file, save_file

import workbench as wb
from tests import tiny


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
        ({"model_type": "gpt2"}, "gpt2"),
        ({"no_rope_layers": [1, 1, 0]}, "no_rope_layers"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"hidden_act": "relu"}, "relu"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "dynamic"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "gptq"}}, "already quantized"),
        ({"intermediate_size": 128}, "do not match"),
        ({"max_position_embeddings": 0}, "max_position_embeddings"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 0.0, "rope_theta": 1e4}}, "RoPE settings"),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": "1e4"}}, "rejects config.json"),
        ({"num_hidden_layers": 2}, "should be absent"),
    ],
)
def test_unsupported_config_is_refused_by_name(copy, options, named):
    config = copy / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | options))
    with pytest.raises(wb.UserError, match=named):
        wb.Study(copy)


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("model.safetensors", None, "Pickled weights are not read"),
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
    assert wb.Study(copy)._pipeline.checkpoint.special_tokens["eos_ids"] == [7, 9, 1]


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
