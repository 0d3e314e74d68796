"""What models write: the figures against transformers' own generation, and prompts as people save them."""

import json

import pandas
import pytest
import torch
import transformers

import workbench as wb
from tests import tiny
from workbench.data.prompts import read_prompts
from workbench.evaluate.answers import matches, repetition
from workbench.measure.requests import Query

ASKED = [f"question {each}" * (1 + each % 3) for each in range(12)]
PROMPTS = wb.Prompts(ASKED, max_tokens=16)


@pytest.fixture(scope="module")
def stopping(tmp_path_factory):
    """A model that sometimes stops by itself."""
    model = tiny.make_model("mistral", num_hidden_layers=1, max_position_embeddings=128, sliding_window=None)
    model.generation_config.eos_token_id = [190, 6]
    return tiny.save(model, tmp_path_factory.mktemp("models") / "stopping")


def in_transformers(model, tokenizer, prompt):
    turn = [{"role": "user", "content": prompt}]
    tokens = torch.tensor([tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=False)])
    return tokens, model.generate(tokens, max_new_tokens=16, do_sample=False)


def test_the_figures_are_those_of_transformers_generation(stopping):
    study, tokenizer = wb.Study(stopping), tiny.make_tokenizer()
    (result,) = study.add({"int3": wb.Recipe(weights=wb.Int(3), embedding=None, head=None)})
    source, rounded = (transformers.AutoModelForCausalLM.from_pretrained(stopping).requires_grad_(False) for _ in "ab")
    for name in (name for name, scheme in result.plan.schemes.items() if scheme.weights):
        rounded.get_submodule(name).weight.copy_(result._model.codes()(name).dequantize())
    kls, stops, lengths = [], [], []
    for prompt in ASKED:
        (tokens, theirs), (_, ours) = (in_transformers(each, tokenizer, prompt) for each in (source, rounded))
        want, got = (each(theirs).logits[0, tokens.shape[1] - 1 : -1].log_softmax(-1) for each in (source, rounded))
        kls.append(float((want.exp() * (want - got)).sum(-1).mean()))
        stops.append(int(ours[0, -1]) in source.generation_config.eos_token_id)
        lengths.append(ours.shape[1] - tokens.shape[1] - stops[-1])
    of_float, row = study.answers(PROMPTS).rows
    assert 0 < sum(stops) < len(stops)
    assert row["answer_kl"] == pytest.approx(sum(kls) / 12, rel=1e-3)
    assert (row["stopped"], row["answer_tokens"]) == pytest.approx((sum(stops) / 12, sum(lengths) / 12))
    assert row["stopped_change"] == pytest.approx(row["stopped"] - of_float["stopped"])
    assert (of_float["answer_kl"], of_float["identical"], of_float["flagged"]) == (0, 1, False)


def test_a_broken_model_is_flagged_and_left_out_and_a_sound_one_is_not(stopping):
    study = wb.Study(stopping, evaluation=wb.Text(windows=2))
    study.add({"int8": "int8", "<b>int2": wb.Recipe(weights=wb.Int(2), embedding=wb.Int(2), head=wb.Int(2))})
    answers = study.answers(PROMPTS)
    assert [row["flagged"] for row in answers.rows] == [False, False, True]
    assert answers.verdict.startswith("<b>int2 ") and "no loss beyond the intervals in: int8." in answers.verdict
    assert "<b>int2" not in answers._repr_html_()
    assert study.best(prefer="size").name == "<b>int2"
    best = study.best(prefer="size", max_answer_kl=0.05, prompts=PROMPTS)
    assert (best.name, "needs answer KL of at most 0.05" in best.left_out["<b>int2"]) == ("int8", True)
    with pytest.raises(wb.UserError, match="No candidate has a share of at least 1 of answers that stop"):
        study.best(min_stopped=1, prompts=wb.Prompts(ASKED, max_tokens=2))


def test_the_shipped_file_is_a_row_with_kl_by_position_up_to_its_context(study, monkeypatch):
    monkeypatch.setattr("workbench.checks.answers._SCORED_IN_A_RUN", 3)
    (result,) = study.add("int4-rtn")
    export = result.export("xnnpack", context=64, prefill=16)
    answers = result.answers(wb.Prompts([*ASKED[:4], "far too long " * 30], max_tokens=16), export)
    _, convert, device = answers.rows
    assert (device["stage"], device["prompts"], answers.by_position[-1]["stop"]) == ("device", 4, 64)
    assert device["answer_kl"] == pytest.approx(convert["answer_kl"], rel=0.1)
    windows = torch.from_numpy(result._evaluator.texts.long_evaluation(3, 64).tokens)
    with torch.no_grad():
        wanted, got = (result.module(stage)(windows).log_softmax(-1) for stage in ("float", "convert"))
    kl = (wanted.exp() * (wanted - got)).sum(-1)
    assert [(row["start"], row["kl"]) for row in answers.by_position] == [
        (start, pytest.approx(kl[:, start : start + 3].mean().item(), rel=0.15)) for start in range(5, 64, 8)
    ]
    assert "too long for a context of 64: prompt 5" in " ".join(answers.notes)


