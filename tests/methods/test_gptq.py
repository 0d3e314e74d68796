import pytest
import torch

import workbench as wb
from tests import tiny
from workbench.formats.codes import Codes
from workbench.formats.rounding import round_weight
from workbench.methods.gptq.calibration import QuantizedStream
from workbench.methods.gptq.solver import Solver
from workbench.methods.gptq.two_sided import round_in_turns
from workbench.model.network import Network
from workbench.toolkit.importance import covariance_shape

INT4 = wb.Int(4, 32)


@pytest.fixture
def problem():
    torch.manual_seed(0)
    inputs = torch.randn(2000, 160) @ (torch.randn(160, 160) * 0.05 + torch.eye(160)) * torch.randn(160).mul(0.5).exp()
    return torch.randn(24, 160), inputs


def damped(hessian):
    return hessian + 0.01 * hessian.diagonal().mean() * torch.eye(len(hessian))


def largest_first(hessian):
    return hessian.diagonal().argsort(descending=True).tolist()


def optimal_brain_quantization(weight, hessian, scales, order):
    """The update that GPTQ is a fast form of: invert what is left of the Hessian anew for each column."""
    weight, hessian, left = weight.double().clone(), hessian.double(), list(order)
    codes = torch.zeros_like(weight)
    while left:
        column, inverse = left[0], torch.linalg.inv(hessian[left][:, left])
        scale = scales[:, column // 32]
        codes[:, column] = (weight[:, column] / scale).round().clamp(-8, 7)
        weight[:, left] -= torch.outer(weight[:, column] - codes[:, column] * scale, inverse[0] / inverse[0, 0])
        left.pop(0)
    return codes


@pytest.mark.parametrize("group", [None, 32])
def test_codes_equal_the_papers_slow_form(problem, group):
    weight, inputs = problem
    order = largest_first(hessian := inputs.T @ inputs)
    if group:
        order.sort(key=lambda column: -hessian.diagonal().view(-1, group).sum(1)[column // group])
    codes = Solver(hessian, None, wb.GPTQ(), [INT4] if group else []).quantize(weight, INT4)
    assert (codes.values == optimal_brain_quantization(weight, damped(hessian), codes.scales, order)).all(1).sum() >= 23


def test_two_sided_codes_equal_the_slow_form_on_the_kronecker_product(problem):
    weight, inputs = problem[0][:12, :32], problem[1][:, :32]
    gradients = torch.randn(2, 100, 6) @ torch.randn(2, 6, 6)
    hessian, covariances = inputs.T @ inputs, gradients.mT @ gradients
    solver, grid = Solver(hessian, None, wb.GPTQ()), Codes(INT4, torch.zeros(2, 32), torch.full((2, 1), 0.4), None)
    got = round_in_turns(weight, covariances, lambda rows: solver.round_onto(rows, grid)).values
    for rows, ours, covariance in zip(weight.split(6), got.split(6), covariances, strict=True):
        both = torch.kron(damped(0.7 * covariance + 0.3 * covariance.diagonal().diag()), damped(hessian))
        order = [32 * row + column for row in largest_first(covariance) for column in largest_first(hessian)]
        want = optimal_brain_quantization(rows.flatten()[None], both, torch.full((1, 6), 0.4), order)
        assert ours.flatten().tolist() == want[0].tolist()


@pytest.mark.parametrize("format", [INT4, wb.Int(3, 32, symmetric=False), wb.Int(8, 16)], ids=str)
def test_trying_out_scales_beats_choosing_them_first(problem, format):
    weight, inputs = torch.randn(200, 160), problem[1] / problem[1].std(0)
    tried, chosen = (
        (inputs @ (Solver(inputs.T @ inputs, None, wb.GPTQ(), each).quantize(weight, format).dequantize() - weight).T)
        for each in ([format, wb.Int(4, 32), wb.Int(4, 8)], [])
    )
    assert tried.square().sum() < 0.97 * chosen.square().sum()


def test_outputs_that_the_loss_ignores_are_rounded_one_sided(problem):
    weight, inputs = problem
    solver = Solver(inputs.T @ inputs, None, wb.GPTQ())
    ignored = solver.quantize(weight, wb.FP8(), covariances=torch.zeros(2, 12, 12))
    assert ignored.dequantize().equal(solver.quantize(weight, wb.FP8()).dequantize())


def test_more_text_gives_longer_runs_of_outputs():
    assert [covariance_shape(1536, 512 * windows) for windows in (2, 64, 200)] == [(6, 256, 256)] * 2 + [(2, 768, 768)]


def test_two_sided_rounding_has_less_kl_and_needs_the_gradients(llama):
    one_sided = wb.Recipe(weights=INT4, embedding=None, head=None, rounding=wb.GPTQ(loss_aware=True))
    recipes = {"one": one_sided, "two": one_sided.replace(rounding=wb.GPTQ(loss_aware=True, two_sided=True))}
    one, two = (each.row()["kl"] for each in wb.Study(llama).run(recipes).results.values())
    assert two < 0.9 * one
    with pytest.raises(wb.UserError, match="loss_aware=True"):
        wb.Study(llama).add({"it": one_sided.replace(rounding=wb.GPTQ(two_sided=True))})


@pytest.mark.parametrize("format", [INT4, wb.Int(3, 32, symmetric=False), wb.Int(2), wb.FP8()], ids=str)
def test_each_ingredient_lowers_the_output_error(problem, format):
    weight, exact = problem

    def error(inputs, options):
        solver = Solver(inputs.T @ inputs, (exact - inputs).T @ inputs, options or wb.GPTQ())
        codes = solver.quantize(weight, format) if options else round_weight(weight, format)
        return (inputs @ codes.dequantize().T - exact @ weight.T).norm()

    assert error(exact, wb.GPTQ()) < error(exact, wb.GPTQ(scale_search=False)) < error(exact, None)
    drifted = exact + 0.05 * exact.roll(1, 1)  # what earlier layers did to the signal
    assert error(drifted, wb.GPTQ(scale_search=False)) < error(drifted, wb.GPTQ(refit=0, scale_search=False))


def test_without_a_refit_scales_suit_a_large_input_even_if_another_repeats_it(problem):
    weight, inputs = problem
    inputs[:, 0] *= 100
    inputs[:, 100] = 0.99 * inputs[:, 0]  # so an error in the first could be made up for in full, by adding it here
    searched = Solver(inputs.T @ inputs, None, wb.GPTQ(refit=0), [INT4]).quantize(weight, INT4).snapped(weight)
    ours, plain = ((each.dequantize() - weight)[:, 0].norm() for each in (searched, round_weight(weight, INT4)))
    assert ours < 0.4 * plain


def test_what_a_few_tokens_show_is_not_taken_at_its_word(wide, tmp_path, monkeypatch):
    def kl(store):
        study = wb.Study(wide, calibration=wb.Text(windows=2, length=24), store=tmp_path / store)
        return study.add({"gptq": wb.Recipe(weights=INT4, embedding=None, head=None, rounding=wb.GPTQ())})[0].row()[
            "kl"
        ]

    wary = kl("wary")
    monkeypatch.setattr("workbench.toolkit.inputs._ENOUGH_PER_INPUT", 0)
    assert wary < 0.95 * kl("trusting")


@pytest.mark.parametrize("inputs", [torch.ones(8, 160), torch.zeros(8, 160), torch.eye(160)[1:]])
def test_finishes_on_identical_tokens_and_dead_channels(problem, inputs):
    weight = problem[0]
    codes = Solver(inputs.T @ inputs, torch.zeros(160, 160), wb.GPTQ(damping=1e-9), [INT4]).quantize(weight, INT4)
    assert (codes.dequantize() - weight).norm() < 0.3 * weight.norm()


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "mistral"])
def test_beats_nearest_on_held_out_text(family, tmp_path):
    study = wb.Study(tiny.save(tiny.make_model(family), tmp_path))
    recipe = wb.PRESETS["int4-rtn"].replace(
        head=INT4, overrides={"layers.0.*.k_proj": None, "layers.1.*.k_proj": wb.Int(8)}
    )
    nearest, gptq = study.run({"nearest": recipe, "gptq": recipe.replace(rounding=wb.GPTQ())}).compare().rows
    assert gptq["kl"] < 0.8 * nearest["kl"]
    assert nearest["gap_is_real"]


@pytest.mark.parametrize("loss_aware", [False, True])
def test_errors_gathered_at_the_outputs_give_the_same_refit(llama, tmp_path, monkeypatch, loss_aware):
    def down_codes(narrowing):
        monkeypatch.setattr("workbench.methods.gptq.calibration._NARROWING", narrowing)
        recipe = wb.Recipe(weights=wb.Int(3), embedding=wb.Int(3), rounding=wb.GPTQ(loss_aware=loss_aware, windows=8))
        (result,) = wb.Study(llama, store=tmp_path / str(narrowing)).add({"it": recipe})
        return result._model.codes()("model.layers.0.mlp.down_proj").values

    assert (down_codes(0) == down_codes(100)).float().mean() > 0.98


def test_interrupted_run_resumes_to_the_same_figures(llama, tmp_path, monkeypatch):
    want = wb.Study(llama).run("int4-gptq").compare().rows
    original, rounded = QuantizedStream.round, []

    def interrupted_once(self, layers, exact):
        rounded.extend(layers[:1])
        if len(rounded) == 7:
            raise KeyboardInterrupt
        return original(self, layers, exact)

    monkeypatch.setattr(QuantizedStream, "round", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        wb.Study(llama, store=tmp_path).run("int4-gptq")
    assert wb.Study(llama, store=tmp_path).run("int4-gptq").compare().rows == want
    assert rounded[7] == "model.layers.1.self_attn.q_proj"


def test_recipes_run_together_share_the_float_pass_and_get_the_same_figures(llama, tmp_path, monkeypatch):
    gptq = wb.PRESETS["int4-gptq"]
    recipes = {"a": gptq, "b": gptq.replace(head=INT4), "c": gptq.replace(rounding=wb.GPTQ(refit=0))}
    alone = [wb.Study(llama, store=tmp_path / name).add({name: recipe})[0].row() for name, recipe in recipes.items()]
    original, walks = Network.walk, []
    monkeypatch.setattr(Network, "walk", lambda self, tokens: walks.append(self) or original(self, tokens))
    study = wb.Study(llama, store=tmp_path / "together").run(recipes)
    assert [study[name].row() for name in recipes] == alone
    assert len(walks) == len(recipes) + 1
