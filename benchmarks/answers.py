"""Greedy answers from the float model in fp32: ours against transformers' `generate`, on the same prompts.

    python benchmarks/answers.py MODEL PROMPTS [--limit 50] [--max-tokens 192] [--batch-sizes 1 8 16]

The peer gets the prompts in their own order, padded on the left. Loading is not timed on either side.
"""

import argparse
import tempfile
import time

import torch
import transformers

import workbench as wb
from workbench.evaluate.answers import Interview


def in_transformers(model, prompts, size):
    written = []
    for start in range(0, len(prompts), size):
        batch, ends = prompts[start : start + size], prompts[0].end_tokens
        longest = max(len(each.tokens) for each in batch)
        tokens = torch.tensor([ends[:1] * (longest - len(each.tokens)) + each.tokens for each in batch])
        mask = torch.tensor([[0] * (longest - len(each.tokens)) + [1] * len(each.tokens) for each in batch])
        options = {"max_new_tokens": max(each.limit for each in batch), "eos_token_id": ends, "pad_token_id": ends[0]}
        for row in model.generate(tokens, attention_mask=mask, do_sample=False, **options)[:, longest:].tolist():
            written.append(row[: next((at for at, token in enumerate(row) if token in ends), len(row))])
    return written


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("prompts")
    parser.add_argument("--limit", type=int, default=50)
    parser.add_argument("--max-tokens", type=int, default=192)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 8, 16])
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as store:
        prompts = wb.Prompts(given.prompts, limit=given.limit, max_tokens=given.max_tokens)
        interview = Interview(wb.Study(given.model, store=store)._evaluator, prompts, [], None)
        model = transformers.AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.float32)
        began, ours = time.process_time(), interview.of_float
        print(f"Ours: {(own := time.process_time() - began):.1f} CPU-s for {sum(map(len, ours))} tokens", flush=True)
    for size in given.batch_sizes:
        began, theirs = time.process_time(), in_transformers(model, interview.prompts, size)
        seconds, same = time.process_time() - began, sum(a == b for a, b in zip(ours, theirs, strict=True))
        print(f"Batches of {size}: {seconds:.1f} CPU-s, {seconds / own:.2f}x, with {same} answers the same", flush=True)


if __name__ == "__main__":
    main()
