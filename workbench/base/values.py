"""Frozen, validated values whose mistakes read as one plain sentence."""

import json
import tomllib
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from workbench.base.arguments import checked, checking
from workbench.base.errors import UserError, first_line, unknown
from workbench.base.files import MAX_SETTINGS_MB, check_size

Row = dict[str, Any]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Location = Annotated[
    str, Field(min_length=1), BeforeValidator(lambda value: str(value) if isinstance(value, Path) else value)
]


@checked
class Value(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        cls.__init__ = checking(cls.__init__)  # type: ignore[method-assign]

    def __init__(self, /, **fields: Any) -> None:
        kind = type(self)
        for name in fields.keys() - kind.model_fields.keys():
            raise unknown(f"{kind.__name__} option", name, kind.model_fields)
        try:
            super().__init__(**fields)
        except ValidationError as error:
            problem = error.errors()[0]
            got = "" if problem["type"] == "missing" else f", not {problem['input']!r}"
            raise UserError(f"{kind.__name__} option {problem['loc'][0]!r}: {problem['msg']}{got}.") from None
        for name, value in fields.items():
            if isinstance(value, bool) and type(getattr(self, name)) in (int, float):  # pydantic reads True as 1
                raise UserError(f"{kind.__name__} option {name!r}: Input should be a number, not {value}.")

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed, validated again."""
        return type(self)(**{**dict(self), **changes})


def read_toml(path: Path) -> dict[str, Any]:
    try:
        fields = tomllib.loads(check_size(path, MAX_SETTINGS_MB).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path} as UTF-8 TOML: {first_line(error)}.") from None
    if not fields:
        raise UserError(f"{path} is empty. Write its settings, or check that it was saved.")
    return fields


def read_json(path: Path, remedy: str = "Use a folder from save_pretrained()") -> dict[str, Any]:
    try:
        return dict(json.loads(check_size(path, MAX_SETTINGS_MB).read_text(encoding="utf-8-sig")))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}. {remedy}.") from None


def check_record(record: Row, path: Path, format: str, writer: str, **kinds: Any) -> Row:
    """A record of our own, which may since have been edited by hand."""
    if record.get("format") != format:
        raise UserError(f"{path} is not ours, or is from a later release. Use a folder that `{writer}` wrote.")
    for name in (name for name, kind in kinds.items() if not isinstance(record.get(name, ...), kind)):
        raise UserError(f"{path} has no usable {name!r}. Use the file as `{writer}` wrote it.")
    return record


def to_json(value: Any) -> str:
    """JSON has no NaN or infinity, so they become null."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=1)
