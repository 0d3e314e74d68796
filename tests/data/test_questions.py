import bz2
import json

import pytest

import workbench as wb
from tests import task_files
from workbench.data.questions import Question, read_questions

WANT = [
    Question("Question: Café?\nAnswer:", ["no", "007", "yes"], 2),
    Question("Question: Two?\nAnswer:", ["x", "y"], 0),
]


def read(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    return read_questions(wb.Task(tmp_path / name))[1]


@pytest.mark.parametrize(
    "text",
    [
        "question,A,B,C,answer\nCafé?,no,007,yes,C\nTwo?,x,y,,A\n",
        "\ufeffAnswer; Question;Option A;Option B;Option C\r\nc;Café?;no;007;yes\r\n;;;;\r\n(a);Two?;x;y;\r\n",
        "question,choice1,choice2,choice3,label\nCafé?,no,007,yes,3\nTwo?,x,y,,1\n",
        "question,choice1,choice2,choice3,label\nCafé?,no,007,yes,C\nTwo?,x,y,,A\n",
        "question,A,B,C,correct\nCafé?,no,007,yes,Yes\nTwo?,x,y,,x\n",
        'question,choices,answer\nCafé?,"[""no"", ""007"", ""yes""]",2\nTwo?,"[""x"", ""y""]",0\n',
    ],
)
def test_own_files_as_people_write_them(tmp_path, text):
    assert read(tmp_path, "mine.csv", text) == WANT


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("question,A,B,C,answer\nq,x,y,z,1\nr,x,y,z,2\n", "numbers from 0 or numbers from 1"),
        ("question,A,B,answer\nq,2,1,1\nr,2,1,2\n", "the choices' text or numbers from 1"),
        ("question,A,B,answer\nq,x,y,A\nr,x,y,C\n", "'C' of item 2"),
        ("question,A,B,answer\nq,x,y,A\nr,x,,A\n", "Item 2"),
        ("question,A,B,answer\nWho, then,x,B,A\nr,x,y,A\n", "Cannot read"),
        ("question,A,B,answer\nr,x,y,A\nWho, then,x,B,A\n", "Cannot read"),
        ("q,first,second\na,b,c\n", "has the columns 'q'"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_refused(tmp_path, text, message):
    with pytest.raises(wb.UserError, match=message):
        read(tmp_path, "mine.csv", text)


@pytest.mark.parametrize("field", ["label", "activity_label", "ctx_b"])
def test_an_empty_field_of_a_public_task_is_refused(tmp_path, field):
    first, second = task_files.items("hellaswag", 2)
    with pytest.raises(wb.UserError, match="Item 2"):
        read_questions(wb.Task(task_files.write([first, second | {field: None}], tmp_path / "hellaswag.jsonl")))


def test_passages_are_kept_and_other_columns_are_named(tmp_path):
    (tmp_path / "mine.csv").write_text("passage,prompt,question,A,B,answer,page\nP,R,Q,x,y,B,12\n")
    want = "own", [Question("P\nR\nQuestion: Q\nAnswer:", ["x", "y"], 1)], ["page"]
    assert read_questions(wb.Task(tmp_path / "mine.csv")) == want


def test_a_split_without_answers_is_refused(tmp_path):
    with pytest.raises(wb.UserError, match="split with answers"):
        read(tmp_path, "test.json", json.dumps([row | {"label": -1} for row in task_files.items("piqa")]))


def test_plain_layouts_give_the_same_questions(tmp_path):
    def from_rows(name):
        return read(tmp_path, "rows.json", json.dumps(task_files.items(name)))

    lines = [str(line) for each in from_rows("hellaswag") for line in (each.context, each.answer, *each.choices)]
    (tmp_path / "six.txt.bz2").write_bytes(bz2.compress("\r\n".join(lines).encode()))
    assert read_questions(wb.Task(tmp_path / "six.txt.bz2")) == ("hellaswag", from_rows("hellaswag"), [])
    raw = " \n" + "".join(row["page"] for row in task_files.items("wikitext"))
    assert read(tmp_path, "wiki.raw", raw) == from_rows("wikitext")
