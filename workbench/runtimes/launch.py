"""Where an export runs: what every runtime offers, and the one on this machine."""

from __future__ import annotations

import gc
import platform
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from copy import copy
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from workbench.base.errors import UserError
from workbench.base.isolation import Stream, one_process, stream
from workbench.base.keys import digest, version_of
from workbench.base.progress import say_in_a_log, spell_seconds, track
from workbench.base.store import Store
from workbench.base.values import Row
from workbench.formats import Scheme, parse_format
from workbench.measure.requests import Prompt, Query
from workbench.model.tokenizer_files import load_tokenizer
from workbench.targets import find_target
from workbench.targets.folder import files_key, read_manifest
from workbench.targets.target import Target

# Attention calls torch's BLAS from the runtime's own threads. If that starts threads too, prefill slows down.
HOST_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
DECODED_AT_THE_END = 2  # tokens at the end of each window
_EMULATOR_SECONDS = 70, 2.2  # for a call and for each of its tokens, per 10^9 weights, on a 2024 server core


@cache
def default_device() -> str:
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


@cache
def describe_host(device: str = "cpu") -> str:
    if device != "cpu":
        import torch

        return torch.cuda.get_device_name(device)
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    processor = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), "")
    return f"{processor or platform.processor()} ({platform.system()} {platform.machine()})".strip()


@dataclass
class Runtime(ABC):
    """An export, and the place that runs it."""

    folder: Path
    store: Store

    @property
    def manifest(self) -> dict[str, Any]:
        """Read each time, since a later export can replace the folder's files."""
        return read_manifest(self.folder)

    @property
    def target(self) -> Target:
        manifest = self.manifest
        return find_target(manifest["target"]).with_options(**manifest.get("options", {}))

    @property
    def context(self) -> int:
        return self.manifest["context"]

    @property
    def usual_tokens(self) -> int | None:
        """How many tokens a parity check scores here, if not all of the text."""
        return None

    @property
    def key(self) -> str:
        """Stands for its results. Asking for it is the check that it can run."""
        if missing := self.missing():
            raise UserError(missing)
        place = self.describe(), self.manifest["eos_ids"]
        return digest(files_key(self.folder, self.store), place, version_of(".runtimes", ".measure"))

    @abstractmethod
    def missing(self) -> str | None:
        """Why it cannot run, if that is so."""

    @abstractmethod
    def describe(self) -> dict[str, str]:
        """The "runtime", the "host", and the "route" by which logits are obtained."""

    @abstractmethod
    def run(self, function: str, *arguments: Any) -> Generator[Any, None, None]:
        """Run a generator of `feeding` on the program."""

    @abstractmethod
    def measure(self, prompt_tokens: int, new_tokens: int, rounds: int) -> Generator[dict[str, Any], None, None]:
        """Yields the load time, each round's times, and then memory and a trace."""

    @contextmanager
    def started(self) -> Iterator[Runtime]:
        """The same, made ready for several calls in a row."""
        yield self

    def expected_time(self, prefills: Sequence[int], decoded: int) -> str:
        """For a progress bar, where the wait is long: of prompts of these lengths, and so many decode steps."""
        return ""

    def generate(self, prompts: list[Prompt], description: str) -> list[list[int]]:
        written: list[list[int]] = [[] for _ in prompts]
        total = sum(prompt.limit for prompt in prompts)
        description += self.expected_time([len(prompt.tokens) for prompt in prompts], total)
        with closing(self.run("generate", prompts)) as tokens:
            for index, token in track(tokens, description, "token", total):
                written[index].append(token)
        return written

    @contextmanager
    def writer(self) -> Iterator[Callable[[Prompt], Generator[int, None, None]]]:
        """Gives a prompt's new tokens as they come."""
        yield lambda prompt: self.run("converse", prompt, False)

    def write(self, query: Query, limit: int) -> tuple[str, bool]:
        """Greedy text of up to `limit` tokens, or until the context is full, and whether it came to an end token."""
        (new,) = self.generate([Prompt(query.tokens, limit, self.manifest["eos_ids"])], "Generating")
        has_ended = len(new) < min(limit, self.context + 1 - len(query.tokens))
        return str(load_tokenizer(self.folder).decode(new, skip_special_tokens=True)), has_ended

    def try_writing(self, queries: list[tuple[Query, int]]) -> Row:
        """The "text" that an app's own runner writes after the first query, and any "runner_fault", if one is here."""
        return {}


