import numpy as np
import pytest
import torch

import workbench as wb
from tests import tiny
from workbench.targets.executorch.layers import packed_values

W4A8, INT8 = wb.PRESETS["int4-rtn"], wb.PRESETS["int8"]


def with_fault(recipe, layer):
    return recipe.replace(transform=lambda weight, name: weight.roll(1, 1) if name == layer else weight)


@pytest.mark.parametrize(
    ("layer", "rotation"),
    [("0.self_attn.q_proj", None), ("1.self_attn.v_proj", wb.QuaRot()), ("2.mlp.gate_proj", wb.OnlineHadamard())],
)
def test_a_planted_fault_is_ranked_first(study, layer, rotation):
    layer = f"model.layers.{layer}"
    found = study.add({"faulty": with_fault(W4A8.replace(rotation=rotation), layer)})[0].diagnose()
    assert found.rows[0]["layer"] == layer
    assert f"{layer} looks faulty" in found.verdict
    assert max(found.by_block, key=lambda row: row["kl"])["block"] == layer[:14]
    assert found.rows[0]["kl_weights"] > 10 * found.rows[0]["kl_activations"]


def test_a_fault_comes_first_even_where_it_costs_little(tmp_path):
    model, layer = tiny.make_model(), "model.layers.1.self_attn.o_proj"
    for tensor in model.get_submodule(layer).parameters():
        tensor *= 0.02
    clean, faulty = wb.Study(tiny.save(model, tmp_path)).add({"clean": W4A8, "faulty": with_fault(W4A8, layer)})
    assert not any(row["faulty"] for row in clean.diagnose().rows)
    first, second, *_ = (found := faulty.diagnose()).rows
    assert (first["layer"], first["kl"] < second["kl"], found.suggestion.transform) == (layer, True, None)
    assert f"{second['layer']} costs more" in found.verdict


def test_costs_are_those_of_quantizing_one_layer_in_transformers(llama):
    study = wb.Study(llama, evaluation="builtin")
    (result,) = study.add({"weights": wb.Recipe(weights=wb.Int(4, group=32))})
    found, quantized = result.diagnose(windows=16), result._model.layers("prepare")
    tokens = torch.from_numpy(study._evaluator.texts.evaluation.tokens)
    want, truths = tiny.make_model()(tokens).logits.log_softmax(-1), []
    rows = [row for row in found.rows if "layers" in row["layer"]]
    for row in rows:
        model = tiny.make_model()
        model.get_submodule(row["layer"]).weight.copy_(quantized.codes(row["layer"]).dequantize())
        truths.append(float((want.exp() * (want - model(tokens).logits.log_softmax(-1))).sum(-1).mean()))
        factor = 1.01 if row["measured"] else 4
        assert 1 / factor < row["kl"] / truths[-1] < factor
    assert np.corrcoef([row["kl_predicted"] for row in rows], truths)[0, 1] > 0.9
    assert sum(row["measured"] for row in rows) >= 4


def test_an_outlier_channel_is_named_and_the_suggestion_helps(tmp_path):
    model = tiny.make_model()
    mlp = model.model.layers[1].mlp
    mlp.up_proj.weight[7] *= 1000
    mlp.up_proj.bias[7] *= 1000
    mlp.down_proj.weight[:, 7] /= 1000
    study = wb.Study(tiny.save(model, tmp_path)).run("int8")
    found = study["int8"].diagnose()
    top = found.rows[0]
    assert (top["layer"], top["outlier_channel"]) == ("model.layers.1.mlp.down_proj", 7)
    assert top["outlier_ratio"] > 300
    assert "through its activations" in found.verdict
    study.run({"suggested": found.suggestion})
    assert study["suggested"].row()["kl"] < study["int8"].row()["kl"] / 4


def test_a_coarse_layer_is_promoted(study):
    study.run({"coarse": INT8.replace(overrides={"layers.0.mlp.up_proj": wb.Int(2)})})
    found = study["coarse"].diagnose()
    assert found.suggestion.scheme("model.layers.0.mlp.up_proj").weights == wb.Int(8)


def test_tokens_positions_and_generations(study):
    (result,) = study.add("int4-rtn")
    found = result.diagnose(prompts=["<b>one", "two"])
    tokens = torch.from_numpy(study._evaluator.texts.long_evaluation(3, 64).tokens)
    want, got = tiny.make_model()(tokens).logits.log_softmax(-1), result.module()(tokens).log_softmax(-1)
    kl, worst = (want.exp() * (want - got)).sum(-1), found.worst_tokens[0]
    assert [row["kl"] for row in found.by_position] == pytest.approx(kl.view(3, 8, 8).mean((0, 2)).tolist(), rel=0.05)
    assert worst["kl"] == pytest.approx(float(kl[:, :-1].max()), rel=0.05)
    tokenizer = tiny.make_tokenizer()
    assert worst["expected"] == tokenizer.decode([want[worst["window"], worst["position"]].argmax()])

    for row in found.generations:
        prompt = tokenizer(f"[user]{row['prompt']}</s>[assistant]", return_tensors="pt").input_ids
        text = tiny.make_model().generate(prompt, max_new_tokens=24, do_sample=False)[0, prompt.shape[1] :]
        assert row["before"][0] == row["after"][0] == tokenizer.decode(text[: row["diverges_at"]])
    page = found._repr_html_()
    assert "<mark>" in page
    assert ("<b>" in page, "&lt;b&gt;" in page) == (False, True)
    assert all(line.isprintable() for line in repr(found).split("\n"))


@pytest.mark.parametrize("layer", ["model.layers.1.self_attn.k_proj", "model.layers.2.mlp.down_proj"])
def test_damage_in_the_exported_file_is_found(study, tmp_path, layer):
    (result,) = study.add("int4-rtn")
    export = result.export("xnnpack", tmp_path, context=64, prefill=16)
    assert "byte for byte. No linear layer differs" in result.diagnose(export, "convert").verdict

    data, codes = (tmp_path / "model.ptd").read_bytes(), packed_values(result._model.codes()(layer)).numpy().tobytes()
    (tmp_path / "model.ptd").write_bytes(data.replace(codes, codes[::-1]))
    found = result.diagnose(export, "convert")
    assert (found.rows[0]["layer"], found.rows[1]["kl"], found.suggestion) == (layer, 0, None)
    assert "is damaged" in found.verdict
    assert min(row["kl"] for row in found.by_position) > 0.2 * found.rows[0]["kl"]


def test_convert_against_prepare_and_refusals(study):
    (result,) = study.add("int4-rtn")
    assert "No linear layer differs" in result.diagnose("convert", "prepare").verdict
    with pytest.raises(wb.UserError, match="stage before prepare"):
        result.diagnose("prepare", "convert")


def test_recipes_share_the_float_run_and_get_their_own_figures(llama, tmp_path):
    def diagnose(recipe, store, context=32):
        study = wb.Study(llama, evaluation=wb.Text(windows=2), store=tmp_path / store)
        return study.add(recipe)[0].diagnose(context=context).by_position

    assert diagnose("int8", "used") != diagnose("int4-rtn", "used") == diagnose("int4-rtn", "new")
    assert len(list(tmp_path.glob("used/*/references/*/"))) == 1
    assert diagnose("int4-rtn", "used", 48) == diagnose("int4-rtn", "another", 48)
