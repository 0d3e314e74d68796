"""The view of what recipes will take."""

from workbench.base.progress import spell_seconds
from workbench.display.blocks import Block, Note, Table
from workbench.display.views import Rows


class Estimate(Rows):
    def blocks(self) -> list[Block]:
        table = [
            {"Recipe": row["recipe"], "Memory, GB": f"{row['memory_gb']:.1f}", "Disk, GB": f"{row['disk_gb']:.1f}"}
            | {"Time": spell_seconds(row["seconds"])}
            for row in self.rows
        ]
        note = "To round and score from an empty store. Training, backward passes and export are not counted."
        return [Table(table), Note(note)]
