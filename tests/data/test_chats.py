"""Chats, against what transformers' apply_chat_template makes of the same turns."""

import datetime
import json

import pytest
from transformers.utils import chat_template_utils

import workbench as wb
from tests import tiny
from tests.texts import assistant, save_tokenizer, user, write
from workbench.data.templates import render_chat

# Like Qwen3's, it has tools, and keeps only the reasoning that follows the last question.
FULL = (
    "{% if tools %}[tools]{{ tools | tojson }}</s>{% endif %}"
    "{% for m in messages %}[{{ m.role }}]{% if m.role == 'user' and m.name %}{{ m.name }}: {% endif %}"
    "{% if m.reasoning_content and 'user' not in messages[loop.index:] | map(attribute='role') %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}<call>{{ call.function | tojson }}</call>{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
SYSTEM, HI, HELLO = {"role": "system", "content": "Be brief."}, user("Hi"), assistant("Hello")
FUNCTION = {"name": "add", "parameters": {"type": "object"}}
TOOLS, CALLED = [{"type": "function", "function": FUNCTION}], {"name": "add", "arguments": {"a": 1}}
AS_TEXT, RESULT = CALLED | {"arguments": '{"a": 1}'}, {"role": "tool", "content": "3"}
WITH_A_CALL = [HI, assistant("", tool_calls=[{"type": "function", "function": CALLED}]), RESULT, HELLO]


def sharegpt(*turns):
    return [{"from": role, "value": value} for role, value in turns]


@pytest.fixture
def see(tmp_path):
    def see(*rows, template=FULL, **options):
        see.tokenizer = save_tokenizer(tmp_path / "model", template, **options)
        return wb.preview(tmp_path / "model", write(tmp_path / "chats.jsonl", rows))

    return see


def test_each_row_has_its_own_layout_and_names_for_roles(see):
    roles = [("human", "chatgpt"), ("USER", "Assistant"), ("user", "model"), ("Human", "bot")]
    rows = [{"conversations": sharegpt((asks, "Hi"), (answers, "Hello"))} for asks, answers in roles]
    rows += [
        {"Messages": [HI, HELLO]},
        {"input": "Hi", "output": "Hello", "content": "faq"},
        {"messages": repr([HI, HELLO])},
    ]
    rows += [{"instruction": "Hi", "input": float("nan"), "output": "Hello"}]
    found = see(*rows, {"text": "Plain."})
    chat = {"text": see.tokenizer.apply_chat_template([HI, HELLO], tokenize=False), "learned": "Hello</s>"}
    assert found.rows == [chat] * 8 + [{"text": "Plain.", "learned": "Plain."}]
    assert found.notes == [
        "These columns and fields were not used: 'content'.",
        "Repeated documents, which count once: 7.",
    ]


@pytest.mark.parametrize(
    ("row", "turns", "learned"),
    [
        ({"system": "Be brief.", "messages": [HI, HELLO]}, [SYSTEM, HI, HELLO], "Hello</s>"),
        ({"System Prompt": "Be brief.", "question": "Hi", "response": "Hello"}, [SYSTEM, HI, HELLO], "Hello</s>"),
        (
            {"system": "Be brief.", "history": [["a", "b"]], "instruction": "Hi", "output": "Hello"},
            [SYSTEM, user("a"), assistant("b"), HI, HELLO],
            "b</s>Hello</s>",
        ),
        ({"prompt": "Hi", "input": "a", "context": "b", "answer": 0}, [user("Hi\n\na\n\nb"), assistant("0")], "0</s>"),
        ({"messages": [HI, assistant("Bad", weight=0), HI, HELLO | {"weight": 1}]}, None, "Hello</s>"),
        ({"messages": [HI | {"name": "Ann"}, HELLO]}, None, "Hello</s>"),
        ({"messages": [HI, assistant("Hello", reasoning_content="Hm")]}, None, "<think>Hm</think>Hello</s>"),
        ({"messages": [HI, assistant("Hello", thinking="Hm")]}, None, "<think>Hm</think>Hello</s>"),
    ],
)
def test_nothing_of_a_row_is_lost(see, row, turns, learned):
    found = see(row)
    text = see.tokenizer.apply_chat_template(turns or row["messages"], tokenize=False)
    assert (found.rows, found.notes) == ([{"text": text, "learned": learned}], [])


CALLS = [
    {"tools": TOOLS, "messages": WITH_A_CALL},
    {"tools": TOOLS, "messages": [HI, assistant(None, tool_calls=[{"function": AS_TEXT}]), RESULT, HELLO]},
    {
        "functions": [FUNCTION],
        "messages": [HI, assistant(None, function_call=AS_TEXT), RESULT | {"role": "function"}, HELLO],
    },
    {
        "tools": json.dumps([FUNCTION]),
        "conversations": sharegpt(
            ("human", "Hi"), ("function_call", json.dumps(CALLED)), ("observation", "3"), ("gpt", "Hello")
        ),
    },
]


@pytest.mark.parametrize("row", CALLS)
def test_tool_calls_are_rendered_and_learned_or_refused_by_name(see, row):
    (found,) = see(row).rows
    assert found["text"] == see.tokenizer.apply_chat_template(WITH_A_CALL, tools=TOOLS, tokenize=False)
    assert found["learned"] == '<call>{"name": "add", "arguments": {"a": 1}}</call></s>Hello</s>'
    with pytest.raises(wb.UserError, match=r"Row 1 of chats.jsonl has tool calls .* in turn 2 .* no place"):
        see(row, template=tiny.CHAT_TEMPLATE)


def test_arguments_stay_text_for_a_template_that_prints_them(see):
    (found,) = see(
        CALLS[1], template=FULL.replace("call.function | tojson", "call.function.name + call.function.arguments")
    ).rows
    assert found["learned"] == '<call>add{"a": 1}</call></s>Hello</s>'


def test_a_call_is_learned_up_to_an_end_token_of_its_own(see):
    template = FULL.replace(
        "{% endfor %}</s>{% endfor %}", "{% endfor %}{{ '<s>' if m.tool_calls else '</s>' }}{% endfor %}"
    )
    assert see(CALLS[0], template=template).rows[0]["learned"].endswith("</call><s>Hello</s>")


def test_earlier_reasoning_that_the_template_leaves_out_is_reported(see):
    turns = [HI, assistant("One", reasoning_content="Old"), HI, assistant("Two", reasoning_content="New")]
    found = see({"messages": turns})
    text = see.tokenizer.apply_chat_template(turns, tokenize=False)
    assert found.rows == [{"text": text, "learned": "One</s><think>New</think>Two</s>"}]
    assert found.notes == ["The model's template leaves out reasoning in: row 1 of chats.jsonl."]


@pytest.mark.parametrize("prompt", ["[assistant]{%", "[assistant]<think>{%"])
def test_answers_are_learned_where_a_template_strips_their_reasoning(see, prompt):
    template = tiny.CHAT_TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]").replace(
        "[assistant]{%", prompt
    )
    found = see({"messages": [HI, assistant("<think>hm</think>first"), HI, assistant("second")]}, template=template)
    assert found.rows[0]["learned"] == "first</s>second</s>"
    assert "leaves out reasoning" in found.notes[0]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [SYSTEM, HI, HELLO]}, r"turn 1 \(system\), for which the model's template has no place"),
        ({"messages": [HI, assistant("Hello", thinking="Hm")]}, "'thinking' in turn 2"),
        ({"tools": TOOLS, "messages": [HI, HELLO]}, "has tools, for which"),
        ({"messages": [HI, {"role": "narrator", "content": "So"}]}, "unknown role 'narrator'"),
        ({"messages": [HI, assistant("Hello", weight=0.5)]}, "weight 0.5"),
        ({"messages": [user([{"type": "image", "url": "a.png"}]), HELLO]}, "'image'.*is not text"),
        ({"messages": [HI, assistant("cut \ud83d")]}, "lone surrogate"),
        ({"text": "cut \ud83d"}, "lone surrogate"),
        ({"ask": "Hi", "reply": "Hello"}, "among 'ask', 'reply'"),
    ],
)
def test_what_cannot_be_read_is_refused_by_row_and_cause(see, row, message):
    without_system = tiny.CHAT_TEMPLATE.replace("in messages", "in messages if m.role != 'system'")
    with pytest.raises(wb.UserError, match=f"[Rr]ow 2 of chats.jsonl.*{message}"):
        see({"messages": [HI, HELLO]}, row, template=without_system)


