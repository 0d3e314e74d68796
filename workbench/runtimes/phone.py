"""An export on a phone, through ExecuTorch's own runners: text, timings and logits."""

from __future__ import annotations

import tempfile
from abc import abstractmethod
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from workbench.base.errors import NativeError, UserError
from workbench.base.files import user_path
from workbench.base.isolation import stream_warm
from workbench.base.keys import digest
from workbench.base.store import Store
from workbench.base.values import Row
from workbench.measure.requests import Query
from workbench.model.tokenizer_files import load_tokenizer
from workbench.runtimes.adb import Connection, Phone, cut_short
from workbench.runtimes.etdump import read_etdump
from workbench.runtimes.launch import Runtime
from workbench.runtimes.logs import parse_log
from workbench.targets import find_target
from workbench.targets.executorch.qnn import HTP_VERSIONS
from workbench.targets.folder import PROGRAM, TOKENIZER, WEIGHTS, lowering_version, read_manifest

SINGLE_STEP = "single_step.pte"
_FILLER = "The river ran past the old mill, and the miller counted his sacks of flour. "


@dataclass
class OnPhone(Runtime):
    phone: Phone

    @cached_property
    def connection(self) -> Connection:
        return Connection(self.phone)

    def missing(self) -> str | None:
        return None

    def describe(self) -> dict[str, str]:
        found = self.connection.properties
        return {
            "runtime": f"ExecuTorch's runners with {self.target.title}",
            "host": f"{found['model']} {found['soc']}".strip(),
        }

    @property
    def key(self) -> str:
        files = sorted(file for file in user_path(self.phone.runners).iterdir() if file.is_file())
        return digest(super().key, self.connection.properties, [*map(self.store.file_hash, files)])

    @contextmanager
    def _holding(self, runner: str, *names: str, **others: Path) -> Iterator[None]:
        """The phone has one folder, so one process at a time puts its files there and runs them."""
        files = self.phone.files_for(runner) | {name: self.folder / name for name in names} | others
        with FileLock(self.store.root / f"phone-{digest(self.connection.properties['serial'])}.lock"):
            self.connection.sync({name: (file, self.store.file_hash(file)) for name, file in files.items()})
            yield

    @abstractmethod
    def _generate(self, query: Query, limit: int, timed: bool) -> tuple[str, str]:
        """The new text, and everything that the runner printed."""

    @property
    def _has_writer(self) -> bool:
        return True

    @abstractmethod
    def _writer(self) -> Any:
        """Holds the files that `_generate` needs."""

    def write(self, query: Query, limit: int) -> tuple[str, bool]:
        with self._writer():
            text, _ = self._generate(query, min(limit, self.context - len(query.tokens)), False)
        printed = text
        for end in self._tokenizer.convert_ids_to_tokens(self.manifest["eos_ids"]):
            text = text.partition(end)[0]  # Qualcomm's runner has end tokens of its own
        return text, text != printed  # the runners print the end token

    def try_writing(self, queries: list[tuple[Query, int]]) -> Row:
        """Its logits come by another route than its text, so the two are not compared."""
        return {"text": self.write(*queries[0])[0]} if queries and self._has_writer else {}

    @cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(self.folder)

    def measure(self, prompt_tokens: int, new_tokens: int, rounds: int) -> Generator[dict[str, Any], None, None]:
        """Each round is a run of its own, so the figures are those that the runner reports."""
        tokens = self._tokenizer.encode(_FILLER * prompt_tokens, verbose=False)[:prompt_tokens]
        prompt = Query(self._tokenizer.decode(tokens), True, tokens)  # its text has any start token, as a chat's has
        limit = min(new_tokens + 1, self.context - prompt_tokens)  # the first token comes from prefill
        with self._writer():
            for index in range(rounds + 1):
                log = self._generate(prompt, limit, True)[1]
                run = next(iter(parse_log(log)), {})
                if not all(run.get(name) for name in ("prefill_tok_s", "decode_tok_s", "first_token_ms")):
                    raise NativeError(f"The runner reported no usable timings. Its last output:\n{log[-1000:]}")
                rates = {
                    "prefill_s": prompt_tokens / run["prefill_tok_s"],
                    "decode_s": new_tokens / run["decode_tok_s"],
                }
                timings = rates | {"first_token_s": run["first_token_ms"] / 1000}
                yield timings if index else {"load_s": run["load_s"], "threads": run["threads"]}
            calls = self._trace()
        steps, chunks = run["new_tokens"], -(-run["prompt_tokens"] // self.manifest["prefill"])
        trace = {"prefill": calls[-steps - chunks : -steps], "decode": calls[-steps:]} if calls else {}
        yield {"peak_mb": run["peak_mb"], "trace": trace}

    def _trace(self) -> list[Any]:
        """Only a runner that was built with the event tracer writes one."""
        if not (dump := self.connection.take("etdump")):
            return []
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "etdump").write_bytes(dump)
            return list(read_etdump(Path(scratch, "etdump")))


