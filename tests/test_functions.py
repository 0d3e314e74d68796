"""A researcher's own rounding functions and transforms."""

import cProfile
import datetime
import importlib
import logging
import os
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import workbench as wb
from tests import tiny

W4A8 = wb.PRESETS["int4-rtn"]


def typed(source, cell="cell"):
    """As a notebook would define it."""
    namespace = {"__name__": "__main__", "torch": torch}
    exec(compile(source, cell, "exec"), namespace)
    return wb.Function(namespace["f"])


def open_study(model, store):
    return wb.Study(model, evaluation=wb.Text(windows=2), store=store)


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
    tokens, seen = torch.from_numpy(study._evaluator.texts.calibration().tokens), []
    model = tiny.make_model()
    model.model.layers[2].mlp.down_proj.register_forward_hook(
        lambda _, inputs, __: seen.append(inputs[0].flatten(0, 1))
    )
    model(tokens)
    want = seen[0].T @ seen[0] / len(seen[0])

    def rounding(weight, scales, hessian, name):
        if name == "model.layers.2.mlp.down_proj":
            torch.testing.assert_close(hessian, want, atol=1e-4, rtol=1e-3)
        return torch.full_like(weight, 7), torch.full_like(scales, 0.25)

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


@pytest.mark.parametrize(
    "draw",
    [lambda: torch.rand(()), lambda: np.random.rand(), lambda: random.random()],
    ids=["torch", "numpy", "python"],
)
def test_random_functions_repeat_with_their_seed(one_block, tmp_path, draw):
    def stochastic(weight, scales):
        return (weight / scales + draw()).floor()

    first, again, other = (
        kl(open_study(one_block, tmp_path / str(index)), W4A8.replace(rounding=wb.Function(stochastic, seed=seed)))
        for index, seed in enumerate([0, 0, 1])
    )
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda weight: weight, "gave fractions"),
        (lambda weight: torch.full_like(weight, 99), "the code 99 for .* holds -8 to 7"),
        (lambda weight, scales: (weight / scales).round() + 8, "Return codes near weight / scales"),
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


@pytest.mark.parametrize(
    ("read", "message"),
    [
        (lambda: os.environ.get("FACTOR"), "the environment"),
        (lambda: os.getenv("FACTOR"), "the environment"),
        (lambda: "FACTOR" in os.environ, "the environment"),
        (lambda: os.path.expandvars("$FACTOR"), "the environment"),
        (lambda: time.time(), "the clock"),
        (lambda: datetime.date.today(), "the clock"),
        (lambda: Path("factor.txt").read_text(), "the file factor.txt"),
        (lambda: Path("absent.txt").exists(), "a file"),
        (lambda: torch.load("factor.pt"), "the file factor.pt"),
        (lambda: np.load("factor.npy"), "the file factor.npy"),
        (lambda: load_file("factor.safetensors"), "a file"),
        (lambda: list(Path().iterdir()), "the folder"),
        (lambda: subprocess.check_output(["true"]), "the output of true"),
    ],
)
def test_a_function_that_reads_what_the_key_cannot_cover_is_refused(study, tmp_path, monkeypatch, read, message):
    monkeypatch.chdir(tmp_path)
    Path("factor.txt").write_text("1")
    (
        torch.save(torch.ones(1), "factor.pt"),
        np.save("factor.npy", 1),
        save_file({"a": torch.ones(1)}, "factor.safetensors"),
    )
    with pytest.raises(wb.UserError, match=f"reads {message}.* variable above the function"):
        kl(study, wb.Recipe(transform=lambda weight: (read(), weight)[1]))


def test_a_function_cannot_read_through_another_thread(study):
    def transform(weight):
        with ThreadPoolExecutor(1) as pool:
            return weight * pool.submit(lambda: float(os.getenv("FACTOR", "1"))).result()

    with pytest.raises(wb.UserError, match="starts a thread"):
        kl(study, wb.Recipe(transform=transform))


