"""A single token late in a conversation takes another way through attention, and must come to the same logits."""

import pytest
import torch

import workbench as wb
from tests import tiny
from workbench.runtimes.host import HostProgram, _trace

CALLS = [126, 1, 1, 1, 3, 1, 30, 1, 1]  # either side of the first folded position, and past the window
LONG = {"max_position_embeddings": 192, "num_hidden_layers": 2, "num_attention_heads": 8, "sliding_window": 136}
LONG["layer_types"] = ["sliding_attention", "full_attention"]


@pytest.mark.parametrize(("kv_heads", "kv_cache"), [(1, None), (2, wb.Int(8))])
def test_single_tokens_between_longer_calls(kv_heads, kv_cache, tmp_path):
    model = tiny.make_model("gemma3_text", num_key_value_heads=kv_heads, **LONG)
    (result,) = wb.Study(tiny.save(model, tmp_path)).add({"it": wb.Recipe(kv_cache=kv_cache)})
    export, tokens = result.export("xnnpack"), tiny.random_tokens(1, sum(CALLS))
    program, chunks = HostProgram(export.folder), enumerate(tokens[0].split(CALLS))
    got = torch.stack([program.feed(chunk.tolist(), sum(CALLS[:at])).clone() for at, chunk in chunks])
    ends = torch.tensor(CALLS).cumsum(0)
    want = model(tokens).logits[0, ends - 1]
    if kv_cache:  # against one long call, and far closer than the cache's own rounding
        unfolded = torch.stack([program.feed(tokens[0, :end].tolist(), 0).clone() for end in ends])
        assert (got - unfolded).norm() < 0.2 * (unfolded - want).norm()
    else:
        torch.testing.assert_close(got, want, atol=2e-4, rtol=0)
    assert export.mb <= result.check("xnnpack")[0].size(result.plan).most
    assert sum(calls for name, calls in export.manifest["cpu_operators"].items() if "sdpa" in name) == 2

    def folds(prompt_tokens):
        (step,) = _trace(export.folder, prompt_tokens, 1)["decode"]
        return sum("native_call_permute_copy" in name for name, *_ in step)

    assert folds(130) > folds(100)
