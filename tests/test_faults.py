"""Kills, full disks, damage, neighbours and edits. Each must end in the clean run's figures, or in a plain message.

WORKBENCH_TEST_KILLS sets the number of kills for each job.
"""

import ctypes
import hashlib
import json
import multiprocessing
import os
import random
import resource
import shutil
import signal
import sys
import time
from functools import partial
from unittest.mock import patch

import pytest
import torch

import workbench as wb
from tests import tiny
from workbench.api.report import write_report
from workbench.base.entries import RECORD, files_in
from workbench.base.store import Store

KILLS = int(os.environ.get("WORKBENCH_TEST_KILLS", "0"))
TEXT = wb.Text(windows=4)
GPTQ = wb.PRESETS["int4-gptq"]
TRAINED = GPTQ.replace(rotation=wb.SpinQuant(steps=10, windows=2), adapter=wb.QLoRA(rank=4, steps=10, qat_steps=10))
WRITES = ("os.rename", "os.remove", "os.mkdir", "os.rmdir", "shutil.copyfile")


def open_study(model, folder):
    return wb.Study(model, calibration=TEXT, evaluation=TEXT, store=folder / "store")


def quantize(model, folder):
    return open_study(model, folder).run({"gptq": GPTQ, "hqq": "int4-hqq"}).compare().rows


def train(model, folder):
    study = open_study(model, folder)
    (result,) = study.add({"trained": TRAINED})
    if not (folder / "saved").exists():
        result.save(folder / "saved")
    return result.row(), result.training().rows, study.load(folder / "saved").row()


def export(model, folder):
    open_study(model, folder).add({"gptq": GPTQ})[0].export("xnnpack", folder / "out", context=64, prefill=16)
    return contents(folder / "out")


def report(model, folder):
    (folder / "study.toml").write_text(f'model = "{model}"\nrecipes = ["int4-rtn"]\nevaluation = {{windows = 2}}')
    write_report(folder / "study.toml", folder / "out/report.html", folder / "store")
    return json.loads((folder / "out/report.json").read_text()), sorted(os.listdir(folder / "out"))  # noqa: PTH208


def contents(folder):
    return {file.name: Store().file_hash(file) for file in folder.iterdir() if file.is_file()}


def forked(job, *, die_at_write=None, largest_file=None):
    """Returns the process, and where its count of writes and its outcome arrive."""
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def run():
        writes = []

        def count(event, _):
            writes.extend([event] * (event in WRITES))
            if event in WRITES and len(writes) == die_at_write:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(count)
        if largest_file:
            resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))
        try:
            outcome = job()
        except Exception as error:
            outcome = error
        sender.send((len(writes), outcome))

    (process := multiprocessing.get_context("fork").Process(target=run)).start()
    sender.close()
    return process, receiver


@pytest.mark.parametrize(("job", "kills"), [(quantize, 6), (train, 2), (export, 1), (report, 1)])
def test_a_killed_run_resumes_to_the_same_figures(llama, tmp_path, job, kills):
    """Half die at a random time, and half at a random change to a folder, where a kill does most harm."""
    start, rng = tmp_path / "start", random.Random(job.__name__)
    start.mkdir()
    want = job(llama, start)
    for kept in (start / "store/v1").iterdir():
        if kept.name != "templates" or KILLS:
            shutil.rmtree(kept)
    shutil.rmtree(start / "saved", ignore_errors=True)

    def fresh(has_earlier_output):
        shutil.rmtree(folder := tmp_path / "run", ignore_errors=True)
        return shutil.copytree(start, folder, ignore=None if has_earlier_output else shutil.ignore_patterns("out"))

    began = time.perf_counter()
    writes, got = forked(partial(job, llama, fresh(False)))[1].recv()
    seconds, killed = time.perf_counter() - began, 0
    assert got == want
    while killed < (KILLS or kills):
        folder, by_time = fresh(rng.random() < 0.5), killed % 2
        at = None if by_time else writes - int(writes * rng.random() ** 2)  # the users' own files come last
        process, _ = forked(partial(job, llama, folder), die_at_write=at)
        process.join(rng.uniform(0, seconds) if by_time else None)
        process.kill()
        process.join()
        killed += process.exitcode == -signal.SIGKILL
        if job is export and (folder / "out/model.pte").exists():
            assert contents(folder / "out") == want
        assert job(llama, folder) == want


@pytest.mark.parametrize("job", [quantize, train])
def test_a_full_disk_is_named_and_loses_nothing(llama, tmp_path, job):
    _, error = forked(partial(job, llama, tmp_path / "full"), largest_file=40_000)[1].recv()
    assert isinstance(error, wb.UserError)
    assert "Make room" in str(error)
    assert job(llama, tmp_path / "full") == job(llama, tmp_path / "clean")