def test_a_function_may_log_write_import_and_be_profiled(study, tmp_path, monkeypatch):
    (tmp_path / "with_a_main.py").write_text("import os\ndef main(): os.getenv('A')\ndef half(w): return w / 2")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    module, log = importlib.import_module("with_a_main"), tmp_path / "layers.txt"

    def transform(weight, name):
        import colorsys  # noqa: F401

        logging.getLogger("mine").warning(name)
        log.parent.mkdir(exist_ok=True)
        with log.open("a") as file:
            print(name, file=file)
        return module.half(weight)

    with cProfile.Profile() as profiler:
        found = kl(study, wb.Recipe(transform=transform))
        assert sys.getprofile() is profiler or sys.version_info >= (3, 12)
    assert np.array_equal(found, kl(study, wb.Recipe(transform=lambda weight: weight / 2)))
    assert len(set(log.read_text().split())) == 21


def test_a_generator_with_no_seed_is_refused(study):
    with pytest.raises(wb.UserError, match="two different results"):
        kl(study, wb.Recipe(transform=lambda weight: weight * np.random.default_rng().random()))


def slowly_random(weight, scales):
    time.sleep(0.005)  # which lets other threads in
    return (weight / scales + torch.rand_like(weight)).floor()


def test_functions_in_threads_give_what_they_give_alone(one_block, tmp_path):
    def run(store, seed):
        return kl(open_study(one_block, tmp_path / store), W4A8.replace(rounding=wb.Function(slowly_random, seed=seed)))

    alone, state = [run("alone", seed) for seed in range(3)], (random.getstate(), np.random.get_state()[1].tolist())
    with ThreadPoolExecutor(3) as pool:
        assert np.array_equal(list(pool.map(run, ["together"] * 3, range(3))), alone)
    assert state == (random.getstate(), np.random.get_state()[1].tolist())


def test_another_thread_that_draws_random_numbers_spoils_no_result(one_block, tmp_path):
    study, done = open_study(one_block, tmp_path), threading.Event()

    def draw():
        while not done.wait(0.001):
            torch.rand(random.SystemRandom().randrange(1, 1000))

    with ThreadPoolExecutor(1) as pool:
        pool.submit(draw)
        try:
            with pytest.raises(wb.UserError, match="other threads draw"):
                kl(study, W4A8.replace(rounding=slowly_random))
            plain = kl(study, W4A8.replace(rounding=lambda weight, scales: (weight / scales).round()))
        finally:
            done.set()
    assert np.array_equal(plain, kl(study, W4A8))


def test_functions_taken_in_threads_have_the_fingerprint_that_they_have_alone(tmp_path, monkeypatch):
    source = "import time\nclass Slow:\n def __reduce__(self): time.sleep(0.01); return Slow, ()\n"
    source += "def helper(w): return w\ndef f(w, first=Slow(), then=helper): return then(w)"
    (tmp_path / "slow_to_copy.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    function = importlib.import_module("slow_to_copy").f
    with ThreadPoolExecutor(4) as pool:
        taken = set(pool.map(lambda index: time.sleep(index / 200) or wb.Function(function), range(8)))
    assert taken == {wb.Function(function)}


@pytest.mark.parametrize("narrowing", [1, 0.5])
def test_the_notes_count_the_codes_that_had_to_be_moved(one_block, tmp_path, narrowing):
    def rounding(weight, scales):
        return (weight / (scales * narrowing)).round(), scales * narrowing

    def clamped(weight, scales, format):
        codes, scales = rounding(weight, scales)
        return codes.clamp(*format.limits), scales

    outside = 0
    for name, weight in tiny.make_model(num_hidden_layers=1, intermediate_size=128).named_parameters():
        if name.endswith("proj.weight"):
            groups = weight.unflatten(1, (-1, 32))
            codes, _ = rounding(groups, (groups.abs().amax(-1, keepdim=True) / 7.5).bfloat16().float())
            outside += int(((codes < -8) | (codes > 7)).sum())
    study = open_study(one_block, tmp_path)
    study.run({"free": W4A8.replace(rounding=rounding), "clamped": W4A8.replace(rounding=clamped)})
    assert study["free"].row()["notes"].startswith(f"{outside:,} of the rounding function's codes")
    assert study["clamped"].notes() == []
    assert np.array_equal(study["free"].scores()["kl"], study["clamped"].scores()["kl"])
