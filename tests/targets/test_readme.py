"""The Python in each export's README runs as it stands, and writes what transformers does."""

import re
import subprocess
import sys
import textwrap

import pytest
import torch

import workbench as wb
from tests import tiny


@pytest.mark.parametrize("target", ["xnnpack", "gguf", "compressed-tensors", "mlx-lm"])
def test_its_python_and_its_sizes(target, tmp_path, monkeypatch, capfd):
    pytest.importorskip({"gguf": "llama_cpp", "mlx-lm": "mlx_lm"}.get(target, "torch"))
    model, tokenizer = tiny.make_model("qwen3", num_hidden_layers=1, tie_word_embeddings=False), tiny.make_tokenizer()
    model.lm_head.weight[
        [not (each.isascii() and each.isalpha()) for each in tokenizer.batch_decode([[at] for at in range(320)])]
    ] = 0
    model.config.max_position_embeddings = 256
    (result,) = wb.Study(tiny.save(model, tmp_path / "model"), evaluation=wb.Text(windows=2, length=16)).add("float")
    export = result.export(target, tmp_path / "out")
    readme = (export.folder / "README.md").read_text()
    code = textwrap.dedent(
        re.search(r"## Python, from this folder\n\n(.*?)\n\nThe workbench's tests run", readme, re.S)[1]
    )

    monkeypatch.chdir(export.folder)
    capfd.readouterr()
    if target == "xnnpack":  # it sets its threads before it imports anything
        subprocess.run([sys.executable, "-c", code], check=True)
    else:
        exec(code, {})
    turn = [{"role": "user", "content": "Tell me a short story."}]
    tokens = torch.tensor([tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=False)])
    want = tokenizer.decode(model.generate(tokens, max_new_tokens=6)[0, tokens.shape[1] :], skip_special_tokens=True)
    assert len(want.strip()) > 3
    assert want.strip() in capfd.readouterr().out

    *files, (total, _) = re.findall(r"([\d.]+) MB  (.*)", readme)
    assert float(total) == pytest.approx(
        sum((export.folder / name).stat().st_size for _, name in files) / 1e6, abs=0.01
    )
    assert float(total) >= export.mb - 0.01
    assert "[user]QUESTION</s>[assistant]ANSWER</s>[user]NEXT QUESTION</s>[assistant]" in readme
