"""Which files of a folder are read, and whether their names divide them into splits as on the hub."""

import re
from pathlib import Path

from workbench.base.files import check_link
from workbench.data.text import FILE_TYPES, TEXT_TYPES, file_type

_SPLIT = "train|training|validation|valid|dev|val|test|testing|eval|evaluation"
_HAS_A_SPLITS_WORD = re.compile(rf"(^|[-._ /\d])({_SPLIT})[-._ /\d]")
# As in test.txt, wiki.test.txt, test/a.txt, test-00000-of-00002.txt and sft_train.txt.
_NAMED_AS_A_SPLIT = re.compile(rf"((^|[./])({_SPLIT})|[-_]train)([-_]?\d[-\w]*)?[./]")
_ABOUT_THE_DATA = re.compile(r"readme(\..*)?|licen[cs]e(\..*)?|config\.json|dataset_(infos?|dict)\.json", re.IGNORECASE)


def visible_files(folder: Path) -> dict[str, Path]:
    """By their paths within the folder."""
    files = {file.relative_to(folder).as_posix(): file for file in sorted(folder.rglob("*"))}
    shown = {name: file for name, file in files.items() if not re.search(r"(^|/)(\.|__MACOSX/)", name)}
    return {name: file for name, file in shown.items() if check_link(file).is_file()}


def is_table(name: str) -> bool:
    return file_type(Path(name)) in set(FILE_TYPES) - set(TEXT_TYPES)


def describes_the_data(name: str) -> bool:
    return bool(_ABOUT_THE_DATA.fullmatch(Path(name).name))


def data_files(files: dict[str, Path]) -> list[str]:
    """Among other documents, a README is one more. Beside tables, it describes them."""
    readable = [name for name, file in files.items() if file_type(file) in FILE_TYPES]
    data = [name for name in readable if not describes_the_data(name)]
    return data if any(map(is_table, data)) else [name for name in readable if not is_table(name)]


def has_hub_layout(files: dict[str, Path]) -> bool:
    """The hub's own rule takes "blood-test.txt" for a test split, and then skips the files beside it."""
    card = files["README.md"].read_bytes() if "README.md" in files else b""
    if re.match(rb"---\r?\n(.*\n)*?configs:", card):
        return True
    data = [name for name in data_files(files) if not describes_the_data(name)]
    if not data:  # perhaps of a format that only the hub's library reads
        return not all(map(describes_the_data, files))
    if not (tables := list(filter(is_table, data))):
        return all(file_type(Path(name)) == ".txt" and _NAMED_AS_A_SPLIT.search(name) for name in data)
    return all(map(_HAS_A_SPLITS_WORD.search, tables)) or any(map(_NAMED_AS_A_SPLIT.search, tables))


def holds_a_row_per_line(name: str) -> bool:
    """As the hub reads "train.txt". The files in a folder named "train" are documents."""
    return file_type(Path(name)) == ".txt" and bool(_HAS_A_SPLITS_WORD.search(Path(name).name))
