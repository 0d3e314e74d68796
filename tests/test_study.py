import subprocess
import sys

import pytest
import torch
from matplotlib.figure import Figure

import workbench as wb
from tests import tiny

RECIPES = ["float", "fp8", "int8", "int4-rtn", "int4-gptq"]


def test_comparison_ranks_and_marks_the_front(study):
    comparison = study.run(RECIPES).compare()
    frame = comparison.to_frame().set_index("recipe")
    assert list(frame.index) == RECIPES
    first, second, *close, last = frame.sort_values("rank").index
    assert (first, second, set(close), last) == ("float", "int8", {"fp8", "int4-gptq"}, "int4-rtn")
    assert frame.sort_values("rank").kl.is_monotonic_increasing
    assert list(frame.index[frame.pareto]) == ["float", "int8", "int4-gptq"]
    assert list(frame.index[frame.emulated]) == ["fp8"]
    assert ((frame.kl_low <= frame.kl) & (frame.kl <= frame.kl_high)).all()
    assert frame.evaluation.str.contains("model-written").all()
    assert {text.get_text() for text in comparison.plot(Figure().add_subplot()).texts} == set(RECIPES)


@pytest.mark.parametrize(
    "preset",
    [name for name, each in wb.PRESETS.items() if type(each.activations) is not wb.Static and not each.target]
    + ["q4_0"],
)
def test_prepare_and_convert_agree(llama, wide, preset):
    """Static activations are the exception: only convert rounds them. One preset stands for llama.cpp's."""
    (result,) = wb.Study(wide if preset == "int4-server" else llama).add(preset)
    assert abs(result.scores("prepare")["kl"] - result.scores("convert")["kl"]).max() <= 1e-6


def test_best_respects_target_and_size(llama):
    study = wb.Study(llama, calibration="builtin", evaluation="builtin")
    behind_fp8 = wb.PRESETS["int4-gptq"].replace(rounding=wb.GPTQ(scale_search=False))
    study.run(["float", "fp8", "int4-rtn"]).run({"int4-gptq": behind_fp8})
    assert study.best().name == "fp8"
    assert study.best(target="xnnpack").name == "int4-gptq"
    assert "the lead is real" in study.best(max_mb=study["int4-rtn"].mb).reason
    with pytest.raises(wb.UserError, match="No recipe fits"):
        study.best(max_mb=0.01)
    with pytest.raises(wb.UserError, match="Unknown target"):
        study.best(target="tpu")


def test_one_bad_recipe_is_refused_before_any_runs(llama, tmp_path):
    with pytest.raises(wb.UserError, match="Recipe 'wide'"):
        wb.Study(llama, store=tmp_path).run({"fine": "int8", "wide": wb.Recipe(weights=wb.Int(4, 128))})
    assert not list(tmp_path.glob("*/codes"))


def test_labels_stay_text(study):
    label = r"<script>$\broken$</script>"
    for view in (study.run({label: "int8"}), study.compare(), study.best()):
        assert "<script>" not in view._repr_html_()
        assert "&lt;script&gt;" in view._repr_html_()
        assert label in repr(view)


def run_python(code, *arguments):
    return subprocess.run([sys.executable, "-c", code, *arguments], check=True, capture_output=True, text=True).stdout


def test_stored_results_need_no_heavy_import(study, llama):
    want = repr(study.run(RECIPES).compare())
    code = """
import sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "datasets", "executorch"]))
import workbench as wb
print(wb.Study(sys.argv[1]).run(sys.argv[2:]).compare())
"""
    assert run_python(code, llama, *RECIPES).strip() == want


def test_without_executorch_only_the_device_stage_is_missing(llama, tmp_path):
    code = """
import sys
sys.modules["executorch"] = None
import workbench as wb
print(wb.Study(sys.argv[1], store=sys.argv[2]).add("int8")[0].parity("xnnpack"))
"""
    output = " ".join(run_python(code, llama, tmp_path).split())
    assert "The device stage did not run" in output
    assert "pip install executorch" in output


@pytest.mark.parametrize("stage", ["float", "prepare"])
def test_a_module_can_be_trained(study, stage):
    model = study.add("int4-rtn")[0].module(stage)
    with torch.enable_grad():
        model(torch.arange(8)[None]).square().mean().backward()
    assert all(parameter.grad.any() for parameter in model.layers.parameters())


def test_each_perplexity_says_what_it_is_per_and_on_which_windows(llama, tmp_path):
    study = wb.Study(llama, evaluation=wb.Text(windows=3, length=32)).run(["int8"])
    shown = " ".join(str(study.compare()).split())
    assert ("perplexity is per token" in shown, "3 windows of 32 tokens" in shown) == (True, True)
    (tmp_path / "pages.jsonl").write_text('{"page": "One two three."}\n{"page": "Four five."}')
    assert {row["metric"] for row in study.tasks(f"wikitext={tmp_path / 'pages.jsonl'}").rows} == {"word_perplexity"}


def test_a_bf16_checkpoint_calibrated_on_one_repeated_token_has_the_same_weights_in_both_stages(tmp_path):
    model = tiny.make_model(num_hidden_layers=1)
    model.model.layers[0].input_layernorm.weight[3] = 0  # a dead channel
    (tmp_path / "poor.txt").write_text("~" * 400)
    study = wb.Study(tiny.save(model.bfloat16(), tmp_path / "model"), calibration=tmp_path / "poor.txt")
    (result,) = study.add("int4-gptq")
    prepared, converted = (result._model.layers(stage) for stage in ("prepare", "convert"))
    for layer in prepared.architecture.matrices("model.layers.0"):
        assert prepared.linear(layer).effective_weight().equal(converted.linear(layer).weight.dequantize())
    assert 0 < result.row()["kl"] < 1
