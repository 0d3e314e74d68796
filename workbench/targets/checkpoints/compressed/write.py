"""Our codes and scales, through the compressed-tensors package's own packers and config."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from compressed_tensors.quantization.quant_scheme import PRESET_SCHEMES
from torch import Tensor

from workbench.formats import FP8, Blocks, Format, Int, Scheme
from workbench.formats.codes import Codes
from workbench.targets.checkpoints.compressed import NVFP4, CompressedTensors, served
from workbench.targets.checkpoints.shards import finish, write_shards
from workbench.targets.job import Job
from workbench.targets.tensors import served_config, source_type

_EXPERTS = r"re:.*\.experts\.\d+\..*"  # transformers finds their group by such a pattern
_LARGEST_NVFP4, _HEADROOM = 448 * 6, 2  # for inputs that are larger than any in calibration


def _arguments(format: Format, is_weight: bool) -> QuantizationArgs:
    if isinstance(format, Blocks):
        return PRESET_SCHEMES[format.name.upper()]["weights" if is_weight else "input_activations"].model_copy()
    return QuantizationArgs(
        num_bits=int(format.bits),
        type="float" if format == FP8() else "int",
        strategy="token" if not is_weight else "group" if format.group else "channel",
        group_size=format.group,
        symmetric=not (isinstance(format, Int) and (format.has_zero_point or not is_weight)),
        dynamic=not is_weight,
    )


def _scheme(scheme: Scheme, targets: list[str]) -> QuantizationScheme:
    weights, activations = scheme
    assert weights is not None
    layout = "float" if weights == FP8() else "int" if activations else "pack"
    return QuantizationScheme(
        targets=targets,
        weights=_arguments(weights, is_weight=True),
        input_activations=activations and _arguments(activations, is_weight=False),
        format=f"{weights}-pack-quantized" if isinstance(weights, Blocks) else f"{layout}-quantized",
    )


def _packed(codes: Codes, scheme: Scheme) -> dict[str, Tensor]:
    """It rounds the weights that the codes stand for, on their own scales, and so gets the same codes."""
    described, tensors = _scheme(scheme, ["Linear"]), {"weight": codes.dequantize(), "weight_scale": codes.scales}
    if codes.units is not None:
        unit = codes.units[0, 0]
        tensors |= {"weight_scale": (codes.scales / unit).to(torch.float8_e4m3fn).float()}
        tensors |= {"weight_global_scale": 1 / unit}
    if codes.zeros is not None:
        tensors["weight_zero_point"] = codes.zeros
    packed = BaseCompressor.get_value_from_registry(described.format).compress(tensors, described)
    return packed | ({"weight_scale": codes.scales.bfloat16()} if codes.format.scale_bits == 16 else {})


def write_checkpoint(
    job: Job, target: CompressedTensors, folder: Path, card: str, input_peaks: dict[str, float] | None = None
) -> Iterator[dict[str, Any]]:
    layers, plan, architecture = job.layers, job.layers.plan, job.layers.architecture
    targets: dict[tuple[Scheme, bool], dict[str, None]] = defaultdict(dict)

    def pack(layer: str, name: str, codes: Codes) -> dict[str, Tensor]:
        tensors, is_expert = _packed(codes, scheme := served(plan, layer)), architecture.is_expert(layer)
        # vLLM goes by the published names, and transformers by those of its modules.
        targets[scheme, is_expert] |= dict.fromkeys([_EXPERTS] if is_expert else [name, architecture.path(layer)])
        if scheme.activations == NVFP4:
            assert input_peaks
            tensors["input_global_scale"] = torch.tensor([_LARGEST_NVFP4 / (_HEADROOM * input_peaks[layer] or 1)])
        return {f"{name}.{role}": each for role, each in tensors.items()}

    has_fp4 = any(isinstance(weights, Blocks) for weights, _ in plan.schemes.values())
    dtype = torch.bfloat16 if has_fp4 else source_type(layers.checkpoint)  # transformers widens FP4 to nothing else
    yield from write_shards(job, target, pack, dtype, folder)
    config = served_config(layers, dtype)
    if groups := [_scheme(scheme, [*names]) for (scheme, _), names in targets.items()]:
        layouts, packed = {each.format for each in groups}, {name for names in targets.values() for name in names}
        config.quantization_config = QuantizationConfig(
            config_groups={f"group_{index}": each for index, each in enumerate(groups)},
            format=layouts.pop() if len(layouts) == 1 else "mixed-precision",
            quantization_status="compressed",
            ignore=[name for name in layers.checkpoint.linear_modules if name not in packed],
        ).model_dump(mode="json", exclude={"moe_sparsity_config"})
    config.save_pretrained(folder)
    yield finish(job, folder, card, dtype)
