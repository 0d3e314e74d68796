"""Rotations, channel scales and the KV cache on architectures that have no code here, against transformers."""

import pytest
import torch
import transformers

import workbench as wb
from tests import tiny, tiny_architectures
from workbench.methods.scaling.scales import Scaled

TEXTS = {"calibration": wb.Text(windows=4), "evaluation": wb.Text(windows=4)}
# The others have a norm with a mean or a bias, a norm after a branch, or more than one stream.
STREAM_ROTATES = {"qwen3_5_text", "qwen3_5_moe_text", "lfm2", "smollm3", "phi3", "ministral3", "gpt_oss", "qwen3_moe"}
STREAM_ROTATES |= {"granitemoehybrid", "granitemoe", "mixtral", "deepseek_v3", "mamba2"}


def open_study(model, folder):
    return wb.Study(tiny.save(model, folder), **TEXTS)


def assert_same(got, want):
    torch.testing.assert_close(got, want, atol=3e-4 * float(want.abs().max()), rtol=0)


@pytest.mark.parametrize("kind", tiny_architectures.ARCHITECTURES)
def test_no_float_logit_changes_here_or_in_the_exported_checkpoint(kind, tmp_path):
    model, tokens = tiny_architectures.make_model(kind), tiny.random_tokens(2, 30)
    want, study = model(tokens).logits, open_study(model, tmp_path)
    rounded = wb.Recipe(weights=wb.Int(4, 32), activations=wb.Int(8), scaling=wb.AWQ(grid=2))
    fused, online, learned = study.add(
        {
            "fused": wb.Recipe(rotation=wb.QuaRot(use=("R1", "R2")), scaling=wb.SmoothQuant()),
            "online": wb.Recipe(rotation=wb.OnlineHadamard(), scaling=wb.SmoothQuant()),
            "learned": rounded.replace(rotation=wb.SpinQuant(steps=2, windows=2)),
        }
    )
    assert ("R1" in fused.plan.rotations) == (kind in STREAM_ROTATES)
    for result in (fused, online, learned):
        assert_same(result._model.basis().network.whole()(tokens), want)
        for group in result.plan.architecture.groups:  # GPTQ gives them one Hessian
            assert len({result.plan.hadamards.get(layer) for layer in group}) == 1

    served = transformers.AutoModelForCausalLM.from_pretrained(fused.export("torchao").folder)
    assert_same(served(tokens).logits, want)
    before = model.state_dict()
    assert sum(not each.allclose(before[name]) for name, each in served.state_dict().items()) >= 4


def test_a_model_with_towers_keeps_its_residual_stream(tmp_path):
    (result,) = open_study(tiny_architectures.with_a_tower("mistral3"), tmp_path).add(
        {"a": wb.Recipe(rotation="quarot")}
    )
    assert result.plan.rotations == ["R2", "R4"]


def test_a_change_to_the_float_logits_is_refused(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(Scaled, "gain", lambda self, name: self.base.gain(name))
    with pytest.raises(wb.UserError, match="changes its float logits by"):
        wb.Study(llama, store=tmp_path).run({"a": wb.Recipe(scaling=wb.SmoothQuant())})


@pytest.mark.parametrize("kind", ["gpt2", "gemma4_text", "deepseek_v3"])
def test_a_rounded_cache_costs_more_with_fewer_bits(kind, tmp_path):
    study = open_study(tiny_architectures.make_model(kind), tmp_path)
    study.run({f"int{bits}": wb.Recipe(kv_cache=wb.Int(bits), rotation="quarot") for bits in (4, 8)})
    assert 0 < 20 * study["int8"].row()["kl"] < study["int4"].row()["kl"]


def test_a_model_without_attention_has_no_cache_to_round(tmp_path):
    with pytest.raises(wb.UserError, match="no keys and values"):
        open_study(tiny_architectures.make_model("mamba2"), tmp_path).add({"a": wb.Recipe(kv_cache=wb.Int(8))})


def test_experts_that_no_token_reaches_have_no_outliers_and_a_usable_hessian(tmp_path):
    def nearest(weight, scales, hessian):
        torch.linalg.cholesky(hessian + 1e-3 * hessian.diagonal().mean() * torch.eye(len(hessian)))
        return (weight / scales).round()

    model = tiny_architectures.make_model("qwen3_moe", num_experts=64, num_experts_per_tok=1, num_hidden_layers=1)
    (result,) = open_study(model, tmp_path).add({"own": wb.Recipe(weights=wb.Int(8), rounding=nearest)})
    assert 0 < result.row()["kl"] < 1e-2
    ratios = [row["before"] for row in result.outliers().rows]
    assert 10 < len(ratios) < 128 and min(ratios) >= 1
