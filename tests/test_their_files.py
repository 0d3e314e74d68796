"""Other tools' files as rows of a study."""

import json
import shutil

import pytest
from typer.testing import CliRunner

import workbench as wb
from tests import tiny
from workbench.cli import app

pytest.importorskip("llama_cpp")
TEXTS = {"evaluation": wb.Text(windows=4)}


@pytest.fixture(scope="module")
def theirs(llama, tmp_path_factory):
    """Bare files, with the scores that they have as exports."""
    folder, (result,) = tmp_path_factory.mktemp("theirs"), wb.Study(llama, **TEXTS).add("int4-rtn")
    exports = {"a.gguf": result.export("gguf"), "b.pte": result.export("xnnpack", single_file=True)}
    for name, export in exports.items():
        shutil.copy(export.folder / f"model{name[1:]}", folder / name)
    for name, target in {"c": "compressed-tensors", "d": "mlx-lm"}.items():
        exports[name] = result.export(target)
        shutil.copytree(exports[name].folder, folder / name, ignore=shutil.ignore_patterns("manifest.json", "token*"))
    return {folder / name: (each.mb, float(result.scores(each)["kl"].mean())) for name, each in exports.items()}


def test_each_kind_joins_the_comparison_and_the_tasks(llama, theirs):
    study = wb.Study(llama, **TEXTS).run(["int8", *theirs, llama])
    comparison = study.compare()
    rows = {row["recipe"]: row for row in comparison.rows}
    for file, (mb, kl) in theirs.items():
        row = rows[str(file)]
        assert (row["stage"], row["mb"], row["kl"]) == ("device", mb, pytest.approx(kl, rel=0.02))
        assert row["kl_gap_low"] <= row["kl_gap"] <= row["kl_gap_high"]
    assert rows[str(llama)]["kl"] < 1e-6
    assert (
        "llama.cpp" in str(comparison)
        and "another tool's file" in str(study)
        and "a.gguf" in str(study.provenance().record)
    )
    assert study.best().name == "int8"

    gguf = next(iter(theirs))
    study = wb.Study(llama, **TEXTS)
    (result,) = study.add({"ours today": gguf})
    stages = {row["recipe"]: row["stage"] for row in study.tasks("data/tasks/everyday.csv", limit=4).rows}
    assert stages == {"float": "float", "ours today": "device"}
    assert result.export().profile(rounds=2).rows[0]["decode_tok_s"] > 0
    with pytest.raises(wb.UserError, match="another tool's file"):
        result.export("xnnpack", "out")


def test_on_the_command_line(llama, theirs):
    program = str(list(theirs)[1])
    ran = CliRunner().invoke(app, ["compare", str(llama), "--recipe", program, "--windows", "4", "--json"])
    assert json.loads(ran.stdout)[0]["kl"] == pytest.approx(list(theirs.values())[1][1], rel=0.02)
    ran = CliRunner().invoke(app, ["profile", str(llama), "--recipe", program, "--json"], catch_exceptions=False)
    assert json.loads(ran.stdout)[0]["decode_tok_s"] > 0


def test_a_file_of_a_model_with_the_same_shapes_is_refused_by_name(theirs, tmp_path):
    study = wb.Study(tiny.save(tiny.make_model(seed=1), tmp_path / "twin"), **TEXTS)
    for file in theirs:
        with pytest.raises(wb.UserError, match=rf"{file.name} is a file of another model than .*twin"):
            study.add(file)


def test_a_folder_cannot_name_kernels_on_the_hub(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    config = shutil.copytree(llama, tmp_path / "theirs") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"attn_implementation": "nobody/nothing"}))
    assert wb.Study(llama, **TEXTS).add(config.parent)[0].row()["kl"] < 1e-6


def test_files_that_cannot_be_used(llama, theirs, tmp_path):
    study = wb.Study(llama, **TEXTS)
    (tmp_path / "pointer.gguf").write_text("version https://git-lfs.github.com/spec/v1")
    short = study.add("int4-rtn")[0].export("xnnpack", context=32).folder / "model.pte"
    for file, words in {"pointer.gguf": "not a .gguf file", "none.pte": "no file", short: "context of 32"}.items():
        with pytest.raises(wb.UserError, match=words):
            study.add(tmp_path / file)
