"""From text to text in ExecuTorch's stock runner, against transformers."""

import json
import random
import shutil
import subprocess
import sys
import unicodedata

import gguf
import pytest
import torch
import transformers
from pytorch_tokenizers import CppHFTokenizer
from tokenizers import normalizers

import workbench as wb
from tests import tiny, tiny_tokenizers
from workbench.targets import TARGETS
from workbench.targets.executorch.tokenizer import for_the_runner
from workbench.targets.text_check import SAMPLES

PROMPTS = ["Once upon a time  42", "grün 한국어", "がんばって Привет", " مرحبا 👍"]
RUNNER = """
import codecs, json, sys
from workbench.targets.executorch.kernels import start_runtime
start_runtime()
from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner

codecs.register_error("strict", codecs.lookup_error("replace"))  # for tokens that are a part of a character
files, calls, out = json.loads(sys.argv[1])
runner, found = TextLLMRunner(*files), []
for prompt, options in calls:
    pieces, counts = [], []
    runner.reset()
    try:
        config = GenerationConfig(echo=False, temperature=0.0, **options)
        runner.generate(prompt, config, pieces.append, lambda stats: counts.append(stats.num_prompt_tokens))
        found.append([counts[0], pieces])
    except RuntimeError as error:
        found.append(str(error))
json.dump(found, open(out, "w"))
"""


def in_the_runner(export, calls, tmp_path):
    """For each prompt and its options: the prompt's length and the text of each new token, or else the error."""
    files = [export.folder / name for name in ("model.pte", "tokenizer.json", "model.ptd")]
    job = [[str(file) for file in files if file.exists()], calls, str(tmp_path / "written.json")]
    subprocess.run([sys.executable, "-c", RUNNER, json.dumps(job)], check=True, capture_output=True)
    return json.loads((tmp_path / "written.json").read_text())


def in_transformers(model, tokenizer, tokens, limit):
    new = model.generate(torch.tensor([tokens]), max_new_tokens=limit, do_sample=False)[0, len(tokens) :].tolist()
    first = tokenizer.convert_tokens_to_ids("a")
    return [len(tokens), [tokenizer.decode([first, token])[1:] for token in new]], new


def save_with(kind, folder, family="mistral"):
    (model := tiny.make_model(family)).save_pretrained(folder)
    kind(folder)
    return model, transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("kind", tiny_tokenizers.COMMON)
def test_the_stock_runner_writes_what_transformers_writes(kind, tmp_path):
    model, tokenizer = save_with(kind, tmp_path / "model")
    export = wb.Study(tmp_path / "model").add("float")[0].export("xnnpack")
    turn = [{"role": "user", "content": "grün 한"}]
    chat = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
    calls = [(prompt, {"num_bos": 1, "max_new_tokens": 16}) for prompt in PROMPTS] + [(chat, {"max_new_tokens": 16})]
    tokens = [*tokenizer(PROMPTS).input_ids, tokenizer.apply_chat_template(turn, add_generation_prompt=True).input_ids]
    want, new = zip(*(in_transformers(model, tokenizer, each, 16) for each in tokens), strict=True)
    assert in_the_runner(export, calls, tmp_path) == list(want)

    if kind is tiny_tokenizers.nfc:
        written = export.generate(unicodedata.normalize("NFD", "grün 한"), max_tokens=16)
        assert written == tokenizer.decode(new[-1], skip_special_tokens=True)
    notes = " ".join(export.manifest["notes"])
    assert ("num_bos=1" in notes, "NFC" in notes) == (kind is not tiny_tokenizers.nfc, kind is tiny_tokenizers.nfc)

    shipped = transformers.AutoTokenizer.from_pretrained(export.folder)
    assert shipped.backend_tokenizer.to_str() == tokenizer.backend_tokenizer.to_str()


@pytest.mark.parametrize("family", ["llama", "mistral"])  # transformers builds a tokenizer otherwise for each
@pytest.mark.parametrize("kind", tiny_tokenizers.EVERY)
def test_the_runners_tokenizer_agrees_on_random_text(kind, family, tmp_path):
    _, tokenizer = save_with(kind, tmp_path, family)
    rewritten = for_the_runner(tokenizer.backend_tokenizer, tiny.VOCABULARY, " ".join(SAMPLES))
    (tmp_path / "runner.json").write_text(json.dumps(rewritten))
    (native := CppHFTokenizer()).load(str(tmp_path / "runner.json"))
    parts = [*" ".join([*PROMPTS, *tiny.sentences(1)]).split(), " ", "  ", "\n", "\t", "\u3000", "7", "1234", "'s", "▁"]
    parts, rng = parts + [token for token in tokenizer.get_added_vocab() if token != "<unk>"], random.Random(0)
    for text in ("".join(rng.choices(parts, k=rng.randint(1, 6))) for _ in range(2000)):
        assert native.encode(text, 1, 0) == tokenizer.encode(text), ascii(text)
    assert native.decode(tiny.VOCABULARY - 1) == ""  # a spare row of the embedding


