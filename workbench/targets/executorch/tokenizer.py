"""Rewrite a tokenizer so that the C++ one in ExecuTorch's runners reads text as transformers does.

The C++ tokenizer has no Metaspace step, and its NFC step removes accents. It drops the text between the matches of a
pattern, strips a space from every token that it writes, and fails on a token that its vocabulary lacks.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from tokenizers import Regex
from tokenizers.pre_tokenizers import Split

Step = dict[str, Any]
# Noncharacters, which Unicode sets aside for use inside a program.
_START, _OPEN, _CLOSE, _CUT, _ZERO, _ONE = map(chr, range(0xFDE0, 0xFDE6))
_SPACES = "[\t-\r \x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000]*"  # the runner's \s is only ASCII's
_LISTS = {"normalizer": "normalizers", "pre_tokenizer": "pretokenizers", "decoder": "decoders"}


def for_the_runner(backend: Any, vocabulary: int, sample: str) -> dict[str, Any]:
    """The tokenizer.json of `backend`, for a model with `vocabulary` logits. `sample` is text in many scripts."""
    spec = json.loads(backend.to_str())
    if spec["model"]["type"] != "BPE":
        return spec
    normalizers = [step for step in _steps(spec, "normalizer") if step["type"] != "NFC"]
    splitters = [*_steps(spec, "pre_tokenizer")]
    metaspace = splitters.pop(0) if splitters and splitters[0]["type"] == "Metaspace" else None
    found = _found_by_the_normalizer(spec, normalizers, metaspace, splitters)
    for token in (each for each in found if each["normalized"] and backend.normalizer):
        token["content"] = backend.normalizer.normalize_str(token["content"])
    _list_every_token(spec, vocabulary)
    spec["added_tokens"] = [token for token in spec["added_tokens"] if token not in found]

    steps = [_hide(token) for token in found if not token["normalized"]]
    steps += [each for step in normalizers for each in _in_each_part(step)]
    steps += [_hide(token) for token in found if token["normalized"]]
    steps += _metaspace(metaspace) if metaspace else []
    steps += [_replace(_hidden(token), f"{_CUT}{token['content']}{_CUT}") for token in found]
    if found or (metaspace and metaspace["split"]):
        splitters.insert(0, {"type": "Split", "pattern": {"String": _CUT}, "behavior": "Removed", "invert": False})
    spec["model"]["ignore_merges"] |= bool(found)  # as the runner always does, and so that other readers find them

    decoders = [_replace(_ZERO, ""), _replace(_ONE, "")]
    for step in _steps(spec, "decoder"):
        if step["type"] != "Strip":
            decoders.append(_replace(step["replacement"], " ") if step["type"] == "Metaspace" else step)
    splitters = [_keeping_the_rest(step, sample) for step in splitters]
    for role, each in zip(_LISTS, (steps, splitters, decoders), strict=True):
        spec[role] = {"type": "Sequence", _LISTS[role]: each} if each else None
    return spec | {"truncation": None, "padding": None}


def unicode_form(backend: Any) -> str | None:
    """The normal form that an app has to give its prompts, since the runner cannot."""
    steps = _steps({"normalizer": backend.normalizer and json.loads(backend.normalizer.__getstate__())}, "normalizer")
    return "NFC" if any(step["type"] == "NFC" for step in steps) else None


def _steps(spec: Step, role: str) -> Iterator[Step]:
    if (step := spec[role]) and step["type"] == "Sequence":
        for each in step[_LISTS[role]]:
            yield from _steps({role: each}, role)
    elif step:
        yield step


def _found_by_the_normalizer(
    spec: Step, normalizers: list[Step], metaspace: Step | None, splitters: list[Step]
) -> list[Step]:
    """The added tokens that become ordinary ones, which the normalizer finds and cuts out itself. Longest first.

    The runner normalizes the text between two added tokens with no knowledge of where it stands, and leaves added
    tokens out of its merges.
    """
    if any(step["type"] != "Split" for step in splitters):
        return []
    added, has_prefix = spec["added_tokens"], any(step["type"] == "Prepend" for step in normalizers)
    needs_context = (metaspace and metaspace["prepend_scheme"] == "first") or any(
        token["lstrip"] or token["rstrip"] or (token["normalized"] and has_prefix) for token in added
    )
    merged = {piece for pair in spec["model"]["merges"] for piece in (*pair, "".join(pair))}
    found = [token for token in added if needs_context or token["content"] in merged]
    found = [token for token in found if token["content"] != spec["model"]["unk_token"]]  # it is looked for there
    if any(len(_split(step, "isolated", token["content"])) > 1 for step in splitters for token in found):
        return []  # a later step would cut those tokens up
    return sorted(found, key=lambda token: -len(token["content"]))


def _list_every_token(spec: Step, vocabulary: int) -> None:
    """An embedding often has spare rows. They get tokens that no text holds, and that decode to nothing."""
    tokens = spec["model"]["vocab"]
    listed = set(tokens.values())
    tokens |= {token["content"]: token["id"] for token in spec["added_tokens"] if token["id"] not in listed}
    tokens |= {_spelled(spare): spare for spare in sorted(set(range(vocabulary)) - set(tokens.values()))}


def _spelled(number: int) -> str:
    return f"{number:b}".replace("0", _ZERO).replace("1", _ONE)


def _replace(pattern: str, content: str, kind: str = "String") -> Step:
    return {"type": "Replace", "pattern": {kind: pattern}, "content": content}


def _hidden(token: Step) -> str:
    return f"{_OPEN}{_spelled(token['id'])}{_CLOSE}"


def _hide(token: Step) -> Step:
    """Put a code in the token's place, which the later steps and the shorter tokens leave alone."""
    literal = re.sub(r"[\\^$.|?*+()[\]{}]", r"\\\g<0>", token["content"])
    return _replace(_SPACES * token["lstrip"] + literal + _SPACES * token["rstrip"], _hidden(token), "Regex")


