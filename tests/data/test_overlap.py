"""Evaluation text that a recipe has learned from is refused, and other text is not."""

import json
import random
import shutil
from pathlib import Path

import pytest

import workbench as wb
from tests import tiny
from tests.texts import assistant, user, write
from workbench.data import overlap
from workbench.data.documents import Document

LINES = tiny.sentences(400)
SHORT = [{"question": line[:12], "answer": line[12:22]} for line in LINES]
BOILERPLATE = " ".join(tiny.sentences(5, seed=2))


def check(model, learned, scored, role):
    recipe = wb.Recipe(adapter=wb.QLoRA(data=learned, steps=1)) if role == "training" else "int4-gptq"
    study = wb.Study(model, evaluation=scored, **({} if role == "training" else {"calibration": learned}))
    study.add({"learns": recipe})[0]._model.check_text()
    return study


@pytest.mark.parametrize("role", ["training", "calibration"])
@pytest.mark.parametrize("rows", [SHORT, [{"text": line[:20]} for line in LINES]], ids=["chats", "text"])
def test_a_copy_or_a_shuffled_subset_of_short_rows_is_refused(llama, tmp_path, rows, role):
    learned = write(tmp_path / "learned.jsonl", rows)
    for scored in (rows, random.Random(0).sample(rows, 40)):
        with pytest.raises(wb.UserError, match=f"100% of the evaluation text .* is also {role} text"):
            check(llama, learned, write(tmp_path / "scored.jsonl", scored), role)


@pytest.mark.parametrize(
    "chats",
    [
        [{"system": "New.", "messages": [user(row["question"]), assistant(row["answer"])]} for row in SHORT[:40]],
        [{"text": "\n".join(row.values())} for row in SHORT[:40]],
    ],
    ids=["under another system prompt", "as plain text"],
)
def test_the_same_chats_in_another_layout_are_refused(llama, tmp_path, chats):
    with pytest.raises(wb.UserError, match="is also training text"):
        check(llama, write(tmp_path / "a.jsonl", SHORT), write(tmp_path / "b.jsonl", chats), "training")


@pytest.mark.parametrize(
    "shared", [{"system": BOILERPLATE}, {"instruction": BOILERPLATE}, {"answer": "Yes, that is quite right."}], ids=list
)
def test_distinct_chats_that_share_a_part_are_accepted(llama, tmp_path, shared):
    rows = [{"input": row["question"], "answer": row["answer"]} | shared for row in SHORT]
    whole = write(tmp_path / "whole.jsonl", rows)
    for learned, scored in [
        (whole, whole),
        (write(tmp_path / "a.jsonl", rows[:300]), write(tmp_path / "b.jsonl", rows[300:])),
    ]:
        texts = check(llama, learned, scored, "calibration")._evaluator.texts
        ((_, trace),) = texts.traces(next(iter(texts._checked)))
        assert texts._reader.sentences(*texts.evaluation.origin).share_in(trace) == 0


@pytest.mark.parametrize("end", [".", ""], ids=["sentences", "no punctuation"])
@pytest.mark.parametrize("most", [10**7, 80_000], ids=["whole", "sampled"])
def test_the_share_of_a_long_text_is_measured(end, most, monkeypatch):
    monkeypatch.setattr(overlap, "_MOST_CHARACTERS", most)
    lines = [line.replace(", then.", end) for line in tiny.sentences(3000)]
    learned, scored = (
        overlap.Sentences.of([Document("", " ".join(each))]) for each in (lines[:2000], lines[1500:2500])
    )
    assert scored.share_in(learned.trace) == pytest.approx(0.5, abs=0.06)


def test_a_saved_result_knows_its_text_by_hashes_alone(llama, tmp_path):
    data = write(tmp_path / "data.jsonl", SHORT)
    (result,) = wb.Study(llama).add(
        {"tuned": wb.PRESETS["int4-rtn"].replace(adapter=wb.QLoRA(data=data, steps=1, merge=False))}
    )
    result.save(tmp_path / "saved")
    kl = result.row()["kl"]
    data.unlink()
    ((role, trace),) = json.loads((tmp_path / "saved/result.json").read_text())["traces"]
    assert (role, set(trace), set(map(type, trace["hashes"]))) == ("training", {"ceiling", "hashes"}, {int})
    with pytest.raises(wb.UserError, match="is also training text"):
        wb.Study(llama, evaluation=write(tmp_path / "copy.jsonl", SHORT[::-7])).load(tmp_path / "saved").row()
    assert wb.Study(llama).load(tmp_path / "saved").row()["kl"] == pytest.approx(kl)


def test_a_saved_result_of_the_first_format_refuses_its_text_also_when_saved_again(tmp_path):
    stored = shutil.copytree(Path(__file__).parents[1] / "fixtures/0.1", tmp_path / "stored")
    wb.Study(stored / "model").load(stored / "saved").save(stored / "again")
    study = wb.Study(
        stored / "model", calibration=stored / "text.txt", evaluation=wb.Text(split="calibration", windows=4)
    )
    for folder in ("saved", "again"):
        with pytest.raises(wb.UserError, match="is also calibration text"):
            study.load(stored / folder).row()
