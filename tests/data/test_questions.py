import bz2
import gzip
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
    want = "own", [Question("P\nR\nQuestion: Q\nAnswer:", ["x", "y"], 1)], ["columns not used: page"]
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


ICE = Question("Question: Melts?\nAnswer:", ["ice", "stone", "iron"], 0)
HONEY = Question("Question: Bees?\nAnswer:", ["milk", "silk", "honey"], 2)


@pytest.mark.parametrize(
    "text",
    [
        "question,choice1,choice2,choice3,answer\nMelts?,ice,stone,iron,0\nBees?,milk,silk,honey,2\n",
        "question,A,B,C,AnswerKey\nMelts?,ice,stone,iron,A\nBees?,milk,silk,honey,C\n",
        "i,x,y,question,A,B,C,answer\n1,7,7,Melts?,ice,stone,iron,A\n2,7,7,Bees?,milk,silk,honey,C\n",
        "question,choice1,choice2,choice3,choice4,answer\nMelts?,ice,stone,iron,,A\nBees?,milk,,silk,honey,D\n",
        ",question,choices,answer\n0,Melts?,\"['ice', 'stone', 'iron']\",0\n1,Bees?,\"['milk', 'silk', 'honey']\",2\n",
        "question,choices,answer\nMelts?,['ice' 'stone' 'iron'],ice\nBees?,['milk' 'silk' 'honey'],honey\n",
    ],
)
def test_the_answer_key_points_at_the_right_choice(tmp_path, text):
    assert read(tmp_path, "mine.csv", text) == [ICE, HONEY]


def objects(question, **fields):
    options = [{"text": text, "is_correct": at == question.answer} for at, text in enumerate(question.choices)]
    return {"question": question.context.split()[1], "options": options, **fields}


@pytest.mark.parametrize(
    "rows",
    [
        [objects(ICE, answer=0), objects(HONEY, answer=2)],
        [objects(ICE), objects(HONEY)],
        [
            {"question_stem": "Melts?", "choices": {"text": ICE.choices, "label": [*"CBA"]}, "answerKey": "C"},
            {
                "query": "Bees?",
                "choice1": "milk",
                "choice2": float("nan"),
                "choice4": "silk",
                "choice5": "honey",
                "gold": "E",
            },
        ],
    ],
)
def test_choices_as_objects_and_rows_of_different_layouts(tmp_path, rows):
    (tmp_path / "mine.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode()))
    assert read_questions(wb.Task(tmp_path / "mine.jsonl.gz")) == ("own", [ICE, HONEY], [])


def test_no_choice_of_a_long_series_is_lost(tmp_path):
    row = {"question": "q", "answer": "K"} | {f"choice{number}": str(number * 7) for number in range(1, 13)}
    (found,) = read(tmp_path, "mine.json", json.dumps([row]))
    assert (found.choices, found.answer) == ([str(number * 7) for number in range(1, 13)], 10)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (objects(HONEY, answer="A"), "'A' of item 2 .* marked as correct"),
        ({"question": "q", "choices": [{"id": 1}, {"id": 2}], "answer": "A"}, "Item 2 .* has the choice"),
        ({"question": "q", "choices": ["x", "", "y"], "answer": "B"}, "'B' of item 2"),
        ({"question": "cut \ud83d", "choices": ["x", "y"], "answer": "A"}, "Item 2 .* lone surrogate"),
        ({"question": "q", "A": "x", "B": "y", "option1": "v", "option2": "w", "answer": "A"}, "more than one series"),
    ],
)
def test_an_item_that_would_be_misread_is_refused(tmp_path, row, message):
    with pytest.raises(wb.UserError, match=message):
        read(tmp_path, "mine.json", json.dumps([objects(ICE, answer="A"), row]))
