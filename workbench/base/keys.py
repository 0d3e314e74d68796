"""Keys for values and for code."""

import hashlib
import json
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from workbench.base.errors import UserError
from workbench.base.files import stamp

MODEL_CODE = (".formats", ".model", ".recipes", ".stages", ".toolkit", ".methods", ".quantize", "torch")
_PACKAGE = Path(__file__).parents[1]
_LIBRARIES = filter(None, map(find_spec, ("torch", "torchao", "transformers", "tokenizers", "datasets", "scipy")))
_AT_START = {file: stamp(file) for file in (*_PACKAGE.rglob("*.py"), *(Path(str(each.origin)) for each in _LIBRARIES))}


def digest(*parts: Any) -> str:
    """A key for any mix of JSON values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


@cache
def version_of(*names: str) -> str:
    """A key for the code behind a result: our own modules (".model") by their source, libraries by their version."""
    versions = []
    for name in names:
        if name.startswith("."):
            path = _PACKAGE / name[1:].replace(".", "/")
            files = sorted(path.rglob("*.py")) if path.is_dir() else [path.with_suffix(".py")]
            versions += [file.read_text(encoding="utf-8") for file in files]
        else:
            versions.append(metadata.version(name))
    return digest(versions)


def check_code_is_unchanged() -> None:
    """After an upgrade in a live kernel, the code that runs is not the code that the keys name."""
    for file in (file for file, before in _AT_START.items() if stamp(file) != before):
        raise UserError(f"{file} has changed since it was imported. Restart the kernel, or run the command again.")
