"""Qualcomm AI Engine Direct, on the HTP: its chips, its libraries, what it can run, and how a model is sharded."""

import os
import platform
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from workbench.base.errors import UserError, unknown
from workbench.base.keys import digest
from workbench.base.store import Store
from workbench.formats import Int, Static, spell_format
from workbench.model.architecture import EMBEDDING, HEAD, Architecture
from workbench.recipes.plan import Plan
from workbench.targets.executorch import ExecuTorch
from workbench.targets.readme import Call, Example
from workbench.targets.target import Lengths, is_symmetric

_BY_HTP = {
    68: "SA8295 SA8540 SM8350 QCM6490",
    69: "SM8450 SM8475 SXR2230P",
    73: "SC8380XP SM7675 SM8550 SM8635 SA8255 SSG2115P SSG2125P SXR1230P QCS9100",
    75: "SM8650",
    79: "SM8750 SXR2330P",
    81: "SA8797 SC8480XP SM8850 SM8845 SAR2230P SW6100",
}
HTP_VERSIONS = {soc: version for version, socs in _BY_HTP.items() for soc in socs.split()}
HOST_LIBRARIES = "lib/x86_64-linux-clang"
_BLOCKS = (32, 64, 128)
_SHARD_MB = 256  # lowering holds many copies of a shard, and an HTP session maps only so much at once


def find_libraries() -> Path | None:
    """The folder with the x86 HTP library: in the user's own SDK, or else in the `qnn` extra."""
    if root := os.environ.get("QNN_SDK_ROOT"):
        return Path(root, HOST_LIBRARIES)
    package = find_spec("onnxruntime_qnn")
    return Path(package.origin).parent if package and package.origin else None


