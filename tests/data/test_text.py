import json

import pandas as pd
import pytest

import workbench as wb
from tests import tiny
from tests.texts import common_runs
from workbench.base.bundled import bundled
from workbench.base.store import Store
from workbench.data import text as text_module
from workbench.data.windows import WindowReader

LINES = tiny.sentences(60)
TOKENIZER = tiny.make_tokenizer()


def read(source, role="evaluation", tokenizer=TOKENIZER, **options):
    reader = WindowReader(Store(), lambda: tokenizer, tokenizer.backend_tokenizer.to_str(), 64)
    return reader.read(wb.Text(source, **options), role)


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


@pytest.fixture
def plain(tmp_path):
    (tmp_path / "plain.txt").write_text("\n\n".join(LINES), encoding="utf-8")
    return tmp_path / "plain.txt"


def test_windows_are_evenly_spaced_runs_of_the_text(plain):
    ids, windows = TOKENIZER("\n\n".join(LINES)).input_ids, read(plain, windows=3, length=50)
    last = len(ids) // 50 - 1
    assert windows.tokens.tolist() == [ids[at * 50 : at * 50 + 50] for at in (0, last // 2, last)]
    assert str(windows) == "plain.txt: 3 windows of 50 tokens"


def test_windows_begin_with_the_start_token_when_the_model_expects_one(plain):
    tokens = read(plain, tokenizer=tiny.make_tokenizer(adds_bos=True)).tokens
    assert tokens.shape == (16, 64)
    assert (tokens[:, 0] == 0).all()
    assert (tokens[:, 1:] != 0).all()


FRAME = pd.DataFrame({"id": range(len(LINES)), "Text": LINES})
SAVED = {
    "notes [2].TXT": "\r\n\r\n".join(LINES).encode("utf-8-sig"),
    "rows.jsonl": jsonl({"id": 1, "text": line} for line in ["", *LINES]).encode(),
    "windows.jsonl": (jsonl({"text": line} for line in LINES) + "\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "array.json": json.dumps([{"content": line} for line in LINES], indent=1).encode(),
    "rows.csv": FRAME.to_csv(index=False).encode(),
    "données.csv": FRAME.to_csv(index=False, sep=";", lineterminator="\r\n").encode("utf-8-sig"),
    "one-column.csv": "\n".join(["text", *LINES]).encode(),
    "rows.tsv": FRAME.to_csv(index=False, sep="\t").encode(),
    "rows.parquet": FRAME.to_parquet(),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_tokens(plain, tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name])
    assert read(tmp_path / name).key == read(plain).key


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [{"role": "user", "content": "q\n\nd"}, {"role": "assistant", "content": "a"}]},
        {"messages": '[{"role": "user", "content": "q\\n\\nd"}, {"role": "assistant", "content": "a"}]'},
        {"conversations": [{"from": "human", "value": "q\n\nd"}, {"from": "gpt", "value": "a"}]},
        {
            "messages": [
                {"role": role, "content": [{"type": "text", "text": text}]}
                for role, text in [("user", "q\n\nd"), ("assistant", "a")]
            ]
        },
        {"prompt": "q\n\nd", "completion": [{"role": "assistant", "content": "a"}]},
        {"instruction": "q", "input": "d", "output": "a"},
        {"Prompt": "q\n\nd", "Completion": "a"},
    ],
)
def test_chats_take_the_models_template(llama, tmp_path, row):
    (tmp_path / "chats.jsonl").write_text(jsonl([row]))
    want = {"text": "[user]q\n\nd</s>[assistant]a</s>", "learned": "a</s>"}
    assert wb.preview(llama, tmp_path / "chats.jsonl").rows == [want]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("short.txt", b"Too short.", "needs 256"),
        ("empty.jsonl", b"", "has 0 tokens"),
        ("header.csv", b"id,text\n\n", "has 0 tokens"),
        ("latin.txt", "é".encode("latin-1") * 999, "UTF-8"),
        ("broken.jsonl", b'{"text": "a"}\n{"text": \n', "Cannot read"),
        ("columns.csv", b"title,body\na,b\n", "'title', 'body'"),
        ("numbers.jsonl", b'{"text": 5}\n', "neither text nor a chat"),
        ("tools.jsonl", b'{"messages": [{"role": "assistant", "content": null, "tool_calls": [1]}]}', "tool calls"),
        ("nested.jsonl", b'{"question": "q", "answer": {"text": "a"}}', "as a structure"),
        ("slides.pptx", b"x", "Cannot tell the format"),
    ],
)
def test_bad_files_are_refused_with_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(wb.UserError, match=message):
        read(tmp_path / name)


