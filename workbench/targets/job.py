"""What every backend's `write_program` is given."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from workbench.base.store import Store
from workbench.stages.quantized import PreparedLayers
from workbench.targets.target import Lengths

Metadata = dict[str, Sequence[float]]


@dataclass
class Job:
    """`key` stands for the whole export."""

    layers: PreparedLayers
    lengths: Lengths
    special_tokens: dict[str, Any]
    store: Store
    key: str

    def metadata(self) -> Metadata:
        """The constant methods that ExecuTorch's runners read."""
        architecture, start = self.layers.architecture, self.special_tokens["bos_id"]
        metadata: Metadata = {
            "get_max_seq_len": [self.lengths.longest_prompt],
            "get_max_context_len": [self.lengths.context],
            "get_vocab_size": [architecture.vocabulary],
            "get_n_layers": [len(architecture.blocks)],
            "get_eos_ids": self.special_tokens["eos_ids"],
            "get_bos_id": [] if start is None else [start],
            "enable_dynamic_shape": [self.lengths.prefill > 1],
            "use_kv_cache": [True],
            "use_sdpa_with_kv_cache": [True],
        }
        return {name: values for name, values in metadata.items() if values}
