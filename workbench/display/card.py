"""The model card of an exported checkpoint."""

import json

from workbench.base.values import Row
from workbench.display.views import quality_facts
from workbench.targets.checkpoints import CheckpointTarget


def model_card(row: Row, recipe: str, target: CheckpointTarget, caveat: str | None) -> str:
    """`row` has the convert stage's figures."""
    facts = {"Source": row["model"], "Recipe": recipe, "Calibrated on": row["calibration"] or "nothing"}
    facts |= {name: value for name, value in quality_facts(row).items() if name not in ("MB", "Bits/weight")}
    # Indented lines are code in Markdown, so names from users stay text.
    lines = "\n".join(f"    {name:<14} {' '.join(value.split())}" for name, value in facts.items())
    base = f"base_model: {json.dumps(row['model'])}\nbase_model_relation: quantized\n" if "/" in row["model"] else ""
    return f"""---
{base}library_name: {target.library}
tags: [{target.name}]
---

# A quantized checkpoint

{lines}

KL is from the float model, in nats per token, and top-1 is agreement with it. Ranges are 95% intervals. The figures
are of the quantized tensors in PyTorch, before they were saved. {caveat or ""}

{target.how_to_load} The source's licence applies to it.
"""
