"""What earlier releases stored must open whole."""

import json
import shutil
from pathlib import Path

import pytest

import workbench as wb
from workbench.base.store import Store

RELEASES = sorted(file.parent for file in Path(__file__).parent.glob("fixtures/*/figures.json"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


def options(stored):
    return {"calibration": wb.Text(windows=4), "evaluation": wb.Text(stored / "text.txt", windows=2)}


def test_the_store_opens_and_keeps_every_entry(stored):
    store, row = Store(stored / "store"), json.loads((stored / "figures.json").read_text())["row"]
    entries = [(folder.parent.name, folder.name) for folder in store.root.glob("v1/*/*")]
    listed = wb.list_store(store.root).rows
    assert sum(each["entries"] for each in listed) == len(entries) > 10
    assert ("model", "mine") in {(each["model"], each["recipe"]) for each in listed}
    scores = [store.arrays(kind, key, pytest.fail) for kind, key in entries if kind == "scores"]
    assert pytest.approx(row["kl"]) in [each["kl"].mean() for each in scores]

    wb.Study(stored / "model", store=store.root, **options(stored)).run(["int8"])
    assert wb.prune_store(store.root).rows == []
    assert all(store.has(*entry) for entry in entries)


def test_a_recipe_a_saved_result_an_export_and_a_baseline_open(stored, monkeypatch):
    figures = json.loads((stored / "figures.json").read_text())
    result = wb.Study(stored / "model", **options(stored)).load(stored / "saved")
    assert wb.Recipe.load(stored / "recipe.toml") == result.recipe
    close = {name: pytest.approx(each, rel=0.02) for name, each in figures["row"].items() if isinstance(each, float)}
    assert result.row() == figures["row"] | close
    parity = result.parity(wb.Export(stored / "export"))
    assert (parity.rows[-1]["kl"], parity.blamed) == (pytest.approx(figures["row"]["kl"], rel=0.05), "prepare")

    compared = {"baseline": stored / "baseline.json", "speed_tolerance": 0.99, "context": 64}  # of any prefill length
    monkeypatch.chdir(stored)
    (row,) = wb.bench("model", {"mine": stored / "saved"}, **compared, **options(stored)).rows
    assert row["baseline_kl"] == pytest.approx(row["kl"], rel=0.02)


@pytest.mark.parametrize(("file", "field"), [("export/manifest.json", "context"), ("saved/result.json", "ranks")])
@pytest.mark.parametrize("value", [{}, "many"])
def test_an_edited_record_is_refused_by_the_fields_name(stored, file, field, value):
    record = json.loads((stored / file).read_text())
    del record[field]
    (stored / file).write_text(json.dumps(record | ({field: value} if value else {})))
    opens = wb.Export if field == "context" else wb.Study(stored / "model").load
    with pytest.raises(wb.UserError, match=f"no usable '{field}'"):
        opens((stored / file).parent)
