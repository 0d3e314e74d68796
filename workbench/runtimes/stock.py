"""ExecuTorch's own LLM runner on this machine: text in, text out. Runs in a child process."""

import codecs
from collections.abc import Iterator
from pathlib import Path

from workbench.measure.requests import Prompt, Query
from workbench.runtimes.feeding import generate
from workbench.runtimes.host import HostProgram
from workbench.targets.executorch.kernels import start_runtime
from workbench.targets.folder import PROGRAM, TOKENIZER, read_manifest, weights_file

Pieces = list[bytes]  # the text of each token, which can be a part of a character


def write(folder: Path, queries: list[tuple[Query, int]]) -> Iterator[Pieces]:
    """What the runner writes after each query, up to its limit, and without the end token."""
    start_runtime()
    from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner

    ends, weights = _pieces(folder, read_manifest(folder)["eos_ids"]), weights_file(folder)
    runner = TextLLMRunner(str(folder / PROGRAM), str(folder / TOKENIZER), weights and str(weights))
    for query, limit in queries:
        written: list[str] = []
        config = GenerationConfig(echo=False, max_new_tokens=limit, temperature=0.0, num_bos=int(not query.is_chat))
        runner.reset()
        runner.generate(query.text, config, written.append)
        pieces = [each.encode(errors="surrogateescape") for each in written]
        # It writes the end token, and goes on if that is the very first.
        yield [] if pieces[0] in ends else pieces[:-1] if pieces[-1] in ends else pieces


def write_both_ways(folder: Path, queries: list[tuple[Query, int]]) -> Iterator[tuple[Pieces, Pieces]]:
    """From the runner, and from the same program when it is fed the tokens that transformers reads."""
    in_the_runner = list(write(folder, queries))
    program = HostProgram(folder)
    for pieces, (query, limit) in zip(in_the_runner, queries, strict=True):
        fed = generate(lambda: program, [Prompt(query.tokens, limit, program.manifest["eos_ids"])])
        yield pieces, _pieces(folder, [token for _, token in fed])


def _pieces(folder: Path, tokens: list[int]) -> Pieces:
    from pytorch_tokenizers import CppHFTokenizer

    # The bindings decode each token as UTF-8 by itself, and would raise an error on a part of a character.
    codecs.register_error("strict", codecs.lookup_error("surrogateescape"))
    tokenizer = CppHFTokenizer()
    tokenizer.load(str(folder / TOKENIZER))
    return [tokenizer.decode(token).encode(errors="surrogateescape") for token in tokens]
