"""Task scores against lm-evaluation-harness's own Hugging Face backend, and between our stages."""

import lm_eval
import numpy as np
import pytest
import torch
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

import workbench as wb
from tests import task_files, tiny
from workbench.evaluate import engines, inference
from workbench.measure.requests import Prompt, Request, write

LENGTHS = {"context": 64, "prefill": 16}
WRITING = {
    "output_type": "generate_until",
    "doc_to_text": "{{goal}}",
    "doc_to_target": "{{sol1}}",
    "generation_kwargs": {"until": ["e"], "max_gen_toks": 12},
    "metric_list": [{"metric": "exact_match"}, {"metric": "chrf"}],
}


def in_harness(model, definition, **options):
    manager = TaskManager(include_defaults=False)
    found = lm_eval.simple_evaluate(model, tasks=[str(definition)], task_manager=manager, bootstrap_iters=0, **options)
    return found["results"]["local"], [sample["filtered_resps"] for sample in found["samples"]["local"]]


def oracle(folder):
    return HFLM(str(folder), dtype="float32", device="cpu")


@pytest.fixture
def questions(tmp_path):
    return task_files.write(task_files.items("hellaswag", 40), tmp_path / "questions.jsonl")


@pytest.mark.parametrize(
    ("name", "family", "adds_bos"),
    [
        ("hellaswag", "llama", False),
        ("hellaswag", "gemma3_text", True),
        ("arc_easy", "mistral", False),
        ("piqa", "qwen3", True),
        ("lambada", "granite", False),
        ("wikitext", "llama", False),
        ("wikitext", "mistral", True),
    ],
)
def test_likelihoods_and_scores_equal_lm_evals(name, family, adds_bos, tmp_path):
    folder = tiny.save(tiny.make_model(family), tmp_path / "model")
    tiny.make_tokenizer(adds_bos).save_pretrained(folder)
    file = task_files.write(task_files.items(name), tmp_path / "items.jsonl")
    definition = task_files.definition(file, name)
    figures, answers = in_harness(oracle(folder), definition)
    want = [[each if name == "wikitext" else each[0] for each in item] for item in answers]

    study = wb.Study(folder)
    for found in (study.tasks(f"{name}={file}"), study.tasks(f"lm-eval:{definition}")):
        items = found.items().query(f"metric == {found.rows[0]['metric']!r}")
        got = [[sum(each)] if name == "wikitext" else each for each in items.loglikelihoods]
        np.testing.assert_allclose(np.concatenate(got), np.concatenate(want), atol=1e-3, rtol=0)
        for row in found.rows:
            assert row["value"] == pytest.approx(figures[f"{row['metric']},none"], rel=1e-4)
            assert row["value_low"] <= row["value"] <= row["value_high"] > row["value_low"]


def test_generation_and_worked_examples_equal_lm_evals(study, llama, tmp_path):
    file = task_files.write(task_files.items("piqa", 20), tmp_path / "items.jsonl")
    definition = task_files.definition(file, **WRITING)
    _, answers = in_harness(oracle(llama), definition, num_fewshot=1, fewshot_random_seed=3)
    (result,) = study.add("float")
    found = result.tasks(wb.Task(f"lm-eval:{definition}", shots=1, seed=3), result.export("xnnpack", **LENGTHS))
    items = found.items().query("metric == 'exact_match'")
    for stage in ("float", "device"):
        assert list(items[items.stage == stage].answer) == [text for (text,) in answers]
    assert len({text for (text,) in answers}) > 10
    assert {row["metric"]: row["kind"] for row in found.rows} == {"exact_match": "share", "chrf": "corpus"}
    assert "exact_match" in found._repr_html_()


def test_a_group_has_one_verdict_and_every_stage_sees_the_same_shuffle(study, tmp_path):
    for name, count in (("first", 12), ("second", 20)):
        file = task_files.write(task_files.items("piqa", count), tmp_path / f"{name}.jsonl")
        task_files.definition(file, "piqa", task=name, doc_to_text="{{[goal, sol1, sol2] | random}}")
    (tmp_path / "both.yaml").write_text("group: both\ntask: [first, second]\n")
    found = study.add("float")[0].tasks(f"lm-eval:{tmp_path / 'both.yaml'}")
    figures = {row["task"]: row["value"] for row in found.rows if row["metric"] == "acc"}
    assert figures["both"] == pytest.approx((12 * figures["first"] + 20 * figures["second"]) / 32)
    assert found.verdict == "both, 32 items: no change of over a point."


def test_metrics_of_the_whole_corpus_are_not_paired_and_answers_follow_their_metric(study, tmp_path):
    rows = [row | {"sol1": "a", "sol2": f"é {row['sol2']}"} for row in task_files.items("piqa", 20)]
    metrics = [{"metric": name} for name in ("f1", "acc_bytes", "acc_mutual_info")]
    definition = task_files.definition(task_files.write(rows, tmp_path / "items.jsonl"), "piqa", metric_list=metrics)
    found = study.add("int8")[0].tasks(f"lm-eval:{definition}")
    assert {(row["value"], row["verdict"]) for row in found.rows if row["metric"] == "f1"} == {(0, None)}
    items = found.items().query("metric != 'f1'")
    assert ((items.answer == items.right) == items.score).all()


