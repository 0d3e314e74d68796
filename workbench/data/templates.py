"""A model's chat template, on a day that never changes."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

DATE = datetime(2024, 7, 26)  # what Llama 3's templates print when they have no clock
_FIELDS = {f"%{code}": DATE.strftime(f"%{code}") for code in "aAbBcdDeFGHIjmMpRSTuUVwWxXyYzZ"}
_FIELDS |= {f"%-{code}": str(int(_FIELDS[f"%{code}"])) for code in "deHIjmMS"}
# transformers lets no function into a template, so a macro hides its clock.
_CLOCK = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f" | replace({field!r}, {value!r})" for field, value in _FIELDS.items())
    + " }}{% endmacro %}\n"
)


def render_chat(tokenizer: Any, turns: Sequence[Mapping[str, Any]], **options: Any) -> str:
    """The text of `tokenizer.apply_chat_template(turns, **options)`, with DATE wherever it would print today's."""
    template = tokenizer.get_chat_template(options.pop("chat_template", None), options.get("tools"))
    template = _CLOCK + template if "strftime_now" in template else template
    return str(tokenizer.apply_chat_template(turns, chat_template=template, tokenize=False, **options))
