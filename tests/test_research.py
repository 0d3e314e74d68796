"""Sweeps, limits, and what is saved."""

import json
import shutil

import numpy as np
import pytest

import workbench as wb
from tests import tiny

W4A8 = wb.PRESETS["int4-rtn"]


def broken(weight):
    raise ZeroDivisionError("on purpose")


def test_a_sweep_shows_the_spread_between_seeds_and_outlives_failures(study):
    fields = {"weights.group": [32, 48], "rounding": ["hqq", wb.GPTQ(windows=4), broken]}
    sweep = study.sweep(W4A8, fields, seeds=[0, 1, 2])
    runs = sweep.to_frame()
    assert len(runs) == 18
    assert runs[runs["weights.group"] == 48].error.str.contains("does not divide").all()
    assert set(runs.query("rounding == 'broken' and `weights.group` == 32").error) == {"ZeroDivisionError: on purpose"}
    plain, calibrated = sweep.by_setting
    by_seed = runs[runs.setting == calibrated["setting"]].kl
    assert (plain["kl_seed_sd"], by_seed.nunique()) == (None, 3)
    assert (calibrated["kl"], calibrated["kl_seed_sd"]) == pytest.approx((by_seed.mean(), by_seed.std()))
    assert len(study.compare().rows) == 6
    assert "on purpose" in sweep._repr_html_()
    assert "on purpose" in repr(study.compare())
    for base in ("int8", "int4-rtn", "int8"):
        study.sweep(base, {"weights.group": [16]})
    assert len(study.results) == 8


def test_run_finishes_the_others_before_it_raises(study):
    recipes = {"bad": wb.PRESETS["int4-gptq"].replace(transform=broken), "good": "int4-gptq"}
    with pytest.raises(ZeroDivisionError):
        study.run(recipes)
    assert ([row["recipe"] for row in study.compare().rows], list(study.failures)) == (["good"], ["bad"])
    assert not study.run({"bad": "int8"}).failures


def test_best_takes_limits_on_size_quality_and_speed(study):
    study.run({"int8": "int8", "int4": W4A8, "int2": W4A8.replace(weights=wb.Int(2, group=32))})
    limit = study["int4"].row()["kl"]
    assert study.best(prefer="size").name == "int2"
    assert study.best(max_kl=limit, prefer="size").name == "int4"
    assert study.best(max_kl=limit).name == "int8"
    with pytest.raises(wb.UserError, match="The closest, int8"):
        study.best(max_kl=0)
    speeds = {name: study[name].export("xnnpack").profile().rows[0]["decode_tok_s"] for name in ("int8", "int4")}
    fastest = max(speeds, key=speeds.get)
    assert study.best(target="xnnpack", prefer="speed").name == fastest
    assert study.best(target="xnnpack", min_decode_tok_s=speeds[fastest]).name == fastest
    with pytest.raises(wb.UserError, match=f"The closest, {fastest}"):
        study.best(target="xnnpack", min_decode_tok_s=1e9)


def test_recipes_round_trip_through_files(tmp_path):
    unusual = W4A8.replace(
        embedding=None, overrides=[("a.*", None), ("b", wb.NF4())], scaling=wb.AWQ(), kv_cache="int8"
    )
    (tmp_path / "chats.jsonl").touch()
    tuned = W4A8.replace(adapter=wb.QLoRA(data=tmp_path / "chats.jsonl"), rounding=wb.GPTQ(seed=3))
    for recipe in [*wb.PRESETS.values(), unusual, tuned]:
        recipe.save(tmp_path / "recipes/mine.toml")
        assert wb.Recipe.load(tmp_path / "recipes/mine.toml") == recipe
    (tmp_path / "study.toml").write_text('model = "mine"')
    with pytest.raises(wb.UserError, match="is not a recipe"):
        W4A8.save(tmp_path / "study.toml")


@pytest.mark.parametrize(
    "recipe",
    [
        W4A8.replace(rotation=wb.SpinQuant(steps=2), scaling=wb.SmoothQuant(), adapter=wb.QLoRA(steps=2)),
        wb.PRESETS["auto"].replace(max_mb=0.26, rounding=wb.GPTQ(windows=2)),
        W4A8.replace(transform=lambda weight: 0.9 * weight, adapter=wb.QLoRA(steps=2, merge=True)),
    ],
    ids=["trained", "mixed", "merged"],
)
def test_a_saved_result_opens_in_an_empty_store_without_being_computed(study, llama, tmp_path, recipe):
    original = study.run({"winner": recipe})["winner"]
    original.save(tmp_path / "saved")
    other = wb.Study(llama, calibration=wb.Text(windows=3), store=tmp_path / "store")
    loaded = other.load(tmp_path / "saved")
    assert np.array_equal(loaded.scores()["kl"], original.scores()["kl"])
    assert (loaded.row(), loaded.recipe) == (original.row(), recipe)
    assert other.run(tmp_path / "saved").compare().rows[1]["kl_gap"] == 0
    assert loaded.diagnose().rows == original.diagnose().rows
    assert not {"codes", "tensors"} & {path.name for path in (tmp_path / "store/v1").iterdir()}
    assert str(tmp_path.parent) not in (tmp_path / "saved/result.json").read_text()


def test_a_saved_result_exports_and_is_guarded(study, llama, tmp_path):
    (original,) = study.add("int4-gptq")
    original.save(saved := tmp_path / "saved")
    first, second = (each.export("xnnpack", context=64, prefill=16).folder for each in (original, study.load(saved)))
    assert first != second
    assert (first / "model.ptd").read_bytes() == (second / "model.ptd").read_bytes()

    with pytest.raises(wb.UserError, match="new or empty folder"):
        original.save(saved)
    with pytest.raises(wb.UserError, match="other weights"):
        wb.Study(tiny.save(tiny.make_model(seed=1), tmp_path / "other")).load(saved)
    with pytest.raises(wb.UserError, match="is also calibration text"):
        evaluation = wb.Text(split="calibration", windows=32)
        wb.Study(llama, calibration="wikitext2", evaluation=evaluation).run(saved)
    shutil.copy(saved / "codes/1/tensors.safetensors", saved / "codes/2")
    with pytest.raises(wb.UserError, match="damaged"):
        study.load(saved)
    (saved / "result.json").write_text(json.dumps({"format": "quant-workbench result 99"}))
    with pytest.raises(wb.UserError, match="later release"):
        study.load(saved)
