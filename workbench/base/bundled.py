"""Files that ship with the library: the corpus."""

from pathlib import Path


def bundled(relative: str) -> Path:
    """A path given from the repository's root. A wheel holds those files under `workbench/_bundled`."""
    package = Path(__file__).parents[1]
    return (package / "_bundled" if (package / "_bundled").is_dir() else package.parent) / relative