class StockRunners(OnPhone):
    """llama_main writes text. executor_runner, the generic one, gives logits."""

    def describe(self) -> dict[str, str]:
        return super().describe() | {"route": "decode, in executor_runner"}

    @property
    def _weights(self) -> list[str]:
        return [WEIGHTS] if WEIGHTS in self.manifest["files"] else []

    @property
    def _has_writer(self) -> bool:
        return (user_path(self.phone.runners) / "llama_main").exists()

    def _writer(self) -> Any:
        return self._holding("llama_main", PROGRAM, TOKENIZER, *self._weights)

    def _generate(self, query: Query, limit: int, timed: bool) -> tuple[str, str]:
        prompt, starts = query.text, str(int(not query.is_chat))
        self.connection.write("prompt.txt", prompt.encode())
        flags = {"model_path": PROGRAM, "data_paths": "".join(self._weights), "tokenizer_path": TOKENIZER}
        flags |= {"prompt_file": "prompt.txt", "temperature": "0", "max_new_tokens": str(limit), "num_bos": starts}
        flags |= {"ignore_eos": str(timed).lower(), "warmup": str(timed).lower()}
        printed, log = self.connection.execute(
            "llama_main", flags | {"etdump_path": "etdump" if timed else "/dev/null"}
        )
        text, marker, report = printed.decode(errors="replace").partition(prompt)[2].rpartition("PyTorchObserver")
        if not marker:
            raise NativeError(f"llama_main printed no report. Its last output:\n{log[-1000:]}")
        return text.rstrip("\n"), f"{log}\n{marker}{report}"

    def run(self, function: str, *arguments: Any) -> Generator[Any, None, None]:
        from workbench.runtimes import feeding
        from workbench.runtimes.remote import SteppedProgram

        def write(folder: Path) -> None:
            list(
                stream_warm(
                    "workbench.targets.executorch.programs:write_single_step", self.folder / PROGRAM, folder / PROGRAM
                )
            )

        self.phone.files_for("executor_runner")
        key = digest(self.store.file_hash(self.folder / PROGRAM), lowering_version())
        stepped = self.store.folder("single steps", key, write) / PROGRAM
        with (
            self._holding("executor_runner", *self._weights, **{SINGLE_STEP: stepped}),
            self.connection.converse(SteppedProgram.script(SINGLE_STEP, "".join(self._weights))) as conversation,
        ):
            yield from getattr(feeding, function)(lambda: SteppedProgram(self.folder, conversation), *arguments)


class QualcommRunner(OnPhone):
    def describe(self) -> dict[str, str]:
        return super().describe() | {"route": "decode, in qnn_llama_runner"}

    @property
    def context(self) -> int:
        return super().context - 1  # the runner keeps a place for the token that it samples

    def missing(self) -> str | None:
        built_for, found = self.manifest["options"]["soc"], self.connection.properties["soc"]
        if found in HTP_VERSIONS and found != built_for:
            return f"This program is for {built_for}, and the phone has {found}. Export it with soc={found!r}."
        return None

    def _writer(self) -> Any:
        return self._holding("qnn_llama_runner", PROGRAM, TOKENIZER)

    def _execute(self, tokens: list[int], **flags: object) -> str:
        # Given tokens, the runner takes two things from a model's name: a second mask, and one more token to stop at.
        ends = self._tokenizer.convert_ids_to_tokens(self.manifest["eos_ids"])
        name = next(
            (name for end, name in (("<|eot_id|>", "llama3"), ("<|im_end|>", "qwen3")) if end in ends), "llama2"
        )
        flags["decoder_model_version"] = "gemma3" if "window_mask" in self.manifest["inputs"] else name
        self.connection.write("prompt.raw", np.array(tokens, "<u8").tobytes())
        files = {"model_path": PROGRAM, "tokenizer_path": TOKENIZER, "tokenized_prompt": "prompt.raw"}
        printed, log = self.connection.execute(
            "qnn_llama_runner", files | {"output_path": "text", "temperature": 0} | flags
        )
        log += f"\n{printed.decode(errors='replace')}"
        if "PyTorchObserver" not in log:  # it exits with 0 whatever went wrong
            raise NativeError(f"qnn_llama_runner printed no report. Its last output:\n{log[-1000:]}")
        return log

    def _generate(self, query: Query, limit: int, timed: bool) -> tuple[str, str]:
        tokens = query.tokens
        is_hybrid = 1 < self.manifest["prefill"] <= self.manifest["context"] - len(tokens)
        log = self._execute(tokens, seq_len=len(tokens) + limit, eval_mode=int(is_hybrid))
        _, echo, text = self.connection.take("text").decode(errors="replace").partition("prompt.raw")
        if not echo:
            raise cut_short("its text")
        return text, log

    def _trace(self) -> list[Any]:
        return []  # this runner writes none

    def _dump(self, tokens: list[int]) -> bytes:
        self._execute(tokens, seq_len=len(tokens) + 1, eval_mode=0, dump_logits_path="logits")
        return self.connection.take("logits")

    def run(self, function: str, *arguments: Any) -> Generator[Any, None, None]:
        from workbench.runtimes import feeding
        from workbench.runtimes.remote import DumpedProgram

        with self._writer():
            yield from getattr(feeding, function)(lambda: DumpedProgram(self.folder, self._dump), *arguments)


def connect(runners: Path, serial: str | None, host: str | None, targets: Iterable[str]) -> Phone:
    """A phone that answers, found before anything is computed for it."""
    for target in targets:
        _check_android(find_target(target).name)
    Connection(phone := Phone(runners, serial, host)).shell("true")
    return phone


def _check_android(target: str) -> None:
    if target not in ("xnnpack", "vulkan", "qnn"):
        raise UserError(f"An Android phone cannot run {target} programs. Use xnnpack, vulkan or qnn.")


def on_phone(folder: Path, store: Store, phone: Phone) -> OnPhone:
    _check_android(target := read_manifest(folder)["target"])
    return (QualcommRunner if target == "qnn" else StockRunners)(folder, store, phone)