@cache
def _registered_backends() -> list[str]:
    with closing(stream("workbench.runtimes.host:backends")) as names:
        return list(names)


def cannot_run(target: Target) -> str | None:
    """Why this machine cannot run the target's programs, if that is so."""
    if (
        (missing := target.missing() or target.why_not_run())
        or not target.runs_on
        or target.delegate in _registered_backends()
    ):
        return missing
    return f"The ExecuTorch on this machine has no {target.title} runtime. {target.runs_on}"


def release_gpu() -> None:
    """Before another process needs the memory that torch keeps for reuse."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


def cannot_time(target: Target) -> str | None:
    return target.why_not_timed or cannot_run(target)


class Host(Runtime):
    """ExecuTorch's runtime, in a child process."""

    program = "host:HostProgram"  # a class in this package

    def missing(self) -> str | None:
        return cannot_run(self.target)

    def describe(self) -> dict[str, str]:
        route = "prefill and decode" if self.manifest["prefill"] > 1 else "decode"
        return {"runtime": self._title(), "host": describe_host(), "route": route}

    def _title(self) -> str:
        return f"ExecuTorch {metadata.version('executorch')} with {self.target.title}"

    def _environment(self) -> dict[str, str]:
        return HOST_ENVIRONMENT | self.target.environment(self.store)

    def _stream(self, function: str, *arguments: Any) -> Generator[Any, None, None]:
        return stream(f"workbench.runtimes.{function}", *arguments, environment=self._environment())

    def run(self, function: str, *arguments: Any) -> Generator[Any, None, None]:
        return self._stream(f"feeding:{function}", _Opener(self.program, self.folder), *arguments)

    @contextmanager
    def writer(self) -> Iterator[Callable[[Prompt], Generator[int, None, None]]]:
        release_gpu()
        with one_process("workbench.runtimes.feeding", self._environment()) as call:
            opener = _Opener(self.program, self.folder)
            yield lambda prompt: call("workbench.runtimes.feeding:converse", opener, prompt, True)

    def measure(self, prompt_tokens: int, new_tokens: int, rounds: int) -> Generator[dict[str, Any], None, None]:
        return self._stream(f"{self.program.partition(':')[0]}:measure", self.folder, prompt_tokens, new_tokens, rounds)


class StockRunner(Host):
    """The same, with text written by ExecuTorch's own LLM runner, as in an app."""

    runner, runner_title = "stock", "ExecuTorch's runner"  # its module in this package
    _shared: Stream | None = None

    @contextmanager
    def started(self) -> Iterator[Runtime]:
        ready = copy(self)
        with one_process(f"workbench.runtimes.{self.runner}", self._environment()) as ready._shared:
            yield ready

    def _stream(self, function: str, *arguments: Any) -> Generator[Any, None, None]:
        if self._shared:
            return self._shared(f"workbench.runtimes.{function}", *arguments)
        return super()._stream(function, *arguments)

    def write(self, query: Query, limit: int) -> tuple[str, bool]:
        # A runner that takes the program for a ring buffer lets the last token stand outside the context.
        room = self.context - len(query.tokens) + (1 < self.manifest["prefill"] < self.context)
        with closing(self._stream(f"{self.runner}:write", self.folder, [(query, min(limit, room))])) as written:
            (pieces,) = track(written, "Generating", "prompt", 1)
        return self._text(pieces), len(pieces) < min(limit, room)

    def _text(self, pieces: list[bytes]) -> str:
        """As transformers would decode them: without special tokens, or the space that opens a first word."""
        tokenizer = load_tokenizer(self.folder)
        special = {token.content.encode() for token in tokenizer.added_tokens_decoder.values() if token.special}
        text = b"".join(piece for piece in pieces if piece not in special).decode(errors="replace")
        return text.removeprefix(" ") if tokenizer.convert_tokens_to_string(["▁a"]) == "a" else text

    def try_writing(self, queries: list[tuple[Query, int]]) -> Row:
        pairs = list(self._stream(f"{self.runner}:write_both_ways", self.folder, queries))
        for (query, _), (got, want) in zip(queries, pairs, strict=True):
            if got != want:
                return {
                    "runner_fault": f"After {query.text!r}, {self.runner_title} writes {self._text(got)!r}, where "
                    f"the program's logits give {self._text(want)!r}."
                }
        return {"text": self._text(pairs[0][0])} if pairs else {}


