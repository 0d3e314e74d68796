"""A format, a method and a target from outside the package: from an installed package, and as from a notebook."""

import os
import subprocess
import sys
from dataclasses import dataclass

import pytest
import torch

import workbench as wb
from tests import tiny, tiny_architectures
from workbench.base.plugins import REGISTERED

PACKAGE = '''
import json

import numpy as np
import torch
import transformers

import workbench as wb

TWO_BITS = wb.Codebook("two", [-3, -1, 1, 3], group=32)
FP4 = wb.Codebook("fp4", [-6, -4, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4, 6], group=32)


class Narrow:
    def __init__(self, share=1.0):
        self.share = share

    def __call__(self, weight, scales):
        return weight / (scales * self.share), scales * self.share


class Packed(wb.Target):
    """Codes take their declared bits, and scales 16."""

    formats = (TWO_BITS, FP4)
    extra_mb = 0.01

    def save(self, model, folder):
        index = []
        with (folder / "weights.bin").open("wb") as file:
            for name, tensor in model.floats():
                index.append([name, None, False, list(tensor.shape), None])
                file.write(tensor.float().numpy().tobytes())
            for place, codes in model.quantized():
                index.append([*place, list(codes.values.shape), self.formats.index(codes.format)])
                bits = np.unpackbits(codes.values.numpy().view(np.uint8)[..., None], -1)[..., -int(codes.format.bits) :]
                file.write(np.packbits(bits).tobytes() + codes.scales.bfloat16().view(torch.int16).numpy().tobytes())
        (folder / "index.json").write_text(json.dumps(index))
        model.config.save_pretrained(folder)

    def load(self, folder):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder)).eval()
        tensors = {name: each.fill_(torch.nan) for name, each in model.state_dict().items()}
        with (folder / "weights.bin").open("rb") as file:
            for name, expert, transposed, shape, kind in json.loads((folder / "index.json").read_text()):
                count = int(np.prod(shape))
                if kind is None:
                    weight = torch.tensor(np.fromfile(file, np.float32, count)).view(shape)
                else:
                    levels, width = torch.tensor(self.formats[kind].levels), int(self.formats[kind].bits)
                    bits = np.unpackbits(np.fromfile(file, np.uint8, count * width // 8)).reshape(-1, 32, width)
                    scales = torch.tensor(np.fromfile(file, np.int16, count // 32)).view(torch.bfloat16)
                    weight = (levels[bits @ 2 ** np.arange(width)[::-1]] * scales[:, None]).view(shape)
                (tensors[name] if expert is None else tensors[name][expert]).copy_(weight.T if transposed else weight)
        return lambda tokens: model(tokens).logits
'''
ENTRY_POINTS = """
[workbench.formats]
fp4 = outside:FP4
[workbench.methods]
narrow = outside:Narrow
[workbench.targets]
packed = outside:Packed
broken = no_such_module:Target
"""


