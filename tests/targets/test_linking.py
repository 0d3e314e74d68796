"""Templates, fixed-length tracing, skipped passes and linking, against ExecuTorch's stock lowering of a whole model."""

import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.utils.configs import get_xnnpack_edge_compile_config
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime

import workbench as wb
from tests import tiny
from workbench.base.quiet import collector_paused
from workbench.runtimes.host import HostProgram
from workbench.targets.executorch.kernels import load_kernels
from workbench.targets.executorch.xnnpack.pieces import INPUTS, example_inputs
from workbench.targets.executorch.xnnpack.write import cut_into_pieces, graph_key
from workbench.targets.target import Lengths

LENGTHS = Lengths(context=64, prefill=16)
CHUNKS = [16, 1, 7, 2, 1, 16, 1]


class WholeModel(torch.nn.Module):
    def __init__(self, result):
        super().__init__()
        self.cut, self.parts = cut_into_pieces(result._model.layers("prepare"), LENGTHS), result.plan.architecture.parts
        self.pieces = torch.nn.ModuleList(self.cut.build(part, self.cut.weights(part)) for part in self.parts)

    def forward(self, tokens, position):
        signals = {"tokens": tokens, "position": position}
        for part, piece in zip(self.parts, self.pieces, strict=True):
            outputs = piece(*(signals[each.name] for each in self.cut.reads(part)))
            signals |= zip(self.cut.writes(part), outputs if isinstance(outputs, tuple) else [outputs], strict=True)
        return signals["logits"]


@collector_paused()
def stock_logits(result):
    load_kernels()
    inputs, axes = example_inputs(INPUTS, LENGTHS)
    traced = torch.export.export(WholeModel(result), inputs, dynamic_shapes=axes)
    config = get_xnnpack_edge_compile_config()
    lowered = to_edge_transform_and_lower(traced, partitioner=[XnnpackPartitioner()], compile_config=config)
    program = Runtime.get().load_program(lowered.to_executorch().buffer)
    method = program.load_method("forward")
    return logits(lambda tokens, start: method.execute([torch.tensor([tokens]), torch.tensor([start])])[0][0])


def logits(feed):
    chunks = tiny.random_tokens(sum(CHUNKS)).split(CHUNKS)
    return torch.stack([feed(chunk.tolist(), sum(CHUNKS[:index])).clone() for index, chunk in enumerate(chunks)])


def load(result):
    return HostProgram(result.export("xnnpack", **LENGTHS._asdict()).folder)


def add(model, folder, recipe="int4-rtn"):
    return wb.Study(tiny.save(model, folder)).add({"recipe": recipe})[0]


def templates(result):
    pieces = cut_into_pieces(result._model.layers("prepare"), LENGTHS)
    return [graph_key(pieces, part, pieces.weights(part)) for part in result.plan.architecture.parts]


def test_unlike_blocks_with_equal_and_all_zero_tensors(tmp_path):
    model = tiny.make_model("qwen2")
    first, second, third = model.model.layers
    third.load_state_dict(first.state_dict())
    second.mlp.up_proj.weight.copy_(second.mlp.gate_proj.weight)
    second.self_attn.v_proj.weight.copy_(2 * second.self_attn.k_proj.weight)  # the same codes, on other scales
    second.input_layernorm.weight.fill_(1 / 64)  # equal to a constant of the graph's own
    for tensor in (first.mlp.down_proj.weight, first.self_attn.q_proj.bias, second.self_attn.q_proj.weight):
        tensor.zero_()
    result = add(model, tmp_path, wb.PRESETS["int4-all"].replace(overrides={"layers.1.*.down_proj": wb.Int(8)}))
    assert logits(load(result).feed).equal(stock_logits(result))


def test_a_second_checkpoint_reuses_the_graph_and_both_load_in_one_process(tmp_path):
    model = tiny.make_model(num_hidden_layers=1)
    first = load(original := add(model, tmp_path / "first"))
    alone = logits(first.feed)

    model.model.layers[0].mlp.down_proj.weight.mul_(2)  # the same codes, on other scales
    result = add(model, tmp_path / "second")
    second = load(result)
    assert templates(result) == templates(original)
    assert logits(second.feed).equal(stock_logits(result))
    assert logits(first.feed).equal(alone)
    assert not logits(second.feed).allclose(alone, atol=0.01)


@pytest.mark.parametrize("change", [{"rms_norm_eps": 0.01}, {"rope_parameters": {"rope_theta": 30.0}}])
def test_a_config_that_changes_the_graph_gets_its_own(study, tmp_path, change):
    load(study.add("float")[0])
    model = tiny.make_model(**change)
    want = model(tiny.random_tokens(1, sum(CHUNKS))).logits[0, torch.tensor(CHUNKS).cumsum(0) - 1]
    torch.testing.assert_close(logits(load(add(model, tmp_path, "float")).feed), want, atol=2e-4, rtol=0)
