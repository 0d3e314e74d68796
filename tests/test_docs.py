"""The manual's examples: Python runs on a tiny model, commands go through the parser, and files are read."""

import ast
import re
import shlex
import shutil
from pathlib import Path

import pytest
import typer

import workbench as wb
from workbench.api.studyfile import StudyFile
from workbench.cli import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Statements that need a phone, the hub, a cluster's disk, or a model with a longer context.
NOT_RUN = re.compile(r"phone|there|Llama-3|lm.eval|/shared/|serve_bench|read_vllm|runner\.generate")


def examples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page, "python")], ids=lambda page: page.stem)
def test_python_runs(page, llama, wide, tmp_path, monkeypatch):
    model = wide if page.stem in ("research", "scale") else llama
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "data/tasks/everyday.csv", "all.csv")
    Path("mine.csv").write_text("".join(Path("all.csv").read_text().splitlines(keepends=True)[:7]))
    code = re.sub(r'"HuggingFaceTB/[\w-]+"', repr(str(model)), "\n".join(examples(page, "python")))
    code = re.sub('"hellaswag"|"arc_easy"', '"mine.csv"', code).replace('"fp8"]', '"fp8-weight-only"]')
    code = code.replace("seeds=[0, 1, 2]", "seeds=[0]")
    study = wb.Study(model, evaluation=wb.Text(windows=4))
    (result,) = study.add("int4-rtn")
    names = {"wb": wb, "model": model, "study": study, "result": result, "best": result, "w4a8": result.recipe}
    if page.stem in ("diagnosis", "export"):
        names["export"] = result.export("xnnpack", "out/best")
    for statement in ast.parse(code).body:
        if not NOT_RUN.search(source := ast.unparse(statement)):
            exec(source, names)
    assert not names["study"].failures


def test_commands_parse():
    text = "\n".join(block for page in PAGES for block in examples(page, "sh"))
    lines = re.findall(r"^(?:\./run )?workbench (.*)", text, re.M)
    commands = typer.main.get_command(app).commands
    for name, *arguments in (shlex.split(line, comments=True) for line in lines):
        commands[name].make_context(name, arguments)
    assert len(lines) > 8


def test_files_are_read(tmp_path):
    (recipe,), (study,) = (examples(ROOT / f"docs/{page}.md", "toml") for page in ("recipes", "reports"))
    for name, text in {"mine.toml": recipe, "study.toml": study, "questions.csv": ""}.items():
        (tmp_path / name).write_text(text)
    assert StudyFile.read(tmp_path / "study.toml").recipes["from-file"].rounding == wb.GPTQ(refit=0.5)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
