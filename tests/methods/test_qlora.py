import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import workbench as wb
from tests import tiny
from tests.texts import common_runs
from workbench.formats.rounding import round_weight
from workbench.stages.quantized import torchao_tensor
from workbench.toolkit import training

RTN = wb.PRESETS["int4-rtn"]


def with_adapters(**options):
    return RTN.replace(adapter=wb.QLoRA(**{"rank": 4, "steps": 24, "batch": 4} | options))


def kl(result):
    return result.row()["kl"]


def write_chats(path, count=120, seed=0):
    rows = [{"instruction": question[:14], "output": "yes, then."} for question in tiny.sentences(count, seed)]
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def test_distillation_qat_and_merging_each_keep_a_gain(study):
    recipes = {"rtn": RTN, "lora": with_adapters(), "merged": with_adapters(merge=True)}
    study.run(recipes | {"qat": with_adapters(steps=0, qat_steps=40)})
    rtn, lora, merged, qat = study.results.values()
    assert kl(lora) < 0.7 * kl(rtn)
    assert kl(qat) < 0.9 * kl(rtn)
    assert kl(lora) < kl(merged) < 0.9 * kl(rtn)
    assert merged.mb == qat.mb == rtn.mb < lora.mb
    assert "merging them lost nothing" in merged.notes()[0]
    (on_gptq,) = study.add({"on gptq": with_adapters(merge=True).replace(rounding=wb.GPTQ())})
    assert "Merging the adapters saved" in on_gptq.notes()[-1]
    assert lora.scores("prepare")["kl"].mean() == pytest.approx(kl(lora), rel=0.02)
    assert "<img" in lora.training()._repr_html_()


def test_int8_adapters_share_the_training_of_fp32_ones_and_keep_their_gain(study, tmp_path):
    study.run({"rtn": RTN, "int8": with_adapters(), "fp32": with_adapters(bits=32)})
    rtn, int8, fp32 = study.results.values()
    assert int8._model._adapters().key == fp32._model._adapters().key
    assert kl(int8) != kl(fp32)
    assert kl(rtn) - kl(int8) > 0.98 * (kl(rtn) - kl(fp32))
    factors = fp32._model.adapters().values()
    assert (fp32.mb - rtn.mb) * 1e6 == pytest.approx(sum(each.nbytes for each in factors))
    assert (int8.mb - rtn.mb) * 1e6 == pytest.approx(sum(each.numel() + 4 * len(each) for each in factors))
    int8.save(tmp_path / "saved")
    int8.recipe.save(tmp_path / "recipe.toml")
    (loaded,) = study.add({"loaded": tmp_path / "saved"})
    assert (kl(loaded), loaded.mb, wb.Recipe.load(tmp_path / "recipe.toml")) == (kl(int8), int8.mb, int8.recipe)


def test_adapters_beside_float_activations_stay_fp32(study):
    study.run({str(bits): with_adapters(steps=2, bits=bits).replace(activations=None) for bits in (8, 32)})
    assert (kl(study["8"]), study["8"].mb) == (kl(study["32"]), study["32"].mb)


@pytest.mark.parametrize("rate", [3.0, 1e30])
def test_training_that_diverges_returns_its_start_and_says_so(study, rate):
    study.run({"rtn": RTN, "wild": with_adapters(learning_rate=rate)})
    assert kl(study["wild"]) == kl(study["rtn"])
    assert "training diverged" in study["wild"].notes()[0]
    assert "The starting point is kept" in str(study.compare())


def test_the_best_checkpoint_is_kept_when_a_run_ends_worse(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "_schedule", lambda step, steps: 1 if step <= 16 else 25)
    validation = wb.Text(split="validation", windows=4)
    (result,) = wb.Study(llama, store=tmp_path).add({"late": with_adapters()})
    run = result.training().runs["Adapters"]
    assert run["best_step"] == 16
    assert "Step 16 is kept" in run["summary"]
    tokens = torch.from_numpy(result._evaluator.texts._read(validation, "calibration", "all").tokens)
    got, want = (result.module(stage)(tokens).log_softmax(-1) for stage in ("prepare", "float"))
    measured = torch.nn.functional.kl_div(got, want, log_target=True, reduction="sum") / tokens.numel()
    assert measured.item() == pytest.approx(run["rows"][16]["validation"], rel=0.02)


