"""An exported program, ready to profile and to talk to."""

from collections import defaultdict
from copy import copy
from pathlib import Path
from typing import Any

from workbench.api.chat import Asked, Chat, Reason, Reply, Sampling, Speaker, Stream
from workbench.base.arguments import checked
from workbench.base.errors import UserError
from workbench.base.files import user_path
from workbench.base.keys import digest, version_of
from workbench.base.store import Store
from workbench.display.blocks import Block, Facts, Lead, Note, Table, View
from workbench.display.profile import Profile
from workbench.model.tokenizer_files import load_tokenizer, tokenizer_key
from workbench.runtimes.adb import Phone
from workbench.runtimes.launch import Runtime, on_this_machine
from workbench.runtimes.phone import on_phone
from workbench.runtimes.profile import profile
from workbench.targets.folder import PROGRAM, check_whole, model_files, read_manifest
from workbench.targets.readme import README


@checked
class Export(View):
    """A folder that `Result.export` wrote. It opens without its study or its source model."""

    def __init__(self, folder: str | Path, *, store: str | Path | None = None) -> None:
        self.folder, self._store = user_path(folder).resolve(), Store(store)
        self._phone: Phone | None = None
        check_whole(self.folder)

    def on(self, phone: Phone | None) -> "Export":
        """The same files, to be run on a phone in place of this machine."""
        moved = copy(self)
        moved._phone = phone
        return moved

    @property
    def _runtime(self) -> Runtime:
        if self._phone:
            return on_phone(self.folder, self._store, self._phone)
        if "model_files" in self.manifest:
            from workbench.runtimes.custom import CustomRuntime

            return CustomRuntime(self.folder, self._store)
        return on_this_machine(self.folder, self._store)

    @property
    def manifest(self) -> dict[str, Any]:
        """Read each time, since a later export can replace the folder's files."""
        return read_manifest(self.folder)

    @property
    def mb(self) -> float:
        """The program and its weights, without the tokenizer."""
        return sum(file.stat().st_size for file in model_files(self.folder)) / 1e6

    def _run_key(self, *parts: Any) -> str:
        return digest(self._runtime.key, parts)

    def profile(
        self, *, prompt_tokens: int | None = None, new_tokens: int | None = None, rounds: int = 5, again: bool = False
    ) -> Profile:
        """Time the program where it runs. The store keeps the figures, and `again=True` measures afresh."""
        context = self.manifest["context"]
        prompt_tokens = min(128, context // 2) if prompt_tokens is None else prompt_tokens
        new_tokens = min(64, context // 2) if new_tokens is None else new_tokens
        if min(prompt_tokens, new_tokens) < 1 or prompt_tokens + new_tokens > context or rounds < 2:
            raise UserError(
                f"Cannot profile {rounds} rounds of {prompt_tokens} + {new_tokens} tokens. "
                f"Use 2 rounds or more, and positive lengths that together fit the context of {context}."
            )
        work = (prompt_tokens, new_tokens, rounds)
        measured = self._store.json(
            "profiles", self._run_key(*work), lambda: profile(self._runtime, *work), again=again
        )
        return Profile([self.row() | measured["speed"]], measured["events"])

    @property
    def _speaker(self) -> Speaker:
        runtime, manifest = self._runtime, self.manifest
        if missing := runtime.missing():
            raise UserError(missing)
        tokenizer = load_tokenizer(self.folder)
        return Speaker(tokenizer, runtime.context, manifest["eos_ids"], runtime.writer, manifest.get("unicode_form"))

    def generate(self, prompt: Asked, *, chat: bool = True, stream: Stream = False, **sampling: Any) -> Reply:
        """Answer a text, or a list of messages, in the model's chat template if it has one and `chat` is set.

        `sampling` can have `max_tokens`, `temperature`, `top_k`, `top_p` and `seed`. `stream=True` prints the text
        as it comes, and a function is given each piece. Otherwise a greedy answer comes from the app's own runner.
        """
        options, prompt = Sampling(**sampling), prompt if isinstance(prompt, str) else list(prompt)
        if stream or options.temperature:
            return (speaker := self._speaker).generate(speaker.query(prompt, chat), options, stream)

        def compute() -> tuple[str, Reason]:
            query = (speaker := self._speaker).query(prompt, chat)
            text, has_ended = self._runtime.write(query, options.max_tokens) if options.max_tokens else ("", False)
            return text, speaker.reason(query, options, has_ended)

        code = version_of(".model", ".api.chat", "transformers", "tokenizers")
        key = self._run_key(tokenizer_key(self.folder, self._store), repr(prompt), options.max_tokens, chat, code)
        return Reply(*self._store.json("generations", key, compute))

    def chat(self, system: str | None = None, **sampling: Any) -> Chat:
        """A conversation of several turns. `sampling` is as for `generate`."""
        return Chat(self._speaker, system, Sampling(**sampling))

    def row(self) -> dict[str, Any]:
        shared = {name: self.manifest[name] for name in ("model", "target", "context", "prefill", "calibration")}
        return {"recipe": self.manifest["name"], "mb": self.mb, **shared}

    def not_delegated(self) -> list[dict[str, Any]]:
        """Each operator that runs outside the backend: its calls in one forward pass, and the reason."""
        return [
            {"operator": name.rpartition("::")[2], "calls": calls, "why": self._runtime.target.why_on_cpu(name)}
            for name, calls in self.manifest["cpu_operators"].items()
        ]

    def blocks(self) -> list[Block]:
        manifest, by_reason = self.manifest, defaultdict(list)
        for row in self.not_delegated():
            by_reason[row["why"]].append(f"{row['operator']} ({row['calls']})")
        facts = {
            "Export": f"{manifest['model']}, {manifest['name']}, for {manifest['target']}: {self.mb:.1f} MB",
            "Lengths": f"context {manifest['context']}, at most {manifest['prefill']} tokens in one call",
            "Calibration": manifest["calibration"] or "none",
            "Files": ", ".join(manifest["files"]),
        }
        notes = [Lead(str(note)) for note in manifest.get("notes", [])]
        notes += [Lead(f"The folder's {README} says how an app runs it.")] * (README in manifest["files"])
        if PROGRAM not in manifest["files"]:
            return [Facts({name: facts[name] for name in ("Export", "Calibration")}), *notes]
        if shards := manifest.get("blocks_by_shard"):
            options = manifest["options"]
            twice = manifest["prefill"] > 1 and not options["share_weights"]
            facts["Chip"] = f"{options['soc']}; blocks by shard: {', '.join(map(str, shards))}"
            facts["Chip"] += ". Prefill and decode each hold the weights; `share_weights` stores them once." * twice
        usual = Note("It is usual that some operators run outside the backend. `profile` shows what they cost.")
        table = [{"Not delegated (calls)": ", ".join(names), "Why": why} for why, names in by_reason.items()]
        return (
            [Facts(facts), *notes, Table(table, left=2), usual]
            if table
            else [Facts(facts | {"Not delegated": "nothing"}), *notes]
        )
