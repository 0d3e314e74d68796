"""The manual's examples: Python runs on a tiny model, commands go through the parser, and files are read."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import lm_eval.tasks
import pytest
import typer

import workbench as wb
from tests import task_files, tiny
from tests.model import test_meta
from workbench.api.studyfile import StudyFile
from workbench.cli import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Every statement runs. What it names on the hub, a phone or a cluster is replaced by something that is here.
STAND_INS = {
    r'"HuggingFaceTB/[\w-]+"': '"model"',
    '"meta-llama/Llama-3.2-1B-Instruct"': '"from Meta"',
    '"hellaswag"|"arc_easy"': '"mine.csv"',
    "lm-eval:gsm8k": "lm-eval:questions.yaml",
    r'\["mmlu"\]': '["questions.yaml"], task_manager=lm_eval.tasks.TaskManager(include_defaults=False)',
    '"/shared/store"': '"shared store"',
    '"runners/", serial="R5CX10", host="lab:5037"': '"my runners", serial="A1", host="lab:5038"',
    r'export\("vulkan"\)': 'export("xnnpack")',  # the stand-in phone has no GPU
    r'study.time_formats\("auto"\)': '{"int4-g32": 30, "int8": 20}',  # test_mixing.py times formats
    r"seeds=\[0, 1, 2\]": "seeds=[0]",  # for time
}


def examples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


@pytest.fixture(scope="module")
def users_files(tmp_path_factory):
    """The files that the examples take for granted."""
    folder = tmp_path_factory.mktemp("manual")
    sizes = {"num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 128, "max_position_embeddings": 256}
    tiny.save(tiny.make_model(**sizes), folder / "model")
    test_meta.write(folder / "from Meta", "float")
    test_meta.write(folder / "Llama-3.2-1B-Instruct-SpinQuant_INT4_EO8", "spinquant")
    (folder / "mine.csv").write_text("".join((ROOT / "data/tasks/everyday.csv").read_text().splitlines(True)[:4]))
    task_files.definition(task_files.write(task_files.items("piqa", 4), folder / "questions.jsonl"), "piqa")
    serving = {"qps_list": [1], "server_parameters": {}, "client_parameters": {"num_prompts": 2}}
    (folder / "serving-tests.json").write_text(json.dumps([{"test_name": "serving_gemma3_12b", **serving}]))
    for name in ("latency.json", "serve.json"):
        (folder / name).write_text('{"avg_latency": 2.0, "latencies": [1.0, 3.0]}')
    return folder


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page, "python")], ids=lambda page: page.stem)
def test_python_runs(page, users_files, phone, vllm, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(users_files, tmp_path, dirs_exist_ok=True))
    study, blocks = wb.Study("model", evaluation=wb.Text(windows=2, length=64)), examples(page, "python")
    (result,) = study.add("int8" if page.stem == "servers" else "int4-rtn")  # servers take no groups of 32
    names = {"wb": wb, "lm_eval": lm_eval, "model": "model", "study": study, "result": result, "best": result}
    names["__name__"] = "__main__"  # as in a notebook
    if re.search(r"\bexport[,)]|out/best/", "".join(blocks)):
        names["export"] = result.export("xnnpack", "out/best")
    for block in blocks:
        for pattern, stand_in in STAND_INS.items():
            block = re.sub(pattern, stand_in, block)
        if "import executorch" in block or "from executorch" in block:  # native code, which can abort
            subprocess.run([sys.executable, "-c", block], check=True)
        else:
            exec(compile(block, page.name, "exec"), names)
    assert not names["study"].failures


def test_no_example_is_overlooked_and_no_stand_in_is_left_over():
    for page in PAGES:
        fences = re.findall(r"^.*(?:```|~~~) *py.*", page.read_text(encoding="utf-8"), re.M | re.I)
        assert fences == ["```python"] * len(examples(page, "python")), page.name
    code = "".join(block for page in PAGES for block in examples(page, "python"))
    assert [pattern for pattern in STAND_INS if not re.search(pattern, code)] == []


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
