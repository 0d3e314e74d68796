"""Every feature on architectures that have no code here, against transformers."""

import json

import peft
import pytest
import torch
import transformers
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

import workbench as wb
from tests import tiny, tiny_architectures
from workbench.display import plots
from workbench.measure.requests import Prompt

TEXTS = {"calibration": wb.Text("builtin", windows=24), "evaluation": wb.Text("builtin", windows=4)}
INT4 = wb.Recipe(weights=wb.Int(4, 32), embedding=None, head=None)
INT8 = wb.Recipe(weights=wb.Int(8), embedding=None, head=None)
QUESTIONS = [(start, end) for start in ("ab", "cd ef", "a b c d e f g h i j k l") for end in (" x", " x y", " z w")]


def open_study(model, folder, **options):
    return wb.Study(tiny.save(model, folder / "model"), **TEXTS | options)


def with_our_weights(folder, result):
    """transformers' model with what the codes stand for, put in place by looking for each float weight's values."""
    model, layers = (
        transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False),
        result._model.layers("prepare"),
    )
    matrices = [
        each for tensor in model.parameters() if tensor.ndim > 1 for each in tensor.view(-1, *tensor.shape[-2:])
    ]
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
    windows = torch.from_numpy(study._evaluator.texts.evaluation.tokens)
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
    assert [each for each, _ in gptq.lm().loglikelihood(requests)] == pytest.approx(
        [each for each, _ in theirs], abs=2e-3
    )
    assert (gptq.plan.architecture.largest_tree == 0) == (kind in tiny_architectures.CANNOT_SHARE)
    written = tokens[:1, :10]
    for _ in range(6):
        written = torch.cat([written, oracle(written).logits[:, -1:].argmax(-1)], 1)
    engine = study._evaluator.engine(gptq._model, "convert")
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


def test_what_stays_in_float_and_what_was_left_out_is_said(tmp_path):
    study = open_study(tiny_architectures.make_model("qwen3_5_moe_text"), tmp_path)
    (result,) = study.add({"all": INT4.replace(rotation=wb.QuaRot(), scaling=wb.AWQ())})
    notes = " ".join(result.notes())
    for words in (
        "No R2",
        "No channel scales for",
        "the experts",
        "as routers",
        "mlp.gate",
        "convolutions",
        "linear_attn.conv1d",
    ):
        assert words in notes
    assert "experts.down" in [label.get_text().removeprefix("mlp.") for label in heat_map_labels(result)]
    for target in ("vulkan", "coreml", "mlx", "qnn"):
        with pytest.raises(wb.UserError, match="only models of the Llama kind, and this one is of type 'qwen3_5_moe"):
            result.export(target)
    for recipe in ("16a8w", wb.PRESETS["auto"].replace(max_mb=1)):
        with pytest.raises(wb.UserError, match=r"Llama kind|mixture of experts.* Use the target gguf"):
            study.add({"refused": recipe})


def heat_map_labels(result):
    return plots.heat_map(result.diagnose(windows=2).rows, "kl", "KL").get_yticklabels()


@pytest.mark.parametrize("rounding", [wb.GPTQ(), wb.GPTQ(refit=0), wb.GPTQ(loss_aware=True)])
def test_an_expert_that_few_tokens_reach_is_no_worse_for_gptq(rounding, tmp_path):
    """Here 128 tokens are shared among 64 experts, so some get none."""
    model = tiny_architectures.make_model("qwen3_moe", num_experts=64, num_experts_per_tok=1, num_hidden_layers=1)
    study = open_study(model, tmp_path, calibration=wb.Text(windows=2))
    results = study.add({"nearest": INT4, "gptq": INT4.replace(rounding=rounding)})
    experts = [name for name in results[0].plan.shapes if ".experts." in name]
    nearest, gptq = (
        torch.stack([(layers.codes(name).dequantize() - layers.weight(name)).norm() for name in experts])
        for layers in (each._model.layers("prepare") for each in results)
    )
    assert len(experts) == 128
    assert (gptq / nearest).max() < 1.2  # trusting those few tokens doubles the error of some
    assert gptq.sum() < nearest.sum()


@pytest.mark.parametrize(
    ("kind", "preset"), [("granitemoe", "int8"), ("qwen3_5_moe_text", "fp8-weight-only"), ("gpt2", "int8")]
)
def test_the_device_stage_of_a_servers_checkpoint(kind, preset, tmp_path):
    model = tiny_architectures.make_model(kind)
    (result,) = open_study(model, tmp_path).add({"served": wb.PRESETS[preset].replace(embedding=None, head=None)})
    export = result.export("torchao")
    parity = result.parity(export)
    assert parity.blamed in (None, "prepare")
    assert parity.rows[-1]["kl"] < 1.5 * parity.rows[-2]["kl"]
    assert ("no torchao kernel" in str(parity.rows[-1]["caveat"])) == (kind == "gpt2")
    assert kind == "gpt2" or export.mb < 0.6 * 4e-6 * model.num_parameters()
    if not result.recipe.activations:  # each choice starts again from its question
        requests = [Instance("loglikelihood", {}, each, index) for index, each in enumerate(QUESTIONS)]
        want, got = ([each for each, _ in result.lm(stage).loglikelihood(requests)] for stage in ("convert", export))
        assert got == pytest.approx(want, abs=1e-2)


@pytest.mark.parametrize("kind", ["qwen3_5", "mistral3", "gemma4"])
def test_the_text_model_of_a_multimodal_one_is_quantized_and_its_towers_are_carried(kind, tmp_path):
    model, tokens = tiny_architectures.with_a_tower(kind), tiny.random_tokens(2, 30) % 300
    (result,) = open_study(model, tmp_path).add({"int8": INT8})
    assert_same(result.module("float")(tokens), model(input_ids=tokens).logits)
    served = transformers.AutoModelForImageTextToText.from_pretrained(result.export("torchao").folder)
    assert_same(served(input_ids=tokens).logits, result.module()(tokens))
    towers = {name: each for name, each in model.state_dict().items() if "vis" in name}
    assert len(towers) > 10
    assert all(served.state_dict()[name].equal(each) for name, each in towers.items())


def test_small_tensors_in_fp32_beside_16_bit_ones_keep_their_precision(tmp_path):
    model, tokens = tiny_architectures.make_model("gemma4_text"), tiny.random_tokens(2, 30)
    for parameter in (each for each in model.parameters() if each.ndim == 2):
        parameter.data = parameter.data.bfloat16()
    (result,) = open_study(model, tmp_path).add("float")
    assert_same(result.module("float")(tokens), model.float()(tokens).logits)
