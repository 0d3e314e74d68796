import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from workbench.studyfile import StudyFile

ROOT = Path(__file__).parents[1]
LENGTHS = ["--context", "64", "--prefill", "16"]


def run(*arguments):
    return subprocess.run([sys.executable, "-m", "workbench", *map(str, arguments)], capture_output=True, text=True)


def rows(*arguments):
    done = run(*arguments, "--json")
    assert done.returncode == 0, done.stderr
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


def test_report_is_one_self_contained_page(llama, tmp_path):
    (tmp_path / "mine.toml").write_text('preset = "int4-gptq"')
    (tmp_path / "study.toml").write_text(f"""
model = {json.dumps(os.path.relpath(llama, tmp_path))}
evaluation = {{windows = 4}}
[recipes]
plain = "int4-rtn"
"<b>mine</b>" = "mine.toml"
wide = {{weights = "fp8"}}
[export]
prefill = 16
out = "shipped"
prompt = "<i>Hi</i>"
""")
    assert len(rows("report", tmp_path / "study.toml", "--out", tmp_path / "report.html")) == 3
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;mine&lt;/b&gt; keeps the most quality" in page
    assert page.count('src="data:image/png') == 3
    assert not re.search(r'<script|<link|<b>|<i>|(src|href)="(?!data:|#)', page)
    assert str(tmp_path) not in page
    assert (tmp_path / "shipped/model.pte").exists()


def test_report_without_an_export(llama, tmp_path):
    (tmp_path / "study.toml").write_text(f'model = "{llama}"\nrecipes = ["fp8"]')
    rows("report", tmp_path / "study.toml", "--out", tmp_path / "report.html")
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
    assert "int4-gptq" in opened.results


def test_max_mb_reaches_auto_and_no_other_recipe(llama, tmp_path):
    plain, mixed = rows("compare", llama, "--recipe", "int4-rtn", "--recipe", "auto", "--max-mb", "1", "--windows", "2")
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
