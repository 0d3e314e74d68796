"""The view of what a study's figures came from."""

from dataclasses import dataclass
from typing import Any

from workbench.display.blocks import Block, Facts, View


@dataclass(repr=False)
class Provenance(View):
    record: dict[str, Any]

    def blocks(self) -> list[Block]:
        def listed(facts: dict[str, Any]) -> str:
            return ", ".join(
                str(value) if name == "name" else f"{name.replace('_hash', ' hash')} {value}"
                for name, value in facts.items()
                if value is not None
            )

        record = self.record
        seeds = [
            f"{name}: {found}"
            for name, recipe in record["recipes"].items()
            if (found := listed(recipe.get("seeds", {})))
        ]
        facts = {"Model": listed(record["model"])} | {
            role.capitalize(): listed(d) for role, d in record["data"].items()
        }
        facts["Seeds"] = "; ".join(seeds) or "no step is random"
        return [Facts(facts | {"Versions": listed(record["versions"]), "Hardware": listed(record["hardware"])})]
