"""Try a Qualcomm export's first shard, before paying for all of them."""

from contextlib import closing
from typing import Any

import numpy as np

from workbench.base.errors import UserError
from workbench.base.keys import digest, version_of
from workbench.base.progress import track
from workbench.display.trial import Trial
from workbench.quantize.model import Quantized
from workbench.runtimes.launch import DECODED_AT_THE_END, Emulator, emulator_seconds
from workbench.targets.executorch.qnn import QNN
from workbench.targets.exporting import write_export
from workbench.targets.folder import PROGRAM
from workbench.targets.target import Lengths, Target


def try_first_shard(model: Quantized, target: Target, lengths: Lengths) -> Trial:
    assert isinstance(target, QNN)
    if missing := target.missing():
        raise UserError(missing)
    model.check_text()
    emulator = Emulator(write_export(model, target, lengths, True), model.store)
    plan, manifest, parts = model.plan, emulator.manifest, target.split(model.plan)[0]
    tokens = model.work.texts.evaluation.tokens[:1, : lengths.prefill + DECODED_AT_THE_END]

    def compute() -> dict[str, float]:
        import time

        import torch

        from workbench.targets.executorch.qnn.static import runnable_part

        description = (
            f"{model.name}: running the first shard{emulator.expected_time([lengths.prefill], DECODED_AT_THE_END)}"
        )
        began = time.perf_counter()
        with closing(emulator.run("stream_logits", tokens)) as chunks:
            got = np.concatenate(list(track(chunks, description, "call")))
        seconds, wanted, layers = time.perf_counter() - began, torch.from_numpy(tokens), model.layers("convert", "cpu")
        with torch.no_grad():
            for part in track(parts, f"{model.name}: running convert", "block"):
                wanted = runnable_part(layers, part)(wanted)
        errors = np.linalg.norm(got - wanted[0].numpy(), axis=1) / np.linalg.norm(wanted[0], axis=1)
        return {"median_error": float(np.median(errors)), "worst_error": float(errors.max()), "emulator_s": seconds}

    found = model.store.json("trials", digest(emulator.key, tokens.tolist(), version_of(".checks.trial")), compute)
    growth, whole = target.weights_mb(plan) / target.weights_mb(plan, parts), target.multiplies(plan)
    predicted = emulator_seconds(manifest, [lengths.prefill], DECODED_AT_THE_END)
    parity = emulator_seconds(
        manifest | {"multiplies": whole}, [emulator.usual_tokens // 2] * 2, 2 * DECODED_AT_THE_END
    )
    row: dict[str, Any] = {"recipe": model.name, "soc": target.soc, **lengths._asdict(), "tokens": tokens.size}
    row |= {"blocks": manifest["blocks_by_shard"][0], "shards": len(manifest["blocks_by_shard"]), **found}
    row |= manifest["cost"] | {"mb": (emulator.folder / PROGRAM).stat().st_size / 1e6}
    row |= {f"whole_{name}": row[name] * growth for name in ("mb", "lowering_s")}
    return Trial([row | {"whole_parity_s": parity * found["emulator_s"] / predicted}])