def _mark_starts(*, each_part: bool) -> list[Step]:
    """Of the text's first part, or of each part between two hidden tokens, unless that part is empty."""
    later = [_replace(_CLOSE, _CLOSE + _START), _replace(f"{_START}\\z", "", "Regex")] if each_part else []
    return [{"type": "Prepend", "prepend": _START}, *later, _replace(_START + _OPEN, _OPEN)]


def _in_each_part(step: Step) -> list[Step]:
    if step["type"] == "Prepend":
        return [*_mark_starts(each_part=True), _replace(_START, step["prepend"])]
    if (pattern := step.get("pattern", {}).get("Regex", "")).startswith("\\A"):  # the runner would match it again
        anchored = _replace(_START + pattern.removeprefix("\\A"), step["content"], "Regex")
        return [*_mark_starts(each_part=True), anchored, _replace(_START, "")]
    return [step]


def _metaspace(step: Step) -> list[Step]:
    space, scheme = step["replacement"], step["prepend_scheme"]
    steps = [_replace(" ", space)]
    if scheme != "never":
        steps += [*_mark_starts(each_part=scheme == "always"), _replace(_START + space, space), _replace(_START, space)]
    return steps + [_replace(space, _CUT + space)] * step["split"]


def _split(step: Step, behavior: str, text: str) -> list[Any]:
    pattern = step["pattern"].get("String") or Regex(step["pattern"]["Regex"])
    return list(Split(pattern, behavior).pre_tokenize_str(text))


def _keeping_the_rest(step: Step, sample: str) -> Step:
    """Make a pattern that isolates only some text, such as digits, also match what lies between."""
    pattern = step.get("pattern", {}).get("Regex")
    if not (pattern and step["behavior"] == "Isolated" and _split(step, "removed", sample)):
        return step
    return step | {"pattern": {"Regex": f"{pattern}|(?:(?!{pattern})[\\s\\S])+"}}
