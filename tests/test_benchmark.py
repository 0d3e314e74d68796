import json

import pytest

import workbench as wb
from workbench.checks.regression import speed_regressions

# The other tests share the cores, so speed is compared only where a test plants a gap far beyond that noise.
SETTINGS = {"context": 64, "prefill": 16, "speed_tolerance": 0.95}


@pytest.fixture(scope="module")
def baseline(llama, tmp_path_factory):
    file = tmp_path_factory.mktemp("bench") / "baseline.json"
    assert wb.bench(llama, {"mine": "int4-rtn"}, out=file, **SETTINGS).passed
    return file


def test_an_unchanged_run_passes(llama, baseline):
    (row,) = wb.bench(llama, {"mine": "int4-rtn"}, baseline=baseline, **SETTINGS).rows
    assert (row["status"], row["kl"], row["stage"]) == ("ok", row["baseline_kl"], "device")


@pytest.mark.parametrize(
    ("recipe", "message"),
    [("int8", "size rose"), (wb.PRESETS["int4-rtn"].replace(transform=lambda weight: weight * 0.9), "KL rose")],
)
def test_a_planted_regression_fails(llama, baseline, recipe, message):
    found = wb.bench(llama, {"mine": recipe}, baseline=baseline, **SETTINGS)
    assert not found.passed
    assert (found.rows[0]["detail"].startswith(message), ";" in found.rows[0]["detail"]) == (True, False)


def test_speed_regresses_only_beyond_noise_and_on_the_same_host(llama, baseline, tmp_path):
    (row,) = json.loads(baseline.read_text())
    (tmp_path / "faster.json").write_text(json.dumps([row | {"decode_tok_s": 1e9}]))
    found = wb.bench(llama, {"mine": "int4-rtn"}, baseline=tmp_path / "faster.json", **SETTINGS)
    assert found.rows[0]["detail"].startswith("decode fell")
    before = row | {"decode_tok_s": 100}
    assert not speed_regressions(row | {"decode_tok_s": 70, "fastest_decode_tok_s": 91}, before, 0.1)
    assert speed_regressions(row | {"fastest_decode_tok_s": 89}, before, 0.1)
    assert not speed_regressions(row | {"fastest_decode_tok_s": 89, "host": "another"}, before, 0.1)


def test_every_combination_has_a_row_and_a_record(llama, tmp_path):
    found = wb.bench([tmp_path / "absent", llama], ["fp8", "int4-rtn"], out=tmp_path / "out.json", **SETTINGS)
    assert ([row["status"] for row in found.rows], found.passed) == (["failed"] * 3 + ["ok"], False)
    assert "XNNPACK cannot run" in repr(found)
    records = json.loads((tmp_path / "out.executorch.json").read_text())
    assert all(record.keys() == {"benchmark", "model", "metric", "runners"} for record in records)
    metrics = [(record["metric"]["name"], record["metric"]["benchmark_values"]) for record in records]
    assert metrics[:4] == [("FAILURE_REPORT", [0])] * 3 + [("token_per_sec", [found.rows[3]["decode_tok_s"]])]


def test_a_baseline_that_checks_nothing_does_not_pass_and_is_never_replaced(llama, baseline, tmp_path):
    assert not wb.bench(llama, "int4-rtn", baseline=baseline, **SETTINGS).passed
    for unlike in (wb.Text(windows=2), wb.Text(length=32)):
        found = wb.bench(llama, {"mine": "int4-rtn"}, baseline=baseline, evaluation=unlike, **SETTINGS)
        assert (found.passed, "other tokens" in found.rows[0]["detail"]) == (False, True)
    with pytest.raises(wb.UserError, match="replace the baseline"):
        wb.bench(llama, "int8", baseline=baseline, out=baseline)
    (tmp_path / "notes.json").write_text("{}")
    with pytest.raises(wb.UserError, match="did not write it"):
        wb.bench(llama, "int8", out=tmp_path / "notes.json")


def test_a_baseline_with_text_for_a_figure_is_refused(llama, baseline, tmp_path):
    (tmp_path / "edited.json").write_text(json.dumps([json.loads(baseline.read_text())[0] | {"mb": "1 MB"}]))
    with pytest.raises(wb.UserError, match="'1 MB' as its 'mb'"):
        wb.bench(llama, "int8", baseline=tmp_path / "edited.json")


def test_two_profiles_compare_operator_by_operator(study):
    before, after = (
        each.export("xnnpack", context=64, prefill=16).profile() for each in study.add(["float", "int4-rtn"])
    )
    change = after.compare(before)
    table = change.to_frame().query("phase == 'decode'")
    assert table.before_ms.sum() == pytest.approx(before.by("operator").decode_ms.sum())
    assert table.after_ms.sum() == pytest.approx(after.by("operator").decode_ms.sum())
    assert table.set_index("operator").loc["embedding_byte"].before_ms == 0
    assert "Decode goes from" in change._repr_html_()
