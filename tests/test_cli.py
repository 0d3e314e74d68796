import csv
import hashlib
import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from typer.testing import CliRunner

import workbench as wb
from tests import browser, task_files
from workbench.api.studyfile import StudyFile
from workbench.cli import app

ROOT = Path(__file__).parents[1]
LENGTHS = ["--context", "64", "--prefill", "16"]


def run(*arguments):
    return subprocess.run([sys.executable, "-m", "workbench", *map(str, arguments)], capture_output=True, text=True)


def rows(*arguments):
    done = run(*arguments, "--json")
    assert done.returncode == 0, done.stderr
    assert "leaked" not in done.stderr  # as triton says of objects that were not collected
    return json.loads(done.stdout)


def rows_in_this_process(*arguments):
    """For a command that another call has run as users do. Most of a new process's time is imports."""
    done = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert done.exit_code == 0, done.stderr
    return json.loads(done.stdout)


def test_compare_names_recipes_as_typed(llama):
    file = str(ROOT / "data/recipes/int8-down-projections.toml")
    table = rows("compare", llama, "--recipe", "int4-rtn", "--recipe", file)
    assert [(row["recipe"], row["stage"]) for row in table] == [("int4-rtn", "convert"), (file, "convert")]
    assert all({"kl", "kl_low", "perplexity", "top1", "mb"} <= row.keys() for row in table)
    assert table[1]["kl"] < table[0]["kl"]


def test_export_parity_and_profile(llama, tmp_path):
    job = [llama, "--recipe", "int4-rtn", "--target", "xnnpack"]
    (exported,) = rows("export", *job, *LENGTHS, "--out", tmp_path)
    assert {"model.pte", "model.ptd", "tokenizer.json", "manifest.json"} <= {file.name for file in tmp_path.iterdir()}
    stages = rows("parity", *job, "--export", tmp_path)
    assert [row["stage"] for row in stages] == ["float", "prepare", "convert", "device"]
    assert stages[3]["mb"] == exported["mb"]
    (speed,) = rows("profile", *job, *LENGTHS)
    assert min(speed["prefill_tok_s"], speed["decode_tok_s"]) > 0


def test_version():
    assert run("--version").stdout == f"workbench {wb.__version__}\n"


def test_check(llama):
    checks = {row["check"]: row["ok"] for row in rows("check", llama)}
    assert checks["logits"]
    assert checks["xnnpack"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["compare", "--recipe", "int4"], "Unknown preset"),
        (["compare", "--recipe", "int8", "--evaluation", "absent.txt"], "no file absent.txt"),
        (["parity", "--recipe", "fp8"], "XNNPACK cannot run"),
        (["profile", "--recipe", "int8", "--context", "9999"], "16 to 64"),
    ],
)
def test_a_mistake_is_one_line_and_status_2(llama, arguments, message):
    done = run(*arguments, llama)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)
    assert message in done.stderr


def test_report_is_a_page_with_its_notebook_and_figures_and_repeats_from_an_empty_store(llama, tmp_path):
    (tmp_path / "mine.toml").write_text('preset = "int4-gptq"')
    task_files.write(task_files.items("piqa"), tmp_path / "questions.jsonl")
    (tmp_path / "study.toml").write_text(f"""
model = {json.dumps(os.path.relpath(llama, tmp_path))}
evaluation = {{windows = 4}}
tasks = [{{source = "questions.jsonl", limit = 6}}]
diagnose = true
prompts = {{source = ["<i>Why?", {{prompt = "=How?", expected = "So"}}], max_tokens = 8}}
[recipes]
"=1+1" = "int4-rtn"
"<b>mine</b>" = "mine.toml"
wide = {{weights = "fp8"}}
[export]
prefill = 16
out = "shipped"
prompt = "@<i>Hi</i>"
""")
    first = rows("report", tmp_path / "study.toml", "--out", tmp_path / "out/report.html")
    files = {file.suffix: file.read_text(encoding="utf-8-sig") for file in (tmp_path / "out").iterdir()}
    page, record = files[".html"], json.loads(files[".json"])
    assert page.index("&lt;b&gt;mine&lt;/b&gt; keeps the most quality") < page.index("<table")
    assert page.count('src="data:image/png') == 10
    assert not re.search(r'<script|<link|<b>|<i>|(src|href)="(?!data:|#)', page)
    assert not any(str(tmp_path.parent) in text for text in files.values())
    assert (tmp_path / "shipped/model.pte").exists()
    assert "study_file = '../study.toml'" in nbformat.reads(files[".ipynb"], 4).cells[0].source

    table = list(csv.DictReader(io.StringIO(files[".csv"])))
    assert (table[0]["recipe"], float(table[0]["kl"])) == ("'=1+1", first[0]["kl"])
    assert [row["prompt"] for row in table if row["table"] == "generation"] == ["'@<i>Hi</i>"]
    corpus = hashlib.sha256((ROOT / "data/corpus/evaluation.jsonl").read_bytes()).hexdigest()
    assert record["provenance"]["data"]["evaluation"]["sha256"] == corpus
    assert corpus in page

    rows("report", tmp_path / "study.toml", "--out", tmp_path / "out/report.html", "--store", tmp_path / "empty")
    again = json.loads((tmp_path / "out/report.json").read_text())
    assert again.pop("profile") != record.pop("profile")
    assert again == record
    assert all(words in page for words in ("Float model", "The loss is", "tokens a second", "The worst answers of"))
    assert browser.faults([(page, 390), (page, 1280)], tmp_path) == [[], []]


