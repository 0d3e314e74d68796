"""The view of a first shard's trial."""

from workbench.base.progress import spell_seconds
from workbench.display.blocks import Block, Lead, Note, Table
from workbench.display.views import Rows


class Trial(Rows):
    def blocks(self) -> list[Block]:
        (row,) = self.rows
        lead = (
            f"On the emulator, the first shard's output differs from convert's by {row['median_error']:.2%} "
            f"for the median token, and by {row['worst_error']:.2%} for the worst."
        )
        first, whole = f"First shard ({row['blocks']} blocks), measured", f"All {row['shards']} shards, estimated"
        costs = {
            "Lowering": (spell_seconds(row["lowering_s"]), spell_seconds(row["whole_lowering_s"])),
            "Its peak memory": (f"{row['peak_mb'] / 1000:.1f} GB", "about the same for each shard"),
            "File": (f"{row['mb']:,.0f} MB", f"{row['whole_mb']:,.0f} MB"),
            "Emulator": (
                f"{spell_seconds(row['emulator_s'])} for {row['tokens']} tokens",
                f"{spell_seconds(row['whole_parity_s'])} for a parity check",
            ),
        }
        note = (
            f"{row['recipe']} for {row['soc']}, with a context of {row['context']} and a prefill length of "
            f"{row['prefill']}, through prefill and decode. Estimates grow with the weights. A full export reuses "
            "this shard."
        )
        return [Lead(lead), Table([{"Cost": k, first: a, whole: b} for k, (a, b) in costs.items()], left=3), Note(note)]
