import numpy as np
import pytest

import workbench as wb
from workbench.checks.parity.verdict import judge
from workbench.display.views import quality_facts
from workbench.measure.statistics import summarize

LENGTHS = {"context": 64, "prefill": 16}


def test_a_sound_export_keeps_the_converted_quality(study):
    parity = study.add("int4-gptq")[0].parity("xnnpack", **LENGTHS)
    unquantized, prepare, convert, device = parity.rows
    assert [row["stage"] for row in parity.rows] == ["float", "prepare", "convert", "device"]
    assert unquantized["kl"] == 0
    assert prepare["kl"] == pytest.approx(convert["kl"], rel=1e-6)
    assert device["kl"] == pytest.approx(convert["kl"], rel=0.05)
    assert "XNNPACK" in device["runtime"]
    assert parity.blamed == "prepare"


def overwrite_some_codes(export, result):
    layer = result.module("prepare").layers[1].mlp.down_proj
    codes = (layer.weight.view(*layer.scales.shape[:2], -1) / layer.scales).round().flatten().detach().numpy().astype(
        np.int8
    ) + 8
    packed, file = (codes[0::2] | codes[1::2] << 4).tobytes(), export.folder / "model.ptd"
    assert packed in file.read_bytes()
    file.write_bytes(file.read_bytes().replace(packed, packed[:-400] + packed[:400]))


def truncate(export, result):
    file = export.folder / "model.pte"
    file.write_bytes(file.read_bytes()[:999])


@pytest.mark.parametrize("damage", [overwrite_some_codes, truncate])
def test_a_damaged_export_is_blamed_on_the_device_stage(study, tmp_path, damage):
    (result,) = study.add("int4-rtn")
    export = result.export("xnnpack", tmp_path, **LENGTHS)
    assert result.parity(export).blamed == "prepare"
    damage(export, result)
    parity = result.parity(export)
    assert parity.blamed == "device"
    assert "device stage" in parity.verdict
    assert "<img" in parity._repr_html_()


def test_another_results_export_is_refused_and_not_blamed(study, llama):
    rtn, gptq = study.add(["int4-rtn", "int4-gptq"])
    export = gptq.export("xnnpack", **LENGTHS)
    with pytest.raises(wb.UserError, match="in its recipe"):
        rtn.parity(export)
    with pytest.raises(wb.UserError, match="in its calibration"):
        wb.Study(llama, calibration=wb.Text(windows=5)).add("int4-gptq")[0].parity(export)


def test_a_short_context_shortens_every_stage(llama):
    (result,) = wb.Study(llama).add("float")
    parity = result.parity("xnnpack", context=16)
    assert {row["window_tokens"] for row in parity.rows} == {16}
    assert parity.rows[3]["perplexity"] == pytest.approx(parity.rows[0]["perplexity"], rel=1e-4)
    assert parity.blamed is None


@pytest.mark.parametrize(
    ("convert", "device", "blamed", "words"),
    [
        (0.0, 0.001, "prepare", "within 5%"),
        (0.05, 0.0, "convert", "lost at the convert"),
        (0.0, -0.05, "device", "changed at the device"),
        (0.0, np.array([[0.1], [-0.05], [0.0], [0.0]]), "prepare", "too few to tell"),
        (0.0, np.array([[0.02], [-0.02], [0.01], [-0.01]]), "prepare", "too few to tell whether that stays within 5%"),
        (0.0, np.array([[9.0], [0.0], [0.0], [0.0]]), "device", "lost at the device"),
        (0.0, np.nan, "device", "NaN"),
    ],
)
def test_verdicts(convert, device, blamed, words):
    prepare = np.array([[0.08], [0.1], [0.1], [0.12]])
    stages = {
        "float": 0 * prepare,
        "prepare": prepare,
        "convert": prepare + convert,
        "device": prepare + convert + device,
    }
    verdict = judge({stage: {"kl": kl} for stage, kl in stages.items()})
    assert verdict.blamed == blamed
    assert words in verdict.sentence


@pytest.mark.parametrize(("change", "blamed"), [(-0.02, "prepare"), (0.02, "device")])
def test_a_runtime_that_rounds_less_is_blamed_only_for_a_loss(change, blamed):
    kl = np.array([[0.08], [0.1], [0.12]])
    stages = {"float": 0 * kl, "prepare": kl, "convert": kl, "device": kl + change}
    verdict = judge({stage: {"kl": each} for stage, each in stages.items()}, may_improve=True)
    assert (verdict.blamed, "rounds activations less" in verdict.sentence) == (blamed, change < 0)


def test_a_fine_tunes_perplexity_is_not_said_to_be_kept_on_too_few_windows():
    loss = np.array([[2.0], [2.1], [2.2]])
    stages = {"float": loss, "prepare": loss - 1, "convert": loss - 1}
    for noise, words in ((1e-4, "Perplexity stays within 1%"), (0.05, "too few to tell")):
        scores = stages | {"device": loss - 1 + noise * np.array([[1], [0], [-1]])}
        assert words in judge({stage: {"nll": nll} for stage, nll in scores.items()}, is_tuned=True).sentence


def test_a_perplexity_from_two_unlike_windows_gets_no_absurd_interval():
    row = summarize({"nll": np.array([[4.0], [5.5]])}) | {
        "mb": None,
        "evaluation": "",
        "windows": 2,
        "window_tokens": 2,
    }
    assert row["perplexity_low"] == 1
    assert quality_facts(row)["Perplexity"] == "115.58 (too few to tell)"
