import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import workbench as wb
from workbench.base import keys
from workbench.base.store import Store


def test_a_failed_write_leaves_no_entry(tmp_path):
    def fail(folder):
        (folder / "value.json").write_text("1")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Store(tmp_path).folder("numbers", "key", fail)
    assert Store(tmp_path).json("numbers", "key", lambda: 2) == 2


def test_concurrent_users_compute_once(tmp_path):
    calls = []

    def compute():
        calls.append(time.sleep(0.1))
        return len(calls)

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: Store(tmp_path).json("numbers", "key", compute), range(4)))
    assert results == [1, 1, 1, 1]


def test_an_entry_is_not_kept_if_its_input_changed_while_it_was_computed(tmp_path):
    (file := tmp_path / "input").write_text("1")
    store = Store(tmp_path).serving([file])
    with pytest.raises(wb.UserError, match="input changed"):
        store.json("numbers", "key", lambda: file.write_text("22"))
    assert not Store(tmp_path).has("numbers", "key")


def test_a_library_counts_by_its_version_and_an_upgrade_in_a_live_process_stops_it(study, tmp_path, monkeypatch):
    (result,) = study.add("int8")
    before = result._model.key
    monkeypatch.setattr(keys.metadata, "version", lambda name: "99")
    monkeypatch.setattr("workbench.steps.basis.version_of", keys.version_of.__wrapped__)
    assert result._model.key != before
    monkeypatch.setitem(keys._AT_START, Path(torch.__file__), (0, 0))
    with pytest.raises(wb.UserError, match="Restart the kernel"):
        Store(tmp_path).json("numbers", "key", lambda: 1)


def test_listing_and_pruning(llama, tmp_path):
    study = wb.Study(llama, store=tmp_path, evaluation=wb.Text(windows=2)).run(["int8", "int4-rtn"])
    rows, store = study.compare().rows, Store(tmp_path)
    listed = {row["recipe"]: row["mb"] for row in wb.list_store(tmp_path).rows if row["model"] == "tiny-llama"}
    on_disk = sum(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file())
    assert listed.keys() == {None, "int8", "int4-rtn"}
    assert sum(listed.values()) * 1e6 == pytest.approx(on_disk)

    left, busy = (store.path("codes", f"{digit * 32}.partial") for digit in "01")
    for folder in (left, busy, mine := store.path("codes", "my notes")):
        folder.mkdir()
    with store.locked("codes", "1" * 32):
        assert wb.prune_store(tmp_path, unused_days=1).rows[0]["entries"] == 1
    assert (left.exists(), busy.exists()) == (False, True)
    with pytest.raises(wb.UserError, match="Did you mean 'int8'"):
        wb.prune_store(tmp_path, recipe="int_8")
    wb.prune_store(tmp_path, recipe="int8")
    assert {row["recipe"] for row in wb.list_store(tmp_path).rows} == {None, "int4-rtn"}

    for entry in tmp_path.glob("v1/*/*"):
        os.utime(entry, (0, 0))
    study["int4-rtn"].scores()  # which makes them the last used
    wb.prune_store(tmp_path, max_mb=0.1)
    assert 0 < sum(row["mb"] for row in wb.list_store(tmp_path).rows) <= 0.1
    assert study._pipeline.is_scored(study["int4-rtn"]._model)
    wb.prune_store(tmp_path, max_mb=0)
    assert (wb.list_store(tmp_path).rows, mine.exists()) == ([], True)
    assert study.compare().rows == rows
