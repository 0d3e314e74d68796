"""Our Qualcomm presets against ExecuTorch's stock QnnQuantizer with min-max calibration, on the same windows.

    python benchmarks/qualcomm.py MODEL EVALUATION_TEXT [--store DIR]

The stock side is transformers' own model, prepared and converted whole. It needs no Qualcomm library.
"""

import argparse
import json
import os
import time

os.environ["QNN_SDK_ROOT"] = ""  # or the quantizer downloads an SDK

import torch
from executorch.backends.qualcomm.quantizer.quantizer import ModuleQConfig, QnnQuantizer, QuantDtype
from executorch.backends.qualcomm.utils.utils import convert_linear_to_conv2d
from torchao.quantization.pt2e import MinMaxObserver
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from transformers import AutoModelForCausalLM

import workbench as wb
from workbench.measure.metrics import score_windows
from workbench.measure.statistics import difference, summarize

STOCK = {"16a8w": QuantDtype.use_16a8w, "16a4w-block64": QuantDtype.use_16a4w_block}


class Static(torch.nn.Module):
    """The mask and the rotary angles are inputs. The mask's depth is that of ExecuTorch's Qualcomm example."""

    def __init__(self, model, length):
        super().__init__()
        self.model, self.head = model.model, model.lm_head
        angles = model.model.rotary_emb(torch.zeros(1), torch.arange(length)[None])
        self.fixed = (torch.full((1, 1, length, length), -255.0).triu(1), *angles)

    def forward(self, tokens, mask, cos, sin):
        x = self.model.embed_tokens(tokens)
        for block in self.model.layers:
            x = block(x, attention_mask=mask, position_embeddings=(cos, sin))
        return self.head(self.model.norm(x))


def load(name):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager").eval()
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    return model


def stock_scores(name, preset, calibration, evaluation):
    """As with ours, the head is int8 per channel."""
    model = load(name)
    for path, norm in [(path, each) for path, each in model.named_modules() if "RMSNorm" in type(each).__name__]:
        model.set_submodule(path, fused := torch.nn.RMSNorm(len(norm.weight), norm.variance_epsilon))
        fused.weight = norm.weight
    module = convert_linear_to_conv2d(Static(model, evaluation.shape[1]))
    graph = torch.export.export(module, (evaluation[:1], *module.fixed)).module()
    *in_blocks, head = graph.graph.find_nodes(op="call_function", target=torch.ops.aten.conv2d.default)
    quantizer, options = QnnQuantizer(), {"is_conv_per_channel": True, "act_observer": MinMaxObserver}
    quantizer.set_default_quant_config(STOCK[preset], **options)
    quantizer.set_submodule_qconfig_list([(lambda n: n.name == head.name, ModuleQConfig(STOCK["16a8w"], **options))])
    if "block" in preset:
        quantizer.set_block_size_map({node.name: (1, 64, 1, 1) for node in in_blocks})
    prepared = prepare_pt2e(graph, quantizer)
    for window in calibration.split(1):
        prepared(window, *module.fixed)
    converted, oracle = convert_pt2e(prepared), load(name)
    pairs = ((converted(window, *module.fixed)[0], oracle(window).logits[0]) for window in evaluation.split(1))
    return score_windows(pairs, evaluation)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("evaluation")
    parser.add_argument("--store")
    given = parser.parse_args()
    study = wb.Study(given.model, evaluation=wb.Text(given.evaluation, windows=8), store=given.store)
    texts = study._evaluator.texts
    tokens = [torch.from_numpy(windows.tokens) for windows in (texts.for_ranges(), texts.evaluation)]
    for result in study.add(list(STOCK)):
        began = time.perf_counter()
        stock = stock_scores(given.model, result.name, *tokens)
        row = {"preset": result.name, "stock_s": time.perf_counter() - began, "stock_kl": summarize(stock)["kl"]}
        ours = result.scores()
        print(
            json.dumps(row | {"kl": summarize(ours)["kl"]} | difference(ours, stock, "kl").columns("gap")), flush=True
        )


if __name__ == "__main__":
    main()
