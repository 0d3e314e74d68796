"""An exported program, ready to profile and to talk to."""

from pathlib import Path
from typing import Any

from workbench.display.blocks import Block, Facts, View
from workbench.display.profile import Profile
from workbench.engines import generate_on_host
from workbench.errors import UserError
from workbench.measure.requests import Prompt
from workbench.model.checkpoint import TOKENIZER_FILES, encode_prompt, load_tokenizer
from workbench.runtimes.launch import runtime_key
from workbench.runtimes.profile import profile
from workbench.store import Store, digest
from workbench.targets import find_target
from workbench.targets.folder import PROGRAM, WEIGHTS, files_key, read_manifest


class Export(View):
    """A folder that `Result.export` wrote. It opens without its study or its source model."""

    def __init__(self, folder: str | Path, *, store: str | Path | None = None) -> None:
        self.folder, self._store = Path(folder).expanduser().resolve(), Store(store)
        read_manifest(self.folder)

    @property
    def manifest(self) -> dict[str, Any]:
        """Read each time, since a later export can replace the folder's files."""
        return read_manifest(self.folder)

    @property
    def mb(self) -> float:
        """The program and its weights, without the tokenizer."""
        return sum((self.folder / name).stat().st_size for name in (PROGRAM, WEIGHTS)) / 1e6

    def _run_key(self, *parts: Any) -> str:
        if missing := find_target(self.manifest["target"]).missing():
            raise UserError(missing)
        return digest(files_key(self.folder, self._store), self.manifest["eos_ids"], runtime_key(), parts)

    def profile(
        self, *, prompt_tokens: int | None = None, new_tokens: int | None = None, rounds: int = 5, again: bool = False
    ) -> Profile:
        """Time the program on this machine. The store keeps the figures, and `again=True` measures afresh."""
        context = self.manifest["context"]
        prompt_tokens = min(128, context // 2) if prompt_tokens is None else prompt_tokens
        new_tokens = min(64, context // 2) if new_tokens is None else new_tokens
        if min(prompt_tokens, new_tokens) < 1 or prompt_tokens + new_tokens > context or rounds < 2:
            raise UserError(
                f"Cannot profile {rounds} rounds of {prompt_tokens} + {new_tokens} tokens. "
                f"Use 2 rounds or more, and positive lengths that together fit the context of {context}."
            )
        work = (prompt_tokens, new_tokens, rounds)
        measured = self._store.json("profiles", self._run_key(*work), lambda: profile(self.folder, *work), again=again)
        return Profile([self.row() | measured["speed"]], measured["events"])

    def generate(self, prompt: str, *, max_tokens: int = 128, chat: bool = True) -> str:
        """Continue a prompt greedily. It goes through the model's chat template, if there is one and `chat` is set."""

        def compute() -> str:
            tokenizer = load_tokenizer(self.folder)
            tokens = encode_prompt(tokenizer, prompt, chat)
            (new,) = generate_on_host(self.folder, [Prompt(tokens, max_tokens, self.manifest["eos_ids"])], "Generating")
            return str(tokenizer.decode(new[: max(max_tokens, 0)], skip_special_tokens=True))

        files = [self._store.file_hash(self.folder / name) for name in TOKENIZER_FILES if (self.folder / name).exists()]
        return str(self._store.json("generations", self._run_key(files, prompt, max_tokens, chat), compute))

    def row(self) -> dict[str, Any]:
        shared = {name: self.manifest[name] for name in ("model", "target", "context", "prefill", "calibration")}
        return {"recipe": self.manifest["name"], "mb": self.mb, **shared}

    def blocks(self) -> list[Block]:
        manifest = self.manifest
        operators = [f"{name.rpartition('::')[2]} ({count})" for name, count in manifest["cpu_operators"].items()]
        facts = {
            "Export": f"{manifest['model']}, {manifest['name']}, for {manifest['target']}: {self.mb:.1f} MB",
            "Lengths": f"context {manifest['context']}, prefill in chunks of {manifest['prefill']}",
            "Calibration": manifest["calibration"] or "none",
            "Files": ", ".join(manifest["files"]),
            "Not delegated": ", ".join(operators),
        }
        return [Facts(facts)]
