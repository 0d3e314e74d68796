"""The view of what recipes will take."""

from dataclasses import dataclass

from workbench.display.blocks import Block, Note, Table
from workbench.display.views import Rows
from workbench.progress import spell_seconds


@dataclass(repr=False)
class Estimate(Rows):
    def blocks(self) -> list[Block]:
        table = [
            {"Recipe": row["recipe"], "Memory, GB": f"{row['memory_gb']:.1f}", "Disk, GB": f"{row['disk_gb']:.1f}"}
            | {"Time": spell_seconds(row["seconds"])}
            for row in self.rows
        ]
        note = "To round and score from an empty store. Training, backward passes and export are not counted."
        return [Table(table), Note(note)]