@pytest.mark.parametrize("recipe", [with_adapters(qat_steps=8), RTN.replace(rotation=wb.SpinQuant(steps=16))])
def test_an_interrupted_run_resumes_and_checkpointing_changes_nothing(llama, tmp_path, monkeypatch, recipe):
    def rows(store, recipe=recipe):
        return wb.Study(llama, store=tmp_path / store).add({"run": recipe})[0].training().rows

    whole, step, taken = rows("whole"), training.Run._step, []

    def interrupt_once(run, number, *arguments):
        taken.append(number)
        if taken.count(14) == 1 and number == 14:
            raise KeyboardInterrupt
        return step(run, number, *arguments)

    monkeypatch.setattr(training.Run, "_step", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        rows("cut")
    assert rows("cut") == whole
    assert taken[taken.index(14) + 1] == 9

    field = "adapter" if recipe.adapter else "rotation"
    assert rows("lean", recipe.replace(**{field: getattr(recipe, field).replace(checkpointing=True)})) == whole


@pytest.mark.parametrize("has_template", [True, False])
def test_only_answers_are_learned(tmp_path, has_template):
    model = tiny.make_model()
    folder, tokenizer = tiny.save(model, tmp_path / "model"), tiny.make_tokenizer()
    if not has_template:
        (folder / "chat_template.jinja").unlink()
    options = wb.QLoRA(steps=24, data=write_chats(tmp_path / "chats.jsonl"))
    (result,) = wb.Study(folder).add({"tuned": wb.Recipe(adapter=options)})
    total, count = 0, 0
    for example in options.examples(result._evaluator.texts)["validation"]:
        tokens, answer = torch.tensor([example["tokens"]]), torch.tensor([example["answer"]])
        assert tokenizer.decode(tokens[answer]) == "yes, then.</s>"
        total += model(tokens, labels=tokens.where(answer, -100)).loss.item() * answer.sum().item()
        count += answer.sum().item()
    rows = result.training().rows
    assert rows[0]["validation"] == pytest.approx(total / count, rel=1e-4)
    assert rows[-1]["validation"] < 0.8 * rows[0]["validation"]


def test_training_text_is_kept_out_of_evaluation_and_its_content_is_the_key(llama, tmp_path):
    data = tmp_path / "notes.txt"
    data.write_text(" ".join(tiny.sentences(60)))
    recipe = {"tuned": with_adapters(steps=2, data=data)}
    (copy := tmp_path / "copy.txt").write_text(data.read_text())
    for evaluation in (data, copy):
        with pytest.raises(wb.UserError, match="is also training text"):
            wb.Study(llama, evaluation=evaluation).run({"tuned": with_adapters(data=data)})
    before = kl(wb.Study(llama).add(recipe)[0])
    data.write_text(" ".join(tiny.sentences(60, seed=1)))
    assert kl(wb.Study(llama).add(recipe)[0]) != before
    data.write_text("Too little.")
    with pytest.raises(wb.UserError, match="training needs 8"):
        wb.Study(llama).run(recipe)


def test_peft_loads_our_adapters(study, llama, tmp_path):
    data, tokens = write_chats(tmp_path / "chats.jsonl"), tiny.random_tokens(2, 30)
    (result,) = study.add({"tuned": wb.Recipe(adapter=wb.QLoRA(rank=4, steps=4, data=data))})
    result.save_adapters(tmp_path / "adapters")
    oracle = peft.PeftModel.from_pretrained(
        transformers.AutoModelForCausalLM.from_pretrained(llama), tmp_path / "adapters"
    )
    assert not result.module()(tokens).allclose(result.module("float")(tokens), atol=0.01)
    torch.testing.assert_close(result.module()(tokens), oracle(tokens).logits, atol=1e-4, rtol=0)
    with pytest.raises(wb.UserError, match="already exists"):
        result.save_adapters(tmp_path / "adapters")


def save_peft(folder, **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(
        **{"r": 4, "target_modules": ["q_proj", "down_proj"], "init_lora_weights": False} | options
    )
    model = peft.get_peft_model(tiny.make_model(), config)
    model.save_pretrained(folder)
    return model.eval()


@pytest.mark.parametrize("options", [{"lora_alpha": 12}, {"use_rslora": True, "rank_pattern": {"q_proj": 2}}])
def test_we_load_pefts_adapters_and_save_them_again(study, tmp_path, options):
    oracle, tokens = save_peft(tmp_path / "theirs", **options), tiny.random_tokens(2, 30)
    (result,) = study.add({"loaded": wb.Recipe(adapter=wb.PEFT(tmp_path / "theirs"))})
    torch.testing.assert_close(result.module()(tokens), oracle(tokens).logits, atol=1e-4, rtol=0)
    result.save_adapters(tmp_path / "ours")
    again = peft.PeftModel.from_pretrained(tiny.make_model(), tmp_path / "ours")
    torch.testing.assert_close(again(tokens).logits, oracle(tokens).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"use_dora": True}, "use_dora"), ({"modules_to_save": ["norm"]}, "is not a LoRA of one of")],
)
def test_adapters_that_we_would_misread_are_refused(study, tmp_path, options, message):
    save_peft(tmp_path, **options)
    with pytest.raises(wb.UserError, match=message):
        study.add({"loaded": RTN.replace(adapter=wb.PEFT(tmp_path))})