@pytest.fixture
def installed(tmp_path, monkeypatch):
    (info := tmp_path / "site-packages/outside-1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: outside\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(ENTRY_POINTS)
    (info.parent / "outside.py").write_text(PACKAGE)
    monkeypatch.syspath_prepend(info.parent)
    yield info.parent
    sys.modules.pop("outside", None)


@pytest.fixture(autouse=True)
def nothing_stays_registered(monkeypatch):
    for kind in REGISTERED:
        monkeypatch.setitem(REGISTERED, kind, {})


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_oss"])
def test_a_packages_format_is_rounded_by_gptq_mixed_and_exported_to_its_target(kind, installed, tmp_path):
    model = (tiny if kind == "llama" else tiny_architectures).make_model(kind)
    study = wb.Study(
        tiny.save(model, tmp_path / "model"), calibration=wb.Text(windows=8), evaluation=wb.Text(windows=4)
    )
    recipe = wb.Recipe(weights="fp4", rounding=wb.GPTQ())
    coarse, fine = study.add({"coarse": recipe.replace(weights=sys.modules["outside"].TWO_BITS), "fine": recipe})
    small, large = (each.export("packed") for each in (coarse, fine))
    assert large.mb - small.mb == pytest.approx(fine.mb - coarse.mb, abs=1e-5)
    assert (fine.mb, large.mb) == pytest.approx(
        [(large.folder / "weights.bin").stat().st_size / 1e6, fine.mb], abs=0.01
    )

    (mixed,) = study.add({"mixed": recipe.replace(max_mb=(budget := large.mb - 0.003), target="packed")})
    assert {str(format) for format in mixed.plan.chosen.values()} == {"two-g32", "fp4-g32"}
    assert small.mb < mixed.export("packed", tmp_path / "out").mb <= budget
    assert fine.row()["kl"] < mixed.row()["kl"] < 0.7 * coarse.row()["kl"]
    assert study.best(target="packed", max_mb=budget).name == "mixed"
    *_, convert, device = mixed.parity(wb.Export(tmp_path / "out")).rows
    assert device["kl"] == pytest.approx(convert["kl"], rel=1e-3)
    assert len(mixed.sensitivity().rows) == len(mixed.plan.chosen)


def test_the_command_line_finds_all_three_by_name(installed, one_block, tmp_path):
    (tmp_path / "mine.toml").write_text('weights = "fp4"\nrounding = {method = "narrow", share = 0.9}')
    recipe = wb.Recipe.load(tmp_path / "mine.toml")
    recipe.save(tmp_path / "saved.toml")  # which names the code by its fingerprint too
    command = ["-m", "workbench", "export", one_block, "--recipe", "saved.toml", "--target", "packed", "--out", "out"]
    paths = {"PYTHONPATH": os.pathsep.join([str(installed), *sys.path])}
    subprocess.run([sys.executable, *command], cwd=tmp_path, env=os.environ | paths, check=True, capture_output=True)

    results = wb.Study(one_block).add({"narrow": recipe, "plain": wb.Recipe(weights="fp4")})
    tokens, shipped = tiny.random_tokens(1, 20), sys.modules["outside"].Packed().load(tmp_path / "out")
    narrow, plain = (each.module()(tokens) for each in results)
    torch.testing.assert_close(shipped(tokens), narrow, atol=2e-4, rtol=0)
    assert not narrow.allclose(plain, atol=1e-2)
    assert isinstance(wb.Export(tmp_path / "out").generate("Hi", max_tokens=3), str)


def test_a_notebooks_target_is_written_again_after_an_edit_and_opens_without_it(study, tmp_path):
    def define(text):
        @wb.register
        @dataclass(frozen=True)
        class Counts(wb.Target):
            formats = (wb.Int(8),)
            times: int = 1

            def save(self, model, folder):
                (folder / "a/b").mkdir(parents=True)
                (folder / "a/b/layers.txt").write_text(text * self.times * len(list(model.quantized())))

    (result,) = study.add({"int8": wb.Recipe(weights=wb.Int(8))})
    define("x")
    assert result.export("counts").mb == 22e-6
    define("xy")
    assert result.export("counts", tmp_path / "out", times=3).mb == 6 * 22e-6
    assert "has no `load`" in result.parity("counts").rows[-1]["unavailable"]
    with pytest.raises(wb.UserError, match=r"counts cannot run .* int8 activations\. Use weights in int8 or float"):
        study.add("int8")[0].export("counts")
    REGISTERED["targets"].clear()
    assert "for counts" in str(wb.Export(tmp_path / "out"))


def test_a_registered_function_takes_its_settings_and_a_format_its_group():
    @wb.register
    def scaled(weight, by=1.0):
        return by * weight

    ternary = wb.register(wb.Codebook("ternary", [-1, 0, 1], bits=1.6))
    first, second = (wb.Recipe(weights="ternary-g16", transform={"method": "scaled", "by": by}) for by in (2, 3))
    assert first.weights == ternary.replace(group=16)
    assert first.transform.fingerprint != second.transform.fingerprint
    assert "scaled transform" in str(first)
    with pytest.raises(wb.UserError, match="cannot take the settings"):
        wb.Recipe(transform={"method": "scaled", "factor": 2})
    with pytest.raises(wb.UserError, match="scaled"):
        wb.Recipe(transform="scald")


def test_mistakes(installed, study):
    (result,) = study.add("float")
    wb.register(type("Unfinished", (wb.Target,), {}))
    for target, words in [
        ("broken", "cannot be loaded from no_such_module"),
        ("unfinished", "a `save`"),
        ("pakced", "packed"),
    ]:
        with pytest.raises(wb.UserError, match=words):
            result.export(target)
    for thing, words in [
        (5, "Cannot register"),
        (lambda weight: weight, "named function"),
        (type("GPTQ", (), {}), "built in"),
    ]:
        with pytest.raises(wb.UserError, match=words):
            wb.register(thing)
