import pytest

import workbench as wb
from tests import tiny


@pytest.fixture
def export(study):
    return study.add("int4-rtn")[0].export("xnnpack", context=64, prefill=16)


def test_profile_accounts_for_layers_and_operators(export):
    profile = export.profile()
    (row,) = profile.rows
    for rate in ("prefill_tok_s", "decode_tok_s"):
        assert 0 <= row[f"{rate}_low"] < row[rate] < row[f"{rate}_high"]
    assert row["first_token_ms"] >= 1000 * row["prompt_tokens"] / row["prefill_tok_s"]
    assert min(row["load_s"], row["peak_mb"]) > 0

    layers = profile.by("layer")
    assert list(layers.index) == ["model.embed_tokens", *(f"model.layers.{index}" for index in range(3)), "lm_head"]
    assert (layers > 0).all(axis=None)
    places = profile.by("operator", "delegated").index
    assert ("custom_sdpa", False) in places
    assert any(delegated and "QB4W" in operator for operator, delegated in places)  # XNNPACK's grouped int4 kernel
    attention = {event["layer"] for event in profile.events if event["operator"] == "custom_sdpa"}
    assert attention == set(layers.index[1:-1])

    assert export.profile().rows == profile.rows
    assert export.profile(again=True).rows != profile.rows
    with pytest.raises(wb.UserError, match="fit the context"):
        export.profile(prompt_tokens=60)


def test_no_matrix_product_is_left_outside_the_delegate(export):
    assert not {"aten::mm", "aten::addmm", "aten::linear", "aten::bmm"} & export.manifest["cpu_operators"].keys()


def test_generation_equals_transformers_and_stops_at_the_context(study):
    export = study.add("float")[0].export("xnnpack", context=64, prefill=16)
    tokenizer = tiny.make_tokenizer()
    prompt = tokenizer("[user]Hi</s>[assistant]", return_tensors="pt").input_ids
    want = tiny.make_model().generate(prompt, max_length=65, do_sample=False)[0, prompt.shape[1] :]
    assert export.generate("Hi") == tokenizer.decode(want, skip_special_tokens=True)
    with pytest.raises(wb.UserError, match="context is full"):
        export.generate("far too long " * 30)


def test_the_profile_gives_each_operator_outside_the_backend_its_share_of_the_time(export):
    profile = export.profile()
    times, lines = profile.by("operator", "delegated"), str(profile).splitlines()
    shares = (times / times.sum()).xs(False, level="delegated")
    (attention,) = (line.split() for line in lines if line.startswith("custom_sdpa"))
    assert attention[1:] == ["CPU", *(f"{shares[f'{phase}_ms'].custom_sdpa:.1%}" for phase in ("prefill", "decode"))]
    assert f"{1 - shares.decode_ms.sum():.0%} of decode time" in str(profile)
