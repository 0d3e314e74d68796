"""A link that leads nowhere is named as that, wherever a path is given, and is left as it is."""

import shutil
from pathlib import Path

import pytest

import workbench as wb
from workbench.api.report import write_report


def study_file(llama, text='recipes = ["int8"]'):
    Path("study.toml").write_text(f'model = "{llama}"\n{text}')
    return Path("study.toml")


def result(llama):
    return wb.Study(llama).add("int8")[0]


USES = {
    "model": lambda llama, link: wb.Study(link),
    "text.txt": lambda llama, link: wb.Study(llama, evaluation=link),
    "task.csv": lambda llama, link: wb.Study(llama).tasks(link),
    "recipe.toml": lambda llama, link: wb.Study(llama).add(link),
    "store": lambda llama, link: wb.Study(llama, store=link),
    "above a store": lambda llama, link: wb.prune_store(f"{link}/store"),
    "export": lambda llama, link: wb.Export(link),
    "out": lambda llama, link: result(llama).export("xnnpack", link),
    "saved": lambda llama, link: result(llama).save(link),
    "saved.toml": lambda llama, link: wb.Recipe().save(link),
    "baseline.json": lambda llama, link: wb.bench(llama, "int8", baseline=link),
    "rows.json": lambda llama, link: wb.bench(llama, "int8", out=link),
    "linked study.toml": lambda llama, link: write_report(Path(link), Path("report.html")),
    "report.html": lambda llama, link: write_report(study_file(llama), Path(link)),
    "report.csv": lambda llama, link: write_report(study_file(llama), Path("report.html")),
    "named.toml": lambda llama, link: write_report(study_file(llama, f'recipes = ["{link}"]'), Path("report.html")),
    "runner.log": lambda llama, link: wb.read_logs(link),
}


@pytest.mark.parametrize("name", USES)
@pytest.mark.parametrize("is_loop", [False, True], ids=["dangling", "loop"])
def test_a_broken_link_is_named(llama, tmp_path, monkeypatch, name, is_loop):
    monkeypatch.chdir(tmp_path)
    Path(name).symlink_to(target := name if is_loop else "gone")
    with pytest.raises(wb.UserError, match=f"{name} is a link to {target}, which {'leads' if is_loop else 'does not'}"):
        USES[name](llama, name)
    assert {file.name for file in tmp_path.iterdir()} - {"study.toml"} == {name}
    assert Path(name).is_symlink()


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "generation_config.json", "chat_template.jinja"])
def test_a_models_file_that_is_a_broken_link_does_not_count_as_absent(llama, tmp_path, name):
    model = shutil.copytree(llama, tmp_path / "model")
    (model / name).unlink()
    (model / name).symlink_to("../blobs/gone")
    with pytest.raises(wb.UserError, match=f"{name} is a link to ../blobs/gone"):
        wb.Study(model)


def test_a_file_is_written_through_a_link_that_works(tmp_path):
    wb.PRESETS["int8"].save(file := tmp_path / "recipe.toml")
    (link := tmp_path / "latest.toml").symlink_to(file)
    wb.PRESETS["fp8"].save(link)
    assert (link.is_symlink(), wb.Recipe.load(file)) == (True, wb.PRESETS["fp8"])
