"""A tokenizer as llama.cpp's settings. It has a few tokenizers built in, so the work is to find the one that fits."""

import json
import re
from typing import Any

from gguf import TokenType
from tokenizers import Regex, pre_tokenizers

from workbench.base.errors import UserError
from workbench.model.checkpoint import Checkpoint
from workbench.targets.gguf.families import Keys
from workbench.targets.text_check import SAMPLES

_ENDINGS = "'s|'t|'re|'ve|'m|'ll|'d"
_GPT2 = rf"{_ENDINGS}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|\s+(?!\S)|\s+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"


def _by_word(digits: str, letters: str = r"\p{L}") -> str:
    return rf"(?i:{_ENDINGS})|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


# By llama.cpp's name for it: how a byte-level tokenizer splits text, and whether a known word skips the merges.
_SPLITTERS = {
    "gpt-2": ([_GPT2], False),
    "smollm": ([r"\p{N}", _GPT2], False),
    "llama-bpe": ([_by_word(r"\p{N}{1,3}")], True),
    "dbrx": ([_by_word(r"\p{N}{1,3}")], False),
    "qwen2": ([_by_word(r"\p{N}")], False),
    "qwen35": ([_by_word(r"\p{N}", r"\p{L}\p{M}")], False),
    "tekken": ([_by_case(r"\p{N}")], True),
    "gpt-4o": ([_by_case(r"\p{N}{1,3}", f"(?i:{_ENDINGS})?")], False),
}
_PROBE = " ".join([*SAMPLES, "camelCase HTTPServer don'T 12345678 a/\n/b  \n\n  7"])
_SPACE = "▁"
_SHOWN = re.compile(r'<\|?(channel|tool_call|tool_response|")\|?>')  # Gemma 4's, which llama.cpp's chat parser reads


def vocabulary_keys(checkpoint: Checkpoint) -> Keys:
    source = checkpoint.tokenizer
    try:
        if not hasattr(source, "backend_tokenizer"):
            raise UserError("transformers has no tokenizer.json for it")
        keys = _keys(source, checkpoint.architecture.vocabulary)
    except UserError as error:
        raise UserError(
            f"llama.cpp would misread the tokenizer of {checkpoint.name}: {error}. Use another target."
        ) from None
    plain = source.encode("a", add_special_tokens=False)
    whole, special = source.encode("a"), checkpoint.special_tokens
    keys |= {"add_bos_token": whole[0] != plain[0], "add_eos_token": whole[-1] != plain[-1]}
    ends = dict.fromkeys(each for each in [source.eos_token_id, *special["eos_ids"]] if each is not None)
    start = whole[0] if keys["add_bos_token"] else source.bos_token_id
    ids = {"bos": special["bos_id"] if start is None else start, "unknown": source.unk_token_id}
    ids |= {"padding": source.pad_token_id} | dict(zip(("eos", "eot", "eom"), ends, strict=False))
    keys |= {f"{role}_token_id": each for role, each in ids.items() if each is not None}
    name = checkpoint.label.rpartition("/")[2]
    return {f"tokenizer.ggml.{key}": each for key, each in keys.items()} | {"general.name": _safe_name(name, source)}


def _safe_name(name: str, source: Any) -> str:
    """To llama.cpp, "phi3" in a model's name means that its added tokens take in the spaces after them."""
    added = source.added_tokens_decoder.values()
    is_phi = {"</s>", "<s>", "<unk>", "<|endoftext|>"} <= {each.content for each in added}
    plain = re.sub("(?i)(phi)-?3", r"\1 3", name)
    return f"{plain} (phi3)" if is_phi and any(each.rstrip for each in added) else plain


def _keys(source: Any, size: int) -> Keys:
    backend = source.backend_tokenizer
    spec = json.loads(backend.to_str())
    model = spec["model"]
    if model["type"] != "BPE" or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise UserError(f"it is of the kind {model['type']}, and not a plain BPE")
    if backend.normalizer and not backend.normalizer.normalize_str("Aé½ﬁ\t").endswith("Aé½ﬁ\t"):
        raise UserError("its normalizer changes the text")
    tokens, kinds = [f"[PAD{each}]" for each in range(size)], [TokenType.UNUSED] * size
    for token, number in model["vocab"].items():
        if number < size:
            is_byte = model["byte_fallback"] and re.fullmatch("<0x[0-9A-F]{2}>", token)
            tokens[number], kinds[number] = token, TokenType.BYTE if is_byte else TokenType.NORMAL
    merges = [each.split(" ") if isinstance(each, str) else each for each in model["merges"]]
    keys = _of_pieces(source, tokens, merges) if model["byte_fallback"] else _of_bytes(backend, model)
    for added in (each for each in spec["added_tokens"] if each["id"] < size):
        if set(added["content"]) != {_SPACE}:  # which merges make too
            is_hidden = added["special"] and not _SHOWN.fullmatch(added["content"])
            tokens[added["id"]] = added["content"]
            kinds[added["id"]] = TokenType.CONTROL if is_hidden else TokenType.USER_DEFINED
    keys |= {} if "scores" in keys else {"merges": [" ".join(pair) for pair in merges], "clean_spaces": False}
    return keys | {"tokens": tokens, "token_type": [*map(int, kinds)]}


def _of_bytes(backend: Any, model: dict[str, Any]) -> Keys:
    def pieces(splitter: Any) -> list[str]:
        return [piece for piece, _ in splitter.pre_tokenize_str(_PROBE)] if splitter else []

    def emulated(patterns: list[str]) -> Any:
        splits = (pre_tokenizers.Split(Regex(each), "isolated") for each in patterns)
        return pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])

    wanted = pieces(backend.pre_tokenizer)
    fitting = [name for name, (patterns, _) in _SPLITTERS.items() if pieces(emulated(patterns)) == wanted]
    if not fitting:
        raise UserError(f"its pre-tokenizer splits text as none of {', '.join(_SPLITTERS)} does")
    return {"model": "gpt2", "pre": max(fitting, key=lambda name: _SPLITTERS[name][1] == model["ignore_merges"])}


def _of_pieces(source: Any, tokens: list[str], merges: list[list[str]]) -> Keys:
    """SentencePiece's kind. Where it puts a space before a text decides which of llama.cpp's tokenizers fits."""

    def has_space(text: str) -> bool:
        return any(_SPACE in piece for piece in source.tokenize(text))

    if has_space("a") and not has_space(f"{source.eos_token}a"):
        return {"model": "gpt2", "pre": "domyn-small", "metaspace.prepend_scheme": "first"}
    ranks = {"".join(pair): rank for rank, pair in reversed([*enumerate(merges)])}
    scores = [-float(ranks.get(token, len(merges))) for token in tokens]
    return {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": has_space("a")}