def test_what_is_left_out_is_named_in_the_preview_the_training_note_and_the_texts_name(llama, tmp_path):
    rows = [{"question": line[:9], "answer": line[9:20], "document": "faq.pdf"} for line in tiny.sentences(20)]
    rows += [{"question": "Hi", "answer": float("nan")}, {}, rows[0], {"messages": [HI | {"lang": "en"}]}]
    data = write(tmp_path / "faq.jsonl", rows)
    found, texts = wb.preview(llama, data), wb.Study(llama, evaluation=data)._evaluator.texts
    assert found.rows[0]["text"] == f"[user]{rows[0]['question']}</s>[assistant]{rows[0]['answer'].strip()}</s>"
    assert found.notes == [
        "These columns and fields were not used: 'document', 'lang'.",
        "Left out, for lack of a text, a question or an answer: row 21 of faq.jsonl.",
        "Empty rows were left out: 1.",
        "Chats that were left out, since they have no answer to learn: 1.",
        "Repeated documents, which count once: 1.",
    ]
    assert all(note in wb.QLoRA(data=data).examples(texts)["note"] for note in found.notes)
    assert texts.evaluation.name == "faq.jsonl (incomplete rows: 1)"


def test_a_column_with_the_whole_exchange_written_out_is_the_text(see):
    assert see({"instruction": "Hi", "output": "Yo", "text": "# Hi\n# Yo"}).rows[0]["text"] == "# Hi\n# Yo"


def test_a_template_prints_one_date_on_every_day(see, monkeypatch):
    clock = "{% if strftime_now is defined %}{{ strftime_now(form) }}{% endif %}"
    template = "\n  {% set form = '%A %-d %b %B %Y, %m/%d/%y %H:%M' %}" + clock + tiny.CHAT_TEMPLATE
    (found,) = see({"messages": [HI, HELLO]}, template=template).rows
    assert "Friday 26 Jul July 2024, 07/26/24 00:00[user]" in found["text"]

    class ThatDay:
        now = staticmethod(lambda: datetime.datetime(2024, 7, 26))

    assert found["text"] == render_chat(see.tokenizer, [HI, HELLO])
    monkeypatch.setattr(chat_template_utils, "datetime", ThatDay)
    assert found["text"] == see.tokenizer.apply_chat_template([HI, HELLO], tokenize=False)


def test_lm_eval_gets_the_same_date(llama):
    model = wb.Study(llama).add("float")[0].lm()
    model.tokenizer.chat_template = "{{ strftime_now('%Y-%m-%d') }}" + tiny.CHAT_TEMPLATE
    assert model.apply_chat_template([HI]) == "2024-07-26[user]Hi</s>[assistant]"