def test_a_full_disk_leaves_the_earlier_export_and_a_partial_one_does_not_open(study, tmp_path):
    first, second = (
        partial(each.export, "xnnpack", context=64, prefill=16) for each in study.add(["int4-rtn", "float"])
    )
    before, _ = contents(first(tmp_path).folder), second()
    _, error = forked(partial(second, tmp_path), largest_file=40_000)[1].recv()
    assert "Make room" in str(error)
    assert {file.name for file in tmp_path.iterdir()} == before.keys()
    assert contents(tmp_path) == before
    (tmp_path / "model.ptd").unlink()
    with pytest.raises(wb.UserError, match=r"no model\.ptd"):
        wb.Export(tmp_path)


@pytest.mark.parametrize("job", [quantize, train])
def test_damaged_files_are_computed_again(llama, tmp_path, job):
    want, rng = job(llama, tmp_path), random.Random(0)
    for _ in range(2):
        shutil.rmtree(tmp_path / "saved", ignore_errors=True)
        for file in sorted(files_in(tmp_path / "store").values()):
            is_last = file.parent.parent.name == "scores" and file.name != RECORD  # or nothing else would be read
            if (data := file.read_bytes()) and (is_last or rng.random() < 0.15):
                flipped = data[:-3] + bytes([data[-3] ^ 1]) + data[-2:]
                file.write_bytes(rng.choice([flipped, data[: len(data) // 2], bytes(len(data))]))
        assert job(llama, tmp_path) == want


def test_a_destination_inside_a_file_is_refused_before_any_work(llama, tmp_path):
    (file := tmp_path / "study.toml").write_text(f'model = "{llama}"\nrecipes = ["int8"]')
    (result,) = open_study(llama, tmp_path).add("int8")
    for write in (
        partial(result.export, "xnnpack", file / "out"),
        partial(result.save, file / "saved"),
        partial(result.recipe.save, file / "recipe.toml"),
        partial(write_report, file, file / "report.html", tmp_path / "store"),
        partial(wb.bench, llama, "int8", out=file / "bench.json", store=tmp_path / "store"),
    ):
        with pytest.raises(wb.UserError, match=r"study\.toml is a file"):
            write()
    assert not list(tmp_path.glob("store/*/codes"))


def without_privileges(job):
    """The job's outcome in a process that file modes bind. Root's ignores them until it gives up its capabilities."""

    def run():
        if os.geteuid() == 0:
            version, nothing = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
            assert ctypes.CDLL(None).capset(version, nothing) == 0
        return job()

    return forked(run)[1].recv()[1]


def test_a_read_only_store_gives_what_it_holds_and_refuses_the_rest(llama, tmp_path):
    want, store = quantize(llama, tmp_path), tmp_path / "store"
    assert len({file.stat().st_mode for file in store.glob("v1/*/*/*")}) == 1  # so others can read all of it or none
    (large := tmp_path / "large").write_bytes(bytes(2**20))
    for path in (store, *store.rglob("*")):
        path.chmod(path.stat().st_mode & 0o555)

    def hash_later():
        with patch("time.time", return_value=time.time() + 60):  # by when a large file's hash would be stored
            return Store(store).file_hash(large)

    assert without_privileges(partial(quantize, llama, tmp_path)) == want
    assert without_privileges(lambda: wb.list_store(store).rows) == wb.list_store(store).rows != []
    assert without_privileges(hash_later) == hashlib.sha256(bytes(2**20)).hexdigest()
    for job in (lambda: open_study(llama, tmp_path).run("int8"), partial(wb.prune_store, store, max_mb=0)):
        error = without_privileges(job)
        assert isinstance(error, wb.UserError)
        assert str(error).startswith(f"The store at {store} is read-only")


def test_training_gives_the_same_where_the_caller_has_turned_gradients_off(one_block, tmp_path):
    with torch.no_grad():
        without = train(one_block, tmp_path / "off")
    assert without == train(one_block, tmp_path / "on")


def test_two_processes_share_a_store(llama, tmp_path):
    def job():
        return quantize(llama, tmp_path / "shared"), open_study(llama, tmp_path / "shared").add({"a": TRAINED})[0].row()

    first, second = (receiver.recv()[1] for _, receiver in [forked(job), forked(job)])
    assert first == second
    assert first[0] == quantize(llama, tmp_path / "alone")


@pytest.mark.parametrize("changed", ["model.safetensors", "config.json", "tokenizer.json", "text.txt"])
def test_a_changed_file_never_gives_a_stale_result(llama, tmp_path, changed):
    model = shutil.copytree(llama, tmp_path / "model")
    (text := model / "text.txt").write_text(" ".join(tiny.sentences(40)))

    def open_in(store):
        return wb.Study(model, evaluation=wb.Text(text, windows=2), store=tmp_path / store)

    before = (study := open_in("used")).run(["int8"]).compare().rows
    if changed == "model.safetensors":
        tiny.make_model(seed=1).save_pretrained(model)
    else:
        old, new = {"config.json": ("500.0", "50.0"), "tokenizer.json": ('space": false', 'space": true')}.get(
            changed, "ab"
        )
        (model / changed).write_text((model / changed).read_text().replace(old, new))
    with pytest.raises(wb.UserError, match="changed after this study opened it"):
        study.compare()
    assert before != open_in("used").run(["int8"]).compare().rows == open_in("new").run(["int8"]).compare().rows
