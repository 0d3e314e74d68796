import pytest
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from workbench.formats import Scheme
from workbench.recipes.recipe import as_recipe

DOWN = "model.layers.1.mlp.down_proj"
formats = (
    st.none()
    | st.sampled_from([wb.FP8(), wb.NF4(), wb.PRESETS["16a4w-block64"].weights])
    | st.builds(wb.Int, st.integers(2, 8), st.sampled_from([None, 32, 64]), symmetric=st.sampled_from([None, False]))
)


@given(
    recipe=st.builds(
        wb.Recipe,
        weights=formats,
        activations=st.sampled_from([None, wb.Int(8), wb.FP8(), wb.Static(16)]),
        kv_cache=st.sampled_from([None, wb.Int(4), wb.Static(8)]),
        rotation=st.none() | st.builds(wb.SpinQuant, steps=st.integers(0, 9), seed=st.integers(0, 9)),
        scaling=st.sampled_from([None, wb.AWQ(), wb.SmoothQuant(alpha=0.25), wb.OutlierScaling(above=8)]),
        adapter=st.none() | st.builds(wb.QLoRA, rank=st.integers(1, 9), learning_rate=st.floats(1e-9, 1)),
        max_mb=st.none() | st.floats(1, 1e4),
        head=formats | st.just("auto"),
        rounding=st.sampled_from([wb.Nearest(), wb.HQQ(iterations=3), wb.GPTQ(refit=0.2)]),
        overrides=st.dictionaries(st.sampled_from(["mlp", "layers.0"]), formats),
    )
)
def test_recipes_round_trip_through_plain_data_and_files(tmp_path_factory, recipe):
    recipe.save(file := tmp_path_factory.getbasetemp() / "recipe.toml")
    assert wb.Recipe.load(file) == recipe
    assert as_recipe(recipe.model_dump(mode="json")) == recipe


def test_recipe_file_as_windows_saves_it(tmp_path):
    lines = ['preset = "int4-rtn"', 'rounding = {method = "GPTQ", refit = 1}', "[overrides]", 'down_proj = "int8"']
    (file := tmp_path / "mine.toml").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert as_recipe(str(file)) == wb.PRESETS["int4-rtn"].replace(
        rounding=wb.GPTQ(refit=1), overrides={"down_proj": wb.Int(8)}
    )


def test_schemes():
    recipe = wb.Recipe(weights=wb.Int(4, 32), activations=wb.Int(8), overrides={"mlp": wb.Int(8), "layers.1": None})
    assert recipe.scheme("model.embed_tokens") == Scheme(wb.Int(8), None)
    assert recipe.scheme("lm_head") == Scheme(wb.Int(8), wb.Int(8))
    assert recipe.scheme(DOWN) == Scheme(None, None)
    assert recipe.scheme("model.layers.10.mlp.down_proj") == Scheme(wb.Int(8), wb.Int(8))
    assert recipe.scheme("model.layers.10.self_attn.q_proj") == Scheme(wb.Int(4, 32), wb.Int(8))
    assert wb.PRESETS["fp8"].scheme("lm_head") == Scheme(None, None)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: wb.Int(9), "bits.*8"),
        (lambda: wb.Int(4, groups=32), "Did you mean 'group'"),
        (lambda: wb.Recipe(weight=wb.Int(4)), "Did you mean 'weights'"),
        (lambda: wb.Recipe(weights=4), "not a number format"),
        (lambda: wb.Recipe(activations=wb.Int(8, group=32)), "per token"),
        (lambda: wb.Recipe().replace(rounding="gtpq"), "Did you mean 'gptq'"),
        (lambda: wb.GPTQ(damping=0), "damping"),
        (lambda: as_recipe("int4-gtpq"), "Did you mean 'int4-gptq'"),
        (lambda: as_recipe("absent.toml"), "absent.toml"),
    ],
)
def test_mistakes_get_one_clear_message(attempt, message):
    with pytest.raises(wb.UserError, match=message):
        attempt()


def test_auto_reads_more_text_for_gguf_unless_its_rounding_was_changed(study):
    auto, fast = (wb.PRESETS[name].replace(target="gguf") for name in ("auto", "fast"))
    own = auto.replace(rounding=auto.rounding.replace(windows=8))
    added = study.add({"xnnpack": "auto", "gguf": auto, "own": own, "fast": fast, "preset": "iq4_nl"})
    assert [each.recipe.rounding.windows for each in added] == [32, 64, 8, 32, 64]
