"""A chat model's default text has chats, and only their answers are scored."""

import json
from pathlib import Path

import pytest
import torch
import transformers

import workbench as wb
from tests import tiny

CHATS = Path(__file__).parents[2] / "data/corpus/evaluation-chats.jsonl"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save(tiny.make_model(num_hidden_layers=1, max_position_embeddings=512), tmp_path_factory.mktemp("chat"))


def with_template(model, template, folder):
    tiny.save(transformers.AutoModelForCausalLM.from_pretrained(model), folder)
    (folder / "chat_template.jinja").write_text(template) if template else (folder / "chat_template.jinja").unlink()
    return folder


def test_kl_and_perplexity_are_transformers_on_the_answers(model):
    study = wb.Study(model, evaluation=wb.Text(windows=4))
    (result,), windows, tokenizer = study.add("int4-rtn"), study._evaluator.texts.evaluation, tiny.make_tokenizer()
    question, answer = (turn["content"] for turn in json.loads(CHATS.read_text().splitlines()[0])["messages"])
    assert tokenizer.decode(windows.tokens[1]).startswith(f"[user]{question}</s>[assistant]{answer}</s>[user]")
    assert tokenizer.decode(windows.tokens[1, 1:][windows.counted[1, :-1]]).startswith(f"{answer}</s>")
    assert windows.counted.all(1).tolist() == [True, False, False, True]

    tokens, counted = torch.from_numpy(windows.tokens), torch.from_numpy(windows.counted)
    with torch.no_grad():
        want = transformers.AutoModelForCausalLM.from_pretrained(model)(tokens).logits.log_softmax(-1)
        got = result.module()(tokens).log_softmax(-1)
    kl, nll = (want.exp() * (want - got)).sum(-1), -got[:, :-1].gather(-1, tokens[:, 1:, None])[..., 0]
    row = result.row()
    assert row["kl"] == pytest.approx(float(kl[counted].mean()), 1e-3) == result.scores()["kl"].mean()
    assert row["perplexity"] == pytest.approx(float(nll[counted[:, :-1]].mean().exp()), 1e-3)
    assert "2 windows of built-in chats" in row["evaluation"]


@pytest.mark.parametrize("template", [None, "{{ raise_exception('Give a system turn') }}"])
def test_without_a_usable_template_it_is_the_corpus(template, model, tmp_path):
    folder = with_template(model, template, tmp_path)
    default, corpus = (wb.Study(folder, evaluation=each)._evaluator.texts.evaluation for each in ("default", "builtin"))
    assert (default.key, default.name, default.counted) == (corpus.key, corpus.name, None)


def test_a_baseline_from_the_corpus_alone_is_compared_on_its_own_tokens(llama, tmp_path):
    options = {"context": 64, "speed_tolerance": 0.99}
    wb.bench(str(llama), "int4-gptq", calibration="builtin", evaluation="builtin", out=tmp_path / "old.json", **options)
    (row,) = wb.bench(str(llama), "int4-gptq", baseline=tmp_path / "old.json", **options).rows
    assert (row["status"], row["kl"]) == ("ok", row["baseline_kl"])
