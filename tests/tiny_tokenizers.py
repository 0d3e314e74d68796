"""Tiny tokenizers of the kinds that real models have. Each function writes one into a model's folder."""

import json

import sentencepiece
import transformers
from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers

from tests import tiny

INSTRUCT = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
)


def byte_level(folder):
    tiny.make_tokenizer(adds_bos=True).save_pretrained(folder)


def nfc(folder):
    """transformers' own class for Qwen, which has the NFC normalizer and Qwen's pattern."""
    model = json.loads(tiny.make_tokenizer().backend_tokenizer.to_str())["model"]
    names = {"eos_token": "</s>", "unk_token": None, "pad_token": None, "chat_template": tiny.CHAT_TEMPLATE}
    tokenizer = transformers.Qwen2Tokenizer(model["vocab"], [*map(tuple, model["merges"])], **names)
    tokenizer.add_tokens(["<think>"])
    tokenizer.save_pretrained(folder)


def digits_apart(folder):
    """As SmolLM2's: its tokenizer.json has a step that its class in transformers leaves out."""
    tokenizer = tiny.make_tokenizer()
    steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.save_pretrained(folder)
    spec = json.loads((folder / "tokenizer.json").read_text())
    spec["model"]["vocab"]["ĠĠ"] = len(spec["model"]["vocab"])
    spec["model"]["merges"].insert(0, ["Ġ", "Ġ"])
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings |= {"tokenizer_class": "GPT2Tokenizer", "unk_token": "<s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def patterns_with_gaps(folder):
    tokenizer = tiny.make_tokenizer()
    steps = [pre_tokenizers.Split(Regex(r"\p{N}{1,3}"), "isolated"), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.save_pretrained(folder)


def metaspace(folder, symbols=(), **settings):
    """SentencePiece's own file, as Llama 2 and Mistral ship it."""
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(f"    {each}" for each in tiny.sentences(50)),
            model_writer=file,
            model_type="bpe",
            vocab_size=tiny.VOCABULARY - 8,
            **{"bos_id": 0, "eos_id": 1, "unk_id": 2, "byte_fallback": True, "minloglevel": 2},
            **{"normalization_rule_name": "identity", "remove_extra_whitespaces": False},
            allow_whitespace_only_pieces=True,
            user_defined_symbols=list(symbols),
        )
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "add_bos_token": True}
    settings |= names | {"tokenizer_class": "LlamaTokenizer", "chat_template": INSTRUCT}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def mistral_with_symbols(folder):
    metaspace(folder, ["[INST]", "[/INST]"], legacy=False)


def _from_metaspace(folder, added=(), **steps):
    metaspace(folder)
    core = transformers.AutoTokenizer.from_pretrained(folder).backend_tokenizer
    (folder / "tokenizer.model").unlink()
    for role, step in steps.items():
        setattr(core, role, step)
    core.add_tokens(list(added))
    names = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": INSTRUCT}
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, **names).save_pretrained(folder)


def older_llama_2(folder):
    normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    _from_metaspace(folder, ["<tool>", AddedToken("<|end|>", rstrip=True)], normalizer=normalizer, pre_tokenizer=None)


def metaspace_by_word(folder):
    _from_metaspace(folder, pre_tokenizer=pre_tokenizers.Metaspace(), decoder=decoders.Metaspace())


def gemma(folder):
    """It lists runs of white space as added tokens, which merges make too."""
    decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    steps = {
        "normalizer": normalizers.Replace(" ", "▁"),
        "pre_tokenizer": pre_tokenizers.Split(" ", "merged_with_previous"),
    }
    _from_metaspace(folder, [AddedToken("▁▁", normalized=False)], decoder=decoder, **steps)


COMMON = [byte_level, nfc, metaspace, older_llama_2]
EVERY = [*COMMON, digits_apart, patterns_with_gaps, mistral_with_symbols, metaspace_by_word, gemma]