class LlamaCpp(StockRunner):
    program, runner, runner_title = "llama_cpp:LlamaCppProgram", "llama_cpp", "llama.cpp"

    def _title(self) -> str:
        return f"llama.cpp in llama-cpp-python {metadata.version('llama-cpp-python')}"


class Emulator(Host):
    """Qualcomm's x86 emulator of the HTP. It has the chip's arithmetic, and none of its speed."""

    program = "emulator:EmulatedProgram"

    @property
    def usual_tokens(self) -> int:
        return 256

    def missing(self) -> str | None:
        if self.manifest["options"]["share_weights"]:
            return "Qualcomm's emulator cannot load shared weights. Use a phone, or export without `share_weights`."
        return super().missing()

    def _title(self) -> str:
        return f"Qualcomm's x86 HTP emulator for {self.manifest['options']['soc']}"

    @property
    def key(self) -> str:
        return digest(super().key, self.target.toolchain())

    def expected_time(self, prefills: Sequence[int], decoded: int) -> str:
        wait = f"about {spell_seconds(emulator_seconds(self.manifest, prefills, decoded))} on the emulator"
        say_in_a_log(f"The next step takes {wait}.")
        return f" ({wait})"

    def measure(self, prompt_tokens: int, new_tokens: int, rounds: int) -> Generator[dict[str, Any], None, None]:
        raise UserError(self.target.why_not_timed)


class Loader(Host):
    """A checkpoint in the library that loads it."""

    libraries: tuple[str, ...]

    @property
    def key(self) -> str:
        return digest(super().key, version_of("torch"))

    def _title(self) -> str:
        return " with ".join(f"{name} {metadata.version(name)}" for name in self.libraries)

    def _environment(self) -> dict[str, str]:
        return {}

    def measure(self, prompt_tokens: int, new_tokens: int, rounds: int) -> Generator[dict[str, Any], None, None]:
        raise UserError(self.target.why_not_timed)


class MLXLoader(Loader):
    program, libraries = "mlx_lm:MLXProgram", ("mlx-lm", "mlx")


class Transformers(Loader):
    program, libraries = "pretrained:PretrainedProgram", ("transformers", "compressed-tensors")

    def describe(self) -> dict[str, str]:
        return super().describe() | {"host": describe_host(default_device())}

    def run(self, function: str, *arguments: Any) -> Generator[Any, None, None]:
        release_gpu()
        return super().run(function, *arguments)


class WithTorchAO(Transformers):
    libraries = "transformers", "torchao"

    def missing(self) -> str | None:
        from workbench.stages.gpu import missing_kernel

        return missing_kernel(Scheme(*map(parse_format, self.manifest["scheme"])), default_device())


def emulator_seconds(manifest: dict[str, Any], prefills: Sequence[int], decoded: int) -> float:
    per_call, per_token = _EMULATOR_SECONDS
    calls = sum(-(-tokens // manifest["prefill"]) for tokens in prefills)
    return manifest["multiplies"] / 1e9 * ((calls + decoded) * per_call + calls * manifest["prefill"] * per_token)


def on_this_machine(folder: Path, store: Store) -> Host:
    manifest = read_manifest(folder)
    usual = StockRunner if "unicode_form" in manifest else Host  # only a tokenizer that was made for the runner has one
    others: dict[str, type[Host]] = {"qnn": Emulator, "gguf": LlamaCpp, "mlx-lm": MLXLoader}
    others |= {"compressed-tensors": Transformers, "torchao": WithTorchAO}
    return others.get(manifest["target"], usual)(folder, store)


@dataclass(frozen=True)
class _Opener:
    """Names the program's class, so that only the child process imports it."""

    kind: str
    folder: Path

    def __call__(self) -> Any:
        from pkgutil import resolve_name

        return resolve_name(f"workbench.runtimes.{self.kind}")(self.folder)
