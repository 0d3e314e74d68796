"""Choosing a result: by the size of the real files, with every recipe that is passed over named."""

import json

import pytest

import workbench as wb
from tests import tiny
from workbench.targets import TARGETS

WEIGHT_ONLY = wb.Recipe(weights=wb.Int(4, 32))
RECIPES = {
    "xnnpack": ["int8", "int4-rtn"],
    "torchao": ["int8", "fp8-weight-only"],
    "qnn": ["16a8w", wb.PRESETS["16a4w"].replace(rounding=wb.Nearest())],
} | {target: [WEIGHT_ONLY] for target in ("vulkan", "coreml", "mlx", "gguf", "compressed-tensors", "mlx-lm")}


def on_disk(folder):
    patterns = ("*.pte", "*.ptd", "*.gguf", "*.safetensors", "config.json")
    return sum(file.stat().st_size for pattern in patterns for file in folder.glob(pattern)) / 1e6


@pytest.mark.parametrize("target", TARGETS)
def test_the_size_that_is_limited_ranked_and_shown_is_that_of_the_files(target, one_block, tmp_path):
    if missing := TARGETS[target].missing():
        pytest.skip(missing)
    study, lengths = wb.Study(one_block, evaluation=wb.Text(windows=2)), {"prefill": 1} if target == "qnn" else {}
    results = study.add(dict(zip("ab", RECIPES[target], strict=False)))
    sizes = {each.name: on_disk(each.export(target, tmp_path / each.name, **lengths).folder) for each in results}
    smallest = min(sizes, key=sizes.get)
    for result in results:
        least, most = TARGETS[target].size(result.plan)
        assert least <= sizes[result.name] <= most
    assert study.best(target=target, prefer="size", **lengths).name == smallest

    best = study.best(target=target, max_mb=sizes[smallest], **lengths)
    assert (best.name, best.mb, best.row()["mb"]) == (smallest, sizes[smallest], sizes[smallest])
    assert best.left_out.keys() == sizes.keys() - {smallest}
    with pytest.raises(wb.UserError, match=f"No recipe fits .* The smallest, {smallest}, takes") as refusal:
        study.best(target=target, max_mb=sizes[smallest] - 1e-6, **lengths)
    assert sizes[smallest] <= float(str(refusal.value).split("takes ")[1].split()[0]) < 1.001 * sizes[smallest]


def test_every_recipe_that_is_left_out_is_named_with_the_reason(study):
    study.run(["float", "fp8", "int8", "int4-gptq", "int4-rtn"])
    size, kl = study["int4-gptq"].export("xnnpack").mb, study["int4-gptq"].row()["kl"]
    best = study.best(target="xnnpack", max_mb=size, max_kl=kl)
    assert best.name == "int4-gptq"
    reasons = {"float": "not quantized", "fp8": "XNNPACK cannot run", "int8": "MB", "int4-rtn": "needs KL of at most"}
    assert best.left_out.keys() == reasons.keys()
    for name, words in reasons.items():
        assert words in best.left_out[name]
        assert f"Left out: {name}. {best.left_out[name]}" in best.reason
        assert f"Left out: {name}." in best._repr_html_()


def test_the_closest_recipe_that_a_refusal_names_is_one_that_fits(one_block):
    study = wb.Study(one_block, evaluation=wb.Text(windows=2))
    study.run(["int8", "int4-rtn"])
    size = study["int8"].export("xnnpack").mb - 1e-6
    with pytest.raises(wb.UserError, match="The closest, int4-rtn,"):
        study.best(target="xnnpack", max_mb=size, max_kl=1e-12)
    with pytest.raises(wb.UserError, match="`max_size` is not a limit"):
        study.best(max_size=5)


def test_a_target_checks_the_formats_that_a_budget_chose(one_block):
    study, recipe = wb.Study(one_block, evaluation=wb.Text(windows=2)), wb.PRESETS["int4-rtn"]
    (smallest,) = study.add({"mixed": recipe.replace(**dict.fromkeys(["weights", "embedding", "head"], wb.Int(4)))})
    least = TARGETS["xnnpack"].size(smallest.plan).most
    (mixed,) = study.add({"mixed": recipe.replace(max_mb=least + 1e-6)})  # only int4 per channel fits
    with pytest.raises(wb.UserError, match=r"Vulkan cannot run .* int4 weights"):
        mixed.export("vulkan")
    with pytest.raises(wb.UserError, match=r"no quantized recipe that vulkan can run.*\nLeft out: mixed"):
        study.best(target="vulkan")


def test_a_fine_tune_does_not_change_how_the_others_are_ranked(llama, tmp_path):
    (tmp_path / "own.jsonl").write_text("\n".join(json.dumps({"text": each}) for each in tiny.sentences(60)))
    tuned = wb.PRESETS["int4-rtn"].replace(adapter=wb.QLoRA(data=tmp_path / "own.jsonl", steps=1, rank=2))
    # Small weights flatten a random model's logits, which lowers its perplexity and ruins its KL.
    flat = wb.PRESETS["int8"].replace(transform=lambda weight: weight / 100)
    study = wb.Study(llama, evaluation=wb.Text(windows=4)).run(
        {"int8": "int8", "int2": wb.Recipe(weights=wb.Int(2)), "flat": flat, "tuned": tuned}
    )
    assert min(study.compare().rows, key=lambda row: row["perplexity"])["recipe"] != "int8"
    best = study.best()
    assert (best.name, "KL" in best.reason) == ("int8", True)
    assert "evaluation text from its own task" in best.left_out["tuned"]