def swap_two_tokens(folder):
    spec = json.loads((folder / "tokenizer.json").read_text())
    tokens = spec["model"]["vocab"]
    tokens["q"], tokens["Q"] = tokens["Q"], tokens["q"]
    (folder / "tokenizer.json").write_text(json.dumps(spec))


def edit(name, **changes):
    def damage(folder):
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))

    return damage


@pytest.mark.parametrize(
    ("target", "damage", "words"),
    [
        ("xnnpack", swap_two_tokens, "ExecuTorch's runner"),
        ("xnnpack", edit("tokenizer.json", normalizer={"type": "NFC"}), "runner reads"),
        ("xnnpack", edit("tokenizer.json", normalizer={"type": "Lowercase"}), "Unsupported Normalizer type"),
        ("xnnpack", lambda folder: (folder / "chat_template.jinja").write_text("{{ 1 }}"), "chat templates"),
        ("torchao", swap_two_tokens, "With the export's files, transformers"),
        ("torchao", edit("generation_config.json", eos_token_id=7), "does not stop on the source's end token 1"),
    ],
)
def test_parity_blames_a_damaged_tokenizer(llama, tmp_path, target, damage, words):
    (result,) = wb.Study(llama, evaluation=wb.Text(windows=2)).add("float")
    export = result.export(target, tmp_path)
    assert result.parity(export).blamed is None
    damage(export.folder)
    parity = result.parity(export)
    assert (parity.blamed, parity.rows[-1]["blamed"]) == ("tokenizer", True)
    assert parity.verdict.startswith("The tokenizer is at fault")
    assert words in parity.verdict


def test_parity_ends_with_the_runners_text_and_notices_when_it_is_not_the_programs(llama, tmp_path):
    (result,) = wb.Study(llama, evaluation=wb.Text(windows=2)).add("float")
    parity = result.parity(export := result.export("xnnpack", tmp_path))
    device = parity.rows[-1]
    assert device["text"] == export.generate(device["prompt"], max_tokens=24) != ""
    assert "the stock runner begins" in " ".join(str(parity).split())

    program = (tmp_path / "model.pte").read_bytes()  # the logits do not need this method, and the runner does
    (tmp_path / "model.pte").write_bytes(program.replace(b"get_max_seq_len", b"get_max_one_len"))
    parity = result.parity(export)
    assert (parity.blamed, parity.rows[-1]["kl"] < 1e-6) == ("device", True)
    assert "The stock runner fails on it" in parity.verdict


@pytest.mark.parametrize("target", ["xnnpack", "torchao"])
@pytest.mark.parametrize("template", ["{{ raise_exception('It needs a system turn') }}", {"rag": "A", "tool_use": "B"}])
def test_a_template_that_takes_no_lone_user_turn_still_gets_a_verdict(one_block, tmp_path, template, target):
    tokenizer = tiny.make_tokenizer()
    tokenizer.chat_template = template
    folder = shutil.copytree(one_block, tmp_path / "model", ignore=shutil.ignore_patterns("*.jinja"))
    tokenizer.save_pretrained(folder)
    (result,) = wb.Study(folder, evaluation=wb.Text(windows=2)).add("float")
    assert result.parity(target).blamed is None
    with pytest.raises(wb.UserError, match=r"rejects a lone user turn.*chat=False"):
        result.export(target).generate("Hi")


@pytest.mark.parametrize("target", ["xnnpack", "torchao"])
def test_an_export_ships_no_path_and_no_stray_file_of_the_sources_tokenizer(one_block, tmp_path, target):
    folder = shutil.copytree(one_block, tmp_path / "model")
    paths = dict.fromkeys(["name_or_path", "tokenizer_file", "special_tokens_map_file"], "/home/someone/private")
    settings = folder / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | paths))
    (folder / "tokenizer.backup.json").write_text('"/home/someone/private"')
    export = wb.Study(folder, evaluation=wb.Text(windows=2)).add("float")[0].export(target)
    assert [file.name for file in export.folder.iterdir() if b"someone" in file.read_bytes()] == []


def test_a_tokenizer_that_the_runner_cannot_have_is_refused_before_any_compute(tmp_path):
    tokenizer = tiny.make_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.NFKC()
    tokenizer.save_pretrained(tiny.save(tiny.make_model(), tmp_path / "model"))
    (result,) = wb.Study(tmp_path / "model", store=tmp_path / "store").add("int8")
    for target in ("xnnpack", "vulkan"):
        with pytest.raises(wb.UserError, match=r"Unsupported Normalizer type: NFKC.*own_tokenizer=True"):
            result.export(target)
    assert not list(tmp_path.glob("store/*/codes"))

    export = wb.Study(tmp_path / "model").add("float")[0].export("xnnpack", own_tokenizer=True)
    assert json.loads((export.folder / "tokenizer.json").read_bytes())["normalizer"] == {"type": "NFKC"}
    assert "may misread it" in str(export)


