"""Hand graphs to Qualcomm's compiler, through ExecuTorch's binding, and get one context binary."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from executorch.backends.qualcomm.python import PyQnnManagerAdaptor as qnn
from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
from executorch.backends.qualcomm.utils.utils import generate_htp_compiler_spec, generate_qnn_executorch_compiler_spec
from torch import Tensor

from workbench.base.errors import UserError
from workbench.formats.codes import SCALE_STEPS, Codes, is_two_level
from workbench.targets.executorch.qnn import QNN, find_libraries
from workbench.targets.executorch.qnn.htp_graph import Graph, Value

_TYPES = {"float32": "FLOAT_32", "int32": "INT_32", "uint32": "UINT_32"}
_TYPES |= {"uint8": "UFIXED_POINT_8", "uint16": "UFIXED_POINT_16", "int8": "SFIXED_POINT_8"}
# Larger blocks crash the emulator at widths such as 512 and 576, so each is stored as several with one scale.
_STORED_BLOCK = 32
_PER_CHANNEL = np.dtype([("scale", np.float32), ("offset", np.int32)])


class Method(NamedTuple):
    graph: Graph
    reads: Mapping[str, Value]
    writes: Mapping[str, Value]  # in the order in which the graph computes them, as the runtime binds them


def compile_options(target: QNN, in_fp16: bool) -> Any:
    htp = generate_htp_compiler_spec(use_fp16=in_fp16, use_weight_sharing=bool(target.share_weights))
    (spec,) = generate_qnn_executorch_compiler_spec(QcomChipset[target.soc], htp)
    return spec


def sdk_version() -> str:
    build = qnn.GetQnnSdkBuildId(str(Path(str(find_libraries()), "libQnnHtp.so")))  # such as "v2.49.40.2608"
    return ".".join(build.removeprefix("v").split(".")[:3])


def compile_methods(methods: Mapping[str, Method], options: Any) -> bytes:
    manager = qnn.QnnManager(options.value)
    if manager.InitBackend().value:
        raise UserError("Qualcomm's libraries did not start. Use those of the `qnn` extra, or an SDK of that version.")
    manager.InitContext(list(methods))
    operations = [_wrap(method) for method in methods.values()]
    binary = bytes(manager.Compile(list(methods), [[each.GetOpWrapper() for each in ops] for ops in operations]))
    manager.Destroy()
    if not binary:
        raise RuntimeError("Qualcomm's compiler refused the graph.")
    return binary


def _type(name: object) -> Any:
    return getattr(qnn.Qnn_DataType_t, f"QNN_DATATYPE_{_TYPES[str(name)]}")


def _wrap(method: Method) -> Sequence[Any]:
    # The runtime finds inputs and outputs by these names.
    tensors = {x: _tensor(f"input_{index}_", "APP_WRITE", x) for index, x in enumerate(method.reads.values())}
    tensors |= {x: _tensor(f"output_{index}", "APP_READ", x) for index, x in enumerate(method.writes.values())}
    wrapped = []
    for index, (kind, inputs, output, parameters) in enumerate(method.graph.operations):
        for x in (*inputs, output):
            if x not in tensors:
                tensors[x] = _tensor(f"tensor_{len(tensors)}", "NATIVE" if x.data is None else "STATIC", x)
        wrapped.append(operation := qnn.PyQnnOpWrapper(f"{kind}_{index}", "qti.aisw", kind))
        operation.AddInputTensors([tensors[x] for x in inputs])
        operation.AddOutputTensors([tensors[output]])
        for name, value in parameters.items():
            if value.ndim:
                operation.AddTensorParam(name, _type(value.dtype), value.ndim, list(value.shape), value, True)
            else:
                operation.AddScalarParam(name, _type(value.dtype), {"data": value})
    return wrapped


def _tensor(name: str, role: str, x: Value) -> Any:
    scheme, details, dtype, data = "UNDEFINED", dict[str, Any](), x.dtype, np.array([])
    if isinstance(x.data, Codes):
        (scheme, details, data), dtype = stored_weights(x.data), "int8"
    elif isinstance(x.data, Tensor):
        data = x.data.numpy().astype(dtype, order="C")
    if x.encoding:
        scheme, details = "SCALE_OFFSET", {"scale": x.encoding.scale, "offset": -x.encoding.zero}
    kind = getattr(qnn.Qnn_TensorType_t, f"QNN_TENSOR_TYPE_{role}")
    encoding = getattr(qnn.Qnn_QuantizationEncoding_t, f"QNN_QUANTIZATION_ENCODING_{scheme}")
    return qnn.TensorWrapper(
        name, kind, _type(dtype), encoding, details, len(x.shape), x.shape, [], data, bool(data.size)
    )


def stored_weights(codes: Codes) -> tuple[str, dict[str, Any], np.ndarray]:
    """The encoding's name, its details, and the codes [in, out]. No scale is rounded."""
    values, scales = codes.values.T.contiguous().numpy(), codes.scales.numpy()
    channels = np.zeros(len(scales), _PER_CHANNEL)
    if not is_two_level(codes.format):
        channels["scale"] = scales[:, 0]
        details = {"axis": 3, "scale_offset": channels}
        if codes.format.limits[1] == 7:
            return "BW_AXIS_SCALE_OFFSET", details | {"bitwidth": 4}, values & 15
        return "AXIS_SCALE_OFFSET", details, values
    channels["scale"] = scales.max(1) / SCALE_STEPS
    steps = (scales / channels["scale"][:, None]).round().astype(np.uint8)
    if not np.array_equal(steps * channels["scale"][:, None], scales):
        raise RuntimeError("These block scales are not whole multiples of their row's scale.")
    steps = steps.repeat(values.shape[0] // steps.shape[1] // _STORED_BLOCK, 1)
    storage = qnn.Qnn_BlockwiseExpansionBlockScaleStorageType_t.QNN_BLOCKWISE_EXPANSION_BITWIDTH_SCALE_STORAGE_8
    details = {"axis": 3, "block_scale_offset": channels, "block_scales": steps.flatten()}
    details |= {"num_blocks_per_axis": steps.shape[1], "block_scale_bitwidth": 4, "block_storage_type": storage}
    return "BLOCKWISE_EXPANSION", details, values
