"""The files of a tokenizer and of its chat templates."""

import json
from pathlib import Path
from typing import Any

from workbench.base.errors import UserError, first_line
from workbench.base.keys import digest
from workbench.base.quiet import collector_paused
from workbench.base.store import Store
from workbench.base.values import read_json

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "tokenizer.[0-9]*.json",
)


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json"))


def has_chat_template(folder: Path) -> bool:
    """From the files, which spares the import of transformers."""
    settings = folder / "tokenizer_config.json"
    return any(folder.glob("chat_template.j*")) or (
        settings.exists() and bool(read_json(settings).get("chat_template"))
    )


def edit_tokenizer_settings(folder: Path, **added: Any) -> None:
    """Add to tokenizer_config.json, and take out the paths that older versions of transformers left there."""
    settings = read_json(file) if (file := folder / "tokenizer_config.json").exists() else {}
    edited = {name: each for name, each in settings.items() if not name.endswith(("name_or_path", "_file", "_dir"))}
    if edited | added != settings:
        file.write_text(json.dumps(edited | added, indent=2))


def tokenizer_files(folder: Path) -> list[Path]:
    return [file for pattern in TOKENIZER_FILES for file in sorted(folder.glob(pattern))]


def tokenizer_key(folder: Path, store: Store) -> str:
    return digest({file.name: store.file_hash(file) for file in tokenizer_files(folder)})


def load_tokenizer(folder: Path | str) -> Any:
    try:
        with collector_paused():
            from transformers import AutoTokenizer

            return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # each tokenizer backend has its own kinds
        raise UserError(f"Cannot load the tokenizer in {folder}: {first_line(error)}. Download it again.") from None