def test_adapters_of_a_multimodal_model_load_and_ones_saved_again_are_not_stale(study, tmp_path):
    oracle, tokens = save_peft(tmp_path), tiny.random_tokens(2, 30)
    tensors = load_file(file := tmp_path / "adapter_model.safetensors")
    save_file({name.replace(".layers", ".language_model.layers"): each for name, each in tensors.items()}, file)
    (result,) = study.add({"loaded": wb.Recipe(adapter=wb.PEFT(tmp_path))})
    torch.testing.assert_close(result.module()(tokens), oracle(tokens).logits, atol=1e-4, rtol=0)
    save_peft(tmp_path, r=8)
    with pytest.raises(wb.UserError, match="changed after"):
        result.scores()


def test_nf4_is_torchaos_with_double_quantization():
    from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import to_nf4

    weight = torch.randn(192, 576, generator=torch.Generator().manual_seed(0))
    codes, theirs = round_weight(weight, wb.NF4()), to_nf4(weight, 64, 64)
    ours = torchao_tensor(codes, False)
    assert ours.quantized_scalers.equal(theirs.quantized_scalers)
    assert ours.get_original_weight().equal(codes.dequantize())
    # torchao picks codes before it rounds the scales, and we pick them after.
    assert (codes.dequantize() - weight).norm() <= (theirs.get_original_weight() - weight).norm()
    assert wb.NF4().stored_bits(4096, 4096) / 4096**2 == pytest.approx(4.127, abs=1e-3)  # the paper's figure
    assert round_weight(torch.zeros(4, 64), wb.NF4()).dequantize().equal(torch.zeros(4, 64))


def test_adapters_train_on_an_nf4_base(study):
    base = wb.Recipe(weights=wb.NF4(32))
    study.run({"nf4": base, "qlora": base.replace(adapter=with_adapters().adapter)})
    assert kl(study["qlora"]) < 0.7 * kl(study["nf4"])
    assert study["qlora"].scores("prepare")["kl"].mean() == pytest.approx(kl(study["qlora"]), rel=1e-3)
    with pytest.raises(wb.UserError, match=r"XNNPACK cannot run .* nf4"):
        study["qlora"].export("xnnpack")


def test_a_fine_tune_is_judged_by_its_loss_and_its_gain_reaches_the_device(tmp_path):
    folder = tiny.save(tiny.make_model(num_hidden_layers=1), tmp_path / "model")
    data, held_out = write_chats(tmp_path / "chats.jsonl", 400), write_chats(tmp_path / "test.jsonl", seed=1)
    study = wb.Study(folder, evaluation=held_out).run(
        {"plain": RTN, "tuned": with_adapters(data=data, batch=1, learning_rate=0.02)}
    )
    assert kl(study["tuned"]) > kl(study["plain"])
    assert study.best().name == "tuned"
    assert "The text has more: raise `steps`" in study["tuned"].notes()[-1]
    parity = study["tuned"].parity("xnnpack", context=64, prefill=16)
    assert parity.blamed is None
    assert parity.rows[-1]["perplexity_high"] < parity.rows[0]["perplexity_low"]


def test_on_the_users_text_validation_is_new_to_training_and_to_gptq(llama, tmp_path):
    (text := tmp_path / "own.txt").write_text(" ".join(tiny.sentences(200)))
    recipe = with_adapters().replace(rounding=wb.GPTQ())
    (result,) = wb.Study(llama, calibration=wb.Text(text, windows=16)).add({"own": recipe})
    texts = result._evaluator.texts
    training, validation = texts.for_distillation(result.plan, recipe.adapter)
    assert (len(training.tokens), len(validation.tokens)) == (16, 4)
    assert not any(common_runs(each, validation) for each in (training, texts.for_rounding(result.plan)))


def test_adapters_that_need_their_backbone_are_not_saved_alone(study, tmp_path):
    for recipe in (with_adapters(qat_steps=2), with_adapters().replace(rotation="quarot")):
        with pytest.raises(wb.UserError, match="PEFT's format cannot hold"):
            study.add({"tied": recipe})[0].save_adapters(tmp_path / "out")