def test_a_default_export_takes_any_prompt_that_fits_and_stops_when_the_context_is_full(tmp_path):
    model, tokenizer = save_with(tiny_tokenizers.byte_level, tmp_path / "model")
    model.config.max_position_embeddings, model.config.sliding_window = 160, None
    model.generation_config.eos_token_id = None
    model.save_pretrained(tmp_path / "model")
    model.generation_config.eos_token_id = tokenizer.eos_token_id  # which an export always stops on
    (result,) = wb.Study(tmp_path / "model").add("float")
    prompts = ["~" * (length - 1) for length in (2, 129, 159)]
    calls = [(prompt, {"num_bos": 1}) for prompt in [*prompts, "~" * 159]]
    *written, too_long = in_the_runner(export := result.export("xnnpack"), calls, tmp_path)
    tokens = tokenizer(prompts).input_ids
    assert written == [in_transformers(model, tokenizer, each, 160 - len(each))[0] for each in tokens]
    assert [length + len(pieces) for length, pieces in written[1:]] == [160, 160]
    assert too_long == "Generation failed"
    assert "max_new_tokens" not in str(export)

    chunked = result.export("xnnpack", prefill=16)
    assert "max_new_tokens of at most 160 minus the tokens of the prompt" in " ".join(str(chunked).split())
    limited = (prompts[1], calls[1][1] | {"max_new_tokens": 160 - 129})
    assert in_the_runner(chunked, [calls[1], limited], tmp_path) == ["Generation failed", written[1]]


@pytest.mark.parametrize("table", [wb.Int(8), wb.Int(4, 32)])
def test_a_single_file_is_the_same_program_and_no_larger(study, tmp_path, table):
    (result,) = study.add({"tied": wb.PRESETS["int4-rtn"].replace(embedding=table, head=table)})
    two, one = (result.export("xnnpack", context=64, prefill=16, single_file=each) for each in (False, True))
    assert "model.ptd" not in one.manifest["files"]
    assert one.mb <= two.mb
    calls = [(prompt, {"max_new_tokens": 16}) for prompt in PROMPTS]
    written = in_the_runner(one, calls, tmp_path)
    assert written == in_the_runner(two, calls, tmp_path)
    assert [count for count, _ in written] == [*map(len, tiny.make_tokenizer()(PROMPTS).input_ids)]
    if table.bits == 8:
        assert "byte for byte" in result.diagnose(one, windows=2).verdict


@pytest.mark.parametrize("target", TARGETS)
def test_every_target_carries_the_end_tokens_added_tokens_and_named_templates(target, tmp_path):
    if missing := TARGETS[target].missing():
        pytest.skip(missing)
    folder = tiny.save(tiny.make_model(num_hidden_layers=1, intermediate_size=128), tmp_path / "a private folder")
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<|done|>"})  # as a fine-tune does, which leaves the configs alone
    tokenizer.add_tokens(["<tool>"])
    tokenizer.chat_template = {"default": tiny.CHAT_TEMPLATE, "tool_use": "TOOLS {{ messages[0].content }}"}
    tokenizer.save_pretrained(folder)
    wb.PRESETS["16a8w" if target == "qnn" else "float"].save(recipe := folder / "mine.toml")
    (result,) = wb.Study(folder, evaluation=wb.Text(windows=2)).add(recipe)
    export = result.export(target, tmp_path / "out", **{"prefill": 1} if target == "qnn" else {})

    shipped, ends = transformers.AutoTokenizer.from_pretrained(export.folder), [1, tokenizer.eos_token_id]
    assert (shipped.chat_template, shipped.get_added_vocab()) == (tokenizer.chat_template, tokenizer.get_added_vocab())
    if target == "gguf":
        fields = gguf.GGUFReader(export.folder / "model.gguf").fields
        assert [fields[f"tokenizer.ggml.{name}_token_id"].contents() for name in ("eot", "eos")] == ends
        assert fields["tokenizer.chat_template.tool_use"].contents() == tokenizer.chat_template["tool_use"]
    elif target == "mlx-lm":
        assert json.loads((export.folder / "generation_config.json").read_bytes())["eos_token_id"] == ends
    elif target in ("torchao", "compressed-tensors"):
        served = transformers.AutoModelForCausalLM.from_pretrained(export.folder)
        written = served.generate(torch.tensor([[5]]), max_new_tokens=4, sequence_bias=[[ends[1:], 1e4]])
        assert written.tolist() == [[5, ends[1]]]
    else:
        from workbench.targets.executorch.kernels import load_program

        program = load_program(export.folder / "model.pte")
        assert list(program.load_method("get_eos_ids")([])) == ends
        lengths = [program.load_method(name)([])[0] for name in ("get_max_seq_len", "get_max_context_len")]
        assert lengths == [64, 64]  # or the runner would not stop when the context is full
    if target == "qnn":
        assert "compiled with Qualcomm's SDK 2.51" in str(export)

    assert export.manifest["name"] == "mine.toml"
    for file in filter(lambda each: each.is_file(), export.folder.rglob("*")):
        for private in (str(tmp_path), sys.prefix, wb.__path__[0]):
            assert private.encode() not in file.read_bytes(), file.name
    least, most = result.check(target)[0].size(result.plan)
    assert least <= export.mb <= most
