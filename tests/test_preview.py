import json

import huggingface_hub
import pytest
from typer.testing import CliRunner

import workbench as wb
from tests import tiny
from tests.texts import assistant, save_tokenizer, user, write
from workbench.cli import app


def test_the_rows_are_what_training_learns_up_to_where_it_cuts(llama, tmp_path):
    rows = [
        {"messages": [user(line[:5]), assistant(line[5:15]), user("?"), assistant(line[: at * 4 + 1])]}
        for at, line in enumerate(tiny.sentences(16))
    ]
    data, tokenizer = write(tmp_path / "chats.jsonl", rows), tiny.make_tokenizer()
    found, examples = wb.preview(llama, data), wb.QLoRA(data=data).examples(wb.Study(llama)._evaluator.texts)
    learned = [
        tokenizer.decode(
            [token for token, is_learned in zip(each["tokens"], each["answer"], strict=True) if is_learned]
        )
        for each in examples["training"] + examples["validation"]
    ]
    assert sorted(row["learned"] for row in found.rows) == sorted(learned)
    (note,) = found.notes
    assert "cut at 64 tokens" in note
    assert note in examples["note"]


def test_the_view_shows_the_first_rows_as_text(llama, tmp_path):
    rows = [{"question": f"<b>{number}</b>\x1b[2J\nso?", "answer": "<i>"} for number in range(7)]
    found = wb.preview(llama, write(tmp_path / "chats.jsonl", rows))
    assert len(found.rows) == len(found.to_frame()) == 7
    assert "[user]<b>4</b>\\x1b[2J\n  so?</s>[assistant]«<i></s>»" in str(found)
    assert "<b>5" not in str(found)
    assert "[assistant]<mark>&lt;i&gt;&lt;/s&gt;</mark>" in found._repr_html_()
    assert "<b>" not in found._repr_html_()


def test_the_command_prints_every_row_and_its_notes_apart(llama, tmp_path):
    def run(*arguments):
        done = CliRunner().invoke(
            app, ["preview", str(llama), *map(str, arguments), "--store", str(tmp_path / "store")]
        )
        assert done.exit_code == 0
        return done

    done = run(write(tmp_path / "one.jsonl", [{"body": "grün", "id": 1}]), "--column", "body", "--json")
    assert json.loads(done.stdout) == [{"text": "grün", "learned": "grün"}]
    assert done.stderr == "These columns and fields were not used: 'id'.\n"
    (task := tmp_path / "one.csv").write_text("question,A,B,answer\nWet?,ash,water,B\n")
    want = {"context": "Question: Wet?\nAnswer:", "choices": ["ash", "water"], "answer": "water"}
    assert json.loads(run(task, "--task", "--json").stdout) == [want]
    assert "- ash\n  - «water»" in run(task, "--task").stdout


def test_no_weights_are_asked_of_the_hub(tmp_path, monkeypatch):
    save_tokenizer(folder := tmp_path / "revision")
    asked = []
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_, **__: "cached")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, name, **__: folder / name)
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda _, allow_patterns, **__: asked.extend(allow_patterns) or folder
    )
    assert wb.preview("owner/name", write(tmp_path / "a.jsonl", ["a"])).rows == [{"text": "a", "learned": "a"}]
    assert "tokenizer.json" in asked
    assert not [pattern for pattern in asked if "safetensors" in pattern]


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (5, {}, "`source` must be a string"),
        ("lm-eval:mmlu", {"task": True}, "words its own tasks"),
        ("hellaswag", {"task": True, "column": "a"}, "are for text"),
        ("missing.jsonl", {}, "no file"),
    ],
)
def test_mistakes(llama, source, options, message):
    with pytest.raises(wb.UserError, match=message):
        wb.preview(llama, source, **options)
