"""An export destroys nothing, and a folder never holds a mix of two."""

import json
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

import workbench as wb
from tests import tiny


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("route", ["itself", "a link to it", "links to its files"])
def test_an_export_does_not_replace_the_model_that_it_is_made_from(study, tmp_path, route):
    folder = study.add("float")[0].export("torchao", tmp_path / "model").folder
    before, source = contents(folder), folder if route == "itself" else tmp_path / "alias"
    if route == "a link to it":
        source.symlink_to(folder)
    elif route == "links to its files":
        source.mkdir()
        for file in folder.iterdir():
            (source / file.name).symlink_to(file)
    for target in ("torchao", "xnnpack"):
        with pytest.raises(wb.UserError, match="which it is made from"):
            wb.Study(source).add("int8")[0].export(target, folder)
    assert contents(folder) == before


def test_an_export_is_not_written_into_the_store(study):
    (result,) = study.add("float")
    with pytest.raises(wb.UserError, match="inside the store"):
        result.export("torchao", result.export("torchao").folder)


def test_an_edited_manifest_removes_nothing_outside_its_folder(study, tmp_path):
    (result,) = study.add("float")
    manifest = result.export("torchao", tmp_path / "out").manifest
    (tmp_path / "thesis.tex").write_text("mine")
    manifest["files"] += ["../thesis.tex", str(tmp_path / "thesis.tex")]
    (tmp_path / "out/manifest.json").write_text(json.dumps(manifest))
    result.export("torchao", tmp_path / "out")
    assert (tmp_path / "thesis.tex").read_text() == "mine"


def test_two_exports_to_one_folder_leave_one_of_them_whole(study, tmp_path):
    results, start = study.add(["float", "fp8-weight-only"]), Barrier(2)
    wanted = [contents(result.export("torchao", tmp_path / result.name).folder) for result in results]

    def export(result, folder):
        start.wait()
        return result.export("torchao", folder)

    with ThreadPoolExecutor(2) as pool:
        for folder in (tmp_path / str(attempt) for attempt in range(20)):
            list(pool.map(export, results, [folder] * 2))
            assert contents(folder) in wanted


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}, "rope_parameters"),
        ({"rms_norm_eps": 0.1}, "rms_norm_eps"),
    ],
)
def test_an_export_of_an_earlier_config_is_refused_and_not_blamed(tmp_path, change, words):
    folder = tiny.save(tiny.make_model("qwen3", num_hidden_layers=1), tmp_path)
    export = wb.Study(folder, evaluation=wb.Text(windows=2)).add("float")[0].export("torchao")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"attention_dropout": 0.1}))
    assert wb.Study(folder).add("float")[0]._exported(export) is export
    (folder / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(wb.UserError, match=f"config.json was different, in its {words}"):
        wb.Study(folder).add("float")[0].parity(export)
