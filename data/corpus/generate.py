"""Regenerate the built-in corpus: python data/corpus/generate.py

Raw samples are kept in the folder given by --samples, so an interrupted run resumes.
"""

import argparse
import itertools
import json
import random
import re
import tomllib
import zlib
from collections import defaultdict
from pathlib import Path

import torch
from tqdm.auto import tqdm

from workbench.base.store import Store
from workbench.model.checkpoint import Checkpoint
from workbench.model.protocols import Whole
from workbench.stages.layers import FloatLayers

MODEL = "HuggingFaceTB/SmolLM2-360M"
HERE = Path(__file__).parent
BATCH, SAMPLE_TOKENS = 128, 384
MIN_P = 0.01  # of the likeliest token's probability
SPLIT_CYCLE = ["calibration"] * 4 + ["validation", "evaluation"]

UNWANTED = re.compile(
    r"\b(fuck|shit|bitch|cunt|nigg|negro|fag|retard|whore|slut|porn|rape[ds]?\b|rapist|sex|nazi|suicid|savages)"
    r"|[\w.]+@\w+\.\w+"  # e-mail addresses and telephone numbers could be real ones
    r"|\d{3}[-. )]+\d{3}[-. ]\d{4}"
    r"|copyright|all rights reserved|\ufffd",
    re.IGNORECASE,
)


def openings(seed: int) -> list[tuple[str, str]]:
    chosen = []
    for genre, spec in tomllib.loads((HERE / "openings.toml").read_text(encoding="utf-8")).items():
        texts = [template.replace("@", subject) for template in spec["templates"] for subject in spec["subjects"]]
        random.Random(seed).shuffle(texts)
        chosen += [(genre, text) for text in itertools.islice(itertools.cycle(texts), spec["samples"])]
    return chosen


@torch.no_grad()
def continue_prompts(model: Whole, prompts: list[list[int]], banned: list[int], seed: int) -> torch.Tensor:
    """Sample at temperature 1. All rows advance together, each following its prompt for as long as that lasts."""
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.tensor([prompt + [-1] * (SAMPLE_TOKENS - len(prompt)) for prompt in prompts])
    read = model.reader()
    for at in tqdm(range(1, SAMPLE_TOKENS), desc="Sampling", unit="token"):
        logits = read(dict(enumerate(tokens[:, :at].tolist())))
        logits[:, banned] = -torch.inf
        odds = (logits - logits.amax(-1, keepdim=True)).exp()
        cumulative = odds.masked_fill_(odds < MIN_P, 0).cumsum(-1)
        drawn = torch.searchsorted(
            cumulative, (1 - torch.rand(len(tokens), 1, generator=generator)) * cumulative[:, -1:]
        )
        tokens[:, at] = torch.where(tokens[:, at] < 0, drawn[:, 0], tokens[:, at])
    return tokens


def sample(folder: Path, seed: int) -> list[dict[str, str]]:
    checkpoint = Checkpoint(MODEL, Store())
    tokenizer, model = checkpoint.tokenizer, FloatLayers(checkpoint, "cpu").network.whole()
    chosen, rows = openings(seed), []
    for start in range(0, len(chosen), BATCH):
        saved = folder / f"{seed}-{start}.json"
        if not saved.exists():
            genres, texts = zip(*chosen[start : start + BATCH], strict=True)
            prompts = [[tokenizer.bos_token_id, *tokenizer.encode(text)] for text in texts]
            tokens = continue_prompts(model, prompts, tokenizer.all_special_ids, seed + start)
            samples = [text.rstrip("\ufffd") for text in tokenizer.batch_decode(tokens, skip_special_tokens=True)]
            saved.write_text(json.dumps([{"genre": g, "text": t} for g, t in zip(genres, samples, strict=True)]))
        rows += json.loads(saved.read_text())
    return rows


def is_usable(text: str) -> bool:
    raw = text.encode()
    repetitive = len(zlib.compress(raw)) < 0.27 * len(raw)
    return not repetitive and not UNWANTED.search(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--samples", type=Path, default=Path("build/corpus-samples"))
    arguments = parser.parse_args()
    arguments.samples.mkdir(parents=True, exist_ok=True)

    rows = [row for row in sample(arguments.samples, arguments.seed) if is_usable(row["text"])]
    random.Random(arguments.seed).shuffle(rows)
    splits = defaultdict(list)
    for split, row in zip(itertools.cycle(SPLIT_CYCLE), sorted(rows, key=lambda row: row["genre"])):
        splits[split].append(row)
    # Each split stays grouped by genre, so evenly spaced windows take every genre in proportion.
    for split, members in splits.items():
        lines = [json.dumps(row, ensure_ascii=False) + "\n" for row in members]
        (HERE / f"{split}.jsonl").write_text("".join(lines), encoding="utf-8")


if __name__ == "__main__":
    main()