@pytest.mark.parametrize(
    ("answer", "expected", "found"),
    [
        (" paris.", "Paris", (True, True)),
        ("It is in Paris, France.", "paris", (False, True)),
        ("Because", "Au", (False, False)),
        ("It is 14.", "4", (False, False)),
        ("It is -4.5", "4.5", (False, False)),
        ("首都是北京。", "北京", (False, True)),
        ("C#", "C++", (False, False)),
        ("About 1,000.", "1000", (False, True)),
        ("?", "!", (False, False)),
    ],
)
def test_matches(answer, expected, found):
    assert matches(answer, expected) == found


def test_repetition():
    assert (repetition([1, 2, 3]), repetition([*range(20)]), repetition([1, 2] * 5)) == (0, 0, pytest.approx(5 / 7))


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", "\ufeffWhy?\r\n\r\n How? \r\n", [[], []]),
        ("a.csv", "Question,Expected\nWhy?,So\nHow?,\n", [["So"], []]),
        ("a.jsonl", '{"prompt": "Why?", "output": 4}\n{"text": "How?"}', [["4"], []]),
        (
            "b.jsonl",
            '{"prompt": "Why?", "answer": ["a", "b"]}\n{"prompt": "How?", "expected": "c"}',
            [["a", "b"], ["c"]],
        ),
        (
            "a.json",
            json.dumps(
                [
                    {"conversations": [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "So"}]},
                    {"messages": [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "How?"}]},
                ]
            ),
            [["So"], []],
        ),
    ],
)
def test_prompts_in_each_layout(name, content, expected, tmp_path):
    (tmp_path / name).write_bytes(content.encode())
    questions, notes = read_prompts(wb.Prompts(tmp_path / name))
    assert ([(each.text, each.expected) for each in questions], notes) == (
        [*zip(["Why?", "How?"], expected, strict=True)],
        [],
    )


def test_bad_prompts_are_refused_before_any_compute(llama, tmp_path):
    (other := tmp_path / "other.csv").write_text("title,body\na,b\nc,d\n")
    (own := tmp_path / "own.txt").write_text("\n".join(tiny.sentences(300)))
    study = wb.Study(llama, calibration=wb.Text(own, windows=2), store=tmp_path / "store")
    study.add("int4-gptq")
    for prompts, message in {
        other: "Its columns are 'title', 'body'",
        own: "learned from",
        "no.jsonl": "no file",
    }.items():
        with pytest.raises(wb.UserError, match=message):
            study.answers(prompts)
    assert not list(tmp_path.glob("store/*/codes"))


@pytest.mark.parametrize(
    ("answer", "expected", "found"),
    [
        ("दाल", "दिल", (False, False)),
        ("यह दिल है", "दिल", (False, True)),
        ("\N{MINUS SIGN}4", "-4", (True, True)),
        ("\N{MINUS SIGN}4", "4", (False, False)),
        ("3.5km", "3", (False, False)),
        ("3.5km", "3.5", (False, True)),
        ("_Paris_", "Paris", (True, True)),
    ],
)
def test_marks_signs_and_units(answer, expected, found):
    assert matches(answer, expected) == found


def test_a_csv_cell_can_list_the_right_answers(tmp_path):
    (file := tmp_path / "q.csv").write_text("prompt,expected\n2+2?,\"['4', 'four']\"\nSort 2 and 1,\"[1, 2]\"\n")
    (listed, literal), _ = read_prompts(wb.Prompts(file))
    assert ({"4", "four"} <= set(listed.expected), literal.expected) == (True, ["[1, 2]"])


@pytest.mark.parametrize("kind", [dict, pandas.DataFrame])
def test_a_table_is_not_read_as_the_names_of_its_columns(study, kind):
    table = kind({"prompt": ["a", "b"], "expected": ["c", "d"]})
    for call in (study.answers, wb.Prompts):
        with pytest.raises(wb.UserError, match=r"must be .*a list"):
            call(table)


def test_a_model_without_a_template_gets_the_built_in_prompts_that_are_no_chats(tmp_path):
    folder = tiny.save(tiny.make_model(num_hidden_layers=1, max_position_embeddings=256), tmp_path)
    (folder / "chat_template.jinja").unlink()
    answers = wb.Study(folder).add("int8")[0].answers(wb.Prompts(max_tokens=2))
    assert answers.rows[0]["prompts"] == 36
    assert "chats that this model cannot take" in " ".join(answers.notes)


def test_a_template_may_edit_a_system_turn_but_not_drop_it():
    tokenizer = tiny.make_tokenizer()
    turns = [{"role": "system", "content": "Be brief. /no_think"}, {"role": "user", "content": "Hi"}]
    tokenizer.chat_template = "{% for m in messages %}{{ m.content.replace('/no_think', '') }}{% endfor %}"
    assert Query.of(tokenizer, turns).text == "Be brief. Hi"
    tokenizer.chat_template = "{{ messages[-1].content }}"
    with pytest.raises(wb.UserError, match="drops a system turn"):
        Query.of(tokenizer, turns)
