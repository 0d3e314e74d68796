"""The adb runtime, against a stand-in phone that really executes what is pushed to it."""

import pytest
from typer.testing import CliRunner

import workbench as wb
from tests import tiny
from tests.stand_ins import REAL_RUNNERS, script
from workbench.cli import app
from workbench.targets import find_target

LENGTHS = {"context": 64, "prefill": 16}


@pytest.fixture
def result(llama):
    return wb.Study(llama, evaluation=wb.Text(windows=2, length=24)).add("int4-rtn")[0]


def pushed(tmp_path):
    log = tmp_path / "phone/pushed"
    names = set(log.read_text().split())
    log.unlink()
    return names


def test_logits_come_back_through_the_generic_runner(phone, result):
    export = result.export("xnnpack", **LENGTHS)
    parity, here = result.parity(export.on(phone)), result.scores(export)
    assert result.scores(export.on(phone))["kl"] == pytest.approx(here["kl"], abs=2e-3)
    assert parity.blamed == "prepare"
    assert "on Pixel SM8650, through decode" in " ".join(str(parity).split())


def test_shell_characters_stay_text_and_only_changes_are_pushed(phone, result, tmp_path):
    export, prompt = result.export("xnnpack", **LENGTHS), "a'; touch x #\"$(touch y)`touch z`\n%s\\"
    text = export.on(phone).generate(prompt, max_tokens=6, chat=False)
    assert (tmp_path / "phone/quant-workbench/prompt.txt").read_text() == prompt
    assert not {"x", "y", "z"} & {file.name for file in (tmp_path / "phone").rglob("*")}
    # The runner prints token by token, and leaves out a byte that is no character by itself.
    wanted = export.generate(prompt, max_tokens=6, chat=False)
    assert [*filter(str.isalpha, text)] == [*filter(str.isalpha, wanted)] != []
    assert pushed(tmp_path) == {"llama_main", "model.pte", "model.ptd", "tokenizer.json", "prompt.txt"}

    profile = export.on(phone).profile(prompt_tokens=40, new_tokens=20, rounds=2)
    assert pushed(tmp_path) == {"prompt.txt"}
    assert min(profile.rows[0]["prefill_tok_s"], profile.rows[0]["decode_tok_s"]) > 0
    assert "not a phone" not in str(profile)
    assert bool(profile.events) == bool(REAL_RUNNERS)


def test_a_runners_etdump_becomes_the_profile(phone, result, tmp_path):
    from executorch.devtools.etdump.serialize import deserialize_from_etdump_flatcc

    from workbench.runtimes.etdump import read_etdump
    from workbench.runtimes.host import HostProgram

    export = result.export("xnnpack", **LENGTHS)
    traced = HostProgram(export.folder, trace=True)
    for tokens, start in [([5] * 20, 0), ([5], 20), ([5], 21)]:
        traced.feed(tokens, start)
    traced.program.write_etdump_result_to_file(str(tmp_path / "dump"), str(tmp_path / "debug"))
    theirs = [
        run
        for run in deserialize_from_etdump_flatcc((tmp_path / "dump").read_bytes()).run_data
        if run.name == "Execute"
    ]
    assert [[(e.instruction, e.end_ns) for e in call] for call in read_etdump(tmp_path / "dump")] == [
        [(e.profile_event.instruction_id, e.profile_event.end_time) for e in run.events if e.profile_event]
        for run in theirs
    ]
    report = '"prompt_tokens":20,"generated_tokens":2,"inference_start_ms":0,"first_token_ms":40,'
    report += '"prompt_eval_end_ms":40,"inference_end_ms":60'
    script(
        phone.runners / "llama_main",
        f"cat prompt.txt; echo 'PyTorchObserver {{{report}}}'; cp '{tmp_path}/dump' etdump",
    )
    profile = export.on(phone).profile(prompt_tokens=20, new_tokens=2, rounds=2)
    assert (profile.rows[0]["prefill_tok_s"], profile.rows[0]["decode_tok_s"]) == pytest.approx((500, 100))
    assert list(profile.by("layer").index) == result.plan.architecture.parts
    assert "custom_sdpa" in str(profile)


@pytest.mark.parametrize(("fault", "message"), [("full", "storage is full"), ("loose cable", "Cannot reach the phone")])
def test_a_broken_push_is_named_and_repaired(phone, result, tmp_path, fault, message):
    export = result.export("xnnpack", **LENGTHS).on(phone)
    script(phone.runners / "llama_main", "cat prompt.txt; echo written; echo PyTorchObserver {}")
    (tmp_path / "phone/fault").write_text(fault)
    with pytest.raises(wb.UserError, match=message):
        export.generate("Hi")
    (tmp_path / "phone/fault").unlink()
    pushed(tmp_path)
    assert export.generate("Hi") == "written"
    assert pushed(tmp_path) == {"model.ptd", "prompt.txt"}


def test_a_runner_that_hangs_dies_or_is_unplugged(phone, result, tmp_path):
    export = result.export("xnnpack", **LENGTHS)
    for name in ("llama_main", "executor_runner"):
        script(phone.runners / name, "exec sleep 8")
    impatient = export.on(wb.Phone(phone.runners, timeout=2))
    for attempt in (lambda: impatient.generate("Hi"), lambda: result.parity(impatient)):
        with pytest.raises(wb.UserError, match="did not answer in 2 s"):
            attempt()

    script(phone.runners / "executor_runner", 'read line; echo Missing operator > "$PHONE/log of $$"; exit 134')
    parity = result.parity(export.on(phone))
    assert (parity.blamed, "Missing operator" in parity.rows[-1]["unavailable"]) == ("device", True)
    script(phone.runners / "executor_runner", 'read line; printf unplugged > "$PHONE/fault"; exit 1')
    with pytest.raises(wb.UserError, match="Cannot reach the phone"):
        result.parity(export.on(phone))


def test_the_command_line_finds_the_phone_before_it_computes(phone, llama, tmp_path):
    job = ["profile", str(llama), "--recipe", "int4-gptq", "--store", str(tmp_path / "store")]
    runners = ["--runners", str(phone.runners)]
    for options, message in [
        ([*runners, "--serial", "B2"], "device 'B2' not found"),
        ([*runners, "--host", "elsewhere"], "tcp:elsewhere:5037"),
        ([*runners, "--target", "coreml"], "cannot run coreml"),
        (["--serial", "A1"], "--runners"),
    ]:
        error = CliRunner().invoke(app, [*job, *options]).exception
        assert isinstance(error, wb.UserError)
        assert message in str(error)
    assert not (tmp_path / "store").exists()


@pytest.mark.skipif(bool(find_target("qnn").missing()), reason="needs the qnn extra")
def test_qualcomms_runner_gives_logits_and_text(phone, tmp_path, monkeypatch):
    study = wb.Study(tiny.save(tiny.make_model(num_hidden_layers=2), tmp_path / "model"), evaluation=wb.Text(windows=2))
    (result,) = study.add("16a8w")
    export = result.export("qnn", context=32, prefill=8, shards=2)
    monkeypatch.setenv("QUALCOMM", find_target("qnn").environment(export._store)["LD_LIBRARY_PATH"])
    *_, convert, device = result.parity(export.on(phone)).rows
    assert device["window_tokens"] == 31
    assert device["kl"] == pytest.approx(convert["kl"], rel=0.1)
    assert export.on(phone).generate("Hello", max_tokens=5) == export.generate("Hello", max_tokens=5) != ""
