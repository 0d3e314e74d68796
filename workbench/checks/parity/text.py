"""The end of the device stage: does an app get the right text from the shipped files?"""

from contextlib import suppress

from workbench.base.errors import NativeError, UserError
from workbench.base.keys import digest, version_of
from workbench.base.values import Row
from workbench.measure.requests import Query
from workbench.quantize.model import Quantized
from workbench.runtimes.launch import Runtime
from workbench.targets.exporting import tokenizer_check_key

_PROMPTS = {"Tell me a short story.": True, "Grün, 你好": False, "Hi": False}  # and whether each is a chat
_NEW_TOKENS = 24


def check_text(model: Quantized, runtime: Runtime, can_run: bool) -> Row:
    """The "tokenizer_fault", if there is one. Otherwise the "prompt" and its "text", or else the "runner_fault"."""
    folder, target, found = runtime.folder, runtime.target, dict.fromkeys(["prompt", "text", "runner_fault"])
    source, store, key = model.checkpoint, model.store, tokenizer_check_key(model, target, folder)

    def read() -> str | None:
        return target.tokenizer_fault(source.tokenizer, folder)

    def write() -> Row:
        queries = {}
        for prompt, is_chat in _PROMPTS.items():
            with suppress(UserError):  # a template may need a system turn, or tools
                queries[prompt] = Query.of(source.tokenizer, prompt, is_chat)
        fitting = {prompt: query for prompt, query in queries.items() if len(query.tokens) < runtime.context}
        asked = [(query, min(_NEW_TOKENS, runtime.context - len(query.tokens))) for query in fitting.values()]
        written = runtime.try_writing(asked)
        return written and written | {"prompt": next(iter(fitting))}

    if missing := sorted(set(source.special_tokens["eos_ids"]) - set(target.end_tokens(folder))):
        return found | {"tokenizer_fault": f"The export does not stop on the source's end token {missing[0]}."}
    if (fault := store.json("tokenizer checks", key, read)) or not can_run:
        return found | {"tokenizer_fault": fault}
    try:
        written = store.json("generations", digest(key, runtime.key, version_of(".checks.parity.text")), write)
    except NativeError as error:
        written = {"runner_fault": f"The stock runner fails on it. {error}"}
    return found | written | {"tokenizer_fault": None}