def test_a_stage_is_a_model_for_lm_eval(study, llama, questions):
    definition = task_files.definition(questions, "hellaswag")
    want, got = (
        np.array(in_harness(model, definition, apply_chat_template=True, limit=5)[1])
        for model in (oracle(llama), study.add("int8")[0].lm("float"))
    )
    np.testing.assert_allclose(got, want, atol=1e-3)


def test_shared_beginnings_change_nothing(study, monkeypatch):
    """Few distinct tokens, so that requests nest in each other, repeat, and spill over trees, batches and rounds."""
    monkeypatch.setattr(inference, "_BATCH_TOKENS", 40)
    monkeypatch.setattr(inference, "_MOST_BRANCH_TOKENS", 20)
    monkeypatch.setattr(engines, "_HIDDEN_VALUES_PER_ROUND", 64 * 200)
    rng, model = np.random.default_rng(0), tiny.make_model()
    requests = [Request(*(rng.integers(2, 4, rng.integers(1, most)).tolist() for most in (7, 5))) for _ in range(150)]
    want = []
    for request in requests:
        logprobs = model(torch.tensor([request.inputs])).logits[0, len(request.context) - 1 :].log_softmax(-1)
        want.append(float(logprobs.gather(1, torch.tensor(request.continuation)[:, None]).sum()))
    (result,) = study.add("float")
    runtime = result.export("xnnpack", **LENGTHS)._runtime
    for stage in ("float", "device"):
        got = study._evaluator.engine(result._model, stage, runtime).likelihoods(requests)["logprob"]
        np.testing.assert_allclose(got, want, atol=1e-3)


def test_ten_items_are_too_few_to_tell(study, questions):
    (result,) = study.add("int4-rtn")
    found = result.tasks(questions, result.export("xnnpack", **LENGTHS), limit=10)
    assert "hellaswag, 10 items: too few to tell" in found.verdict
    assert [row["stage"] for row in found.rows[:4]] == ["float", "prepare", "convert", "device"]
    assert found.rows[1]["items_needed"] > 10
    convert, device = (found.items().query(f"stage == '{stage}'").loglikelihoods for stage in ("convert", "device"))
    np.testing.assert_allclose(np.concatenate([*device]), np.concatenate([*convert]), rtol=0.02)


def test_a_real_loss_is_called_worse_and_its_flips_are_listed(study, tmp_path):
    rows = task_files.items("piqa", 80)
    answers = study.tasks(task_files.write(rows, tmp_path / "a.jsonl")).items().query("metric == 'acc_norm'").answer
    agreed = [row | {"label": int(answer != row["sol1"])} for row, answer in zip(rows, answers, strict=True)]
    study.add({"<b>": wb.Recipe(weights=wb.Int(2)), "source": "float"})
    found = study.tasks(task_files.write(agreed, tmp_path / "b.jsonl"))
    before, after = found.rows[:2]
    assert (before["recipe"], before["value"], after["verdict"], after["gained"]) == ("source", 1, "worse", 0)
    flips = found.flips().query("metric == 'acc_norm'")
    assert len(flips) == after["lost"] == round(80 * (1 - after["value"]))
    assert (flips.answer_before == flips.right).all()
    assert ("<b>" in found._repr_html_(), "&lt;b&gt;" in found._repr_html_()) == (False, True)


def test_a_limit_draws_at_random_with_its_seed(study, questions):
    def drawn(**options):
        return set(study.tasks(questions, **options).items().item)

    assert set(range(10)) != drawn(limit=10) < drawn(limit=20) < drawn(limit=99) == set(range(40))
    assert drawn(limit=10) == drawn(limit=10, seed=0) != drawn(limit=10, seed=1)


def test_sampling_follows_temperature_and_top_p():
    logits, decode = torch.tensor([0.5, 0.3, 0.15, 0.05]).log() * 2, str
    written = write(lambda texts: logits[None], {0: Prompt([0], 4000, [], temperature=2, top_p=0.7)}, decode)
    np.testing.assert_allclose(np.bincount([token for _, token in written]) / 4000, [5 / 8, 3 / 8], atol=0.03)


def test_refusals(study, llama, questions):
    with pytest.raises(wb.UserError, match="Did you mean 'hellaswag'"):
        study.tasks("helaswag")
    with pytest.raises(wb.UserError, match="Unknown stage 'device'"):
        study.add("int8")[0].tasks(questions, stages=["device"])
    with pytest.raises(wb.UserError, match="runs code that the model writes"):
        study.tasks(f"lm-eval:{task_files.definition(questions, 'hellaswag', unsafe_code=True)}")
    with pytest.raises(wb.UserError, match="would run code from the hub"):
        study.tasks(f"lm-eval:{task_files.definition(questions, 'hellaswag', metric_list=[{'metric': 'rouge2'}])}")
    with pytest.raises(wb.UserError, match="Cannot run"):
        study.tasks(wb.Task(f"lm-eval:{task_files.definition(questions, 'hellaswag')}", shots=99))
    passages = task_files.write(task_files.items("lambada", 50), questions)
    with pytest.raises(wb.UserError, match="learned from"):
        wb.Study(llama, calibration=passages).add("int4-gptq")[0].tasks(f"lambada={passages}")
