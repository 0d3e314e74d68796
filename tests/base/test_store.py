import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import workbench as wb
from workbench.base import keys
from workbench.base.entries import RECORD, UNFINISHED, files_in
from workbench.base.files import STAGING, replace_files
from workbench.base.store import Store

KEY = "0123456789abcdef" * 2
RELEASED_STORE = Path(__file__).parents[1] / "fixtures/0.1/store"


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
    monkeypatch.setattr("workbench.toolkit.workspace.version_of", keys.version_of.__wrapped__)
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

    left, busy = (store.path("codes", digit * 32 + UNFINISHED) for digit in "01")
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
    assert study._evaluator.is_scored(study["int4-rtn"]._model)
    wb.prune_store(tmp_path, max_mb=0)
    assert (wb.list_store(tmp_path).rows, mine.exists()) == ([], True)
    assert study.compare().rows == rows


def write(root, texts):
    for name, text in texts.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def contents(root):
    return {path: path.is_file() and path.read_bytes() for path in root.rglob("*")}


@pytest.mark.parametrize("is_a_store", [False, True])
def test_pruning_leaves_all_that_only_looks_like_an_entry(tmp_path, is_a_store):
    names = [f"{KEY}/cat.jpg", f"{KEY}/value.json", f"{KEY}.partial/cat.jpg", f"{KEY}-1", f"{KEY}-2/a", f"{KEY}-3/a"]
    write(tmp_path / "v1/photos", dict.fromkeys(names, "mine"))
    write(tmp_path / "v1/photos", {f"{KEY}-2/{RECORD}": '{"files": {"a": "mine"}}', f"{KEY}-3.lock": ""})
    write(tmp_path / "v1/photos", {f"{KEY}-4/value.json": "mine", f"{KEY}-4.lock": "mine"})
    backup = shutil.copytree(RELEASED_STORE / "v1/scores", tmp_path / "backup")
    (tmp_path / "v1/linked").symlink_to(backup)
    for name in (f"{KEY}-5", f"{KEY}-6{UNFINISHED}"):
        (tmp_path / "v1/photos" / name).symlink_to(next(backup.iterdir()))
    before = contents(tmp_path)
    if is_a_store:
        Store(tmp_path).json("photos", "f" * 32, lambda: 1)
    assert sum(row["entries"] for row in wb.prune_store(tmp_path, max_mb=0).rows) == is_a_store
    assert contents(tmp_path) == before


def test_listing_and_pruning_make_no_store(tmp_path):
    for folder in (tmp_path, tmp_path / "absent"):
        assert "no stored results" in str(wb.list_store(folder))
        assert "nothing was removed" in wb.prune_store(folder, max_mb=0).summary
    assert contents(tmp_path) == {}


@pytest.mark.parametrize("damaged", ["value.json", RECORD])
def test_a_users_file_in_an_entry_outlives_repair_and_pruning(tmp_path, damaged):
    store = Store(tmp_path)
    store.json("numbers", KEY, lambda: 1)
    write(entry := store.path("numbers", KEY), {"notes/today.txt": "mine", damaged: "damaged"})
    assert (store.json("numbers", KEY, lambda: 2), store.has("numbers", KEY)) == (2, True)
    wb.prune_store(tmp_path, max_mb=0)
    assert files_in(tmp_path / "v1") == {f"numbers/{KEY}/notes/today.txt": entry / "notes/today.txt"}


def test_nothing_is_written_or_removed_through_a_link(tmp_path):
    write(mine := tmp_path / "mine", {"value.json": "mine"})
    store = Store(tmp_path / "store")
    store.folder("links", KEY, lambda folder: (folder / "library").symlink_to(mine))
    store.path("links", "f" * 32).symlink_to(mine)
    with pytest.raises(wb.UserError, match="The store did not write"):
        store.json("links", "f" * 32, lambda: 1)
    wb.prune_store(store.root, max_mb=0)
    assert ((mine / "value.json").read_text(), store.path("links", KEY).exists()) == ("mine", False)


def test_the_entries_of_earlier_releases_are_pruned(tmp_path):
    store = shutil.copytree(RELEASED_STORE, tmp_path / "store")
    without_records = {f"{KEY}/value.json": "1", f"{KEY}.partial/value.json": "", f"{KEY}.lock": ""}
    write(store / "v1/windows", without_records)
    wb.prune_store(store, max_mb=0)
    assert files_in(store) == {}


def test_only_our_own_abandoned_staging_folders_are_removed(tmp_path):
    ended = f"{STAGING}999999999-"
    write(tmp_path, dict.fromkeys([f"{ended}{KEY}/a", f"{ended}my_notes/a", f"{STAGING}1st-try/a"], "text"))
    replace_files({tmp_path / "new": "text"})
    assert files_in(tmp_path).keys() == {"new", f"{ended}my_notes/a", f"{STAGING}1st-try/a"}
