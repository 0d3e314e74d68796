"""Every feature on architectures that have no code here, against transformers."""

import json

import peft
import pytest
import torch
import transformers
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from safetensors.torch import load_file

import workbench as wb
from tests import task_files, tiny, tiny_architectures
from workbench.measure.requests import Prompt
from workbench.model.architecture import Dense

TEXTS = {"calibration": wb.Text(windows=24), "evaluation": wb.Text(windows=4)}
INT4 = wb.Recipe(weights=wb.Int(4, 32), embedding=None, head=None)
INT8 = wb.Recipe(weights=wb.Int(8), embedding=None, head=None)
QUESTIONS = [(start, end) for start in ("ab", "cd ef", "a b c d e f g h i j k l") for end in (" x", " x y", " z w")]


def open_study(model, folder, **options):
    return wb.Study(tiny.save(model, folder / "model"), **TEXTS | options)


def with_our_weights(folder, result):
    """transformers' model with what the codes stand for, put in place by looking for each float weight's values."""
    model, layers = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False), result._model.layers("prepare")
    matrices = [each for tensor in model.parameters() if tensor.ndim > 1 for each in tensor.view(-1, *tensor.shape[-2:])]
    for name in (name for name, scheme in result.plan.schemes.items() if scheme.weights):
        (place,) = (view for each in matrices for view in (each, each.T) if view.equal(layers.weight(name)))
        place.copy_(layers.codes(name).dequantize())
    return model


def assert_same(got, want):
    torch.testing.assert_close(got, want, atol=2e-4 * float(want.abs().max()), rtol=0)


@pytest.mark.parametrize("kind", tiny_architectures.ARCHITECTURES)
def test_every_feature_against_transformers(kind, tmp_path):
    model, tokens = tiny_architectures.make_model(kind), tiny.random_tokens(2, 40)
    study = open_study(model, tmp_path)
    trained = INT4.replace(adapter=wb.QLoRA(rank=4, steps=8, batch=8, checkpointing=len(kind) % 2 == 0))
    study.run({"nearest": INT4, "gptq": INT4.replace(rounding=wb.GPTQ()), "qlora": trained, "int8": INT8})
    rows, gptq = {row["recipe"]: row for row in study.compare().rows}, study["gptq"]
    assert rows["gptq"]["kl"] < 0.9 * rows["nearest"]["kl"]
    assert gptq.plan.parameters == pytest.approx(model.num_parameters(), abs=8)  # a few buffers are stored too

    # The stages, and their scores
    oracle = with_our_weights(tmp_path / "model", gptq)
    assert_same(gptq.module("float")(tokens), model(tokens).logits)
    assert_same(gptq.module("convert")(tokens), oracle(tokens).logits)
    windows = torch.from_numpy(study._pipeline.texts.evaluation.tokens)
    want, got = (each(windows).logits.log_softmax(-1) for each in (model, oracle))
    assert rows["gptq"]["kl"] == pytest.approx(float((want.exp() * (want - got)).sum(-1).mean()), rel=2e-3)

    # Adapters
    history = study["qlora"].training().rows
    assert min(row["validation"] for row in history if row["validation"]) < history[0]["validation"]
    study["qlora"].save_adapters(tmp_path / "adapters")
    if "mamba" not in json.dumps(model.config.to_dict()):  # PEFT refuses adapters on the output of such a block
        backbone = with_our_weights(tmp_path / "model", study["nearest"])
        adapted = peft.PeftModel.from_pretrained(backbone, tmp_path / "adapters")
        assert_same(study["qlora"].module()(tokens), adapted(tokens).logits)

    # Tasks and text
    requests = [Instance("loglikelihood", {}, each, index) for index, each in enumerate(QUESTIONS)]
    theirs = HFLM(oracle, tokenizer=tiny.make_tokenizer(), backend="causal").loglikelihood(requests)
    assert [each for each, _ in gptq.lm().loglikelihood(requests)] == pytest.approx([each for each, _ in theirs], abs=2e-3)
    assert (gptq.plan.architecture.largest_tree == 0) == (kind in tiny_architectures.CANNOT_SHARE)
    written = tokens[:1, :10]
    for _ in range(6):
        written = torch.cat([written, oracle(written).logits[:, -1:].argmax(-1)], 1)
    engine = study._pipeline.engine(gptq._model, "convert")
    assert engine.generate([Prompt(tokens[0, :10].tolist(), 6, [])]) == written[:, 10:].tolist()

    # A diagnosis finds the one layer that is rounded
    bad = list(gptq.plan.shapes)[-2]
    (damaged,) = study.add({"damaged": wb.Recipe(overrides={bad: wb.Int(2)})})
    diagnosis = damaged.diagnose(windows=4)
    assert diagnosis.rows[0]["layer"] == bad
    assert diagnosis.rows[0]["kl"] == pytest.approx(damaged.row()["kl"], rel=1e-3)

    # A server's checkpoint
    export = study["int8"].export("torchao")
    served, report = transformers.AutoModelForCausalLM.from_pretrained(export.folder, output_loading_info=True)
    assert not any(report.values())
    assert_same(served(tokens).logits, with_our_weights(tmp_path / "model", study["int8"])(tokens).logits)
