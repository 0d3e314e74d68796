import itertools
import random

import pytest

import workbench as wb
from tests import tiny
from workbench.methods.mixed_precision import choices, choose_formats, shares_of_time
from workbench.recipes.plan import Plan
from workbench.targets.executorch.xnnpack import XNNPACK
from workbench.targets.gguf import GGUF
from workbench.targets.gguf.types import PACES

RTN, TARGET = wb.PRESETS["int4-rtn"], XNNPACK()


def test_predicted_kl_is_near_the_measured(study):
    weight_only = wb.Recipe(embedding=None, head=None)
    (result,) = study.add({"mixed": RTN.replace(max_mb=1)})
    predicted = {row["layer"]: row["kl_at_base"] for row in result.sensitivity().rows}
    for layer in ("model.layers.0.self_attn.v_proj", "model.layers.2.mlp.down_proj", "lm_head", "model.embed_tokens"):
        (alone,) = study.add({"alone": weight_only.replace(overrides={layer: wb.Int(4, 32)})})
        assert 0.5 < predicted[layer] / alone.row()["kl"] < 2
    assert "<img" in result.sensitivity()._repr_html_()


def test_the_choice_is_the_best_that_fits(study):
    pinned = RTN.replace(embedding="int8", overrides={"self_attn": "int4-g32", "layers.0": "int8", "up_proj": "int8"})
    architecture = study.add("float")[0].plan.architecture
    options, rng = choices(Plan(pinned, architecture)), random.Random(0)
    costs = {layer: {str(each): rng.random() / each.bits**2 for each in formats} for layer, formats in options.items()}
    mixes = [
        Plan(pinned, architecture, dict(zip(options, mix, strict=True))) for mix in itertools.product(*options.values())
    ]
    assert len(options) == 4

    def cost(formats):
        return sum(costs[layer][str(format)] for layer, format in formats.items())

    for budget in sorted(TARGET.size(mix).most + 1e-6 for mix in mixes)[::30]:
        best = min(cost(mix.chosen) for mix in mixes if TARGET.size(mix).most <= budget)
        plan = Plan(pinned.replace(max_mb=budget), architecture)
        assert cost(choose_formats(plan, costs, TARGET.size(plan).most)) == pytest.approx(best, rel=2e-3)


def test_spare_bytes_go_to_the_sensitive_layer_and_the_files_fit(tmp_path):
    model = tiny.make_model(num_hidden_layers=2)
    model.model.layers[1].mlp.down_proj.weight.mul_(8)
    study = wb.Study(tiny.save(model, tmp_path), calibration=wb.Text(windows=8), evaluation=wb.Text(windows=4))
    (uniform,) = study.add("auto")
    budget = TARGET.size(uniform.plan).most + 0.004
    (mixed,) = study.add({"mixed": wb.PRESETS["auto"].replace(max_mb=budget)})
    assert mixed.plan.schemes["model.layers.1.mlp.down_proj"].weights == wb.Int(8)
    assert mixed.row()["kl"] < 0.7 * uniform.row()["kl"]
    assert study.best(target="xnnpack", max_mb=budget).name == "mixed"
    export = mixed.export("xnnpack", context=64, prefill=16)
    assert export.mb <= budget
    assert mixed.parity(export).blamed == "prepare"


def test_a_gguf_mix_is_about_as_quick_as_a_plain_file_of_its_size(study, monkeypatch):
    (auto,) = study.add({"auto": wb.PRESETS["auto"].replace(target="gguf")})
    plain, target = auto.plan, GGUF()
    costs = {layer: {str(each): 4.0**-each.bits for each in own} for layer, own in choices(plain).items()}

    def slowness(formats):
        return sum(share * PACES[str(formats[layer])] for layer, share in shares_of_time(plain).items())

    def choose(max_mb):
        plan = Plan(plain.recipe.replace(max_mb=max_mb), plain.architecture)
        return choose_formats(plan, costs, target.size(plain).least)

    of_plain = slowness({layer: scheme.weights for layer, scheme in plain.schemes.items()})
    size = target.size(plain).least
    assert of_plain < slowness(choose(size)) <= 1.07 * of_plain
    assert set(choose(2 * size).values()) == {"q8_0"}
    between = choose(1.01 * size)
    monkeypatch.setattr(GGUF, "paces", PACES | {"q4_1": 99})  # a slow type of the next size excuses nothing
    assert slowness(choose(1.01 * size)) == pytest.approx(slowness(between), rel=0.02)
    monkeypatch.setattr(GGUF, "paces", {})
    assert slowness(choose(size)) > 1.07 * of_plain


def test_a_speed_limit_gets_the_best_mix_that_keeps_to_it(study):
    timings = {"int4": 300, "int4-g128": 250, "int4-g64": 220, "int4-g32": 200, "int8": 100}
    pinned = RTN.replace(embedding="int8", overrides={"self_attn": "int4-g32", "layers.0": "int8", "up_proj": "int8"})
    architecture = study.add("float")[0].plan.architecture
    options, rng = choices(Plan(pinned, architecture)), random.Random(0)
    costs = {layer: {str(each): rng.random() * timings[str(each)] for each in own} for layer, own in options.items()}
    mixes = [dict(zip(options, map(str, mix), strict=True)) for mix in itertools.product(*options.values())]

    def rate(mix):  # the four layers are of one size
        return 4 / sum(1 / timings[each] for each in mix.values())

    for limit in (110, 170, 240):
        plan = Plan(pinned.replace(min_decode_tok_s=limit, timings=timings), architecture)
        best = min(sum(costs[layer][each] for layer, each in mix.items()) for mix in mixes if rate(mix) >= limit)
        chosen = choose_formats(plan, costs, 0)
        assert rate(chosen) >= limit
        assert sum(costs[layer][each] for layer, each in chosen.items()) == pytest.approx(best, rel=2e-3)
    with pytest.raises(wb.UserError, match=r"No mix decodes 301 tokens a second. Ask for (299|300) or fewer"):
        study.add({"fast": pinned.replace(min_decode_tok_s=301, timings=timings)})
    with pytest.raises(wb.UserError, match="`timings` lack int4-g64"):
        study.add({"fast": pinned.replace(min_decode_tok_s=1, timings={"int4": 3})})


def test_a_speed_limit_times_each_format_in_the_runtime(one_block):
    fixed = {"self_attn": "int4-g32", "gate_proj": "int4-g32", "up_proj": "int4-g32", "down_proj": "int4-g32"}
    recipe = RTN.replace(overrides=fixed, embedding="int8", head="auto", min_decode_tok_s=1)
    model = tiny.make_model("mistral", num_hidden_layers=1, hidden_size=32, sliding_window=None)
    (result,) = wb.Study(tiny.save(model, one_block.with_name("narrow"))).add({"timed": recipe})
    assert [name for name, rate in result.recipe.timings if rate > 1] == ["int4", "int4-g32", "int8"]
    assert result.plan.chosen == {"lm_head": wb.Int(8)}
    assert "it should decode" in " ".join(result.notes())


def test_a_budget_that_nothing_fits_is_refused_with_one_that_works(study):
    with pytest.raises(wb.UserError, match=r"No mix fits in 0.01 MB") as refusal:
        study.add({"tiny": RTN.replace(max_mb=0.01)})
    smallest = float(str(refusal.value).split("Allow ")[1].split()[0])
    assert TARGET.size(study.add({"fits": RTN.replace(max_mb=smallest)})[0].plan).most <= smallest
    with pytest.raises(wb.UserError, match="mixes formats for XNNPACK"):
        study.add({"fp8": wb.PRESETS["fp8"].replace(max_mb=1)})