@pytest.mark.parametrize(("source", "message"), [("wikitext", "Did you mean 'wikitext2'"), ("a/b.txt", "no file")])
def test_unknown_sources(source, message):
    with pytest.raises(wb.UserError, match=message):
        read(source)


def test_an_empty_name_is_not_the_current_folder():
    with pytest.raises(wb.UserError, match="source"):
        wb.Text("")


@pytest.mark.parametrize("reader", [read, wb.read_logs, wb.Recipe.load, lambda file: wb.Task(file).parts()])
def test_a_file_past_the_limit_is_refused_unread(tmp_path, reader):
    with (file := tmp_path / "huge.txt").open("wb") as sparse:
        sparse.truncate(2001 * 10**6)
    with pytest.raises(wb.UserError, match="2,001 MB, and the limit"):
        reader(file)


def test_hub_data_sets_from_a_folder_in_the_hubs_layout(plain, tmp_path, monkeypatch):
    (repository := tmp_path / "repository").mkdir()
    pd.DataFrame({"text": tiny.sentences(60, seed=1)}).to_parquet(repository / "train.parquet")
    pd.DataFrame({"text": LINES}).to_parquet(repository / "test.parquet")
    evaluation = read(repository)
    assert (evaluation.key, evaluation.name) == (read(plain).key, "repository, test")
    assert not common_runs(read(repository, "calibration"), evaluation)
    with pytest.raises(wb.UserError, match="no split 'dev'"):
        read(repository, split="dev")

    named = text_module.NAMED_SETS["wikitext2"]._replace(repository=str(repository), subset="default")
    monkeypatch.setitem(text_module.NAMED_SETS, "wikitext2", named)
    assert (read("wikitext2").key, read("wikitext2").name) == (evaluation.key, "wikitext2, test")


def test_one_file_in_both_roles_is_divided(llama, plain):
    study = wb.Study(llama, calibration=plain, evaluation=plain)
    assert not common_runs(study._evaluator.texts.calibration(), study._evaluator.texts.evaluation)
    assert study.run("int4-gptq").compare().rows[0]["evaluation"] == "plain.txt, last quarter"


def test_calibrating_on_a_copy_of_the_evaluation_text_is_refused(llama, plain, tmp_path):
    (tmp_path / "copy.txt").write_text("A heading. " + plain.read_text(encoding="utf-8"), encoding="utf-8")
    with pytest.raises(wb.UserError, match="also calibration text"):
        wb.Study(llama, calibration=wb.Text(tmp_path / "copy.txt", windows=99), evaluation=plain).run("int4-gptq")


def test_builtin_splits_are_disjoint_and_each_has_every_genre():
    files = [bundled(f"data/corpus/{split}.jsonl") for split in ("calibration", "validation", "evaluation")]
    splits = [pd.read_json(file, lines=True) for file in files]
    assert pd.concat(splits).text.is_unique
    assert [split.genre.nunique() for split in splits] == [9, 9, 9]


@pytest.mark.parametrize(
    ("name", "content", "answer"),
    [
        ("dates.jsonl", '{"question": "q", "answer": "1951-12-25"}\n{"question": "none"}\n', "1951-12-25"),
        ("codes.csv", 'question,"note, too",answer\nq,,007\n', "007"),
    ],
)
def test_answers_that_look_like_dates_or_numbers_stay_as_written(llama, tmp_path, name, content, answer):
    (tmp_path / name).write_text(content)
    assert [row["text"] for row in wb.preview(llama, tmp_path / name).rows] == [f"[user]q</s>[assistant]{answer}</s>"]