@dataclass(frozen=True)
class QNN(ExecuTorch):
    name, title, delegate = "qnn", "Qualcomm's HTP", "QnnBackend"
    writer, float_bytes = "executorch.qnn.write", 2
    why_not_timed = "The emulator's speed says nothing about a chip's. Profile on a phone, or read a runner's log."
    soc: str = "SM8650"
    shards: int | None = None
    share_weights: bool = False  # between prefill and decode

    def __post_init__(self) -> None:
        object.__setattr__(self, "soc", str(self.soc).upper())
        if self.soc not in HTP_VERSIONS:
            raise unknown("chip", self.soc, HTP_VERSIONS)

    def missing(self) -> str | None:
        if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
            return "Qualcomm's compiler and emulator run on x86-64 Linux only."
        if not (folder := find_libraries()):
            return "Qualcomm's libraries are missing. Run: pip install 'quant-workbench[qnn]', or set QNN_SDK_ROOT."
        if not (folder / "libQnnHtp.so").exists():
            return f"There is no libQnnHtp.so in {folder}. Point QNN_SDK_ROOT at Qualcomm's SDK, or unset it."
        return super().missing()

    def environment(self, store: Store) -> dict[str, str]:
        """ExecuTorch wants an SDK's layout, and would download one if QNN_SDK_ROOT were not set."""
        libraries = str(find_libraries())

        def link(root: Path) -> None:
            (root / "lib").mkdir()
            (root / HOST_LIBRARIES).symlink_to(libraries)

        root = os.environ.get("QNN_SDK_ROOT") or str(store.folder("qualcomm", digest(libraries), link))
        search = os.pathsep.join(filter(None, [libraries, os.environ.get("LD_LIBRARY_PATH")]))
        return {"QNN_SDK_ROOT": root, "LD_LIBRARY_PATH": search}

    def toolchain(self) -> str:
        stat = Path(str(find_libraries()), "libQnnHtp.so").stat()
        return digest(stat.st_size, stat.st_mtime_ns)

    def lengths(self, architecture: Architecture, context: int | None, prefill: int | None) -> Lengths:
        """A prefill length of 1 is the runner's kv mode, and any other its hybrid mode."""
        context = Lengths.choose(architecture.max_context, context, None).context
        # The runner does not apply a sliding window inside a chunk.
        most = min(context // 2, *(kind.window or context for kind in architecture.llama.attention_kinds))
        prefill = min(128, context // 4, most) if prefill is None else prefill
        if not 1 <= prefill <= most:
            raise UserError(f"A prefill length of {prefill} does not fit. Choose from 1 (kv mode) to {most}.")
        return Lengths(context, prefill)

    def limit_note(self, lengths: Lengths) -> str:
        return f"Give qnn_llama_runner a --seq_len of at most {lengths.context}, which counts the prompt too."

    def app_notes(self, manifest: dict[str, Any]) -> list[str]:
        needs = (
            f"It was compiled with Qualcomm's SDK {manifest['qnn_version']}, and older libraries do not load it. "
            "Build the runner with this SDK or a later one, and ship its libraries."
        )
        return [needs, *super().app_notes(manifest)]

    def calls(self, manifest: dict[str, Any], example: Example) -> list[Call]:
        code = 'import workbench as wb\n\nprint(wb.Export(".").on(wb.Phone("runners/")).generate({!r}))'
        checked = "This runs Qualcomm's qnn_llama_runner, from the folder runners/. It has never run on a real phone."
        return [Call("An Android phone, over adb", code.format(example.question), checked)]

    def format_refusal(self, plan: Plan) -> str | None:
        version, blocks = HTP_VERSIONS[self.soc], len(plan.architecture.blocks)
        if self.shards is not None and not 1 <= self.shards <= blocks:
            return f"{self.shards} shards do not fit {blocks} blocks. Choose from 1 to {blocks}."
        if len({kind.window for kind in plan.architecture.llama.attention_kinds} - {None}) > 1:
            return "Qualcomm's runner has one sliding window, and this model has several."
        if not plan.static:
            if plan.is_quantized or plan.adapters:
                return "Qualcomm's HTP needs static activations. Use 16a4w-block64 or 16a8w, or float for fp16."
            return f"{self.soc} has no fp16. Use 16a8w with kv_cache=Static(8)." if version < 69 else None
        if (plan.recipe.kv_cache or plan.static) == Static(16) and version < 73:
            return f"{self.soc} cannot multiply two 16-bit tensors. Use kv_cache=Static(8)."
        for layer, (weights, _) in plan.schemes.items():
            if layer == EMBEDDING:
                continue
            if isinstance(weights, Int) and weights.two_level and weights.bits == 4 and weights.group in _BLOCKS:
                if version < 69 or (plan.static.bits < 16 and layer != HEAD):
                    return "Block scales need Static(16) activations, and a chip from SM8450 on."
            elif not (is_symmetric(weights, 4, 8) and weights and not weights.group):
                return (
                    f"Qualcomm's HTP cannot store {layer} in {spell_format(weights)}. Use int8 or int4 per channel, "
                    "or int4-block64 (Int(4, group=64, two_level=True)) with blocks of 32, 64 or 128."
                )
        return None

    def weights_mb(self, plan: Plan, parts: list[str] | None = None) -> float:
        shapes = (plan.architecture.matrices(part) for part in parts or plan.architecture.parts)
        return sum(self.layer_mb(plan, layer) for layers in shapes for layer in layers)

    def multiplies(self, plan: Plan, parts: list[str] | None = None) -> int:
        """For each token, in the linear layers."""
        shapes = (plan.architecture.matrices(part) for part in parts or plan.architecture.parts if part != EMBEDDING)
        return sum(rows * columns for each in shapes for rows, columns in each.values())

    def split(self, plan: Plan) -> list[list[str]]:
        """The parts of each shard: runs of blocks, with the embedding in the first and the head in the last."""
        blocks = list(plan.architecture.blocks)
        count = self.shards or min(len(blocks), int(self.weights_mb(plan, blocks) // _SHARD_MB) + 1)
        shards = [blocks[len(blocks) * index // count : len(blocks) * (index + 1) // count] for index in range(count)]
        shards[0].insert(0, EMBEDDING)
        shards[-1].append(HEAD)
        return shards
