"""Which of llama.cpp's types holds a format's codes."""

from workbench.formats import Blocks, Format, Int, span
from workbench.targets.target import is_symmetric

_BY_BITS = {4: "q4_0", 5: "q5_0", 8: "q8_0"}
# From whole files of one type, on two AVX2 cores: SmolLM2-135M's, and in the second line Granite 3.1 1B's.
PACES = {"iq4_nl": 1.0, "q4_1": 1.3, "q5_0": 1.46, "q5_1": 1.48, "q8_0": 1.52}
PACES |= {"q2_k": 0.96, "q3_k": 1.28, "iq4_xs": 1.64, "q4_k": 1.01, "q5_k": 1.79, "q6_k": 1.66}


def stored_as(weights: Format, inputs: int) -> Blocks | None:
    """Plain integers fit too: a larger group repeats its scale, and fewer bits leave levels unused."""
    if isinstance(weights, Blocks):
        return weights if weights.layout.family == "ggml" else None
    if isinstance(weights, Int) and is_symmetric(weights, *range(2, 9)) and (weights.group or inputs) % 32 == 0:
        return Blocks(_BY_BITS[min(bits for bits in _BY_BITS if bits >= weights.bits)])
    return None


def worth_mixing(inputs: int) -> list[Format]:
    """Where 256 divides the width, its types beat the others of their size."""
    wide = [*map(Blocks, ("q2_k", "q3_k", "iq4_xs", "q4_k", "q5_k", "q6_k", "q8_0"))]
    narrow = [*map(Blocks, ("iq4_nl", "q4_1", "q5_0", "q5_1", "q8_0"))]
    return next(([*each] for each in (wide, narrow) if inputs % span(each[0]) == 0), [])


def in_groups_of_32(weights: Blocks) -> Blocks:
    """The nearest type that is no coarser, and that shares nothing between groups."""
    return Blocks("iq4_nl" if weights.bits <= 4 else "q5_1" if weights.bits == 5 else "q8_0")