def test_a_report_never_replaces_the_users_own_files(llama, tmp_path):
    (tmp_path / "study.toml").write_text(f'model = "{llama}"\nrecipes = ["fp8"]')
    (tmp_path / "data.csv").write_text("mine")
    done = run("report", tmp_path / "study.toml", "--out", tmp_path / "data.html")
    assert (done.returncode, (tmp_path / "data.csv").read_text()) == (2, "mine")


def test_tasks_diagnose_and_bench(llama, tmp_path):
    task = ["--task", ROOT / "data/tasks/everyday.csv", "--limit", "10"]
    (row,) = rows_in_this_process("compare", llama, "--recipe", "int4-rtn", *task, "--prompts", "builtin")
    assert 0 < row["answer_kl_low"] < row["answer_kl"] and 0 <= row["stopped"] < row["stopped_high"] <= 1
    assert row["everyday_acc_norm_low"] <= row["everyday_acc_norm"] < row["everyday_acc_norm_high"]
    parity = CliRunner().invoke(app, [*map(str, ["parity", llama, "--recipe", "int4-rtn", *LENGTHS, *task])])
    assert "too few to tell" in parity.stdout

    layers = rows("diagnose", llama, "--recipe", "int4-rtn", "--suggest", recipe := tmp_path / "next.toml")
    assert [row["rank"] for row in layers] == list(range(1, 24))
    job = ["bench", llama, "--recipe", recipe, *LENGTHS]
    (tmp_path / "baseline.json").write_text(json.dumps(rows_in_this_process(*job)))
    recipe.write_text('preset = "int4-rtn"')
    done = run(*job, "--baseline", tmp_path / "baseline.json")
    assert (done.returncode, "KL rose" in done.stdout) == (1, True)


def test_report_without_an_export(llama, tmp_path):
    (tmp_path / "study.toml").write_text(f'model = "{llama}"\nrecipes = ["fp8"]')
    rows_in_this_process("report", tmp_path / "study.toml", "--out", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "fp8 keeps the most quality" in page
    assert "How fast" not in page


def test_report_refuses_before_it_starts(llama, tmp_path):
    (tmp_path / "study.toml").write_text(f'model = "{llama}"\nrecipes = ["int8"]\nexport = {{max_mb = 0.001}}')
    done = run("report", tmp_path / "study.toml", "--out", tmp_path / "report.html")
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert "No recipe fits" in done.stderr


def test_quickstart_study_runs_on_another_model(llama):
    study = StudyFile.read(ROOT / "data/studies/quickstart.toml")
    opened = study.replace(model=str(llama), export=study.export.replace(context=None, out=None)).open()
    assert opened["auto"].recipe.max_mb == 110 and opened["qlora-short.toml"].recipe.adapter.steps == 8


def test_max_mb_reaches_auto_and_no_other_recipe(llama, tmp_path):
    recipes = ["--recipe", "int4-rtn", "--recipe", "auto"]
    plain, mixed = rows_in_this_process("compare", llama, *recipes, "--max-mb", "1", "--windows", "2")
    assert plain["notes"] is None
    assert "Layers by format: 23 int8." in mixed["notes"]
    done = run("compare", llama, "--recipe", "int8", "--max-mb", "1")
    assert (done.returncode, "--max-mb is for --recipe auto" in done.stderr) == (2, True)

    (tmp_path / "chats.jsonl").touch()
    (tmp_path / "study.toml").write_text(f"""
model = "{llama}"
export = {{max_mb = 5}}
[recipes]
named = "auto"
own = {{preset = "auto", max_mb = 2, rotation = "none"}}
tuned = {{preset = "qlora", adapter = {{method = "qlora", data = "chats.jsonl"}}}}
""")
    named, own, tuned = StudyFile.read(tmp_path / "study.toml").recipes.values()
    assert (named.max_mb, own.max_mb, own.rotation, tuned.max_mb) == (5, 2, None, None)
    assert tuned.adapter.data == str(tmp_path / "chats.jsonl")
