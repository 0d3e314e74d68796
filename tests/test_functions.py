"""A researcher's own rounding functions and transforms."""

import importlib
import subprocess
import sys

import numpy as np
import pytest
import torch

import workbench as wb
from tests import tiny

W4A8 = wb.PRESETS["int4-rtn"]


def typed(source, cell="cell"):
    """As a notebook would define it."""
    namespace = {"__name__": "__main__", "torch": torch}
    exec(compile(source, cell, "exec"), namespace)
    return wb.Function(namespace["f"])


def kl(study, recipe):
    return study.run({"recipe": recipe})["recipe"].scores()["kl"]


def test_own_rounding_gives_the_codes_that_it_returns_down_to_the_device(study):
    plain, own = study.add(
        {"plain": W4A8, "own": W4A8.replace(rounding=lambda weight, scales: (weight / scales).round())}
    )
    layer = "model.layers.1.mlp.up_proj"
    assert own._model.codes()(layer).values.equal(plain._model.codes()(layer).values)
    (both,) = study.add({"both": own.recipe.replace(transform=lambda weight: weight * (torch.rand_like(weight) > 0.1))})
    assert both.row()["kl"] > 2 * own.row()["kl"]
    assert both.parity("xnnpack", context=64, prefill=16).blamed == "prepare"


def test_own_scales_and_the_hessian(study):
    tokens, seen = torch.from_numpy(study._pipeline.texts.calibration().tokens), []
    model = tiny.make_model()
    model.model.layers[2].mlp.down_proj.register_forward_hook(
        lambda _, inputs, __: seen.append(inputs[0].flatten(0, 1))
    )
    model(tokens)
    want = seen[0].T @ seen[0] / len(seen[0])

    def rounding(weight, scales, hessian, name):
        if name == "model.layers.2.mlp.down_proj":
            torch.testing.assert_close(hessian, want, atol=1e-4, rtol=1e-3)
        return torch.full_like(weight, 99), torch.full_like(scales, 0.25)

    (result,) = study.add({"own": W4A8.replace(rounding=rounding)})
    assert result._model.codes()("model.layers.2.mlp.down_proj").dequantize().unique().tolist() == [7 * 0.25]
    assert result.row()["calibration"]


def test_the_key_follows_all_that_a_function_uses_and_not_where_it_was_typed():
    source = (
        "LIMIT = torch.tensor(1.)\ndef helper(w): return w.clamp(-LIMIT, LIMIT)\ndef f(w, k=2): return helper(w) * k"
    )
    assert typed(source) == typed(f"\n\n{source}", "another cell")
    changes = [("1.", "2."), ("clamp", "clip"), ("k=2", "k=3"), ("* k", "+ k")]
    assert len({typed(source), *(typed(source.replace(*change)) for change in changes)}) == 5
    script = f"import torch, workbench as wb\nexec({source!r})\nprint(wb.Function(f).fingerprint)"
    assert len({subprocess.check_output([sys.executable, "-c", script]) for _ in range(2)}) == 1


def test_cached_helpers_classes_and_blank_defaults(study):
    source = "import functools\n@functools.cache\ndef g(): return 1\nclass C: k = 2\n"
    source += "def f(w, name=None): return w * g() * C.k"
    assert typed(source) == typed(source)
    assert len({typed(source), typed(source.replace("1", "0")), typed(source.replace("2", "3"))}) == 3
    assert typed(source).asks_for == ("name",)

    class Settings:
        factor = 1

    recipe = wb.Recipe(transform=lambda weight: weight * Settings.factor)
    Settings.factor = 0
    assert (kl(study, recipe).mean() < 1e-6, Settings.factor) == (True, 0)


def test_a_function_is_taken_as_it_was(study):
    recipes = {}
    for factor in (1, 0):
        recipes[f"times {factor}"] = wb.Recipe(transform=lambda weight: weight * factor)  # noqa: B023
    study.run(recipes)
    assert study["times 1"].row()["kl"] < 1e-6 < 0.01 < study["times 0"].row()["kl"]


def test_an_edited_module_of_the_users_is_not_stale(study, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_methods.py").write_text("def shrink(weight): return weight")
    module = importlib.import_module("my_methods")
    first = wb.Recipe(transform=lambda weight: module.shrink(weight))
    (tmp_path / "my_methods.py").write_text("def shrink(weight): return weight / 2")
    second = wb.Recipe(transform=importlib.reload(module).shrink)
    assert wb.Recipe(transform=lambda weight: module.shrink(weight)) != first
    with pytest.raises(wb.UserError, match="imports my_methods in its body"):
        typed("def f(w):\n import my_methods")
    (tmp_path / "without_init").mkdir()
    importlib.invalidate_caches()
    with pytest.raises(wb.UserError, match="imports without_init in its body"):
        typed("def f(w):\n from without_init.helper import f")
    assert kl(study, first).mean() < 1e-6 < 0.01 < kl(study, second).mean()


def test_random_functions_repeat_with_their_seed(llama, tmp_path):
    def stochastic(weight, scales):
        return (weight / scales + torch.rand_like(weight)).floor()

    first, again, other = (
        kl(wb.Study(llama, store=tmp_path / str(index)), W4A8.replace(rounding=wb.Function(stochastic, seed=seed)))
        for index, seed in enumerate([0, 0, 1])
    )
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda weight: weight, "gave fractions"),
        (lambda weight: None, "gave a NoneType"),
        (lambda weight: weight[0], "of shape"),
        (lambda weight: weight / 0, "NaN or infinite"),
        (lambda weight, scale: weight, "Did you mean 'scales'"),
    ],
)
def test_mistakes_are_named(study, function, message):
    with pytest.raises(wb.UserError, match=message):
        kl(study, W4A8.replace(rounding=function))


def test_a_recipe_file_names_a_function_and_holds_no_code(study, tmp_path):
    recipe = W4A8.replace(transform=lambda weight: weight.flip(0))
    recipe.save(file := tmp_path / "own.toml")
    assert wb.Recipe.load(file) == recipe
    file.write_text(file.read_text().replace(recipe.transform.fingerprint, "from another session"))
    with pytest.raises(wb.UserError, match="files hold no code"):
        study.run(file)
