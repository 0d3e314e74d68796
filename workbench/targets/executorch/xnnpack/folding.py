"""A quicker way through attention for a single token, which the linker puts beside the usual one.

ExecuTorch's kernel reads the cache once for each head of the queries. Heads that share their keys can pose as several
tokens of one head, and it is then read once for all of them. That would defeat the causal rule in a longer call, so
the program chooses as it runs.
"""

from dataclasses import replace
from typing import Any

from executorch.exir import schema

from workbench.targets.executorch.programs import allocate, call_kernel

ATTENTION = "llama::custom_sdpa", "llama::custom_quantized_sdpa"
_QUERIES, _KEYS, _START, _MASK, _IS_CAUSAL, _QUERY_GRID = 0, 1, 3, 4, 6, (8, 9)  # places among the arguments
_FROM_POSITION = 128  # before it, there is too little to read for folding to pay
_FEWEST_HEADS = 2  # the kernel shares its work among threads by head


class _Writer:
    """Appends to a method. A value is passed as its index."""

    def __init__(self, plan: schema.ExecutionPlan) -> None:
        self.plan, self.instructions = plan, plan.chains[0].instructions

    def value(self, value: Any) -> int:
        self.plan.values.append(schema.EValue(value))
        return len(self.plan.values) - 1

    def number(self, number: int) -> int:
        return self.value(schema.Int(number))

    def numbers(self, *numbers: int) -> int:
        return self.value(schema.IntList([*map(self.number, numbers)]))

    def tensor(self, like: int, *sizes: int) -> int:
        tensor = replace(self.plan.values[like].val, sizes=[*sizes], dim_order=[*range(len(sizes))])
        return self.value(replace(tensor, allocation_info=allocate(self.plan, tensor)))

    def scalar(self, name: str, overload: str, *arguments: int) -> int:
        call_kernel(self.plan, schema.Operator(name, overload), [*arguments, out := self.number(0)])
        return out

    def with_number(self, name: str, value: int, number: int) -> int:
        return self.scalar(f"executorch_prim::{name}", "Scalar", value, self.number(number))

    def kernel(self, name: str, *arguments: int, out: int) -> int:
        call_kernel(self.plan, schema.Operator(f"aten::{name}", "out"), [*arguments, out, out])
        return out

    def view(self, x: int, *sizes: int, out: int | None = None) -> int:
        return self.kernel("view_copy", x, self.numbers(*sizes), out=self.tensor(x, *sizes) if out is None else out)

    def swap(self, x: int) -> int:
        """[1, A, B, E] to [1, B, A, E]."""
        _, first, second, size = self.plan.values[x].val.sizes
        return self.kernel("permute_copy", x, self.numbers(0, 2, 1, 3), out=self.tensor(x, 1, second, first, size))

    def jump_unless(self, condition: int) -> Any:
        self.instructions.append(schema.Instruction(jump := schema.JumpFalseCall(condition, 0)))
        return jump

    def land(self, *jumps: Any) -> None:
        for jump in jumps:
            jump.destination_instruction = len(self.instructions)


def call_attention(plan: schema.ExecutionPlan, operator: schema.Operator, arguments: list[int]) -> None:
    """Append the call, and the folded one where it can pay."""
    (_, _, heads, _), (_, slots, kv_heads, _) = (plan.values[arguments[each]].val.sizes for each in (_QUERIES, _KEYS))
    fold = max((each for each in range(1, heads // _FEWEST_HEADS + 1) if heads // kv_heads % each == 0), default=1)
    if fold == 1 or slots <= _FROM_POSITION:
        call_kernel(plan, operator, arguments)
        return
    write = _Writer(plan)
    tokens = write.scalar("aten::sym_size", "int", arguments[_QUERIES], write.number(1))
    is_longer = write.jump_unless(write.with_number("eq", tokens, 1))
    is_early = write.jump_unless(write.with_number("ge", arguments[_START], max(fold, _FROM_POSITION)))
    _call_folded(write, operator, arguments, heads, fold)
    done = write.jump_unless(write.value(schema.Bool(False)))
    write.land(is_longer, is_early)
    call_kernel(plan, operator, arguments)
    write.land(done)


def _call_folded(write: _Writer, operator: schema.Operator, arguments: list[int], heads: int, fold: int) -> None:
    values, (*given, out, _) = write.plan.values, arguments
    for place in (_QUERIES, *(_QUERY_GRID if len(given) > _QUERY_GRID[-1] else ())):
        size = values[given[place]].val.sizes[3]
        given[place] = write.swap(write.view(given[place], 1, heads // fold, fold, size))
    if isinstance(mask := values[given[_MASK]].val, schema.Tensor):
        rows = write.tensor(given[_MASK], fold, mask.sizes[1])
        given[_MASK] = write.kernel("repeat", given[_MASK], write.numbers(fold, 1), out=rows)
    else:  # the kernel reads as many keys as the start plus the number of queries
        given[_START] = write.with_number("sub", given[_START], fold - 1)
        given[_IS_CAUSAL] = write.value(schema.Bool(False))
    size = values[out].val.sizes[3]
    folded = write.tensor(out, 1, fold, heads // fold, size)
    call_kernel(write.plan, operator, [*given, folded, folded])
    write.view(write.swap(folded), 1, 1, heads, size, out=out)
